//! Jobs that run on the host, on a thread of their queue's own.

use std::cell::Cell;
use std::sync::Arc;
use std::sync::mpsc::{self, Sender};
use std::{fmt, thread};

use super::deadlock::{self, Blocker};
use super::wakeups::Wakeups;
use super::{Job, Scheduler};
use crate::util::panics::catch_panic;
use crate::{Result, error};

pub(crate) enum HostCall {
    /// Its job ends when it returns.
    Whole(Box<dyn FnOnce() -> Result<()> + Send>),
    Deferred(Box<dyn FnOnce(Completion) + Send>),
}

/// The duty to end a [deferred host call](crate::Queue::call_deferred).
///
/// Dropping it fails the call.
#[must_use = "dropping a completion fails its host call"]
pub struct Completion {
    job: Option<Box<Job>>,
    scheduler: Arc<Scheduler>,
}

impl Completion {
    /// Signals the call's timepoint and semaphores, or fails them with the error.
    pub fn finish(mut self, outcome: Result<()>) {
        if let Some(job) = self.job.take() {
            self.scheduler.end(job, outcome, &mut Wakeups::default());
        }
    }
}

impl Drop for Completion {
    fn drop(&mut self) {
        if let Some(job) = self.job.take() {
            let error = if thread::panicking() {
                error!(Aborted, "a host call panicked")
            } else {
                error!(Cancelled, "a host call dropped its completion")
            };
            self.scheduler.end(job, Err(error), &mut Wakeups::default());
        }
    }
}

impl fmt::Debug for Completion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Completion")
    }
}

/// Started by the first host call, and ended by being dropped. It is no [worker](crate::util::workers),
/// since closing a device must not wait for a deferred call that lingers.
#[derive(Default)]
pub(super) struct HostThread(Option<Sender<Completion>>);

impl HostThread {
    /// Hands over `job`, or gives it back failed if there is no thread to be had.
    pub(super) fn run(
        &mut self,
        scheduler: &Arc<Scheduler>,
        mut job: Box<Job>,
    ) -> Result<(), Box<Job>> {
        let sender = match &self.0 {
            Some(sender) => sender,
            None => match spawn() {
                Ok(sender) => self.0.insert(sender),
                Err(error) => {
                    job.failure = Some(error);
                    return Err(job);
                }
            },
        };
        let completion = Completion { job: Some(job), scheduler: scheduler.clone() };
        sender.send(completion).expect("the thread catches panics, so it outlives its sender");
        Ok(())
    }
}

thread_local!(static IS_HOST_THREAD: Cell<bool> = const { Cell::new(false) });

/// Whether this thread is some queue's host thread.
pub(crate) fn is_host_thread() -> bool {
    IS_HOST_THREAD.get()
}

fn spawn() -> Result<Sender<Completion>> {
    let (sender, calls) = mpsc::channel();
    thread::Builder::new().name("hal-host".into()).spawn(|| {
        IS_HOST_THREAD.set(true);
        calls.into_iter().for_each(call);
    })?;
    Ok(sender)
}

/// Unwinding drops the completion, which reports the panic.
fn call(mut completion: Completion) {
    let job = completion.job.as_mut().expect("nothing has finished it");
    if let Err(cancelled) = job.about().start() {
        job.failure = Some(cancelled);
        return completion.finish(Ok(()));
    }
    let done = job.done.clone();
    match job.host.take().expect("only host calls come here").into_inner() {
        HostCall::Whole(function) => deadlock::while_blocking(Blocker::Call, done, || {
            catch_panic(|| completion.finish(function()));
        }),
        HostCall::Deferred(function) => {
            deadlock::while_blocking(Blocker::DeferredCall, done, || {
                catch_panic(|| function(completion));
            })
        }
    }
}
