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
        findings: Vec::new(),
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
