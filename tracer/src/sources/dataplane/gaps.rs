//! Turns a part's failures into gaps that last until it works again.

use std::collections::BTreeMap;
use std::fmt::Display;

use crate::sources::Facts;
use crate::trace::{Gap, NodeName, Record, Source, Time};

pub struct Gaps {
    node: NodeName,
    facts: Facts,
    open: BTreeMap<Part, Gap>,
}

/// What can fail by itself.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Part {
    Rules,
    RuleChanges,
    Maps { ipv6: bool },
    Programs,
    Ipvs,
}

impl Gaps {
    pub fn new(node: NodeName, facts: Facts) -> Self {
        Self {
            node,
            facts,
            open: BTreeMap::new(),
        }
    }

    pub fn check<T>(&mut self, part: Part, result: Result<T, impl Display>) -> Option<T> {
        match &result {
            Ok(_) => {
                if let Some(gap) = self.open.remove(&part) {
                    self.facts.send(Record::Gap(gap.ended(Time::now())));
                }
            }
            Err(_) if self.open.contains_key(&part) => {}
            Err(error) => {
                let (source, what) = match part {
                    Part::Rules => (Source::Netfilter, "cannot read nftables"),
                    Part::RuleChanges => (Source::Netfilter, "cannot follow nftables"),
                    Part::Maps { .. } => (Source::Balancer, "cannot read the balancer"),
                    Part::Programs => (Source::Balancer, "cannot list cgroup programs"),
                    Part::Ipvs => (Source::Ipvs, "cannot read IPVS"),
                };
                let gap = self.begin(source, Time::now(), format!("{what}: {error:#}"));
                self.facts.send(Record::Gap(gap.clone()));
                self.open.insert(part, gap);
            }
        }
        result.ok()
    }

    /// A loss that is over already.
    pub fn lost(&self, from: Time, reason: &str, count: Option<u64>) {
        let gap = self.begin(Source::Netfilter, from, reason.to_owned());
        self.facts
            .send(Record::Gap(Gap { count, ..gap }.ended(Time::now())));
    }

    fn begin(&self, source: Source, from: Time, reason: String) -> Gap {
        Gap::open(from, source, Some(self.node.to_string()), reason)
    }
}
