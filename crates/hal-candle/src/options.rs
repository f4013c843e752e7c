//! The choices that a recording is made with.

use candle_core::{Device, Result, Tensor};
use hal_core::Queue;

use crate::{Outputs, Recording};

/// Makes a [`Recording`] that needs more than [`record`](crate::record) gives.
///
/// ```
/// use candle_core::{DType, Device, Tensor};
///
/// # fn main() -> candle_core::Result<()> {
/// let device = Device::cuda_if_available(0)?;
/// let total = Tensor::zeros(1, DType::F32, &device)?;
/// let options = hal_candle::Options::new().state([&total]).shapes(8);
/// let mut add = options.record(&device, [&Tensor::new(&[9f32], &device)?], move |[x]| {
///     total.slice_set(&(&total + x.sum_keepdim(0)?)?, 0, 0)?;
///     Ok(total.clone())
/// })?;
///
/// assert_eq!(add.call([&Tensor::new(&[1f32], &device)?])?.to_vec1::<f32>()?, [1.]);
/// assert_eq!(add.call([&Tensor::new(&[2f32, 3.], &device)?])?.to_vec1::<f32>()?, [6.]);
/// # Ok(()) }
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Options {
    pub(crate) name: String,
    pub(crate) input_names: Vec<String>,
    pub(crate) state: Vec<Tensor>,
    /// `None` if only the first shapes are allowed.
    pub(crate) shapes: Option<usize>,
    #[cfg_attr(not(feature = "cuda"), expect(dead_code))]
    pub(crate) queue: Option<Queue>,
    #[cfg_attr(not(feature = "cuda"), expect(dead_code))]
    pub(crate) has_stream_alone: bool,
}

impl Options {
    /// The defaults: no state, one shape for each input, and any queue.
    pub fn new() -> Self {
        Self {
            name: "forward".into(),
            input_names: Vec::new(),
            state: Vec::new(),
            shapes: None,
            queue: None,
            has_stream_alone: false,
        }
    }

    /// What errors and traces call the recording.
    pub fn name(self, name: impl Into<String>) -> Self {
        Self { name: name.into(), ..self }
    }

    /// What errors call the inputs, besides their positions.
    pub fn input_names(self, names: impl IntoIterator<Item: Into<String>>) -> Self {
        Self { input_names: names.into_iter().map(Into::into).collect(), ..self }
    }

    /// Declares contiguous tensors that the closure updates in place, such as a cache.
    ///
    /// Recording and [checking](Recording::check) run the closure, and then put these back as they
    /// were, which takes room for a copy. State that is not declared is updated by those runs too.
    pub fn state<'a>(mut self, tensors: impl IntoIterator<Item = &'a Tensor>) -> Self {
        self.state.extend(tensors.into_iter().cloned());
        self
    }

    /// Lets a call with new shapes record again, and keeps the `limit` most lately used recordings.
    ///
    /// Such a call is several times slower than an eager one, so pad inputs to a few sizes.
    pub fn shapes(self, limit: usize) -> Self {
        Self { shapes: Some(limit), ..self }
    }

    /// The queue that replays run on. By default, recordings take the queues of one device in turn.
    ///
    /// Recordings on different queues can run at once. Those on one queue share the memory of their
    /// intermediate tensors. A device that is not CUDA ignores this.
    pub fn queue(self, queue: &Queue) -> Self {
        Self { queue: Some(queue.clone()), ..self }
    }

    /// Allows a device from `Device::new_cuda_with_stream`, whose one stream all threads share.
    ///
    /// # Safety
    ///
    /// - No other thread uses the device or drops its tensors while a shape is recorded. That work
    ///   would become part of the recording instead of running.
    pub unsafe fn with_stream_alone(self) -> Self {
        Self { has_stream_alone: true, ..self }
    }

    /// Records `forward` for inputs of the shapes and types of `inputs`, which it is run on once.
    ///
    /// # Errors
    ///
    /// Whatever `forward` returns; or an input or state is not on `device`. On CUDA it is also an
    /// error, which says what to change, if the closure:
    ///
    /// - reads a tensor back or synchronizes;
    /// - uploads more than 4 KiB, or other data or shapes on each run;
    /// - keeps a tensor that it made, which is then not valid, or drops an older one;
    /// - multiplies by a quantized tensor through candle's shared scratch memory.
    pub fn record<const N: usize, O: Outputs>(
        self,
        device: &Device,
        inputs: [&Tensor; N],
        forward: impl FnMut([&Tensor; N]) -> Result<O> + Send + 'static,
    ) -> Result<Recording<N, O>> {
        let recording = Recording::new(self, device, inputs, forward);
        recording.inspect_err(|_| crate::cuda::forget_failed_frees(device))
    }
}

impl Default for Options {
    fn default() -> Self {
        Self::new()
    }
}
