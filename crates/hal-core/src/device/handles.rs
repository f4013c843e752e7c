//! Turning a backend's objects into the handles that users get, and back.

use std::any::Any;
use std::sync::Arc;

use crate::Result;
use crate::backend::{Channel, Device, Driver, Executable, Kernel};

/// Makes the handle for a driver.
pub fn new_driver(driver: impl Driver + 'static) -> crate::Driver {
    crate::Driver(Arc::new(driver))
}

/// Makes the handle for code that did not come from an image.
///
/// Its kernels must be of the type that `device`'s backend expects.
pub fn new_executable(
    device: &crate::Device,
    executable: impl Executable + 'static,
) -> Result<crate::Executable> {
    crate::Executable::uncached(device, Box::new(executable))
}

/// Makes the handle for a channel whose collectives run on `device`.
pub fn new_channel(device: &crate::Device, channel: Arc<dyn Channel>) -> crate::Channel {
    crate::Channel::new(device, channel)
}

/// The backend's own object behind `device`, if it is a `T`.
pub fn downcast_device<T: Device>(device: &crate::Device) -> Option<&T> {
    (device.backend() as &dyn Any).downcast_ref()
}

/// The backend's own object behind `kernel`, if it is a `T`.
pub fn downcast_kernel<T: Kernel>(kernel: &crate::Kernel) -> Option<&T> {
    (&*kernel.configured.backend as &dyn Any).downcast_ref()
}
