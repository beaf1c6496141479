//! The lab's own promises to the machine that it runs on.

use std::{env, process::Command};

use anyhow::{Result, ensure};

use super::Scenario;
use crate::lab::Lab;

pub fn scenarios() -> Vec<Scenario> {
    vec![
        Scenario::new("lab-is-contained", contained),
        Scenario::new("lab-is-alone", alone),
    ]
}

fn contained(lab: &Lab) -> Result<()> {
    for host in lab.nodes().map(|node| &**node).chain([&lab.gateway]) {
        let name = host.name();
        let defaults = host.sh("ip -4 route show default; ip -6 route show default")?;
        ensure!(
            defaults.is_empty(),
            "{name} has a default route: {defaults}"
        );
        let sysctls =
            host.sh("findmnt --noheadings --output OPTIONS --target /proc/sys/kernel/hostname")?;
        ensure!(
            sysctls
                .lines()
                .last()
                .is_some_and(|it| it.starts_with("ro,")),
            "{name}: /proc/sys is {sysctls}"
        );
        let panic = host.sh("stat --file-system --format %T /proc/sys/kernel/panic")?;
        ensure!(
            panic.trim() != "proc",
            "{name} has the machine's own kernel.panic"
        );
        let cgroup = host.sh("grep ^0:: /proc/1/cgroup")?;
        ensure!(
            cgroup.trim() == "0::/init",
            "{name} sees the machine's cgroups: {cgroup}"
        );
    }
    Ok(())
}

fn alone(lab: &Lab) -> Result<()> {
    let mut second = Command::new(env::current_exe()?);
    second
        .args(["lab", "--no-build", "lab-is-contained", "--keep"])
        .arg(lab.gateway.dir());
    let output = second.output()?;
    let said = String::from_utf8(output.stdout)?;
    ensure!(
        !output.status.success() && said.contains("another lab is running"),
        "{said}"
    );
    ensure!(lab.api.ready(), "the second lab harmed the first");
    Ok(())
}
