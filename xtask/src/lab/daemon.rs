//! A long-running process in a host. Dropping it kills it.

use std::{
    fs,
    path::{Path, PathBuf},
    process::{Child, ExitStatus},
};

use anyhow::{Result, bail};
use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};

use super::Host;
use crate::wait;

pub struct Daemon {
    child: Child,
    cgroup: PathBuf,
    log: PathBuf,
    host: Host,
}

impl Daemon {
    pub(super) fn new(host: Host, child: Child, cgroup: PathBuf, log: PathBuf) -> Self {
        Self {
            child,
            cgroup,
            log,
            host,
        }
    }

    /// As the machine sees it.
    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    /// As the machine sees it.
    pub fn cgroup(&self) -> &Path {
        &self.cgroup
    }

    /// Its standard output and error so far.
    pub fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(&self.log).unwrap_or_default()).into()
    }

    pub fn signal(&mut self, signal: Signal) -> Result<()> {
        self.ensure_running()?;
        Ok(kill(Pid::from_raw(self.pid().try_into()?), signal)?)
    }

    pub fn ensure_running(&mut self) -> Result<()> {
        let Some(status) = self.child.try_wait()? else {
            return Ok(());
        };
        let log = self.log();
        let lines: Vec<_> = log.lines().collect();
        let tail = lines[lines.len().saturating_sub(8)..].join("\n");
        let (host, path) = (self.host.name(), self.log.display());
        bail!("a process on {host} ended ({status}); the end of {path}:\n{tail}")
    }

    /// Waits until `check` holds, and fails at once if the process ends first.
    pub fn until(&mut self, what: &str, mut check: impl FnMut() -> Result<bool>) -> Result<()> {
        wait::until(what, || self.ensure_running().and_then(|()| check()))
    }

    pub fn until_logged(&mut self, text: &str) -> Result<()> {
        wait::until(&format!("`{text}` in {}", self.log.display()), || {
            let logged = self.log().contains(text);
            if !logged {
                self.ensure_running()?;
            }
            Ok(logged)
        })
    }

    /// Waits for the process to end by itself.
    pub fn wait(&mut self) -> Result<ExitStatus> {
        let what = format!("the process behind {} to end", self.log.display());
        wait::until(&what, || Ok(self.child.try_wait()?.is_some()))?;
        Ok(self.child.wait()?)
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        let _ = self.child.kill().and_then(|()| self.child.wait());
        // This fails if it left children behind; they go with the host.
        let _ = fs::remove_dir(&self.cgroup);
    }
}
