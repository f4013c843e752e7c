//! What every test is given, and the checks that tests share.

use std::fmt::Debug;
use std::panic::Location;
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use hal_core::{
    Buffer, Device, Error, ErrorKind, Executable, Kernel, MemoryKind, Queue, Result, Timepoint,
};

use crate::Suite;
use crate::recording::{Recording, Style};

pub(crate) const KINDS: [MemoryKind; 3] =
    [MemoryKind::Device, MemoryKind::Pinned, MemoryKind::Managed];

/// One test's device, and the style in which it records.
pub(crate) struct Cx {
    pub(crate) suite: Arc<Suite>,
    pub(crate) device: Device,
    pub(crate) style: Style,
}

pub(crate) type Outcome<T = ()> = Result<T, Stop>;

/// Why a test ended early without panicking.
pub(crate) enum Stop {
    Failed(String),
    Skipped(String),
}

impl<E: Into<Error>> From<E> for Stop {
    #[track_caller]
    fn from(error: E) -> Self {
        Self::Failed(format!("{}: {:?}", Location::caller(), error.into()))
    }
}

impl Cx {
    pub(crate) fn new(suite: Arc<Suite>, style: Style) -> Result<Self> {
        Ok(Self { device: suite.driver.open(&suite.uri)?, suite, style })
    }

    /// Another open of the device, with more URI `options`.
    pub(crate) fn reopen(&self, options: &str) -> Result<Self> {
        let Suite { driver, uri, .. } = &*self.suite;
        let separator = if uri.contains('?') { '&' } else { '?' };
        let device = driver.open(&format!("{uri}{separator}{options}"))?;
        Ok(Self { suite: self.suite.clone(), device, style: self.style })
    }

    pub(crate) fn peer(&self) -> Result<Device> {
        self.suite.peer.0.open(&self.suite.peer.1)
    }

    /// The kinds of memory that the device has: some systems cannot share managed memory.
    pub(crate) fn kinds(&self) -> Result<Vec<MemoryKind>> {
        // On a device of its own, whose statistics no test reads.
        let managed = self.suite.driver.open(&self.suite.uri)?.allocate_in(MemoryKind::Managed, 1);
        let is_lacking = managed.is_err_and(|error| error.kind() == ErrorKind::Unsupported);
        Ok(KINDS.into_iter().filter(|&kind| kind != MemoryKind::Managed || !is_lacking).collect())
    }

    pub(crate) fn queue(&self, index: usize) -> Queue {
        self.device.queue(index)
    }

    pub(crate) fn record(&self) -> Recording {
        Recording::new(&self.device, self.style)
    }

    pub(crate) fn executable(&self) -> Outcome<Executable> {
        let missing = || Stop::Skipped("the backend supplies no kernels".into());
        Ok(self.suite.kernels.as_ref().ok_or_else(missing)?(&self.device)?)
    }

    pub(crate) fn kernel(&self, name: &str) -> Outcome<Kernel> {
        match kernel(&self.executable()?, name) {
            Err(error) if error.kind() == ErrorKind::NotFound => {
                Err(Stop::Skipped(format!("the backend supplies no kernel `{name}`")))
            }
            kernel => Ok(kernel?),
        }
    }

    /// Skips the test unless the device has `feature`, which a `use_of_it` must then be refused for.
    pub(crate) fn require<T: Debug>(
        &self,
        is_there: bool,
        feature: &str,
        use_of_it: impl FnOnce() -> Result<T>,
    ) -> Outcome {
        if !is_there {
            assert_refused(use_of_it(), ErrorKind::Unsupported, &[feature]);
            return Err(Stop::Skipped(format!("the device lacks the feature `{feature}`")));
        }
        Ok(())
    }

    /// A buffer of `count` random words, and those words.
    pub(crate) fn random(&self, count: usize) -> Result<(Buffer, Vec<u32>)> {
        let words = random_words(count);
        Ok((self.device.upload(&words)?, words))
    }

    /// Waits for the queues, and checks that the test's buffers have all been released.
    pub(crate) fn check_nothing_leaked(&self) -> Outcome {
        for queue in 0..self.device.queue_count() {
            self.queue(queue).barrier().send()?.wait()?;
        }
        let is_free = |kind| self.device.memory_stats(kind).used == 0;
        eventually("every buffer is released", || KINDS.into_iter().all(is_free));
        Ok(())
    }
}

/// The kernel `name`, ready to dispatch.
pub(crate) fn kernel(executable: &Executable, name: &str) -> Result<Kernel> {
    let kernel = executable.kernel(name)?;
    match kernel.info().workgroup_size {
        Some(_) => Ok(kernel),
        None => kernel.with_workgroup_size([64, 1, 1]),
    }
}

/// The count in an environment variable.
pub(crate) fn setting(name: &str, default: u64) -> u64 {
    let parse = |text: String| text.parse().unwrap_or_else(|why| panic!("{name}={text}: {why}"));
    std::env::var(name).map_or(default, parse)
}

/// Words that differ from call to call, and are the same on every run of a test.
pub(crate) fn random_words(count: usize) -> Vec<u32> {
    thread_local!(static RNG: std::cell::RefCell<fastrand::Rng> = fastrand::Rng::with_seed(1).into());
    RNG.with_borrow_mut(|rng| (0..count).map(|_| rng.u32(1..)).collect())
}

pub(crate) fn random_bytes(len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(random_words(1)[0].into()).fill(&mut bytes);
    bytes
}

/// What the kernel `mix` leaves in `b`.
pub(crate) fn mixed(a: &[u32], b: &[u32], k: u32) -> Vec<u32> {
    a.iter().zip(b).map(|(a, b)| b.wrapping_mul(k).wrapping_add(*a)).collect()
}

/// An error that the HAL never makes by itself.
pub(crate) fn injected() -> Error {
    Error::new(ErrorKind::Aborted, "injected by the test").with_native(42, "INJECTED")
}

/// Says where two slices first differ, if they do.
pub(crate) fn difference<T: PartialEq + Debug>(actual: &[T], expected: &[T]) -> Option<String> {
    if actual == expected {
        return None;
    }
    let index = actual.iter().zip(expected).take_while(|(a, b)| a == b).count();
    let (len, actual, expected) = (expected.len(), actual.get(index), expected.get(index));
    Some(format!("item {index} of {len} is {actual:x?}, not {expected:x?}"))
}

#[track_caller]
pub(crate) fn assert_holds<T: hal_core::Pod + PartialEq + Debug>(buffer: &Buffer, expected: &[T]) {
    let actual = buffer.download().expect("the buffer downloads");
    assert_eq!(difference(&actual, expected), None);
}

/// Asserts an error of `kind` whose message has all of `parts`.
#[track_caller]
pub(crate) fn assert_refused<T: Debug>(result: Result<T>, kind: ErrorKind, parts: &[&str]) {
    let error = result.expect_err("it should be refused");
    assert_eq!(error.kind(), kind, "{error}");
    for part in parts {
        assert!(error.to_string().contains(part), "{part:?} is not in: {error}");
    }
}

/// Asserts that `point` stays unreached for long enough that ready work would have finished.
#[track_caller]
pub(crate) fn assert_pending(point: &Timepoint) {
    assert_refused(point.wait_timeout(Duration::from_millis(5)), ErrorKind::DeadlineExceeded, &[]);
}

/// Asserts that another thread makes `condition` true.
#[track_caller]
pub(crate) fn eventually(what: &str, mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < Duration::from_secs(5), "gave up waiting until {what}");
        thread::sleep(Duration::from_micros(200));
    }
}

/// Runs `work(0..count)` on that many threads, and gives the first error.
pub(crate) fn in_parallel<E: Send>(
    count: usize,
    work: impl Fn(usize) -> Result<(), E> + Sync,
) -> Result<(), E> {
    thread::scope(|scope| {
        let work = &work;
        let threads: Vec<_> = (0..count).map(|index| scope.spawn(move || work(index))).collect();
        threads.into_iter().try_for_each(|thread| {
            thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        })
    })
}
