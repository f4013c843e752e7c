//! Jobs that wait for a semaphore which no work has been sent to signal.
//!
//! The signal may come from a later submission that touches the same bytes. If that one had to
//! follow the waiting job, neither would ever run. So a job is *parked* until everything that it
//! waits for is *expected*, and only then takes its place in the order of conflicting work. Every
//! job in that order depends only on jobs before it, so there is no cycle.
//!
//! One signal may unpark many jobs. Those of a device are resumed in the order they were sent, from
//! one list, and new jobs go behind them while that list is not empty.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use super::about::Whereabouts;
use super::held::Held;
use super::timeline::WatchId;
use super::wakeups::{Dependent, Wakeups, Watcher};
use super::{Job, Scheduler, Timepoint, semaphore};
use crate::trace::{self, Activity};
use crate::util::sync::{AtomicBool, Mutex};

/// A parked job. It lives in the watch lists of the timelines that it waits for.
pub(super) struct Parked {
    scheduler: Arc<Scheduler>,
    /// Ids rise with time, so this is also its place among the parked jobs.
    id: WatchId,
    job: Mutex<Option<Box<Job>>>,
    span: Mutex<Option<trace::Span>>,
}

/// The parked jobs of one device that have been woken.
#[derive(Default)]
pub(super) struct DueJobs {
    /// No other lock is taken while this one is held.
    list: Mutex<List>,
    /// Held by the thread that resumes some, so that they take their places in order.
    resuming: Mutex<()>,
    /// Whether any is listed, or has been taken out and has no place yet. Written under `list`.
    has_any: AtomicBool,
}

#[derive(Default)]
struct List {
    jobs: BTreeMap<WatchId, Arc<Parked>>,
    has_worker: bool,
}

impl DueJobs {
    pub(super) fn is_empty(&self) -> bool {
        !self.has_any.load(Ordering::Acquire)
    }

    /// Resumes as many as the budget allows.
    fn resume(&self, wakeups: &mut Wakeups) {
        let _resuming = self.resuming.lock();
        loop {
            let mut list = self.list.lock();
            let first = list
                .jobs
                .first_entry()
                .filter(|_| wakeups.spend_on_resuming())
                .map(|it| it.remove());
            self.has_any.store(first.is_some() || !list.jobs.is_empty(), Ordering::Release);
            drop(list);
            let Some(parked) = first else { return };
            parked.resume(wakeups);
        }
    }

    /// The worker's task.
    fn resume_all(&self) {
        loop {
            self.resume(&mut Wakeups::default());
            let mut list = self.list.lock();
            list.has_worker = !list.jobs.is_empty();
            if !list.has_worker {
                return;
            }
        }
    }
}

impl Parked {
    pub(super) fn park(scheduler: &Arc<Scheduler>, mut job: Box<Job>, wakeups: &mut Wakeups) {
        semaphore::note_gates(&mut job, wakeups);
        let number = job.about().number;
        let (job, span) = (Mutex::new(Some(job)), Mutex::new(trace::span(Activity::Held)));
        let parked = Arc::new(Self { scheduler: scheduler.clone(), id: WatchId::new(), job, span });
        scheduler.note_place(number, Whereabouts::Parked(Arc::downgrade(&parked)));
        wakeups.push(Watcher::Parked(parked));
    }

    pub(super) fn blocker(&self) -> Option<Timepoint> {
        self.job.lock().as_ref()?.blocker()
    }

    pub(super) fn mark_due(self: &Arc<Self>) {
        let due = &self.scheduler.device.due;
        let mut list = due.list.lock();
        list.jobs.insert(self.id, self.clone());
        due.has_any.store(true, Ordering::Release);
    }

    /// Gives the job its place if it waits for nothing unexpected. Otherwise it watches again.
    fn resume(self: Arc<Self>, wakeups: &mut Wakeups) {
        let mut slot = self.job.lock();
        let Some(job) = &mut *slot else { return };
        let watcher = Watcher::Parked(self.clone());
        let watch = Some((self.id, &watcher));
        let lost = &self.scheduler.device.lost;
        lost.status(watch);
        if !job.needs.are_expected(watch)
            && let Err(error) = self
                .scheduler
                .device
                .check()
                .and_then(|()| job.about().check())
                .and_then(|()| job.needs.check(watch))
        {
            job.fail(error, watch);
        }
        if !job.needs.are_expected(watch) {
            return;
        }
        // The signal that it has just seen may have made an earlier job due, which goes first.
        let due = &self.scheduler.device.due;
        if due.list.lock().jobs.first_key_value().is_some_and(|(&first, _)| first < self.id) {
            return self.mark_due();
        }
        let Some(mut job) = slot.take() else { return };
        drop(slot);
        lost.unwatch(self.id);
        self.scheduler.unpark(&mut job, wakeups);
        let span = self.span.lock().take();
        wakeups.push(Watcher::Dependent(Held::new(&self.scheduler, job, span)));
    }
}

impl Dependent for Parked {
    /// Resumes the jobs of its device that are due, and leaves to a worker what is past the budget.
    fn wake(self: Arc<Self>, wakeups: &mut Wakeups) {
        let device = self.scheduler.device.clone();
        device.due.resume(wakeups);
        let mut list = device.due.list.lock();
        if !list.jobs.is_empty() && !std::mem::replace(&mut list.has_worker, true) {
            drop(list);
            self.scheduler.workers.run(move || device.due.resume_all());
        }
    }

    fn end(&self) -> Option<Timepoint> {
        self.job.lock().as_ref().map(|job| job.done.clone())
    }
}
