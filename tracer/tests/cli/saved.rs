//! The lab's three-node incident gives one report, however its traces and errors were saved.

use std::fs;
use std::io::Write;

use flate2::Compression;
use flate2::write::GzEncoder;
use serde_json::{Value, json};

use crate::lab;
use crate::run::run;

const INCIDENT: &str = "original-incident";

fn traces() -> Vec<String> {
    let files = lab::traces(INCIDENT).into_iter();
    files
        .map(|file| fs::read_to_string(file).unwrap())
        .collect()
}

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

fn each_line(text: &str, form: impl Fn(&str) -> String) -> String {
    text.lines().map(|line| form(line) + "\n").collect()
}

/// With a segment twice, each pod's log in the runtime's format, and files of other programs.
fn ci_report(traces: &[String]) -> Vec<u8> {
    let mut archive = tar::Builder::new(Vec::new());
    let mut add = |name: &str, bytes: &[u8]| {
        let mut header = tar::Header::new_gnu();
        header.set_size(bytes.len() as u64);
        archive.append_data(&mut header, name, bytes).unwrap();
    };
    add("report/audit.log", br#"{"kind":"Event","type":"Normal"}"#);
    add("report/core", &[0, 159, 146, 150, b'\n', b'{']);
    add("report/copy.jsonl.gz", &gzip(traces[0].as_bytes()));
    for (node, trace) in traces.iter().enumerate() {
        let log = each_line(trace, |line| {
            format!("2026-03-01T10:00:00.1Z stdout F {line}")
        });
        add(
            &format!("report/node{node}/pods/tracer/0.log"),
            log.as_bytes(),
        );
    }
    gzip(&archive.into_inner().unwrap())
}

/// As `kubectl logs --prefix --timestamps --follow` prints several pods.
fn interleaved(traces: &[String]) -> String {
    let mut lines = Vec::new();
    for (pod, trace) in traces.iter().enumerate() {
        let prefix = format!("[pod/webhook-tracer-{pod}/tracer] 2026-03-01T10:00:00.1Z");
        for (number, line) in trace.lines().enumerate() {
            lines.push((
                number,
                format!("{prefix} {line}\n{prefix}  INFO a log line\n"),
            ));
        }
    }
    lines.sort();
    lines.into_iter().map(|(_, line)| line).collect()
}

#[test]
fn every_form_of_the_traces_gives_the_same_report() {
    let traces = traces();
    let joined = traces.concat();
    let explain = |bytes: &[u8]| run(&["explain", "--format", "json"], bytes);
    let expected = explain(joined.as_bytes());
    assert_eq!(expected.causes("failure"), ["address-collision"]);
    assert_eq!(expected.json()["coverage"]["apiservers_watched"], 3);
    let pretty = |line: &str| format!("{:#}", serde_json::from_str::<Value>(line).unwrap());
    let windows = format!("\u{feff}{}", joined.replace('\n', "\r\n"));
    let later =
        joined.replace(r#","time":"#, r#","novel":{"a":[1]},"time":"#) + "{\"type\":\"novelty\"}\n";
    let forms: [(&str, Vec<u8>); 7] = [
        ("a CI report", ci_report(&traces)),
        ("kubectl logs", interleaved(&traces).into()),
        ("gzip", gzip(joined.as_bytes())),
        ("jq", each_line(&joined, pretty).into()),
        (
            "PowerShell",
            windows.encode_utf16().flat_map(u16::to_le_bytes).collect(),
        ),
        (
            "cut off",
            format!("{joined}{{\"type\":\"connection\",\"ti").into(),
        ),
        ("a later release", later.into()),
    ];
    for (name, bytes) in forms {
        let run = explain(&bytes);
        assert_eq!(
            (&run.stdout, &*run.stderr),
            (&expected.stdout, ""),
            "{name}"
        );
    }
}

#[test]
fn every_form_of_the_error_is_tied_to_the_incident() {
    let errors = fs::read_to_string(lab::errors(INCIDENT).unwrap()).unwrap();
    let error = errors.lines().next().unwrap();
    let quoted = |text: &str| json!(text).to_string();
    let folded = textwrap::fill(error, 50);
    let logs = [
        format!("Error from server (InternalError): error when creating \"a.yaml\": {error}"),
        format!(
            "Error: UPGRADE FAILED: cannot patch \"a\": {error} && cannot patch \"b\": {error}"
        ),
        json!({"level": "error", "error": format!("Certificate/a dry-run failed: {error}\n")})
            .to_string(),
        json!({"MESSAGE": format!("\"Unhandled Error\" err={}", quoted(error))}).to_string(),
        format!("status:\n  message: '{}'\n", folded.replace('\n', "\n    ")),
        each_line(&folded, |line| format!("│ {line:50} │")),
    ];
    let traces = lab::traces(INCIDENT);
    let args = ["explain", "--format", "json", "--log", "-"].into_iter();
    let args: Vec<_> = args.chain(traces.iter().map(String::as_str)).collect();
    for log in logs {
        let run = run(&args, &log);
        assert_eq!(run.causes("failure"), ["address-collision"], "{log}");
        let report = run.json();
        assert_eq!(
            report["errors"][0]["finding"], report["findings"][0]["id"],
            "{log}"
        );
    }
}

/// Go checks the name before the issuer, so a kubelet's certificate never gives the second error.
#[test]
fn certificate_errors_without_a_time_are_told_apart_by_the_probes() {
    let errors = fs::read_to_string(lab::errors(INCIDENT).unwrap()).unwrap();
    let opening = errors.split_once("x509:").unwrap().0;
    let traces = lab::traces(INCIDENT);
    for leaf in [
        "is valid for elsewhere, not a.b.svc",
        "signed by unknown authority",
    ] {
        let error = format!("{opening}x509: certificate {leaf}");
        let args = ["explain", "--format", "json", "--error", &error].into_iter();
        let run = run(
            &args
                .chain(traces.iter().map(String::as_str))
                .collect::<Vec<_>>(),
            "",
        );
        assert_eq!(
            run.causes("failure"),
            ["address-collision", "undetermined"],
            "{leaf}"
        );
    }
}
