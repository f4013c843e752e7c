//! Finding and opening devices.

use std::fmt;
use std::sync::Arc;

use super::Options;
use crate::backend::{self, Uri};
use crate::{Device, DeviceInfo, Result, ensure, error};

/// One backend's way to list and open its devices.
#[derive(Clone)]
pub struct Driver(pub(crate) Arc<dyn backend::Driver>);

impl Driver {
    /// The driver's name, which is also the scheme of its URIs.
    pub fn name(&self) -> &str {
        self.0.name()
    }

    /// Lists the devices.
    ///
    /// # Errors
    ///
    /// `Unavailable`, with the reason and what to do about it.
    pub fn devices(&self) -> Result<Vec<DeviceInfo>> {
        self.0.devices()
    }

    /// Opens the device at `driver[://device][?key=value&...]`.
    ///
    /// Backends add options of their own to these:
    ///
    /// | key | values | default | meaning |
    /// |---|---|---|---|
    /// | `queues` | 1 to 64 | 4 | how many [queues](Device::queue) it has |
    /// | `pools` | `on`, `off` | `on` | whether freed memory is kept for reuse |
    /// | `memory_limit` | bytes | none | the most device memory it will hold |
    /// | `after_conflicts` | `on`, `off` | `off` | whether every submission [also follows work that waits for an unsent signal](crate::Submission::after_conflicts) |
    ///
    /// # Errors
    ///
    /// - `NotFound` if there is no such device, and `Unavailable` if the backend cannot run here.
    /// - `InvalidArgument` or `OutOfRange` for an unknown option, or a bad value.
    pub fn open(&self, uri: &str) -> Result<Device> {
        let (uri, name) = (Uri::parse(uri)?, self.name());
        let scheme = uri.scheme();
        ensure!(scheme == name, NotFound, "the {name} driver cannot open {scheme:?} devices");
        uri.check_keys(&Options::keys(self.0.options()))?;
        let options = Options::parse(&uri)?;
        Device::new(self.0.open(&uri)?, &options)
    }
}

impl fmt::Debug for Driver {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Driver").field(&self.name()).finish()
    }
}

/// The drivers that a program was built with, best first.
///
/// ```
/// # fn main() -> hal_core::Result<()> {
/// let registry = hal_core::Registry::new([/* cuda_hal::driver(), */ cpu_hal::driver()]);
/// assert_eq!(registry.open("cpu?queues=2")?.queue_count(), 2);
/// # Ok(()) }
/// ```
#[derive(Clone, Debug)]
pub struct Registry(Vec<Driver>);

impl Registry {
    /// A registry of `drivers`, in order of preference.
    pub fn new(drivers: impl IntoIterator<Item = Driver>) -> Self {
        Self(drivers.into_iter().collect())
    }

    /// The drivers, in order of preference.
    pub fn drivers(&self) -> &[Driver] {
        &self.0
    }

    /// Opens `uri` with the driver that it names.
    ///
    /// # Errors
    ///
    /// `NotFound` if there is no such driver, or those of [`Driver::open`].
    pub fn open(&self, uri: &str) -> Result<Device> {
        let scheme = Uri::parse(uri)?.scheme();
        let driver = self.0.iter().find(|driver| driver.name() == scheme).ok_or_else(|| {
            let names: Vec<_> = self.0.iter().map(Driver::name).collect();
            error!(NotFound, "no driver is named {scheme:?}; there are: {}", names.join(", "))
        })?;
        driver.open(uri)
    }

    /// Opens the first device of the first driver that has one.
    ///
    /// # Errors
    ///
    /// `Unavailable`, with each driver's reason.
    pub fn open_default(&self) -> Result<Device> {
        let mut reasons = String::new();
        for driver in &self.0 {
            match driver.open(driver.name()) {
                Ok(device) => return Ok(device),
                Err(error) => reasons += &format!("; {}: {error}", driver.name()),
            }
        }
        Err(error!(Unavailable, "no driver has a device{reasons}"))
    }
}
