//! Ends the objects and addresses that went unseen: between two recordings, or in segments that are
//! not among the input.
//!
//! A segment opens with all that exists. So what an earlier one had, and it lacks, was gone by then.

use std::collections::BTreeMap;

use ipnet::IpNet;

use super::Cluster;
use crate::trace::{
    Change, Interface, LocalAddress, NodeName, ObjectName, Record, Source, Span, Time,
};

/// First lists that take longer than this are a gap.
const LISTING: Span = Span::from_secs(1);
const CONFIGS: &[&str] = &[
    "validatingwebhookconfigurations",
    "mutatingwebhookconfigurations",
    "customresourcedefinitions",
    "apiservices",
];

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct SegmentId {
    pub from: Time,
    pub recording: usize,
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Thing {
    /// With the resources that it may be one of.
    Object(&'static [&'static str], ObjectName),
    Address(NodeName, Interface, IpNet),
}

/// What one segment's lines say of one thing.
struct Sighting {
    /// Since when it is known there. `Time::MIN` for what was listed.
    from: Time,
    /// Its last line's time, and whether it existed then.
    last: (Time, bool),
}

/// The line that says a thing is gone.
type Ending = fn(&Thing, Time) -> Option<Record>;

#[derive(Default)]
pub struct Vanished {
    /// With when each ended.
    segments: BTreeMap<SegmentId, Time>,
    things: BTreeMap<Thing, (Ending, BTreeMap<SegmentId, Sighting>)>,
}

impl Vanished {
    pub fn segment(&mut self, id: SegmentId, until: Time) {
        let known = self.segments.entry(id).or_insert(until);
        *known = until.max(*known);
    }

    pub fn note(&mut self, segment: SegmentId, record: &Record) {
        macro_rules! object {
            ($kind:ident, $change:expr, $resources:expr) => {{
                let it = $change;
                let ending: Ending = |thing, time| Some(Record::$kind(deletion(thing, time)?));
                let from = if it.listed { Time::MIN } else { it.time };
                let last = (it.time, it.object.is_some());
                let thing = Thing::Object($resources, it.name.clone());
                (thing, ending, Sighting { from, last })
            }};
        }
        let (thing, ending, new) = match record {
            Record::WebhookConfig(it) => object!(WebhookConfig, it, CONFIGS),
            Record::Service(it) => object!(Service, it, &["services"]),
            Record::EndpointSlice(it) => object!(EndpointSlice, it, &["endpointslices"]),
            Record::Pod(it) => object!(Pod, it, &["pods"]),
            Record::Node(it) => object!(Node, it, &["nodes"]),
            Record::CiliumNode(it) => object!(CiliumNode, it, &["ciliumnodes"]),
            Record::Subnet(it) => object!(Subnet, it, &["subnets"]),
            Record::NetworkPolicy(it) => object!(NetworkPolicy, it, &["networkpolicies"]),
            Record::Address(it) => {
                let thing = Thing::Address(it.node.clone(), it.interface.clone(), it.address);
                let (from, last) = (it.since.unwrap_or(it.time - LISTING), (it.time, it.present));
                (thing, removal as Ending, Sighting { from, last })
            }
            _ => return,
        };
        let (_, sightings) = self
            .things
            .entry(thing)
            .or_insert((ending, BTreeMap::new()));
        let known = sightings.entry(segment).or_insert(Sighting { ..new });
        (known.from, known.last) = (known.from.min(new.from), known.last.max(new.last));
    }

    /// The lines that end them, each with the recording that shows it.
    pub fn endings(&self, cluster: &Cluster) -> Vec<(usize, Record)> {
        let mut endings = Vec::new();
        for (thing, (ending, sightings)) in &self.things {
            let until = |id: &SegmentId| self.segments.get(id).copied().unwrap_or(id.from);
            let mut ended = None;
            for (id, _) in sightings.iter().filter(|(_, it)| it.last.1) {
                let mut later = self.segments.range(*id..).skip(1);
                let Some((next, _)) = later.find(|(next, end)| {
                    next.from >= until(id) && could_list(cluster, thing, **next, **end)
                }) else {
                    continue;
                };
                // Another node's recorder may know of it, or have seen it go.
                let mut others = (sightings.range(*next..)).chain(sightings.range(..*next));
                let accounted_for = others.any(|(other, it)| {
                    let seen_then =
                        other != id && until(other) >= next.from && it.from <= next.from;
                    seen_then || (!it.last.1 && (until(id)..=next.from).contains(&it.last.0))
                });
                if !accounted_for && ended.replace(next) != Some(next) {
                    endings.extend(ending(thing, next.from).map(|it| (next.recording, it)));
                }
            }
        }
        endings
    }
}

/// Whether a segment would have had the thing, if it had existed.
fn could_list(cluster: &Cluster, thing: &Thing, segment: SegmentId, until: Time) -> bool {
    let recording = &cluster.recordings[segment.recording];
    let listed = (segment.from + LISTING).min(until);
    let blind = |source, subjects: &[&str]| {
        [listed, until].map(|at| recording.gap(source, subjects, at, at).is_some()) == [true; 2]
    };
    // A copy may end in the middle of the state, and a damaged line may have been this thing's.
    let whole = (until - segment.from >= LISTING || (recording.ended && until == recording.until))
        && recording.gap(Source::Trace, &[], listed, listed).is_none();
    whole
        && match thing {
            Thing::Object(resources, _) => recording.has_api && !blind(Source::Api, resources),
            Thing::Address(node, ..) => {
                (cluster.recordings_of(node)).any(|it| std::ptr::eq(it, recording))
                    && !blind(Source::Addresses, &[node.as_ref()])
            }
        }
}

fn deletion<T>(thing: &Thing, time: Time) -> Option<Change<T>> {
    let Thing::Object(_, name) = thing else {
        return None;
    };
    Some(Change {
        time,
        name: name.clone(),
        revision: None,
        listed: false,
        modified: None,
        object: None,
    })
}

fn removal(thing: &Thing, time: Time) -> Option<Record> {
    let Thing::Address(node, interface, address) = thing else {
        return None;
    };
    Some(Record::Address(LocalAddress {
        time,
        node: node.clone(),
        address: *address,
        interface: interface.clone(),
        present: false,
        since: None,
    }))
}
