//! `explain`'s formats, `--timeline`, and narrowing.

use std::process::{Command, Stdio};

use serde_json::{Value, json};

use crate::run::{Run, finish};
use crate::synthetic::{POLICY, Recording, Traces, with_webhooks};

pub const HOSTILE: &str = "</script><img src=x onerror=alert(1)>\u{1b}[2J[a](//a.test)";

fn command(traces: &Traces, args: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_webhook-tracer"));
    command
        .env_clear()
        .arg("explain")
        .arg(traces.folder())
        .args(args);
    command
}

pub fn explain(traces: &Traces, args: &[&str]) -> Run {
    finish(&mut command(traces, args))
}

/// With markup in an SNI, a certificate's name, a rule's comment and a proxy's reply.
pub fn hostile_traces() -> Traces {
    let mut recording = with_webhooks("cp1");
    recording.collide(POLICY, &[200.0]);
    let id = recording.last()["id"].clone();
    let certificate = json!({
        "subject": HOSTILE, "issuer": HOSTILE, "names": [HOSTILE], "der": "",
        "not_before": "2026-01-01T00:00:00Z", "not_after": "2027-01-01T00:00:00Z",
    });
    recording.add("probe", 200.1, json!({
        "connection": id, "target": "10.244.9.1:10250", "sni": "policy-webhook.policy-system.svc",
        "local": true, "result": "certificate", "chain": [certificate],
    }));
    let rule = json!({
        "table": "ip nat", "chain": "OUTPUT", "handle": 7, "text": HOSTILE, "certain": true,
        "action": {"kind": "redirect", "port": 1},
    });
    let change =
        json!({"writer": {"pid": 1, "name": "nft"}, "tables": ["ip nat"], "added": [rule]});
    recording.add("ruleset-change", 100.0, change);
    let named = recording.call(POLICY, 300.0);
    (named["service"], named["sni"]) = (Value::Null, HOSTILE.into());
    let proxied = recording.call(POLICY, 400.0);
    let target = "policy-webhook.policy-system.svc:443";
    proxied["proxy"] = json!({"target": target, "status": 503, "reason": HOSTILE});
    Traces::of([recording])
}

/// The words of a text, wherever its lines were broken.
fn unwrapped(text: &str) -> String {
    text.split_whitespace().collect::<Vec<_>>().join(" ")
}

#[test]
fn a_clean_report_says_what_it_cannot_see() {
    let traces = Traces::healthy();
    for format in ["text", "markdown", "junit", "html"] {
        let run = explain(&traces, &["--format", format]);
        assert_eq!(run.code, 0, "{}", run.stderr);
        assert!(
            run.stdout
                .contains("No failure in 54 connections of 1 apiserver")
        );
        assert!(run.stdout.contains("HTTP results are encrypted"));
    }
}

#[test]
fn a_blind_report_is_not_green() {
    let traces = Traces::healthy();
    for format in ["text", "markdown", "junit", "html"] {
        let run = explain(&traces, &["--format", format, "--expect-apiservers", "3"]);
        assert_eq!(run.code, 3);
        assert!(run.stdout.contains("Only 1 of 3 expected apiservers"));
        assert_eq!(run.stdout.contains("errors=\"1\""), format == "junit");
    }
    let mut lossy = with_webhooks("cp1");
    lossy.call(POLICY, 60.0);
    lossy.gap("connections", 70.0, 80.0, "the ring buffer was full");
    assert!(
        explain(&Traces::of([lossy]), &[])
            .stdout
            .contains("but the traces have gaps")
    );
    let idle = explain(&Traces::of([Recording::on("cp1")]), &[]);
    assert!(idle.stdout.contains("No webhook connection was seen"));
}

#[test]
fn junit_follows_fail_on() {
    let traces = Traces::incident();
    for (fail_on, failures) in [("failure", 1), ("unhealed", 0), ("never", 0)] {
        let run = explain(&traces, &["--format", "junit", "--fail-on", fail_on]);
        assert_eq!(run.code, failures);
        assert_eq!(run.stdout.matches("<failure ").count(), failures as usize);
    }
}

#[test]
fn the_timeline_tells_the_story_in_order() {
    let args = ["--timeline", "--service", "policy-webhook"];
    let text = unwrapped(&explain(&Traces::incident(), &args).stdout);
    let mut rest = text.as_str();
    for step in [
        "10:40:20.000 config ValidatingWebhookConfiguration/policy created",
        "10:40:30.000 endpoints policy-system/policy-webhook: 1 of 1 ready, 10.244.9.1:10250",
        "10:41:00.000 ok 7 connections from cp3 to policy-system/policy-webhook",
        "10:43:10.000 process pod kube-system/cilium-x7k2p on cp3 restarted",
        "10:43:15.000 address 10.244.9.1/32 added to cilium_host on cp3",
        "10:43:20.000 failure address-collision: 5 connections from cp3",
        "10:44:41.000 address 10.244.9.1/32 removed",
        "healed address-collision",
        "10:45:00.500 dataplane kube-proxy, pid 1200, changed ip nat on cp3",
        "10:46:40.000 gap until 10:46:55.000: connections on cp1",
        "10:48:40.000 process kube-apiserver, pid 900, ended on cp2",
        "FAILURE address-collision",
    ] {
        rest = rest
            .split_once(step)
            .unwrap_or_else(|| panic!("{step:?} in {text}"))
            .1;
    }
    assert!(!text.contains("quota"));
}

#[test]
fn narrowing_decides_what_is_shown_and_what_fails() {
    let traces = Traces::incident();
    for (args, failures, connections) in [
        (&["--service", "policy-system/policy-webhook"][..], 1, 66),
        (&["--service", "policy-webhook.policy-system.svc"], 1, 66),
        (&["--service", "quota-webhook"], 0, 66),
        (&["--until", "10:43:19"], 0, 42),
        (&["--since", "10:43:20", "--until", "10:43:20"], 1, 3),
        (&["--since", "5m"], 0, 60),
    ] {
        let run = explain(&traces, &[args, &["--format", "json"]].concat());
        assert_eq!(run.code, failures, "{args:?}: {}", run.stderr);
        let report = run.json();
        assert_eq!(report["coverage"]["connections"], connections, "{args:?}");
        assert!(
            report["coverage"]["notes"]
                .to_string()
                .contains("Narrowed to")
        );
        for format in ["text", "json", "markdown", "junit", "html"] {
            let run = explain(&traces, &[args, &["--format", format]].concat());
            let shown = run.stdout.contains("address-collision");
            assert_eq!(shown, failures == 1, "{args:?} as {format}");
        }
    }
}

#[test]
fn narrowing_to_nothing_is_an_error() {
    let traces = Traces::healthy();
    for (args, message) in [
        (
            &["--service", "polcy"][..],
            "it has policy-system/policy-webhook, quota-system/",
        ),
        (
            &["--since", "12:00"],
            "the traces run from 2026-03-01 10:40:00 UTC",
        ),
        (
            &["--since", "10:45", "--until", "10:44"],
            "--since is later than --until",
        ),
        (&["--until", "noon"], "a time of day in UTC"),
        (&["--timeline", "--format", "json"], "--timeline goes with"),
    ] {
        let run = explain(&traces, args);
        assert_eq!((run.code, &*run.stdout), (2, ""), "{args:?}");
        assert!(run.stderr.contains(message), "{}", run.stderr);
    }
}

#[test]
fn findings_of_two_clusters_say_which() {
    let mut elsewhere = with_webhooks("cp2");
    elsewhere.collide(POLICY, &[200.0]);
    let traces = Traces::of([with_webhooks("cp1"), elsewhere]);
    let file = traces.folder().join("cp2.jsonl");
    let text = std::fs::read_to_string(&file).unwrap();
    assert!(!explain(&traces, &[]).stdout.contains("in cluster"));
    std::fs::write(file, text.replace(r#""one""#, r#""two""#)).unwrap();
    let text = unwrapped(&explain(&traces, &[]).stdout);
    for phrase in [
        "scope in cluster two",
        "on cp1 in cluster one",
        "on cp2 in cluster two",
    ] {
        assert!(text.contains(phrase), "{text}");
    }
}

#[test]
fn colour_is_for_terminals_that_want_it() {
    let traces = Traces::incident();
    let coloured = |variables: &[(&str, &str)]| {
        let mut command = command(&traces, &[]);
        finish(command.envs(variables.iter().copied()))
            .stdout
            .contains('\u{1b}')
    };
    assert!(!coloured(&[("TERM", "xterm")]));
    assert!(coloured(&[("CLICOLOR_FORCE", "1")]));
    assert!(!coloured(&[("CLICOLOR_FORCE", "1"), ("NO_COLOR", "1")]));
}

#[test]
fn text_from_the_wire_stays_text() {
    let traces = hostile_traces();
    for format in ["text", "json", "markdown", "junit", "html"] {
        let timeline = ["text", "markdown"]
            .contains(&format)
            .then_some("--timeline");
        let output = finish(command(&traces, &["--format", format]).args(timeline)).stdout;
        assert!(
            output.contains("onerror") && !output.contains('\u{1b}'),
            "{output}"
        );
        match format {
            "html" | "junit" => assert!(!output.contains("<img")),
            "markdown" => assert!(!output.split('`').step_by(2).any(|it| it.contains("img"))),
            _ => {}
        }
    }
}

#[test]
fn a_closed_pipe_keeps_the_exit_code() {
    let traces = Traces::incident();
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    let run = finish(command(&traces, &[]).stdout(Stdio::from(writer)));
    assert_eq!((run.code, &*run.stderr), (1, ""));
}
