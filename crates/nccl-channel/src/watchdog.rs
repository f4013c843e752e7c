//! The thread that bounds every wait for other ranks, and tears the communicator down.
//!
//! NCCL waits for a dead peer for ever, on the host and in its kernels, unless another thread calls
//! `ncclCommAbort`. That call also frees the communicator, under the feet of the thread that it
//! interrupts. Inside a group, though, it only raises the flag that ends the waits, and leaves the
//! freeing to the end of the group. So the watchdog opens a group when it aborts, and ends it once
//! the communicator has no users left.
//!
//! Until then it makes no CUDA call, since one could block behind the very kernel that is stuck.
//! It enters the communicator's context as it starts: NCCL's teardown goes back to the thread's
//! device, and for a thread without a context that makes one on GPU 0.

use std::sync::atomic::{AtomicPtr, AtomicU64, Ordering};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use hal_core::{Error, Result, ensure};
use nccl_sys::{Api, ncclComm, ncclComm_t, ncclResult_t};

use crate::nccl::{self, Group, call};

const POLL_INTERVAL: Duration = Duration::from_millis(50);
/// How long a drop waits for the teardown, which may itself be waiting for other ranks.
const TEARDOWN_GRACE: Duration = Duration::from_secs(5);

/// Calls its argument once, with the communicator's CUDA context current if that is still possible.
/// It keeps the context alive.
pub(crate) type InContext = Arc<dyn Fn(&dyn Fn()) + Send + Sync>;

/// Owns an NCCL communicator, which stays valid until this is dropped, even after a failure.
pub(crate) struct Watchdog {
    shared: Arc<Shared>,
    /// Closes by being dropped: unlike a message, that can be seen more than once.
    close: Option<Sender<()>>,
    /// Disconnects when the thread ends. The mutex is only there to make it `Sync`.
    ended: Mutex<Receiver<()>>,
}

struct Shared {
    api: &'static Api,
    timeout: Mutex<Duration>,
    /// Null until NCCL has made it.
    raw: AtomicPtr<ncclComm>,
    failure: OnceLock<Error>,
    /// Counts of the operations that wait for other ranks.
    begun: AtomicU64,
    ended: AtomicU64,
}

impl Watchdog {
    /// Starts a watchdog that fails once operations have been under way for `timeout` with none
    /// ending.
    pub(crate) fn spawn(
        api: &'static Api,
        in_context: InContext,
        timeout: Duration,
    ) -> Result<Self> {
        let shared = Arc::new(Shared {
            api,
            timeout: Mutex::new(timeout),
            raw: AtomicPtr::default(),
            failure: OnceLock::new(),
            begun: AtomicU64::new(0),
            ended: AtomicU64::new(0),
        });
        let (close, closed) = mpsc::channel();
        let (running, ended) = mpsc::channel();
        let watched = shared.clone();
        thread::Builder::new().name("nccl-watchdog".into()).spawn(move || {
            in_context(&|| watched.run(&closed));
            drop(in_context);
            drop(running);
        })?;
        Ok(Self { shared, close: Some(close), ended: Mutex::new(ended) })
    }

    /// # Safety
    ///
    /// - `raw` is null or a live communicator.
    /// - Nothing else will abort or destroy it.
    pub(crate) unsafe fn adopt(&self, raw: ncclComm_t) {
        self.shared.raw.store(raw, Ordering::Release);
    }

    pub(crate) fn raw(&self) -> ncclComm_t {
        self.shared.raw()
    }

    pub(crate) fn timeout(&self) -> Duration {
        *self.shared.timeout()
    }

    pub(crate) fn set_timeout(&self, timeout: Duration) {
        *self.shared.timeout() = timeout;
    }

    /// Starts the clock on an operation that waits for other ranks, unless there was a failure.
    pub(crate) fn begin(&self) -> Result<()> {
        self.shared.status()?;
        self.shared.begun.fetch_add(1, Ordering::Relaxed);
        Ok(())
    }

    /// Stops the clock. An error means that the operation may have been cut short.
    pub(crate) fn end(&self) -> Result<()> {
        self.shared.ended.fetch_add(1, Ordering::Relaxed);
        self.shared.status()
    }

    /// Has the communicator aborted. The first failure is the one that is kept.
    pub(crate) fn fail(&self, error: Error) {
        let _ = self.shared.failure.set(error);
    }
}

impl Drop for Watchdog {
    fn drop(&mut self) {
        self.close = None;
        // Waiting lets NCCL flush what it still has to send before the process can exit.
        if let Ok(ended) = self.ended.get_mut() {
            let _ = ended.recv_timeout(TEARDOWN_GRACE);
        }
    }
}

impl Shared {
    fn run(&self, closed: &Receiver<()>) {
        let api = self.api;
        let outcome = self.watch(closed);
        let raw = self.raw();
        // Nothing more can be done about an error below. Both calls accept a null communicator.
        match outcome {
            // SAFETY: the owner is gone, so this is the communicator's last use.
            Ok(()) => drop(unsafe { call!(api.ncclCommDestroy(raw)) }),
            Err(error) => {
                // First, so that whatever the abort interrupts sees why.
                let _ = self.failure.set(error);
                let Ok(group) = Group::start(api) else { return };
                // SAFETY: the communicator is not freed until the group ends, after its owner.
                let _ = unsafe { call!(api.ncclCommAbort(raw)) };
                let _ = closed.recv();
                drop(group);
            }
        }
    }

    /// Returns when the owner is dropped, or with the first failure.
    fn watch(&self, closed: &Receiver<()>) -> Result<()> {
        let mut last_ended = 0;
        let mut last_progress = Instant::now();
        while closed.recv_timeout(POLL_INTERVAL) == Err(RecvTimeoutError::Timeout) {
            if self.raw().is_null() {
                continue;
            }
            self.poll()?;
            let ended = self.ended.load(Ordering::Relaxed);
            if ended != last_ended || ended == self.begun.load(Ordering::Relaxed) {
                last_ended = ended;
                last_progress = Instant::now();
            }
            // The operation may have begun up to one interval after we last looked.
            let timeout = *self.timeout();
            ensure!(
                last_progress.elapsed() <= timeout.saturating_add(POLL_INTERVAL),
                DeadlineExceeded,
                "the channel made no progress for {timeout:?} and was aborted: a peer died, never \
                 arrived, or is not running the same collectives"
            );
        }
        self.status()
    }

    fn poll(&self) -> Result<()> {
        self.status()?;
        let api = self.api;
        let mut code = ncclResult_t::ncclSuccess;
        // SAFETY: only this thread frees the communicator, and any thread may ask this.
        unsafe { call!(api.ncclCommGetAsyncError(self.raw(), &mut code)) }?;
        nccl::check(api, "collective", code)
            .map_err(|error| error.context("the channel was aborted"))
    }

    fn status(&self) -> Result<()> {
        self.failure.get().cloned().map_or(Ok(()), Err)
    }

    fn timeout(&self) -> MutexGuard<'_, Duration> {
        self.timeout.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn raw(&self) -> ncclComm_t {
        self.raw.load(Ordering::Acquire)
    }
}
