//! The handle for a group of ranks.

use std::fmt;
use std::sync::Arc;

use crate::memory::Allocation;
use crate::{Device, Result, backend};

/// One rank's end of a group of devices that run [collectives](crate::Collective) together.
///
/// Channels come from the crate that carries the data, such as `nccl-channel` or `cpu-hal`.
///
/// ```
/// # fn main() -> hal_core::Result<()> {
/// let devices = [cpu_hal::open("cpu")?, cpu_hal::open("cpu")?];
/// let channels = cpu_hal::channels(&devices)?; // or from nccl-channel
/// assert_eq!(channels[1].rank(), 1);
/// assert_eq!(channels[1].count(), 2);
/// # Ok(()) }
/// ```
#[doc(alias("communicator", "ncclComm_t"))]
#[derive(Clone)]
pub struct Channel {
    pub(crate) backend: Arc<dyn backend::Channel>,
    /// What its submissions claim, so that they run one at a time.
    pub(crate) order: Arc<Allocation>,
    pub(crate) device: Device,
}

impl Channel {
    pub(crate) fn new(device: &Device, backend: Arc<dyn backend::Channel>) -> Self {
        let order = if backend.is_independent() {
            Allocation::token(device)
        } else {
            device.collective_order()
        };
        Self { backend, order, device: device.clone() }
    }

    /// This rank's position in the group.
    pub fn rank(&self) -> u32 {
        self.backend.rank()
    }

    /// How many ranks the group has.
    pub fn count(&self) -> u32 {
        self.backend.count()
    }

    /// The device on which this rank's collectives run.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// Divides the group. Every rank must call this, and it returns once they all have.
    ///
    /// Ranks of one `color` form a new group, ordered by `key` and then by their rank here. A rank
    /// with no colour gets no channel.
    ///
    /// # Errors
    ///
    /// The backend's, as when a rank has gone or does not come in time.
    #[doc(alias = "ncclCommSplit")]
    pub fn split(&self, color: Option<u32>, key: i32) -> Result<Option<Channel>> {
        let child = self.backend.split(color, key)?;
        Ok(child.map(|child| Self::new(&self.device, child)))
    }
}

impl fmt::Debug for Channel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Channel").field("rank", &self.rank()).field("count", &self.count()).finish()
    }
}
