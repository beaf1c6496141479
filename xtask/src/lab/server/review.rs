//! What a healthy server says to each of the apiserver's callers.

use anyhow::Result;
use serde_json::{Value, json};

use super::http::Request;

/// In the warning of every admission, so that a caller can tell it from a skipped webhook.
pub const ADMITTED: &str = "admitted by the lab's webhook";

pub fn answer(request: &Request) -> Result<(u16, String)> {
    if request.body.is_empty() {
        return Ok(aggregated_api(&request.path));
    }
    let review: Value = serde_json::from_slice(&request.body)?;
    let asked = &review["request"];
    let response = if review["kind"] == "ConversionReview" {
        let mut objects = asked["objects"].as_array().cloned().unwrap_or_default();
        for object in &mut objects {
            object["apiVersion"] = asked["desiredAPIVersion"].clone();
        }
        json!({"uid": asked["uid"], "result": {"status": "Success"}, "convertedObjects": objects})
    } else {
        json!({"uid": asked["uid"], "allowed": true, "warnings": [ADMITTED]})
    };
    let reply =
        json!({"apiVersion": review["apiVersion"], "kind": review["kind"], "response": response});
    Ok((200, reply.to_string()))
}

/// An API group with no resources, whatever its name.
fn aggregated_api(path: &str) -> (u16, String) {
    match path.strip_prefix("/apis/") {
        Some(version) => {
            let list = json!({
                "apiVersion": "v1", "kind": "APIResourceList", "groupVersion": version, "resources": [],
            });
            (200, list.to_string())
        }
        None => (404, "{}".into()),
    }
}
