//! What a device is doing and holding, as plain values.

use std::fmt;
use std::time::Duration;

use super::MemoryStats;

/// A device at one moment, from [`Device::snapshot`](crate::Device::snapshot). It prints as a
/// report, and with the feature `serde` it is `Serialize`.
#[derive(Clone, Debug)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct Snapshot {
    /// The device's [URI](crate::DeviceInfo::uri).
    pub device: String,
    /// The error of all its work, once it has faulted.
    pub fault: Option<String>,
    /// Whether it has been [shut down](crate::Device::shut_down).
    pub is_shut_down: bool,
    /// By index. The one labelled "transfers" is the device's own, for uploads and downloads.
    pub queues: Vec<QueueSnapshot>,
    /// The last 16 different errors that submissions ended with, oldest first.
    pub failures: Vec<Failure>,
    /// Its own memory.
    pub memory: MemoryHolders,
    /// Its pinned host memory.
    pub pinned: MemoryStats,
}

/// One queue of a [`Snapshot`].
#[derive(Clone, Debug)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct QueueSnapshot {
    /// Its [index](crate::Queue::index).
    pub index: usize,
    /// Its [label](crate::Queue::with_label).
    pub label: Option<String>,
    /// Submissions so far.
    pub sent: u64,
    /// Those that have failed or were cancelled.
    pub failed: u64,
    /// See [`Queue::added_waits`](crate::Queue::added_waits).
    pub added_waits: u64,
    /// The unfinished ones that the device has.
    pub in_flight: u64,
    /// The unfinished ones that are on the host: waiting there, or host calls.
    pub held: u64,
    /// The oldest eight of all those.
    pub oldest: Vec<SubmissionSnapshot>,
}

/// One unfinished submission of a [`QueueSnapshot`].
#[derive(Clone, Debug)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct SubmissionSnapshot {
    /// Its place among those sent to its queue, from 1.
    pub number: u64,
    /// Its [label](crate::Submission::with_label).
    pub label: Option<String>,
    /// Its command buffer's [label](crate::Recorder::with_label).
    pub command_buffer: Option<String>,
    /// How long ago it was sent.
    pub age: Duration,
    /// What it is doing or waiting for, in the words of a timeout's error.
    pub state: String,
}

/// An error that submissions have ended with.
#[derive(Clone, Debug)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct Failure {
    /// The first of them.
    pub submission: String,
    /// How long ago that failed.
    pub age: Duration,
    /// How many have, since failure spreads.
    pub count: u64,
    /// The error's text.
    pub error: String,
}

/// Who holds a device's memory, in bytes.
#[derive(Clone, Debug, Default)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct MemoryHolders {
    /// Buffers, with or without a label.
    pub buffers: u64,
    /// The 16 [labels](crate::Buffer::with_label) that hold the most of that, largest first.
    pub labels: Vec<LabelledMemory>,
    /// Command buffers' [scratch](crate::Recorder::scratch) memory.
    pub scratch: u64,
    /// Freed blocks that are kept for reuse.
    pub pooled: u64,
    /// An estimate for the process's graphs on this device.
    pub graphs: u64,
}

/// The buffers that have one label.
#[derive(Clone, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct LabelledMemory {
    /// The label.
    pub label: String,
    /// How many allocations have it.
    pub buffers: u64,
    /// Their bytes.
    pub bytes: u64,
}

/// A size that prints for people.
pub(crate) struct Bytes(pub(crate) u64);

impl fmt::Display for Bytes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let units = [("GiB", 1u64 << 30), ("MiB", 1 << 20), ("KiB", 1 << 10)];
        match units.into_iter().find(|&(_, size)| self.0 >= size) {
            Some((unit, size)) => write!(f, "{:.1} {unit}", self.0 as f64 / size as f64),
            None => write!(f, "{} B", self.0),
        }
    }
}

impl MemoryHolders {
    pub(crate) fn total(&self) -> u64 {
        self.buffers + self.scratch + self.pooled + self.graphs
    }
}

impl fmt::Display for MemoryHolders {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "buffers {}", Bytes(self.buffers))?;
        let largest = self.labels.iter().take(5).map(|LabelledMemory { label, buffers, bytes }| {
            format!(
                "{label:?} {}{}",
                Bytes(*bytes),
                if *buffers > 1 { format!(" in {buffers}") } else { String::new() }
            )
        });
        if !self.labels.is_empty() {
            write!(f, " ({})", largest.collect::<Vec<_>>().join(", "))?;
        }
        let [scratch, pooled, graphs] = [self.scratch, self.pooled, self.graphs].map(Bytes);
        write!(f, ", scratch {scratch}, pooled {pooled}, graphs about {graphs}")
    }
}

impl fmt::Display for Snapshot {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let state = match &self.fault {
            Some(fault) => fault,
            None if self.is_shut_down => "shut down",
            None => "working",
        };
        writeln!(f, "{}: {state}", self.device)?;
        writeln!(f, "memory: {}; pinned {}", self.memory, Bytes(self.pinned.used as u64))?;
        for queue in self.queues.iter().filter(|queue| queue.sent > 0) {
            let QueueSnapshot { index, sent, failed, added_waits, in_flight, held, .. } = queue;
            let label = queue.label.as_ref().map(|it| format!(" {it:?}")).unwrap_or_default();
            writeln!(
                f,
                "queue {index}{label}: {in_flight} in flight, {held} held; {sent} sent, {failed} failed, {added_waits} added waits"
            )?;
            for SubmissionSnapshot { age, state, .. } in &queue.oldest {
                writeln!(f, "  sent {age:.1?} ago: {state}")?;
            }
        }
        for Failure { submission, age, count, error } in &self.failures {
            let others =
                if *count > 1 { format!(" and {} more", count - 1) } else { String::new() };
            writeln!(f, "failed {age:.1?} ago: {submission}{others}: {error}")?;
        }
        Ok(())
    }
}
