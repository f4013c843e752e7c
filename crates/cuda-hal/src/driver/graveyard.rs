//! Destroying graphs with conditional nodes only while the GPU is idle.
//!
//! `cuGraphExecDestroy` of such a graph waits for every kernel in the context, and blocks every other
//! thread's launches meanwhile.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use super::lock;

/// With this many graphs waiting, no more are built, and the host decides loops and branches.
///
/// It is small because a new one also waits for every kernel when the driver needs room for more of
/// them. On driver 580 that is at the 14th that is alive at once, and then at about every 21st.
const MAX_WAITING: usize = 8;
/// A bit of [`Graveyard::busy`].
const DESTROYING: usize = 1 << (usize::BITS - 1);

#[derive(Default)]
pub(crate) struct Graveyard {
    /// How many submissions the context's streams may be running.
    busy: AtomicUsize,
    /// Locked while one is destroyed.
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    waiting: Vec<Box<dyn Send>>,
    has_thread: bool,
}

impl Graveyard {
    /// Notes work that is about to be launched. It waits for a destruction that has begun, which
    /// would otherwise wait for this work.
    pub(crate) fn work_begins(&self) {
        if self.busy.fetch_add(1, SeqCst) & DESTROYING != 0 {
            drop(lock(&self.state));
        }
    }

    pub(crate) fn work_ends(&self) {
        self.busy.fetch_sub(1, SeqCst);
    }

    pub(crate) fn is_full(&self) -> bool {
        lock(&self.state).waiting.len() >= MAX_WAITING
    }

    /// Drops `handles` now if the GPU is idle, and otherwise once it is.
    pub(crate) fn bury(self: &Arc<Self>, handles: impl Send + 'static) {
        let mut state = lock(&self.state);
        state.waiting.push(Box::new(handles));
        if !self.destroy_one(&mut state) && !state.has_thread {
            let graveyard = self.clone();
            let builder = thread::Builder::new().name("cuda-graveyard".into());
            state.has_thread = builder.spawn(move || graveyard.keep_trying()).is_ok();
        }
    }

    /// Drops all that is waiting, busy or not.
    pub(crate) fn empty(&self) {
        lock(&self.state).waiting.clear();
    }

    fn keep_trying(&self) {
        loop {
            let mut state = lock(&self.state);
            state.has_thread = !state.waiting.is_empty();
            if !state.has_thread {
                return;
            }
            let pause = if self.destroy_one(&mut state) { 50 } else { 1000 };
            drop(state);
            thread::sleep(Duration::from_micros(pause));
        }
    }

    fn destroy_one(&self, state: &mut State) -> bool {
        let is_idle = self.busy.compare_exchange(0, DESTROYING, SeqCst, SeqCst).is_ok();
        if is_idle {
            drop(state.waiting.pop());
            self.busy.fetch_sub(DESTROYING, SeqCst);
        }
        is_idle
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc::{self, RecvTimeoutError};

    use super::*;

    #[test]
    fn nothing_is_destroyed_until_all_work_has_ended() {
        let graveyard = Arc::<Graveyard>::default();
        let (graph, destroyed) = mpsc::channel::<()>();
        graveyard.work_begins();
        graveyard.work_begins();
        (0..MAX_WAITING).for_each(|_| graveyard.bury(graph.clone()));
        drop(graph);
        graveyard.work_ends();
        assert_eq!(
            destroyed.recv_timeout(Duration::from_millis(20)),
            Err(RecvTimeoutError::Timeout)
        );
        assert!(graveyard.is_full());
        graveyard.work_ends();
        assert_eq!(
            destroyed.recv_timeout(Duration::from_secs(60)),
            Err(RecvTimeoutError::Disconnected)
        );
    }
}
