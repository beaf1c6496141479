//! The files that a scenario leaves behind: `NAME.jsonl`, `NAME.error` and so on.

use std::{
    fs::{self, File},
    io::Write,
    path::{Path, PathBuf},
    sync::Mutex,
};

use anyhow::Result;

use super::{Lab, lock};

pub(super) struct Keep {
    dir: PathBuf,
    scenario: String,
    given: Mutex<Vec<PathBuf>>,
}

impl Keep {
    pub fn new(dir: &Path) -> Self {
        Self {
            dir: dir.into(),
            scenario: "lab".into(),
            given: Mutex::default(),
        }
    }

    /// Removes what an earlier run of the scenario left.
    pub fn begin(&mut self, scenario: &str) -> Result<()> {
        self.scenario = scenario.into();
        lock(&self.given).clear();
        for entry in fs::read_dir(&self.dir)? {
            let path = entry?.path();
            let ours = path
                .extension()
                .is_some_and(|it| it == "jsonl" || it == "error" || it == "txt");
            if ours && path.file_prefix().is_some_and(|it| it == scenario) {
                fs::remove_file(path)?;
            }
        }
        Ok(())
    }
}

impl Lab {
    /// A path for a file that outlives the lab: `SCENARIO.EXTENSION`, then `SCENARIO.2.EXTENSION`.
    pub fn artifact(&self, extension: &str) -> PathBuf {
        let Keep {
            dir,
            scenario,
            given,
        } = &self.keep;
        let mut given = lock(given);
        let mut path = dir.join(format!("{scenario}.{extension}"));
        for number in 2.. {
            if !given.contains(&path) {
                break;
            }
            path = dir.join(format!("{scenario}.{number}.{extension}"));
        }
        given.push(path.clone());
        path
    }

    /// Adds one of the apiserver's errors to `SCENARIO.error`.
    pub fn keep_error(&self, error: &str) -> Result<()> {
        let path = self.keep.dir.join(format!("{}.error", self.keep.scenario));
        Ok(writeln!(
            File::options().create(true).append(true).open(path)?,
            "{error}"
        )?)
    }
}
