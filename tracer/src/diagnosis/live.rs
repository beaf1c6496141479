//! The same diagnosis while the recording runs, over a window of the recent past.
//!
//! It cannot use what comes later, such as when a dataplane caught up, or other nodes' traces.

use std::collections::{HashMap, HashSet, VecDeque};

use super::judge::{Judge, note_precedents};
use super::ledger::Ledger;
use super::{TOLERATE, risks};
use crate::causes::{Precedents, dns_failure};
use crate::finding::{Cause, Finding, FindingId};
use crate::timeline::{Attempt, Cluster, Recording};
use crate::trace::{ConnectionId, Header, Record, Span, Time};

/// Time for the probe, the captures and the watches to catch up with a connection.
const SETTLE: Span = Span::from_millis(2500);
/// How long state and successes are remembered.
const STATE: Span = Span::from_secs(600);
const ANSWERS: Span = Span::from_secs(90);
/// Risks are looked for this often, and printed when two looks in a row find them.
const SURVEY: Span = Span::from_secs(10);

pub struct Live {
    cluster: Cluster,
    precedents: Precedents,
    ledger: Ledger,
    /// Lines of connections, waiting to settle.
    waiting: VecDeque<Attempt>,
    /// Open connections that an incident has counted.
    counted: HashSet<ConnectionId>,
    /// The incidents that have been printed, and whether as healed.
    printed: HashMap<FindingId, bool>,
    /// Resolutions that ended before this have been judged.
    lookups_until: Time,
    /// Since when each standing risk has been seen, and whether it has been printed.
    risks: HashMap<FindingId, (Time, bool)>,
    next_survey: Time,
    state_changed: bool,
}

#[derive(Default)]
pub struct News {
    pub findings: Vec<Finding>,
    /// Findings that were printed earlier, and have since healed.
    pub healed: Vec<Finding>,
    /// The trace's current segment holds something that a finding rests on.
    pub worth_keeping: bool,
}

impl Live {
    pub fn new(header: Header) -> Self {
        let (mut cluster, started) = (Cluster::default(), header.started);
        cluster.recordings.push(Recording::new(header));
        Self {
            cluster,
            precedents: Precedents::default(),
            ledger: Ledger::default(),
            waiting: VecDeque::new(),
            counted: HashSet::new(),
            printed: HashMap::new(),
            lookups_until: Time::MIN,
            risks: HashMap::new(),
            next_survey: started,
            state_changed: false,
        }
    }

    pub fn cluster(&self) -> &Cluster {
        &self.cluster
    }

    pub fn apply(&mut self, record: Record) {
        self.state_changed |= !matches!(
            record,
            Record::Heartbeat(_) | Record::Probe(_) | Record::Dataplane(_) | Record::Lookup(_)
        );
        self.cluster.apply(0, record);
    }

    pub fn observe(&mut self, attempt: Attempt) {
        self.waiting.push_back(attempt);
    }

    /// What has settled by `time`. `Time::MAX` ends the recording.
    pub fn advance(&mut self, time: Time) -> News {
        let mut news = News {
            // Its segment may have been closed by the time that it is judged.
            worth_keeping: self
                .waiting
                .iter()
                .any(|it| it.shape.fault.is_some_and(|fault| !fault.is_wait())),
            ..News::default()
        };
        news.worth_keeping |=
            self.judge_connections(time - SETTLE) | self.judge_lookups(time - SETTLE);
        self.ledger.heal();
        self.announce(time, &mut news);
        if time >= self.next_survey {
            self.survey(time, &mut news);
            self.next_survey = time + SURVEY;
            self.cluster.forget_before(time - STATE);
            self.ledger.forget_before(time - ANSWERS);
            self.waiting.shrink_to(64);
        }
        news
    }

    /// True if any of them went wrong.
    fn judge_connections(&mut self, settled: Time) -> bool {
        let due = self
            .waiting
            .iter()
            .take_while(|it| it.until <= settled)
            .count();
        if due == 0 {
            return false;
        }
        note_precedents(&mut self.precedents, &self.waiting);
        let attempts: Vec<Attempt> = self.waiting.drain(..due).collect();
        let (mut judge, mut any) = (Judge::new(&self.cluster, &self.precedents), false);
        let rulings = Vec::from_iter(attempts.iter().map(|it| judge.rule_on(it)));
        let ruled = || attempts.iter().zip(&rulings);
        for (attempt, ruling) in ruled().filter_map(|(it, ruling)| Some((it, ruling.as_ref()?))) {
            self.ledger.note_answers(attempt, &[], ruling);
        }
        for (attempt, ruling) in ruled() {
            let counted = self.counted.contains(&attempt.id);
            if attempt.shape.finished {
                self.counted.remove(&attempt.id);
            }
            let Some(ruling) = ruling else {
                continue;
            };
            if !counted && self.ledger.add_connection(attempt, ruling).is_some() {
                any = true;
                self.counted
                    .extend((!attempt.shape.finished).then(|| attempt.id.clone()));
            }
        }
        any
    }

    fn judge_lookups(&mut self, settled: Time) -> bool {
        // A question is written when it ends, so a resolution may still be going on for a timeout's length.
        let until = settled - Span::from_secs(5);
        let from = std::mem::replace(&mut self.lookups_until, until);
        let mut any = false;
        for state in self.cluster.nodes.values() {
            let recent =
                &state.lookups[state.lookups.partition_point(|it| it.time < from - ANSWERS)..];
            if !recent
                .iter()
                .any(|it| it.time + it.took_us > from && it.addresses.is_empty())
            {
                continue;
            }
            for failure in dns_failure::failures(&self.cluster, recent) {
                if from < failure.until && failure.until <= until {
                    self.ledger.add_lookup(failure);
                    any = true;
                }
            }
        }
        any
    }

    fn announce(&mut self, time: Time, news: &mut News) {
        let mut printed = HashMap::new();
        for incident in &self.ledger.incidents {
            let (id, healed) = (
                Ledger::id_of(incident, &self.cluster),
                incident.healed_at().is_some(),
            );
            let finding = || self.ledger.finding(incident, &self.cluster, TOLERATE);
            let known = self.printed.get(&id).copied();
            match known {
                // It may yet turn out to be transient.
                None if incident.is_noise()
                    && !healed
                    && time - SETTLE - incident.first <= TOLERATE =>
                {
                    continue;
                }
                None => news.findings.push(finding()),
                Some(false) if healed => news.healed.push(finding()),
                Some(_) => {}
            }
            news.worth_keeping |= healed && known != Some(true);
            printed.insert(id, healed || known == Some(true));
        }
        self.printed = printed;
    }

    fn survey(&mut self, time: Time, news: &mut News) {
        let undecided = self.risks.values().any(|(_, printed)| !printed);
        if !std::mem::take(&mut self.state_changed) && !undecided {
            return;
        }
        let now = self.cluster.span().1;
        let incidents = self
            .ledger
            .incidents
            .iter()
            .map(|it| self.ledger.finding(it, &self.cluster, TOLERATE));
        let incidents: Vec<Finding> = incidents.collect();
        let mut standing = HashMap::new();
        for risk in risks::between(&self.cluster, now, now, TOLERATE) {
            let (since, mut printed) = self.risks.get(&risk.id).copied().unwrap_or((now, false));
            let patience = if risk.cause == Cause::NoEndpoints {
                TOLERATE
            } else {
                SURVEY
            };
            let id = risk.id.clone();
            if !printed && time - since >= patience {
                printed = true;
                let risk = Finding {
                    first_seen: since,
                    ..risk
                };
                if !incidents.iter().any(|it| risks::came_true(&risk, it)) {
                    news.findings.push(risk);
                }
            }
            standing.insert(id, (since, printed));
        }
        self.risks = standing;
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::trace::{Change, EndpointSlice, Heartbeat, ObjectName};

    #[test]
    fn history_stops_growing_under_churn() {
        let trace = include_str!("../../tests/fixtures/lab/healthy.jsonl");
        let Ok(Record::Header(header)) = serde_json::from_str(trace.lines().next().unwrap()) else {
            panic!("a trace begins with its header");
        };
        let (start, mut live) = (header.started, Live::new(header));
        let mut held = Vec::new();
        for second in 0..3600 {
            let time = start + Span::from_secs(second);
            // One slice keeps changing, and others come and go.
            let slices = [(0, true), (second + 2, true), (second + 1, false)];
            for (number, exists) in slices {
                live.apply(Record::EndpointSlice(Change {
                    time,
                    name: ObjectName::new(format!("a/{number}")),
                    revision: Some(second as u64),
                    listed: false,
                    modified: None,
                    object: exists.then(Box::<EndpointSlice>::default),
                }));
            }
            live.apply(Record::Heartbeat(Heartbeat { time }));
            live.advance(time);
            held.push(live.cluster().api.changes().count());
        }
        assert!(held[300] < held[900]);
        assert_eq!(held[900], held[3300]);
    }
}
