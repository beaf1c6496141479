//! `--fail-on`: which findings make `explain` and `check` exit 1.

use std::str::FromStr;

use clap::ValueEnum;

use crate::finding::{Cause, Class, Finding, Severity};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum FailOn {
    Severity(Severity),
    Class(Class),
    Cause(Cause),
    Unhealed,
    Never,
}

impl FailOn {
    /// A class, a cause and `unhealed` match failures only, unless `any_severity`.
    pub fn matches(self, finding: &Finding, any_severity: bool) -> bool {
        let counts = any_severity || finding.severity == Severity::Failure;
        match self {
            Self::Severity(severity) => finding.severity == severity,
            Self::Class(class) => counts && finding.class == class,
            Self::Cause(cause) => counts && finding.cause == cause,
            Self::Unhealed => counts && finding.healed_at.is_none(),
            Self::Never => false,
        }
    }
}

impl FromStr for FailOn {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        fn names<T: ValueEnum + ToString>() -> String {
            let names: Vec<_> = T::value_variants().iter().map(T::to_string).collect();
            names.join(", ")
        }
        let word = text.trim().to_ascii_lowercase();
        match word.as_str() {
            "unhealed" => Ok(Self::Unhealed),
            "never" => Ok(Self::Never),
            word => (Severity::from_str(word, false).map(Self::Severity))
                .or_else(|_| Class::from_str(word, false).map(Self::Class))
                .or_else(|_| Cause::from_str(word, false).map(Self::Cause))
                .map_err(|_| {
                    format!(
                        "expected unhealed, never, a severity ({}), a class ({}) or a cause ({})",
                        names::<Severity>(),
                        names::<Class>(),
                        names::<Cause>()
                    )
                }),
        }
    }
}
