//! A recorded closure: checking its inputs, and finding the replay for their shapes.

use std::fmt;
use std::marker::PhantomData;

use candle_core::{DType, Device, Result, Shape, Tensor, bail};

use crate::call::Progress;
use crate::cuda::{Capturer, Replay};
use crate::forward::Forward;
use crate::tensors::{copies, preserving};
use crate::{Call, Options, Outputs, check};

/// A closure of `N` tensors that is replayed instead of run, from [`record`](crate::record).
///
/// It runs one call at a time. To serve several at once, record the same model several times.
/// Dropping it waits for its last call.
pub struct Recording<const N: usize, O> {
    /// Least recently used first. They use the tensors of the next two.
    variants: Vec<Variant<N>>,
    forward: Forward,
    /// `None` on a device that is not CUDA.
    capturer: Option<Capturer>,
    types: [DType; N],
    device: Device,
    options: Options,
    outputs: PhantomData<fn() -> O>,
}

/// The recording for one set of shapes.
struct Variant<const N: usize> {
    shapes: [Shape; N],
    /// `None` on a device that is not CUDA.
    replay: Option<Replay>,
}

impl<const N: usize, O: Outputs> Recording<N, O> {
    pub(crate) fn new(
        options: Options,
        device: &Device,
        inputs: [&Tensor; N],
        forward: impl FnMut([&Tensor; N]) -> Result<O> + Send + 'static,
    ) -> Result<Self> {
        let name = &options.name;
        if options.shapes == Some(0) {
            bail!("{name:?} must keep at least one shape");
        }
        for (index, state) in options.state.iter().enumerate() {
            if !state.is_contiguous() || !state.device().same_device(device) {
                bail!("state {index} of {name:?} must be contiguous, and on {device:?}");
            }
        }
        let mut recording = Self {
            variants: Vec::new(),
            forward: Forward::new(forward),
            capturer: device.is_cuda().then(|| Capturer::new(device, &options)).transpose()?,
            types: inputs.map(Tensor::dtype),
            device: device.clone(),
            options,
            outputs: PhantomData,
        };
        recording.prepare(inputs).map(|()| recording)
    }

    /// Replays it on `inputs`, without waiting for the GPU.
    ///
    /// It follows this thread's earlier eager work, and later work follows it. The results are new,
    /// contiguous tensors with no gradients.
    ///
    /// # Errors
    ///
    /// An input's type, shape or device is not what was recorded, and nothing ran; or as for
    /// [`Options::record`], if it records a new shape. The closure may then have updated its state
    /// once, which [`prepare`](Self::prepare) would have undone.
    pub fn call(&mut self, inputs: [&Tensor; N]) -> Result<O> {
        self.send(inputs)?.outputs()
    }

    /// Starts a [`call`](Self::call) that later work does not follow yet, so that recordings on
    /// different queues run at once.
    ///
    /// ```
    /// # use candle_core::{Device, Tensor};
    /// # fn main() -> candle_core::Result<()> { pollster::block_on(async {
    /// # let device = Device::cuda_if_available(0)?;
    /// let x = Tensor::new(3f32, &device)?;
    /// let mut square = hal_candle::record(&device, [&x], |[x]| x.sqr())?;
    /// let mut negate = hal_candle::record(&device, [&x], |[x]| x.neg())?;
    ///
    /// let (squared, negated) = (square.send([&x])?, negate.send([&x])?);
    /// assert_eq!((squared.await? + negated.await?)?.to_scalar::<f32>()?, 6.);
    /// # Ok(()) }) }
    /// ```
    ///
    /// # Errors
    ///
    /// As for [`call`](Self::call).
    pub fn send(&mut self, inputs: [&Tensor; N]) -> Result<Call<'_, O>> {
        if !self.select(inputs)? {
            self.follow_replays()?;
            // The run that recording needs serves as the call, so that state is updated only once.
            return Ok(Call::new(Progress::RanEagerly(self.add_variant(inputs)?)));
        }
        Ok(Call::new(match self.variants.last_mut().and_then(|it| it.replay.as_mut()) {
            Some(replay) => Progress::Sent(replay.send(&inputs)?),
            None => Progress::RanEagerly(self.forward.run_on_copies(&inputs)?),
        }))
    }

    /// Records the shapes of `inputs` now, if they are new, rather than at their first call.
    ///
    /// # Errors
    ///
    /// As for [`call`](Self::call).
    pub fn prepare(&mut self, inputs: [&Tensor; N]) -> Result<()> {
        self.follow_replays()?;
        if !self.select(inputs)? {
            preserving(&self.options.state.clone(), || self.add_variant(inputs))?;
        }
        Ok(())
    }

    /// Checks that a replay on `inputs` gives the same bits as the closure does, in its outputs and
    /// its [state](Options::state). Other inputs than those it was recorded with tell the most.
    ///
    /// # Errors
    ///
    /// They differ; or as for [`call`](Self::call).
    pub fn check(&mut self, inputs: [&Tensor; N]) -> Result<()> {
        self.prepare(inputs)?;
        let state = self.options.state.clone();
        let outcome = |outputs| Ok(check::Outcome { outputs, state: copies(&state)? });
        let eager = preserving(&state, || outcome(self.forward.run_on_copies(&inputs)?))?;
        let replayed = preserving(&state, || outcome(self.call(inputs)?.into_tensors()))?;
        check::compare(&self.options.name, &eager, &replayed)
    }

    /// Orders this thread's eager work, on the state above all, after every call so far.
    fn follow_replays(&mut self) -> Result<()> {
        self.variants.iter_mut().flat_map(|it| &mut it.replay).try_for_each(Replay::follow)
    }

    /// Makes the variant for `inputs` the last one. It is false if that has yet to be recorded.
    fn select(&mut self, inputs: [&Tensor; N]) -> Result<bool> {
        let only = self.variants.first().filter(|_| self.options.shapes.is_none());
        for (index, input) in inputs.into_iter().enumerate() {
            self.check_input(index, input, only.map(|variant| &variant.shapes[index]))?;
        }
        let fits = |it: &Variant<N>| it.shapes.each_ref() == inputs.map(Tensor::shape);
        let found = self.variants.iter().rposition(fits);
        Ok(found.inspect(|&index| self.variants[index..].rotate_left(1)).is_some())
    }

    fn check_input(&self, index: usize, input: &Tensor, shape: Option<&Shape>) -> Result<()> {
        let fault = if !input.device().same_device(&self.device) {
            format!("is on {:?}, not on {:?}", input.device(), self.device)
        } else if input.dtype() != self.types[index] {
            format!("has type {:?}, but was recorded with {:?}", input.dtype(), self.types[index])
        } else if let Some(shape) = shape.filter(|shape| *shape != input.shape()) {
            format!(
                "has shape {:?}, but was recorded with {shape:?}: pad it, or allow more with \
                 `Options::shapes`",
                input.shape()
            )
        } else {
            return Ok(());
        };
        let label = self.options.input_names.get(index).map(|name| format!(" ({name:?})"));
        bail!("input {index}{} of {:?} {fault}", label.unwrap_or_default(), self.options.name)
    }

    /// Records the shapes of `inputs`, and returns the outputs of the one eager run that it takes.
    fn add_variant(&mut self, inputs: [&Tensor; N]) -> Result<Vec<Tensor>> {
        let record = |capturer: &Capturer| capturer.record(&self.forward, &inputs);
        let mut replay = self.capturer.as_ref().map(record).transpose()?;
        let outputs = match &mut replay {
            Some(replay) => replay.outputs()?,
            None => self.forward.run_on_copies(&inputs)?,
        };
        self.device.synchronize()?; // They may be awaited on another thread.
        if Some(self.variants.len()) == self.options.shapes {
            self.variants.remove(0);
        }
        self.variants.push(Variant { shapes: inputs.map(|input| input.shape().clone()), replay });
        Ok(outputs)
    }

    /// The inputs' shapes in each recording that it keeps, least recently used first.
    pub fn shapes(&self) -> impl Iterator<Item = &[Shape; N]> {
        self.variants.iter().map(|variant| &variant.shapes)
    }
}

impl<const N: usize, O> Drop for Recording<N, O> {
    fn drop(&mut self) {
        self.variants.clear();
        self.forward.release(&self.device);
    }
}

impl<const N: usize, O: Outputs> fmt::Debug for Recording<N, O> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let shapes: Vec<_> = self.shapes().collect();
        f.debug_tuple("Recording").field(&self.options.name).field(&shapes).finish()
    }
}
