//! Device URIs: `driver[://device][?key=value&...]`.

use std::fmt::Display;
use std::str::FromStr;

use crate::{Result, ensure, error};

/// A parsed device URI. A driver gets only those whose option keys it knows.
#[derive(Debug)]
pub struct Uri<'a> {
    scheme: &'a str,
    path: &'a str,
    options: Vec<(&'a str, &'a str)>,
}

impl<'a> Uri<'a> {
    /// Splits `text` into its parts. Only a driver can tell whether they make sense.
    ///
    /// # Errors
    ///
    /// `InvalidArgument` if it does not have the form of a URI.
    pub fn parse(text: &'a str) -> Result<Self> {
        let (device, query) = text.split_once('?').unwrap_or((text, ""));
        let (scheme, path) = device.split_once("://").unwrap_or((device, ""));
        if let Some((name, rest)) = scheme.split_once(':') {
            let rest = rest.trim_start_matches('/');
            return Err(error!(InvalidArgument, "{device:?} is no URI: write \"{name}://{rest}\""));
        }
        let options = query.split('&').filter(|option| !option.is_empty()).map(|option| {
            let pair = option.split_once('=');
            pair.ok_or_else(|| error!(InvalidArgument, "device option {option:?} is not key=value"))
        });
        Ok(Self { scheme, path, options: options.collect::<Result<_>>()? })
    }

    /// The options as keys and values, in the order they were given.
    pub fn options(&self) -> &[(&'a str, &'a str)] {
        &self.options
    }

    /// The driver's name.
    pub fn scheme(&self) -> &'a str {
        self.scheme
    }

    pub(crate) fn check_keys(&self, known: &[&str]) -> Result<()> {
        for (index, (key, _)) in self.options.iter().enumerate() {
            ensure!(
                known.contains(key),
                InvalidArgument,
                "unknown device option {key:?}; {} has: {}",
                self.scheme,
                known.join(", ")
            );
            let repeated = self.options[..index].iter().any(|(earlier, _)| earlier == key);
            ensure!(!repeated, InvalidArgument, "device option {key:?} is given twice");
        }
        Ok(())
    }

    /// What follows `://`. It is empty when the driver's first device is wanted.
    pub fn path(&self) -> &'a str {
        self.path
    }

    /// The value of option `key`, if it was given.
    pub fn option<T: FromStr<Err: Display>>(&self, key: &str) -> Result<Option<T>> {
        let Some((_, value)) = self.options.iter().find(|(name, _)| *name == key) else {
            return Ok(None);
        };
        let refuse = |why| error!(InvalidArgument, "device option {key}={value:?}: {why}");
        value.parse().map(Some).map_err(refuse)
    }

    /// The choice that option `key` names. The first is the default.
    pub fn choice<T: Copy>(&self, key: &str, choices: &[(&str, T)]) -> Result<T> {
        let given = self.option::<String>(key)?;
        let found = choices.iter().find(|(name, _)| given.as_ref().is_none_or(|it| it == name));
        found.map(|(_, choice)| *choice).ok_or_else(|| {
            let names: Vec<_> = choices.iter().map(|(name, _)| *name).collect();
            let (given, names) = (given.unwrap_or_default(), names.join(", "));
            error!(InvalidArgument, "device option {key}={given:?} must be one of: {names}")
        })
    }

    /// Whether freed memory is to be kept for reuse: the `pools` option.
    pub fn pools(&self) -> Result<bool> {
        self.choice("pools", &[("on", true), ("off", false)])
    }
}
