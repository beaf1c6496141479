//! `cargo xtask fixtures`: records the traces that the unprivileged tests read.

use std::{fs, path::Path};

use anyhow::{Result, ensure};

use crate::{
    scenarios::{self, Tally},
    workspace::{self, progress},
};

#[derive(clap::Args)]
pub struct Options {
    /// Scenarios to record [default: those that have a fixture]
    names: Vec<String>,
    /// Record with target/debug/webhook-tracer as it is
    #[arg(long)]
    no_build: bool,
}

pub fn run(options: Options) -> Result<()> {
    let fixtures = workspace::root().join("tracer/tests/fixtures/lab");
    fs::create_dir_all(&fixtures)?;
    let names = if options.names.is_empty() {
        recorded(&fixtures)?
    } else {
        options.names
    };
    ensure!(!names.is_empty(), "name the scenarios to record");
    let keep = workspace::target().join("lab");
    let lab = scenarios::Options {
        filters: names.clone(),
        no_build: options.no_build,
        keep: Some(keep.clone()),
        ..Default::default()
    };
    let mut tally = Tally::default();
    scenarios::run(&lab, &mut tally)?;
    // Only what a passing scenario recorded is known to mean what its name says.
    for name in names
        .iter()
        .filter(|name| !tally.failed.contains_key(*name) && !tally.not_run.contains(name))
    {
        ensure!(
            keep.join(format!("{name}.jsonl")).exists(),
            "no scenario `{name}` left a trace"
        );
        for file in
            ["jsonl", "2.jsonl", "3.jsonl", "error"].map(|extension| format!("{name}.{extension}"))
        {
            if keep.join(&file).exists() {
                fs::write(fixtures.join(&file), fs::read(keep.join(&file))?)?;
            }
        }
    }
    progress(format!("the fixtures are in {}", fixtures.display()));
    tally.conclude()
}

fn recorded(fixtures: &Path) -> Result<Vec<String>> {
    let mut names = Vec::new();
    for entry in fs::read_dir(fixtures)? {
        let file = entry?.file_name();
        names.extend(
            file.to_string_lossy()
                .strip_suffix(".jsonl")
                .filter(|name| !name.contains('.'))
                .map(String::from),
        );
    }
    Ok(names)
}
