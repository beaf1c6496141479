//! kube-proxy's IPVS mode. It runs in a VM, where setting up is slow: so there is no kubelet, and
//! one webhook is recorded three times.

use anyhow::{Result, ensure};

use super::{Scenario, incident::Ended, rules::stranger};
use crate::{
    lab::{Dataplane, Kubelets, Lab, Recorder, Shape, Spec, Webhook},
    tools::Tool,
};

pub const NAME: &str = "kube-proxy-ipvs";
pub const TOOLS: &[Tool] = &[Tool::apt("ipvsadm", "ipvsadm"), Tool::apt("ipset", "ipset")];

pub fn scenarios() -> Vec<Scenario> {
    let shape = Shape {
        control_planes: 1,
        kubelets: Kubelets::None,
    };
    let scenario = Scenario::new(NAME, |lab| {
        let mut webhook = Webhook::install(
            lab,
            Spec {
                timeout_seconds: 30,
                ..Spec::DEFAULT
            },
        )?;
        let results = [
            healthy(lab, &webhook),
            missing_virtual_server(lab, &webhook),
            stale_real_server(lab, &mut webhook),
        ];
        let errors: Vec<_> = results
            .into_iter()
            .filter_map(Result::err)
            .map(|it| format!("{it:#}"))
            .collect();
        ensure!(errors.is_empty(), "{}", errors.join("\n"));
        Ok(())
    });
    vec![scenario.shaped(shape).under(Dataplane::Ipvs).needing(TOOLS)]
}

/// Under emulation a recorder's first connection takes it seconds, which would be a gap beside the fault.
fn record_a_call(lab: &Lab, webhook: &Webhook) -> Result<Recorder> {
    let mut recorder = lab.record()?;
    webhook.recovers()?;
    recorder.until("the first call", |trace| {
        Ok(!trace.connections()?.is_empty())
    })?;
    recorder.settle()?;
    Ok(recorder)
}

/// The ClusterIP is local, on kube-ipvs0, and that is no collision.
fn healthy(lab: &Lab, webhook: &Webhook) -> Result<()> {
    let trace = Ended::of(webhook, lab.record()?)?.trace;
    trace.explain()?.healthy()?;
    let mut connections = trace.connections()?;
    connections.retain(|it| it["service"] == webhook.id());
    let real_server = webhook.endpoint().address.to_string();
    ensure!(
        !connections.is_empty() && connections.iter().all(|it| it["wire"] == real_server),
        "each went to {real_server}: {connections:?}"
    );
    Ok(())
}

/// The ClusterIP is still on kube-ipvs0, so whatever listens on the node's port 443 answers.
fn missing_virtual_server(lab: &Lab, webhook: &Webhook) -> Result<()> {
    let mut recorder = record_a_call(lab, webhook)?;
    let _ingress = stranger(lab, "ingress.local", 443)?.start(lab.cp())?;
    lab.freeze_dataplane()?;
    let (service, pod) = (webhook.frontend(), webhook.endpoint().address);
    let fault = lab.cp().stage(
        &format!("ipvsadm -D -t {service}"),
        &format!("ipvsadm -A -t {service} -s rr; ipvsadm -a -t {service} -r {pod} -m"),
    )?;
    webhook.fails_with("certificate is valid for ingress.local")?;
    recorder.settle()?;
    fault.heal()?;
    let ended = Ended::of(webhook, recorder)?;
    let verdict = ended.trace.explain()?;
    let finding = ended
        .only_failure(&verdict, "untranslated")?
        .proven()?
        .healed()?;
    finding
        .mentions("virtual server")?
        .mentions(service)?
        .mentions("kube-ipvs0")
        .map(drop)
}

/// The webhook's pod is replaced, something else answers at the old address, and IPVS is behind.
fn stale_real_server(lab: &Lab, webhook: &mut Webhook) -> Result<()> {
    let mut recorder = record_a_call(lab, webhook)?;
    let new = webhook.replica(&lab.worker)?;
    let former = webhook.endpoint().address;
    lab.freeze_dataplane()?;
    let old = std::mem::replace(&mut webhook.pod, new);
    webhook.publish(&[webhook.endpoint()])?;
    lab.api.delete(&old.object(false))?;
    old.serve(&stranger(lab, "successor", former.port())?)?;
    recorder.settle()?;
    webhook.fails_with("certificate is valid for successor")?;
    recorder.settle()?;
    webhook.route(&[webhook.endpoint()])?;
    let ended = Ended::of(webhook, recorder)?;
    let verdict = ended.trace.explain()?;
    let finding = ended
        .only_failure(&verdict, "stale-dataplane")?
        .proven()?
        .healed()?;
    finding.mentions("real server")?.mentions(former).map(drop)
}
