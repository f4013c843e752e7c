//! One submission, from the moment it is sent until it has settled.

use std::any::Any;
use std::sync::Arc;

use smallvec::SmallVec;

use super::about::About;
use super::deadlock::{self, Blocker};
use super::needs::Needs;
use super::semaphore::Signal;
use super::timeline::Watch;
use super::wakeups::Wakeups;
use super::{
    Admission, DeviceState, HostCall, Need, QueueId, Scheduler, Semaphore, Stage, Timepoint,
};
use crate::backend::{Event, Stream, Work};
use crate::ir::CommandList;
use crate::util::deferred::{self, DeferredDrop, Postponed};
use crate::util::name::Name;
use crate::util::panics::catch_panic;
use crate::{Error, Result, error};

/// The [weight](Action::weight) of what only a job's own sender, or a worker, may issue.
pub(crate) const HEAVY: usize = 1 << 16;

/// Always boxed, with its action in the same allocation.
pub(crate) struct Job<A: ?Sized = dyn Action> {
    /// With one, the job runs on the queue's host thread and never touches the stream.
    pub(super) host: Option<DeferredDrop<HostCall>>,
    pub(crate) needs: Needs,
    /// The queue whose order it follows, unless it is unordered. It is set as the job is sent.
    pub(super) queue: Option<QueueId>,
    pub(super) signals: SmallVec<[Signal; 1]>,
    /// Settled only once the job no longer touches any memory.
    pub(super) done: Timepoint,
    /// Set when the job is known to have failed, but must still wait for its turn to say so.
    pub(super) failure: Option<Error>,
    /// For one step of a submission that has several, the end of that submission.
    whole: Option<Timepoint>,
    /// Whether it is among its queue's [listed](super::about::Listed) jobs.
    pub(super) is_listed: bool,
    /// Keeps the device open.
    owner: Arc<dyn Any + Send + Sync>,
    pub(crate) action: A,
}

/// What a job does. Its methods are called in order; only `issue` may be skipped or repeated.
pub(crate) trait Action: Any + Send {
    /// What users call it, and the label of its command buffer.
    fn title(&self) -> (&'static str, Name);

    /// The commands that it last put on the stream.
    fn commands(&self) -> Option<Arc<CommandList>> {
        None
    }

    /// Makes the checks that need no lock.
    fn check(&mut self) -> Result<()> {
        Ok(())
    }

    /// The devices whose memory it touches, if any of them is not its queue's.
    fn devices(&self) -> Vec<Arc<DeviceState>> {
        Vec::new()
    }

    /// Checks that its memory may be used now. Nothing refuses the job after this.
    fn admit(&mut self, _admission: &mut Admission<'_>) -> Result<()> {
        Ok(())
    }

    /// Claims its memory: in one [`Stage`], or in a parked one and later in the other.
    fn claim(&mut self, _stage: Stage, _admission: &mut Admission<'_>) {}

    /// The error that some bytes hold which it reads, because their writer failed.
    fn check_contents(&self) -> Result<()> {
        Ok(())
    }

    /// Notes that it waits for a conflict that the sender did not name.
    fn count_added_wait(&self) {}

    /// About how many commands it launches before it next waits; [`HEAVY`] if that may block.
    fn weight(&self) -> usize {
        0
    }

    /// Takes a turn on the stream.
    fn issue(&mut self, stream: &mut Enqueuer<'_>, _done: &Timepoint) -> Result<Issued> {
        stream.wait().map(|()| Issued::All)
    }

    /// Cleans up before the job settles, and may turn success into an error. It must be quick.
    fn finish(&mut self, outcome: Result<()>) -> Result<()> {
        outcome
    }
}

/// The action that does nothing but wait.
pub(crate) struct Barrier;

impl Action for Barrier {
    fn title(&self) -> (&'static str, Name) {
        ("barrier", Name::default())
    }
}

/// One step of a submission, which is on the stream already.
struct Step(Option<Arc<CommandList>>);

impl Action for Step {
    fn title(&self) -> (&'static str, Name) {
        ("step", Name::default())
    }

    fn commands(&self) -> Option<Arc<CommandList>> {
        self.0.clone()
    }
}

/// How much of a job a turn has put on the stream.
pub(crate) enum Issued {
    All,
    /// Part of it. The rest has this need of that part, and fails if it fails.
    Part(Need),
    /// None. It wants another turn once this has settled.
    Nothing(Timepoint),
}

/// One use of a queue's stream.
pub(crate) struct Enqueuer<'a> {
    pub(super) stream: &'a mut dyn Stream,
    /// The events of other streams that the job follows.
    pub(super) after: &'a [Arc<dyn Event>],
    /// The job's own event, if it put anything on the stream.
    pub(super) event: Option<Arc<dyn Event>>,
}

impl Enqueuer<'_> {
    /// # Safety
    ///
    /// The commands are of the stream's device, and the job keeps them and their memory alive.
    pub(crate) unsafe fn execute(&mut self, work: Option<&Work<'_>>) -> Result<()> {
        // SAFETY: the scheduler chose `after` by `can_wait`, and holds a job until it has run.
        self.event = Some(unsafe { self.stream.submit(self.after, work) }?);
        Ok(())
    }

    /// Has the stream get ready for `work`. The turn still needs an [`execute`](Self::execute).
    ///
    /// # Safety
    ///
    /// As for that.
    pub(crate) unsafe fn warm_up(&mut self, work: &Work<'_>) -> Result<()> {
        // SAFETY: the caller's contract is passed on.
        unsafe { self.stream.warm_up(work) }
    }

    pub(crate) fn has_enqueued(&self) -> bool {
        self.event.is_some()
    }

    /// Makes the stream's later work follow all that the job does, which often takes nothing.
    pub(crate) fn wait(&mut self) -> Result<()> {
        // SAFETY: there is no work.
        if self.after.is_empty() { Ok(()) } else { unsafe { self.execute(None) } }
    }
}

impl Job {
    pub(crate) fn new(
        action: impl Action,
        done: Timepoint,
        owner: Arc<dyn Any + Send + Sync>,
    ) -> Box<Self> {
        let needs = Needs::default();
        Box::new(Job {
            host: None,
            needs,
            queue: None,
            signals: SmallVec::new(),
            done,
            failure: None,
            whole: None,
            is_listed: false,
            owner,
            action,
        })
    }

    pub(crate) fn run_on_host(&mut self, call: HostCall) {
        self.host = Some(DeferredDrop::new(call));
    }

    /// Keeps it on the host until all that it follows has ended.
    pub(crate) fn wait_on_host(&mut self) {
        self.needs.move_to_host();
    }

    pub(crate) fn signal(&mut self, semaphore: &Semaphore, value: u64) {
        self.signals.push(Signal::new(semaphore, value));
    }

    /// The same job with another action, which is given this one to take the old action from.
    pub(crate) fn wrap<A: Action>(
        mut self: Box<Self>,
        action: impl FnOnce(Box<Self>) -> A,
    ) -> Box<Self> {
        let needs = std::mem::take(&mut self.needs);
        let signals = std::mem::take(&mut self.signals);
        let (host, done, owner) = (self.host.take(), self.done.clone(), self.owner.clone());
        let action = action(self);
        let mut job = Self::new(action, done, owner);
        (job.host, job.needs, job.signals) = (host, needs, signals);
        job
    }

    /// Makes a job of its own out of the part that has just been issued, and goes behind it.
    pub(super) fn split_off(&mut self, need: Need) -> Box<Self> {
        let mut part =
            Self::new(Step(self.action.commands()), Timepoint::new(), self.owner.clone());
        part.whole = Some(self.done.clone());
        std::mem::swap(&mut part.needs, &mut self.needs);
        for need in [Need::StrictOrder, Need::Success, need] {
            self.needs.push(part.done.clone(), need);
        }
        part
    }

    /// Marks it as failed. It then waits only for the jobs that it must finish after.
    pub(super) fn fail(&mut self, error: Error, watch: Watch<'_>) {
        if self.failure.is_none() {
            self.needs.fail(watch);
            self.failure = Some(error);
        }
    }

    /// The end of the submission that it is, or is a step of.
    pub(super) fn submission(&self) -> &Timepoint {
        self.whole.as_ref().unwrap_or(&self.done)
    }

    pub(super) fn about(&self) -> &About {
        self.submission().timeline.about.get().expect("a job is admitted before anything asks")
    }

    /// The timepoints that it will settle.
    pub(super) fn outputs(&self) -> impl Iterator<Item = &Timepoint> {
        self.signals.iter().map(|signal| &signal.point).chain([&self.done])
    }

    /// Lets go of all that the job holds, but for what is slow to drop.
    pub(super) fn release(
        mut self: Box<Self>,
        outcome: Result<()>,
        scheduler: &Scheduler,
    ) -> Released {
        let outcome = outcome.map_err(|error| self.about().title.blame(scheduler, error));
        let outcome = self.failure.take().map_or_else(|| self.needs.outcome(), Err).and(outcome);
        let signals = std::mem::take(&mut self.signals);
        let (done, is_listed) = (self.done.clone(), self.is_listed);
        let (outcome, postponed) = if scheduler.device.has_panicked() {
            std::mem::forget(self);
            (outcome, Postponed::new())
        } else {
            let finish = || catch_panic(|| { self }.action.finish(outcome.clone()));
            let (finished, postponed) = deferred::postpone(finish);
            (finished.unwrap_or_else(|| outcome.and_then(|()| panicked())), postponed)
        };
        if let Some(about) = done.timeline.about.get() {
            scheduler.note_end(about, is_listed, &outcome);
        }
        Released { signals, done, outcome, postponed }
    }
}

/// What is left of a job. It settles last, so that whoever sees that finds its resources free.
#[must_use]
pub(super) struct Released {
    signals: SmallVec<[Signal; 1]>,
    done: Timepoint,
    outcome: Result<()>,
    postponed: Postponed,
}

impl Released {
    /// Whether only a worker may [`settle`](Self::settle) it.
    pub(super) fn is_slow(&self) -> bool {
        !self.postponed.is_empty()
    }

    /// Drops what was postponed. `retiring` is the scheduler whose retirement waits for that.
    pub(super) fn drop_postponed(&mut self, retiring: Option<&Arc<Scheduler>>) {
        deadlock::while_blocking(Blocker::Release(retiring.cloned()), self.done.clone(), || {
            for value in self.postponed.drain(..) {
                if catch_panic(|| drop(value)).is_none() && self.outcome.is_ok() {
                    self.outcome = panicked();
                }
            }
        });
    }

    pub(super) fn settle(mut self, wakeups: &mut Wakeups) {
        self.signals.iter_mut().for_each(|signal| signal.settle(&self.outcome, wakeups));
        self.done.timeline.settle(self.done.value, &self.outcome, wakeups);
    }
}

fn panicked() -> Result<()> {
    Err(error!(Aborted, "something that the work held panicked as it was dropped"))
}
