//! The lab's unsafe code: a signal handler, and what a child does between fork and exec.
#![expect(unsafe_code, reason = "sigaction and pre_exec have no safe form")]

use std::{fs::File, io::Write, os::unix::process::CommandExt, process::Command, sync::atomic};

use anyhow::Result;
use nix::{
    sched::{CloneFlags, setns},
    sys::signal::{SaFlags, SigAction, SigHandler, SigSet, Signal, sigaction},
    unistd::setsid,
};

use crate::wait::INTERRUPTED;

/// Makes Ctrl-C and its kin fail the next wait instead of ending the process.
pub fn catch_interrupts() -> Result<()> {
    extern "C" fn note(_: libc::c_int) {
        INTERRUPTED.store(true, atomic::Ordering::Relaxed);
    }
    let action = SigAction::new(
        SigHandler::Handler(note),
        SaFlags::SA_RESTART,
        SigSet::empty(),
    );
    for signal in [Signal::SIGINT, Signal::SIGTERM, Signal::SIGHUP] {
        // SAFETY: the handler only stores to an atomic.
        unsafe { sigaction(signal, &action) }?;
    }
    Ok(())
}

/// Has the child leave the terminal's session, then join cgroups (given as their `cgroup.procs`)
/// and namespaces.
pub fn join_before_exec(command: &mut Command, cgroups: Vec<File>, namespaces: Vec<File>) {
    let join = move || {
        setsid()?;
        for mut procs in &cgroups {
            procs.write_all(b"0")?;
        }
        for namespace in &namespaces {
            setns(namespace, CloneFlags::empty())?;
        }
        Ok(())
    };
    // SAFETY: `join` makes system calls on open descriptors; it neither allocates nor locks.
    unsafe { command.pre_exec(join) };
}
