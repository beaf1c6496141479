//! Whose call a connection carried, and whether what happened to it failed that call.

use super::listing::SETTLE;
use crate::causes::path::proxied;
use crate::timeline::{Attempt, Cluster, Fault, Hook, Progress, Shape};
use crate::trace::{Caller, Span, Target, Time, Webhook};

/// The default of `timeoutSeconds`.
const USUAL_TIMEOUT: u32 = 10;
/// How long after its timeout the apiserver may take to close a connection.
const CLOSING: Span = Span::from_millis(1500);
/// The apiserver's own limit for a request that it passes on to an APIService.
const REQUEST_TIMEOUT: Span = Span::from_secs(60);

pub struct Call<'a> {
    /// None where the trace cannot tell.
    pub target: Option<Target>,
    /// The webhooks with that target. One connection may serve them all.
    pub hooks: Vec<Hook<'a>>,
}

impl<'a> Call<'a> {
    /// None for a connection that is not to be judged.
    pub fn of(cluster: &'a Cluster, shape: &Shape, time: Time) -> Option<Self> {
        let apiserver = cluster.apiservers.get(&shape.apiserver);
        if apiserver.is_some_and(|it| !cluster.serves(it)) {
            return None;
        }
        let moments = [time, time + SETTLE, time - SETTLE];
        let target = moments.iter().find_map(|&at| cluster.callee(shape, at));
        let target = match (target, apiserver.map(|it| &it.settings)) {
            (Some(target), _) => Some(target),
            (None, Some(settings)) if proxied::was_for_the_proxy(cluster, shape, settings) => {
                let mut callers = proxied::targets(cluster, time);
                let last = callers.pop()?;
                callers.is_empty().then_some(last)
            }
            // Nothing but a webhook or an APIService is dialled at a ClusterIP by default.
            (None, Some(settings))
                if !cluster.api_watched(&["services"], time)
                    && shape.dialled.is_some_and(|dialled| {
                        (settings.service_cidrs.iter()).any(|range| range.contains(&dialled.ip()))
                    }) =>
            {
                None
            }
            (None, _) => return None,
        };
        let hooks_at = |time| {
            let all = cluster.api.hooks(time);
            Vec::from_iter(all.filter(|hook| Some(&hook.webhook.target) == target.as_ref()))
        };
        let hooks = moments.into_iter().map(hooks_at).find(|it| !it.is_empty());
        Some(Self {
            hooks: hooks.unwrap_or_default(),
            target,
        })
    }

    pub fn webhooks(&self) -> impl Iterator<Item = &'a Webhook> + Clone {
        self.hooks.iter().map(|hook| hook.webhook)
    }

    pub fn skips_verification(&self) -> bool {
        self.webhooks().any(|webhook| webhook.skip_verify)
    }

    pub fn is_api_service(&self) -> bool {
        (self.hooks.iter()).any(|hook| hook.caller == Caller::ApiService)
    }

    pub fn ignores_failure(&self) -> bool {
        !self.hooks.is_empty() && self.webhooks().all(|webhook| webhook.ignore_failure)
    }

    /// The name that the certificate must be valid for.
    pub fn host(&self) -> Option<String> {
        self.target.as_ref().map(Target::host)
    }

    /// What failed a call on this connection. A wait that its caller gave up on is no fault.
    pub fn failure(&self, attempt: &Attempt) -> Option<Fault> {
        let fault = attempt.shape.fault?;
        // A handshake outlives its call, which had timed out by the time that the server closed.
        if fault == Fault::HandshakeClosed && self.timeout_reached(attempt).is_some() {
            return Some(Fault::HandshakeStalled { missing: 0 });
        }
        (!fault.is_wait() || self.timeout_reached(attempt).is_some()).then_some(fault)
    }

    /// The `timeoutSeconds` that the connection's wait ran into.
    pub fn timeout_reached(&self, attempt: &Attempt) -> Option<u32> {
        let shape = &attempt.shape;
        let assumed = self.hooks.is_empty().then_some(USUAL_TIMEOUT);
        let timeouts = self.webhooks().map(|it| it.timeout_seconds).chain(assumed);
        let passed_on = self.is_api_service();
        let reached = |&seconds: &u32| {
            let timeout = Span::from_secs(seconds.into());
            // The first call's time includes the dial and the handshake.
            let before = attempt.fault_at - attempt.opened;
            let first = attempt.calls == 0 && !shape.adopted && before < timeout;
            let waited = attempt.waited + if first { before } else { Span::ZERO };
            let longest = if passed_on { REQUEST_TIMEOUT } else { timeout };
            let ended_by_it = match shape.fault {
                // A reply may have been mistaken, and then the wait is only the connection's idleness.
                Some(Fault::Unanswered | Fault::PerhapsUnanswered) => {
                    shape.finished
                        && (waited <= longest + CLOSING
                            || assumed.is_some() && shape.progress < Progress::Served)
                }
                _ => true,
            };
            ended_by_it && waited >= Span::from_millis(900 * i64::from(seconds))
        };
        timeouts.filter(reached).max()
    }
}
