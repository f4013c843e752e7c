//! The device option `faults=name`: a one-thread kernel before and after each command counts it in
//! and out of a word of pinned memory, which the host can still read once the context is dead.

use std::collections::HashMap;
use std::ffi::c_void;
use std::sync::{Arc, Mutex};

use cuda_driver_sys::CUfunction;
use hal_core::Result;
use hal_core::backend::Command;

use super::executable::{Function, Module};
use crate::driver::fault::lock;
use crate::driver::{Context, Owned, get};

/// How many different names can be told apart. Later ones share the first word.
const WORDS: usize = 1 << 16;

/// The device option `faults`.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Faults {
    Fast,
    Name,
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
        let weak = Arc::downgrade(&counters);
        context
            .fault_clues()
            .running
            .get_or_init(|| Box::new(move || Some(weak.upgrade()?.running())));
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
