//! The labels that users give to things.

use std::fmt;
use std::sync::{Arc, Mutex, PoisonError};

use crate::Error;

/// A longer label is cut, so that no message grows without bound.
const MAX_LEN: usize = 256;

/// A label, or none. It prints as a space and the quoted, escaped text, or as nothing.
#[derive(Clone, Debug, Default)]
pub(crate) struct Name(Option<Arc<str>>);

impl Name {
    pub(crate) fn new(text: &str) -> Self {
        Self(Some(text[..text.floor_char_boundary(MAX_LEN)].into()))
    }

    pub(crate) fn get(&self) -> Option<&str> {
        self.0.as_deref()
    }

    pub(crate) fn to_owned(&self) -> Option<String> {
        self.get().map(Into::into)
    }

    /// Says that `error` is about the `thing` with this label, if there is one.
    pub(crate) fn blame(&self, thing: &str, error: Error) -> Error {
        if self.0.is_some() { error.context(format_args!("{thing}{self}")) } else { error }
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.get().map_or(Ok(()), |text| write!(f, " {text:?}"))
    }
}

/// The label of something that has many handles.
#[derive(Default)]
pub(crate) struct SharedName(Mutex<Name>);

impl SharedName {
    pub(crate) fn get(&self) -> Name {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).clone()
    }

    /// Returns the one before.
    pub(crate) fn set(&self, text: &str) -> Name {
        std::mem::replace(
            &mut self.0.lock().unwrap_or_else(PoisonError::into_inner),
            Name::new(text),
        )
    }
}
