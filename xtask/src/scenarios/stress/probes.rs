//! The recorder shares a node with others: its own traffic stays small, and so does its footprint.

use std::{
    collections::BTreeSet,
    time::{Duration, Instant},
};

use anyhow::{Result, bail, ensure};
use nix::sys::signal::Signal;

use super::{connections_to, still_records};
use crate::{
    lab::{Behaviour, Lab, Outcome, Server, Spec, Trace, Webhook},
    scenarios::{
        incident::{Incident, TIMED_OUT},
        traffic::undisturbed,
    },
    wait,
};

pub fn failure_storm(lab: &Lab) -> Result<()> {
    const FAILURES: usize = 200;
    let mut incident = Incident::begin(lab, Spec::DEFAULT)?;
    let webhook = &incident.webhook;
    let fault = lab.cp().stage_address("cilium_host", webhook.pod_ip())?;
    let start = Instant::now();
    undisturbed(&incident.twin, || {
        (0..FAILURES).try_for_each(|_| {
            let Outcome::Failed(error) = webhook.call()? else {
                bail!("a call passed");
            };
            lab.keep_error(&error)
        })
    })?;
    incident.recorder.settle()?;
    // Four at once, and then one every two seconds. Failures that were read too late to have a
    // route get an allowance of their own.
    let most = 2 * (4 + start.elapsed().as_secs().div_ceil(2) as usize);
    fault.heal()?;
    let ended = incident.end()?;
    for kind in ["probe", "dataplane"] {
        let records = ended.trace.records(kind)?;
        let count = records
            .iter()
            .filter(|it| it["connection"].is_string())
            .count();
        ensure!(
            (1..=most).contains(&count),
            "{FAILURES} failures prompted {count} {kind} lines; expected 1 to {most}"
        );
    }
    ended.blames("address-collision", |it| {
        it.has("connections", FAILURES)?.proven()
    })
}

/// One server never answers the probe, and one answers it with something other than TLS.
pub fn unruly_servers(lab: &Lab) -> Result<()> {
    let spec = Spec {
        timeout_seconds: 1,
        ..Spec::DEFAULT
    };
    let patient = Spec {
        name: "twin",
        ..Spec::DEFAULT
    };
    let (webhook, twin) = (
        Webhook::install(lab, spec)?,
        Webhook::install(lab, patient)?,
    );
    let mut recorder = lab.record()?;
    let probes = |trace: &Trace, result: &str| -> Result<usize> {
        Ok(trace
            .records("probe")?
            .iter()
            .filter(|it| it["result"] == result)
            .count())
    };
    webhook.serve(Behaviour::Mute)?;
    webhook.fails_with(TIMED_OUT)?;
    let garbler = Webhook::install(
        lab,
        Spec {
            name: "garbler",
            ..spec
        },
    )?;
    garbler.pod.serve(&Server {
        identity: None,
        ..garbler.server(Behaviour::Answer)?
    })?;
    garbler.fails_with("failed calling webhook")?;
    still_records(&mut recorder, &twin)?;
    undisturbed(&twin, || {
        recorder.until("both probes to end", |trace| {
            Ok(probes(trace, "silent")? > 0 && probes(trace, "not-tls")? > 0)
        })?;
        wait::pause(Duration::from_secs(2))
    })?;
    let sockets = lab.cp().sh("ss -Htnp")?;
    let lingering =
        |line: &&str| line.contains("webhook-tracer") && line.contains(&format!(":{} ", spec.port));
    ensure!(
        !sockets.lines().any(|it| lingering(&it)),
        "a probe's socket is still open:\n{sockets}"
    );
    let trace = recorder.stop()?;
    let counts = (probes(&trace, "silent")?, probes(&trace, "not-tls")?);
    ensure!(
        counts == (1, 1),
        "one failure each should cost one probe each, not {counts:?}"
    );
    Ok(())
}

pub fn two_recorders(lab: &Lab) -> Result<()> {
    let mut incident = Incident::begin(lab, Spec::DEFAULT)?;
    let (second, _) = undisturbed(&incident.twin, || lab.record())?;
    let fault = lab
        .cp()
        .stage_address("cilium_host", incident.webhook.pod_ip())?;
    incident.fails_with("x509: certificate is valid for cp1")?;
    fault.heal()?;
    incident.webhook.recovers()?;
    let second = second.stop()?;

    let mut third = lab.record()?;
    undisturbed(&incident.twin, || {
        third.daemon.signal(Signal::SIGKILL)?;
        third.daemon.wait()
    })?;
    still_records(&mut incident.recorder, &incident.webhook)?;
    let ids = |trace: &Trace| -> Result<BTreeSet<String>> {
        let connections = connections_to(trace, &incident.webhook)?;
        Ok(connections.iter().map(|it| it["id"].to_string()).collect())
    };
    let (all, some) = (ids(&incident.recorder.copy()?)?, ids(&second)?);
    ensure!(
        some.len() == 2 && some.is_subset(&all),
        "they saw {all:?} and {some:?}"
    );

    let ended = incident.end()?;
    let both = ended
        .trace
        .explain_with(&[&second.path.to_string_lossy()])?;
    for verdict in [both, second.explain()?, ended.trace.explain()?] {
        ended
            .only_failure(&verdict, "address-collision")?
            .has("connections", 1)?
            .proven()?;
    }
    Ok(())
}
