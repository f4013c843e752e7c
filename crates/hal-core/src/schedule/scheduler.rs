//! A queue's state, and admitting jobs to it.

use std::collections::{BTreeMap, VecDeque};
use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use super::about::{About, Listed, Title, Whereabouts};
use super::flight::Flight;
use super::held::Held;
use super::issue::{Attempt, Issuer};
use super::job::Released;
use super::parked::Parked;
use super::wakeups::Wakeups;
use super::work_list::WorkList;
use super::{DeviceState, Job, Place, QueueId, Timepoint, Wait};
use crate::backend::Stream;
use crate::trace::{self, Activity};
use crate::util::name::SharedName;
use crate::util::sync::{Condvar, Mutex};
use crate::util::workers::Workers;
use crate::{Result, ensure};

/// The most unfinished submissions that a queue takes. Each holds about a kilobyte.
const MAX_PENDING: u64 = 1 << 18;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Role {
    Ordinary,
    /// The user has given it a high priority.
    Urgent,
    /// The hidden queue that moves bytes for the others and for the host.
    Transfers,
}

/// Everything that one queue has been given and has not yet finished.
pub(crate) struct Scheduler {
    pub(super) id: QueueId,
    /// Its place among its device's queues.
    pub(super) index: usize,
    pub(super) role: Role,
    pub(crate) label: SharedName,
    admitted: Mutex<Admitted>,
    /// `None` once the queue has closed, which no job outlives.
    pub(super) issuer: Mutex<Option<Issuer>>,
    /// The held jobs that a worker is to look at.
    pub(super) backlog: WorkList<Arc<Held>>,
    /// The jobs that ended outside the flight, and are slow to drop.
    releases: WorkList<Released>,
    pub(super) flight: Mutex<Flight>,
    /// The condition variable of the `flight` mutex.
    pub(super) wake_monitor: Condvar,
    pub(super) device: Arc<DeviceState>,
    pub(super) workers: Arc<Workers>,
    /// By their numbers. No other lock is taken while this one is held.
    pub(super) listed: Mutex<BTreeMap<u64, Listed>>,
    /// Counts of submissions. The first is written only under `admitted`.
    pub(super) sent: AtomicU64,
    ended: AtomicU64,
    pub(super) failed: AtomicU64,
    pub(super) added_waits: AtomicU64,
}

#[derive(Default)]
struct Admitted {
    /// The ends of the latest ordered jobs, oldest first. They settle in that order.
    ordered: VecDeque<Timepoint>,
    /// Whether the last of them is known to be on the stream.
    is_last_issued: bool,
    has_monitor: bool,
}

impl Scheduler {
    pub(crate) fn new(
        stream: Box<dyn Stream>,
        index: usize,
        role: Role,
        device: &Arc<DeviceState>,
        workers: &Arc<Workers>,
    ) -> Arc<Self> {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        let scheduler = Arc::new(Self {
            index,
            role,
            label: SharedName::default(),
            listed: Mutex::default(),
            sent: AtomicU64::new(0),
            ended: AtomicU64::new(0),
            failed: AtomicU64::new(0),
            id: QueueId(NEXT_ID.fetch_add(1, Ordering::Relaxed)),
            added_waits: AtomicU64::new(0),
            admitted: Mutex::default(),
            issuer: Mutex::new(Some(Issuer::new(stream))),
            backlog: WorkList::new(),
            releases: WorkList::new(),
            flight: Mutex::default(),
            wake_monitor: Condvar::default(),
            device: device.clone(),
            workers: workers.clone(),
        });
        device.add_queue(&scheduler);
        scheduler
    }

    /// Admits `job`, and issues it on this thread if it is ready. Only admission can be refused:
    /// any later error goes to the job's signals.
    pub(crate) fn submit(
        self: &Arc<Self>,
        mut job: Box<Job>,
        place: Place,
        title: Title,
    ) -> Result<()> {
        job.needs.join_many_inputs();
        let mut wakeups = Wakeups::default();
        let mut admitted = self.admitted.lock();
        self.check_has_room()?;
        if !admitted.has_monitor && !cfg!(loom) {
            self.start_monitor()?;
            admitted.has_monitor = true;
        }
        if place.is_ordered {
            job.queue = Some(self.id);
            admitted.forget_settled();
            if let Some(previous) = admitted.ordered.back() {
                job.needs.follow(previous.clone(), admitted.is_last_issued && job.host.is_none());
            }
        }
        let is_parked = self.admit(&mut job, place.follows_parked, &mut wakeups)?;
        let number = self.sent.load(Ordering::Relaxed) + 1;
        self.sent.store(number, Ordering::Relaxed);
        job.done.timeline.about.get_or_init(|| About::new(self, number, title));
        if place.is_ordered {
            admitted.ordered.push_back(job.done.clone());
        }
        if job.host.is_some() {
            self.list(&mut job);
        }
        // Waiting for the stream while a worker issues a backlog could take as long as that does.
        let mut attempt = match is_parked || self.backlog.has_worker() {
            true => Attempt::Waiting(job),
            false => self.attempt(&mut self.issuer.lock(), job, None, &mut wakeups),
        };
        if place.is_ordered {
            admitted.is_last_issued = matches!(attempt, Attempt::InFlight { .. });
        }
        if let Attempt::Waiting(job) = &mut attempt {
            self.list(job);
        }
        drop(admitted);
        match attempt {
            Attempt::InFlight { serial } => self.keep_up(serial, &mut wakeups),
            Attempt::Waiting(job) if is_parked => Parked::park(self, job, &mut wakeups),
            Attempt::Waiting(job) => {
                Held::new(self, job, trace::span(Activity::Held)).start(&mut wakeups)
            }
            Attempt::Over(job) => self.end(job, Ok(()), &mut wakeups),
            Attempt::OnHost => {}
        }
        Ok(())
    }

    fn check_has_room(&self) -> Result<()> {
        if !self.is_for_transfers() {
            let is_shut_down = self.device.is_shut_down.load(Ordering::Relaxed);
            ensure!(!is_shut_down, FailedPrecondition, "the device has been shut down");
            ensure!(
                self.pending() < MAX_PENDING,
                ResourceExhausted,
                "{self} has {MAX_PENDING} unfinished submissions: wait for `Queue::room` before sending more"
            );
        }
        Ok(())
    }

    pub(crate) fn is_for_transfers(&self) -> bool {
        self.role == Role::Transfers
    }

    /// How many submissions are unfinished.
    pub(super) fn pending(&self) -> u64 {
        let ended = self.ended.load(Ordering::Relaxed);
        self.sent.load(Ordering::Relaxed).saturating_sub(ended)
    }

    fn list(&self, job: &mut Job) {
        job.is_listed = true;
        let listed = Listed {
            done: job.done.clone(),
            is_ordered: job.queue.is_some(),
            place: Whereabouts::InHand,
        };
        self.listed.lock().insert(job.about().number, listed);
    }

    pub(super) fn note_place(&self, number: u64, place: Whereabouts) {
        self.listed.lock().entry(number).and_modify(|listed| listed.place = place);
    }

    /// Accounts for a submission that is about to settle.
    pub(super) fn note_end(&self, about: &About, is_listed: bool, outcome: &Result<()>) {
        if is_listed {
            self.listed.lock().remove(&about.number);
        }
        if let Err(error) = outcome {
            self.failed.fetch_add(1, Ordering::Relaxed);
            self.device.note_failure(about, error);
        }
        if outcome.is_err() || about.title.label.get().is_some() {
            trace::ended(self.device.id, || about.to_string(), outcome.as_ref().err());
        }
        self.ended.fetch_add(1, Ordering::Relaxed);
    }

    /// The ends of all its unfinished submissions, unless one is being sent just now.
    pub(crate) fn all_unfinished(&self) -> Option<Vec<Timepoint>> {
        let last = self.admitted.try_lock()?.ordered.back().cloned();
        Some(self.unfinished(usize::MAX).into_iter().chain(last).collect())
    }

    /// How many jobs have waited for a conflict that their senders did not name.
    pub(crate) fn added_waits(&self) -> u64 {
        self.added_waits.load(Ordering::Relaxed)
    }

    /// A wait that ends once fewer than `limit` of the ordered jobs so far are unfinished.
    pub(crate) fn room(&self, limit: usize) -> Wait<()> {
        let ordered = &self.admitted.lock().ordered;
        let oldest_allowed = ordered.len().checked_sub(limit.max(1));
        Wait::end_of(oldest_allowed.map(|index| ordered[index].clone()))
    }

    /// Settles a job that is not in flight.
    pub(super) fn end(self: &Arc<Self>, job: Box<Job>, outcome: Result<()>, wakeups: &mut Wakeups) {
        let released = job.release(outcome, self);
        if !released.is_slow() {
            released.settle(wakeups);
        } else if self.releases.join(released) {
            let scheduler = self.clone();
            self.workers.run(move || {
                while let Some(mut released) = scheduler.releases.next() {
                    released.drop_postponed(None);
                    released.settle(&mut Wakeups::default());
                }
            });
        }
    }

    /// Frees what a burst of jobs left behind, unless a sender is about to.
    pub(super) fn tidy(&self) {
        if let Some(mut admitted) = self.admitted.try_lock()
            && admitted.ordered.back().is_some_and(Timepoint::is_settled)
        {
            let settled = std::mem::take(&mut admitted.ordered);
            drop(admitted);
            drop(settled);
        }
    }

    /// Ends the monitor and releases the stream. The queue has no jobs left.
    pub(crate) fn close(&self) {
        self.flight.lock().monitor.is_closed = true;
        self.wake_monitor.notify_one();
        let issuer = self.issuer.lock().take();
        drop(issuer);
    }
}

impl fmt::Display for Scheduler {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.role {
            Role::Transfers => f.write_str("the queue of uploads and downloads"),
            _ => write!(f, "queue {}{}", self.index, self.label.get()),
        }
    }
}

impl Admitted {
    /// Forgets more than each admission adds, and yet takes constant time.
    fn forget_settled(&mut self) {
        for _ in 0..2 {
            self.ordered.pop_front_if(|oldest| oldest.is_settled());
        }
    }
}
