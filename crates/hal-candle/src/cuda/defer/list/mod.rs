//! The list of deferred work, and when it is sent on.

mod calls;

use candle_core::{CudaDevice, Error};
use cuda_hal::Context;
use hal_core::{Device, Result};

use super::detour::Detour;
use super::driver::{self, STREAM, call};
use super::functions::Functions;
use super::launcher::Launcher;
use super::products::Products;
use super::transfers::Transfers;
use crate::Counters;
use crate::plan::{Pool, Segment};

/// Work is deferred only during a detour.
pub(super) struct List {
    segment: Segment,
    /// The addresses in segments that have been sent, and may not be launched yet.
    sent: Vec<u64>,
    /// The address and the length of the latest allocation, until a kernel is listed.
    untouched: Option<(u64, usize)>,
    /// The first error of this call's deferred work.
    failure: Option<hal_core::Error>,
    /// Whether caught work has been lost, after which nothing is deferred.
    has_given_up: bool,
    pub(super) counters: Counters,
    detour: Detour,
    launcher: Launcher,
    pool: Pool,
    functions: Functions,
    products: Products,
    transfers: Transfers,
    context: Context,
    device: CudaDevice,
}

/// Calls and steps.
impl List {
    pub(super) fn new(device: &CudaDevice, hal: Device) -> candle_core::Result<Self> {
        let context = Context::of(&hal).map_err(Error::wrap)?.clone();
        Ok(Self {
            segment: Segment::default(),
            sent: Vec::new(),
            untouched: None,
            failure: None,
            has_given_up: false,
            counters: Counters::default(),
            products: Products::new(device, &context)?,
            transfers: Transfers::new(&hal).map_err(Error::wrap)?,
            detour: context.with(|| Detour::new(&context)).map_err(Error::wrap)?,
            launcher: Launcher::new(hal).map_err(Error::wrap)?,
            pool: Pool::default(),
            functions: Functions::default(),
            context,
            device: device.clone(),
        })
    }

    /// Begins a call on this thread. It is false if the closure must run eagerly.
    pub(super) fn begin_call(&mut self) -> Result<bool> {
        let obstacle = self.context.with(|| match self.has_given_up {
            true => Ok(Some("another library did what cannot be deferred")),
            _ if driver::is_capturing(&self.context) => Ok(Some("the stream is being captured")),
            _ => self.detour.begin_call().map(|()| None),
        })?;
        Ok(obstacle.map(|reason| self.counters.count_eager(reason)).is_none())
    }

    /// Ends the call, and reports what failed in it.
    pub(super) fn end_call(&mut self) -> Result<()> {
        self.flush();
        self.end_step();
        let ended = self.context.with(|| self.detour.end_call());
        self.failure.take().map_or(ended, Err)
    }

    /// Notes that the host waits for the GPU, so that what follows is likely to repeat what it
    /// has just done. Nothing is deferred.
    pub(super) fn end_step(&mut self) {
        self.segment = Segment::default();
        self.launcher.finish().cache.end_step();
        self.pool.end_step();
    }

    pub(super) fn has_failed(&self) -> bool {
        self.failure.is_some()
    }

    pub(super) fn counters(&self) -> Counters {
        let launcher = self.launcher.finish();
        let mut counters = launcher.counters.clone();
        (counters.cached_graphs, counters.cached_kernels) = launcher.cache.size();
        counters.eager.extend(&self.counters.eager);
        let Counters { products_captured, caught, .. } = self.counters;
        Counters { products_captured, caught, idle_bytes: self.pool.idle_bytes(), ..counters }
    }
}

/// Sending work on.
impl List {
    fn send(&mut self) {
        if self.segment.kernels.len() == 0 {
            return;
        }
        if self.launcher.is_idle() {
            self.sent.clear();
        }
        self.sent.extend(self.segment.addresses());
        // SAFETY: a detour is open, so the launcher's stream follows all earlier work.
        unsafe { self.launcher.send(self.segment.cut()) };
        self.pool.end_segment();
    }

    /// Sends all deferred work, and returns when it is on the launcher's stream.
    fn launch_all(&mut self) {
        self.send();
        let failure = self.launcher.finish().failure.take();
        self.note(failure.map_or(Ok(()), Err));
        self.sent.clear();
    }

    /// Makes this thread's stream follow all deferred work, whichever context is current.
    pub(super) fn flush(&mut self) {
        if self.detour.is_open() {
            self.launch_all();
            // SAFETY: the launcher's stream now has all of it.
            let closed = self.context.with(|| unsafe { self.detour.close(self.launcher.stream()) });
            match closed {
                Ok(has_caught) => self.counters.caught += u64::from(has_caught),
                Err(error) => self.give_up(error),
            }
        }
        self.segment.forget_allocations();
        let released = self.pool.release();
        self.release(released);
    }

    /// Gives back all the memory that it can.
    fn trim(&mut self) {
        self.flush();
        let idle = self.pool.trim();
        self.release(idle);
    }

    fn release(&mut self, addresses: Vec<u64>) {
        for address in addresses {
            // SAFETY: its owner has freed it, and this stream follows its users.
            let free = || unsafe { call!(self.context, cuMemFreeAsync(address, STREAM)) };
            self.note(self.context.with(free));
        }
    }

    fn note(&mut self, result: Result<()>) {
        self.failure = self.failure.take().or(result.err());
    }

    fn give_up(&mut self, error: hal_core::Error) {
        self.has_given_up = true;
        self.note(Err(error.context(
            "another library did what a stream capture forbids, so its work may be lost and later \
             calls will run eagerly (`hal_candle::eagerly` around it avoids this)",
        )));
    }
}

/// What other threads do to it.
impl List {
    /// Blocks until no deferred kernel can use the allocation at `address`.
    pub(super) fn finish_users_of(&mut self, address: u64) {
        if self.detour.is_open() {
            let extent = address..address + driver::allocation_size(address) as u64;
            let mut used = self.segment.addresses().chain(self.sent.iter().copied());
            if used.any(|it| extent.contains(&it)) {
                drop(used);
                self.finish_all();
            }
        }
    }

    pub(super) fn forget(&mut self, address: u64) {
        self.pool.forget(address);
        self.segment.forget_allocation(address);
        self.untouched.take_if(|(latest, _)| *latest == address);
    }

    /// Ends its capture, if that can be done from here.
    pub(super) fn interrupt(&mut self) {
        if self.detour.is_open() {
            self.finish_all();
            if let Err(error) = self.context.with(|| self.detour.abandon()) {
                self.give_up(error);
            }
        }
    }

    fn finish_all(&mut self) {
        self.launch_all();
        // SAFETY: the launcher's stream is live.
        let wait = || unsafe { call!(self.context, cuStreamSynchronize(self.launcher.stream())) };
        self.note(self.context.with(wait));
    }
}

impl Drop for List {
    fn drop(&mut self) {
        // cudarc frees the workspace in whichever context is current.
        _ = self.device.cuda_stream().context().bind_to_thread();
        _ = self.detour.wait();
        self.trim();
    }
}
