//! Follows `check`'s advice with real pods: the webhook moves from 10250 to 10260 under traffic.

use std::time::Duration;

use anyhow::{Result, ensure};
use serde_json::Value;

use super::{
    Scenario,
    check::{CLEAR, check, risks},
};
use crate::{
    lab::{KUBELET_PORT, Kubelets, Lab, Node, Outcome, Shape, Spec, Webhook},
    wait,
    workspace::progress,
};

const PATIENCE: Duration = Duration::from_secs(90);

pub fn scenarios() -> Vec<Scenario> {
    let shape = Shape {
        kubelets: Kubelets::Registered,
        ..Shape::DEFAULT
    };
    vec![Scenario::new("check-rollout", rollout).shaped(shape)]
}

fn rollout(lab: &Lab) -> Result<()> {
    lab.spoil();
    lab.nodes().try_for_each(Node::install_cni)?;
    let webhook = Webhook::prepare(lab, &lab.worker, Spec::DEFAULT)?;
    let aim_at = |target: Value| {
        let mut service = webhook.service_object();
        service["spec"]["ports"][0]["targetPort"] = target;
        lab.apply(&service)
    };
    let call = || {
        webhook.drop_pool()?;
        wait::pause(Duration::from_millis(20))?;
        webhook.call()
    };
    let until_answered = || {
        wait::some("the webhook to answer", PATIENCE, || {
            Ok((call()? == Outcome::Answered).then_some(()))
        })
    };
    lab.apply(&webhook.deployment(KUBELET_PORT)?)?;
    aim_at(KUBELET_PORT.into())?;
    lab.apply(&webhook.configuration())?;
    until_answered()?;
    risks(&check(lab)?, ["host-port-collision", "numeric-target-port"])?;

    progress("rollout: changing a numeric targetPort fails calls, as check warns");
    aim_at(CLEAR.port.into())?;
    wait::until("a call to be refused", || {
        Ok(matches!(call()?, Outcome::Failed(error) if error.contains("refused")))
    })?;
    aim_at(KUBELET_PORT.into())?;
    until_answered()?;

    progress("rollout: naming the port, and then moving it, fails none");
    let mut calls = 0;
    let mut passes = || {
        calls += 1;
        let outcome = call()?;
        ensure!(
            outcome == Outcome::Answered,
            "call {calls} of the rollout: {outcome:?}"
        );
        Ok(())
    };
    aim_at("https".into())?;
    passes()?;
    risks(&check(lab)?, ["host-port-collision"])?;
    lab.apply(&webhook.deployment(CLEAR.port)?)?;
    let pods = format!("/api/v1/namespaces/{}/pods", webhook.namespace);
    wait::some("the old pod to go", PATIENCE, || {
        (0..5).try_for_each(|_| passes())?;
        let pods = lab.api.get(&pods)?;
        let port = &pods["items"][0]["spec"]["containers"][0]["ports"][0]["containerPort"];
        Ok((pods["items"][1].is_null() && *port == CLEAR.port).then_some(()))
    })?;
    passes()?;
    progress(format!("rollout: {calls} calls passed"));
    risks(&check(lab)?, []).map(drop)
}
