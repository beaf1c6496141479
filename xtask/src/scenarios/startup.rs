//! `record` where it cannot work, or only in part. Each case gets one message, with the remedy.

use anyhow::{Result, ensure};

use super::Scenario;
use crate::{
    lab::{Lab, Spec, Webhook, command, tracer},
    workspace,
};

/// A name, a script in which `$0` is the binary, and what the message must contain.
type Case = (&'static str, &'static str, &'static [&'static str]);

/// What keeps a node from being traced. `$1` is the subcommand.
const UNFIT_NODES: [Case; 3] = [
    (
        "no-root",
        r#"cp "$0" /run/webhook-tracer
           setpriv --reuid=65534 --regid=65534 --clear-groups /run/webhook-tracer "$1""#,
        &["root", "sudo"],
    ),
    (
        "no-cgroup2",
        r#"unshare --mount sh -ec 'umount --lazy /sys/fs/cgroup; "$0" "$1"' "$0" "$1""#,
        &["cgroup2", "mount"],
    ),
    (
        "old-kernel",
        r#"setarch --uname-2.6 "$0" "$1""#,
        &["2.6.", "5.15"],
    ),
];

const BAD_FLAGS: [Case; 4] = [
    (
        "missing-kubeconfig",
        r#""$0" record --kubeconfig /run/absent.conf"#,
        &["/run/absent.conf", "--kubeconfig"],
    ),
    (
        "broken-kubeconfig",
        r#"echo 'clusters: [' > /run/broken.conf; "$0" record --kubeconfig /run/broken.conf"#,
        &["/run/broken.conf", "--kubeconfig"],
    ),
    (
        "unwritable-output",
        r#""$0" record --output /sys/trace.jsonl"#,
        &["/sys/trace.jsonl", "--output"],
    ),
    (
        "not-a-cgroup",
        r#""$0" record --cgroup /run/absent"#,
        &["/run/absent", "cgroup2"],
    ),
];

pub fn scenarios() -> Vec<Scenario> {
    let refusals = UNFIT_NODES.into_iter().chain(BAD_FLAGS);
    let refusal =
        |case: Case| Scenario::new(format!("startup-{}", case.0), move |lab| refuses(lab, case));
    let mut all: Vec<_> = refusals.map(refusal).collect();
    all.push(Scenario::new("startup-missing-rbac", missing_rbac));
    all.push(Scenario::new("startup-no-flags", no_flags));
    all.push(Scenario::new("doctor", doctor));
    all
}

/// Runs a case's script on the control-plane node: its exit code, stdout and stderr.
fn attempt(lab: &Lab, script: &str, subcommand: &str) -> Result<(Option<i32>, String, String)> {
    let mut shell = command("sh");
    shell
        .args(["-ec", script])
        .arg(workspace::tracer())
        .arg(subcommand);
    let output = lab.cp().output(&mut shell)?;
    Ok((
        output.status.code(),
        String::from_utf8(output.stdout)?,
        String::from_utf8(output.stderr)?,
    ))
}

fn refuses(lab: &Lab, (_, script, words): Case) -> Result<()> {
    let (code, stdout, stderr) = attempt(lab, script, "record")?;
    ensure!(
        code == Some(2),
        "expected exit code 2, got {code:?}: {stderr}"
    );
    ensure!(stdout.is_empty(), "no trace should begin: {stdout}");
    ensure!(
        stderr.lines().count() == 1 && words.iter().all(|word| stderr.contains(word)),
        "expected one line with {words:?}: {stderr}"
    );
    Ok(())
}

/// `doctor` passes a fit node, and gives the same remedies as `record` on the others.
fn doctor(lab: &Lab) -> Result<()> {
    lab.cp()
        .run(tracer("doctor").env("KUBECONFIG", lab.kubeconfig(lab.cp())?))?;
    for (name, script, words) in UNFIT_NODES {
        let (code, stdout, stderr) = attempt(lab, script, "doctor")?;
        ensure!(
            code != Some(0) && words.iter().all(|word| stdout.contains(word)),
            "{name}: expected a failure with {words:?}, got {code:?}: {stdout}{stderr}"
        );
    }
    Ok(())
}

/// The user may read nothing. The connections are still recorded, and the rest is a gap.
fn missing_rbac(lab: &Lab) -> Result<()> {
    let webhook = Webhook::install(lab, Spec::DEFAULT)?;
    let kubeconfig = lab.cluster.kubeconfig(lab.cp(), "intern", "visitors")?;
    let mut recorder = lab.start_recorder(
        lab.cp(),
        tracer("record").arg("--kubeconfig").arg(kubeconfig),
    )?;
    recorder.await_ready()?;
    webhook.passes()?;
    recorder.daemon.until_logged("RBAC")?;
    let log = recorder.daemon.log();
    let messages: Vec<_> = log.lines().filter(|line| line.contains("RBAC")).collect();
    ensure!(
        matches!(messages[..], [only] if only.contains("endpointslices") && only.contains("ClusterRole")),
        "expected one message that names what is missing, and the remedy:\n{log}"
    );
    let trace = recorder.stop()?;
    ensure!(trace.connections()?.len() == 1 && !trace.records("gap")?.is_empty());
    trace.explain()?.healthy()
}

/// On a node as kubeadm leaves it, `record` finds the cluster by itself and writes to stdout.
fn no_flags(lab: &Lab) -> Result<()> {
    let webhook = Webhook::install(lab, Spec::DEFAULT)?;
    let admin = lab.kubeconfig(lab.cp())?;
    let install = format!("install -D {} /etc/kubernetes/admin.conf", admin.display());
    let _kubeadm = lab.cp().stage(&install, "rm /etc/kubernetes/admin.conf")?;
    let mut record = lab.cp().daemon("record", &mut tracer("record"))?;
    record.until_logged(r#""type":"endpoint-slice""#)?;
    webhook.passes()?;
    record.until_logged(&format!(r#""dialled":"{}""#, webhook.frontend()))?;
    record.signal(nix::sys::signal::Signal::SIGINT)?;
    ensure!(
        record.wait()?.success(),
        "Ctrl-C should end it cleanly:\n{}",
        record.log()
    );
    Ok(())
}
