//! The recorder in awkward conditions: copied while it writes, short of room, or without a probe.

use anyhow::{Result, ensure};
use nix::sys::signal::Signal;
use serde_json::Value;

use super::{
    Scenario,
    incident::{Ended, Incident},
    misroute::{collide, kubelet_answered},
};
use crate::lab::{Lab, Outcome, Spec, Webhook};

pub fn scenarios() -> Vec<Scenario> {
    vec![
        Scenario::new("copied-in-mid-fault", copied_in_mid_fault),
        Scenario::new("full-maps-and-ring", full_maps_and_ring),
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
