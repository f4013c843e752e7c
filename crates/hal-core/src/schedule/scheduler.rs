//! A queue's state, and admitting jobs to it.

use std::collections::VecDeque;
use std::sync::Arc;

use super::flight::Flight;
use super::held::Held;
use super::issue::{Attempt, Issuer};
use super::job::Released;
use super::line::Line;
use super::wakeups::Wakeups;
use super::{Admission, Health, Job, Timepoint, Wait};
use crate::Result;
use crate::backend::Stream;
use crate::sync::{Condvar, Mutex};
use crate::workers::Workers;

/// Everything that one queue has been given and has not yet finished.
pub(crate) struct Scheduler {
    admitted: Mutex<Admitted>,
    /// `None` once the queue has closed, which no job outlives.
    pub(super) issuer: Mutex<Option<Issuer>>,
    /// The held jobs that a worker is to look at.
    pub(super) backlog: Line<Arc<Held>>,
    /// The jobs that ended outside the flight, and are slow to drop.
    releases: Line<Released>,
    pub(super) flight: Mutex<Flight>,
    /// It goes with `flight`.
    pub(super) wake_monitor: Condvar,
    pub(super) health: Arc<Health>,
    pub(super) workers: Arc<Workers>,
}

#[derive(Default)]
struct Admitted {
    /// The ends of the latest ordered jobs, oldest first. They settle in that order.
    ordered: VecDeque<Timepoint>,
    /// Whether the last of them is known to be on the stream.
    is_last_issued: bool,
    has_monitor: bool,
}

/// Where a job goes among the others.
#[derive(Clone, Copy)]
pub(crate) struct Place {
    /// After the previous ordered job of its queue.
    pub(crate) is_ordered: bool,
    /// After the jobs, on any queue, whose claims conflict with its own.
    pub(crate) follows_conflicts: bool,
}

impl Scheduler {
    pub(crate) fn new(
        stream: Box<dyn Stream>,
        health: &Arc<Health>,
        workers: &Arc<Workers>,
    ) -> Arc<Self> {
        Arc::new(Self {
            admitted: Mutex::default(),
            issuer: Mutex::new(Some(Issuer::new(stream))),
            backlog: Line::new(),
            releases: Line::new(),
            flight: Mutex::default(),
            wake_monitor: Condvar::default(),
            health: health.clone(),
            workers: workers.clone(),
        })
    }

    /// Admits `job`, and issues it on this thread if it is ready. Only admission can be refused:
    /// any later error goes to the job's signals.
    pub(crate) fn submit(self: &Arc<Self>, mut job: Box<Job>, place: Place) -> Result<()> {
        job.needs.join_many_inputs();
        let mut wakeups = Wakeups::default();
        // Claims and places are taken under one lock, so they cannot order two jobs both ways.
        let mut admitted = self.admitted.lock();
        if let Err(error) = self.admit(&mut admitted, &mut job, place) {
            drop(admitted);
            job.done.settle(&Err(error.clone())); // Ends the claims that it did make.
            return Err(error);
        }
        // Waiting for the stream while a worker issues a backlog could take as long as that does.
        let attempt = match self.backlog.has_worker() {
            true => Attempt::Waiting(job),
            false => self.attempt(&mut self.issuer.lock(), job, None, &mut wakeups),
        };
        if place.is_ordered {
            admitted.is_last_issued = matches!(attempt, Attempt::InFlight { .. });
        }
        drop(admitted);
        match attempt {
            Attempt::InFlight { serial } => self.keep_up(serial, &mut wakeups),
            Attempt::Waiting(job) => Held::hold(self, job, &mut wakeups),
            Attempt::Over(job) => self.end(job, Ok(()), &mut wakeups),
            Attempt::OnHost => {}
        }
        Ok(())
    }

    fn admit(self: &Arc<Self>, admitted: &mut Admitted, job: &mut Job, place: Place) -> Result<()> {
        if !admitted.has_monitor && !cfg!(loom) {
            self.start_monitor()?;
            admitted.has_monitor = true;
        }
        let Place { is_ordered, follows_conflicts } = place;
        let one_at_a_time = follows_conflicts.then(claim_in_turn);
        let mut admission = Admission { done: &job.done, needs: &mut job.needs, follows_conflicts };
        job.action.admit(&mut admission)?;
        drop(one_at_a_time);

        if is_ordered {
            admitted.forget_settled();
            if let Some(previous) = admitted.ordered.back() {
                job.needs.follow(previous.clone(), admitted.is_last_issued && job.host.is_none());
            }
            admitted.ordered.push_back(job.done.clone());
        }
        Ok(())
    }

    /// A wait that ends once fewer than `limit` of the ordered jobs so far are unfinished.
    pub(crate) fn room(&self, limit: usize) -> Wait<()> {
        let ordered = &self.admitted.lock().ordered;
        let oldest_allowed = ordered.len().checked_sub(limit.max(1));
        Wait::end_of(oldest_allowed.map(|index| ordered[index].clone()))
    }

    /// Settles a job that is not in flight.
    pub(super) fn end(self: &Arc<Self>, job: Box<Job>, outcome: Result<()>, wakeups: &mut Wakeups) {
        let released = job.release(outcome, &self.health);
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

/// Held while claims are made that will follow the ones they conflict with. Two claimants that each
/// saw only some of the other's would wait for each other, and one may claim on several devices.
pub(crate) fn claim_in_turn() -> impl Sized {
    static TURN: std::sync::Mutex<()> = std::sync::Mutex::new(());
    TURN.lock()
}

impl Admitted {
    /// Forgets more than each admission adds, and yet takes constant time.
    fn forget_settled(&mut self) {
        for _ in 0..2 {
            self.ordered.pop_front_if(|oldest| oldest.is_settled());
        }
    }
}
