//! Secrets are planted wherever the recorder looks, and must come out nowhere.

use std::{fs, os::unix::fs::PermissionsExt, process::Command};

use anyhow::{Result, ensure};
use base64::prelude::*;
use serde_json::json;

use crate::{
    lab::{Behaviour, Extras, Lab, Outcome, Server, Spec, Webhook, network::GATEWAY, tracer},
    scenarios::traffic::scrape,
    wait, workspace,
};

/// Every secret holds this word.
const CANARY: &str = "canary";
const CREDENTIALS: &str = "canary-user:canary-password";
const PROXY_PORT: u16 = 3128;
const METRICS_PORT: u16 = 10285;

pub fn canaries(lab: &Lab) -> Result<()> {
    let (cp, webhook) = (lab.cp(), Webhook::install(lab, Spec::DEFAULT)?);
    let proxy_url = format!("http://{CREDENTIALS}@{}:{PROXY_PORT}", GATEWAY.v4);
    plant_in_objects(lab, &webhook, &proxy_url)?;
    let mut record = tracer("record");
    record
        .env("WEBHOOK_TRACER_LOG", "webhook_tracer=trace")
        .arg(format!("--listen={METRICS_PORT}"));
    let mut recorder =
        lab.start_recorder(cp, record.arg("--kubeconfig").arg(lab.kubeconfig(cp)?))?;
    recorder.await_ready()?;

    let mut subject = webhook.subject();
    subject["data"] = json!({"password": "canary-in-a-request"});
    let outcome = webhook.submit(&lab.api, &subject)?;
    ensure!(outcome == Outcome::Answered, "{outcome:?}");

    // The apiserver turns the URL's credentials into a header of its CONNECT request.
    let proxy = Server {
        port: PROXY_PORT,
        identity: None,
        behaviour: Behaviour::Reply(503, String::new()),
    };
    let _proxy = proxy.start(&lab.gateway)?;
    let env = [
        ("HTTPS_PROXY", &*proxy_url),
        ("NO_PROXY", "10.0.0.0/8"),
        ("CLOUD_TOKEN", "canary-in-the-environment"),
    ];
    lab.restart_apiservers(&Extras {
        env: env.map(|(name, value)| (name.into(), value.into())).into(),
        args: vec!["--api-audiences=canary-in-a-flag".into()],
        ..Extras::default()
    })?;
    webhook.fails_with("Service Unavailable")?;
    wait::until("the finding in the metrics", || {
        Ok(scrape(cp, METRICS_PORT)?.contains(r#"cause="proxied""#))
    })?;

    let mut outputs = vec![("the metrics".to_owned(), scrape(cp, METRICS_PORT)?)];
    let mode = recorder.output().metadata()?.permissions().mode();
    ensure!(mode & 0o077 == 0, "the trace has mode {mode:o}");
    outputs.push(("the log".into(), recorder.daemon.log()));
    let trace = recorder.stop()?;
    trace.explain()?.failure("proxied")?.mentions(GATEWAY.v4)?;
    let text = fs::read_to_string(&trace.path)?;
    ensure!(
        text.contains(&webhook.pod.name),
        "the pod with the secrets was not watched"
    );
    outputs.push(("the trace".into(), text));
    for format in ["text", "json", "markdown", "junit", "html"] {
        let mut explain = Command::new(workspace::tracer());
        let explained = explain
            .arg("explain")
            .arg(&trace.path)
            .args(["--format", format])
            .output()?;
        let checked = cp.output(
            lab.client(workspace::tracer())?
                .args(["check", "--format", format]),
        )?;
        for (name, output) in [("explain", explained), ("check", checked)] {
            ensure!(
                !output.stdout.is_empty(),
                "{name} gave no {format}: {output:?}"
            );
            outputs.push((
                format!("{name}'s {format}"),
                String::from_utf8([output.stdout, output.stderr].concat())?,
            ));
        }
    }
    let header = BASE64_STANDARD.encode(CREDENTIALS);
    for (name, text) in outputs {
        let leak = text
            .lines()
            .find(|line| line.contains(CANARY) || line.contains(&header[..16]));
        ensure!(
            leak.is_none(),
            "a secret is in {name}: {}",
            leak.unwrap_or_default()
        );
    }
    Ok(())
}

fn plant_in_objects(lab: &Lab, webhook: &Webhook, proxy_url: &str) -> Result<()> {
    let annotations = json!({"example.com/token": "canary-in-an-annotation"});
    let mut by_url = webhook.configuration();
    by_url["metadata"]["name"] = "by-url".into();
    by_url["webhooks"][0]["objectSelector"] = json!({"matchLabels": {"never": "matches"}});
    by_url["webhooks"][0]["clientConfig"] =
        json!({"url": "https://hooks.example.com/canary-in-a-path"});
    by_url["webhooks"][0]["matchConditions"] =
        json!([{"name": "token", "expression": "object.data.token == 'canary'"}]);

    let mut pod = webhook.pod.object(true);
    lab.api.delete(&pod)?;
    let container = &mut pod["spec"]["containers"][0];
    container["args"] = json!(["--password=canary-in-an-argument"]);
    container["env"] = json!([
        {"name": "PASSWORD", "value": "canary-in-a-pod"}, {"name": "HTTPS_PROXY", "value": proxy_url},
    ]);
    let mut apiserver = pod.clone();
    apiserver["metadata"] = json!({
        "namespace": "kube-system", "name": "kube-apiserver-cp1", "labels": {"component": "kube-apiserver"},
    });
    apiserver["spec"]["nodeName"] = lab.cp().name().into();
    apiserver["spec"]["containers"][0]["name"] = "kube-apiserver".into();
    apiserver["spec"]["containers"][0]["command"] = json!(["kube-apiserver"]);
    apiserver["status"] = json!({"phase": "Running"});
    lab.namespace("kube-system")?;

    let slice = webhook.slice_object(&[webhook.endpoint()]);
    for mut object in [
        pod,
        apiserver,
        by_url,
        slice,
        webhook.service_object(),
        webhook.configuration(),
    ] {
        object["metadata"]["annotations"] = annotations.clone();
        lab.apply(&object)?;
    }
    Ok(())
}
