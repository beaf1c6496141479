//! Situations in which a simpler rule names the wrong cause. The traces are the lab's, with
//! connections and objects written into them afterwards, so they test the rules and not the recorder.

use crate::run::run;

/// A trace, and its findings other than risks.
const EXPECTED: &[(&str, &[&str])] = &[
    ("draining-new", &["failure slow-webhook likely"]),
    ("draining-pooled", &["failure slow-webhook proven"]),
    ("handshake-limit", &["failure slow-webhook likely"]),
    ("handshake-limit-mtu", &["failure mtu-blackhole proven"]),
    ("host-address-refused", &["transient not-listening proven"]),
    ("old-hole-then-slow", &["failure slow-webhook proven"]),
    ("one-replica-refuses", &["failure not-listening likely"]),
    ("one-syn-lost", &[]),
    ("pooled-answers", &["transient not-listening likely"]),
    (
        "rollout-with-wrong-name",
        &["failure certificate-name-mismatch proven"],
    ),
    ("second-address-answers", &[]),
    ("second-port-aborted", &["failure undetermined likely"]),
    ("second-port-refused", &["failure not-listening likely"]),
    ("stream-closed", &[]),
    ("translated-late", &["failure undetermined likely"]),
    ("undeclared-port-refused", &["failure not-listening likely"]),
    ("unevaluated-rule", &["failure dropped likely"]),
    ("watch-cancelled", &[]),
];

#[test]
fn look_alikes_are_told_apart() {
    for (name, expected) in EXPECTED {
        let path = format!(
            "{}/tests/fixtures/edited/{name}.jsonl",
            env!("CARGO_MANIFEST_DIR")
        );
        let report = run(&["explain", "--format=json", &path], "").json();
        let findings = report["findings"].as_array().unwrap().iter();
        let found: Vec<String> = findings
            .filter(|it| it["severity"] != "risk")
            .map(|it| {
                ["severity", "cause", "confidence"]
                    .map(|field| it[field].as_str().unwrap())
                    .join(" ")
            })
            .collect();
        assert_eq!(found, *expected, "{name}");
        assert_ne!(report["coverage"]["connections"], 0, "{name}");
    }
}
