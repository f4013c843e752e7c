//! A call that has been started.

use std::fmt;
use std::future::{Future, IntoFuture};
use std::marker::PhantomData;
use std::pin::Pin;

use candle_core::{Result, Tensor};

use crate::Outputs;
use crate::cuda::Sent;

/// A call that runs beside other work, from [`Recording::send`](crate::Recording::send).
///
/// Take its [`outputs`](Self::outputs), or `.await` them. Until then, or until it is dropped, eager
/// work is not ordered after it, and must leave alone the state that it updates.
#[must_use = "dropping a call orders later work after it"]
pub struct Call<'a, O> {
    progress: Progress<'a>,
    outputs: PhantomData<fn() -> O>,
}

pub(crate) enum Progress<'a> {
    RanEagerly(Vec<Tensor>),
    Sent(Sent<'a>),
}

impl<'a, O: Outputs> Call<'a, O> {
    pub(crate) fn new(progress: Progress<'a>) -> Self {
        Self { progress, outputs: PhantomData }
    }

    /// Its results, which this thread's later eager work follows. It does not wait for the GPU.
    ///
    /// # Errors
    ///
    /// The replay has failed by now, or there is no memory for the results.
    pub fn outputs(self) -> Result<O> {
        Ok(O::from_tensors(match self.progress {
            Progress::RanEagerly(outputs) => outputs,
            Progress::Sent(sent) => sent.outputs()?,
        }))
    }
}

/// Gives the [`outputs`](Call::outputs) once they are written, on any executor.
impl<'a, O: Outputs> IntoFuture for Call<'a, O> {
    type Output = Result<O>;
    type IntoFuture = Pin<Box<dyn Future<Output = Result<O>> + Send + 'a>>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(async move {
            match self.progress {
                Progress::RanEagerly(outputs) => Ok(O::from_tensors(outputs)),
                Progress::Sent(sent) => sent.written_outputs().await.map(O::from_tensors),
            }
        })
    }
}

impl<O> fmt::Debug for Call<'_, O> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Call").finish_non_exhaustive()
    }
}
