//! Values that come back from the device.

use std::fmt;
use std::pin::Pin;

use crate::{Result, Timepoint};

/// What a submission will bring back to the host. Block on it, or `.await` it on any executor.
///
/// ```
/// let device = cpu_hal::open("cpu")?;
/// let token = device.queue(0).download::<u32>(&device.upload(&[7u32])?).send()?;
/// token.timepoint().wait_timeout(std::time::Duration::from_secs(10))?;
/// assert_eq!(token.wait()?, [7]);
/// # Ok::<(), hal_core::Error>(())
/// ```
#[must_use = "the work runs anyway, but its result is lost"]
pub struct Readback<T> {
    done: Timepoint,
    /// Quick, once `done` is reached.
    read: Box<dyn FnOnce() -> Result<T> + Send>,
}

impl<T> Readback<T> {
    pub(super) fn new(done: Timepoint, read: impl FnOnce() -> Result<T> + Send + 'static) -> Self {
        Self { done, read: Box::new(read) }
    }

    /// The end of the submission, for other work to follow or to wait for with a timeout.
    pub fn timepoint(&self) -> &Timepoint {
        &self.done
    }

    /// Blocks until the value is there.
    ///
    /// # Errors
    ///
    /// The submission's, if that failed.
    pub fn wait(self) -> Result<T> {
        self.done.wait()?;
        (self.read)()
    }
}

impl<T: 'static> IntoFuture for Readback<T> {
    type Output = Result<T>;
    type IntoFuture = Pin<Box<dyn Future<Output = Result<T>> + Send>>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(async move {
            self.done.await?;
            (self.read)()
        })
    }
}

impl<T> fmt::Debug for Readback<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Readback").field(&self.done).finish()
    }
}
