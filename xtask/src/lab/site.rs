//! All that a lab owns on the machine itself: a lock, a directory and one cgroup per hierarchy.
//!
//! Namespaces and processes need no record. They hang on each host's PID 1, which ends when its
//! pipe to us closes, however we end. A killed run leaves empty cgroups and files; the lock file
//! lists them for the next run to remove.

use std::{
    env,
    fs::{self, File, TryLockError},
    io,
    os::unix::fs::DirBuilderExt,
    path::{Path, PathBuf},
    thread,
    time::Duration,
};

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};
use walkdir::WalkDir;

const NAME: &str = "webhook-tracer-lab";
const LOCK: &str = "/run/webhook-tracer-lab.lock";

#[derive(Serialize, Deserialize)]
pub struct Footprint {
    pub dir: PathBuf,
    pub cgroup: PathBuf,
    /// On a hybrid host, the cgroups in the version 1 hierarchies.
    pub legacy_cgroups: Vec<PathBuf>,
}

pub struct Site {
    pub footprint: Footprint,
    /// Where the daemons' logs go. It outlives the lab.
    pub logs: PathBuf,
    lock: File,
}

pub fn require_root() -> Result<()> {
    ensure!(
        nix::unistd::geteuid().is_root(),
        "the lab needs root, for namespaces and eBPF; plain `cargo test` does not"
    );
    Ok(())
}

impl Site {
    pub fn claim(logs: &Path) -> Result<Self> {
        require_root()?;
        let lock = File::options().create(true).append(true).open(LOCK);
        let lock = lock.with_context(|| format!("cannot open {LOCK}"))?;
        match lock.try_lock() {
            Err(TryLockError::WouldBlock) => bail!("another lab is running; wait for it to end"),
            other => other?,
        }
        if let Ok(earlier) = serde_json::from_slice::<Footprint>(&fs::read(LOCK)?) {
            earlier.remove().context("cannot clear an earlier lab")?;
        }
        let footprint = Footprint::plan()?;
        fs::write(LOCK, serde_json::to_vec(&footprint)?)?;
        if logs.exists() {
            fs::remove_dir_all(logs)?;
        }
        fs::create_dir_all(logs)?;
        let site = Self {
            footprint,
            logs: logs.into(),
            lock,
        };
        site.footprint.create()?;
        Ok(site)
    }
}

impl Drop for Site {
    fn drop(&mut self) {
        if let Err(error) = self
            .footprint
            .remove()
            .and_then(|()| Ok(self.lock.set_len(0)?))
        {
            eprintln!("the lab was not fully removed, and the next run will try again: {error:#}");
        }
    }
}

impl Footprint {
    fn plan() -> Result<Self> {
        let mounts = fs::read_to_string("/proc/self/mounts")?;
        let mount_point = |kind: &str, option: &str| {
            mounts.lines().find_map(|line| {
                let fields: Vec<_> = line.split(' ').collect();
                let matches = fields[2] == kind && fields[3].split(',').any(|it| it == option);
                matches.then(|| PathBuf::from(fields[1]))
            })
        };
        let unified = mount_point("cgroup2", "rw").context("the lab needs a writable cgroup2")?;
        // Version 1 cgroups go under the caller's, whose limits then still hold. In version 2 a
        // cgroup with processes cannot hand controllers down, so the lab goes beside it.
        let legacy_cgroups = legacy_hierarchies()?
            .into_iter()
            .filter_map(|(controllers, own)| {
                let mount = mount_point("cgroup", controllers.split(',').next()?)?;
                Some(mount.join(own.trim_start_matches('/')).join(NAME))
            })
            .collect();
        Ok(Self {
            dir: env::temp_dir().join(NAME),
            cgroup: unified.join(NAME),
            legacy_cgroups,
        })
    }

    fn create(&self) -> Result<()> {
        self.remove()?;
        fs::DirBuilder::new().mode(0o700).create(&self.dir)?;
        for cgroup in self.legacy_cgroups.iter().chain([&self.cgroup]) {
            fs::create_dir(cgroup).with_context(|| format!("cannot make {}", cgroup.display()))?;
        }
        for cgroup in &self.legacy_cgroups {
            // A version 1 cpuset starts with no CPUs, and takes no process until it has some.
            if cgroup.join("cpuset.cpus").exists() {
                for file in ["cpuset.cpus", "cpuset.mems"] {
                    fs::write(cgroup.join(file), fs::read(cgroup.with_file_name(file))?)?;
                }
                fs::write(cgroup.join("cgroup.clone_children"), "1")?;
            }
        }
        for controller in
            fs::read_to_string(self.cgroup.join("cgroup.controllers"))?.split_whitespace()
        {
            fs::write(
                self.cgroup.join("cgroup.subtree_control"),
                format!("+{controller}"),
            )?;
        }
        Ok(())
    }

    fn remove(&self) -> Result<()> {
        for cgroup in [&self.cgroup].into_iter().chain(&self.legacy_cgroups) {
            remove_cgroup(cgroup)?;
        }
        if self.dir.exists() {
            fs::remove_dir_all(&self.dir)?;
        }
        Ok(())
    }
}

/// This process's version 1 hierarchies: their controllers, and its cgroup in each.
pub fn legacy_hierarchies() -> Result<Vec<(String, String)>> {
    let lines = fs::read_to_string("/proc/self/cgroup")?;
    let pairs = lines
        .lines()
        .filter_map(|line| line.split_once(':')?.1.split_once(':'));
    Ok(pairs
        .filter(|(controllers, _)| !controllers.is_empty())
        .map(|(controllers, path)| (controllers.into(), path.into()))
        .collect())
}

/// Removes one of the lab's cgroups with all below it, once their dying processes are gone.
pub fn remove_cgroup(cgroup: &Path) -> Result<()> {
    let attempt = || -> io::Result<()> {
        let tree = WalkDir::new(cgroup)
            .contents_first(true)
            .into_iter()
            .flatten();
        tree.filter(|entry| entry.file_type().is_dir())
            .try_for_each(|entry| fs::remove_dir(entry.path()))
    };
    // Not `wait::until`: this must work after Ctrl-C.
    for _ in 0..1000 {
        if attempt().is_ok() {
            return Ok(());
        }
        thread::sleep(Duration::from_millis(10));
    }
    attempt().with_context(|| format!("cannot remove {}", cgroup.display()))
}
