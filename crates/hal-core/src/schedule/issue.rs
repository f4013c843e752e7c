//! Putting a job on its stream, if it is ready.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use super::flight::Launched;
use super::host::HostThread;
use super::needs::Readiness;
use super::timeline::Watch;
use super::wakeups::Wakeups;
use super::{Enqueuer, Issued, Job, Need, Role, Scheduler};
use crate::backend::{Event, Stream};
use crate::util::log::log;

/// The right to issue a queue's jobs.
pub(super) struct Issuer {
    stream: Box<dyn Stream>,
    host: HostThread,
}

/// What became of a job. Only `Waiting` and `Over` leave something to do, once nothing is locked.
pub(super) enum Attempt {
    InFlight {
        serial: u64,
    },
    OnHost,
    /// It is not ready.
    Waiting(Box<Job>),
    /// It has failed, or had nothing to wait for, and can be released.
    Over(Box<Job>),
}

impl Issuer {
    pub(super) fn new(stream: Box<dyn Stream>) -> Self {
        Self { stream, host: HostThread::default() }
    }
}

impl Scheduler {
    /// Gives `job` as many turns as it is ready for. If it then waits, `watch` is woken in time.
    pub(super) fn attempt(
        self: &Arc<Self>,
        issuer: &mut Option<Issuer>,
        mut job: Box<Job>,
        watch: Watch<'_>,
        wakeups: &mut Wakeups,
    ) -> Attempt {
        let Issuer { stream, host } = issuer.as_mut().expect("a job keeps its queue open");
        loop {
            if let Err(error) = self.device.check().and_then(|()| job.about().check()) {
                job.fail(error, watch);
            }
            let is_for_stream = job.host.is_none() && job.failure.is_none();
            let target = is_for_stream.then_some((self, &**stream));
            let readiness = self.device.guard(|| job.needs.readiness(target, watch));
            match readiness.unwrap_or_else(Readiness::InputFailed) {
                Readiness::Ready => {}
                Readiness::Waiting => return Attempt::Waiting(job),
                Readiness::InputFailed(error) => {
                    job.fail(error, watch);
                    continue;
                }
            }
            if job.failure.is_some() {
                return Attempt::Over(job);
            } else if let Err(error) = job.action.check_contents() {
                // Work that is still in flight may overwrite those bytes, so look again after it.
                if !job.needs.move_to_host() {
                    job.fail(error, watch);
                }
                continue;
            }
            if std::mem::take(&mut job.needs.has_added_wait) {
                self.added_waits.fetch_add(1, Ordering::Relaxed);
                job.action.count_added_wait();
                if self.role == Role::Urgent {
                    log!(
                        warn,
                        "a high-priority queue waits for another queue's use of its memory",
                        submission = job.about()
                    );
                }
            }
            if job.host.is_some() {
                return host.run(self, job).map_or_else(Attempt::Over, |()| Attempt::OnHost);
            }

            if let Err(error) = job.about().start() {
                job.fail(error, watch);
                continue;
            }
            let (weight, after) = (job.action.weight(), job.needs.take_events());
            let mut stream = Enqueuer { stream: &mut **stream, after: &after, event: None };
            let issued = self.device.guard(|| job.action.issue(&mut stream, &job.done)).flatten();
            let event: Option<Arc<dyn Event>> = stream.event;
            match issued {
                Ok(Issued::All) => {
                    return match self.launch(Launched { job, event, weight }, wakeups) {
                        Ok(serial) => Attempt::InFlight { serial },
                        Err(job) => Attempt::Over(job),
                    };
                }
                Ok(Issued::Part(need)) => {
                    let part = Launched { job: job.split_off(need), event, weight };
                    assert!(self.launch(part, wakeups).is_ok(), "a part is on the stream");
                }
                Ok(Issued::Nothing(until)) => job.needs.push(until, Need::Settled),
                Err(error) => {
                    self.device.note(&error, wakeups);
                    let error = job.about().title.blame(self, error);
                    job.fail(error, watch);
                }
            }
        }
    }
}
