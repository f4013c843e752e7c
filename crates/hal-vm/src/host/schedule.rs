//! Maps a program's fences onto its queues, without ever blocking for them.
//!
//! The compiler signals a fence before anything waits for it, so program order satisfies every
//! wait. Each operation of a call therefore follows the one before, a fence is only the timepoint
//! of the operation that signals it, and `fence.await` need not block: the host waits later, and
//! only if it reads a result.
//!
//! A program may still wait for a fence that it signals later. That fence becomes a semaphore, and
//! from then on operations are unordered and follow only their fences and what was awaited.

use std::collections::VecDeque;
use std::mem;
use std::task::Poll;

use hal_core::{Buffer, Device, Queue, Result, Submission, Timepoint, ensure, error};
use smallvec::{SmallVec, smallvec};

use super::fence::{Fence, Source};
use super::watch::Watch;

/// Timepoints that must all be reached.
pub(crate) type Points = SmallVec<[Timepoint; 2]>;

/// More timepoints than this are merged into one, so that no set of them grows with time.
const MAX_POINTS: usize = 4;
/// The most calls of one model that may be unfinished.
const MAX_UNFINISHED: usize = 1 << 14;

pub(crate) struct Schedule {
    /// One for each of the program's devices. There is at least one.
    pub(super) queues: Vec<Queue>,
    pub(crate) watch: Watch,
    /// The next operation waits for these, and fails if they do.
    frontier: Points,
    /// The end of the last call that wrote the model's state.
    state: Points,
    unordered: bool,
    pub(super) max_in_flight: Option<usize>,
    /// The ends of the latest calls that sent work, if their number is bounded.
    in_flight: VecDeque<Points>,
    /// Whether the last call sent work. It is then in flight, however it returned.
    has_sent: bool,
}

/// The fences of a queue operation.
#[derive(Clone, Copy, Default)]
pub(super) struct Fences<'a> {
    pub(super) wait: Option<&'a Fence>,
    pub(super) signal: Option<&'a Fence>,
}

/// What sending a submission returns.
pub(super) trait Sent {
    fn done(&self) -> &Timepoint;
}

impl Sent for Timepoint {
    fn done(&self) -> &Timepoint {
        self
    }
}

impl Sent for (Buffer, Timepoint) {
    fn done(&self) -> &Timepoint {
        &self.1
    }
}

impl Schedule {
    pub(super) fn new(queues: Vec<Queue>, watch: Watch, max_in_flight: Option<usize>) -> Self {
        Self {
            queues,
            watch,
            frontier: Points::new(),
            state: Points::new(),
            unordered: false,
            max_in_flight,
            in_flight: VecDeque::new(),
            has_sent: false,
        }
    }

    /// The queue of the first device.
    pub(crate) fn queue(&self) -> &Queue {
        &self.queues[0]
    }

    /// A queue that can use memory of `device`.
    pub(crate) fn queue_on(&self, device: &Device) -> Result<&Queue> {
        let queue = self.queues.iter().find(|queue| queue.device() == device);
        let ours = self.queue().device();
        queue.ok_or_else(|| error!(InvalidArgument, "the tensor is on {device:?}, not {ours:?}"))
    }

    /// Forgets the last call, so that its failure is not this one's. The first queue keeps their
    /// order.
    pub(crate) fn begin_call(&mut self) -> Result<()> {
        self.watch.start();
        self.make_room()?;
        let has_several_queues = self.queues.len() > 1;
        if has_several_queues && !self.unordered {
            self.frontier.iter().fold(self.queue().barrier(), Submission::after).send()?;
            self.frontier = smallvec![self.queue().barrier().send()?];
        } else {
            let unordered = self.unordered;
            self.frontier.retain(|point| unordered && point.query() == Poll::Pending);
        }
        self.frontier.extend(self.state.iter().cloned());
        Ok(())
    }

    /// Waits for an earlier call if the user has limited them, and refuses past our own limit.
    fn make_room(&mut self) -> Result<()> {
        if mem::take(&mut self.has_sent) {
            self.in_flight.push_back(self.reached()?);
        }
        if self.max_in_flight.is_some_and(|most| self.in_flight.len() >= most) {
            self.in_flight[0].iter().try_for_each(|point| self.watch.settle(point))?;
            self.in_flight.pop_front();
        }
        // Asking the device takes time, so it is done for many calls at once.
        if self.in_flight.len().is_multiple_of(MAX_UNFINISHED / 64) {
            let has_ended = |call: &mut Points| call.iter().all(|point| point.query().is_ready());
            while self.in_flight.pop_front_if(has_ended).is_some() {}
        }
        ensure!(
            self.in_flight.len() < MAX_UNFINISHED,
            ResourceExhausted,
            "{MAX_UNFINISHED} calls are unfinished: wait for some, or set `Loader::max_in_flight`"
        );
        Ok(())
    }

    /// Makes every later call fail if this one's work does, since the state holds that work's results.
    pub(crate) fn note_state_written(&mut self) -> Result<()> {
        self.state = self.reached()?;
        Ok(())
    }

    /// Blocks until every call has ended. Fails if one that wrote the state did.
    pub(super) fn drain(&self) -> Result<()> {
        self.frontier.iter().for_each(|point| _ = point.wait());
        self.queue().barrier().send()?.wait()?;
        Timepoint::all(&self.state).wait()
    }

    /// The timepoints at which all the work that was sent or awaited so far has finished.
    pub(crate) fn reached(&self) -> Result<Points> {
        self.merge(self.frontier.clone())
    }

    /// Orders all that comes later after `points`.
    pub(crate) fn follow(&mut self, points: &[Timepoint]) {
        self.frontier.extend(points.iter().cloned());
    }

    /// Has the effect of waiting for `fence` on the host.
    pub(crate) fn follow_fence(&mut self, fence: &Fence) -> Result<()> {
        let never =
            || error!(FailedPrecondition, "the module waits for a fence that it never signals");
        self.follow(fence.source().ok_or_else(never)?.points());
        if self.frontier.len() > MAX_POINTS {
            self.frontier = self.reached()?;
        }
        Ok(())
    }

    /// Blocks until the frontier is reached. The host must do so before it touches a buffer.
    pub(super) fn synchronize(&self) -> Result<()> {
        self.watch.wait(&self.frontier)
    }

    /// The timepoints of `fence`, for an operation that waits for it.
    pub(super) fn points<'a>(&mut self, fence: &'a Fence) -> &'a [Timepoint] {
        let source = fence.source_or_semaphore();
        self.unordered |= matches!(source, Source::Semaphore(..));
        source.points()
    }

    /// At most [`MAX_POINTS`] timepoints that are reached when all of `points` are.
    pub(super) fn merge(&self, points: Points) -> Result<Points> {
        if points.len() <= MAX_POINTS {
            return Ok(points);
        }
        let merged = points.iter().fold(self.queue().barrier().unordered(), Submission::after);
        Ok(smallvec![merged.send()?])
    }

    /// Sends an operation, after the frontier and its wait fence.
    pub(super) fn send<T: Sent>(
        &mut self,
        Fences { wait, signal }: Fences<'_>,
        submission: Submission<T>,
    ) -> Result<T> {
        let waits = wait.map(|fence| self.points(fence)).unwrap_or_default();
        let mut submission = self.frontier.iter().chain(waits).fold(submission, Submission::after);
        if let Some(semaphore) = signal.map(Fence::semaphore).transpose()?.flatten() {
            submission = submission.signal(semaphore, 1);
        }
        let sent = if self.unordered { submission.unordered() } else { submission }.send()?;
        self.has_sent = true;
        if let Some(fence) = signal {
            fence.resolve(smallvec![sent.done().clone()]);
        }
        if !self.unordered {
            self.frontier.clear();
            self.frontier.push(sent.done().clone());
        }
        Ok(sent)
    }

    /// Sends an operation that does nothing but wait and signal.
    pub(super) fn barrier(&mut self, fences: Fences<'_>) -> Result<()> {
        self.join(fences, &[])
    }

    /// Like [`barrier`](Self::barrier), and waits for `points` too.
    pub(super) fn join(&mut self, fences: Fences<'_>, points: &[Timepoint]) -> Result<()> {
        self.send(fences, points.iter().fold(self.queue().barrier(), Submission::after)).map(drop)
    }
}
