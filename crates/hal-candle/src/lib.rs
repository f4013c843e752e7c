//! Records a [candle](candle_core) forward pass once, and replays it as a CUDA graph.
//!
//! A small model spends most of its time on the host, launching kernels. A replay is one launch,
//! with the same bits as its result.
//!
//! ```
//! use candle_core::{Device, Tensor};
//!
//! # fn main() -> candle_core::Result<()> {
//! let device = Device::cuda_if_available(0)?;
//! let weights = Tensor::new(&[[1f32, 2.], [3., 4.]], &device)?;
//! let x = Tensor::new(&[[0f32, 0.]], &device)?;
//! let mut forward = hal_candle::record(&device, [&x], move |[x]| x.matmul(&weights)?.relu())?;
//!
//! let output = forward.call([&Tensor::new(&[[1f32, 1.]], &device)?])?;
//! assert_eq!(output.to_vec2::<f32>()?, [[4., 6.]]);
//! # Ok(()) }
//! ```
//!
//! Recording needs the feature `cuda`. On any other device the same program runs eagerly.
//!
//! - [`record`] makes a [`Recording`]. [`Options`] adds state, more shapes and a choice of queue.
//! - [`var_builder`] loads weights at the speed of the bus.
//! - With `cuda`, `to_buffer` and `BorrowedTensor` share memory with [`hal_core`]'s buffers.
//!
//! # When the closure runs
//!
//! | | on CUDA | elsewhere |
//! |---|---|---|
//! | recording a shape | twice, on a thread of its own: eagerly, and then to be captured | once |
//! | a call with a recorded shape | not at all | once |
//! | [`Recording::check`] | once | twice |
//!
//! So a call repeats only what the closure does *to tensors*. What it does on the host, such as
//! counting or branching, is frozen as it was when it was captured, and so are its random numbers.
//! Whatever varies must be an input, or [state](Options::state) that is updated in place.
//! [`Recording::check`] finds what was frozen by mistake.
//!
//! A tensor that the closure uses must live as long as the recording. Moving it in does that,
//! unless something later replaces it: in a shared cell, or when the closure sees another shape.

mod call;
mod check;
mod forward;
mod options;
mod outputs;
mod recording;
mod tensors;
mod weights;

#[cfg_attr(not(feature = "cuda"), path = "no_cuda.rs")]
mod cuda;

#[cfg(doctest)]
#[doc = include_str!("../../../docs/candle.md")]
#[doc = include_str!("../../../crates/hal-candle/README.md")]
mod manual {}

pub use call::Call;
use candle_core::{Device, Result, Tensor};
#[cfg(feature = "cuda")]
pub use cuda::{BorrowedTensor, hal_device, to_buffer};
pub use hal_core;
pub use options::Options;
pub use outputs::Outputs;
pub use recording::Recording;
pub use weights::var_builder;

/// Records `forward` for inputs of the shapes and types of `inputs`, which it is run on once.
///
/// # Errors
///
/// As for [`Options::record`].
pub fn record<const N: usize, O: Outputs>(
    device: &Device,
    inputs: [&Tensor; N],
    forward: impl FnMut([&Tensor; N]) -> Result<O> + Send + 'static,
) -> Result<Recording<N, O>> {
    Options::new().record(device, inputs, forward)
}
