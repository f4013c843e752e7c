//! Ctrl-C and `kill`: the first lets files be completed, and a second ends the process at once.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;
use std::{io, process, thread};

use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::{flag, low_level};

/// A handler may do no more than set a flag, and Windows has no way to wait for one.
const POLL_INTERVAL: Duration = Duration::from_millis(50);

static DEFERRED: Mutex<()> = Mutex::new(());

/// On a signal, runs `clean_up` on another thread, and then dies of that signal.
pub(crate) fn handle(clean_up: impl FnOnce() + Send + 'static) -> io::Result<()> {
    let is_dying = Arc::new(AtomicBool::new(false));
    let received = Arc::new(AtomicUsize::new(0));
    for signal in [SIGINT, SIGTERM] {
        flag::register_conditional_default(signal, is_dying.clone())?;
        flag::register(signal, is_dying.clone())?;
        flag::register_usize(signal, received.clone(), signal as usize)?;
    }
    let watch = move || {
        while received.load(Ordering::SeqCst) == 0 {
            thread::sleep(POLL_INTERVAL);
        }
        let _for_good = defer();
        clean_up();
        let _ = low_level::emulate_default_handler(received.load(Ordering::SeqCst) as i32);
        process::abort()
    };
    thread::Builder::new().name("interrupt".into()).spawn(watch).map(drop)
}

/// Holds a first signal back until the result is dropped. If one is being handled, never returns.
pub(crate) fn defer() -> impl Sized {
    DEFERRED.lock().unwrap_or_else(PoisonError::into_inner)
}
