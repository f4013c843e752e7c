//! A compute layer for GPUs and CPUs: record work once, and submit it to queues.
//!
//! ```
//! # fn main() -> hal_core::Result<()> {
//! let device = cpu_hal::open("cpu")?; // or cuda_hal::open("cuda://0")
//! let input = device.upload(&[1u32, 2, 3, 4])?;
//! let output = device.allocate(32)?;
//!
//! let mut rec = device.record_reusable();
//! let x = rec.slot(16); // bound at each submit
//! rec.copy(x, &output.slice(..16)?)?;
//! rec.fill(&output.slice(16..)?, 9u32)?;
//! let step = rec.finish()?;
//!
//! device.queue(0).submit(&step).bind([&input]).send()?.wait()?;
//! assert_eq!(output.download::<u32>()?, [1, 2, 3, 4, 9, 9, 9, 9]);
//! # Ok(()) }
//! ```
//!
//! | in CUDA | here |
//! |---|---|
//! | context | [`Device`] |
//! | stream | [`Queue`] |
//! | graph | a [`CommandBuffer`] from [`Device::record_reusable`] |
//! | launch | [`Recorder::launch`] of a [declared](Kernel::declare) kernel, or [`Recorder::dispatch`] |
//! | thread block | workgroup |
//! | event | [`Timepoint`] |
//! | module, function | [`Executable`], [`Kernel`] |
//!
//! # Rules
//!
//! - **Handles** ([`Device`], [`Queue`], [`Buffer`], [`Executable`], [`Kernel`], [`CommandBuffer`],
//!   [`Semaphore`], [`Channel`]) are `Clone + Send + Sync` and may be dropped in any order. Work in
//!   flight keeps alive what it uses.
//! - **Only foreign code and foreign memory are `unsafe`**: declaring or dispatching a kernel, and imports.
//! - **Validation is always on**, and as early as the facts are known: when a command is
//!   [recorded](Recorder), else when it is [sent](Submission::send). A refused call changes
//!   nothing.
//! - **Work appears to run in the order it was recorded and sent**, on any queue. Whatever shares no
//!   written bytes overlaps.
//! - **Queue operations do not wait for the device.** Each returns a [`Timepoint`], which can be
//!   waited for, awaited, or given to another submission on any queue of any device.
//! - **Failure spreads.** Whatever waits for failed work, or reads its output, fails with the same [`Error`].
//!
//! [`semantics`] has all the rules. To write a backend, see [`backend`]. To see where the time goes, see [`trace`].

// Marks the items that need a feature or a system.
#![cfg_attr(docsrs, feature(doc_cfg))]

pub mod backend;
#[cfg(feature = "dlpack")]
pub mod dlpack;
#[cfg(doc)]
#[doc = include_str!("semantics.md")]
pub mod semantics {}
pub mod trace;

// Each folder imports only from those before it in docs/architecture.md, and `Device`.
mod device;
mod info;
mod ir;
mod memory;
#[cfg(doctest)]
mod misuse;
mod program;
mod queue;
mod record;
mod schedule;
mod util;

pub use backend::stats::CommandStats;
pub use bytemuck::Pod;
pub use device::{Contents, Device, Driver, Registry, Shutdown};
#[cfg(unix)]
pub use info::Permission;
pub use info::{
    DeviceInfo, ElementInfo, ElementType, Failure, Features, KernelInfo, LabelledMemory, Limits,
    MemoryHolders, MemoryKind, MemoryStats, Occupancy, Param, ParamUse, Priority, QueueOptions,
    QueueSnapshot, Reduction, ScalarKind, Snapshot, SourceLocation, SubmissionSnapshot,
};
pub use ir::Order;
pub use memory::{Array, ArraySlot, AsBuffer, Buffer, Holds, Mapping, Operand, Slot};
pub use program::{Dimensions, Executable, Kernel};
pub use queue::{HostBuffer, Queue, Readback, Submission};
pub use record::signature::{self, GridOnly, In, InOut, Out};
pub use record::{
    Arg, AsArg, AsGrid, Channel, Collective, CommandBuffer, Count, RecordNative, Recorder, Struct,
    TypedKernel, Variable, uses,
};
pub use schedule::{Completion, Semaphore, Timepoint, Wait};
pub use util::drop_errors::take_drop_errors;
pub use util::error::{Error, ErrorKind, Result};
