//! The user's closure, without its types.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use candle_core::{Device, Result, Tensor, bail};

use crate::tensors::copies;
use crate::{Outputs, cuda};

/// Clones share the closure, so that a capture can run it on another thread.
#[derive(Clone)]
pub(crate) struct Forward(Arc<Mutex<Shared>>);

struct Shared {
    closure: Box<Closure>,
    is_forbidden: bool,
}

type Closure = dyn FnMut(&[Tensor]) -> Result<Vec<Tensor>> + Send;

impl Forward {
    pub(crate) fn new<const N: usize, O: Outputs>(
        mut closure: impl FnMut([&Tensor; N]) -> Result<O> + Send + 'static,
    ) -> Self {
        let closure = Box::new(move |inputs: &[Tensor]| {
            closure(std::array::from_fn(|index| &inputs[index])).map(O::into_tensors)
        });
        Self(Arc::new(Mutex::new(Shared { closure, is_forbidden: false })))
    }

    pub(crate) fn run(&self, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        let mut shared = self.lock();
        if shared.is_forbidden {
            bail!(
                "the closure may have kept a tensor from a failed capture, so it cannot run again"
            );
        }
        (shared.closure)(inputs)
    }

    /// Refuses later runs, since it may hold a tensor that has no memory.
    #[cfg(feature = "cuda")]
    pub(crate) fn forbid(&self) {
        self.lock().is_forbidden = true;
    }

    /// Drops a forbidden closure now, and with it the error of freeing a tensor that has no memory.
    pub(crate) fn release(&self, device: &Device) {
        let mut shared = self.lock();
        if shared.is_forbidden {
            shared.closure = Box::new(|_| Ok(Vec::new()));
            cuda::forget_failed_frees(device);
        }
    }

    fn lock(&self) -> MutexGuard<'_, Shared> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Runs it with a replay's meaning: it cannot change the caller's inputs, and no output shares
    /// memory with state that a later run overwrites.
    pub(crate) fn run_on_copies(&self, inputs: &[&Tensor]) -> Result<Vec<Tensor>> {
        copies(&self.run(&copies(inputs.iter().copied())?)?)
    }
}
