//! Keeping deferred work out of other threads' way.
//!
//! - A thread may free a tensor that another has listed a kernel for.
//! - While any stream is being captured, CUDA refuses to wait for the whole GPU or to use the legacy
//!   stream. So such a call first has all our captures ended.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, RwLock};
use std::thread;
use std::time::{Duration, Instant};

use super::{List, with_thread};

/// A closure ends its capture at its next CUDA call. One that makes none for this long is taken to
/// be blocked, perhaps on the thread that waits, which then ends the capture itself.
const PATIENCE: Duration = Duration::from_millis(2);
/// How long to wait if that cannot be done, before making the call all the same.
const DEADLINE: Duration = Duration::from_secs(10);

static LISTS: RwLock<Vec<Arc<Mutex<List>>>> = RwLock::new(Vec::new());
static CAPTURES: AtomicUsize = AtomicUsize::new(0);
/// The calls that cannot run beside a capture, and are running or waiting to.
static OBJECTIONS: AtomicUsize = AtomicUsize::new(0);

/// A list that other threads can reach. Its lock is never held while taking another list's.
pub(super) struct SharedList(Arc<Mutex<List>>);

impl SharedList {
    pub(super) fn new(list: List) -> Self {
        let list = Arc::new(Mutex::new(list));
        LISTS.write().unwrap_or_else(PoisonError::into_inner).push(list.clone());
        Self(list)
    }

    pub(super) fn lock(&self) -> MutexGuard<'_, List> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Drop for SharedList {
    fn drop(&mut self) {
        let mut lists = LISTS.write().unwrap_or_else(PoisonError::into_inner);
        lists.retain(|it| !Arc::ptr_eq(it, &self.0));
    }
}

/// Calls `function` on every list, and tells it whether that is this thread's own.
fn for_each_list(mut function: impl FnMut(&mut List, bool)) {
    let own = with_thread(|thread| Arc::as_ptr(&thread.list.0));
    for list in LISTS.read().unwrap_or_else(PoisonError::into_inner).iter() {
        let is_own = own == Some(Arc::as_ptr(list));
        function(&mut list.lock().unwrap_or_else(PoisonError::into_inner), is_own);
    }
}

/// Comes before the driver is told to free `address`.
pub(super) fn before_free(address: u64) {
    for_each_list(|list, is_own| {
        if !is_own {
            list.finish_users_of(address);
        }
        list.forget(address);
    });
}

/// Runs `call` while none of our captures is open. This thread's own has been ended.
pub(in crate::cuda) fn without_captures<T>(call: impl FnOnce() -> T) -> T {
    let _objection = Counted::new(&OBJECTIONS);
    let start = Instant::now();
    while CAPTURES.load(SeqCst) > 0 && start.elapsed() < DEADLINE {
        if start.elapsed() < PATIENCE {
            thread::yield_now();
        } else {
            for_each_list(|list, _| list.interrupt());
            if CAPTURES.load(SeqCst) > 0 {
                thread::sleep(PATIENCE);
            }
        }
    }
    call()
}

/// Whether another thread needs all captures to end.
pub(super) fn is_capturing_unwelcome() -> bool {
    OBJECTIONS.load(SeqCst) > 0
}

/// Allows one capture, for as long as it lives.
pub(super) struct Permit(#[expect(dead_code, reason = "it counts until it is dropped")] Counted);

impl Permit {
    pub(super) fn new() -> Option<Self> {
        // Counting before looking, as `without_captures` does, lets at most one of the two go on.
        let permit = Self(Counted::new(&CAPTURES));
        (!is_capturing_unwelcome()).then_some(permit)
    }
}

/// Counts as one in a counter, for as long as it lives.
struct Counted(&'static AtomicUsize);

impl Counted {
    fn new(counter: &'static AtomicUsize) -> Self {
        counter.fetch_add(1, SeqCst);
        Self(counter)
    }
}

impl Drop for Counted {
    fn drop(&mut self) {
        self.0.fetch_sub(1, SeqCst);
    }
}
