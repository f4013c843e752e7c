//! The builder that every queue operation goes through.

use std::any::Any;
use std::fmt;
use std::time::Duration;

use super::actions::TRANSFER;
use super::execute::Execute;
use super::timed::{self, Stopwatch};
use super::{Queue, Readback};
use crate::ir::Word;
use crate::record::Assignment;
use crate::schedule::{Action, HostCall, Job, Need, Place, Title, is_host_thread};
use crate::trace::{self, Activity};
use crate::util::name::Name;
use crate::{AsBuffer, Pod, Result, Semaphore, Timepoint, Variable, error};

/// A queue operation that has not been [sent](Self::send) yet.
///
/// ```
/// # fn main() -> hal_core::Result<()> {
/// # let device = cpu_hal::open("cpu")?;
/// let (x, y) = (device.allocate(8)?, device.allocate(8)?);
/// let copied = hal_core::Semaphore::new();
/// let filled = device.queue(0).fill(&x, 7u32).send()?;
/// device.queue(1).copy(&x, &y).after(&filled).signal(&copied, 1).send()?;
/// copied.at(1).wait()?;
/// # Ok(()) }
/// ```
#[must_use = "nothing happens until `send` is called"]
pub struct Submission<T = Timepoint> {
    queue: Queue,
    job: Result<Box<Job>>,
    place: Place,
    title: Title,
    stopwatch: Option<Box<Stopwatch>>,
    output: T,
}

impl<T> Submission<T> {
    pub(super) fn new(
        queue: &Queue,
        action: Result<impl Action>,
        done: Timepoint,
        output: T,
    ) -> Self {
        let (kind, commands) = action.as_ref().map(Action::title).unwrap_or_default();
        let title = Title { label: Name::default(), kind, commands };
        let job = action.map(|action| Job::new(action, done, queue.device.keep_open()));
        let place = Place { is_ordered: true, follows_parked: queue.device.follows_parked() };
        Self { queue: queue.clone(), job, place, title, stopwatch: None, output }
    }

    /// Says what it is, for errors.
    pub(super) fn called(mut self, kind: &'static str) -> Self {
        self.title.kind = kind;
        self
    }

    pub(super) fn on_host(self, call: HostCall) -> Self {
        self.edit(|job| job.run_on_host(call))
    }

    fn edit(mut self, change: impl FnOnce(&mut Job)) -> Self {
        if let Ok(job) = &mut self.job {
            change(job);
        }
        self
    }

    /// Changes the submission of a command buffer. Any other is refused, as it cannot take `what`.
    fn edit_execute(mut self, what: &str, change: impl FnOnce(&mut Execute) -> Result<()>) -> Self {
        self.job = self.job.and_then(|mut job| {
            let execute = (&mut job.action as &mut dyn Any).downcast_mut();
            change(
                execute
                    .ok_or_else(|| error!(InvalidArgument, "only command buffers take {what}"))?,
            )?;
            Ok(job)
        });
        self
    }

    /// Binds `buffers`, or arrays, to the command buffer's next slots, in the order the slots were
    /// made. For arrays of several types, call it once for each. An [`ArraySlot`](crate::ArraySlot)
    /// refuses an array of another type.
    pub fn bind<'a, B: AsBuffer + 'a>(self, buffers: impl IntoIterator<Item = &'a B>) -> Self {
        buffers.into_iter().fold(self, |submission, buffer| {
            submission.edit_execute("a binding table", |execute| execute.bind(buffer))
        })
    }

    /// Gives one of the command buffer's [variables](Variable) its value for this submission. Every
    /// one needs a value, and [`send`](Self::send) refuses any that is out of its range or that puts
    /// a grid past a limit.
    pub fn set<V: Pod>(self, variable: Variable<V>, value: V) -> Self {
        let value = Word::of(bytemuck::bytes_of(&value));
        let assignment = Assignment { variable: variable.id, value };
        self.edit_execute("variables", |execute| {
            execute.set(assignment);
            Ok(())
        })
    }

    /// Runs only after `point` is reached, and fails without running if that fails first.
    ///
    /// The work that will reach `point` may be on any queue or device, and need not be sent yet.
    #[doc(alias = "cuStreamWaitEvent")]
    pub fn after(self, point: &Timepoint) -> Self {
        match point.outcome() {
            Some(Ok(())) => self,
            _ => self.edit(|job| job.needs.push(point.clone(), Need::Success)),
        }
    }

    /// Also follows conflicting work that is still waiting for a semaphore's signal to be sent.
    ///
    /// Every submission follows the earlier work that touches the same bytes, except such work,
    /// because the later submission could be the one that signals. With this it is followed too, so
    /// the signal must not depend on this submission. The device option `after_conflicts=on` sends
    /// every submission this way.
    ///
    /// ```
    /// # fn main() -> hal_core::Result<()> {
    /// # let device = cpu_hal::open("cpu")?;
    /// let (x, y, gate) = (device.allocate(4)?, device.allocate(4)?, hal_core::Semaphore::new());
    /// device.queue(0).fill(&x, 7u32).after(&gate.at(1)).send()?;
    /// device.queue(1).copy(&x, &y).after_conflicts().send()?;
    /// gate.signal(1)?;
    /// assert_eq!(y.download::<u32>()?, [7]);
    /// # Ok(()) }
    /// ```
    pub fn after_conflicts(mut self) -> Self {
        self.place.follows_parked = true;
        self
    }

    /// Raises `semaphore` to `value` on success, and fails it otherwise.
    pub fn signal(self, semaphore: &Semaphore, value: u64) -> Self {
        self.edit(|job| job.signal(semaphore, value))
    }

    /// Leaves the queue's order: this follows only what it is [`after`](Self::after) and the work
    /// that it conflicts with. While it waits for a signal that is not sent yet, it holds up nothing.
    pub fn unordered(mut self) -> Self {
        self.place.is_ordered = false;
        self
    }

    /// Names it in errors, traces and snapshots.
    pub fn with_label(mut self, label: &str) -> Self {
        self.title.label = Name::new(label);
        self
    }

    /// Keeps it on the host until all that it follows has ended, so that it can be
    /// [cancelled](Timepoint::cancel) until then. The device then idles for some microseconds before it.
    pub fn cancellable(self) -> Self {
        self.edit(Job::wait_on_host)
    }

    /// Sends the operation, without waiting for the device, and returns the moment it ends.
    ///
    /// # Errors
    ///
    /// An error here means that it was refused, and nothing was changed or signalled. Anything that
    /// goes wrong later fails the timepoint and the semaphores instead. A queue refuses more than
    /// 262,144 unfinished submissions.
    pub fn send(self) -> Result<T> {
        let _span = trace::span(Activity::Submit);
        let Self { queue, job, place, title, stopwatch, output } = self;
        // A host call may wait for this transfer, which must then not need that call's thread.
        let is_nested = !place.is_ordered && title.kind == TRANSFER && is_host_thread();
        let scheduler = queue.device.scheduler(if is_nested {
            queue.device.queue_count()
        } else {
            queue.index
        });
        let send = || {
            let mut job = job?;
            if let Some(stopwatch) = stopwatch {
                job = stopwatch.around(job);
            }
            job.action.check()?;
            scheduler.submit(job, place, title.clone())
        };
        send()
            .map(|()| output)
            .map_err(|error| title.blame(scheduler, error).with_operation("send"))
    }
}

impl Submission {
    /// Makes a submission of commands bring back how long they took, by the device's own clock.
    ///
    /// That runs from when all that it follows has ended to its own end. It includes any time that
    /// the device spent waiting for the host in between, as when a graph is first built.
    ///
    /// ```
    /// # fn main() -> hal_core::Result<()> {
    /// # let device = cpu_hal::open("cpu")?;
    /// # let buffer = device.allocate(1 << 20)?;
    /// let elapsed = device.queue(0).fill(&buffer, 7u32).timed().send()?.wait()?;
    /// println!("the fill took {elapsed:?}");
    /// # Ok(()) }
    /// ```
    #[doc(alias = "cuEventElapsedTime")]
    pub fn timed(self) -> Submission<Readback<Duration>> {
        let mut submission = self.edit_execute("`timed`", |_| Ok(()));
        let stamps = Stopwatch::new(&submission.queue).map(|(stopwatch, stamps)| {
            submission.stopwatch = Some(Box::new(stopwatch));
            stamps
        });
        if let Err(error) = &stamps {
            submission.job = Err(error.clone());
        }
        submission.reading(move || timed::elapsed(&stamps?))
    }

    /// Makes it bring back what `read` gives once it has succeeded.
    pub(super) fn reading<T>(
        self,
        read: impl FnOnce() -> Result<T> + Send + 'static,
    ) -> Submission<Readback<T>> {
        let Self { queue, job, place, title, stopwatch, output } = self;
        Submission { queue, job, place, title, stopwatch, output: Readback::new(output, read) }
    }
}

impl<T> fmt::Debug for Submission<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct(&format!("Submission{}", self.title.label))
            .field("queue", &self.queue)
            .finish_non_exhaustive()
    }
}
