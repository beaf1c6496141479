//! PID 1 of a lab host. It makes the namespaces and holds them until its standard input closes.
//!
//! The host sees the machine's files, except where Kubernetes keeps state. Only the sysctls of its
//! own network namespace can be written, and only its own cgroups can be seen.

use std::{
    fs, io,
    path::{Path, PathBuf},
    process, thread,
};

use anyhow::{Context, Result, ensure};
use nix::{
    mount::{MntFlags, MsFlags, mount, umount2},
    sched::{CloneFlags, unshare},
    sys::{
        signal::{SigSet, Signal},
        wait::{WaitPidFlag, WaitStatus, waitpid},
    },
    unistd::sethostname,
};

use super::site::legacy_hierarchies;

/// Machine-wide settings that the kubelet will not start without writing. It gets plain files.
const KUBELET_SYSCTLS: [&str; 6] = [
    "kernel/keys/root_maxbytes",
    "kernel/keys/root_maxkeys",
    "kernel/panic",
    "kernel/panic_on_oops",
    "vm/overcommit_memory",
    "vm/panic_on_oom",
];

#[derive(clap::Args)]
pub struct Options {
    name: String,
    dir: PathBuf,
}

pub fn run(Options { name, dir }: &Options) -> Result<()> {
    ensure!(process::id() == 1, "only the lab starts this");
    unshare(
        CloneFlags::CLONE_NEWNS
            | CloneFlags::CLONE_NEWNET
            | CloneFlags::CLONE_NEWUTS
            | CloneFlags::CLONE_NEWIPC
            | CloneFlags::CLONE_NEWCGROUP,
    )?;
    change("/", MsFlags::MS_REC | MsFlags::MS_PRIVATE)?;
    sethostname(name)?;
    mount_proc(dir)?;
    mount_sys()?;
    mount_state(dir)?;
    // Pods' volumes need shared mounts. The tie to the machine's was cut above.
    change("/", MsFlags::MS_REC | MsFlags::MS_SHARED)?;

    let children = SigSet::from(Signal::SIGCHLD);
    children.thread_block()?;
    thread::spawn(move || reap_orphans(children));
    println!("ready");
    io::copy(&mut io::stdin(), &mut io::sink())?;
    Ok(())
}

fn reap_orphans(children: SigSet) {
    while children.wait().is_ok() {
        while waitpid(None, Some(WaitPidFlag::WNOHANG)).is_ok_and(|it| it != WaitStatus::StillAlive)
        {
        }
    }
}

fn mount_proc(dir: &Path) -> Result<()> {
    fresh("proc", "/proc", "")?;
    bind("/proc/sys", "/proc/sys")?;
    bind("/proc/sys/net", "/proc/sys/net")?;
    read_only("/proc/sys")?;
    for key in KUBELET_SYSCTLS {
        let (real, copy) = (format!("/proc/sys/{key}"), dir.join(key.replace('/', ".")));
        fs::write(&copy, fs::read(&real)?)?;
        bind(copy, &real)?;
    }
    Ok(())
}

fn mount_sys() -> Result<()> {
    umount2("/sys", MntFlags::MNT_DETACH)?;
    fresh("sysfs", "/sys", "")?;
    read_only("/sys")?;
    fresh("bpf", "/sys/fs/bpf", "")?;

    let mut unified = "/sys/fs/cgroup";
    let legacy = legacy_hierarchies()?;
    if !legacy.is_empty() {
        unified = "/sys/fs/cgroup/unified";
        fresh("tmpfs", "/sys/fs/cgroup", "mode=755")?;
    }
    for (controllers, _) in legacy {
        let (name, options) = match controllers.strip_prefix("name=") {
            Some(name) => (name, format!("none,{controllers}")),
            None => (&*controllers, controllers.clone()),
        };
        fresh("cgroup", &format!("/sys/fs/cgroup/{name}"), &options)?;
    }
    fresh("cgroup2", unified, "")?;
    // The kubelet can hand controllers down only from a cgroup that has no process.
    fs::create_dir(format!("{unified}/init"))?;
    Ok(fs::write(format!("{unified}/init/cgroup.procs"), "0")?)
}

fn mount_state(dir: &Path) -> Result<()> {
    fresh("tmpfs", "/run", "mode=755")?;
    for path in ["var/lib", "var/log"] {
        fs::create_dir_all(dir.join(path))?;
        bind(dir.join(path), &format!("/{path}"))?;
    }
    fs::create_dir_all("/run/etc/upper")?;
    fs::create_dir_all("/run/etc/work")?;
    let layers = "lowerdir=/etc,upperdir=/run/etc/upper,workdir=/run/etc/work";
    fresh("overlay", "/etc", layers)?;
    for (path, text) in [
        ("/etc/hosts", "127.0.0.1 localhost\n"),
        ("/etc/resolv.conf", "nameserver 127.0.0.1\n"),
    ] {
        // Either may be a link to a file outside the overlay.
        if fs::symlink_metadata(path).is_ok() {
            fs::remove_file(path)?;
        }
        fs::write(path, text)?;
    }
    Ok(())
}

fn fresh(kind: &str, target: &str, options: &str) -> Result<()> {
    fs::create_dir_all(target)?;
    mount(
        Some(kind),
        target,
        Some(kind),
        MsFlags::empty(),
        Some(options),
    )
    .with_context(|| format!("cannot mount {kind} on {target}"))
}

fn bind(source: impl AsRef<Path>, target: &str) -> Result<()> {
    let none = None::<&str>;
    mount(Some(source.as_ref()), target, none, MsFlags::MS_BIND, none)
        .with_context(|| format!("cannot bind over {target}"))
}

fn read_only(target: &str) -> Result<()> {
    change(
        target,
        MsFlags::MS_REMOUNT | MsFlags::MS_BIND | MsFlags::MS_RDONLY,
    )
}

fn change(target: &str, flags: MsFlags) -> Result<()> {
    let none = None::<&str>;
    mount(none, target, none, flags, none).with_context(|| format!("cannot remount {target}"))
}
