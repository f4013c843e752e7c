//! The sink: it copies events into a bounded backlog, from which the writer takes them.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Instant;

use hal_core::MemoryKind;
use hal_core::trace::{Activity, Change, Event, Label, Sink};

/// The zones that may wait for the writer: some 100 MB, and seconds of the busiest program.
const BACKLOG: usize = 1 << 21;

pub(crate) struct Collector {
    epoch: Instant,
    backlog: Mutex<Backlog>,
}

/// What happened since the writer last looked.
#[derive(Default)]
pub(crate) struct Backlog {
    pub(crate) records: Vec<Record>,
    zones: usize,
    pub(crate) lost: u64,
    /// Nothing comes after this.
    pub(crate) closed: bool,
}

/// An event that owns its data. It holds no device, so tracing keeps none open.
pub(crate) enum Record {
    Host(Activity, Span),
    Executed { track: Track, spans: Vec<Span>, labels: Vec<Arc<Label>> },
    Note(Note),
    Memory(Block),
    RestartProfile,
}

/// Nanoseconds since the trace began, and the index of the span around this one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Span {
    pub(crate) start: u64,
    pub(crate) end: u64,
    pub(crate) parent: Option<usize>,
}

/// The end of a submission that failed or has a label.
pub(crate) struct Note {
    pub(crate) device: u64,
    pub(crate) time: u64,
    pub(crate) submission: String,
    pub(crate) error: Option<String>,
}

/// One line of the timeline.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Track {
    Host(Activity),
    Queue { device: u64, index: usize, label: Option<Arc<str>> },
    Transfers { device: u64 },
}

/// A block that went into or out of a pool.
#[derive(Clone, Copy)]
pub(crate) struct Block {
    pub(crate) pool: Pool,
    pub(crate) address: u64,
    pub(crate) bytes: usize,
    pub(crate) change: Change,
    pub(crate) time: u64,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Pool {
    pub(crate) device: u64,
    pub(crate) kind: MemoryKind,
}

impl Collector {
    pub(crate) fn new() -> Self {
        Self { epoch: Instant::now(), backlog: Mutex::default() }
    }

    pub(crate) fn epoch(&self) -> Instant {
        self.epoch
    }

    pub(crate) fn take(&self) -> Backlog {
        std::mem::take(&mut self.lock())
    }

    pub(crate) fn restart_profile(&self) {
        self.lock().records.push(Record::RestartProfile);
    }

    pub(crate) fn close(&self) {
        self.lock().closed = true;
    }

    /// A record of any size fits as long as the backlog is not full yet.
    fn push(&self, record: Record, zones: usize) {
        let mut backlog = self.lock();
        if backlog.zones < BACKLOG {
            backlog.zones += zones;
            backlog.records.push(record);
        } else {
            backlog.lost += zones as u64;
        }
    }

    fn lock(&self) -> MutexGuard<'_, Backlog> {
        self.backlog.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Sink for Collector {
    fn event(&self, event: &Event<'_>) {
        let since = |time: Instant| time.saturating_duration_since(self.epoch).as_nanos() as u64;
        let span = |start, end, parent| Span { start: since(start), end: since(end), parent };
        match *event {
            Event::Host { activity, start, end, .. } => {
                self.push(Record::Host(activity, span(start, end, None)), 1);
            }
            Event::Executed { device, queue, queue_label, zones, .. } => {
                let track = if queue != device.queue_count() {
                    Track::Queue {
                        device: device.id(),
                        index: queue,
                        label: queue_label.map(Into::into),
                    }
                } else {
                    Track::Transfers { device: device.id() }
                };
                let spans = zones.iter().map(|it| span(it.start, it.end, it.parent)).collect();
                let labels = zones.iter().map(|zone| zone.label.clone()).collect();
                self.push(Record::Executed { track, spans, labels }, zones.len());
            }
            Event::Ended { device, submission, error, .. } => {
                let (time, error) = (since(Instant::now()), error.map(ToString::to_string));
                self.push(
                    Record::Note(Note { device, time, submission: submission.into(), error }),
                    1,
                );
            }
            Event::Memory { device, kind, address, bytes, change, .. } => {
                let pool = Pool { device: device.id(), kind };
                let time = since(Instant::now());
                self.push(Record::Memory(Block { pool, address, bytes, change, time }), 1);
            }
            _ => {}
        }
    }
}

impl Track {
    pub(crate) fn device(&self) -> Option<u64> {
        match *self {
            Self::Host(_) => None,
            Self::Queue { device, .. } | Self::Transfers { device } => Some(device),
        }
    }

    pub(crate) fn name(&self) -> String {
        match self {
            Self::Host(activity) => lowercase(activity),
            Self::Queue { index, label: Some(label), .. } => format!("queue {index} {label:?}"),
            Self::Queue { index, .. } => format!("queue {index}"),
            Self::Transfers { .. } => "uploads and downloads".into(),
        }
    }
}

impl Pool {
    pub(crate) fn name(self) -> String {
        format!("{} memory", lowercase(self.kind))
    }
}

/// The name of an enum's variant, which serves for variants that hal-core may add.
pub(crate) fn lowercase(variant: impl std::fmt::Debug) -> String {
    format!("{variant:?}").to_lowercase()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_does_not_fit_is_counted_until_the_writer_catches_up() {
        let collector = Collector::new();
        let record = || Record::Host(Activity::Wait, Span { start: 0, end: 1, parent: None });
        [BACKLOG - 1, 500, 7, 3].into_iter().for_each(|zones| collector.push(record(), zones));
        let backlog = collector.take();
        assert_eq!((backlog.records.len(), backlog.lost), (2, 10));

        collector.push(record(), 1);
        let backlog = collector.take();
        assert_eq!((backlog.records.len(), backlog.lost), (1, 0));
    }
}
