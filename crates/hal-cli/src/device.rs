//! Choosing and opening the device.

use anyhow::{Result, bail};
use hal_core::{Device, Driver, Error, ErrorKind, Registry};

use crate::terminal::note;

/// The backends that this binary was built with, best first.
pub(crate) fn registry() -> Registry {
    let drivers: &[fn() -> Driver] = &[
        #[cfg(feature = "cuda")]
        cuda_hal::driver,
        #[cfg(feature = "cpu")]
        cpu_hal::driver,
    ];
    Registry::new(drivers.iter().map(|driver| driver()))
}

/// Opens the device at `chosen`, or else the first of `candidates` that opens, and says which.
///
/// `adjust` may edit each URI before it is opened. `load` puts the code on the device. If the code was
/// not compiled for a candidate, the next one is tried.
pub(crate) fn open<T>(
    chosen: Option<&str>,
    candidates: &[&str],
    adjust: impl Fn(&mut Uri) -> Result<()>,
    load: impl Fn(Device) -> Result<T>,
) -> Result<T> {
    let open = |text| {
        let mut uri = Uri::parse(text)?;
        adjust(&mut uri)?;
        let Uri { driver, device, options } = uri;
        anyhow::Ok(registry().open(&format!("{driver}://{device}?{}", options.join("&")))?)
    };
    if let Some(uri) = chosen {
        return load(open(uri)?);
    }
    let mut reasons = String::new();
    for (index, candidate) in candidates.iter().enumerate() {
        match open(candidate) {
            Ok(device) => {
                let info = device.info();
                let hint =
                    if reasons.is_empty() { "" } else { "; `hal devices` says why not a GPU" };
                note!("running on {} ({}){hint}", info.driver, info.name);
                match load(device) {
                    Err(error) if index + 1 < candidates.len() && is_incompatible(&error) => {
                        note!("{candidate} cannot load it: {error:#}");
                    }
                    outcome => return outcome,
                }
            }
            Err(error) => reasons += &format!("\n{candidate}: {error:#}"),
        }
    }
    bail!("no device here can run this file{reasons}")
}

pub(crate) fn is_incompatible(error: &anyhow::Error) -> bool {
    error.downcast_ref::<Error>().is_some_and(|error| error.kind() == ErrorKind::Incompatible)
}

/// A device's URI, for a command to fill in what the user left out.
pub(crate) struct Uri {
    pub(crate) driver: String,
    pub(crate) device: String,
    options: Vec<String>,
}

impl Uri {
    /// Also takes IREE's names for the CPU.
    fn parse(text: &str) -> Result<Self> {
        let uri = hal_core::backend::Uri::parse(text)?;
        let is_cpu = matches!(uri.scheme(), "local" | "local-task" | "local-sync");
        Ok(Self {
            driver: if is_cpu { "cpu" } else { uri.scheme() }.to_owned(),
            device: uri.path().to_owned(),
            options: uri.options().iter().map(|(key, value)| format!("{key}={value}")).collect(),
        })
    }

    /// Sets an option that the user has not.
    pub(crate) fn default_option(&mut self, key: &str, value: impl std::fmt::Display) {
        if !self.options.iter().any(|option| option.split('=').next() == Some(key)) {
            self.options.push(format!("{key}={value}"));
        }
    }
}
