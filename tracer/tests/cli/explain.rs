//! `explain`'s exit status, its limits, and its indifference to how a trace is split into files.

use std::fs;
use std::io::Write;
use std::process::Command;

use flate2::Compression;
use flate2::write::GzEncoder;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::Value;

use crate::run::{finish, run};
use crate::synthetic::Traces;

fn status(traces: &Traces, flags: &str) -> i32 {
    let folder = traces.folder();
    let args: Vec<_> = ["explain", folder.to_str().unwrap()]
        .into_iter()
        .chain(flags.split_whitespace())
        .collect();
    run(&args, "").code
}

#[test]
fn the_exit_status_follows_fail_on_and_the_apiservers_watched() {
    let (healthy, incident) = (Traces::healthy(), Traces::incident());
    for (flags, expected) in [
        ("", 0),
        ("--fail-on risk", 1),
        ("--fail-on trap,host-port-collision", 0),
        ("--expect-apiservers 2", 3),
    ] {
        assert_eq!(status(&healthy, flags), expected, "{flags}");
    }
    let cases = [
        ("", 1),
        ("--fail-on misroute", 1),
        ("--fail-on server,address-collision", 1),
        ("--fail-on server", 0),
        ("--fail-on unhealed", 0),
        ("--fail-on never --expect-apiservers 3", 0),
        ("--fail-on never --expect-apiservers 4", 3),
        ("--expect-apiservers 4", 1),
        ("--fail-on misrouted", 2),
        ("--tolerate soon", 2),
        ("no-such-file", 2),
    ];
    for (flags, expected) in cases {
        assert_eq!(status(&incident, flags), expected, "{flags}");
    }
}

fn lines_of(traces: &Traces, node: &str) -> Vec<String> {
    let text = fs::read_to_string(traces.folder().join(format!("{node}.jsonl"))).unwrap();
    text.lines().map(str::to_owned).collect()
}

#[test]
fn no_finding_that_overlaps_a_damaged_line_is_proven() {
    let mut lines = lines_of(&Traces::incident(), "cp3");
    let explain = |lines: &[String]| run(&["explain", "--format", "json"], lines.join("\n"));
    assert_eq!(
        explain(&lines).json()["findings"][0]["confidence"],
        "proven"
    );
    let at = lines
        .iter()
        .position(|line| line.contains("endpoint-slice"))
        .unwrap();
    lines[at].truncate(80);
    let run = explain(&lines);
    assert_eq!(run.json()["findings"][0]["confidence"], "likely");
    run.says(&[&format!("line {} of standard input is damaged", at + 1)]);
}

#[test]
fn input_past_a_limit_is_refused_within_256_mib() {
    let traces = Traces::healthy();
    let start = lines_of(&traces, "cp1").join("\n") + "\n";
    let gzip = |bytes: &[u8]| {
        let mut encoder = GzEncoder::new(Vec::new(), Compression::best());
        encoder.write_all(bytes).unwrap();
        encoder.finish().unwrap()
    };
    // A gigabyte each, as a thousand members.
    let endless_line = [gzip(start.as_bytes()), gzip(&[b'x'; 1 << 20]).repeat(1000)].concat();
    let bomb = [
        gzip(start.as_bytes()),
        gzip(format!("{}\n", "é".repeat(1 << 19)).as_bytes()).repeat(1000),
    ]
    .concat();
    let deep = format!("{start}{}", r#"{"type":"pod","a":"#.repeat(100_000)).into_bytes();
    let wide = format!(
        r#"{start}{{"type":"pod","a":[{}0]}}"#,
        "0,".repeat(8_000_000)
    );
    let pods: String = (0..10_001)
        .map(|pod| format!("[pod/{pod}/t] a\n"))
        .collect();
    let aliases = (1..12).fold("a0: &a0 [x]\n".to_owned(), |text, level| {
        text + &format!(
            "a{level}: &a{level} [{}]\n",
            format!("*a{},", level - 1).repeat(9)
        )
    });
    let path = traces.beside("input");
    for (command, bytes, expected) in [
        ("explain", endless_line.clone(), "16 MiB"),
        ("explain --log", endless_line, "16 MiB"),
        ("explain", gzip(&bomb), "unpacks to more"),
        ("explain", deep, "128 levels"),
        ("explain", wide.into(), "250000 values"),
        ("explain", pods.into(), "10000 logs"),
        ("check --filename", aliases.into(), "what aliases expand to"),
    ] {
        fs::write(&path, bytes).unwrap();
        let script = format!(r#"ulimit -v 262144 && exec "$0" {command} "$1""#);
        let binary = env!("CARGO_BIN_EXE_webhook-tracer");
        let run = finish(Command::new("sh").args(["-c", &script, binary]).arg(&path));
        assert!(
            run.code == 2 && run.stderr.contains(expected),
            "{expected}: {run}"
        );
    }
}

fn findings(paths: &[String]) -> Value {
    let args = ["explain", "--format", "json"]
        .into_iter()
        .chain(paths.iter().map(String::as_str));
    run(&args.collect::<Vec<_>>(), "").json()["findings"].take()
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 24, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn findings_do_not_depend_on_the_order_or_number_of_files(
        cuts in prop::array::uniform3(any::<prop::sample::Index>()),
        order in Just(vec![0, 1, 2, 3, 4, 5, 0, 3, 5]).prop_shuffle(),
    ) {
        let traces = Traces::incident();
        let expected = findings(&[traces.folder().display().to_string()]);
        prop_assert_eq!(&expected[0]["cause"], "address-collision");
        let mut files = Vec::new();
        for (node, cut) in ["cp1", "cp2", "cp3"].into_iter().zip(cuts) {
            let lines = lines_of(&traces, node);
            let (early, late) = lines[1..].split_at(cut.index(lines.len()));
            for part in [early, late] {
                let path = traces.beside(&format!("part{}", files.len()));
                fs::write(&path, [&lines[..1], part].concat().join("\n")).unwrap();
                files.push(path.display().to_string());
            }
        }
        let shuffled: Vec<_> = order.into_iter().map(|at: usize| files[at].clone()).collect();
        prop_assert_eq!(findings(&shuffled), expected);
    }
}
