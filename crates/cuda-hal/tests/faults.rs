//! The backend against a fake driver that fails on demand, and that shows the graphs it is given.
//!
//! The fake runs nothing, so these tests say nothing of whether CUDA works: `gpu.rs` does.

mod faults {
    pub(crate) mod fake;
    pub(crate) mod graphs;
    pub(crate) mod injection;
    pub(crate) mod loading;
    pub(crate) mod machines;
    pub(crate) mod memory;
    pub(crate) mod profile;
    pub(crate) mod table;
}

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Mutex, Once, PoisonError, mpsc};
use std::time::{Duration, Instant};
use std::{panic, thread};

use faults::fake::{Fault, PUSHED, State, state};
use hal_core::{Device, Kernel, Result};

/// Far longer than anything here takes, short of hanging.
const PATIENCE: Duration = Duration::from_secs(30);

/// Runs `test` against a fresh fake. Then checks that no thread panicked or hung, that no handle
/// was misused or leaked, and returns the fake's last state with the test's result.
fn with_fake<T: Send + 'static>(
    fault: Option<Fault>,
    test: impl FnOnce() -> T + Send + 'static,
) -> (T, State) {
    static TURN: Mutex<()> = Mutex::new(());
    let _turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
    let panics_before = panics();
    *state() = State::new(fault);

    let (done, result) = mpsc::channel();
    thread::spawn(move || done.send((test(), PUSHED.get())));
    let result = result.recv_timeout(PATIENCE);
    // The last job may close its device from another thread, just after it has signalled.
    let start = Instant::now();
    while result.is_ok() && !state().live.is_empty() && start.elapsed() < PATIENCE {
        thread::yield_now();
    }

    let fake = std::mem::replace(&mut *state(), State::new(None));
    let case = format!("{fault:?} in {:?}", fake.failed);
    let (result, pushed) = result.unwrap_or_else(|why| panic!("{case}: the test {why}"));
    let leaked: Vec<_> = fake.live.values().map(|object| object.kind).collect();
    assert_eq!(leaked, [], "{case}: handles leaked");
    assert_eq!(fake.misuses, [""; 0], "{case}");
    assert_eq!(pushed, 0, "{case}: the context was left current");
    assert_eq!(panics(), panics_before, "{case}: a thread panicked");
    (result, fake)
}

/// How many panics there have been on the library's own threads, which no test joins.
fn panics() -> usize {
    static PANICS: AtomicUsize = AtomicUsize::new(0);
    static HOOK: Once = Once::new();
    HOOK.call_once(|| {
        let report = panic::take_hook();
        panic::set_hook(Box::new(move |panic| {
            let is_ours = thread::current().name().is_some_and(|name| name.starts_with("hal-"));
            PANICS.fetch_add(is_ours.into(), Ordering::Relaxed);
            report(panic);
        }));
    });
    PANICS.load(Ordering::Relaxed)
}

/// Opens `uri` on a fake that lacks the `absent` symbols.
fn open(uri: &str, absent: &[&str]) -> Result<Device> {
    // SAFETY: the fake keeps the driver's contracts on every pointer that the host follows.
    unsafe { cuda_hal::driver_with(faults::table::api(absent).unwrap()) }.open(uri)
}

/// A kernel that takes a buffer and a `u32`.
fn step(device: &Device) -> Result<Kernel> {
    let executable = device.load(include_bytes!("fixtures/basics.ptx"))?;
    executable.kernel("step")?.with_workgroup_size([1, 1, 1])
}
