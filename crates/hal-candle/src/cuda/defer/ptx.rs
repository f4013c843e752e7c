//! What candle's own kernels write, according to their PTX.

use std::ffi::{CStr, c_char, c_int};
use std::sync::{LazyLock, Mutex, MutexGuard, OnceLock, PoisonError};

use candle_core::cuda::kernels::{self, Module};
use cuda_hal::image::Image;
use cuda_hal::sys::CUfunction;

use super::driver::SUCCESS;
use super::stand_ins::next;
use crate::plan::Map;

/// candle's own kernels. They reach memory only through their parameters.
static MODULES: [Module; kernels::ALL_IDS.len()] = [
    kernels::AFFINE,
    kernels::BINARY,
    kernels::CAST,
    kernels::CONV,
    kernels::FILL,
    kernels::INDEXING,
    kernels::REDUCE,
    kernels::SORT,
    kernels::TERNARY,
    kernels::UNARY,
    kernels::QUANTIZED,
];

const ENTRY: &str = ".entry ";

/// The kernels of those, by name.
static ENTRIES: LazyLock<Map<&str, Entry>> = LazyLock::new(|| {
    let entries = MODULES.iter().flat_map(|module| {
        module.ptx().split(ENTRY).skip(1).filter_map(move |text| {
            Some((text.split_once('(')?.0, Entry { module, text, stores: OnceLock::new() }))
        })
    });
    entries.collect()
});

struct Entry {
    module: &'static Module,
    /// From its name on.
    text: &'static str,
    stores: OnceLock<Option<Vec<bool>>>,
}

/// Each loaded copy of those: its handle, and its index. Asking candle would take a lock that it
/// holds while it unloads a module, which waits for the lists.
static LOADED: Mutex<Vec<(usize, usize)>> = Mutex::new(Vec::new());

fn loaded() -> MutexGuard<'static, Vec<(usize, usize)>> {
    LOADED.lock().unwrap_or_else(PoisonError::into_inner)
}

/// # Safety
///
/// `image` is what the module was loaded from: PTX, or a binary, whose header has a zero.
pub(super) unsafe fn note_loaded(handle: usize, image: *const c_char) {
    // SAFETY: both kinds have a zero.
    let text = unsafe { CStr::from_ptr(image) }.to_bytes();
    let module = MODULES.iter().find(|module| module.ptx().as_bytes() == text);
    loaded().extend(module.map(|module| (handle, module.index())));
}

pub(super) fn note_unloaded(handle: usize) {
    loaded().retain(|(it, _)| *it != handle);
}

/// Whether `function` may store through each of its parameters, if it is one of candle's own.
///
/// # Safety
///
/// `function` is loaded.
pub(super) unsafe fn stores(name: &str, function: CUfunction) -> Option<&'static [bool]> {
    let entry = ENTRIES.get(name)?;
    // A custom op may have the name of one of candle's.
    let (module_of, mut module) = (next!(cuFuncGetModule(&mut usize, CUfunction) -> c_int)?, 0);
    // SAFETY: the caller vouches for the function.
    let is_found = unsafe { module_of(&mut module, function) } == SUCCESS;
    (is_found && loaded().contains(&(module, entry.module.index()))).then_some(())?;
    entry.stores.get_or_init(|| entry.read()).as_deref()
}

impl Entry {
    /// It reads this kernel alone, since a module has megabytes.
    fn read(&self) -> Option<Vec<bool>> {
        let (header, _) = self.module.ptx().split_once(ENTRY)?;
        let image = Image::parse([header, ENTRY, self.text].concat().as_bytes()).ok()?;
        Some(image.kernels().next()?.param_uses.iter().map(|it| !it.is_read_only()).collect())
    }
}
