//! The thread that turns the backlog into every output.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use hal_core::Result;
use hal_core::trace::{Change, Label};

use crate::collector::{Block, Collector, Note, Pool, Record, Span, Track};
use crate::file::TraceFile;
use crate::lanes::{Lanes, Step};
use crate::report::Profile;
use crate::{Options, Report};

/// The writer polls, since waking it would cost each submission a system call.
const PERIOD: Duration = Duration::from_millis(10);

pub(crate) struct Writer {
    timelines: Vec<Box<dyn Timeline>>,
    profile: Option<Profile>,
    tracks: HashMap<Track, Lanes>,
    pools: HashMap<Pool, Usage>,
}

/// An output that draws zones. On each lane they nest, and time only goes forward.
pub(crate) trait Timeline: Send {
    /// A zone without a label is the activity that its host track is named for.
    fn begin(&mut self, lane: &Lane, time: u64, label: Option<&Arc<Label>>);

    fn end(&mut self, lane: &Lane, time: u64);

    /// `block` has brought its pool to `used` bytes.
    fn memory(&mut self, block: &Block, used: usize);

    fn note(&mut self, note: &Note);

    /// Called between backlogs, when no zone is open.
    fn flush(&mut self);

    /// Returns how many zones it had no room for.
    fn finish(self: Box<Self>) -> Result<u64>;
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) struct Lane {
    pub(crate) track: Track,
    pub(crate) index: usize,
}

/// The blocks that a pool has handed out since the trace began.
#[derive(Default)]
struct Usage {
    blocks: HashSet<(u64, usize)>,
    bytes: usize,
}

impl Writer {
    #[cfg_attr(not(feature = "tracy"), expect(unused_variables))]
    pub(crate) fn new(options: &Options, epoch: Instant) -> Result<Self> {
        let mut timelines = Vec::<Box<dyn Timeline>>::new();
        if let Some(path) = &options.file {
            timelines.push(Box::new(TraceFile::create(path)?));
        }
        #[cfg(feature = "tracy")]
        if options.tracy {
            timelines.push(Box::new(crate::tracy::Tracy::start(epoch)));
        }
        let profile = options.profile.then(Profile::default);
        Ok(Self { timelines, profile, tracks: HashMap::new(), pools: HashMap::new() })
    }

    pub(crate) fn run(mut self, collector: &Collector) -> Result<Report> {
        let mut lost = 0;
        loop {
            let backlog = collector.take();
            lost += backlog.lost;
            backlog.records.into_iter().for_each(|record| self.write(record));
            self.timelines.iter_mut().for_each(|timeline| timeline.flush());
            if backlog.closed {
                break;
            }
            thread::park_timeout(PERIOD);
        }
        for timeline in self.timelines {
            lost += timeline.finish()?;
        }
        Ok(Report { rows: self.profile.map(Profile::into_rows).unwrap_or_default(), lost })
    }

    fn write(&mut self, record: Record) {
        match record {
            Record::Host(activity, span) => self.draw(Track::Host(activity), &[span], &[]),
            Record::Executed { track, spans, labels } => {
                self.draw(track, &spans, &labels);
                if let Some(profile) = &mut self.profile {
                    profile.add(&spans, &labels);
                }
            }
            Record::Note(note) => {
                self.timelines.iter_mut().for_each(|timeline| timeline.note(&note))
            }
            Record::RestartProfile => {
                self.profile.iter_mut().for_each(|it| *it = Profile::default())
            }
            Record::Memory(block) => {
                if let Some(used) = self.pools.entry(block.pool).or_default().apply(&block) {
                    self.timelines.iter_mut().for_each(|timeline| timeline.memory(&block, used));
                }
            }
        }
    }

    fn draw(&mut self, track: Track, spans: &[Span], labels: &[Arc<Label>]) {
        self.tracks.entry(track.clone()).or_default().place(spans, |index, step| {
            let lane = &Lane { track: track.clone(), index };
            for timeline in &mut self.timelines {
                match step {
                    Step::Begin(zone) => timeline.begin(lane, spans[zone].start, labels.get(zone)),
                    Step::End(zone) => timeline.end(lane, spans[zone].end),
                }
            }
        });
    }
}

impl Usage {
    /// The new total, unless the other half of the block's life lies outside the trace.
    fn apply(&mut self, block: &Block) -> Option<usize> {
        let key = (block.address, block.bytes);
        self.bytes = match block.change {
            Change::Allocated => self.blocks.insert(key).then(|| self.bytes + block.bytes),
            Change::Freed => self.blocks.remove(&key).then(|| self.bytes - block.bytes),
        }?;
        Some(self.bytes)
    }
}

impl Lane {
    pub(crate) fn name(&self) -> String {
        match self.index {
            0 => self.track.name(),
            index => format!("{} +{index}", self.track.name()),
        }
    }
}
