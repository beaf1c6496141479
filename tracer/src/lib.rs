//! Says why a Kubernetes apiserver's webhook call failed.
//!
//! The interface is the `webhook-tracer` command and the JSON that it writes. Inside, data flows one
//! way: sources, trace, timeline, causes, reports.

mod causes;
mod collect;
mod commands;
mod diagnosis;
mod finding;
#[cfg(fuzzing)]
pub mod fuzz;
#[cfg(all(test, not(fuzzing)))]
mod fuzz;
mod input;
mod manifests;
mod messages;
mod metrics;
mod objects;
mod output;
mod recorder;
mod report;
mod snapshot;
mod sources;
mod timeline;
mod trace;
mod wire;

pub use commands::run;
