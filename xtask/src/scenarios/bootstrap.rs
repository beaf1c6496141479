//! The recorder and the apiserver start in either order, and the apiserver starts again.

use anyhow::{Context, Result, ensure};

use super::{
    Scenario,
    incident::{Ended, IMPATIENT, Incident, TIMED_OUT},
    misroute::{collide, kubelet_answered},
};
use crate::lab::{Extras, Family, Lab, Outcome, Spec, Trace, Webhook};

pub fn scenarios() -> Vec<Scenario> {
    vec![
        Scenario::new("recorder-first", recorder_first),
        Scenario::new("recorder-last", recorder_last),
        Scenario::new("apiserver-restart", apiserver_restart),
        Scenario::new("apiserver-moves", apiserver_moves),
        Scenario::new("no-apiserver", no_apiserver),
    ]
}

/// The API is waited for, and the new apiserver's first webhook call is explained.
fn recorder_first(lab: &Lab) -> Result<()> {
    let webhook = Webhook::install(lab, Spec::DEFAULT)?;
    lab.stop_apiservers();
    let mut recorder = lab.record()?;
    let fault = collide(lab.cp(), &webhook)?;
    lab.restart_apiservers(&Extras::default())?;
    webhook.fails_with(&kubelet_answered(lab.cp(), &webhook))?;
    recorder.until("the watches to connect", |trace| {
        Ok(!trace.records("endpoint-slice")?.is_empty())
    })?;
    recorder.settle()?;
    fault.heal()?;
    let ended = Ended::of(&webhook, recorder)?;
    ensure!(
        !ended.trace.records("gap")?.is_empty(),
        "the time without an API should be a gap"
    );
    ended.blames("address-collision", |finding| finding.has("connections", 1))
}

/// A connection from before the recording is adopted. When it fails, the finding is only likely.
fn recorder_last(lab: &Lab) -> Result<()> {
    let webhook = Webhook::install(lab, IMPATIENT)?;
    let new = webhook.replica(&lab.worker)?;
    ensure!(webhook.call()? == Outcome::Answered);
    let mut recorder = lab.record()?;
    ensure!(webhook.call()? == Outcome::Answered);

    let _silence = webhook
        .pod
        .stage_rule(Family::V4, "filter", "INPUT -j DROP")?;
    lab.api.delete(&webhook.pod.object(false))?;
    webhook.route(&[webhook.endpoint_of(&new)])?;
    recorder.settle()?;
    webhook.fails_with(TIMED_OUT)?;
    recorder.settle()?;
    let mut webhook = webhook;
    let _old = std::mem::replace(&mut webhook.pod, new);
    let ended = Ended::of(&webhook, recorder)?;
    let connections = ended.trace.connections()?;
    ensure!(
        connections.iter().any(|it| it["adopted"] == true),
        "none is adopted: {connections:?}"
    );
    ended.blames("stale-connection", |finding| finding.likely())
}

/// Every connection is in the trace, from both lives of the apiserver.
fn apiserver_restart(lab: &Lab) -> Result<()> {
    let mut incident = Incident::begin(lab, Spec::DEFAULT)?;
    let fault = collide(lab.cp(), &incident.webhook)?;
    let expected = kubelet_answered(lab.cp(), &incident.webhook);
    incident.fails_with(&expected)?;
    lab.restart_apiservers(&Extras::default())?;
    incident.fails_with(&expected)?;
    fault.heal()?;
    let frontend = incident.webhook.frontend().to_string();
    let ended = incident.end()?;
    let seen = dialled(&ended.trace, &frontend)?;
    ensure!(
        seen == 4,
        "two good and two failed connections were made, and {seen} recorded"
    );
    ended.blames("address-collision", |finding| finding.has("connections", 2))
}

/// The running process is put into a new top-level cgroup, as k3s is by its own kubelet.
fn apiserver_moves(lab: &Lab) -> Result<()> {
    let mut incident = Incident::begin(lab, Spec::DEFAULT)?;
    let home = lab
        .apiserver(|it| lab.cp().own_view_of(it.cgroup()))
        .context("no apiserver")??;
    let away = lab.cp().own_view_of(&lab.cp().cgroup().join("k3s"))?;
    let (home, away) = (home.display(), away.display());
    let _moved = lab.cp().stage(
        &format!("mkdir {away}; cat {home}/cgroup.procs > {away}/cgroup.procs"),
        &format!("cat {away}/cgroup.procs > {home}/cgroup.procs; rmdir {away}"),
    )?;
    incident.recorder.until("the new cgroup", |trace| {
        Ok(trace
            .records("apiserver")?
            .iter()
            .any(|it| it["cgroup"] == "/k3s"))
    })?;
    let fault = collide(lab.cp(), &incident.webhook)?;
    incident.fails_with(&kubelet_answered(lab.cp(), &incident.webhook))?;
    fault.heal()?;
    incident
        .end()?
        .blames("address-collision", |finding| finding.proven())
}

fn dialled(trace: &Trace, address: &str) -> Result<usize> {
    Ok(trace
        .connections()?
        .iter()
        .filter(|it| it["dialled"] == address)
        .count())
}

/// A trace that watched no apiserver does not read as health.
fn no_apiserver(lab: &Lab) -> Result<()> {
    lab.record_on(&lab.worker, &[])?.stop()?.explain()?.exits(3)
}
