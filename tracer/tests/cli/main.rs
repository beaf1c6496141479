//! Tests that drive the real binary.

mod check;
mod run;
