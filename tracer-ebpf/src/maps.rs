//! The maps, and the ways into and out of them.

#![expect(
    unsafe_code,
    reason = "socket storage and the ring buffer are reached by raw helpers"
)]

use core::ffi::c_void;
use core::ptr;

use aya_ebpf::Global;
use aya_ebpf::bindings::BPF_SK_STORAGE_GET_F_CREATE;
use aya_ebpf::btf_maps::{Array, HashMap, LruHashMap, PerCpuArray, RingBuf, SkStorage};
use aya_ebpf::helpers::generated as helpers;
use aya_ebpf::macros::btf_map;
use webhook_tracer_common::{Address, Comm, Flow, Payload, Sighting, counter, tag};

use crate::context::{Packet, Sock};

#[unsafe(link_section = "license")]
#[unsafe(no_mangle)]
static LICENSE: [u8; 11] = *b"Apache-2.0\0";

/// Every process in a hooked cgroup is traced, whatever its name.
#[unsafe(no_mangle)]
static ANY_PROCESS: Global<u8> = Global::new(0);

#[btf_map]
static FLOWS: SkStorage<Flow> = SkStorage::new();
/// The loader sets the sizes of this and of the hash maps.
#[btf_map]
static EVENTS: RingBuf<u8, 4096> = RingBuf::new();
#[btf_map]
static COUNTERS: PerCpuArray<u64, { counter::COUNT }> = PerCpuArray::new();
/// The apiserver's process names.
#[btf_map]
static NAMES: HashMap<Comm, u8, 64> = HashMap::new();
/// The cgroups that have the hooks.
#[btf_map]
static HOOKED: HashMap<u64, u8, 1> = HashMap::new();
/// Destinations that are never a webhook: etcd.
#[btf_map]
static IGNORED: HashMap<Address, u8, 1> = HashMap::new();
/// Cookies of which the recorder wants to hear no more.
#[btf_map]
static MUTED: LruHashMap<u64, u8, 1> = LruHashMap::new();
/// Cookies of sockets older than the hooks, to be taken up at their next packet.
#[btf_map]
static ORPHANS: HashMap<u64, u8, 1> = HashMap::new();
/// Not 0 while `ORPHANS` has entries, so that other sockets need not look there.
#[btf_map]
static ADOPTING: Array<u32, 1> = Array::new();

fn raw<T>(map: &'static T) -> *mut c_void {
    ptr::from_ref(map).cast_mut().cast()
}

#[inline(always)]
pub fn is_apiserver() -> bool {
    ANY_PROCESS.load() != 0
        || aya_ebpf::helpers::bpf_get_current_comm().is_ok_and(|comm| NAMES.get_ptr(comm).is_some())
}

#[inline(always)]
pub fn is_hooked(cgroup: u64) -> bool {
    HOOKED.get_ptr(cgroup).is_some()
}

#[inline(always)]
pub fn is_ignored(address: &Address) -> bool {
    IGNORED.get_ptr(address).is_some()
}

#[inline(always)]
pub fn count(counter: u32) {
    if let Some(value) = COUNTERS.get_ptr_mut(counter) {
        // SAFETY: this CPU's slot of an array that outlives the program.
        unsafe { *value += 1 };
    }
}

#[inline(always)]
fn storage<'a>(sock: &Sock<'a>, flags: u64) -> Option<&'a mut Flow> {
    // SAFETY: the helper gives null or a zero-initialised Flow that lives as long as the socket. A
    // hook on another CPU may write to it too: every bit pattern is valid, and at worst a count is off.
    unsafe {
        helpers::bpf_sk_storage_get(raw(&FLOWS), sock.as_ptr(), ptr::null_mut(), flags)
            .cast::<Flow>()
            .as_mut()
    }
}

/// The socket's flow, if it has one.
#[inline(always)]
pub fn flow<'a>(sock: &Sock<'a>) -> Option<&'a mut Flow> {
    storage(sock, 0)
}

#[inline(always)]
pub fn new_flow<'a>(sock: &Sock<'a>, cookie: u64) -> Option<&'a mut Flow> {
    let Some(flow) = storage(sock, BPF_SK_STORAGE_GET_F_CREATE.into()) else {
        count(counter::LOST_CONNECTIONS);
        return None;
    };
    flow.tag = tag::FLOW;
    flow.cookie = cookie;
    Some(flow)
}

/// The socket's flow, made now if the recorder has asked for it to be adopted.
#[inline(always)]
pub fn flow_or_adopted<'a>(sock: &Sock<'a>, cookie: impl FnOnce() -> u64) -> Option<&'a mut Flow> {
    if let Some(flow) = flow(sock) {
        return (flow.muted == 0).then_some(flow);
    }
    if *ADOPTING.get(0)? == 0 {
        return None;
    }
    let cookie = cookie();
    ORPHANS.get_ptr(cookie)?;
    ORPHANS.remove(cookie).ok()?;
    let flow = new_flow(sock, cookie)?;
    flow.adopted = 1;
    flow.reported = 1;
    Some(flow)
}

#[inline(always)]
fn output<T>(event: &mut T) -> bool {
    // With no flags the kernel wakes the reader only if it had caught up, and it naps between batches.
    // SAFETY: the helper copies `size_of::<T>()` bytes from a live value.
    unsafe {
        helpers::bpf_ringbuf_output(
            raw(&EVENTS),
            ptr::from_mut(event).cast(),
            size_of::<T>() as u64,
            0,
        ) == 0
    }
}

/// Sends the flow as it stands. If that fails, its next packet tries again.
#[inline(always)]
pub fn report(flow: &mut Flow, now: u64) {
    if flow.reported != 0 && MUTED.get_ptr(flow.cookie).is_some() {
        MUTED.remove(flow.cookie).ok();
        flow.muted = 1;
        return;
    }
    flow.last_event = now;
    let sent = output(flow);
    flow.dirty = u8::from(!sent);
    if sent {
        flow.reported = 1;
    } else {
        count(counter::LOST_EVENTS);
    }
}

#[inline(always)]
pub fn report_sighting(mut sighting: Sighting) {
    if !output(&mut sighting) {
        count(counter::LOST_EVENTS);
    }
}

/// Sends the start of the `len` bytes at `offset`.
#[inline(always)]
pub fn report_payload(
    packet: &Packet<'_>,
    flow: &Flow,
    offset: u32,
    len: u32,
    outbound: bool,
    now: u64,
) {
    // SAFETY: the helper gives null or `size_of::<Payload>()` aligned bytes, which are ours until they
    // are submitted; every bit pattern is a valid Payload.
    let payload = unsafe {
        helpers::bpf_ringbuf_reserve(raw(&EVENTS), size_of::<Payload>() as u64, 0)
            .cast::<Payload>()
            .as_mut()
    };
    let Some(payload) = payload else {
        return count(counter::LOST_EVENTS);
    };
    payload.tag = tag::PAYLOAD;
    payload.outbound = outbound.into();
    payload.dns = flow.dns;
    payload.cookie = flow.cookie;
    payload.at = now;
    payload.len = packet.copy(offset, len, &mut payload.bytes);
    // SAFETY: reserved above, and not used again.
    unsafe { helpers::bpf_ringbuf_submit(ptr::from_mut(payload).cast(), 0) };
}
