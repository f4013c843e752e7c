//! What candle's own kernels write, according to their PTX.

use std::sync::{LazyLock, OnceLock};

use candle_core::CudaDevice;
use candle_core::cuda::kernels::{self, Module};
use cuda_hal::image::Image;
use cuda_hal::sys::CUfunction;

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

/// Whether `function` may store through each of its parameters, if it is one of candle's own.
pub(super) fn stores(
    device: &CudaDevice,
    name: &str,
    function: CUfunction,
) -> Option<&'static [bool]> {
    let entry = ENTRIES.get(name)?;
    // A custom op may have the name of one of candle's.
    let candles = device.get_or_load_func(name, entry.module).ok()?;
    (candles.cu_function().cast() == function).then_some(())?;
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
