//! How long the recorder takes to start, and what it uses while nothing happens.

use std::{
    fs, thread,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};

use super::{
    peers::Peer,
    rig::{self, Rig},
    sample::{Samples, interleave, judge, show},
};
use crate::{
    lab::{Daemon, Spec, Webhook},
    wait,
};

/// What the recorder logs once its hooks are on an apiserver.
const ATTACHED: &str = "tracing kube-apiserver";

pub fn start(rig: &Rig) -> Result<()> {
    let (webhook, _server) = rig.echo_webhook()?;
    let node = rig.lab.cp();
    let [[bpftrace, _], [attached, ready]] = interleave(6, [false, true], |ours| {
        let mut record = rig.record_command()?;
        let start = Instant::now();
        let millis = || start.elapsed().as_secs_f64() * 1e3;
        if !ours {
            let _peer = Peer::Bpftrace.start(node, webhook.endpoint().address)?;
            return Ok([millis(); 2]);
        }
        let mut recorder = rig.lab.start_recorder(node, &mut record)?;
        while !recorder.daemon.log().contains(ATTACHED) {
            recorder.daemon.ensure_running()?;
            ensure!(millis() < 30e3, "the recorder did not log `{ATTACHED}`");
            thread::sleep(Duration::from_millis(1));
        }
        let attached = millis();
        recorder.await_ready()?;
        Ok([attached, millis()])
    })?;
    show("bpftrace, until its first event, ms", &bpftrace);
    show(
        "webhook-tracer, until its hooks are attached, ms",
        &attached,
    );
    show(
        "webhook-tracer, until it has the cluster's state, ms",
        ready,
    );
    let share = attached.paired(&bpftrace, |a, b| a / b);
    judge(
        "share of bpftrace's",
        format!("{share:.2}"),
        "at most 0.25",
        share.median() <= 0.25,
    );
    Ok(())
}

pub fn idle(rig: &Rig) -> Result<()> {
    const WINDOW: Duration = Duration::from_secs(5);
    let webhook = Webhook::install(rig.lab, Spec::DEFAULT)?;
    let recorder = rig.record()?;
    for _ in 0..20 {
        webhook.passes()?;
    }
    webhook.call()?;
    wait::pause(Duration::from_secs(3))?;
    let (mut cpu, mut resident) = (Samples::default(), Samples::default());
    for _ in 0..4 {
        let before = rig::cpu(&recorder.daemon)?;
        wait::pause(WINDOW)?;
        cpu.0
            .push((rig::cpu(&recorder.daemon)? - before) / WINDOW.as_secs_f64() * 100.0);
        resident.0.push(rig::memory(&recorder.daemon, "VmRSS")?);
    }
    let mean = cpu.0.iter().sum::<f64>() / cpu.0.len() as f64;
    judge(
        "CPU, % of a core",
        format!("{cpu:.3}, mean {mean:.3}"),
        "at most 0.1",
        mean <= 0.1,
    );
    judge(
        "resident, MiB",
        &resident,
        "at most 20",
        resident.median() <= 20.0,
    );
    for (label, field) in [
        ("of that, heap and stacks", "RssAnon"),
        ("peak since the start", "VmHWM"),
    ] {
        show(
            format!("{label}, MiB"),
            format!("{:.1}", rig::memory(&recorder.daemon, field)?),
        );
    }
    show(
        "eBPF maps in the kernel, MiB",
        format!("{:.1}", maps(&recorder.daemon)?),
    );
    Ok(())
}

/// The memory of a process's eBPF maps, in MiB.
fn maps(daemon: &Daemon) -> Result<f64> {
    let mut sizes = std::collections::HashMap::new();
    for entry in fs::read_dir(format!("/proc/{}/fdinfo", daemon.pid()))? {
        let file = entry?.path();
        if let Ok(id) = rig::field(&file, "map_id") {
            sizes.insert(id as u64, rig::field(&file, "memlock")?);
        }
    }
    Ok(sizes.values().sum::<f64>() / f64::from(1 << 20))
}
