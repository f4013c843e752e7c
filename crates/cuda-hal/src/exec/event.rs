//! Pooled events.
//!
//! Recording an event is nearly free, but a query costs a third of a launch. So one answer is made
//! to serve for all that it implies: the stream's earlier events, and those that it waited for.

use std::ffi::c_void;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};
use std::task::Poll;

use cuda_driver_sys::{CUevent, CUresult, CUstream};
use hal_core::backend::Progress;
use hal_core::{Error, ErrorKind, Result, backend};
use smallvec::SmallVec;

use crate::driver::{Context, Owned, get, lock};

/// The events of one stream. Its methods need the context to be current.
pub(crate) struct Events {
    shared: Arc<Shared>,
    recorded: u64,
    /// What the stream has waited for since its last event.
    waited: SmallVec<[Position; 1]>,
}

struct Shared {
    /// Pinned memory in which its kernels store their marks. It outlives a fault.
    progress: Owned<*mut c_void>,
    marks_all: bool,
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
    pub(crate) fn new(context: &Context, marks_all: bool) -> Result<Self> {
        let api = context.api();
        // SAFETY: the memory is new, and has room for the word that is cleared.
        let progress = unsafe {
            let raw: *mut c_void = get!(api, cuMemHostAlloc(size_of::<u64>(), 0))?;
            raw.cast::<u64>().write(0);
            Owned::new(context, raw, api.cuMemFreeHost)
        };
        let shared =
            Shared { progress, marks_all, idle: Mutex::default(), passed: AtomicU64::new(0) };
        Ok(Self { shared: Arc::new(shared), recorded: 0, waited: SmallVec::new() })
    }

    /// Where kernels store their marks. Pinned memory has one address for the host and the GPU.
    pub(crate) fn progress_address(&self) -> u64 {
        self.shared.progress.raw().addr() as u64
    }

    pub(crate) fn wait(&mut self, stream: &Owned<CUstream>, event: &Event) -> Result<()> {
        stream.wait(event.handle())?;
        self.waited.push(event.position.clone());
        Ok(())
    }

    /// The event takes over a [`work_begins`](crate::driver::Context::graveyard), and ends it.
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
        lock(&self.idle)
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

    fn progress(&self) -> Progress {
        let Shared { progress, marks_all, .. } = &*self.position.stream;
        // SAFETY: the word is live and aligned, and the GPU stores it whole.
        let mark = unsafe { progress.raw().cast::<u64>().read_volatile() };
        Progress { mark, marks_all: *marks_all }
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        self.handle().context().graveyard().work_ends();
        self.position.stream.idle().extend(self.handle.take());
    }
}
