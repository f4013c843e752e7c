//! All of one device's queues.

use std::sync::atomic::AtomicUsize;
use std::sync::{Arc, OnceLock};

use crate::backend::Stream;
use crate::memory::QueueScratch;
use crate::schedule::{DeviceState, Role, Scheduler};
use crate::util::sync::Mutex;
use crate::util::workers::Workers;
use crate::{Result, error};

/// How many queues can be added to those that a device opens with.
const MAX_ADDED: usize = 64;

/// The ordinary queues, then the hidden one of transfers, then those that were added.
pub(crate) struct QueueSet {
    /// Filled from the front, and read without a lock.
    slots: Box<[OnceLock<Slot>]>,
    count: Mutex<usize>,
    state: Arc<DeviceState>,
    /// How many bytes the queue of transfers has been sent in long copies.
    pub(super) transferred: AtomicUsize,
    workers: Arc<Workers>,
}

struct Slot {
    scheduler: Arc<Scheduler>,
    partition: Option<u32>,
    scratch: QueueScratch,
}

impl QueueSet {
    /// A set with room for `initial` queues and for those that can be added.
    pub(crate) fn new(uri: &str, initial: usize, workers: &Arc<Workers>) -> Self {
        Self {
            slots: (0..initial + MAX_ADDED).map(|_| OnceLock::new()).collect(),
            count: Mutex::new(0),
            state: DeviceState::new(uri),
            transferred: AtomicUsize::new(0),
            workers: workers.clone(),
        }
    }

    /// Adds a queue over the `stream` that is made if there is room, and returns its index.
    pub(crate) fn add(
        &self,
        role: Role,
        stream: impl FnOnce() -> Result<Box<dyn Stream>>,
    ) -> Result<usize> {
        let mut count = self.count.lock();
        let slot = self.slots.get(*count).ok_or_else(|| {
            error!(ResourceExhausted, "a device has at most {MAX_ADDED} added queues: reuse them")
        })?;
        let stream = stream()?;
        let partition = stream.compute_units();
        let scheduler = Scheduler::new(stream, *count, role, &self.state, &self.workers);
        slot.get_or_init(|| Slot { scheduler, partition, scratch: QueueScratch::default() });
        *count += 1;
        Ok(*count - 1)
    }

    pub(crate) fn scheduler(&self, index: usize) -> &Arc<Scheduler> {
        &self.slot(index).scheduler
    }

    /// How many compute units a queue has, if not all.
    pub(crate) fn partition(&self, index: usize) -> Option<u32> {
        self.slot(index).partition
    }

    pub(crate) fn scratch(&self, index: usize) -> &QueueScratch {
        &self.slot(index).scratch
    }

    pub(crate) fn state(&self) -> &Arc<DeviceState> {
        &self.state
    }

    /// Releases the streams. The queues have no jobs left.
    pub(crate) fn close(&self) {
        self.slots.iter().filter_map(OnceLock::get).for_each(|slot| slot.scheduler.close());
    }

    fn slot(&self, index: usize) -> &Slot {
        self.slots[index].get().expect("only `add` gives out indices")
    }
}
