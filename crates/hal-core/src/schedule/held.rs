//! Jobs that wait on the host, because no stream can wait for work that is not yet issued.
//!
//! The thread that wakes a held job issues it, if that is sure to be quick. Otherwise the job joins
//! its queue's backlog, which has a worker of its own. So a collective, whose launch may wait for
//! the other ranks, is never issued by a thread that has another rank's to issue next.

use std::sync::Arc;

use super::about::Whereabouts;
use super::issue::{Attempt, Issuer};
use super::timeline::WatchId;
use super::wakeups::{BUDGET, Dependent, Wakeups, Watcher};
use super::{Job, Scheduler, Timepoint};
use crate::trace;
use crate::util::sync::{Mutex, MutexGuard};

/// What looking at a job costs, beside its commands.
const COST: usize = 8;

/// A held job. It lives in the watch lists of the timelines that it waits for.
pub(super) struct Held {
    scheduler: Arc<Scheduler>,
    id: WatchId,
    /// Taken out only under the issuer's lock, so that two wake-ups cannot miss each other.
    job: Mutex<Option<Box<Job>>>,
    span: Mutex<Option<trace::Span>>,
}

impl Held {
    /// `span` is the trace's zone for the time that the job has been kept on the host.
    pub(super) fn new(
        scheduler: &Arc<Scheduler>,
        job: Box<Job>,
        span: Option<trace::Span>,
    ) -> Arc<Self> {
        let number = job.about().number;
        let (job, span) = (Mutex::new(Some(job)), Mutex::new(span));
        let held = Arc::new(Self { scheduler: scheduler.clone(), id: WatchId::new(), job, span });
        scheduler.note_place(number, Whereabouts::Held(Arc::downgrade(&held)));
        held
    }

    pub(super) fn blocker(&self) -> Option<Timepoint> {
        self.job.lock().as_ref()?.blocker()
    }

    /// Starts watching, on the thread that sent the job. No budget limits that thread's own job.
    pub(super) fn start(self: Arc<Self>, wakeups: &mut Wakeups) {
        match self.scheduler.backlog.has_worker() {
            true => self.leave_to_worker(),
            false => self.retry(self.scheduler.issuer.lock(), wakeups),
        }
    }

    fn retry(self: &Arc<Self>, mut issuer: MutexGuard<'_, Option<Issuer>>, wakeups: &mut Wakeups) {
        let Some(job) = self.job.lock().take() else { return };
        let watcher = Watcher::Dependent(self.clone());
        let watch = Some((self.id, &watcher));
        let lost = &self.scheduler.device.lost;
        lost.status(watch);
        let over = match self.scheduler.attempt(&mut issuer, job, watch, wakeups) {
            Attempt::Waiting(job) => return *self.job.lock() = Some(job),
            Attempt::Over(job) => Some(job),
            Attempt::InFlight { .. } | Attempt::OnHost => None,
        };
        drop(issuer);
        lost.unwatch(self.id);
        drop(self.span.lock().take());
        if let Some(job) = over {
            self.scheduler.end(job, Ok(()), wakeups);
        }
    }

    fn leave_to_worker(self: Arc<Self>) {
        let scheduler = self.scheduler.clone();
        if scheduler.backlog.join(self) {
            scheduler.workers.clone().run(move || {
                while let Some(held) = scheduler.backlog.next() {
                    let mut wakeups = Wakeups::default();
                    held.retry(scheduler.issuer.lock(), &mut wakeups);
                }
            });
        }
    }
}

impl Dependent for Held {
    fn wake(self: Arc<Self>, wakeups: &mut Wakeups) {
        let scheduler = &self.scheduler;
        if !scheduler.backlog.has_worker()
            && let Some(issuer) = scheduler.issuer.try_lock()
        {
            let Some(weight) = self.job.lock().as_ref().map(|job| job.action.weight()) else {
                return;
            };
            // A driver blocks a launch while too many others are pending.
            let may_block = weight > 0 && scheduler.flight.lock().weight + weight > BUDGET;
            if !may_block && wakeups.spend(COST + weight) {
                return self.retry(issuer, wakeups);
            }
        }
        self.leave_to_worker();
    }

    fn end(&self) -> Option<Timepoint> {
        self.job.lock().as_ref().map(|job| job.done.clone())
    }
}
