//! Counting the slow things that submissions have needed.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use crate::util::log::log;
use crate::util::name::Name;

/// What a command buffer's submissions have needed beyond a plain replay, on all queues, from
/// [`CommandBuffer::stats`](crate::CommandBuffer::stats).
///
/// A count that rises with every submission is a slow path that is being taken each time.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct CommandStats {
    /// Graphs built. This is the slowest: several microseconds for each command.
    pub builds: u64,
    /// Commands of a graph that were updated for other addresses or values.
    pub repoints: u64,
    /// Native operations captured.
    pub captures: u64,
    /// Times that the device waited for the host to read a condition or an indirect grid.
    pub host_steps: u64,
    /// Submissions that waited for another queue's use of their memory, though they were not sent
    /// [`after`](crate::Submission::after) it. See [`Queue::added_waits`](crate::Queue::added_waits).
    pub added_waits: u64,
}

/// Where a backend counts [`CommandStats`].
#[derive(Debug, Default)]
pub struct Counters {
    /// The command buffer's.
    pub(crate) label: Name,
    builds: AtomicU64,
    repoints: AtomicU64,
    captures: AtomicU64,
    host_steps: AtomicU64,
    added_waits: AtomicU64,
}

impl Counters {
    pub(crate) fn new(label: Name) -> Self {
        Self { label, ..Self::default() }
    }

    fn count(&self, counter: &AtomicU64, what: &str) {
        counter.fetch_add(1, Relaxed);
        log!(
            debug,
            "a slow path",
            what = what,
            command_buffer = self.label.get().unwrap_or_default().escape_debug()
        );
    }

    /// A graph was built.
    pub fn count_build(&self) {
        self.count(&self.builds, "building a graph");
    }

    /// One command of a graph was updated.
    pub fn count_repoint(&self) {
        self.repoints.fetch_add(1, Relaxed);
    }

    /// A native operation was captured.
    pub fn count_capture(&self) {
        self.count(&self.captures, "capturing a native operation");
    }

    pub(crate) fn count_host_step(&self) {
        self.count(&self.host_steps, "deciding on the host");
    }

    pub(crate) fn count_added_wait(&self) {
        self.added_waits.fetch_add(1, Relaxed);
    }

    pub(crate) fn read(&self) -> CommandStats {
        CommandStats {
            builds: self.builds.load(Relaxed),
            repoints: self.repoints.load(Relaxed),
            captures: self.captures.load(Relaxed),
            host_steps: self.host_steps.load(Relaxed),
            added_waits: self.added_waits.load(Relaxed),
        }
    }
}
