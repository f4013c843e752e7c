//! Measuring one submission by the device's clock.

use std::sync::Arc;
use std::time::Duration;

use super::Queue;
use super::execute::Execute;
use crate::ir::CommandList;
use crate::schedule::{Action, Admission, Enqueuer, Issued, Job, Need, Stage};
use crate::util::name::Name;
use crate::{Buffer, MemoryKind, Result, Timepoint};

const STAMP: usize = size_of::<u64>();

/// The timestamps that go before and after a job.
pub(super) struct Stopwatch {
    start: Execute,
    stop: Execute,
}

/// A job's action between those of its stopwatch.
struct Timed {
    stopwatch: Stopwatch,
    job: Box<Job>,
    /// How many of the three are issued.
    issued: usize,
}

impl Stopwatch {
    /// Also returns the memory that it will write, for [`elapsed`].
    pub(super) fn new(queue: &Queue) -> Result<(Self, Buffer)> {
        let stamps = queue.device.allocate_uninit_in(MemoryKind::Pinned, 2 * STAMP)?;
        let stamp = |offset| -> Result<_> {
            let mut rec = queue.device.record();
            rec.timestamp(&stamps.slice(offset..offset + STAMP)?);
            Ok(Execute::new(rec.finish()?, queue.index))
        };
        Ok((Self { start: stamp(0)?, stop: stamp(STAMP)? }, stamps))
    }

    pub(super) fn around(self, job: Box<Job>) -> Box<Job> {
        job.wrap(|job| Timed { stopwatch: self, job, issued: 0 })
    }
}

pub(super) fn elapsed(stamps: &Buffer) -> Result<Duration> {
    let stamps = stamps.map::<u64>()?;
    Ok(Duration::from_nanos(stamps[1].saturating_sub(stamps[0])))
}

impl Timed {
    fn actions(&mut self) -> [&mut dyn Action; 3] {
        [&mut self.stopwatch.start, &mut self.job.action, &mut self.stopwatch.stop]
    }
}

impl Action for Timed {
    fn title(&self) -> (&'static str, Name) {
        self.job.action.title()
    }

    fn commands(&self) -> Option<Arc<CommandList>> {
        self.job.action.commands().filter(|_| self.issued > 0)
    }

    fn check(&mut self) -> Result<()> {
        self.actions().into_iter().try_for_each(|action| action.check())
    }

    fn admit(&mut self, admission: &mut Admission<'_>) -> Result<()> {
        self.actions().into_iter().try_for_each(|action| action.admit(admission))
    }

    fn claim(&mut self, stage: Stage, admission: &mut Admission<'_>) {
        self.actions().into_iter().for_each(|action| action.claim(stage, admission));
    }

    fn check_contents(&self) -> Result<()> {
        self.job.action.check_contents()
    }

    fn count_added_wait(&self) {
        self.job.action.count_added_wait();
    }

    fn weight(&self) -> usize {
        self.job.action.weight() + 2
    }

    fn issue(&mut self, stream: &mut Enqueuer<'_>, done: &Timepoint) -> Result<Issued> {
        loop {
            let next = self.issued;
            match self.actions()[next].issue(stream, done)? {
                Issued::All if next < 2 => self.issued += 1,
                issued => return Ok(issued),
            }
            if stream.has_enqueued() {
                return Ok(Issued::Part(Need::Order));
            }
        }
    }

    fn finish(&mut self, outcome: Result<()>) -> Result<()> {
        self.actions().into_iter().fold(outcome, |outcome, action| action.finish(outcome))
    }
}
