//! Running a closure with its launches deferred.

use std::fmt;

use candle_core::{Device, Result};

use crate::counters::{Counters, OrEager};
use crate::cuda::Deferral;

/// Runs closures of candle code faster, by launching their kernels as cached CUDA graphs.
///
/// ```
/// use candle_core::{Device, Tensor};
///
/// # fn main() -> candle_core::Result<()> {
/// let device = Device::cuda_if_available(0)?;
/// let mut graphs = hal_candle::Graphs::new(&device)?;
/// let mut history = Tensor::new(&[1f32], &device)?;
/// for _ in 0..3 {
///     history = graphs.run(|| Tensor::cat(&[&history, &history.sum_keepdim(0)?], 0))?;
/// }
/// assert_eq!(history.to_vec1::<f32>()?, [1., 1., 2., 4.]);
/// # Ok(()) }
/// ```
///
/// One serves any number of models and shapes, and may move between threads. Threads that run at
/// the same time need one each. Dropping it waits for its work.
pub struct Graphs {
    deferral: OrEager<Deferral>,
    eager_runs: u64,
}

impl Graphs {
    /// Prepares to run closures on `device`. Where their calls cannot be deferred, as on the CPU,
    /// they will simply be called, and [`counters`](Self::counters) says why.
    ///
    /// # Errors
    ///
    /// The GPU has failed, or has no room.
    pub fn new(device: &Device) -> Result<Self> {
        let deferral = match device {
            Device::Cuda(device) => Deferral::new(device)?,
            _ => Err("the device is not a CUDA device"),
        };
        Ok(Self { deferral, eager_runs: 0 })
    }

    /// Calls `closure` once, on this thread, and gives the result that it gives in plain candle.
    ///
    /// It does not wait for the GPU. When it returns, even by a panic, all of the closure's work is
    /// on this thread's stream, as eager work would be.
    ///
    /// # Errors
    ///
    /// That of `closure`, or of a launch that was deferred. Or another library did what cannot be
    /// deferred, and then later closures run eagerly: see [`eagerly`](crate::eagerly).
    pub fn run<T>(&mut self, closure: impl FnOnce() -> Result<T>) -> Result<T> {
        match &mut self.deferral {
            Ok(deferral) => deferral.run(closure),
            Err(_) => {
                self.eager_runs += 1;
                closure()
            }
        }
    }

    /// How much was patched, built or run eagerly, and why.
    pub fn counters(&self) -> Counters {
        match &self.deferral {
            Ok(deferral) => deferral.counters(),
            Err(reason) => {
                Counters { eager: [(*reason, self.eager_runs)].into(), ..Counters::default() }
            }
        }
    }
}

impl fmt::Debug for Graphs {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Graphs").field(&self.counters()).finish()
    }
}

/// Calls `closure` with nothing deferred, after launching what this thread has deferred so far.
///
/// Inside [`Graphs::run`], put it around a library that cannot work under a stream capture and that
/// hal-candle does not know: a shared library that waits for the GPU, copies from pageable memory
/// or uses the legacy stream. Elsewhere it changes nothing.
pub fn eagerly<T>(closure: impl FnOnce() -> T) -> T {
    crate::cuda::eagerly(closure)
}
