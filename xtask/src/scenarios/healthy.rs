//! Things that look like a misroute and are none.

use std::{
    sync::atomic::{AtomicBool, Ordering},
    thread,
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use serde_json::json;

use super::Scenario;
use crate::{
    lab::{BUSYBOX_IMAGE, Dataplane, Endpoint, Family, Lab, Outcome, Spec, Webhook},
    wait,
};

pub fn scenarios() -> Vec<Scenario> {
    vec![
        Scenario::new("healthy", |lab| healthy(lab, Family::V4)),
        Scenario::new("healthy-ipv6", |lab| healthy(lab, Family::V6)),
        Scenario::new("healthy-nftables", |lab| healthy(lab, Family::V4))
            .under(Dataplane::Nftables),
        Scenario::new("healthy-host-network", host_network),
        Scenario::new("healthy-kubectl-logs", kubectl_logs),
        Scenario::new("healthy-rolling-update", rolling_update),
        Scenario::new("healthy-late-watch", late_watch),
    ]
}

/// The trace holds the webhook's one pooled connection, and none to etcd.
fn healthy(lab: &Lab, family: Family) -> Result<()> {
    let webhook = Webhook::install(
        lab,
        Spec {
            family,
            ..Spec::DEFAULT
        },
    )?;
    let recorder = lab.record()?;
    for _ in 0..3 {
        ensure!(webhook.call()? == Outcome::Answered);
    }
    webhook.passes()?;
    let trace = recorder.stop()?;
    let connections = trace.connections()?;
    ensure!(
        connections.len() == 1,
        "expected one connection: {connections:?}"
    );
    for (field, expected) in [
        ("service", webhook.id()),
        ("dialled", webhook.frontend().to_string()),
        ("socket", webhook.frontend().to_string()),
        ("wire", webhook.endpoint().address.to_string()),
    ] {
        ensure!(
            connections[0][field] == expected,
            "{field} should be {expected}: {}",
            connections[0]
        );
    }
    trace.explain()?.healthy()
}

/// The endpoints are nodes' addresses, one of them local, and rightly so.
fn host_network(lab: &Lab) -> Result<()> {
    let spec = Spec {
        host_network: true,
        port: 9443,
        ..Spec::DEFAULT
    };
    let remote = Webhook::install(lab, spec)?;
    let local = Webhook::install_on(
        lab,
        lab.cp(),
        Spec {
            name: "local",
            ..spec
        },
    )?;
    let recorder = lab.record()?;
    remote.passes()?;
    local.passes()?;
    recorder.stop()?.explain()?.healthy()
}

/// The apiserver dials a kubelet on the webhook's port, and means to.
fn kubectl_logs(lab: &Lab) -> Result<()> {
    let pod = |name| {
        json!({
            "apiVersion": "v1", "kind": "Pod", "metadata": {"namespace": "default", "name": name},
            "spec": {"nodeName": "worker", "hostNetwork": true, "terminationGracePeriodSeconds": 0, "containers": [{
                "name": "main", "image": BUSYBOX_IMAGE,
                "command": ["/busybox", "sh", "-c", "echo hello; exec /busybox sleep 600"],
            }]},
        })
    };
    let webhook = Webhook::install(lab, Spec::DEFAULT)?;
    let mut recorder = lab.record()?;
    lab.namespace("default")?;
    // The mirror pod that a registered kubelet would make.
    lab.apply(&pod("greeter-worker"))?;
    lab.worker
        .add_static_pod("greeter", &pod("greeter").to_string())?;
    let logged = wait::until("the pod's log", || {
        Ok(lab
            .kubectl(&["logs", "greeter-worker"])
            .is_ok_and(|log| log == "hello\n"))
    });
    lab.worker.remove_static_pod("greeter")?;
    logged?;
    webhook.passes()?;
    recorder.settle()?;
    recorder.stop()?.explain()?.healthy()
}

/// Calls never stop while a new pod replaces the old one, which drains before it goes.
fn rolling_update(lab: &Lab) -> Result<()> {
    let webhook = Webhook::install(lab, Spec::DEFAULT)?;
    let recorder = lab.record()?;
    let new = webhook.replica(&lab.worker)?;
    let (old, fresh) = (webhook.endpoint(), webhook.endpoint_of(&new));
    let done = AtomicBool::new(false);
    let call = || -> Result<()> {
        while !done.load(Ordering::Relaxed) {
            let outcome = webhook.call()?;
            ensure!(
                outcome == Outcome::Answered,
                "a call in the rollout: {outcome:?}"
            );
            wait::pause(Duration::from_millis(20))?;
        }
        Ok(())
    };
    let roll = || -> Result<()> {
        webhook.route(&[
            old,
            Endpoint {
                ready: false,
                ..fresh
            },
        ])?;
        webhook.route(&[old, fresh])?;
        webhook.route(&[
            Endpoint {
                ready: false,
                ..old
            },
            fresh,
        ])?;
        // The pooled connection still carries calls to the old pod, which still answers.
        wait::pause(Duration::from_millis(500))
    };
    thread::scope(|scope| {
        let calls = scope.spawn(call);
        let rolled = roll();
        done.store(true, Ordering::Relaxed);
        calls
            .join()
            .ok()
            .context("the caller panicked")?
            .and(rolled)
    })?;
    webhook.pod.hang_up()?;
    webhook.pod.stop(webhook.spec.port);
    lab.api.delete(&webhook.pod.object(false))?;
    webhook.route(&[fresh])?;
    webhook.passes()?;
    recorder.stop()?.explain()?.healthy()
}

/// The recorder's watches stall, so a call reaches an endpoint that it has not heard of yet.
fn late_watch(lab: &Lab) -> Result<()> {
    let webhook = Webhook::install(lab, Spec::DEFAULT)?;
    let recorder = lab.record()?;
    let sockets = lab
        .cp()
        .sh("ss -Htnp state established 'dport = :6443' | grep webhook-tracer")?;
    let ports = sockets
        .lines()
        .filter_map(|line| line.split_whitespace().nth(2)?.rsplit(':').next());
    let rules = |verb| {
        let rules = ports
            .clone()
            .map(|port| format!("iptables -w {verb} INPUT -p tcp --dport {port} -j DROP\n"));
        rules.collect::<String>()
    };
    let stall = lab.cp().stage(&rules("-I"), &rules("-D"))?;
    let new = webhook.replica(&lab.worker)?;
    webhook.route(&[webhook.endpoint_of(&new)])?;
    webhook.passes()?;
    new.hang_up()?;
    stall.heal()?;
    let mut recorder = recorder;
    recorder.until("the recorder to hear of the new endpoint", |trace| {
        let slices = trace.records("endpoint-slice")?;
        Ok(slices
            .iter()
            .any(|slice| slice.to_string().contains(&new.name)))
    })?;
    recorder.stop()?.explain()?.healthy()
}
