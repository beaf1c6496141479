//! Every part of the apiserver that calls a Service, failures that no user sees, and several
//! faults in one trace.

use anyhow::{Context, Result, ensure};
use serde_json::json;

use super::{
    Scenario,
    incident::Incident,
    misroute::{collide, kubelet_answered},
    server::serve_untrusted,
};
use crate::{
    lab::{Authority, Behaviour, Caller, Family, Lab, Outcome, Server, Spec, Webhook, api},
    wait,
};

pub fn scenarios() -> Vec<Scenario> {
    vec![
        Scenario::new("caller-mutating", |lab| misrouted(lab, Caller::Mutating)),
        Scenario::new("caller-conversion", |lab| {
            misrouted(lab, Caller::Conversion)
        }),
        Scenario::new("caller-apiservice", apiservice_untrusted),
        Scenario::new("caller-apiservice-unverified", apiservice_unverified),
        Scenario::new("failure-ignored", failure_ignored),
        Scenario::new("two-faults-at-once", two_faults_at_once),
        Scenario::new("two-faults-in-turn", two_faults_in_turn),
    ]
}

const UNKNOWN_AUTHORITY: &str = "x509: certificate signed by unknown authority";

fn misrouted(lab: &Lab, caller: Caller) -> Result<()> {
    let mut incident = Incident::begin(
        lab,
        Spec {
            caller,
            ..Spec::DEFAULT
        },
    )?;
    let fault = collide(lab.cp(), &incident.webhook)?;
    incident.fails_with(&kubelet_answered(lab.cp(), &incident.webhook))?;
    fault.heal()?;
    incident
        .end()?
        .blames("address-collision", |finding| finding.proven())
}

const AGGREGATED: Spec = Spec {
    caller: Caller::ApiService,
    ..Spec::DEFAULT
};

/// The aggregator dials at times of its own, so the port must stay open while the server changes.
fn apiservice_untrusted(lab: &Lab) -> Result<()> {
    let mut incident = Incident::begin(lab, AGGREGATED)?;
    let webhook = &incident.webhook;
    webhook.pod.serve(&Server {
        port: 8443,
        identity: Some(Authority::new("another-ca")?.server(&[&webhook.server_name()])?),
        behaviour: Behaviour::Answer,
    })?;
    let rule = "PREROUTING -p tcp -j REDIRECT --to-ports 8443";
    let fault = webhook.pod.stage_rule(Family::V4, "nat", rule)?;
    webhook.drop_pool()?;
    incident.fails_with(UNKNOWN_AUTHORITY)?;
    fault.heal()?;
    incident.end()?.blames("certificate-untrusted", |finding| {
        finding.mentions("another-ca")
    })
}

/// As metrics-server's chart has it. The handshake with the worker's kubelet succeeds, and the
/// only sign is an answer that the real server would not give.
fn apiservice_unverified(lab: &Lab) -> Result<()> {
    let webhook = Webhook::install(lab, AGGREGATED)?;
    let twin = Spec {
        name: "twin",
        ..AGGREGATED
    };
    let twin = Webhook::install(lab, twin)?;
    for each in [&webhook, &twin] {
        let unverified = json!({"spec": {"caBundle": null, "insecureSkipTLSVerify": true}});
        lab.api
            .patch(&api::path_of(&each.configuration()), &unverified)?;
    }
    serve_untrusted(&twin)?;
    twin.recovers()?;
    let recorder = lab.record()?;
    webhook.passes()?;
    let mut incident = Incident {
        recorder,
        webhook,
        twin,
    };
    let fault = collide(&lab.worker, &incident.webhook)?;
    incident.webhook.drop_pool()?;
    incident.fails_with("404 page not found")?;
    fault.heal()?;
    // The connection to the kubelet is a good one, and would stay in the pool.
    incident.webhook.drop_pool()?;
    incident.end()?.blames("remote-misdelivery", |finding| {
        finding
            .mentions("worker")?
            .has("hidden", "skips-verification")
    })
}

/// The request passes unchecked, and only the apiserver's log tells.
fn failure_ignored(lab: &Lab) -> Result<()> {
    let mut incident = Incident::begin(
        lab,
        Spec {
            ignore_failures: true,
            ..Spec::DEFAULT
        },
    )?;
    let fault = collide(lab.cp(), &incident.webhook)?;
    ensure!(
        incident.webhook.call()? == Outcome::Skipped,
        "the failure should be ignored"
    );
    let expected = kubelet_answered(lab.cp(), &incident.webhook);
    wait::until("the apiserver to log the failure", || {
        let log = lab
            .apiserver(|daemon| daemon.log())
            .context("no apiserver runs")?;
        let line = log
            .lines()
            .rfind(|line| line.contains("failing open") && line.contains(&expected));
        line.map(|line| lab.keep_error(line))
            .transpose()
            .map(|kept| kept.is_some())
    })?;
    incident.twin.passes()?;
    incident.recorder.settle()?;
    fault.heal()?;
    incident.end()?.blames("address-collision", |finding| {
        finding.has("hidden", "failure-policy-ignore")
    })
}

fn two_faults_at_once(lab: &Lab) -> Result<()> {
    let other = Webhook::install(
        lab,
        Spec {
            name: "quota",
            ..Spec::DEFAULT
        },
    )?;
    let mut incident = Incident::begin(lab, Spec::DEFAULT)?;
    let fault = collide(lab.cp(), &incident.webhook)?;
    serve_untrusted(&other)?;
    other.fails_with(UNKNOWN_AUTHORITY)?;
    incident.fails_with(&kubelet_answered(lab.cp(), &incident.webhook))?;
    fault.heal()?;
    other.serve(Behaviour::Answer)?;
    other.passes()?;
    let service = incident.webhook.id();
    let verdict = incident.end()?.trace.explain()?;
    let [collision, untrusted] =
        verdict.failures(["address-collision", "certificate-untrusted"])?;
    collision.has("service", service)?;
    untrusted.has("service", other.id()).map(drop)
}

/// The second fault is there when the first heals, so no good call lies between them.
fn two_faults_in_turn(lab: &Lab) -> Result<()> {
    let mut incident = Incident::begin(lab, Spec::DEFAULT)?;
    let fault = collide(lab.cp(), &incident.webhook)?;
    incident.fails_with(&kubelet_answered(lab.cp(), &incident.webhook))?;
    serve_untrusted(&incident.webhook)?;
    fault.heal()?;
    incident.fails_with(UNKNOWN_AUTHORITY)?;
    incident.webhook.serve(Behaviour::Answer)?;
    let verdict = incident.end()?.trace.explain()?;
    for finding in verdict.failures(["address-collision", "certificate-untrusted"])? {
        finding.has("connections", 1)?;
    }
    Ok(())
}
