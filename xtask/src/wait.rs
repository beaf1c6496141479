//! Bounded waits. Ctrl-C turns each into an error, so the lab unwinds through its destructors.

use std::{
    sync::atomic::{AtomicBool, Ordering},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Result, bail, ensure};

/// How long anything in the lab may take. Only a failing run waits this long.
const PATIENCE: Duration = Duration::from_secs(120);

pub static INTERRUPTED: AtomicBool = AtomicBool::new(false);

pub fn interrupted() -> bool {
    INTERRUPTED.load(Ordering::Relaxed)
}

/// Polls until `check` gives a value. An error from `check` ends the wait at once.
pub fn some<T>(
    what: &str,
    limit: Duration,
    mut check: impl FnMut() -> Result<Option<T>>,
) -> Result<T> {
    let start = Instant::now();
    loop {
        ensure!(!interrupted(), "interrupted");
        if let Some(value) = check()? {
            return Ok(value);
        }
        if start.elapsed() > limit {
            bail!("gave up after {limit:?} of waiting for {what}");
        }
        let pause = start.elapsed() / 8;
        thread::sleep(pause.clamp(Duration::from_millis(2), Duration::from_millis(200)));
    }
}

/// Polls until `check` holds.
pub fn until(what: &str, mut check: impl FnMut() -> Result<bool>) -> Result<()> {
    some(what, PATIENCE, || Ok(check()?.then_some(())))
}

/// Lets time pass, where the passing of time is what a scenario stages.
pub fn pause(time: Duration) -> Result<()> {
    let end = Instant::now() + time;
    some("the clock", Duration::MAX, || {
        Ok((Instant::now() >= end).then_some(()))
    })
}
