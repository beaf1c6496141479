//! One part of the cluster is behind another: the dataplane, the pool, or the pod's readiness.

use std::time::Duration;

use anyhow::{Result, ensure};

use super::{
    Scenario,
    incident::{Ended, IMPATIENT, Incident, REFUSED, TIMED_OUT},
};
use crate::{
    lab::{Behaviour, Dataplane, Endpoint, Lab, Outcome, Spec, Webhook},
    wait,
};

pub fn scenarios() -> Vec<Scenario> {
    let mut all = vec![
        Scenario::new("untranslated", untranslated),
        Scenario::new("untranslated-nftables", untranslated).under(Dataplane::Nftables),
        Scenario::new("dataplane-late", dataplane_late),
        Scenario::new("dataplane-late-nftables", dataplane_late).under(Dataplane::Nftables),
        Scenario::new("ready-too-early", ready_too_early),
        Scenario::new("stale-connection", stale_connection),
        Scenario::new("healthy-bootstrap", |lab| healthy_bootstrap(lab, 0)),
    ];
    all.extend((1..20).map(|round| {
        let dataplane = if round % 2 == 0 {
            Dataplane::Iptables
        } else {
            Dataplane::Nftables
        };
        let name = format!("healthy-bootstrap-{}", round + 1);
        Scenario::new(name, move |lab| healthy_bootstrap(lab, round))
            .under(dataplane)
            .full_only()
    }));
    all
}

/// The dataplane stopped before the Service was made, and has no entry for it.
fn untranslated(lab: &Lab) -> Result<()> {
    let twin = Webhook::install(
        lab,
        Spec {
            name: "twin",
            ..IMPATIENT
        },
    )?;
    let recorder = lab.record()?;
    lab.freeze_dataplane()?;
    let webhook = Webhook::prepare(lab, &lab.worker, IMPATIENT)?;
    webhook.serve(Behaviour::Answer)?;
    lab.apply(&webhook.pod.object(true))?;
    lab.apply(&webhook.service_object())?;
    webhook.publish(&[webhook.endpoint()])?;
    lab.apply(&webhook.configuration())?;
    let mut incident = Incident {
        recorder,
        webhook,
        twin,
    };
    incident.fails_with(TIMED_OUT)?;
    let address = incident.webhook.cluster_ip;
    incident.webhook.route(&[incident.webhook.endpoint()])?;
    incident.end()?.tolerates("untranslated", |finding| {
        finding.has("culprit_node", "cp1")?.mentions(address)
    })
}

/// The pod is ready and the dataplane still rejects. The error is that of [`ready_too_early`].
fn dataplane_late(lab: &Lab) -> Result<()> {
    let mut incident = Incident::begin(lab, Spec::DEFAULT)?;
    incident.webhook.route(&[])?;
    lab.freeze_dataplane()?;
    incident.webhook.publish(&[incident.webhook.endpoint()])?;
    incident.recorder.settle()?;
    incident.fails_with(REFUSED)?;
    incident.webhook.route(&[incident.webhook.endpoint()])?;
    incident.end()?.tolerates("stale-dataplane", |finding| {
        finding.has("culprit_node", "cp1")
    })
}

/// The pod is Ready and nothing listens. From afar, a misdelivery would look the same.
fn ready_too_early(lab: &Lab) -> Result<()> {
    let spec = Spec {
        port: 9443,
        ..Spec::DEFAULT
    };
    let mut incident = Incident::begin(lab, spec)?;
    incident.webhook.pod.stop(spec.port);
    incident.fails_with(REFUSED)?;
    incident.webhook.serve(Behaviour::Answer)?;
    let endpoint = incident.webhook.endpoint().address;
    incident.end()?.tolerates("not-listening", |finding| {
        finding.likely()?.mentions(endpoint)
    })
}

/// The pod vanishes without closing its connections, and the apiserver's pool keeps one.
fn stale_connection(lab: &Lab) -> Result<()> {
    let mut incident = Incident::begin(lab, IMPATIENT)?;
    let new = incident.webhook.replica(&lab.worker)?;
    let webhook = &incident.webhook;
    let gone = webhook.pod_ip();
    ensure!(webhook.call()? == Outcome::Answered);
    let _silence = webhook
        .pod
        .stage_rule(webhook.spec.family, "filter", "INPUT -j DROP")?;
    lab.api.delete(&webhook.pod.object(false))?;
    webhook.route(&[webhook.endpoint_of(&new)])?;
    incident.recorder.settle()?;
    incident.fails_with(TIMED_OUT)?;
    let _old = std::mem::replace(&mut incident.webhook.pod, new);
    incident
        .end()?
        .blames("stale-connection", |finding| finding.mentions(gone))
}

/// A chart is installed while calls arrive: the pod is unready for a moment, and the dataplane is
/// two seconds late. Each round shifts the calls against those changes.
fn healthy_bootstrap(lab: &Lab, round: u32) -> Result<()> {
    let recorder = lab.record()?;
    let webhook = Webhook::prepare(
        lab,
        &lab.worker,
        Spec {
            timeout_seconds: 1,
            ..Spec::DEFAULT
        },
    )?;
    let call_for = |time: Duration| -> Result<()> {
        let start = std::time::Instant::now();
        while start.elapsed() < time {
            if let Outcome::Failed(error) = webhook.call()? {
                lab.keep_error(&error)?;
            }
            wait::pause(Duration::from_millis(100) + Duration::from_millis(17) * round)?;
        }
        Ok(())
    };
    let unready = [Endpoint {
        ready: false,
        ..webhook.endpoint()
    }];
    lab.apply(&webhook.pod.object(false))?;
    if round.is_multiple_of(3) {
        lab.freeze_dataplane()?;
    }
    lab.apply(&webhook.service_object())?;
    webhook.publish(&unready)?;
    lab.apply(&webhook.configuration())?;
    call_for(Duration::from_millis(300))?;
    webhook.route(&unready)?;
    webhook.fails_with(REFUSED)?;

    lab.freeze_dataplane()?;
    webhook.serve(Behaviour::Answer)?;
    lab.apply(&webhook.pod.object(true))?;
    webhook.publish(&[webhook.endpoint()])?;
    call_for(Duration::from_secs(2))?;
    webhook.route(&[webhook.endpoint()])?;

    let verdict = Ended::of(&webhook, recorder)?.trace.explain()?;
    verdict.no_failure()?;
    verdict
        .finding("transient", "stale-dataplane")?
        .healed()
        .map(drop)
}
