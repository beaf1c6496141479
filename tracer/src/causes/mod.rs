//! The rules, one file per cause. No I/O.

pub mod traps;
