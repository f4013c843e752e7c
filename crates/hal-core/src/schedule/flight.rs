//! Jobs that are on a stream, and their retirement in order.

use std::collections::VecDeque;
use std::sync::Arc;
use std::task::Poll;

use super::job::Released;
use super::monitor::Monitor;
use super::timeline::Promise;
use super::wakeups::Wakeups;
use super::{Job, Scheduler, Timepoint};
use crate::Result;
use crate::backend::Event;

/// A sender retires finished jobs itself each time that this many more have been issued.
const BATCH: u64 = 32;

#[derive(Default)]
pub(super) struct Flight {
    pub(super) jobs: VecDeque<InFlight>,
    pub(super) issued: u64,
    pub(super) retired: u64,
    /// The sum of the jobs' [weights](super::Action::weight).
    pub(super) weight: usize,
    /// The promise of the latest job, until that has retired.
    latest: Option<Arc<Promise>>,
    /// A thread is retiring jobs, and may have the oldest one in hand.
    is_retiring: bool,
    pub(super) monitor: Monitor,
}

/// A job that has had its turn.
pub(super) struct Launched {
    pub(super) job: Box<Job>,
    /// `None` if it put nothing on the stream.
    pub(super) event: Option<Arc<dyn Event>>,
    pub(super) weight: usize,
}

pub(super) struct InFlight {
    pub(super) job: Box<Job>,
    pub(super) promise: Arc<Promise>,
    /// If not, the promise has the event of the work before it.
    has_own_event: bool,
    weight: usize,
}

impl Scheduler {
    /// Puts a job in flight and returns its serial, or gives it back if it has nothing to wait for.
    pub(super) fn launch(
        self: &Arc<Self>,
        Launched { job, event, weight }: Launched,
        wakeups: &mut Wakeups,
    ) -> Result<u64, Box<Job>> {
        let mut flight = self.flight.lock();
        let has_own_event = event.is_some();
        let Some(event) = event.or_else(|| Some(flight.latest.as_ref()?.event.clone())) else {
            return Err(job);
        };
        flight.issued += 1;
        flight.weight += weight;
        let serial = flight.issued;
        let promise = Arc::new(Promise { scheduler: self.clone(), serial, event });
        for output in job.outputs() {
            output.timeline.promise(output.value, &promise, wakeups);
        }
        flight.latest = Some(promise.clone());
        flight.jobs.push_back(InFlight { job, promise, has_own_event, weight });
        if std::mem::take(&mut flight.monitor.is_asleep) {
            self.wake_monitor.notify_one();
        }
        Ok(serial)
    }

    /// Lets a busy sender, whose latest job has `serial`, retire its older ones while their memory
    /// is still in its cache. Left to the monitor, they would slow it by more than a third.
    pub(super) fn keep_up(self: &Arc<Self>, serial: u64, wakeups: &mut Wakeups) {
        if !serial.is_multiple_of(BATCH) {
            return;
        }
        let flight = self.flight.lock();
        let older = flight.jobs.iter().nth_back(BATCH as usize).map(|it| it.promise.clone());
        drop(flight);
        if let Some(older) = older.filter(|older| older.query().is_ready()) {
            self.retire_through(older.serial, wakeups);
        }
    }

    /// Retires what has been issued so far, as far as the device has got. Only the queue's own
    /// threads may take that long.
    pub(super) fn retire_all(self: &Arc<Self>) {
        let issued = self.flight.lock().issued;
        let mut retired = 0;
        loop {
            // Asked while it is still listed, so that a snapshot or the account of a fault finds it.
            let oldest = self.flight.lock().jobs.front().map(|entry| entry.promise.clone());
            let is_next = |it: &Arc<Promise>| (retired + 1..=issued).contains(&it.serial);
            let Some(serial) =
                oldest.filter(|it| is_next(it) && it.query().is_ready()).map(|it| it.serial)
            else {
                return;
            };
            self.retire_through(serial, &mut Wakeups::default());
            retired = serial;
        }
    }

    /// Retires those of the first `serial` jobs that the device has finished, within the budget and
    /// unless another thread is retiring. It never waits, so callers that need a job retired call
    /// it again.
    pub(super) fn retire_through(self: &Arc<Self>, serial: u64, wakeups: &mut Wakeups) {
        let mut flight = self.flight.lock();
        if std::mem::replace(&mut flight.is_retiring, true) {
            return;
        }
        while flight.retired < serial
            && wakeups.spend(1)
            && let Some(mut entry) = flight.jobs.pop_front()
        {
            drop(flight);
            let Poll::Ready(outcome) = self.outcome(&mut entry, wakeups) else {
                flight = self.flight.lock();
                flight.jobs.push_front(entry);
                break;
            };
            let InFlight { job, promise, weight, .. } = entry;
            drop(promise);
            let mut released = job.release(outcome, self);
            if released.is_slow() && wakeups.is_patient {
                wakeups.wake_all(); // A destructor may wait for what the earlier jobs have woken.
                released.drop_postponed(Some(self));
            } else if released.is_slow() {
                wakeups.has_handed_over = true;
                let scheduler = self.clone();
                return self.workers.run(move || scheduler.retire_slowly(released, weight));
            }
            released.settle(wakeups);
            flight = self.flight.lock();
            flight.count_retired(weight);
        }
        flight.is_retiring = false;
    }

    /// Takes over the retiring from a thread that came upon something slow.
    fn retire_slowly(self: &Arc<Self>, mut released: Released, weight: usize) {
        released.drop_postponed(Some(self));
        let mut wakeups = Wakeups::default();
        released.settle(&mut wakeups);
        let mut flight = self.flight.lock();
        flight.count_retired(weight);
        flight.is_retiring = false;
        drop(flight);
        drop(wakeups);
        self.retire_all();
    }

    fn outcome(&self, entry: &mut InFlight, wakeups: &mut Wakeups) -> Poll<Result<()>> {
        let outcome = if entry.has_own_event {
            std::task::ready!(entry.promise.query()).inspect_err(|it| self.device.note(it, wakeups))
        } else {
            self.device.check()
        };
        match entry.job.needs.advance(outcome.is_err(), wakeups) {
            true => Poll::Ready(outcome),
            false => Poll::Pending,
        }
    }

    pub(super) fn ends_in_flight(&self) -> Vec<Timepoint> {
        self.flight.lock().jobs.iter().map(|entry| entry.job.done.clone()).collect()
    }
}

impl Flight {
    fn count_retired(&mut self, weight: usize) {
        self.retired += 1;
        self.weight -= weight;
        if self.retired == self.issued {
            self.latest = None;
        }
    }
}

impl Promise {
    /// Asks the device whether the work has finished.
    pub(super) fn query(&self) -> Poll<Result<()>> {
        let device = &self.scheduler.device;
        device.guard(|| self.event.query()).unwrap_or_else(|error| Poll::Ready(Err(error)))
    }
}
