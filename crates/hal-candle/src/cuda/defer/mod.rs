//! Deferring a closure's CUDA calls into graphs. docs/candle.md explains the design.
//!
//! A call arrives in `stand_ins`, which offers it to the [`List`] that this thread has during
//! [`Deferral::run`]. One that the list does not take runs eagerly, after all that was listed. The
//! list cuts its kernels into segments, which the `launcher` puts on a stream of its own as graphs
//! from the `cache`. A `detour` keeps that stream in order with candle's.
//!
//! None of this goes through hal-core's queues, pools or command buffers unless it is `traced`: all
//! of a launch's work on this thread has to fit in a fraction of a microsecond.

mod cache;
mod capture;
mod detour;
mod driver;
mod events;
mod exit;
mod functions;
mod launcher;
mod list;
mod products;
mod ptx;
mod stand_ins;
mod threads;
mod traced;
mod transfers;

use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::MutexGuard;
use std::sync::atomic::AtomicU64;

use candle_core::cuda::WrapErr;
use candle_core::{CudaDevice, Device, Error, Result};
use cuda_hal::Context;

use self::events::Events;
use self::list::List;
use self::threads::SharedList;
pub(super) use self::threads::without_captures;
use crate::counters::{Counters, OrEager};

/// Counts the modules that have been unloaded, whose functions' handles may come again.
static UNLOADS: AtomicU64 = AtomicU64::new(0);

/// What a thread has while it defers.
struct Deferring {
    list: SharedList,
    events: Events,
}

thread_local! {
    /// Empty outside [`Deferral::run`], and while it is in use: our own calls go straight on.
    static THREAD: Cell<Option<Box<Deferring>>> = const { Cell::new(None) };
}

/// Calls `function` if this thread is deferring.
fn with_thread<T>(function: impl FnOnce(&mut Deferring) -> T) -> Option<T> {
    let call = |cell: &Cell<Option<Box<Deferring>>>| {
        let mut deferring = cell.take()?;
        let result = function(&mut deferring);
        cell.set(Some(deferring));
        Some(result)
    };
    THREAD.try_with(call).ok()?
}

fn with_list<T>(function: impl FnOnce(&mut List) -> T) -> Option<T> {
    with_thread(|thread| function(&mut thread.list.lock()))
}

fn with_events<T>(function: impl FnOnce(&mut Events) -> T) -> Option<T> {
    with_thread(|thread| function(&mut thread.events))
}

/// Runs `closure` with this thread's list launched and set aside.
pub(crate) fn eagerly<T>(closure: impl FnOnce() -> T) -> T {
    struct Restore(Option<Box<Deferring>>);

    impl Drop for Restore {
        fn drop(&mut self) {
            if let Some(deferring) = self.0.take() {
                THREAD.set(Some(deferring));
            }
        }
    }

    with_list(List::flush);
    let _outer = Restore(THREAD.try_with(Cell::take).ok().flatten());
    closure()
}

/// It lends what it holds to the thread while a closure runs.
pub(crate) struct Deferral(Option<Box<Deferring>>);

impl Deferral {
    pub(crate) fn new(device: &CudaDevice) -> Result<OrEager<Self>> {
        if device.cuda_stream().cu_stream().cast() != driver::STREAM {
            return Ok(Err("all threads share the device's stream: use `Device::new_cuda`"));
        }
        let hal = super::hal_device(&Device::Cuda(device.clone()))?;
        let context = Context::of(&hal).map_err(Error::wrap)?.clone();
        if !driver::is_new_enough(&context) {
            return Ok(Err("the driver is older than CUDA 12.4"));
        }
        let list = SharedList::new(eagerly(|| List::new(device, hal))?);
        let events = Events::new(context, super::ordinal(device));
        let mut deferral = Self(Some(Box::new(Deferring { list, events })));
        stand_ins::link();
        deferral.run(|| device.cuda_stream().capture_status().w())?;
        let has_arrived = deferral.list().counters.eager.remove("cuStreamIsCapturing").is_some();
        Ok(has_arrived.then_some(deferral).ok_or("CUDA calls do not pass through hal-candle"))
    }

    pub(crate) fn run<T>(&mut self, closure: impl FnOnce() -> Result<T>) -> Result<T> {
        eagerly(|| {
            if !self.list().begin_call().map_err(Error::wrap)? {
                return closure();
            }
            exit::note_use();
            THREAD.set(self.0.take());
            let result = catch_unwind(AssertUnwindSafe(closure));
            self.0 = THREAD.take();
            let ended = self.list().end_call();
            let result = result.unwrap_or_else(|panic| resume_unwind(panic));
            // If both failed, the closure's error is most likely an effect of the list's.
            ended.map_err(Error::wrap).and(result)
        })
    }

    pub(crate) fn counters(&self) -> Counters {
        self.list().counters()
    }

    fn list(&self) -> MutexGuard<'_, List> {
        self.0.as_ref().expect("a run puts it back").list.lock()
    }
}

impl Drop for Deferral {
    fn drop(&mut self) {
        eagerly(|| self.0 = None);
    }
}
