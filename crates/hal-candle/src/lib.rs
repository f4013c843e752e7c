//! Makes unmodified [candle](candle_core) models faster on CUDA, with the same bits as their result.
//!
//! A model at a small batch spends most of its time on the host, in the driver and in cuBLAS.
//! [`Graphs::run`] calls the model as usual, but only lists its launches. Every few dozen, it finds
//! the CUDA graph that has the same kernels, patches the arguments that changed, and launches that.
//! Nothing is frozen, so the closure may borrow, mutate, upload, read back and change its shapes.
//!
//! ```
//! use candle_core::{Device, Tensor};
//!
//! # fn main() -> candle_core::Result<()> {
//! let device = Device::cuda_if_available(0)?;
//! let weights = Tensor::new(&[[1f32, 2.], [3., 4.]], &device)?;
//! let x = Tensor::new(&[[1f32, 1.]], &device)?;
//!
//! let mut graphs = hal_candle::Graphs::new(&device)?;
//! let output = graphs.run(|| x.matmul(&weights)?.relu())?;
//! assert_eq!(output.to_vec2::<f32>()?, [[4., 6.]]);
//! # Ok(()) }
//! ```
//!
//! That takes the feature `cuda`, and Linux. Anywhere else the closure is simply called.
//!
//! - [`record`] keeps a closure together with its graphs, and makes its calls awaitable.
//! - [`var_builder`] loads weights at the speed of the bus.
//! - With `cuda`, `to_buffer` and `BorrowedTensor` share memory with [`hal_core`]'s buffers.

mod counters;
mod graphs;
mod outputs;
mod recording;
mod weights;

#[cfg_attr(not(feature = "cuda"), path = "no_cuda.rs")]
mod cuda;
#[cfg(any(feature = "cuda", test))]
#[cfg_attr(not(feature = "cuda"), allow(dead_code, unused_imports, reason = "only tests use it"))]
mod plan;

#[cfg(doctest)]
#[doc = include_str!("../../../docs/candle.md")]
#[doc = include_str!("../../../crates/hal-candle/README.md")]
mod manual {}

pub use counters::Counters;
#[cfg(feature = "cuda")]
pub use cuda::{BorrowedTensor, hal_device, to_buffer};
pub use graphs::{Graphs, eagerly};
pub use hal_core;
pub use outputs::Outputs;
pub use recording::{Call, Recording, record};
pub use weights::var_builder;
