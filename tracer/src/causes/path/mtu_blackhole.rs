//! `mtu-blackhole`: small segments pass and large ones never arrive.
//!
//! Loss alone is `dropped`. It takes something small that did pass at the same time: the peer's
//! acknowledgement of a write's short tail, the tail of its own reply, or the probe's short hello.

use crate::causes::Verdict;
use crate::causes::case::Case;
use crate::finding::{Cause, Evidence, EvidenceKind};
use crate::timeline::{Fault, Progress};
use crate::trace::ProbeResult;

/// Any link carries this much.
const SMALL: u32 = 536;

pub fn rule(case: &Case<'_>) -> Option<Verdict> {
    let probe = case.probe.map(|it| it.result);
    let probe_passed = matches!(probe, Some(ProbeResult::Certificate | ProbeResult::Stalled));
    let by_probe = "a probe with a short ClientHello got an answer on the same path".to_owned();
    let (direction, contrast, proven) = match case.fault? {
        Fault::Unacknowledged {
            bytes,
            heard,
            passed,
            mss,
        } if bytes > SMALL && (heard || (probe_passed && bytes > passed)) => {
            let size = if mss > 0 {
                format!("segments of up to {} bytes were lost", mss.min(bytes))
            } else {
                "large segments were lost".into()
            };
            let contrast = if heard {
                "small ones still came from the peer".into()
            } else {
                by_probe
            };
            (
                "to",
                format!("{size}, while {contrast}"),
                heard && probe_passed,
            )
        }
        Fault::HandshakeStalled { missing } | Fault::ReplyIncomplete { missing }
            if missing > SMALL =>
        {
            (
                "from",
                format!(
                    "the short end of the server's answer arrived, and the {missing} bytes before it never did"
                ),
                true,
            )
        }
        // The probe's smaller key share draws a smaller answer.
        Fault::HandshakeStalled { .. }
            if probe_passed
                && case.shape.progress < Progress::Secured
                && case.probe?.connection == case.attempt.id =>
        {
            (
                "from",
                format!("the server's answer to the apiserver never came, while {by_probe}"),
                false,
            )
        }
        _ => return None,
    };
    let to = case.destination()?;
    let device = case
        .shape
        .device
        .as_ref()
        .map(|it| format!(" ({it} here)"))
        .unwrap_or_default();
    let summary = format!(
        "Large packets {direction} {to} are lost while small ones pass: a link on the way has a smaller MTU, and the ICMP that would say so does not arrive."
    );
    let fix = format!(
        "Lower the pod network's MTU{device} to fit the narrowest link with its tunnel headers, or let ICMP \"fragmentation needed\" and \"packet too big\" through."
    );
    let verdict = Verdict::new(Cause::MtuBlackhole, summary, fix)
        .proven_if(proven)
        .showing([Evidence::new(EvidenceKind::Outcome, contrast)]);
    Some(match direction {
        "to" => verdict.ruling_out(
            Cause::SlowWebhook,
            "the data was never acknowledged, so no handler had it",
        ),
        _ => verdict,
    })
}
