//! When a scenario did something, to compare with when a finding says it happened.

use anyhow::{Result, ensure};
use jiff::{SignedDuration, Timestamp};

use crate::lab::Finding;

/// The recorder learns of a change a little after it.
const DELAY: SignedDuration = SignedDuration::from_millis(500);

pub struct Moment {
    from: Timestamp,
    until: Timestamp,
}

pub fn during<T>(work: impl FnOnce() -> Result<T>) -> Result<(T, Moment)> {
    let from = Timestamp::now();
    let result = work()?;
    let until = Timestamp::now() + DELAY;
    Ok((result, Moment { from, until }))
}

impl Moment {
    /// Some of the finding's evidence has this time, or gives it in words.
    pub fn dates<'a>(&self, finding: Finding<'a>, what: &str) -> Result<Finding<'a>> {
        let Self { from, until } = *self;
        let clocks = (from.as_second()..=until.as_second())
            .map(|second| {
                Ok(Timestamp::from_second(second)?
                    .strftime("%H:%M:%S")
                    .to_string())
            })
            .collect::<Result<Vec<_>>>()?;
        let mut evidence = finding.json["evidence"].as_array().into_iter().flatten();
        let dated = evidence.any(|it| {
            let time = it["time"].as_str().and_then(|time| time.parse().ok());
            time.is_some_and(|time| (from..=until).contains(&time))
                || clocks
                    .iter()
                    .any(|clock| it["text"].as_str().is_some_and(|text| text.contains(clock)))
        });
        ensure!(
            dated,
            "no evidence dates {what}, between {from} and {until}: {:#}",
            finding.json
        );
        Ok(finding)
    }
}
