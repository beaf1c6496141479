//! The recorder in awkward conditions: copied while it writes, short of room, outliving its cluster,
//! or without a probe.

use std::{fs, path::Path, time::Duration};

use anyhow::{Result, ensure};
use nix::sys::signal::Signal;
use serde_json::Value;

use super::{
    Scenario,
    incident::{Ended, Incident, REFUSED},
    misroute::{collide, kubelet_answered},
};
use crate::{
    lab::{Cluster, Daemon, Extras, Lab, Node, Outcome, Recorder, Spec, Trace, Webhook, tracer},
    wait,
};

pub fn scenarios() -> Vec<Scenario> {
    vec![
        Scenario::new("copied-in-mid-fault", copied_in_mid_fault),
        Scenario::new("full-maps-and-ring", full_maps_and_ring),
        Scenario::new("rotation", rotation),
        Scenario::new("cluster-replaced", cluster_replaced),
        Scenario::new("cluster-beside", cluster_beside),
        Scenario::new("recorder-restarted", restarted),
        Scenario::new("undetermined", undetermined),
    ]
}

/// The recorder gets no signal and the fault no cure; the node is as good as destroyed. The live
/// report has said the same by then.
fn copied_in_mid_fault(lab: &Lab) -> Result<()> {
    let mut incident = Incident::begin(lab, Spec::DEFAULT)?;
    let _fault = collide(lab.cp(), &incident.webhook)?;
    incident.fails_with(&kubelet_answered(lab.cp(), &incident.webhook))?;
    incident.recorder.daemon.until_logged("address-collision")?;
    let verdict = incident.recorder.copy()?.explain()?;
    verdict
        .failure("address-collision")?
        .proven()?
        .has("healed_at", Value::Null)
        .map(drop)
}

/// The recorder is frozen with the least room it accepts. No call suffers, and the loss is told.
fn full_maps_and_ring(lab: &Lab) -> Result<()> {
    let names = ["first", "second", "third", "fourth"];
    let webhooks = names.map(|name| {
        Webhook::install(
            lab,
            Spec {
                name,
                ..Spec::DEFAULT
            },
        )
    });
    let webhooks = webhooks.into_iter().collect::<Result<Vec<_>>>()?;
    let mut recorder = lab.record_on(lab.cp(), &["--ring-bytes", "4096", "--map-entries", "1"])?;
    recorder.daemon.signal(Signal::SIGSTOP)?;
    for _ in 0..10 {
        for webhook in &webhooks {
            let outcome = webhook.call()?;
            ensure!(
                outcome == Outcome::Answered,
                "with the recorder full: {outcome:?}"
            );
        }
        webhooks.iter().try_for_each(Webhook::passes)?;
    }
    recorder.daemon.signal(Signal::SIGCONT)?;
    recorder.settle()?;
    let trace = recorder.stop()?;
    let counted = trace
        .records("gap")?
        .iter()
        .any(|gap| gap["count"].as_u64() > Some(0));
    ensure!(counted, "the trace should count what was lost");
    trace.explain()?.no_failure()
}

/// Healthy calls fill the budget twice over. The segment with the finding stays, and each can be read alone.
fn rotation(lab: &Lab) -> Result<()> {
    const BUDGET: u64 = 200 << 10;
    let (cp, webhook) = (lab.cp(), Webhook::install(lab, Spec::DEFAULT)?);
    let folder = cp.dir().join("rotated");
    let flags = [
        format!("--output={}/", folder.display()),
        format!("--disk-budget={BUDGET}"),
    ];
    let mut recorder = lab.record_on(cp, &[&flags[0], &flags[1], "--segment-size=40Ki"])?;
    let fault = collide(cp, &webhook)?;
    webhook.fails_with(&kubelet_answered(cp, &webhook))?;
    recorder.daemon.until_logged("address-collision")?;
    fault.heal()?;
    webhook.recovers()?;
    recorder.daemon.until_logged("healed")?;
    while recorder.output().metadata()?.len() < 2 * BUDGET {
        webhook.passes()?;
    }
    recorder.stop()?;

    let mut segments = fs::read_dir(&folder)?
        .map(|it| Ok(it?.path()))
        .collect::<Result<Vec<_>>>()?;
    segments.retain(|path| path.extension().is_some_and(|it| it == "jsonl"));
    segments.sort();
    let (mut bytes, mut numbers) = (0, Vec::new());
    for (index, path) in segments.into_iter().enumerate() {
        bytes += path.metadata()?.len();
        let segment = Trace::new(path);
        numbers.extend(segment.records("header")?[0]["segment"].as_u64());
        let verdict = segment.explain()?;
        if index == 0 {
            verdict.failure("address-collision")?.proven()?;
        } else {
            verdict.healthy()?;
        }
    }
    ensure!(
        bytes <= BUDGET && numbers.len() > 2 && numbers[1] > 1,
        "segments {numbers:?} are left, with {bytes} bytes"
    );
    Ok(())
}

/// Starts another cluster on `node`, aims the kubeconfig at it, and sees the recorder follow.
fn take_over(
    lab: &Lab,
    name: &str,
    node: &Node,
    kubeconfig: &Path,
    recorder: &mut Recorder,
) -> Result<Daemon> {
    const PORT: u16 = 6445;
    let cluster = Cluster::new(name, PORT, lab.cp())?;
    let (api, mut apiserver) = (
        cluster.api(node)?,
        cluster.start_apiserver(node, &Extras::default())?,
    );
    fs::rename(cluster.admin_kubeconfig(node)?, kubeconfig)?;
    apiserver.until("the second apiserver", || Ok(api.ready()))?;
    recorder.until("the second cluster's state", |trace| {
        let slices = trace.records("endpoint-slice")?;
        Ok(slices
            .iter()
            .any(|it| it["object"]["ports"][0]["port"] == PORT))
    })?;
    Ok(apiserver)
}

/// A pipeline destroys its cluster and makes another, with the kubeconfig in the same place.
fn cluster_replaced(lab: &Lab) -> Result<()> {
    let (cp, webhook) = (lab.cp(), Webhook::install(lab, Spec::DEFAULT)?);
    let kubeconfig = cp.write("current.conf", fs::read(lab.kubeconfig(cp)?)?)?;
    let mut recorder =
        lab.start_recorder(cp, tracer("record").arg("--kubeconfig").arg(&kubeconfig))?;
    recorder.await_ready()?;
    webhook.passes()?;
    lab.stop_apiservers();
    let _apiserver = take_over(lab, "next", cp, &kubeconfig, &mut recorder)?;
    let verdict = recorder.stop()?.explain()?;
    let coverage = &verdict.json["coverage"];
    let watched = coverage["apiservers"]
        .as_array()
        .into_iter()
        .flatten()
        .filter(|it| it["judged"] == true);
    let watched: Vec<_> = watched.filter_map(|it| it["cluster"].as_str()).collect();
    ensure!(
        matches!(watched[..], [first, second] if first != second) && coverage["connections"] == 1,
        "each cluster had one apiserver, and the first made one connection: {coverage:#}"
    );
    verdict.healthy()
}

/// The kubeconfig leads to a cluster elsewhere, until a pipeline makes one on this node. After
/// that the recorder stays, wherever the kubeconfig turns.
fn cluster_beside(lab: &Lab) -> Result<()> {
    let worker = &lab.worker;
    let elsewhere = fs::read(lab.kubeconfig(worker)?)?;
    let kubeconfig = worker.write("current.conf", &elsewhere)?;
    let mut recorder = lab.start_recorder(
        worker,
        tracer("record").arg("--kubeconfig").arg(&kubeconfig),
    )?;
    recorder.await_ready()?;
    let _apiserver = take_over(lab, "local", worker, &kubeconfig, &mut recorder)?;
    fs::write(&kubeconfig, elsewhere)?;
    wait::pause(Duration::from_millis(2500))?;
    let trace = recorder.stop()?;
    ensure!(trace.records("header")?.len() == 2, "it should move once");
    trace.explain()?.healthy()
}

/// While no recorder runs, the EndpointSlice is replaced and a colliding address goes.
fn restarted(lab: &Lab) -> Result<()> {
    let webhook = Webhook::install(lab, Spec::DEFAULT)?;
    let collision = collide(lab.cp(), &webhook)?;
    let first = lab.record()?.stop()?;
    collision.heal()?;
    lab.api.delete(&webhook.slice_object(&[]))?;
    lab.converge(&webhook.route_to(&[]))?;

    let recorder = lab.record()?;
    webhook.fails_with(REFUSED)?;
    // A shorter recording might have ended before its first lists.
    wait::pause(Duration::from_millis(1500))?;
    webhook.route(&[webhook.endpoint()])?;
    let second = Ended::of(&webhook, recorder)?.trace;
    let verdict = second.explain_beside(&[first])?;
    verdict.no_failure()?;
    verdict.finding("transient", "no-endpoints")?;
    verdict
        .finding("risk", "address-collision")?
        .healed()
        .map(drop)
}

/// With no probe nobody saw the certificate: a misdelivery and a bad certificate look alike.
fn undetermined(lab: &Lab) -> Result<()> {
    let webhook = Webhook::install(lab, Spec::DEFAULT)?;
    let mut recorder = lab.record_on(lab.cp(), &["--probe", "off"])?;
    let fault = collide(&lab.worker, &webhook)?;
    webhook.fails_with(&kubelet_answered(&lab.worker, &webhook))?;
    recorder.settle()?;
    fault.heal()?;
    Ended::of(&webhook, recorder)?.blames("undetermined", |finding| finding.mentions("probe"))
}
