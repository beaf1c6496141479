//! The socket's own events: sock_ops, getsockopt and release.

use aya_ebpf::bindings::{
    BPF_SOCK_OPS_ACTIVE_ESTABLISHED_CB, BPF_SOCK_OPS_RTO_CB, BPF_SOCK_OPS_RTO_CB_FLAG,
    BPF_SOCK_OPS_STATE_CB, BPF_SOCK_OPS_STATE_CB_FLAG, BPF_SOCK_OPS_TCP_CONNECT_CB,
    BPF_TCP_CLOSE_WAIT, BPF_TCP_ESTABLISHED,
};
use aya_ebpf::programs::{SockContext, SockOpsContext, SockoptContext};
use webhook_tracer_common::counter;

use crate::context::{self, Tcp};
use crate::{exchange, maps};

#[inline(always)]
pub fn operation(context: &SockOpsContext) {
    let (tcp, operation) = (Tcp(context), context.op());
    if !matches!(
        operation,
        BPF_SOCK_OPS_TCP_CONNECT_CB
            | BPF_SOCK_OPS_ACTIVE_ESTABLISHED_CB
            | BPF_SOCK_OPS_RTO_CB
            | BPF_SOCK_OPS_STATE_CB
    ) {
        return;
    }
    let Some(flow) = tcp
        .sock()
        .and_then(|sock| maps::flow(&sock))
        .filter(|flow| flow.muted == 0)
    else {
        return;
    };
    if operation == BPF_SOCK_OPS_TCP_CONNECT_CB {
        tcp.addresses(&mut flow.source, &mut flow.socket);
        return tcp.subscribe(BPF_SOCK_OPS_RTO_CB_FLAG);
    }
    let now = context::now();
    let changed = match operation {
        BPF_SOCK_OPS_ACTIVE_ESTABLISHED_CB => {
            flow.connected = now;
            flow.mss = tcp.mss();
            exchange::synchronize(flow, tcp.next_to_send(), tcp.next_to_receive());
            // IPVS sends packets past the egress hook. The last of them are counted at the close.
            if !flow.wire.is_set() {
                tcp.subscribe(BPF_SOCK_OPS_STATE_CB_FLAG);
            }
            // A SYN that was answered at once has just been reported; what follows will tell of this.
            flow.dirty = 1;
            !flow.wire.is_set() || now - flow.opened > exchange::PAUSE
        }
        BPF_SOCK_OPS_RTO_CB if flow.closed == 0 => {
            flow.timeouts += 1;
            if flow.synchronized != 0 {
                exchange::catch_up(flow, tcp.next_to_send(), now);
                exchange::stalled(flow);
            }
            true
        }
        BPF_SOCK_OPS_STATE_CB
            if matches!(context.arg(0), BPF_TCP_ESTABLISHED | BPF_TCP_CLOSE_WAIT) =>
        {
            exchange::catch_up(flow, tcp.next_to_send(), now)
        }
        _ => false,
    };
    if changed {
        maps::report(flow, now);
    }
}

/// `SO_ERROR` is how the apiserver learns why a connect failed. Ingress never sees the ICMP behind it.
#[inline(always)]
pub fn option_read(context: &SockoptContext) {
    let Some((sock, errno)) = context::socket_error(context).filter(|(_, errno)| *errno != 0)
    else {
        return;
    };
    if let Some(flow) = maps::flow(&sock) {
        flow.errno = errno as u16;
    }
}

/// The one signal of a close that also covers adopted sockets and a connect that failed at once.
#[inline(always)]
pub fn release(context: &SockContext) {
    let (sock, cookie) = context::released(context);
    if let Some(flow) = maps::flow_or_adopted(&sock, cookie) {
        flow.closed = context::now();
        maps::report(flow, flow.closed);
        // Counted only here, which runs once: the peer's FIN may be reported on another CPU meanwhile.
        if flow.reported == 0 && flow.dns == 0 {
            flow.muted = 1;
            maps::count(counter::LOST_CONNECTIONS);
        }
    }
}
