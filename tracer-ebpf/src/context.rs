//! Reads the contexts that the kernel hands to each hook.
//!
//! The verifier rewrites every access to a context, and accepts only whole fields at fixed offsets.
//! Volatile reads keep the compiler from merging or moving them.

#![expect(unsafe_code, reason = "a hook's context is a raw pointer")]

use core::ffi::c_void;
use core::marker::PhantomData;

use aya_ebpf::helpers::generated as helpers;
use aya_ebpf::programs::{
    SkBuffContext, SockAddrContext, SockContext, SockOpsContext, SockoptContext,
};
use webhook_tracer_common::{Address, PAYLOAD_BYTES};

const AF_INET: u32 = 2;
pub const TCP: u8 = 6;
pub const UDP: u8 = 17;

macro_rules! field {
    ($context:expr, $($path:tt)+) => {{
        let context = $context;
        // SAFETY: the kernel keeps a context valid while its program runs, and the verifier checks
        // that this hook may read this field.
        unsafe { (&raw const (*context).$($path)+).read_volatile() }
    }};
}

macro_rules! ipv6 {
    ($context:expr, $name:ident) => {
        [
            field!($context, $name[0]),
            field!($context, $name[1]),
            field!($context, $name[2]),
            field!($context, $name[3]),
        ]
    };
}

#[inline(always)]
pub fn now() -> u64 {
    // SAFETY: takes no arguments.
    unsafe { helpers::bpf_ktime_get_ns() }
}

#[inline(always)]
pub fn current_cgroup() -> u64 {
    // SAFETY: takes no arguments.
    unsafe { helpers::bpf_get_current_cgroup_id() }
}

#[inline(always)]
fn cookie<T>(context: *mut T) -> u64 {
    // SAFETY: every caller passes its hook's own context.
    unsafe { helpers::bpf_get_socket_cookie(context.cast()) }
}

/// A socket, valid while the hook runs.
pub struct Sock<'a>(*mut c_void, PhantomData<&'a ()>);

impl Sock<'_> {
    #[inline(always)]
    fn new<T>(pointer: *mut T) -> Option<Self> {
        (!pointer.is_null()).then_some(Self(pointer.cast(), PhantomData))
    }

    pub fn as_ptr(&self) -> *mut c_void {
        self.0
    }
}

/// The address given to connect or sendmsg.
#[derive(Clone, Copy)]
pub struct Destination<'a, const V6: bool>(pub &'a SockAddrContext);

impl<'a, const V6: bool> Destination<'a, V6> {
    #[inline(always)]
    pub fn address(self) -> Address {
        let context = self.0.sock_addr;
        let port = u16::from_be(field!(context, user_port) as u16);
        if V6 {
            Address::v6(ipv6!(context, user_ip6), port)
        } else {
            Address::v4(field!(context, user_ip4), port)
        }
    }

    #[inline(always)]
    pub fn protocol(self) -> u8 {
        field!(self.0.sock_addr, protocol) as u8
    }

    #[inline(always)]
    pub fn cookie(self) -> u64 {
        cookie(self.0.sock_addr)
    }

    #[inline(always)]
    pub fn sock(self) -> Option<Sock<'a>> {
        Sock::new(field!(self.0.sock_addr, __bindgen_anon_1.sk))
    }
}

/// A TCP socket at one of sock_ops' callbacks.
#[derive(Clone, Copy)]
pub struct Tcp<'a>(pub &'a SockOpsContext);

impl<'a> Tcp<'a> {
    #[inline(always)]
    pub fn sock(self) -> Option<Sock<'a>> {
        Sock::new(field!(self.0.ops, __bindgen_anon_2.sk))
    }

    /// The local and the remote address.
    #[inline(always)]
    pub fn addresses(self, local: &mut Address, remote: &mut Address) {
        let ops = self.0.ops;
        let local_port = field!(ops, local_port) as u16;
        let remote_port = u32::from_be(field!(ops, remote_port)) as u16;
        // Both families are read, so that no read depends on a branch.
        let v4 = (field!(ops, local_ip4), field!(ops, remote_ip4));
        *local = Address::v6(ipv6!(ops, local_ip6), local_port);
        *remote = Address::v6(ipv6!(ops, remote_ip6), remote_port);
        if field!(ops, family) == AF_INET {
            *local = Address::v4(v4.0, local_port);
            *remote = Address::v4(v4.1, remote_port);
        }
    }

    #[inline(always)]
    pub fn next_to_send(self) -> u32 {
        field!(self.0.ops, snd_nxt)
    }

    #[inline(always)]
    pub fn next_to_receive(self) -> u32 {
        field!(self.0.ops, rcv_nxt)
    }

    #[inline(always)]
    pub fn mss(self) -> u32 {
        field!(self.0.ops, mss_cache)
    }

    /// Other programs share these flags, so they are only ever added to.
    #[inline(always)]
    pub fn subscribe(self, flag: u32) {
        self.0.set_cb_flags((self.0.cb_flags() | flag) as i32).ok();
    }
}

/// A socket that is being closed, and its cookie.
#[inline(always)]
pub fn released(context: &SockContext) -> (Sock<'_>, impl FnOnce() -> u64) {
    (Sock(context.sock.cast(), PhantomData), || {
        cookie(context.sock)
    })
}

/// The result of a getsockopt, if it is a pending socket error.
#[inline(always)]
pub fn socket_error(context: &SockoptContext) -> Option<(Sock<'_>, i32)> {
    const SOL_SOCKET: i32 = 1;
    const SO_ERROR: i32 = 4;
    const SMALLEST_PAGE: i32 = 4096;
    let option = context.sockopt;
    if field!(option, optlen) > SMALLEST_PAGE {
        // A program sees one page of the value at most. Before Linux 6.5 the call then fails with
        // EFAULT, unless the program says in this way that it leaves the value alone.
        // https://docs.kernel.org/bpf/prog_cgroup_sockopt.html#large-optval
        // SAFETY: a getsockopt hook may write this field.
        unsafe { (&raw mut (*option).optlen).write_volatile(0) };
        return None;
    }
    if field!(option, level) != SOL_SOCKET
        || field!(option, optname) != SO_ERROR
        || field!(option, retval) != 0
    {
        return None;
    }
    let value = field!(option, __bindgen_anon_2.optval).cast::<i32>();
    if value.wrapping_add(1).addr() > field!(option, __bindgen_anon_3.optval_end).addr() {
        return None;
    }
    // SAFETY: within the bounds checked above.
    let errno = unsafe { value.read_volatile() };
    Some((Sock::new(field!(option, __bindgen_anon_1.sk))?, errno))
}

/// A packet, from its IP header on.
pub struct Packet<'a>(pub &'a SkBuffContext);

impl<'a> Packet<'a> {
    #[inline(always)]
    pub fn sock(&self) -> Option<Sock<'a>> {
        Sock::new(field!(self.0.skb.skb, __bindgen_anon_2.sk))
    }

    #[inline(always)]
    pub fn cookie(&self) -> u64 {
        cookie(self.0.skb.skb)
    }

    #[inline(always)]
    pub fn size(&self) -> u32 {
        field!(self.0.skb.skb, len)
    }

    #[inline(always)]
    pub fn ifindex(&self) -> u32 {
        field!(self.0.skb.skb, ifindex)
    }

    /// `N` words of the headers, in network order. Headers are in the packet's linear part, where
    /// reading them costs no helper call.
    #[inline(always)]
    pub fn words<const N: usize>(&self, offset: u32) -> Option<&[u32; N]> {
        let start = field!(self.0.skb.skb, data) as usize + offset as usize;
        let end = field!(self.0.skb.skb, data_end) as usize;
        // SAFETY: within the packet, as just checked; the kernel aligns headers where the machine needs it.
        (start + N * 4 <= end).then(|| unsafe { &*(start as *const [u32; N]) })
    }

    /// Copies up to `N` of the `len` bytes at `offset`, and says how many.
    #[inline(always)]
    pub fn copy<const N: usize>(&self, offset: u32, len: u32, into: &mut [u8; N]) -> u16 {
        const { assert!(N.is_power_of_two() && N <= PAYLOAD_BYTES) };
        // The verifier must see that the length is 1 to N, whatever the compiler already knows.
        let last = core::hint::black_box(u64::from(len.min(N as u32)).wrapping_sub(1));
        let len = (last & (N as u64 - 1)) as u32 + 1;
        // SAFETY: `into` has room for `len` bytes, and the helper checks the packet's bounds.
        let failed = unsafe {
            helpers::bpf_skb_load_bytes(
                self.0.skb.skb.cast(),
                offset,
                into.as_mut_ptr().cast(),
                len,
            )
        };
        if failed == 0 { len as u16 } else { 0 }
    }
}
