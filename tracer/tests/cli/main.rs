//! Tests that drive the real binary.

mod browser;
mod check;
mod edited;
mod errors;
mod explain;
mod lab;
mod recorded;
mod reports;
mod run;
mod saved;
mod schema;
mod synthetic;
