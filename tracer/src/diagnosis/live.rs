use crate::finding::Finding;
use crate::timeline::{Attempt, Cluster, Recording};
use crate::trace::{Header, Record, Span, Time};
pub struct Live {
    cluster: Cluster,
}
#[derive(Default)]
pub struct News {
    pub findings: Vec<Finding>,
    pub worth_keeping: bool,
}
impl Live {
    pub fn new(header: Header) -> Self {
        let mut cluster = Cluster::default();
        cluster.recordings.push(Recording::new(header));
        Self { cluster }
    }
    pub fn cluster(&self) -> &Cluster {
        &self.cluster
    }
    pub fn apply(&mut self, record: Record) {
        self.cluster.apply(0, record);
    }
    pub fn observe(&mut self, _: Attempt) {}
    pub fn advance(&mut self, time: Time) -> News {
        self.cluster.forget_before(time - Span::from_secs(600));
        News::default()
    }
}
