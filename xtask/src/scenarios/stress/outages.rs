//! A source goes away or overruns. Recording resumes, with the state that it missed and a gap.

use std::{fs, os::unix::process::CommandExt, time::Duration};

use anyhow::{Result, ensure};
use jiff::{SignedDuration, Timestamp};
use nix::sys::signal::Signal;
use serde_json::json;

use super::{connections_to, reports_gap, still_records};
use crate::{
    lab::{Extras, Lab, Recorder, Spec, Trace, Webhook, api::path_of, tracer},
    scenarios::traffic::undisturbed,
    tools, wait,
};

const OUTAGE: Duration = Duration::from_secs(60);

pub fn netlink_overrun(lab: &Lab) -> Result<()> {
    let (cp, webhook) = (lab.cp(), Webhook::install(lab, Spec::DEFAULT)?);
    let _device = cp.stage_address("churn", "192.0.2.1".parse()?)?;
    let mut recorder = lab.record()?;
    let churn =
        "address add 192.0.2.2/32 dev churn\naddress del 192.0.2.2/32 dev churn\n".repeat(10_000);
    let last = "address del 192.0.2.1/32 dev churn\naddress add 192.0.2.3/32 dev churn\n";
    let batch = cp.write("churn.batch", churn + last)?;
    recorder.daemon.signal(Signal::SIGSTOP)?;
    undisturbed(&webhook, || {
        cp.sh(&format!("ip -batch {}", batch.display()))
    })?;
    recorder.daemon.signal(Signal::SIGCONT)?;
    recorder.until("the addresses as they are now", |trace| {
        let lines = trace.records("address")?;
        let present = |address: &str| {
            lines
                .iter()
                .rfind(|it| it["address"] == address)
                .is_some_and(|it| it["present"] == true)
        };
        let now = ["192.0.2.1/32", "192.0.2.2/32", "192.0.2.3/32"].map(present);
        Ok(now == [false, false, true] && trace.has_recovered("addresses")?)
    })?;
    still_records(&mut recorder, &webhook)?;
    let trace = recorder.stop()?;
    reports_gap(&trace, "addresses")?;
    trace.explain()?.healthy()
}

/// A new apiserver's cache begins at etcd's present revision, so it answers 410 to the old one.
pub fn watch_expired(lab: &Lab) -> Result<()> {
    let webhook = Webhook::install(lab, Spec::DEFAULT)?;
    let doomed = webhook.replica(&lab.worker)?;
    let mut recorder = lab.record()?;
    let name = format!("{}/{}", doomed.namespace, doomed.name);
    let last_line = |trace: &Trace| {
        Ok::<_, anyhow::Error>(
            trace
                .records("pod")?
                .into_iter()
                .rfind(|it| it["name"] == name),
        )
    };
    recorder.until("the second pod", |trace| Ok(last_line(trace)?.is_some()))?;
    recorder.daemon.signal(Signal::SIGSTOP)?;
    // Cut its watches, so that the deletion does not wait for it in a socket's buffer.
    lab.restart_apiservers(&Extras::default())?;
    lab.api.delete(&doomed.object(true))?;
    lab.restart_apiservers(&Extras::default())?;
    webhook.recovers()?;
    recorder.daemon.signal(Signal::SIGCONT)?;
    undisturbed(&webhook, || {
        recorder.until("the deletion that it missed", |trace| {
            Ok(last_line(trace)?.is_some_and(|it| it["object"].is_null())
                && trace.has_recovered("api")?)
        })
    })?;
    follows_the_api(lab, &mut recorder, &webhook)?;
    let trace = recorder.stop()?;
    reports_gap(&trace, "api")?;
    trace.explain()?.no_failure()
}

/// As a balancer's idle timeout does. Each watch goes on where it was, and nothing is listed again.
pub fn watches_cut(lab: &Lab) -> Result<()> {
    let webhook = Webhook::install(lab, Spec::DEFAULT)?;
    let mut recorder = lab.record()?;
    // A watch that is cut before its answer begins cannot be told from an API that has gone.
    follows_the_api(lab, &mut recorder, &webhook)?;
    recorder.settle()?;
    let before = recorder.copy()?.gaps("api")?;
    recorder.daemon.signal(Signal::SIGSTOP)?;
    let cut = lab.cp().sh(
        r#"for source in $(ss -Htnp state established 'dport = :6443' | awk '/webhook-tracer/ { print $3 }'); do
               ss -HK src $source
           done"#,
    );
    recorder.daemon.signal(Signal::SIGCONT)?;
    let cut = cut?;
    ensure!(cut.lines().count() >= 8, "too few watches were cut:\n{cut}");
    follows_the_api(lab, &mut recorder, &webhook)?;
    let after = recorder.stop()?.gaps("api")?;
    ensure!(after.len() == before.len(), "nothing was missed: {after:?}");
    Ok(())
}

/// The collision that is `proven` elsewhere is not, when the EndpointSlice could not be watched.
pub fn blind_to_the_api(lab: &Lab) -> Result<()> {
    const GROUP: u32 = 4242;
    let (cp, webhook) = (lab.cp(), Webhook::install(lab, Spec::DEFAULT)?);
    let mut record = tracer("record");
    record
        .gid(GROUP)
        .arg("--kubeconfig")
        .arg(lab.kubeconfig(cp)?);
    let mut recorder = lab.start_recorder(cp, &mut record)?;
    recorder.await_ready()?;
    let blindfold = cp.stage(
        &format!(
            "nft 'table inet blindfold {{ chain out {{ type filter hook output priority 0;
                meta skgid {GROUP} tcp dport 6443 reject with tcp reset; }}; }}'"
        ),
        "nft delete table inet blindfold",
    )?;
    undisturbed(&webhook, || {
        // Its next packet to the API is reset, and a change gives it a reason to send one.
        touch(lab, &webhook)?;
        let slices = path_of(&webhook.slice_object(&[]));
        lab.api.patch(
            &slices,
            &json!({"metadata": {"labels": {"touched": "yes"}}}),
        )?;
        recorder.until("a gap", |trace| {
            Ok(trace.gaps("api")?.iter().any(|it| it["until"].is_null()))
        })
    })?;
    let collision = cp.stage_address("cilium_host", webhook.pod_ip())?;
    webhook.fails_with("x509: certificate is valid for cp1")?;
    recorder.settle()?;
    collision.heal()?;
    webhook.recovers()?;
    blindfold.heal()?;
    follows_the_api(lab, &mut recorder, &webhook)?;
    recorder
        .stop()?
        .explain()?
        .failure("address-collision")?
        .likely()
        .map(drop)
}

/// Only the recorder's own view of the wall clock steps, through libfaketime.
pub fn clock_step(lab: &Lab) -> Result<()> {
    let (cp, webhook) = (lab.cp(), Webhook::install(lab, Spec::DEFAULT)?);
    let library = tools::command("faketime")
        .args(["-m", "-f", "+0", "printenv", "LD_PRELOAD"])
        .output()?;
    let offset = cp.write("clock-offset", "+0")?;
    let mut record = tracer("record");
    record
        .env("LD_PRELOAD", String::from_utf8(library.stdout)?.trim())
        .env("FAKETIME_TIMESTAMP_FILE", &offset)
        .envs([
            ("FAKETIME_NO_CACHE", "1"),
            ("FAKETIME_DONT_FAKE_MONOTONIC", "1"),
        ]);
    let mut recorder =
        lab.start_recorder(cp, record.arg("--kubeconfig").arg(lab.kubeconfig(cp)?))?;
    recorder.await_ready()?;
    for (steps, hours) in [(1, 2), (2, 1)] {
        undisturbed(&webhook, || {
            fs::rename(
                cp.write("clock-offset.new", format!("{hours:+}h"))?,
                &offset,
            )?;
            recorder.until("the step to be noticed", |trace| {
                Ok(trace.gaps("clock")?.len() >= steps)
            })
        })?;
        still_records(&mut recorder, &webhook)?;
        let last = connections_to(&recorder.copy()?, &webhook)?
            .pop()
            .unwrap_or_default();
        let opened: Timestamp = serde_json::from_value(last["opened"].clone())?;
        let error = opened.duration_since(Timestamp::now()) - SignedDuration::from_hours(hours);
        ensure!(
            error.abs() < SignedDuration::from_mins(1),
            "a connection is {error:#} off the new clock"
        );
    }
    let trace = recorder.stop()?;
    reports_gap(&trace, "clock")?;
    trace.explain()?.healthy()
}

pub fn apiserver_away(lab: &Lab) -> Result<()> {
    let webhook = Webhook::install(lab, Spec::DEFAULT)?;
    let mut recorder = lab.record()?;
    lab.stop_apiservers();
    wait::pause(OUTAGE)?;
    lab.restart_apiservers(&Extras::default())?;
    webhook.recovers()?;
    follows_the_api(lab, &mut recorder, &webhook)?;
    let trace = recorder.stop()?;
    ensure!(
        trace.has_recovered("api")?,
        "the outage should be a gap that has ended"
    );
    reports_gap(&trace, "api")?;
    trace.explain()?.no_failure()
}

pub fn etcd_away(lab: &Lab) -> Result<()> {
    lab.spoil();
    let webhook = Webhook::install(lab, Spec::DEFAULT)?;
    let mut recorder = lab.record()?;
    let freeze = lab.cp().cgroup().join("system/etcd/cgroup.freeze");
    fs::write(&freeze, "1")?;
    let outage = wait::pause(OUTAGE);
    fs::write(&freeze, "0")?;
    outage?;
    wait::until("the apiserver to be ready", || Ok(lab.api.ready()))?;
    follows_the_api(lab, &mut recorder, &webhook)?;
    let trace = recorder.stop()?;
    let to_etcd = trace
        .connections()?
        .into_iter()
        .find(|it| it["dialled"].to_string().contains(":2379"));
    ensure!(
        to_etcd.is_none(),
        "a connection to etcd is in the trace: {to_etcd:?}"
    );
    trace.explain()?.healthy()
}

/// Gives the webhook's pod a new label, and returns its value.
fn touch(lab: &Lab, webhook: &Webhook) -> Result<String> {
    let value = Timestamp::now().as_microsecond().to_string();
    let patch = json!({"metadata": {"labels": {"touched": value}}});
    lab.api.patch(&path_of(&webhook.pod.object(true)), &patch)?;
    Ok(value)
}

/// A change in the API and a new call both reach the trace, and no gap in the API is left open.
fn follows_the_api(lab: &Lab, recorder: &mut Recorder, webhook: &Webhook) -> Result<()> {
    let value = touch(lab, webhook)?;
    undisturbed(webhook, || {
        recorder.until("the watches to resume", |trace| {
            let seen = trace
                .records("pod")?
                .iter()
                .any(|it| it["object"]["labels"]["touched"] == value);
            Ok(seen
                && trace
                    .gaps("api")?
                    .iter()
                    .all(|gap| gap["until"].is_string()))
        })
    })?;
    still_records(recorder, webhook)
}
