//! The six ways to get "certificate is valid for NODE", each with a real kubelet answering.

use std::net::SocketAddr;

use anyhow::Result;

use super::{Scenario, incident::Incident};
use crate::lab::{Dataplane, Endpoint, Family, Fault, KUBELET_PORT, Lab, Node, Spec, Webhook};

type Way = fn(&Lab, Incident) -> Result<()>;

const ON_THIS_NODE: [(&str, Way); 4] = [
    ("address-collision", address_collision),
    ("endpoint-is-node", endpoint_is_node),
    ("stale-dataplane", stale_dataplane),
    ("foreign-rewrite", foreign_rewrite),
];

const ON_ANOTHER_NODE: [(&str, Way); 2] = [
    ("remote-collision", remote_collision),
    ("remote-rewrite", remote_rewrite),
];

pub fn scenarios() -> Vec<Scenario> {
    let mut all = Vec::new();
    let variant = |(name, way): (&str, Way), suffix, family| {
        let spec = Spec {
            family,
            ..Spec::DEFAULT
        };
        Scenario::new(format!("{name}{suffix}"), move |lab| {
            way(lab, Incident::begin(lab, spec)?)
        })
    };
    for way in ON_THIS_NODE.into_iter().chain(ON_ANOTHER_NODE) {
        all.push(variant(way, "", Family::V4));
        all.push(variant(way, "-ipv6", Family::V6));
    }
    for way @ (name, run) in ON_THIS_NODE {
        let later = move |lab: &Lab| run(lab, with_later_balancer(lab)?);
        all.extend([
            variant(way, "-nftables", Family::V4).under(Dataplane::Nftables),
            variant(way, "-nftables-ipv6", Family::V6)
                .under(Dataplane::Nftables)
                .full_only(),
            variant(way, "-balancer", Family::V4).under(Dataplane::Balancer),
            variant(way, "-balancer-ipv6", Family::V6)
                .under(Dataplane::Balancer)
                .full_only(),
            Scenario::new(format!("{name}-later-balancer"), later).under(Dataplane::Balancer),
        ]);
    }
    all
}

/// The balancer attaches anew once the recorder has, as when Cilium's agent restarts.
fn with_later_balancer(lab: &Lab) -> Result<Incident<'_>> {
    let incident = Incident::begin(lab, Spec::DEFAULT)?;
    lab.use_dataplane(Dataplane::None)?;
    lab.use_dataplane(Dataplane::Balancer)?;
    for webhook in [&incident.webhook, &incident.twin] {
        webhook.route(&[webhook.endpoint()])?;
        webhook.passes()?;
    }
    Ok(incident)
}

/// What the apiserver says when `node`'s kubelet answers in a webhook's place.
pub fn kubelet_answered(node: &Node, webhook: &Webhook) -> String {
    format!(
        "x509: certificate is valid for {}, not {}",
        node.name(),
        webhook.server_name()
    )
}

pub fn kubelet(node: &Node, family: Family) -> SocketAddr {
    SocketAddr::new(node.addresses.get(family), KUBELET_PORT)
}

/// The webhook's endpoint, with its node's address where the pod's should be.
pub fn node_as_endpoint<'a>(webhook: &'a Webhook) -> Endpoint<'a> {
    Endpoint {
        address: kubelet(&webhook.pod.node, webhook.spec.family),
        ..webhook.endpoint()
    }
}

/// `node` takes the pod's address for its own.
pub fn collide(node: &Node, webhook: &Webhook) -> Result<Fault> {
    node.stage_address("cilium_host", webhook.pod_ip())
}

fn address_collision(lab: &Lab, mut incident: Incident) -> Result<()> {
    let address = incident.webhook.pod_ip();
    let fault = collide(lab.cp(), &incident.webhook)?;
    incident.fails_with(&kubelet_answered(lab.cp(), &incident.webhook))?;
    fault.heal()?;
    incident.end()?.blames("address-collision", |finding| {
        finding
            .proven()?
            .has("culprit_node", "cp1")?
            .has("observed_from", ["cp1"])?;
        finding
            .mentions(address)?
            .mentions("cilium_host")?
            .mentions("kubelet")
    })
}

fn endpoint_is_node(lab: &Lab, mut incident: Incident) -> Result<()> {
    let family = incident.webhook.spec.family;
    incident
        .webhook
        .route(&[node_as_endpoint(&incident.webhook)])?;
    incident.fails_with(&kubelet_answered(&lab.worker, &incident.webhook))?;
    incident.webhook.route(&[incident.webhook.endpoint()])?;
    incident.end()?.blames("endpoint-is-node", |finding| {
        finding
            .proven()?
            .mentions(lab.worker.addresses.get(family))?
            .mentions("worker")
    })
}

/// The slice listed the node once. It is right again, but the dataplane has stopped following.
fn stale_dataplane(lab: &Lab, mut incident: Incident) -> Result<()> {
    let family = incident.webhook.spec.family;
    incident
        .webhook
        .route(&[node_as_endpoint(&incident.webhook)])?;
    lab.freeze_dataplane()?;
    incident.webhook.publish(&[incident.webhook.endpoint()])?;
    incident.recorder.settle()?;
    incident.fails_with(&kubelet_answered(&lab.worker, &incident.webhook))?;
    incident.webhook.route(&[incident.webhook.endpoint()])?;
    incident.end()?.blames("stale-dataplane", |finding| {
        finding
            .proven()?
            .has("culprit_node", "cp1")?
            .mentions(kubelet(&lab.worker, family))
    })
}

fn foreign_rewrite(lab: &Lab, mut incident: Incident) -> Result<()> {
    let family = incident.webhook.spec.family;
    let target = kubelet(&lab.worker, family);
    let matched = match lab.dataplane() {
        // The balancer has replaced the ClusterIP before netfilter sees a packet.
        Dataplane::Balancer => incident.webhook.pod_ip(),
        _ => incident.webhook.cluster_ip,
    };
    let rule = format!("OUTPUT -p tcp -d {matched} -j DNAT --to-destination {target}");
    let fault = lab.cp().stage_rule(family, "nat", &rule)?;
    incident.fails_with(&kubelet_answered(&lab.worker, &incident.webhook))?;
    fault.heal()?;
    incident.end()?.blames("foreign-rewrite", |finding| {
        finding
            .proven()?
            .has("culprit_node", "cp1")?
            .mentions(target)
    })
}

fn remote_collision(lab: &Lab, incident: Incident) -> Result<()> {
    remote(lab, incident, |webhook| collide(&lab.worker, webhook))
}

fn remote_rewrite(lab: &Lab, incident: Incident) -> Result<()> {
    remote(lab, incident, |webhook| {
        let family = webhook.spec.family;
        let (pod, target) = (webhook.pod_ip(), kubelet(&lab.worker, family));
        let rule = format!("PREROUTING -p tcp -d {pod} -j DNAT --to-destination {target}");
        lab.worker.stage_rule(family, "nat", &rule)
    })
}

/// From the apiserver's node alone, the two faults on the worker look the same.
fn remote(
    lab: &Lab,
    mut incident: Incident,
    stage: impl Fn(&Webhook) -> Result<Fault>,
) -> Result<()> {
    let fault = stage(&incident.webhook)?;
    incident.fails_with(&kubelet_answered(&lab.worker, &incident.webhook))?;
    fault.heal()?;
    incident
        .end()?
        .blames("remote-misdelivery", |finding| finding.mentions("worker"))
}
