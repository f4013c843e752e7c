//! Saying what is known about a fault, of which the driver gives only a code.
//!
//! Two things can be known. A launch may have looked wrong without being sure to fail, and left a
//! *doubt*. And under `faults=name`, a one-thread kernel before and after each command counts it in
//! and out of a word of pinned memory, which the host can still read once the context is dead.

use std::collections::{HashMap, VecDeque};
use std::ffi::c_void;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError, Weak};

use cuda_driver_sys::CUfunction;
use hal_core::backend::Command;
use hal_core::{Error, ErrorKind, Result};

use crate::driver::{Context, Owned, get};
use crate::executable::{Function, Module};

const UNUSABLE: &str = "and is unusable until the process restarts";
/// The latest doubts are kept, and no more than an error has room for.
const DOUBTS: usize = 4;
/// How many different names can be told apart. Later ones share the first word.
const WORDS: usize = 1 << 16;

/// The device option `faults`.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Faults {
    Fast,
    Name,
}

/// What one context has seen that could explain a fault.
#[derive(Default)]
pub(crate) struct Witness {
    doubts: Mutex<VecDeque<Doubt>>,
    /// Weak, since the counters hold the context.
    counters: OnceLock<Weak<Counters>>,
    /// The one error of a dead context.
    explained: OnceLock<Error>,
}

/// Why a kernel that was launched may fault.
#[derive(PartialEq)]
pub(crate) struct Doubt {
    pub(crate) kernel: String,
    pub(crate) reason: &'static str,
}

impl Witness {
    pub(crate) fn note(&self, doubt: Doubt) {
        let mut doubts = lock(&self.doubts);
        doubts.retain(|known| *known != doubt);
        doubts.push_front(doubt);
        doubts.truncate(DOUBTS);
    }

    /// The error of a dead context, with what is known of its cause. Other errors pass through.
    #[cold]
    pub(crate) fn explain(&self, error: Error) -> Error {
        if error.kind() != ErrorKind::DeviceLost {
            return error;
        }
        let running = self.counters.get().and_then(Weak::upgrade).map(|it| it.running());
        let place = match running.as_deref() {
            None => String::new(),
            Some([]) => " outside this device's kernels".into(),
            Some(names) => format!(" in {}", names.join(" or ")),
        };
        let mut notes = Vec::new();
        for Doubt { kernel, reason } in &*lock(&self.doubts) {
            let kernel = format!("kernel {kernel:?}");
            if running.as_ref().is_none_or(|names| names.contains(&kernel)) {
                notes.push(format!("{kernel} {reason}"));
            }
        }
        if running.is_none() {
            notes.push("the device option `faults=name` tells which kernel faulted".into());
        }
        let notes =
            if notes.is_empty() { String::new() } else { format!(" ({})", notes.join("; ")) };
        let explain = || error.context(format_args!("the GPU faulted{place}, {UNUSABLE}{notes}"));
        self.explained.get_or_init(explain).clone()
    }
}

/// For each name of a kernel or native operation, how many of them are running.
pub(crate) struct Counters {
    /// `WORDS` of `u32`, at the same address for the host and the GPU.
    words: Owned<*mut c_void>,
    word_of_name: Mutex<HashMap<String, usize>>,
    enter: Function,
    leave: Function,
}

/// The launches that go before and after one command.
pub(crate) struct Markers {
    pub(crate) enter: Marker,
    pub(crate) leave: Marker,
}

/// A kernel for one thread, and its one argument.
#[derive(Clone, Copy)]
pub(crate) struct Marker {
    pub(crate) function: CUfunction,
    pub(crate) word: u64,
}

impl Counters {
    /// Makes the counters that will explain a fault of `context`.
    pub(crate) fn new(context: &Context) -> Result<Arc<Self>> {
        let ptx = concat!(include_str!("builtins/markers.ptx"), "\0");
        // SAFETY: it is NUL-terminated PTX.
        let module = Arc::new(unsafe { Module::load(context, ptx.as_ptr().cast()) }?);
        let api = context.api();
        // SAFETY: the memory is new, and has the length that is cleared.
        let words = context.with(|| unsafe {
            let raw: *mut c_void = get!(api, cuMemHostAlloc(WORDS * size_of::<u32>(), 0))?;
            raw.cast::<u32>().write_bytes(0, WORDS);
            Ok(Owned::new(context, raw, api.cuMemFreeHost))
        })?;
        let counters = Arc::new(Self {
            words,
            word_of_name: Mutex::new([("one of too many kernels to name".into(), 0)].into()),
            enter: module.function(c"enter")?,
            leave: module.function(c"leave")?,
        });
        context.witness().counters.get_or_init(|| Arc::downgrade(&counters));
        Ok(counters)
    }

    /// The markers for `command`, if it runs code of the user's.
    pub(crate) fn markers(&self, command: &Command<'_>) -> Option<Markers> {
        let name = match command {
            Command::Dispatch(dispatch) => format!("kernel {:?}", dispatch.name),
            Command::Native(native) => format!("operation {:?}", native.name),
            _ => return None,
        };
        let mut word_of_name = lock(&self.word_of_name);
        let index = match word_of_name.len() {
            WORDS => word_of_name.get(&name).copied().unwrap_or(0),
            next => *word_of_name.entry(name).or_insert(next),
        };
        let marker = |it: &Function| Marker { function: it.raw, word: self.word(index) as u64 };
        Some(Markers { enter: marker(&self.enter), leave: marker(&self.leave) })
    }

    fn running(&self) -> Vec<String> {
        let word_of_name = lock(&self.word_of_name);
        // SAFETY: every index is below `WORDS`, and a dead context writes no more.
        let is_running = |index| unsafe { self.word(index).read_volatile() } != 0;
        let running = word_of_name.iter().filter(|(_, index)| is_running(**index));
        let mut names: Vec<_> = running.map(|(name, _)| name.clone()).collect();
        names.sort();
        names
    }

    fn word(&self, index: usize) -> *const u32 {
        self.words.raw().cast::<u32>().wrapping_add(index)
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
