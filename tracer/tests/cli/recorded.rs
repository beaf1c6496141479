//! Every cause, from traces that the lab recorded.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use crate::lab;
use crate::run::{Run, run};

/// A fixture, its failures from the traces alone, and its failures once its errors are given too.
const EXPECTED: &[(&str, &[&str], &[&str])] = &[
    ("address-collision", &["address-collision"], SAME),
    ("address-collision-ipv6", &["address-collision"], SAME),
    ("address-reused", &["address-reused"], SAME),
    ("bad-response-status", &[], &["bad-response"]),
    ("balancer-stale-backend", &["stale-dataplane"], SAME),
    (
        "caller-apiservice-unverified",
        &["remote-misdelivery"],
        SAME,
    ),
    ("certificate-expired", &["certificate-expired"], SAME),
    (
        "certificate-name-mismatch",
        &["certificate-name-mismatch"],
        SAME,
    ),
    ("certificate-untrusted", &["certificate-untrusted"], SAME),
    ("closed-mid-call", &["closed-mid-call"], SAME),
    ("dns-failure-url", &["dns-failure"], SAME),
    ("dropped-beyond", &["dropped"], SAME),
    ("endpoint-is-node", &["endpoint-is-node"], SAME),
    ("failure-ignored", &["address-collision"], SAME),
    ("foreign-rewrite", &["foreign-rewrite"], SAME),
    ("healthy", &[], SAME),
    ("healthy-bootstrap", &[], UNDATED),
    ("healthy-host-network", &[], SAME),
    ("healthy-rolling-update", &[], SAME),
    ("mtu-blackhole-request", &["mtu-blackhole"], SAME),
    ("no-endpoints", &[], &["no-endpoints"]),
    ("no-endpoints-deadlock", &["no-endpoints"], SAME),
    ("no-route-to-pod", &["no-route"], SAME),
    ("not-tls", &["not-tls"], SAME),
    ("original-incident", &["address-collision"], SAME),
    (
        "port-then-metrics-server",
        &["wrong-target-port"],
        &["service-port-missing", "wrong-target-port"],
    ),
    ("proxied", &["proxied"], SAME),
    ("ready-too-early", &[], &["not-listening"]),
    ("remote-collision", &["remote-misdelivery"], SAME),
    ("selector-overlap", &["selector-overlap"], SAME),
    ("service-headless", &[], &["service-type-unsupported"]),
    ("service-missing", &[], &["service-missing"]),
    ("service-port-missing", &[], &["service-port-missing"]),
    ("slow-webhook", &["slow-webhook"], SAME),
    ("stale-connection", &["stale-connection"], SAME),
    ("stale-dataplane", &["stale-dataplane"], SAME),
    ("translated-out-of-sight", &["undetermined"], SAME),
    ("tunnelled", &[], &["tunnelled"]),
    (
        "two-faults-at-once",
        &["address-collision", "certificate-untrusted"],
        SAME,
    ),
    ("two-traces-collision", &["address-collision"], SAME),
    ("untranslated", &[], &["untranslated"]),
];
const SAME: &[&str] = &["the same"];
/// Its errors bear no time and fit several findings, so what they raise depends on the run.
const UNDATED: &[&str] = &["not compared"];
const TRAPS: [&str; 3] = ["host-port-collision", "cidr-overlap", "numeric-target-port"];

fn path(relative: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(relative)
}

/// Explains all the traces of one scenario together.
fn explain(name: &str, more: &[&str]) -> Run {
    let traces = lab::traces(name);
    let args = ["explain"]
        .into_iter()
        .chain(traces.iter().map(String::as_str));
    run(&Vec::from_iter(args.chain(more.iter().copied())), "")
}

fn all_causes() -> BTreeSet<String> {
    let schema = run(&["schema", "findings"], "").json();
    let names = schema["$defs"]["Cause"]["enum"].as_array().unwrap().iter();
    names.map(|it| it.as_str().unwrap().to_owned()).collect()
}

#[test]
fn each_trace_gives_its_cause() {
    for (name, alone, given) in EXPECTED {
        let report = explain(name, &["--format=json"]);
        assert_eq!(report.causes("failure"), *alone, "{name}: {report}");
        assert_eq!(report.code, i32::from(!alone.is_empty()), "{name}");
        if let Some(errors) = lab::errors(name).filter(|_| *given != UNDATED) {
            let report = explain(name, &["--format=json", "--log", &errors]);
            let expected = if *given == SAME { alone } else { given };
            assert_eq!(report.causes("failure"), *expected, "{name}: {report}");
        }
    }
}

#[test]
fn every_fixture_is_expected_and_every_cause_has_one() {
    let found = lab::scenarios();
    let listed = EXPECTED.iter().map(|(name, ..)| (*name).to_owned());
    assert_eq!(BTreeSet::from_iter(found), BTreeSet::from_iter(listed));

    let mut missing = all_causes();
    let covered = EXPECTED
        .iter()
        .flat_map(|(_, alone, given)| alone.iter().chain(*given));
    for cause in covered.chain(&TRAPS) {
        missing.remove(*cause);
    }
    assert!(missing.is_empty(), "no fixture has {missing:?}");
}

#[test]
fn the_manual_has_every_cause_with_symptom_evidence_and_fix() {
    let manual = fs::read_to_string(path("../docs/causes.md")).unwrap();
    let rows = manual.lines().filter_map(|line| {
        let cells: Vec<&str> = line
            .strip_prefix("| `")?
            .strip_suffix(" |")?
            .split(" | ")
            .collect();
        let complete = cells.len() == 4 && cells.iter().all(|cell| !cell.trim().is_empty());
        complete.then(|| cells[0].trim_end_matches('`').to_owned())
    });
    assert_eq!(BTreeSet::from_iter(rows), all_causes());
}

#[test]
fn the_collision_is_told_with_its_evidence_and_fix() {
    explain("original-incident", &[]).says(&[
        "FAILURE  address-collision (proven)  policy-system/policy-webhook, from cp2",
        "3 connections",
        "healed",
        "the Service's ClusterIP",
        "a ready endpoint since",
        "local, dev lo",
        "/32 on cp2's cilium_host since",
        "kubelet, pid",
        "1 of 3 watched apiservers",
        "Ruled out  stale-dataplane",
        "separate ranges",
    ]);
}

/// Which of these Go reports depends on which of its goroutines notices first.
#[test]
fn every_wording_of_a_closed_connection_is_tied_to_it() {
    let recorded = fs::read_to_string(lab::errors("closed-mid-call").unwrap()).unwrap();
    let opening = recorded.trim_end().strip_suffix("EOF").unwrap();
    for leaf in [
        "unexpected EOF",
        "write: broken pipe",
        "read: connection reset by peer",
        "use of closed network connection",
        "http: server closed idle connection",
        "readLoopPeekFailLocked: remote error: tls: certificate required",
        "readLoopPeekFailLocked: EOF",
    ] {
        let error = format!("{opening}{leaf}");
        let report = explain("closed-mid-call", &["--format=json", "--error", &error]);
        assert_eq!(report.causes("failure"), ["closed-mid-call"], "{leaf}");
        assert!(report.json()["errors"][0]["finding"].is_string(), "{leaf}");
    }
}

#[test]
fn the_noise_of_a_start_fails_only_past_the_tolerance() {
    let tolerant = explain("healthy-bootstrap", &["--format=json"]);
    assert!(
        tolerant
            .causes("transient")
            .contains(&"stale-dataplane".into())
    );
    let strict = explain("healthy-bootstrap", &["--format=json", "--tolerate=1s"]);
    assert!(strict.causes("failure").contains(&"stale-dataplane".into()));
    assert_eq!((tolerant.code, strict.code), (0, 1));
}

/// The fixture without the lines of these types.
fn without(name: &str, types: &[&str]) -> Run {
    let trace = fs::read_to_string(&lab::traces(name)[0]).unwrap();
    let kept = trace.lines().filter(|line| {
        !types
            .iter()
            .any(|it| line.starts_with(&format!("{{\"type\":\"{it}\"")))
    });
    run(
        &["explain", "--format=json", "--tolerate=0s", "-"],
        kept.collect::<Vec<_>>().join("\n"),
    )
}

#[test]
fn less_evidence_gives_less_certainty_and_never_another_cause() {
    let kinds: [&[&str]; 6] = [
        &["probe"],
        &["dataplane"],
        &["dataplane", "ruleset-change"],
        &["address"],
        &["listeners"],
        &["programs"],
    ];
    for (name, ..) in EXPECTED {
        let whole = without(name, &[]).causes("failure");
        for types in kinds {
            let allowed = |cause: &String| whole.contains(cause) || cause == "undetermined";
            let report = without(name, types);
            assert!(
                report.causes("failure").iter().all(allowed),
                "{name} without {types:?}: {:?}",
                report.causes("failure")
            );
        }
    }
    assert_eq!(
        without("certificate-untrusted", &["probe"]).causes("failure"),
        ["undetermined"]
    );
    let unread = without("foreign-rewrite", &["ruleset-change", "dataplane"]).json();
    assert_eq!(unread["findings"][0]["confidence"], "likely");
}

#[test]
fn traces_of_format_1_keep_their_findings() {
    let folder = path("tests/fixtures/format-1").display().to_string();
    let report = run(&["explain", "--format=json", &folder], "");
    let causes = BTreeSet::from_iter(report.causes("failure"));
    let expected = [
        "address-collision",
        "dns-failure",
        "dropped",
        "proxied",
        "stale-dataplane",
    ];
    assert_eq!(
        causes,
        BTreeSet::from(expected.map(String::from)),
        "{report}"
    );
    assert!(
        !report.json()["coverage"]["gaps"]
            .to_string()
            .contains("damaged")
    );
}

#[test]
fn the_time_between_two_recordings_of_a_node_is_a_gap() {
    let later = lab::traces("healthy-host-network");
    let report = explain("healthy", &["--format=json", &later[0]]).json();
    let coverage = &report["coverage"];
    let (recordings, gap) = (&coverage["recordings"], &coverage["gaps"][0]);
    assert_eq!(gap["source"], "connections", "{coverage}");
    assert_eq!(
        (&gap["from"], &gap["until"]),
        (&recordings[0]["until"], &recordings[1]["from"])
    );
}
