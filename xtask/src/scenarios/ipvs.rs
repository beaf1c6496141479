//! kube-proxy's IPVS mode. These run in a VM, whose kernel has IPVS, and so without kubelets.

use anyhow::{Context, Result, ensure};

use super::{
    Scenario,
    incident::{Ended, Incident},
    rules::stranger,
};
use crate::{
    lab::{Dataplane, Family, Kubelets, Lab, Shape, Spec, Webhook},
    tools::Tool,
};

pub const TOOLS: &[Tool] = &[Tool::apt("ipvsadm", "ipvsadm"), Tool::apt("ipset", "ipset")];

/// Emulation is slow.
const PATIENT: Spec = Spec {
    timeout_seconds: 30,
    ..Spec::DEFAULT
};

pub fn scenarios() -> Vec<Scenario> {
    let shape = Shape {
        control_planes: 1,
        kubelets: Kubelets::None,
    };
    let all = [
        Scenario::new("ipvs-healthy", healthy),
        Scenario::new("ipvs-stale-real-server", stale_real_server),
        Scenario::new("ipvs-missing-virtual-server", missing_virtual_server),
    ];
    Vec::from(all.map(|it| it.shaped(shape).under(Dataplane::Ipvs).needing(TOOLS)))
}

pub fn names() -> Vec<String> {
    scenarios().into_iter().map(|it| it.name).collect()
}

/// The ClusterIP is local, on kube-ipvs0, and that is no collision. The real server is found with
/// conntrack's help, and without it.
fn healthy(lab: &Lab) -> Result<()> {
    const CONNTRACK: &str = "/proc/sys/net/ipv4/vs/conntrack";
    let webhooks = [
        Webhook::install(lab, PATIENT)?,
        Webhook::install(
            lab,
            Spec {
                name: "twin",
                family: Family::V6,
                ..PATIENT
            },
        )?,
    ];
    let mut recorder = lab.record()?;
    webhooks.iter().try_for_each(Webhook::passes)?;
    recorder.settle()?;
    let _untracked = lab.cp().stage(
        &format!("echo 0 > {CONNTRACK}"),
        &format!("echo 1 > {CONNTRACK}"),
    )?;
    let local = Webhook::install_on(
        lab,
        lab.cp(),
        Spec {
            name: "near",
            host_network: true,
            port: 9443,
            ..PATIENT
        },
    )?;
    webhooks[0].passes()?;
    recorder.settle()?;
    let trace = Ended::of(&local, recorder)?.trace;
    trace.explain()?.healthy()?;

    let connections = trace.connections()?;
    for webhook in webhooks.iter().chain([&local]) {
        let mut own = connections
            .iter()
            .filter(|it| it["service"] == webhook.id())
            .peekable();
        own.peek()
            .with_context(|| format!("no connection to {}", webhook.id()))?;
        for connection in own {
            let real_server = webhook.endpoint().address.to_string();
            ensure!(
                connection["wire"] == real_server,
                "this went to {real_server}: {connection}"
            );
        }
    }
    Ok(())
}

/// The webhook's pod is replaced, something else answers at the old address, and IPVS is behind.
fn stale_real_server(lab: &Lab) -> Result<()> {
    let mut incident = Incident::begin(lab, PATIENT)?;
    let new = incident.webhook.replica(&lab.worker)?;
    let former = incident.webhook.endpoint().address;
    lab.freeze_dataplane()?;
    let old = std::mem::replace(&mut incident.webhook.pod, new);
    lab.api.delete(&old.object(false))?;
    old.serve(&stranger(lab, "successor", former.port())?)?;
    incident.webhook.publish(&[incident.webhook.endpoint()])?;
    incident.recorder.settle()?;
    incident.fails_with("certificate is valid for successor")?;
    incident.webhook.route(&[incident.webhook.endpoint()])?;
    incident.end()?.blames("stale-dataplane", |finding| {
        finding.proven()?.mentions("real server")?.mentions(former)
    })
}

/// The ClusterIP is still on kube-ipvs0, so whatever listens on the node's port 443 answers.
fn missing_virtual_server(lab: &Lab) -> Result<()> {
    let mut incident = Incident::begin(lab, PATIENT)?;
    let ingress = lab.host_network_pod(lab.cp(), "ingress", "controller")?;
    ingress.serve(&stranger(lab, "ingress.local", 443)?)?;
    lab.freeze_dataplane()?;
    let (service, pod) = (
        incident.webhook.frontend(),
        incident.webhook.endpoint().address,
    );
    let fault = lab.cp().stage(
        &format!("ipvsadm -D -t {service}"),
        &format!("ipvsadm -A -t {service} -s rr; ipvsadm -a -t {service} -r {pod} -m"),
    )?;
    incident.fails_with("certificate is valid for ingress.local")?;
    fault.heal()?;
    incident.end()?.blames("untranslated", |finding| {
        finding
            .proven()?
            .mentions("virtual server")?
            .mentions(service)?
            .mentions("kube-ipvs0")
    })
}
