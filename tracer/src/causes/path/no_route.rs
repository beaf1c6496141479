//! `no-route`: this node had no route, or the destination was reported unreachable.

use super::{absence, icmp_evidence, meaning};
use crate::causes::Verdict;
use crate::causes::case::Case;
use crate::finding::Cause;
use crate::timeline::Fault;
use crate::trace::{RouteKind, Span};

/// A filter rejects at once. A neighbour lookup gives up after three seconds.
const NEIGHBOUR: Span = Span::from_millis(1500);

pub fn rule(case: &Case<'_>) -> Option<Verdict> {
    let (node, to) = (case.node, case.destination()?.ip());
    let lacking = [
        RouteKind::None,
        RouteKind::Unreachable,
        RouteKind::Blackhole,
        RouteKind::Prohibit,
    ];
    let errno = match case.fault? {
        _ if case.failed_to_connect()
            && case.shape.device.is_none()
            && lacking.into_iter().any(|kind| case.route_is(kind)) =>
        {
            let (summary, fix) = match case.is_untranslated() {
                true => (
                    format!(
                        "{node} had no route to the ClusterIP {to}, so connect failed before any rule could translate it."
                    ),
                    format!("Give {node} a default route, or one that covers the Service range."),
                ),
                false => (
                    format!("{node} had no route to {to}."),
                    format!("See why the CNI or the network has not given {node} a route to {to}."),
                ),
            };
            return Some(
                Verdict::new(Cause::NoRoute, summary, fix)
                    .proven_if(true)
                    .on(node)
                    .keyed("here"),
            );
        }
        Fault::Rejected { errno } if !case.was_held_back() => errno,
        _ => return None,
    };
    let by_filter = case.shape.icmp.map(|icmp| meaning(icmp).1);
    let slow = case.attempt.waited >= NEIGHBOUR;
    let unreachable = errno == libc::ENETUNREACH || (errno == libc::EHOSTUNREACH && slow);
    if by_filter.unwrap_or(!unreachable) || super::dropped::rule_beyond(case).is_some() {
        return None;
    }
    let (icmp, sender) = icmp_evidence(case);
    let who = sender
        .as_ref()
        .map_or("a router on the way".into(), ToString::to_string);
    let how = match slow {
        true => "gave up on reaching it, as it does when a neighbour does not answer ARP or NDP",
        false => "answered that it is unreachable",
    };
    let who = if slow && sender.is_none() {
        format!("{node} or {who}")
    } else {
        who
    };
    let summary = format!(
        "SYNs for {} left {node}'s IP stack, and {who} {how}.",
        case.destination()?
    );
    let fix = format!(
        "See that the pod's network is up, and that each node on the way has a route to {to}."
    );
    let verdict = Verdict::new(Cause::NoRoute, summary, fix).proven_if(by_filter.is_some());
    Some(
        verdict
            .on(sender.as_ref().filter(|_| !slow))
            .showing(icmp)
            .showing(absence(case)),
    )
}
