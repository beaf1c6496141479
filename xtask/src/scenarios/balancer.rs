//! A socket load balancer: the finding names the program, the map and its entry.

use anyhow::{Result, ensure};

use super::{
    Scenario,
    incident::{IMPATIENT, Incident, TIMED_OUT},
    misroute::{kubelet, kubelet_answered, node_as_endpoint},
    rules::stranger,
};
use crate::lab::{
    Dataplane, Family, Lab, Spec,
    balancer::{Balancer, Frontend, LOCAL_REDIRECT},
};

/// The kernel keeps fifteen characters of a program's name.
const PROGRAM: &str = "cil_sock4_conne";

pub fn scenarios() -> Vec<Scenario> {
    let all = [
        Scenario::new("balancer-stale-backend", |lab| {
            stale_backend(lab, Family::V4, Keys::Tcp)
        }),
        Scenario::new("balancer-stale-backend-ipv6", |lab| {
            stale_backend(lab, Family::V6, Keys::Tcp)
        })
        .full_only(),
        Scenario::new("balancer-old-keys", |lab| {
            stale_backend(lab, Family::V4, Keys::AnyProtocol)
        })
        .full_only(),
        Scenario::new("balancer-id-reused", id_reused),
        Scenario::new("balancer-no-backend", |lab| {
            no_backend(lab, None, "operation not permitted")
        }),
        Scenario::new("balancer-no-backend-unreachable", |lab| {
            no_backend(lab, Some(libc::EHOSTUNREACH), "no route to host")
        })
        .full_only(),
        Scenario::new("balancer-local-redirect", local_redirect),
        Scenario::new("balancer-wrong-cgroup", wrong_cgroup),
        Scenario::new("balancer-replaced", replaced),
        Scenario::new("balancer-unknown-layout", unknown_layout),
    ];
    let mut all = Vec::from(all.map(|scenario| scenario.under(Dataplane::Balancer)));
    all.push(Scenario::new("translated-out-of-sight", out_of_sight));
    all
}

#[derive(PartialEq)]
enum Keys {
    Tcp,
    /// As before Cilium 1.17.
    AnyProtocol,
}

fn frontend(lab: &Lab, incident: &Incident) -> Frontend {
    Frontend::of(lab.cp(), incident.webhook.frontend())
}

/// Gives a new balancer's maps both webhooks' entries.
fn fill_maps(lab: &Lab, incident: &Incident) -> Result<()> {
    [&incident.webhook, &incident.twin]
        .into_iter()
        .try_for_each(|webhook| {
            Frontend::follow(lab.cp(), &webhook.route_to(&[webhook.endpoint()]))
        })
}

/// The slice listed the worker once, and the maps still do. Gives the backend's id.
fn fall_behind(incident: &mut Incident, frontend: &Frontend) -> Result<u32> {
    let former = node_as_endpoint(&incident.webhook);
    incident.webhook.publish(&[former])?;
    let ids = frontend.send_to(&[former.address])?;
    incident.recorder.settle()?;
    incident.webhook.publish(&[incident.webhook.endpoint()])?;
    incident.recorder.settle()?;
    Ok(ids[0])
}

fn stale_backend(lab: &Lab, family: Family, keys: Keys) -> Result<()> {
    let mut incident = Incident::begin(
        lab,
        Spec {
            family,
            ..Spec::DEFAULT
        },
    )?;
    let mut frontend = frontend(lab, &incident);
    if keys == Keys::AnyProtocol {
        frontend.remove()?;
        frontend.protocol = 0;
    }
    let id = fall_behind(&mut incident, &frontend)?;
    incident.fails_with(&kubelet_answered(&lab.worker, &incident.webhook))?;
    frontend.send_to(&[incident.webhook.endpoint().address])?;
    incident.end()?.blames("stale-dataplane", |finding| {
        let version = family.pick([4, 6]);
        finding
            .proven()?
            .mentions(format!("cil_sock{version}_conne"))?;
        finding.mentions(format!("cilium_lb{version}_services_v2"))?;
        finding
            .mentions(format!("backend {id}"))?
            .mentions(kubelet(&lab.worker, family))
    })
}

/// The slot is as it was, but its backend id has been given to another Service's pod.
fn id_reused(lab: &Lab) -> Result<()> {
    let mut incident = Incident::begin(lab, Spec::DEFAULT)?;
    let frontend = frontend(lab, &incident);
    let (own, other) = (
        incident.webhook.endpoint().address,
        incident.twin.endpoint().address,
    );
    let id = frontend.send_to(&[own])?[0];
    frontend.set_backend(id, other)?;
    incident.fails_with(&format!(
        "certificate is valid for {}",
        incident.twin.server_name()
    ))?;
    frontend.set_backend(id, own)?;
    let other_service = incident.twin.id();
    incident.end()?.blames("stale-dataplane", |finding| {
        finding.proven()?.mentions(format!("backend {id}"))?;
        finding.mentions(other)?.mentions(other_service)
    })
}

/// The pod is ready, and the frontend has no slot.
fn no_backend(lab: &Lab, errno: Option<i32>, expected: &str) -> Result<()> {
    let mut incident = Incident::begin(lab, Spec::DEFAULT)?;
    lab.use_dataplane(Dataplane::None)?;
    let _balancer = Balancer::start_on(lab.cp(), lab.cp().cgroup(), errno)?;
    fill_maps(lab, &incident)?;
    frontend(lab, &incident).send_to(&[])?;
    incident.fails_with(expected)?;
    fill_maps(lab, &incident)?;
    incident.end()?.tolerates("stale-dataplane", |finding| {
        finding
            .proven()?
            .mentions("cilium_lb4_services_v2")?
            .mentions("no backend")
    })
}

/// A CiliumLocalRedirectPolicy sends the Service to a pod on the caller's node.
fn local_redirect(lab: &Lab) -> Result<()> {
    let mut incident = Incident::begin(lab, Spec::DEFAULT)?;
    let cache = lab.pod(lab.cp(), "kube-system", "node-cache")?;
    cache.serve(&stranger(lab, "node-cache", 8443)?)?;
    let (mut frontend, target) = (frontend(lab, &incident), cache.address(Family::V4, 8443));
    frontend.flags2 = LOCAL_REDIRECT;
    frontend.send_to(&[target])?;
    incident.fails_with("certificate is valid for node-cache")?;
    fill_maps(lab, &incident)?;
    incident.end()?.blames("foreign-rewrite", |finding| {
        finding
            .proven()?
            .mentions("local redirect")?
            .mentions(target)
    })
}

/// As when Cilium takes its own container's cgroup for the root. No Service works then.
fn wrong_cgroup(lab: &Lab) -> Result<()> {
    const CGROUP: &str = "system/cilium-agent";
    let mut incident = Incident::begin(lab, IMPATIENT)?;
    lab.use_dataplane(Dataplane::None)?;
    let agent = lab
        .cp()
        .daemon_in(CGROUP, crate::lab::command("sleep").arg("600"))?;
    let misplaced = Balancer::start_on(lab.cp(), agent.cgroup(), None)?;
    fill_maps(lab, &incident)?;
    incident.webhook.fails_with(TIMED_OUT)?;
    incident.recorder.settle()?;
    drop(misplaced);
    lab.use_dataplane(Dataplane::Balancer)?;
    fill_maps(lab, &incident)?;
    incident.end()?.tolerates("untranslated", |finding| {
        finding.proven()?.mentions(PROGRAM)?.mentions(CGROUP)
    })
}

/// The agent restarts with new programs and new maps, and only then falls behind.
fn replaced(lab: &Lab) -> Result<()> {
    let mut incident = Incident::begin(lab, Spec::DEFAULT)?;
    lab.use_dataplane(Dataplane::None)?;
    lab.use_dataplane(Dataplane::Balancer)?;
    fill_maps(lab, &incident)?;
    let frontend = frontend(lab, &incident);
    let id = fall_behind(&mut incident, &frontend)?;
    incident.fails_with(&kubelet_answered(&lab.worker, &incident.webhook))?;
    fill_maps(lab, &incident)?;
    incident.end()?.blames("stale-dataplane", |finding| {
        finding
            .proven()?
            .mentions(PROGRAM)?
            .mentions(format!("backend {id}"))
    })
}

fn unknown_layout(lab: &Lab) -> Result<()> {
    let mut incident = Incident::begin(lab, Spec::DEFAULT)?;
    let frontend = frontend(lab, &incident);
    fall_behind(&mut incident, &frontend)?;
    frontend.pin_other_layout()?;
    incident.fails_with(&kubelet_answered(&lab.worker, &incident.webhook))?;
    lab.use_dataplane(Dataplane::None)?;
    lab.use_dataplane(Dataplane::Balancer)?;
    fill_maps(lab, &incident)?;
    let ended = incident.end()?;
    let verdict = ended.trace.explain()?;
    ended.only_failure(&verdict, "stale-dataplane")?.likely()?;
    let mut gaps = verdict.json["coverage"]["gaps"]
        .as_array()
        .into_iter()
        .flatten();
    ensure!(
        gaps.any(|gap| gap["source"] == "balancer"
            && gap["reason"].to_string().contains("unexpected layout")),
        "the map should be a gap:\n{}",
        verdict.text
    );
    Ok(())
}

/// The ClusterIP leaves this node's IP stack as it is, and is translated later, as by tc or Open
/// vSwitch. Here the worker does that. It is no `untranslated`, whether it goes right or wrong.
fn out_of_sight(lab: &Lab) -> Result<()> {
    let mut incident = Incident::begin(lab, Spec::DEFAULT)?;
    let (service, worker) = (incident.webhook.cluster_ip, lab.worker.addresses.v4);
    let translate = |to| {
        lab.worker.stage_rule(
            Family::V4,
            "nat",
            &format!("PREROUTING -d {service} -p tcp -j DNAT --to {to}"),
        )
    };
    let _right = translate(incident.webhook.endpoint().address)?;
    let _route = lab.cp().stage(
        &format!("ip route add {service} via {worker}"),
        &format!("ip route del {service}"),
    )?;
    lab.use_dataplane(Dataplane::None)?;
    incident.webhook.passes()?;
    incident.recorder.settle()?;
    incident.recorder.copy()?.explain()?.healthy()?;

    let wrong = translate(kubelet(&lab.worker, Family::V4))?;
    incident
        .webhook
        .fails_with(&kubelet_answered(&lab.worker, &incident.webhook))?;
    incident.recorder.settle()?;
    wrong.heal()?;
    incident
        .end()?
        .blames("undetermined", |finding| finding.mentions("not visible"))
}
