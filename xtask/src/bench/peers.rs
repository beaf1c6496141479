//! The tools that one would otherwise reach for.

use std::{
    net::{SocketAddr, TcpStream},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};

use crate::lab::{Daemon, Node, command};

#[derive(Clone, Copy)]
pub enum Peer {
    /// Prints the state changes of the client's sockets, and so does least for the same job.
    Bpftrace,
    /// Prints those of the server's sockets too, as a one-liner without a filter would.
    BpftraceBothEnds,
    Tcplife,
    Conntrack,
}

impl Peer {
    pub fn name(self) -> &'static str {
        match self {
            Self::Bpftrace => "bpftrace, client's end",
            Self::BpftraceBothEnds => "bpftrace, both ends",
            Self::Tcplife => "tcplife",
            Self::Conntrack => "conntrack -E",
        }
    }

    /// Tracepoints fire for the whole machine, so each is told to report only the lab's port.
    fn script(self, port: u16) -> String {
        let bpftrace = |filter: String| {
            format!(
                r#"bpftrace -e 'tracepoint:sock:inet_sock_set_state /{filter}/ {{
                    printf("%s:%d %d %d\n", ntop(args->daddr), args->dport, args->oldstate, args->newstate);
                }}'"#
            )
        };
        let tool = match self {
            Self::Bpftrace => bpftrace(format!("args->dport == {port}")),
            Self::BpftraceBothEnds => {
                bpftrace(format!("args->dport == {port} || args->sport == {port}"))
            }
            Self::Tcplife => format!("stdbuf -oL tcplife --remoteport {port}"),
            Self::Conntrack => format!("conntrack -E -p tcp --dport {port} --buffer-size 8000000"),
        };
        format!(
            "mount -t tracefs tracefs /sys/kernel/tracing
             mount -t debugfs debugfs /sys/kernel/debug
             exec {tool}"
        )
    }

    /// Returns once it has reported a connection to `server`.
    pub fn start(self, node: &Node, server: SocketAddr) -> Result<Daemon> {
        let mut shell = command("unshare");
        shell.args(["--mount", "sh", "-ec", &self.script(server.port())]);
        let mut daemon = node.daemon("peer", &mut shell)?;
        let start = Instant::now();
        while !daemon.log().contains(&server.ip().to_string()) {
            daemon.ensure_running()?;
            ensure!(
                start.elapsed().as_secs() < 30,
                "{} reports nothing",
                self.name()
            );
            node.in_network(|| Ok(TcpStream::connect(server)?))?;
            thread::sleep(Duration::from_millis(3));
        }
        Ok(daemon)
    }
}
