//! Pooled events.
//!
//! Recording an event is nearly free, but a query costs a third of a launch. So one answer is made
//! to serve for all that it implies: the stream's earlier events, and those that it waited for.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::Poll;

use cuda_driver_sys::{CUevent, CUresult, CUstream};
use hal_core::{Error, ErrorKind, Result, backend};
use smallvec::SmallVec;

use crate::driver::Owned;

/// The events of one stream. Its methods need the context to be current.
#[derive(Default)]
pub(crate) struct Events {
    shared: Arc<Shared>,
    recorded: u64,
    /// What the stream has waited for since its last event.
    waited: SmallVec<[Position; 1]>,
}

#[derive(Default)]
struct Shared {
    idle: Mutex<Vec<Owned<CUevent>>>,
    /// How many of the stream's events it is known to have passed.
    passed: AtomicU64,
}

#[derive(Clone)]
struct Position {
    stream: Arc<Shared>,
    serial: u64,
}

pub(crate) struct Event {
    /// Taken only by `drop`.
    handle: Option<Owned<CUevent>>,
    position: Position,
    waited: SmallVec<[Position; 1]>,
}

impl Events {
    pub(crate) fn wait(&mut self, stream: &Owned<CUstream>, event: &Event) -> Result<()> {
        stream.wait(event.handle())?;
        self.waited.push(event.position.clone());
        Ok(())
    }

    pub(crate) fn record(&mut self, stream: &Owned<CUstream>) -> Result<Event> {
        let idle = self.shared.idle().pop();
        let handle = idle.map_or_else(|| Owned::event(stream.context()), Ok)?;
        stream.record(&handle)?;
        self.recorded += 1;
        let position = Position { stream: self.shared.clone(), serial: self.recorded };
        Ok(Event { handle: Some(handle), position, waited: std::mem::take(&mut self.waited) })
    }
}

impl Shared {
    fn idle(&self) -> MutexGuard<'_, Vec<Owned<CUevent>>> {
        self.idle.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Position {
    fn is_passed(&self) -> bool {
        self.stream.passed.load(Ordering::Acquire) >= self.serial
    }

    fn mark_passed(&self) {
        self.stream.passed.fetch_max(self.serial, Ordering::Release);
    }
}

impl Event {
    fn handle(&self) -> &Owned<CUevent> {
        self.handle.as_ref().expect("only `drop` takes the handle")
    }

    /// The outcome of work whose query has failed.
    #[cold]
    fn judge(&self, error: Error) -> Result<()> {
        let context = self.handle().context();
        let error = match error.kind() {
            ErrorKind::DeviceLost => error,
            // Someone is capturing our stream, so the work went into their graph and is not running.
            ErrorKind::FailedPrecondition => return Err(error),
            // A code that we do not know has killed the context if it comes again.
            _ => {
                let synchronize = context.api().cuEventSynchronize;
                // SAFETY: the handle is live. This call needs no current context.
                match context.beside_captures(|| unsafe { synchronize(self.handle().raw()) }) {
                    CUresult::CUDA_SUCCESS => return Ok(()),
                    _ => error.with_kind(ErrorKind::DeviceLost),
                }
            }
        };
        Err(context.fault_clues().explain(error))
    }
}

impl backend::Event for Event {
    fn query(&self) -> Poll<Result<()>> {
        if !self.position.is_passed() {
            let (context, raw) = (self.handle().context(), self.handle().raw());
            // SAFETY: the handle is live. This call needs no current context.
            let code = context.beside_captures(|| unsafe { (context.api().cuEventQuery)(raw) });
            if code == CUresult::CUDA_ERROR_NOT_READY {
                return Poll::Pending;
            }
            context.check("cuEventQuery", code).or_else(|error| self.judge(error))?;
            self.position.mark_passed();
        }
        self.waited.iter().for_each(Position::mark_passed);
        Poll::Ready(Ok(()))
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        self.position.stream.idle().extend(self.handle.take());
    }
}
