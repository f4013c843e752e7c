//! One unit of code for the driver to load, and the kernels found in it.

use std::ffi::c_void;
use std::fmt;

use hal_core::{ParamUse, Result, SourceLocation, ensure, error};

use super::{Format, Symbols, cubin, fatbin, ptx};

/// Threads per workgroup on every CUDA device, in all and along z.
const MAX_THREADS: u32 = 1024;
const MAX_THREADS_Z: u32 = 64;

/// PTX, a cubin or a fatbin.
#[derive(Debug)]
pub(crate) struct Module {
    pub(crate) code: Code,
    /// What `code` was before its kernels got [marks](super::Image::with_marks).
    pub(crate) unmarked: Option<Code>,
    /// For explaining a failed load. A fatbin may load although its PTX is too new for the driver.
    pub(crate) ptx_version: Option<(u32, u32)>,
    pub(crate) architectures: Vec<String>,
    /// Also for explaining a failed load, since the driver does provide a few of those functions.
    pub(crate) calls_device_runtime: bool,
    pub(crate) symbols: Symbols,
}

impl Module {
    pub(super) fn read(bytes: &[u8]) -> Result<(Self, Vec<Entry>)> {
        let (code, contents) = match Format::of(bytes)? {
            Format::Ptx => (Code::new(&ptx::for_driver(bytes)), ptx::read(bytes)?),
            Format::Cubin => (Code::new(bytes), cubin::read(bytes)?),
            Format::Fatbin => {
                let bytes = fatbin::separate(bytes)?;
                (Code::new(&bytes), fatbin::read(&bytes)?)
            }
            other => return Err(error!(InvalidArgument, "expected code, found an {other}")),
        };
        let Contents { entries, architectures, ptx_version, calls_device_runtime, symbols } =
            contents;
        Ok((
            Self {
                code,
                unmarked: None,
                ptx_version,
                architectures,
                calls_device_runtime,
                symbols,
            },
            entries,
        ))
    }

    /// Its text, if it is PTX.
    pub(super) fn ptx(&self) -> Option<&[u8]> {
        let code = self.code.as_bytes();
        ptx::is_ptx(code).then(|| ptx::text(code))
    }
}

/// Code as the driver wants it: aligned to 8 bytes and followed by a NUL.
pub(crate) struct Code(Box<[u64]>);

impl Code {
    pub(super) fn new(bytes: &[u8]) -> Self {
        let mut words = vec![0u64; bytes.len() / 8 + 1];
        bytemuck::cast_slice_mut(&mut words)[..bytes.len()].copy_from_slice(bytes);
        Self(words.into())
    }

    /// The `image` argument of `cuModuleLoadDataEx`.
    pub(crate) fn as_ptr(&self) -> *const c_void {
        self.0.as_ptr().cast()
    }

    pub(super) fn as_bytes(&self) -> &[u8] {
        bytemuck::cast_slice(&self.0)
    }
}

impl fmt::Debug for Code {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} bytes of code", size_of_val(&*self.0))
    }
}

/// What the reader of a format finds in the code.
#[derive(Default)]
pub(super) struct Contents {
    pub(super) entries: Vec<Entry>,
    pub(super) architectures: Vec<String>,
    pub(super) ptx_version: Option<(u32, u32)>,
    pub(super) calls_device_runtime: bool,
    pub(super) symbols: Symbols,
}

/// Whether a function that the code calls but does not define is one of `libcudadevrt`'s.
pub(super) fn is_device_runtime(function: &[u8]) -> bool {
    function.starts_with(b"__cudaCDP") || function.starts_with(b"cuda")
}

/// What a kernel's code shows that it needs of a launch. It may need more.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Needs {
    pub(crate) shared_memory: SharedMemoryUse,
    pub(crate) grid_barrier: bool,
    pub(crate) tensor_cores: bool,
    /// It was rewritten to wait for its predecessors, and so always launches early.
    pub(crate) early_launch: bool,
    /// The driver takes its grid as a count of clusters, since it has `__block_size__`.
    pub(crate) grid_in_clusters: bool,
    /// It takes an address and a mark to store there, after its own parameters.
    pub(crate) mark: bool,
}

/// A kernel's use of dynamic shared memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum SharedMemoryUse {
    #[default]
    None,
    Possible,
    /// Every launch writes to shared memory, which is the dynamic kind unless it has some static.
    Always,
}

/// A kernel as it was compiled.
#[derive(Default)]
pub(super) struct Entry {
    pub(super) symbol: String,
    /// In bytes, or `None` if the code does not tell.
    pub(super) param_sizes: Option<Vec<u32>>,
    /// Empty unless it is PTX.
    pub(super) param_uses: Vec<ParamUse>,
    /// The only workgroup size that it runs with.
    pub(super) required_threads: Option<[u32; 3]>,
    /// A workgroup may have any shape with no more threads than this one.
    pub(super) max_threads: Option<[u32; 3]>,
    pub(super) cluster: Option<[u32; 3]>,
    pub(super) needs: Needs,
    /// Where its code begins, if it was compiled with line information.
    pub(super) location: Option<SourceLocation>,
}

impl Entry {
    /// Refuses a size with which the kernel could not be launched on any device.
    pub(super) fn check_workgroup_size(&self, size: [u32; 3]) -> Result<()> {
        let threads = |size: [u32; 3]| size.into_iter().fold(1, u32::saturating_mul);
        let subject = format_args!("kernel {:?} has workgroup size {size:?}", self.symbol);
        ensure!(threads(size) > 0, InvalidArgument, "{subject}, with a zero on some axis");
        ensure!(
            threads(size) <= MAX_THREADS && size[2] <= MAX_THREADS_Z,
            OutOfRange,
            "{subject}, but CUDA allows {MAX_THREADS} threads in all and {MAX_THREADS_Z} along z"
        );
        if let Some(required) = self.required_threads {
            ensure!(size == required, InvalidArgument, "{subject}, but requires {required:?}");
        }
        if let Some(most) = self.max_threads.map(threads) {
            ensure!(
                threads(size) <= most,
                InvalidArgument,
                "{subject}, but was compiled for at most {most} threads"
            );
        }
        Ok(())
    }
}
