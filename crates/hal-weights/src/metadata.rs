//! The keys and values that a checkpoint stores beside its tensors.

use std::collections::BTreeMap;

use hal_core::Result;

use crate::json;
use crate::limits::Budget;

pub(crate) type Metadata = BTreeMap<String, Value>;

/// A value in a checkpoint's [metadata](crate::Weights::metadata).
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Value {
    /// True or false.
    Bool(bool),
    /// An unsigned integer of any width.
    Unsigned(u64),
    /// A signed integer of any width.
    Signed(i64),
    /// A 32-bit float.
    F32(f32),
    /// A 64-bit float.
    F64(f64),
    /// Text. A JSON array, object or null is given as its JSON text.
    String(String),
    /// A GGUF array of `u8`, or a GGUF string that is not UTF-8, as some tokens are.
    Bytes(Vec<u8>),
    /// Any other GGUF array.
    Array(Vec<Value>),
}

impl Value {
    /// The value, if it is a `Bool`.
    pub fn as_bool(&self) -> Option<bool> {
        if let Self::Bool(value) = *self { Some(value) } else { None }
    }

    /// The value, if it is an integer that is not negative.
    pub fn as_u64(&self) -> Option<u64> {
        match *self {
            Self::Unsigned(value) => Some(value),
            _ => self.as_i64()?.try_into().ok(),
        }
    }

    /// The value, if it is an integer that fits.
    pub fn as_i64(&self) -> Option<i64> {
        match *self {
            Self::Unsigned(value) => value.try_into().ok(),
            Self::Signed(value) => Some(value),
            _ => None,
        }
    }

    /// The value, if it is a float of either width.
    pub fn as_f64(&self) -> Option<f64> {
        match *self {
            Self::F32(value) => Some(value.into()),
            Self::F64(value) => Some(value),
            _ => None,
        }
    }

    /// The text, if it is a `String`.
    pub fn as_str(&self) -> Option<&str> {
        if let Self::String(text) = self { Some(text) } else { None }
    }

    /// The bytes, if it is `Bytes` or a `String`.
    pub fn as_bytes(&self) -> Option<&[u8]> {
        if let Self::Bytes(bytes) = self { Some(bytes) } else { self.as_str().map(str::as_bytes) }
    }

    /// The items, if it is an `Array`.
    pub fn as_array(&self) -> Option<&[Self]> {
        if let Self::Array(items) = self { Some(items) } else { None }
    }
}

/// Reads a JSON object of metadata. Some writers put `null` where they have none.
pub(crate) fn from_json(object: &str, budget: &mut Budget) -> Result<Metadata> {
    let mut metadata = Metadata::new();
    if object.starts_with('{') {
        json::for_each_entry(object, budget, |key, text, budget| {
            metadata.insert(key, value_from_json(text, budget)?);
            Ok(())
        })?;
    }
    Ok(metadata)
}

fn value_from_json(text: &str, budget: &mut Budget) -> Result<Value> {
    budget.spend_bytes(text.len() as u64)?;
    let string = text.starts_with('"').then(|| json::parse(text).ok()).flatten();
    Ok(string
        .map(Value::String)
        .or_else(|| text.parse().ok().map(Value::Bool))
        .or_else(|| text.parse().ok().map(Value::Unsigned))
        .or_else(|| text.parse().ok().map(Value::Signed))
        .or_else(|| text.parse().ok().map(Value::F64))
        .unwrap_or_else(|| Value::String(text.to_owned())))
}
