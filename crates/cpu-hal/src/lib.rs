//! The CPU backend of [`hal_core`]: asynchronous queues, and workgroups spread over a thread pool.
//!
//! ```
//! # fn main() -> hal_core::Result<()> {
//! let device = cpu_hal::open("cpu")?;
//! let scale = cpu_hal::kernel(&device, "scale", |group| {
//!     let (factor, items) = (group.value::<f32>(0)?, group.buffer::<f32>(1)?);
//!     items[group.index()].update(|item| item * factor);
//!     Ok(())
//! })?;
//!
//! let (queue, items) = (device.queue(0), device.upload(&[1.0f32, 2.0, 3.0])?);
//! // SAFETY: each workgroup touches only its own item.
//! unsafe { queue.dispatch(&scale, 3, hal_core::args![2.0f32, items]) }.send()?.wait()?;
//! assert_eq!(items.download::<f32>()?, [2.0, 4.0, 6.0]);
//! # Ok(()) }
//! ```
//!
//! - **Kernels** are closures ([`kernel`], [`executable`]) or, on x86-64 and arm64 Linux, the ELF
//!   libraries of iree-compile's `llvm-cpu` backend, from
//!   [`load_trusted`](hal_core::Device::load_trusted).
//! - **A queue is a thread** that runs commands in program order, and stops a submission at the
//!   first that fails. The device stays usable.
//! - **Limits** on grids and workgroups are CUDA's, so a program that runs here fits there.
//! - **Collectives** run between the devices of one process: see [`channels`].

mod channel;
mod closure;
mod device;
#[cfg(all(target_os = "linux", any(target_arch = "x86_64", target_arch = "aarch64")))]
mod elf;
#[cfg(not(all(target_os = "linux", any(target_arch = "x86_64", target_arch = "aarch64"))))]
#[path = "elf/unsupported.rs"]
mod elf;
mod execute;
mod launch;
#[cfg(target_os = "linux")]
mod mapped;
mod memory;
mod stream;
mod transfer;
mod workers;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use channel::{channels, channels_with_timeout};
pub use closure::{Function, Workgroup, executable, kernel};
pub use execute::NativeOp;
pub use hal_core::RecordNative;
use hal_core::{Device, Driver, Result};

/// The driver named `cpu`, for a [`Registry`](hal_core::Registry).
pub fn driver() -> Driver {
    hal_core::backend::new_driver(device::CpuDriver)
}

/// Opens `cpu` or `cpu://0`. Each call makes a device of its own.
///
/// Besides the options of [`Driver::open`], `threads` (1 to 1,024; by default one per processor) is
/// how many threads share a dispatch: `cpu?threads=4`.
///
/// ```
/// let device = cpu_hal::open("cpu?threads=2")?;
/// assert_eq!(device.info().compute_units, 2);
/// # Ok::<(), hal_core::Error>(())
/// ```
///
/// # Errors
///
/// Those of [`Driver::open`].
pub fn open(uri: &str) -> Result<Device> {
    driver().open(uri)
}

/// Ignores poisoning, since no user code runs under this crate's locks.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
