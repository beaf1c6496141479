//! connect and sendmsg: what the apiserver asks for, ahead of any socket load balancer.

use aya_ebpf::helpers::bpf_get_current_pid_tgid;
use aya_log_ebpf::debug;
use webhook_tracer_common::{Sighting, tag};

use crate::context::{self, Destination, TCP, UDP};
use crate::maps;

const DNS_PORT: u32 = 53;

/// Runs for every process under a top-level cgroup, to tell the recorder of a new apiserver. Its
/// first connections go to etcd, so the hooks are in place long before it calls a webhook.
#[inline(always)]
pub fn sentinel<const V6: bool>(destination: Destination<'_, V6>) {
    if destination.protocol() != TCP || !maps::is_apiserver() {
        return;
    }
    let cgroup = context::current_cgroup();
    if !maps::is_hooked(cgroup) {
        maps::report_sighting(Sighting {
            tag: tag::SIGHTING,
            dialled: destination.address(),
            cookie: destination.cookie(),
            cgroup,
            at: context::now(),
        });
    }
}

/// Starts to follow the socket. The first event waits for its SYN or its failure.
#[inline(always)]
pub fn begin<const V6: bool>(destination: Destination<'_, V6>) {
    let dialled = destination.address();
    let dns = destination.protocol() == UDP && dialled.port == DNS_PORT;
    if !(dns || destination.protocol() == TCP)
        || !maps::is_apiserver()
        || maps::is_ignored(&dialled)
    {
        return;
    }
    let Some(sock) = destination.sock() else {
        return;
    };
    let Some(flow) = maps::new_flow(&sock, destination.cookie()) else {
        return;
    };
    // A non-blocking connect may be called again to ask how it is doing.
    if flow.opened != 0 {
        return;
    }
    flow.dns = dns.into();
    flow.dialled = dialled;
    flow.opened = context::now();
    flow.cgroup = context::current_cgroup();
    flow.tgid = (bpf_get_current_pid_tgid() >> 32) as u32;
    debug!(
        destination.0,
        "following socket {} to port {}", flow.cookie, dialled.port
    );
}
