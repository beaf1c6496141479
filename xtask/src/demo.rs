//! `cargo xtask demo`: the address collision, from the apiserver's error to its explanation.

use std::{path::Path, process::Command};

use anyhow::{Result, ensure};

use crate::{
    lab::{self, Dataplane, Lab, Shape, Spec, Trace, Webhook},
    tools,
    workspace::{self, progress},
};

pub fn run() -> Result<()> {
    lab::require_root()?;
    tools::ensure(tools::LAB)?;
    workspace::build_tracer()?;
    let trace = record(&workspace::target().join("demo"))?;
    progress("the cluster is gone, and only the trace is left");
    trace.explain()?.failure("address-collision")?;

    let shown = trace
        .path
        .strip_prefix(workspace::root())
        .unwrap_or(&trace.path);
    println!("\n$ webhook-tracer explain {}", shown.display());
    // Its status says that it found a failure, which was the point.
    Command::new(workspace::tracer())
        .arg("explain")
        .arg(&trace.path)
        .status()?;
    Ok(())
}

fn record(keep: &Path) -> Result<Trace> {
    let mut lab = Lab::start(Shape::DEFAULT, keep)?;
    lab.reset("demo", Dataplane::Iptables)?;
    progress("installing a webhook that listens on 10250, like the kubelet");
    let webhook = Webhook::install(&lab, Spec::DEFAULT)?;
    progress("starting `webhook-tracer record` on cp1");
    let mut recorder = lab.record()?;
    webhook.passes()?;

    let address = webhook.pod_ip();
    progress(format!(
        "staging the fault: cp1's cilium_host gets the pod's address, {address}"
    ));
    let fault = lab.cp().stage_address("cilium_host", address)?;
    let manifest = lab
        .cp()
        .write("configmap.json", webhook.subject().to_string())?;
    let mut kubectl = lab.client("kubectl")?;
    let output = lab
        .cp()
        .output(kubectl.args(["create", "--filename"]).arg(manifest))?;
    let error =
        String::from_utf8(output.stderr)?.replace(&format!("{}/", lab.cp().dir().display()), "");
    println!("\n$ kubectl create --filename configmap.json\n{error}");
    ensure!(
        error.contains("x509: certificate is valid for cp1"),
        "the fault did not strike"
    );
    recorder.settle()?;

    progress("healing the fault and tearing the lab down");
    fault.heal()?;
    webhook.passes()?;
    recorder.stop()
}
