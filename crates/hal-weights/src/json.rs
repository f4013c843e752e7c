//! Reads JSON objects one entry at a time, so that a damaged file never builds a large tree.

use std::fmt;

use hal_core::{Error, Result, ensure, error};
use serde::de::{self, Deserialize, Deserializer, MapAccess, Visitor};
use serde_json::value::RawValue;

use crate::limits::{Budget, shorten};

/// Calls `visit` with each key of `object`, and the text of its value.
pub(crate) fn for_each_entry<'a>(
    object: &'a str,
    budget: &mut Budget,
    mut visit: impl FnMut(String, &'a str, &mut Budget) -> Result<()>,
) -> Result<()> {
    // serde's error for a string would quote all of it.
    ensure!(object.trim_start().starts_with('{'), InvalidArgument, "it is not a JSON object");
    let mut failure = None;
    let visitor = Entries(|key, value| {
        let key = budget.spend_entries(1).and_then(|()| string(key, budget));
        failure = key.and_then(|key| visit(key, value, budget)).err();
        failure.is_none()
    });
    let mut parser = serde_json::Deserializer::from_str(object);
    let parsed = parser.deserialize_map(visitor).and_then(|()| parser.end());
    failure.map_or(parsed.map_err(damaged), Err)
}

pub(crate) fn string(text: &str, budget: &mut Budget) -> Result<String> {
    budget.spend_bytes(text.len() as u64)?;
    parse(text)
}

pub(crate) fn parse<'a, T: Deserialize<'a>>(text: &'a str) -> Result<T> {
    serde_json::from_str(text).map_err(damaged)
}

fn damaged(cause: serde_json::Error) -> Error {
    error!(InvalidArgument, "its JSON is not valid: {}", shorten(&cause.to_string()))
}

/// Passes the text of each key and value to a closure, for as long as that returns `true`.
struct Entries<F>(F);

impl<'a, F: FnMut(&'a str, &'a str) -> bool> Visitor<'a> for Entries<F> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'a>>(mut self, mut map: A) -> Result<(), A::Error> {
        while let Some((key, value)) = map.next_entry::<&RawValue, &RawValue>()? {
            if !self.0(key.get(), value.get()) {
                return Err(de::Error::custom("stopped"));
            }
        }
        Ok(())
    }
}
