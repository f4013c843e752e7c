//! NCCL collectives for `cuda-hal`, in streams and in graphs.
//!
//! ```no_run
//! use hal_core::{Collective, ElementType, Reduction};
//!
//! // The same program runs alone, or under mpirun, torchrun or srun.
//! let device = cuda_hal::open(&nccl_channel::Job::from_env()?.device_uri()?)?;
//! let channel = nccl_channel::connect(&device)?;
//!
//! let x = device.upload(&[1.0f32; 4])?;
//! let mut rec = device.record();
//! rec.collective(&channel, Collective::all_reduce(Reduction::Sum, ElementType::F32, &x, &x))?;
//! device.queue(0).submit(&rec.finish()?).send()?.wait()?;
//! assert_eq!(x.download::<f32>()?, [channel.count() as f32; 4]);
//! # Ok::<(), hal_core::Error>(())
//! ```
//!
//! This crate only makes [`Channel`]s; see [`hal_core::Collective`] for what runs on them, and
//! [`Connector`] for timeouts and other ways to connect. NCCL 2.22 or later is loaded at run time:
//! `libnccl.so.2`, or the file that the variable `CUDA_HAL_NCCL` names.
//!
//! # Waiting and failure
//!
//! NCCL connects ranks when it first needs to, so the first submission of each kind of collective
//! may wait on the host for the other ranks to submit theirs.
//!
//! No wait is endless. When NCCL reports an error, or a channel makes no
//! [progress](Connector::progress_timeout), the channel is aborted: its submissions fail, now and
//! later, and the device stays usable.

mod channel;
mod communicator;
mod connector;
mod enqueue;
mod id;
mod job;
mod nccl;
mod rendezvous;
mod watchdog;

pub use connector::Connector;
use hal_core::{Channel, Device, Result};
pub use id::UniqueId;
pub use job::Job;

/// Connects the processes of this [`Job`], one rank each, with the [`Connector`]'s defaults.
///
/// A process that no launcher started gets a channel of one rank.
///
/// # Errors
///
/// Those of [`Connector::connect`].
#[doc(alias = "ncclCommInitRank", alias = "communicator")]
pub fn connect(device: &Device) -> Result<Channel> {
    Connector::new().connect(device)
}
