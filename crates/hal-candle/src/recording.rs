//! A closure kept together with its graphs.

use std::fmt;
use std::future::{Future, IntoFuture};
use std::marker::PhantomData;
use std::pin::Pin;

use candle_core::{Device, Error, Result, Tensor};
use hal_core::Timepoint;

use crate::{Counters, Graphs, Outputs, cuda};

/// Keeps `forward` with a [`Graphs`] of its own. It does not run it, and `inputs` only gives the
/// number of its inputs.
///
/// # Errors
///
/// As for [`Graphs::new`].
pub fn record<const N: usize, O: Outputs>(
    device: &Device,
    inputs: [&Tensor; N],
    forward: impl FnMut([&Tensor; N]) -> Result<O> + Send + 'static,
) -> Result<Recording<N, O>> {
    _ = inputs;
    let graphs = Graphs::new(device)?;
    Ok(Recording { forward: Box::new(forward), graphs, device: device.clone() })
}

/// A closure of `N` tensors and its [`Graphs`], from [`record`].
pub struct Recording<const N: usize, O> {
    forward: Box<Forward<N, O>>,
    graphs: Graphs,
    device: Device,
}

type Forward<const N: usize, O> = dyn FnMut([&Tensor; N]) -> Result<O> + Send;

impl<const N: usize, O: Outputs> Recording<N, O> {
    /// [Runs](Graphs::run) the closure on `inputs`, and returns copies of its results: contiguous
    /// tensors with no gradients, which no later call overwrites.
    ///
    /// # Errors
    ///
    /// As for [`Graphs::run`].
    pub fn call(&mut self, inputs: [&Tensor; N]) -> Result<O> {
        self.graphs.run(|| {
            let results = (self.forward)(inputs)?.into_tensors();
            let copies = results.iter().map(|result| result.detach().force_contiguous());
            copies.collect::<Result<_>>().map(O::from_tensors)
        })
    }

    /// A [`call`](Self::call) whose end on the GPU can be awaited.
    ///
    /// ```
    /// # use candle_core::{Device, Tensor};
    /// # fn main() -> candle_core::Result<()> { pollster::block_on(async {
    /// # let device = Device::cuda_if_available(0)?;
    /// let x = Tensor::new(3f32, &device)?;
    /// let mut square = hal_candle::record(&device, [&x], |[x]| x.sqr())?;
    /// assert_eq!(square.send([&x])?.await?.to_scalar::<f32>()?, 9.);
    /// # Ok(()) }) }
    /// ```
    ///
    /// # Errors
    ///
    /// As for [`Graphs::run`].
    pub fn send(&mut self, inputs: [&Tensor; N]) -> Result<Call<'_, O>> {
        let outputs = self.call(inputs)?.into_tensors();
        let end = cuda::end_of_stream(&self.device)?;
        Ok(Call { outputs, end, device: &self.device, kind: PhantomData })
    }

    /// As [`Graphs::counters`].
    pub fn counters(&self) -> Counters {
        self.graphs.counters()
    }
}

impl<const N: usize, O> fmt::Debug for Recording<N, O> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Recording").field(&self.graphs).finish()
    }
}

/// A call that is on its way, from [`Recording::send`]. Take its [`outputs`](Self::outputs), or
/// `.await` them, on any thread.
pub struct Call<'a, O> {
    outputs: Vec<Tensor>,
    /// `None` on a device that is not CUDA.
    end: Option<Timepoint>,
    device: &'a Device,
    kind: PhantomData<fn() -> O>,
}

impl<O: Outputs> Call<'_, O> {
    /// Its results, which this thread's later work follows. It does not wait for the GPU.
    ///
    /// # Errors
    ///
    /// The GPU has failed by now.
    pub fn outputs(self) -> Result<O> {
        self.end.iter().try_for_each(|end| cuda::follow(self.device, end))?;
        Ok(O::from_tensors(self.outputs))
    }
}

/// Gives the [`outputs`](Call::outputs) once they are written, on any executor.
impl<'a, O: Outputs> IntoFuture for Call<'a, O> {
    type Output = Result<O>;
    type IntoFuture = Pin<Box<dyn Future<Output = Result<O>> + Send + 'a>>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(async move {
            if let Some(end) = self.end {
                end.await.map_err(Error::wrap)?;
            }
            Ok(O::from_tensors(self.outputs))
        })
    }
}

impl<O> fmt::Debug for Call<'_, O> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Call").finish_non_exhaustive()
    }
}
