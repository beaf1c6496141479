//! The eBPF programs. They only watch: each hook's body returns nothing, and [`allow`] alone gives
//! the kernel its verdict. A hook that returned 0 would drop the apiserver's traffic.
//!
//! Names start with `wt_`, since Cilium and Calico take programs with their own prefixes for theirs.

#![cfg_attr(target_arch = "bpf", no_std, no_main)]

mod context;
mod dial;
mod exchange;
mod maps;
mod packet;
mod socket;

use aya_ebpf::macros::{cgroup_skb, cgroup_sock, cgroup_sock_addr, cgroup_sockopt, sock_ops};
use aya_ebpf::programs::{
    SkBuffContext, SockAddrContext, SockContext, SockOpsContext, SockoptContext,
};

use context::{Destination, Packet};

#[inline(always)]
fn allow(body: impl FnOnce()) -> i32 {
    body();
    1
}

#[cgroup_sock_addr(connect4)]
pub fn wt_sentinel4(ctx: SockAddrContext) -> i32 {
    allow(|| dial::sentinel(Destination::<false>(&ctx)))
}

#[cgroup_sock_addr(connect6)]
pub fn wt_sentinel6(ctx: SockAddrContext) -> i32 {
    allow(|| dial::sentinel(Destination::<true>(&ctx)))
}

#[cgroup_sock_addr(connect4)]
pub fn wt_connect4(ctx: SockAddrContext) -> i32 {
    allow(|| dial::begin(Destination::<false>(&ctx)))
}

#[cgroup_sock_addr(connect6)]
pub fn wt_connect6(ctx: SockAddrContext) -> i32 {
    allow(|| dial::begin(Destination::<true>(&ctx)))
}

#[cgroup_sock_addr(sendmsg4)]
pub fn wt_sendmsg4(ctx: SockAddrContext) -> i32 {
    allow(|| dial::begin(Destination::<false>(&ctx)))
}

#[cgroup_sock_addr(sendmsg6)]
pub fn wt_sendmsg6(ctx: SockAddrContext) -> i32 {
    allow(|| dial::begin(Destination::<true>(&ctx)))
}

#[sock_ops]
pub fn wt_sock_ops(ctx: SockOpsContext) -> u32 {
    allow(|| socket::operation(&ctx)) as u32
}

#[cgroup_skb(egress)]
pub fn wt_egress(ctx: SkBuffContext) -> i32 {
    allow(|| packet::egress(Packet(&ctx)))
}

#[cgroup_skb(ingress)]
pub fn wt_ingress(ctx: SkBuffContext) -> i32 {
    allow(|| packet::ingress(Packet(&ctx)))
}

#[cgroup_sockopt(getsockopt)]
pub fn wt_getsockopt(ctx: SockoptContext) -> i32 {
    allow(|| socket::option_read(&ctx))
}

#[cgroup_sock(sock_release)]
pub fn wt_release(ctx: SockContext) -> i32 {
    allow(|| socket::release(&ctx))
}

#[cfg(target_arch = "bpf")]
#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    // The verifier refuses a program that can get here.
    loop {}
}

/// On the host this crate is only checked. `cargo xtask build-ebpf` builds it.
#[cfg(not(target_arch = "bpf"))]
fn main() {}
