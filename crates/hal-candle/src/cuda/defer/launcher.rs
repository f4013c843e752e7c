//! Launches segments in their order, on a stream of its own.
//!
//! Ordering, patching and launching take about as long as running the model on the host, so a
//! thread does them meanwhile. Nothing depends on that thread: whoever needs a segment to be
//! launched, and finds it still in the queue, launches it.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Mutex, MutexGuard, TryLockError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use cuda_hal::Context;
use cuda_hal::sys::CUstream;
use hal_core::trace::{self, Activity};
use hal_core::{Device, Error, Result};

use super::cache::Cache;
use super::driver::{self, Stream};
use super::{UNLOADS, traced};
use crate::Counters;
use crate::plan::Segment;

/// How long the thread polls for a segment before it sleeps. Waking it takes as long as a segment.
const POLLING: Duration = Duration::from_millis(2);
/// The most segments that wait.
const QUEUE_LIMIT: usize = 8;

pub(super) struct Launcher {
    queue: Sender<Segment>,
    shared: Arc<Shared>,
    /// `None` if there is no core for it.
    thread: Option<JoinHandle<()>>,
}

struct Shared {
    state: Mutex<State>,
    /// The segments that are sent and not yet launched.
    waiting: AtomicUsize,
    is_polling: AtomicBool,
    is_closed: AtomicBool,
    stream: Stream,
    context: Context,
    device: Device,
}

pub(super) struct State {
    queue: Receiver<Segment>,
    pub(super) cache: Cache,
    unloads: u64,
    pub(super) counters: Counters,
    /// That of the first launch that failed.
    pub(super) failure: Option<Error>,
}

impl Launcher {
    pub(super) fn new(device: Device) -> Result<Self> {
        let context = Context::of(&device)?.clone();
        let (queue, receiver) = mpsc::channel();
        let (cache, counters) = Default::default();
        let shared = Arc::new(Shared {
            state: Mutex::new(State {
                queue: receiver,
                cache,
                unloads: 0,
                counters,
                failure: None,
            }),
            waiting: AtomicUsize::new(0),
            is_polling: AtomicBool::new(false),
            is_closed: AtomicBool::new(false),
            stream: context.with(|| driver::new_stream(&context))?,
            context,
            device,
        });
        let has_core = thread::available_parallelism().is_ok_and(|cores| cores.get() > 1);
        let (builder, theirs) = (thread::Builder::new().name("hal-candle".into()), shared.clone());
        let thread = has_core.then(|| builder.spawn(move || theirs.poll()).ok()).flatten();
        Ok(Self { queue, shared, thread })
    }

    pub(super) fn stream(&self) -> CUstream {
        self.shared.stream.raw
    }

    /// # Safety
    ///
    /// The segment may run after the earlier ones and what is on the stream now.
    pub(super) unsafe fn send(&self, segment: Segment) {
        let waiting = self.shared.waiting.fetch_add(1, SeqCst);
        _ = self.queue.send(segment);
        let is_polling = self.shared.is_polling.load(SeqCst);
        if !is_polling || waiting >= QUEUE_LIMIT {
            drop(self.finish());
            self.thread.iter().for_each(|it| it.thread().unpark());
        }
    }

    pub(super) fn is_idle(&self) -> bool {
        self.shared.waiting.load(SeqCst) == 0
    }

    /// Returns when all segments so far are on the stream.
    pub(super) fn finish(&self) -> MutexGuard<'_, State> {
        self.shared.finish()
    }
}

impl Drop for Launcher {
    fn drop(&mut self) {
        self.shared.is_closed.store(true, SeqCst);
        if let Some(thread) = self.thread.take() {
            thread.thread().unpark();
            _ = thread.join();
        }
    }
}

impl Shared {
    fn poll(&self) {
        while !self.is_closed.load(SeqCst) {
            self.is_polling.store(true, SeqCst);
            let mut last_work = Instant::now();
            while last_work.elapsed() < POLLING && !self.is_closed.load(SeqCst) {
                if self.waiting.load(SeqCst) > 0 {
                    drop(self.finish());
                    last_work = Instant::now();
                }
                pause();
            }
            self.is_polling.store(false, SeqCst);
            drop(self.finish());
            thread::park();
        }
    }

    fn finish(&self) -> MutexGuard<'_, State> {
        // To sleep on the lock would leave the GPU idle at the end of every step.
        let mut state = loop {
            match self.state.try_lock() {
                Ok(state) => break state,
                Err(TryLockError::Poisoned(poisoned)) => break poisoned.into_inner(),
                Err(TryLockError::WouldBlock) => pause(),
            }
        };
        while let Ok(segment) = state.queue.try_recv() {
            let launched = self.context.with(|| self.launch(&mut state, segment));
            state.failure = state.failure.take().or(launched.err());
            self.waiting.fetch_sub(1, SeqCst);
        }
        state
    }

    fn launch(&self, state: &mut State, segment: Segment) -> Result<()> {
        let _span = trace::span(Activity::Submit);
        let unloads = UNLOADS.load(SeqCst);
        if std::mem::replace(&mut state.unloads, unloads) != unloads {
            state.cache = Cache::default();
        }
        // SAFETY: whoever sent it vouched for it, and it is the next in the queue.
        unsafe {
            if traced::is_wanted() {
                state.counters.count_eager("a segment was traced");
                traced::launch(&self.device, segment.kernels, self.stream.raw)
            } else {
                state.cache.launch(&self.context, segment, self.stream.raw, &mut state.counters)
            }
        }
    }
}

fn pause() {
    (0..64).for_each(|_| std::hint::spin_loop());
    thread::yield_now();
}
