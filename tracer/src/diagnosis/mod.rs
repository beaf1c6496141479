//! From a timeline to findings: a pure function, shared by `explain`, `check` and `record`.

mod coverage;
pub mod errors;
mod live;

pub use live::Live;

use crate::finding::{REPORT_VERSION, Report};
use crate::timeline::Timeline;
use crate::trace::Span;

pub struct Options {
    /// How long the ordinary noise of a start may last and still be transient.
    pub tolerate: Span,
}

pub struct Diagnosis {
    pub report: Report,
    /// For each cluster and each of its attempts, the index of its finding in the report.
    pub blame: Vec<Vec<Option<u32>>>,
}

pub fn diagnose(timeline: &Timeline, _options: &Options) -> Diagnosis {
    let report = Report {
        version: REPORT_VERSION,
        findings: temp(timeline),
        coverage: coverage::of(timeline),
        errors: Vec::new(),
    };
    let blame = timeline
        .clusters
        .iter()
        .map(|cluster| vec![None; cluster.attempts.len()])
        .collect();
    Diagnosis { report, blame }
}

fn temp(timeline: &Timeline) -> Vec<crate::finding::Finding> {
    use crate::causes::traps;
    use crate::finding::*;
    let mut all = Vec::new();
    for c in &timeline.clusters {
        let t = c.span().1;
        let mut v = Vec::new();
        for h in c.api.hooks(t) {
            for r in traps::risks(c, h, t) {
                v.push((h.webhook.target.service().cloned(), r));
            }
        }
        for (_, r) in traps::cidr_overlap::risks(c, t) {
            v.push((None, r));
        }
        for (service, r) in v {
            all.push(Finding {
                id: FindingId::of(r.cause, ""),
                cause: r.cause,
                class: r.cause.class(),
                severity: Severity::Risk,
                confidence: r.confidence,
                cluster: None,
                service,
                webhooks: vec![],
                observed_from: vec![],
                culprit_node: r.culprit,
                connections: 0,
                first_seen: t,
                last_seen: t,
                healed_at: None,
                hidden: None,
                summary: r.summary,
                evidence: r.evidence,
                ruled_out: vec![],
                fix: r.fix,
                path: vec![],
                examples: vec![],
            });
        }
    }
    all
}
