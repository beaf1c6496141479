//! Set-ups that are unusual by intent. An ordinary fault in one must not be put down to the set-up.

use anyhow::Result;
use serde_json::json;

use super::{
    Scenario,
    incident::{Ended, Incident, REFUSED},
};
use crate::lab::{
    Behaviour, Caller, Endpoint, Family, Lab, Pod, Route, Server, Spec, Webhook, tracer,
};

const OPERATOR: Spec = Spec {
    port: 9443,
    ..Spec::DEFAULT
};

pub fn scenarios() -> Vec<Scenario> {
    vec![
        Scenario::new("unusual-host-name", host_name_differs),
        Scenario::new("unusual-selector-wrong-name", broad_selector_wrong_name),
        Scenario::new("unusual-selector-no-pod", broad_selector_no_pod),
        Scenario::new("unusual-floating-address", floating_address),
        Scenario::new("unusual-published-url", published_url),
        Scenario::new("unusual-port-in-a-move", port_in_a_move),
    ]
}

/// The recorder calls its node otherwise than the API does. That makes no second node.
fn host_name_differs(lab: &Lab) -> Result<()> {
    let spec = Spec {
        host_network: true,
        ..OPERATOR
    };
    let webhook = Webhook::install_on(lab, lab.cp(), spec)?;
    let mut record = tracer("record");
    record.args(["--node-name", "ip-10-50-0-1", "--kubeconfig"]);
    let mut recorder = lab.start_recorder(lab.cp(), record.arg(lab.kubeconfig(lab.cp())?))?;
    recorder.await_ready()?;
    webhook.passes()?;
    webhook.pod.stop(spec.port);
    webhook.fails_with(REFUSED)?;
    recorder.settle()?;
    webhook.serve(Behaviour::Answer)?;
    Ended::of(&webhook, recorder)?.tolerates("not-listening", |finding| finding.proven())
}

/// The selector also matches another workload's pod, which lacks the named port and so gets no call.
fn beside_a_controller(lab: &Lab) -> Result<(Incident<'_>, Pod)> {
    let incident = Incident::begin(lab, OPERATOR)?;
    let webhook = &incident.webhook;
    let controller = lab.pod(&lab.worker, &webhook.namespace, &webhook.service)?;
    let mut object = controller.object(true);
    object["spec"]["containers"][0]["name"] = json!("controller");
    object["status"]["containerStatuses"][0]["name"] = json!("controller");
    lab.apply(&object)?;
    Ok((incident, controller))
}

fn broad_selector_wrong_name(lab: &Lab) -> Result<()> {
    let (mut incident, _controller) = beside_a_controller(lab)?;
    let webhook = &incident.webhook;
    webhook.pod.serve(&Server {
        identity: Some(webhook.ca.server(&["localhost"])?),
        ..webhook.server(Behaviour::Answer)?
    })?;
    // A recording in which the pod never answers as the webhook.
    incident.recorder = lab.record()?;
    incident.fails_with("certificate is valid for localhost")?;
    let verdict = incident.recorder.stop()?.explain()?;
    verdict.failure("certificate-name-mismatch").map(drop)
}

fn broad_selector_no_pod(lab: &Lab) -> Result<()> {
    let (mut incident, _controller) = beside_a_controller(lab)?;
    lab.api.delete(&incident.webhook.pod.object(true))?;
    incident.webhook.route(&[])?;
    incident.fails_with(REFUSED)?;
    lab.apply(&incident.webhook.pod.object(true))?;
    incident.webhook.route(&[incident.webhook.endpoint()])?;
    incident
        .end()?
        .tolerates("no-endpoints", |finding| finding.advises("has no pods"))
}

/// A Service without a selector leads to a server on the apiserver's node, at a keepalived address.
fn floating_address(lab: &Lab) -> Result<()> {
    let spec = Spec {
        host_network: true,
        ..OPERATOR
    };
    let (webhook, address) = (Webhook::prepare(lab, lab.cp(), spec)?, "192.0.2.7".parse()?);
    let _held = lab.cp().stage_address("vip", address)?;
    let (mut service, mut slice) = (webhook.service_object(), webhook.slice_object(&[]));
    service["spec"]["selector"] = json!({});
    slice["endpoints"] = json!([{"addresses": [address]}]);
    webhook.serve(Behaviour::Answer)?;
    for object in [service, slice, webhook.configuration()] {
        lab.apply(&object)?;
    }
    lab.converge(&Route {
        backends: vec![(address, spec.port).into()],
        ..webhook.route_to(&[])
    })?;
    webhook.recovers()?;
    let mut recorder = lab.record()?;
    webhook.pod.serve(&Server {
        identity: None,
        ..webhook.server(Behaviour::Answer)?
    })?;
    webhook.fails_with("server gave HTTP response to HTTPS client")?;
    recorder.settle()?;
    webhook.serve(Behaviour::Answer)?;
    Ended::of(&webhook, recorder)?.blames("not-tls", |finding| Ok(finding))
}

/// The URL names the apiserver's node, where a hostPort leads on. The certificate lacks that address.
fn published_url(lab: &Lab) -> Result<()> {
    let spec = Spec {
        caller: Caller::Url,
        ..OPERATOR
    };
    let webhook = Webhook::prepare(lab, &lab.worker, spec)?;
    let (node, pod) = (lab.cp().addresses.v4, webhook.endpoint().address);
    let rule = format!("OUTPUT -d {node} -p tcp --dport 30443 -j DNAT --to {pod}");
    let _published = lab.cp().stage_rule(Family::V4, "nat", &rule)?;
    let serve_as = |name: &str| {
        webhook.pod.serve(&Server {
            identity: Some(webhook.ca.server(&[name])?),
            ..webhook.server(Behaviour::Answer)?
        })
    };
    serve_as(&node.to_string())?;
    let mut configuration = webhook.configuration();
    configuration["webhooks"][0]["clientConfig"]["url"] = json!(format!("https://{node}:30443/"));
    lab.apply(&configuration)?;
    webhook.recovers()?;
    let mut recorder = lab.record()?;
    webhook.passes()?;
    serve_as("policy.example.net")?;
    webhook.fails_with("doesn't contain any IP SANs")?;
    recorder.settle()?;
    serve_as(&node.to_string())?;
    Ended::of(&webhook, recorder)?.blames("undetermined", |finding| {
        finding
            .mentions(format!("dnat to {pod}"))?
            .advises("certificate")
    })
}

/// A numeric targetPort moves ahead of the rollout. The new pod serves there, and the old one does not.
fn port_in_a_move(lab: &Lab) -> Result<()> {
    const NEW: u16 = 10260;
    let mut incident = Incident::begin(lab, Spec::DEFAULT)?;
    let webhook = &incident.webhook;
    let mut new = lab.pod(&lab.worker, &webhook.namespace, &webhook.service)?;
    new.ports = vec![("https", NEW)];
    new.serve(&Server {
        port: NEW,
        ..webhook.server(Behaviour::Answer)?
    })?;
    lab.apply(&new.object(false))?;
    let mut service = webhook.service_object();
    service["spec"]["ports"][0]["targetPort"] = json!(NEW);
    lab.apply(&service)?;
    let moved = |pod, ready| Endpoint {
        pod,
        address: pod.address(Family::V4, NEW),
        ready,
    };
    webhook.route(&[moved(&webhook.pod, true), moved(&new, false)])?;
    webhook.fails_with(REFUSED)?;
    incident.recorder.settle()?;
    lab.apply(&new.object(true))?;
    webhook.route(&[moved(&new, true)])?;
    incident
        .end()?
        .blames("wrong-target-port", |finding| finding.mentions(NEW))
}
