//! Traffic for scenarios that strain the recorder: admission calls that must not notice, and floods
//! of plain connections.

use std::{
    io::{Read, Write},
    net::{Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, TcpStream},
    os::fd::AsRawFd,
    sync::atomic::{AtomicBool, Ordering},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Result, anyhow, ensure};
use nix::sys::socket::{Shutdown, setsockopt, shutdown, sockopt::Linger};

use crate::lab::{Daemon, Host, Lab, Outcome, Spec, Webhook, command};

/// Far above a call on a busy machine, and below how long the faults stand.
const DELAYED: Duration = Duration::from_secs(2);

/// Calls the webhook, each time over a new connection, for as long as `fault` runs. No call may
/// fail or be delayed. Returns the number of calls too.
pub fn undisturbed<T>(webhook: &Webhook, fault: impl FnOnce() -> Result<T>) -> Result<(T, u64)> {
    struct Done<'a>(&'a AtomicBool);
    impl Drop for Done<'_> {
        fn drop(&mut self) {
            self.0.store(true, Ordering::Relaxed);
        }
    }
    let done = AtomicBool::new(false);
    let keep_calling = || {
        let mut calls = 0;
        while calls == 0 || !done.load(Ordering::Relaxed) {
            let start = Instant::now();
            let (outcome, took) = (webhook.call()?, start.elapsed());
            ensure!(
                outcome == Outcome::Answered,
                "an admission call suffered: {outcome:?}"
            );
            ensure!(took < DELAYED, "an admission call took {took:?}");
            calls += 1;
            webhook.pod.hang_up()?;
            thread::sleep(Duration::from_millis(100));
        }
        Ok(calls)
    };
    thread::scope(|scope| {
        let caller = scope.spawn(keep_calling);
        let result = {
            let _done = Done(&done);
            fault()
        };
        let calls = caller
            .join()
            .map_err(|_| anyhow!("the caller panicked"))??;
        Ok((result?, calls))
    })
}

/// A webhook whose pod accepts connections and says nothing.
pub struct Target<'a> {
    pub webhook: Webhook<'a>,
    listener: TcpListener,
}

impl<'a> Target<'a> {
    pub fn install(lab: &'a Lab) -> Result<Self> {
        let spec = Spec {
            name: "flooded",
            ..Spec::DEFAULT
        };
        let webhook = Webhook::install(lab, spec)?;
        webhook.pod.stop(spec.port);
        let address = (Ipv6Addr::UNSPECIFIED, spec.port);
        let listener = webhook.pod.in_network(|| Ok(TcpListener::bind(address)?))?;
        let accepting = listener.try_clone()?;
        thread::spawn(move || while accepting.accept().is_ok() {});
        Ok(Self { webhook, listener })
    }
}

impl Drop for Target<'_> {
    fn drop(&mut self) {
        // This ends the accepting thread.
        let _ = shutdown(self.listener.as_raw_fd(), Shutdown::Both);
    }
}

/// The options of the hidden `xtask flood`.
#[derive(clap::Args)]
pub struct Flood {
    pub to: SocketAddr,
    pub connections: u32,
    pub per_second: u32,
    /// How many stay open at a time
    pub held: usize,
}

impl Flood {
    pub fn start(&self, host: &Host, cgroup: &str) -> Result<Daemon> {
        let mut flood = command(std::env::current_exe()?);
        let numbers = [
            self.connections as usize,
            self.per_second as usize,
            self.held,
        ];
        flood
            .arg("flood")
            .arg(self.to.to_string())
            .args(numbers.map(|it| it.to_string()));
        host.daemon_in(cgroup, &mut flood)
    }

    pub fn run(&self) -> Result<()> {
        let (start, mut open) = (Instant::now(), Vec::new());
        for number in 0..self.connections {
            let due = Duration::from_secs(number.into()) / self.per_second;
            thread::sleep(due.saturating_sub(start.elapsed()));
            let stream = TcpStream::connect(self.to)?;
            // A reset leaves no port in TIME-WAIT.
            let reset = libc::linger {
                l_onoff: 1,
                l_linger: 0,
            };
            setsockopt(&stream, Linger, &reset)?;
            open.push(stream);
            if open.len() >= self.held {
                open.clear();
            }
        }
        Ok(())
    }
}

/// A recorder's metrics, from its node's loopback.
pub fn scrape(host: &Host, port: u16) -> Result<String> {
    let mut stream = host.in_network(|| Ok(TcpStream::connect((Ipv4Addr::LOCALHOST, port))?))?;
    stream.set_read_timeout(Some(Duration::from_secs(10)))?;
    stream.write_all(b"GET /metrics HTTP/1.0\r\n\r\n")?;
    let mut text = String::new();
    stream.read_to_string(&mut text)?;
    Ok(text)
}
