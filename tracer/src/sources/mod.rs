//! Where facts come from. Each source runs by itself and can fail alone; what it could not see it
//! reports as a gap.

pub mod addresses;
pub mod api;
pub mod cgroups;
pub mod clock;
pub mod dataplane;
pub mod hooks;
pub mod inspector;
pub mod memory;
pub mod preflight;
pub mod probe;
pub mod processes;
mod readiness;
pub mod rejections;
mod stack;

pub use readiness::Readiness;
pub use stack::Stack;

use tokio::sync::mpsc;

use crate::trace::Record;

/// Where a source's thread sends its records.
#[derive(Clone)]
pub struct Facts(mpsc::Sender<Record>);

impl Facts {
    pub fn channel() -> (Self, mpsc::Receiver<Record>) {
        let (sender, receiver) = mpsc::channel(1024);
        (Self(sender), receiver)
    }

    /// Waits for room, so it is for threads and not for async tasks. After the recorder has
    /// stopped, the record is dropped.
    pub fn send(&self, record: Record) {
        self.0.blocking_send(record).ok();
    }

    /// The same, for an async task.
    async fn deliver(&self, record: Record) {
        self.0.send(record).await.ok();
    }
}
