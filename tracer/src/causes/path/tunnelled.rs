//! `tunnelled`: a call failed inside an egress tunnel, with no onward connection in sight.
//!
//! Only a tunnel that is asked in clear shows whose call it carries. For the others it takes the
//! error, which `diagnosis::errors` accounts for.

use crate::causes::Verdict;
use crate::causes::case::Case;
use crate::finding::{Cause, Evidence, EvidenceKind};

pub fn rule(case: &Case<'_>) -> Option<Verdict> {
    let (request, tunnel) = (case.shape.proxy.as_ref()?, case.shape.dialled?);
    let answer = request
        .status
        .map_or("no answer".into(), |status| status.to_string());
    let summary = format!(
        "The apiserver sends its calls through the egress tunnel at {tunnel}, and this one failed there with no onward connection in sight."
    );
    let fix =
        "See that the tunnel's agents are up and can reach the pod; their log has the failed dial.";
    let evidence = Evidence::new(
        EvidenceKind::Proxy,
        format!("CONNECT {} got {answer}", request.target),
    );
    Some(
        Verdict::new(Cause::Tunnelled, summary, fix)
            .proven_if(request.status != Some(200))
            .showing([evidence]),
    )
}
