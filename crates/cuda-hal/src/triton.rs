//! Kernels from the files that Triton 3 writes: a cubin or PTX, and the JSON beside it.
//!
//! The kernel comes back with its threads, shared memory, clusters and hidden scratch arguments, and
//! takes the grid that Triton's own launcher does. Parameters that were `constexpr`, or specialized
//! to 1, are not passed.
//!
//! ```no_run
//! # fn main() -> hal_core::Result<()> {
//! # let device = cuda_hal::open("cuda")?;
//! use hal_core::{In, Out};
//!
//! let softmax = cuda_hal::triton::load(&device, "softmax.json")?;
//! // SAFETY: each program handles one row of up to 512 columns.
//! let softmax = unsafe {
//!     softmax.declare::<(In<f32>, Out<f32>, i32)>(|(x, out, columns)| {
//!         hal_core::ensure!((1..=512).contains(&columns), OutOfRange, "{columns} columns");
//!         out.require([x.len()])?;
//!         Ok([(x.len() / columns as usize) as u32, 1, 1])
//!     })
//! }?;
//! # Ok(()) }
//! ```
//!
//! Triton's JIT specializes a kernel for pointers and integers that are multiples of 16, and its JSON
//! does not say so. Declare such a pointer as `In<f32, 16>`, and check such an integer.

use std::fs;
use std::path::Path;

use hal_core::{Device, Error, Executable, Kernel, Result, ensure, error};
use serde::Deserialize;

const WARP: u32 = 32;

/// A version of Triton lacks the fields of what it does not do.
#[derive(Deserialize)]
struct Metadata {
    name: String,
    num_warps: u32,
    num_ctas: u32,
    shared: u32,
    /// Without it, clusters lie along x.
    cluster_dims: Option<[u32; 3]>,
    global_scratch_size: Option<usize>,
    profile_scratch_size: Option<usize>,
    #[serde(default)]
    launch_cooperative_grid: bool,
    #[serde(default)]
    launch_pdl: bool,
    #[serde(default)]
    instrumentation_mode: serde_json::Value,
}

/// Loads the kernel whose `.json`, `.cubin` or `.ptx` is at `path`. Given the JSON, it takes the
/// cubin if there is one.
///
/// # Errors
///
/// A file cannot be read; or those of [`Device::load`] and [`kernel`].
pub fn load(device: &Device, path: impl AsRef<Path>) -> Result<Kernel> {
    let path = path.as_ref();
    let (json, cubin) = (path.with_extension("json"), path.with_extension("cubin"));
    let code = match path == json {
        true if cubin.exists() => cubin,
        true => path.with_extension("ptx"),
        false => path.to_owned(),
    };
    let read = |path: &Path| fs::read(path).map_err(|it| Error::from(it).context(path.display()));
    let metadata = read(&json)?;
    let executable = device.load(&read(&code)?).map_err(|it| it.context(code.display()))?;
    kernel(&executable, &metadata).map_err(|it| it.context(json.display()))
}

/// The kernel of `executable` that Triton's `json` describes.
///
/// # Errors
///
/// `InvalidArgument` if that is not Triton's metadata, `NotFound` if it is another kernel's, and
/// `OutOfRange` if the kernel needs more than this GPU has.
pub fn kernel(executable: &Executable, json: &[u8]) -> Result<Kernel> {
    let metadata: Metadata = serde_json::from_slice(json).map_err(|cause| {
        error!(InvalidArgument, "it is not Triton's metadata for a kernel: {cause}")
    })?;
    ensure!(
        !metadata.instrumentation_mode.to_string().contains("gsan"),
        Unsupported,
        "it was compiled for Triton's sanitizer, which only Triton can launch"
    );
    let mut kernel = executable
        .kernel(&metadata.name)?
        .with_workgroup_size(metadata.num_warps.saturating_mul(WARP))?
        .with_shared_memory(metadata.shared)?;
    if metadata.num_ctas != 1 {
        let size = metadata.cluster_dims.unwrap_or([metadata.num_ctas, 1, 1]);
        kernel = kernel.with_cluster_size(size)?.with_grid_in_clusters()?;
    }
    if metadata.launch_cooperative_grid {
        kernel = kernel.with_cooperative_launch()?;
    }
    if metadata.launch_pdl {
        kernel = kernel.with_early_launch()?;
    }
    let last_first = [metadata.profile_scratch_size, metadata.global_scratch_size];
    last_first
        .into_iter()
        .flatten()
        .try_fold(kernel, |kernel, bytes| kernel.with_scratch_parameter(bytes))
}
