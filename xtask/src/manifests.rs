//! `cargo xtask manifests`: the files in `deploy/` that are rendered from the chart.

use std::{fs, path::PathBuf};

use anyhow::{Result, ensure};

use crate::{
    tools::{self, Tool},
    workspace,
};

pub const HELM: Tool = Tool::conda("helm", "kubernetes-helm");
const ORIGIN: &str = "# Rendered from deploy/chart by `cargo xtask manifests`.";

pub fn path(name: &str) -> PathBuf {
    workspace::root().join("deploy").join(name)
}

pub fn write() -> Result<()> {
    tools::ensure(&[HELM])?;
    for (name, text) in rendered()? {
        fs::write(path(name), text)?;
    }
    Ok(())
}

pub fn ensure_in_step() -> Result<()> {
    for (name, text) in rendered()? {
        ensure!(
            fs::read_to_string(path(name))? == text,
            "deploy/{name} differs from the chart; run `cargo xtask manifests`"
        );
    }
    Ok(())
}

fn rendered() -> Result<[(&'static str, String); 3]> {
    let (all, rbac) = (
        template(&[])?,
        template(&["--show-only=templates/rbac.yaml"])?,
    );
    let inline: String = all
        .lines()
        .map(|line| format!("        {line}\n"))
        .collect();
    let talos = format!(
        "# A Talos patch for control-plane nodes. Replace the image with one in your registry.
{ORIGIN}
cluster:
  inlineManifests:
    - name: webhook-tracer
      contents: |
{inline}"
    );
    Ok([
        ("webhook-tracer.yaml", format!("{ORIGIN}\n{all}")),
        (
            "rbac.yaml",
            format!("# What the static pod's kubeconfig needs.\n{ORIGIN}\n{rbac}"),
        ),
        ("talos-patch.yaml", talos),
    ])
}

/// Without the comments and blank lines, in which Helm's releases differ.
pub fn template(args: &[&str]) -> Result<String> {
    let mut helm = tools::command("helm");
    let output = helm
        .args(["template", "webhook-tracer"])
        .arg(path("chart"))
        .args(args)
        .output()?;
    ensure!(
        output.status.success(),
        "helm: {}",
        String::from_utf8_lossy(&output.stderr)
    );
    let text = String::from_utf8(output.stdout)?;
    let lines = text
        .lines()
        .filter(|line| !line.trim().is_empty() && !line.starts_with('#'));
    Ok(lines.map(|line| format!("{line}\n")).collect())
}
