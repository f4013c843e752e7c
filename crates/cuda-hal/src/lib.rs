//! The CUDA backend of [`hal_core`]. It loads the driver at run time, so it builds anywhere.
//!
//! ```no_run
//! # fn main() -> Result<(), Box<dyn std::error::Error>> {
//! use hal_core::{In, InOut};
//!
//! let device = cuda_hal::open("cuda://0")?;
//! let saxpy = device.load(&std::fs::read("saxpy.ptx")?)?.kernel("saxpy")?;
//! // SAFETY: the kernel touches the first `n` elements of `x` and `y`, one in each thread.
//! let saxpy = unsafe {
//!     saxpy.with_workgroup_size(256)?.declare::<(f32, In<f32>, InOut<f32>, u32)>(|(_, x, y, n)| {
//!         x.require([n])?;
//!         y.require([n])?;
//!         Ok([n.div_ceil(256), 1, 1])
//!     })
//! }?;
//! let (x, y) = (device.array(&[1.0; 1024])?, device.array(&[2.0; 1024])?);
//!
//! let mut rec = device.record_reusable(); // becomes a CUDA graph
//! rec.launch(&saxpy, (3.0, &x, &y, 1024))?;
//! device.queue(0).submit(&rec.finish()?).send()?;
//! assert_eq!(y.download()?, [5.0; 1024]);
//! # Ok(()) }
//! ```
//!
//! # Devices
//!
//! `cuda` is the first GPU, `cuda://1` the second, and `cuda://GPU-<uuid>` or `cuda://MIG-<uuid>` one in
//! particular. These options come on top of [those of every driver](hal_core::Driver::open):
//!
//! | key | values | default | meaning |
//! |---|---|---|---|
//! | `mode` | `auto`, `graph`, `stream` | `auto` | how command buffers run |
//! | `lanes` | 1 to 8 | 4 | streams per queue over which independent commands spread, outside graphs |
//! | `stack_size` | bytes | the driver's, 1 KiB | each thread's stack, for kernels that recurse |
//! | `heap_size` | bytes | the driver's, 8 MiB | the heap of kernels that call `malloc` |
//! | `faults` | `fast`, `name` | `fast` | a fault names a kernel of PTX in any case. With `name` it names cubins and native operations exactly too, at the cost of a tiny kernel before each |
//!
//! The stack and the heap belong to the whole process, so opening a device only ever raises them.
//!
//! With `auto`, a reusable command buffer of two or more commands becomes a graph, and so does any with
//! a loop or a branch. It is built at the first submission to each queue. New buffers or values update
//! only the nodes that use them, and those that recur get a graph of their own. All else runs on streams,
//! since building a graph costs more than launching once. So does a command buffer with a
//! [`NativeOp::new`], whatever the mode.
//!
//! [`CommandBuffer::stats`](hal_core::CommandBuffer::stats) counts the builds. A graph is built again
//! if memory was released (by a trim, under `pools=off`, or with the last buffer of an import) that
//! it filled or copied other than by a kernel: in a native operation, or in a command of 1 MiB or
//! more. Such commands become kernels if that happens to a new graph.
//!
//! # Sharing the process
//!
//! A device uses its GPU's primary context from any thread, and leaves the caller's current context
//! as it was. See [`RecordNative`] and [`interop`] for working with other CUDA libraries.
//!
//! After a kernel faults, the driver keeps that context dead for the life of the process.

pub mod image;
pub mod interop;
#[cfg(feature = "triton")]
pub mod triton;

// Each folder imports only from those before it in docs/architecture.md.
mod device;
mod driver;
mod exec;
mod generated;
mod memory;
mod module;

pub use cuda_driver_sys as sys;
pub use driver::Context;
pub use exec::native::{NativeCall, NativeOp};
pub use hal_core::RecordNative;
use hal_core::{Device, Driver, Result, backend};
pub use interop::tensor_map::{Swizzle, TensorLayout, TensorMap};
pub use module::kernel::raw_function;

/// Opens the GPU at `uri`, such as `cuda` or `cuda://1?mode=stream`.
///
/// # Errors
///
/// `Unavailable` if there is no driver or no GPU, `NotFound` if `uri` names a GPU that is not there,
/// and those of [`Driver::open`].
pub fn open(uri: &str) -> Result<Device> {
    driver().open(uri)
}

/// The driver, for a [`Registry`](hal_core::Registry). It loads the CUDA library when first used:
/// the installed one, or the file that the variable `CUDA_HAL_DRIVER` names.
pub fn driver() -> Driver {
    backend::new_driver(device::discovery::Driver(None))
}

/// A driver over a function table that the caller loaded.
///
/// # Safety
///
/// Every entry of `api` behaves as the CUDA driver's function of that name does.
pub unsafe fn driver_with(api: sys::Api) -> Driver {
    backend::new_driver(device::discovery::Driver(Some(api.into())))
}
