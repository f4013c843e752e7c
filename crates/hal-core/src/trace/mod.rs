//! What the host and the devices spent their time on, as events for a [`Sink`].
//!
//! The `hal-trace` crate has ready-made sinks. Tracing is process-wide, and covers command buffers
//! that are finished while it is on. It works alike on every backend: timestamp commands are put
//! around the commands to be measured, adding no order between commands that were independent.
//! Each submission has memory of its own for them, so there is no pool of queries to run out of.
//! With no sink, each place that could trace costs one relaxed load.

mod clock;
mod issuing;
mod zones;

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, PoisonError, RwLock};
use std::time::Instant;

pub(crate) use self::clock::Clock;
pub use self::issuing::{issuing, replaying};
pub(crate) use self::zones::{Names, Zones};
use crate::backend::Extent;
use crate::util::panics::catch_panic;
use crate::{Device, Error, MemoryKind, Result, SourceLocation, ensure};

/// Receives trace events.
pub trait Sink: Send + Sync {
    /// Called on whichever thread the event happens, possibly under a queue's lock. It must be
    /// quick, and must not use a device. If it panics, the event is lost and nothing else.
    fn event(&self, event: &Event<'_>);
}

/// How finely device work is measured.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Level {
    /// A zone for each command buffer and each [group](crate::Recorder::push_group).
    CommandBuffers,
    /// Also one for each dispatch, transfer, collective and native operation.
    Commands,
    /// No zones, so that the device runs just what it would untraced. The host's events remain.
    Host,
}

/// Something that happened.
#[derive(Debug)]
#[non_exhaustive]
pub enum Event<'a> {
    /// The host did something, which has just ended.
    #[non_exhaustive]
    Host {
        /// What it did. [`Activity::Held`] and [`Activity::Record`] may have begun on another
        /// thread, and need not nest with the rest.
        activity: Activity,
        /// When it began.
        start: Instant,
        /// When it ended.
        end: Instant,
    },
    /// A submission ran. This comes before its timepoint is reached.
    #[non_exhaustive]
    Executed {
        /// Where it ran.
        device: &'a Device,
        /// The queue's index; the device's [`queue_count`](Device::queue_count) stands for the
        /// hidden queue of uploads and downloads.
        queue: usize,
        /// The queue's [label](crate::Queue::with_label).
        queue_label: Option<&'a str>,
        /// Its zones, each after its parent, beginning with the command buffer's own.
        zones: &'a [Zone<'a>],
    },
    /// A submission has failed, or one with a [label](crate::Submission::with_label) has succeeded.
    #[non_exhaustive]
    Ended {
        /// The device's [id](Device::id).
        device: u64,
        /// Its number and label, and those of its command buffer and queue.
        submission: &'a str,
        /// Why it failed, if it did.
        error: Option<&'a Error>,
    },
    /// A pool handed out a block or took it back.
    #[non_exhaustive]
    Memory {
        /// Whose pool.
        device: &'a Device,
        /// Which pool.
        kind: MemoryKind,
        /// The block's address.
        address: u64,
        /// The block's size.
        bytes: usize,
        /// Which way it went.
        change: Change,
    },
    /// This thread begins to issue the commands of a [group](crate::Recorder::push_group): to launch
    /// them, to add them to a graph, or on the CPU to run them. The replay of a graph has only the
    /// groups that hold all of its commands.
    #[non_exhaustive]
    GroupBegin {
        /// The group's name.
        name: &'a str,
    },
    /// This thread has issued the commands of the innermost group that it began.
    GroupEnd,
}

/// What the host spends time on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Activity {
    /// Loading an executable.
    Load,
    /// From starting a recorder to finishing it.
    Record,
    /// A backend building a graph.
    Instantiate,
    /// Sending a submission.
    Submit,
    /// Blocking on timepoints.
    Wait,
    /// A submission held on the host until what it waits for is signalled or sent.
    Held,
}

/// Which way a block of memory went.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Change {
    /// Into a buffer.
    Allocated,
    /// Back to the pool.
    Freed,
}

/// A stretch of device time, on the host's clock. Zones of independent commands may overlap.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Zone<'a> {
    /// What ran. Every replay shares it, so a sink can keep it cheaply.
    pub label: &'a Arc<Label>,
    /// The index of the zone that contains it; `None` for the command buffer's own.
    pub parent: Option<usize>,
    /// When it began.
    pub start: Instant,
    /// When it ended.
    pub end: Instant,
}

/// What a [`Zone`] measures.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Label {
    /// The sort of work.
    pub kind: ZoneKind,
    /// The name of the kernel, group or operation, or the label of the command buffer.
    pub name: String,
    /// A direct dispatch's workgroup counts.
    pub grid: Option<[u32; 3]>,
    /// The bytes that a transfer moves, or that another command's operands span.
    pub bytes: Option<usize>,
    /// The [labels](crate::Buffer::with_label) of the buffers that a command was recorded with.
    pub buffers: Vec<String>,
    /// Where a kernel came from.
    pub location: Option<SourceLocation>,
}

/// The sort of work in a [`Zone`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the names say it")]
pub enum ZoneKind {
    CommandBuffer,
    Group,
    Dispatch,
    Transfer,
    Collective,
    Native,
}

static ON: AtomicBool = AtomicBool::new(false);
static INSTALLED: RwLock<Option<(Arc<dyn Sink>, Level)>> = RwLock::new(None);

/// Sends events to `sink` until the guard is dropped. There can be one sink at a time.
pub fn install(sink: Arc<dyn Sink>, level: Level) -> Result<Guard> {
    let mut installed = INSTALLED.write().unwrap_or_else(PoisonError::into_inner);
    ensure!(installed.is_none(), FailedPrecondition, "a trace sink is installed already");
    *installed = Some((sink, level));
    ON.store(true, Ordering::Relaxed);
    Ok(Guard(()))
}

/// Keeps a sink [installed](install). Once it is dropped, the sink gets no more events.
#[derive(Debug)]
#[must_use = "tracing stops when the guard is dropped"]
pub struct Guard(());

impl Drop for Guard {
    fn drop(&mut self) {
        ON.store(false, Ordering::Relaxed);
        let sink = INSTALLED.write().unwrap_or_else(PoisonError::into_inner).take();
        drop(sink);
    }
}

/// The level of the sink that is installed, if there is one.
pub fn level() -> Option<Level> {
    with_sink(|_, level| level)
}

/// Measures `activity` until the result is dropped. This is for backends.
#[inline]
pub fn span(activity: Activity) -> Option<Span> {
    ON.load(Ordering::Relaxed).then(|| Span { activity, start: Instant::now() })
}

/// A host [`Activity`] under way.
#[derive(Debug)]
pub struct Span {
    activity: Activity,
    start: Instant,
}

impl Drop for Span {
    fn drop(&mut self) {
        emit(&Event::Host { activity: self.activity, start: self.start, end: Instant::now() });
    }
}

pub(crate) fn memory(
    device: &Device,
    kind: MemoryKind,
    block: impl FnOnce() -> Extent,
    change: Change,
) {
    with_sink(|sink, _| {
        let Extent { address, len: bytes } = block();
        sink.event(&Event::Memory { device, kind, address, bytes, change });
    });
}

pub(crate) fn ended(device: u64, submission: impl FnOnce() -> String, error: Option<&Error>) {
    with_sink(|sink, _| sink.event(&Event::Ended { device, submission: &submission(), error }));
}

fn emit(event: &Event<'_>) {
    with_sink(|sink, _| sink.event(event));
}

fn with_sink<T>(function: impl FnOnce(&dyn Sink, Level) -> T) -> Option<T> {
    if !ON.load(Ordering::Relaxed) {
        return None;
    }
    let installed = INSTALLED.read().unwrap_or_else(PoisonError::into_inner);
    // Events come from the middle of our bookkeeping, which a panic must not cut short.
    installed.as_ref().and_then(|(sink, level)| catch_panic(|| function(&**sink, *level)))
}
