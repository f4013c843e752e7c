//! The threads that help a stream through a dispatch.
//!
//! The stream's own thread always takes part, and waits only for helpers that did turn up. So a
//! short dispatch never pays for a wake-up, and one queue's long kernel cannot hold up another's.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Arc, Condvar, Mutex, OnceLock, PoisonError};
use std::thread::{self, JoinHandle, Thread};
use std::time::{Duration, Instant};

use crate::lock;

/// How long a thread stays awake for more to do. That spans the last workgroups of a dispatch,
/// which in a model's matrix products take hundreds of microseconds each.
const SPIN: Duration = Duration::from_millis(2);

pub(crate) struct Workers {
    board: Arc<Board>,
    threads: usize,
    /// Started by the first dispatch that can use any.
    helpers: OnceLock<Vec<JoinHandle<()>>>,
}

#[derive(Default)]
struct Board {
    state: Mutex<State>,
    /// The length of `State::offers`, for helpers to watch without the lock.
    offered: AtomicUsize,
    posted: Condvar,
}

#[derive(Default)]
struct State {
    /// Each with the number of seats it has left, which is not zero.
    offers: Vec<(Arc<Offer>, usize)>,
    sleepers: usize,
    closed: bool,
}

struct Offer {
    /// Really borrowed from `owner`, which waits while anyone is `helping`.
    task: *const (dyn Fn(usize) + Sync),
    /// Raised only under the board's lock, while the offer is on it.
    helping: AtomicUsize,
    owner: Thread,
}

// SAFETY: the pointer stands for a shared reference to something `Sync`.
unsafe impl Send for Offer {}
// SAFETY: as above.
unsafe impl Sync for Offer {}

impl Workers {
    /// `threads` counts the caller of [`share`](Self::share).
    pub(crate) fn new(threads: usize) -> Self {
        Self { board: Arc::default(), threads, helpers: OnceLock::new() }
    }

    pub(crate) fn threads(&self) -> usize {
        self.threads
    }

    /// As many as the system allows, since a dispatch waits for none.
    fn start_helpers(&self) -> Vec<JoinHandle<()>> {
        let start = |_| {
            let board = self.board.clone();
            thread::Builder::new().name("cpu-worker".into()).spawn(move || board.serve()).ok()
        };
        (1..self.threads).map_while(start).collect()
    }

    /// Calls `task(0)` here, and `task` with distinct numbers below `threads` on any helpers that
    /// are free before that returns. `task` must not panic.
    pub(crate) fn share(&self, threads: usize, task: &(dyn Fn(usize) + Sync)) {
        if threads <= 1 {
            return task(0);
        }
        self.helpers.get_or_init(|| self.start_helpers());
        let offer = Arc::new(Offer {
            // SAFETY: only the lifetime changes, and `Posted` outlasts every call through it.
            task: unsafe { std::mem::transmute::<&_, &'static (dyn Fn(usize) + Sync)>(task) },
            helping: AtomicUsize::new(0),
            owner: thread::current(),
        });
        let _posted = self.board.post(&offer, threads - 1);
        task(0);
    }
}

impl Drop for Workers {
    fn drop(&mut self) {
        lock(&self.board.state).closed = true;
        self.board.posted.notify_all();
        for helper in self.helpers.take().into_iter().flatten() {
            let _ = helper.join();
        }
    }
}

impl Board {
    fn post<'a>(&'a self, offer: &'a Arc<Offer>, seats: usize) -> Posted<'a> {
        let mut state = lock(&self.state);
        state.offers.push((offer.clone(), seats));
        self.offered.store(state.offers.len(), Relaxed);
        let sleepers = state.sleepers;
        drop(state);
        if seats < sleepers {
            (0..seats).for_each(|_| self.posted.notify_one());
        } else if sleepers > 0 {
            self.posted.notify_all();
        }
        Posted { board: self, offer }
    }

    fn serve(&self) {
        while let Some((offer, seat)) = self.take_seat() {
            // SAFETY: we count as helping, so the owner is still inside `share`.
            unsafe { (*offer.task)(seat) };
            if offer.helping.fetch_sub(1, Release) == 1 {
                offer.owner.unpark();
            }
            spin_until(|| self.offered.load(Relaxed) > 0);
        }
    }

    /// Sleeps until there is an offer to help with, or the board closes.
    fn take_seat(&self) -> Option<(Arc<Offer>, usize)> {
        let mut state = lock(&self.state);
        state.sleepers += 1;
        let woken = self.posted.wait_while(state, |it| it.offers.is_empty() && !it.closed);
        let mut state = woken.unwrap_or_else(PoisonError::into_inner);
        state.sleepers -= 1;

        let (offer, seats) = state.offers.first_mut()?;
        offer.helping.fetch_add(1, Relaxed);
        let taken = (offer.clone(), *seats);
        *seats -= 1;
        state.offers.retain(|(_, seats)| *seats > 0);
        self.offered.store(state.offers.len(), Relaxed);
        Some(taken)
    }
}

/// Dropping it withdraws the offer, and waits for those who took it.
struct Posted<'a> {
    board: &'a Board,
    offer: &'a Arc<Offer>,
}

impl Drop for Posted<'_> {
    fn drop(&mut self) {
        let mut state = lock(&self.board.state);
        state.offers.retain(|(offer, _)| !Arc::ptr_eq(offer, self.offer));
        self.board.offered.store(state.offers.len(), Relaxed);
        drop(state);
        let alone = || self.offer.helping.load(Acquire) == 0;
        spin_until(alone);
        while !alone() {
            thread::park();
        }
    }
}

/// Gives up after [`SPIN`].
fn spin_until(condition: impl Fn() -> bool) {
    let start = Instant::now();
    while !condition() && start.elapsed() < SPIN {
        thread::yield_now();
    }
}
