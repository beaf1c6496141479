//! The traces and errors that the lab's scenarios left.

use std::fs;
use std::path::Path;

pub const FOLDER: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/lab");

/// Every scenario that has a trace, in order of name.
pub fn scenarios() -> Vec<String> {
    let files = fs::read_dir(FOLDER).unwrap();
    let files = files.map(|file| file.unwrap().file_name().into_string().unwrap());
    let mut names: Vec<String> = files
        .filter_map(|file| Some(file.strip_suffix(".jsonl")?.to_owned()))
        .filter(|name| !name.contains('.'))
        .collect();
    names.sort();
    assert!(!names.is_empty());
    names
}

fn existing(files: impl IntoIterator<Item = String>) -> Vec<String> {
    let paths = files.into_iter().map(|file| format!("{FOLDER}/{file}"));
    paths.filter(|path| Path::new(path).exists()).collect()
}

/// One for each node that recorded.
pub fn traces(scenario: &str) -> Vec<String> {
    existing(["", ".2", ".3"].map(|node| format!("{scenario}{node}.jsonl")))
}

/// The file with the apiserver's errors, if it printed any.
pub fn errors(scenario: &str) -> Option<String> {
    existing([format!("{scenario}.error")]).pop()
}

/// The arguments that explain a scenario's traces with its errors.
pub fn explain(scenario: &str) -> Vec<String> {
    let log = errors(scenario).into_iter();
    let log = log.flat_map(|file| ["--log".to_owned(), file]);
    let command = ["explain".to_owned()].into_iter();
    command.chain(traces(scenario)).chain(log).collect()
}
