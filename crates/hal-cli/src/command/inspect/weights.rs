//! What `hal inspect` prints for a checkpoint.

use anyhow::Result;
use hal_weights::{Tensor, Value, Weights};
use serde_json::json;

use crate::terminal::{abbreviate, bytes, count, say};

/// How much of a long array or string is shown without `--json`.
const SHOWN_ITEMS: usize = 4;
const SHOWN_CHARS: usize = 60;

pub(super) fn print(weights: &Weights) -> Result<()> {
    let tensors = weights.tensors();
    say!(
        "{}: {}, {}",
        weights.format(),
        count(tensors.len(), "parameter"),
        bytes(stored_size(weights))
    )?;
    for tensor in tensors {
        let layout = tensor.data_type().zip(tensor.shape());
        let layout = layout.map(|(data_type, shape)| format!("  {data_type} {shape:?}"));
        let splat = tensor.splat().map(|pattern| format!("  (filled with {pattern:02x?})"));
        let tied = tensor.tied_to().map(|name| format!("  (tied to {name})"));
        let details: String = [layout, splat, tied].into_iter().flatten().collect();
        say!("{:>12}  {}{details}", bytes(tensor.size()), tensor.name())?;
    }
    if !weights.metadata().is_empty() {
        say!("metadata:")?;
    }
    for (key, value) in weights.metadata() {
        say!("  {} = {}", abbreviate(key, 200), summarize(value))?;
    }
    Ok(())
}

pub(super) fn print_json(weights: &Weights) -> Result<()> {
    let tensor = |tensor: &Tensor| {
        json!({
            "name": tensor.name(),
            "type": tensor.data_type().map(|it| it.name()),
            "shape": tensor.shape(),
            "bytes": tensor.size(),
            "file": tensor.path().map(|it| it.to_string_lossy()),
            "tied_to": tensor.tied_to(),
        })
    };
    // Each is turned into text at once, since a tree of them all would take far more memory.
    let tensors: Vec<_> = weights.tensors().iter().map(|it| tensor(it).to_string()).collect();
    let entry = |(key, value): (&String, _)| format!("{}:{}", json!(key), to_json(value));
    let metadata: Vec<_> = weights.metadata().iter().map(entry).collect();
    Ok(say!(
        r#"{{"format":"{}","bytes":{},"metadata":{{{}}},"tensors":[{}]}}"#,
        weights.format(),
        stored_size(weights),
        metadata.join(","),
        tensors.join(",")
    )?)
}

fn stored_size(weights: &Weights) -> u64 {
    let stored = weights.tensors().iter().filter(|tensor| tensor.tied_to().is_none());
    stored.fold(0, |total, tensor| total.saturating_add(tensor.size()))
}

fn summarize(value: &Value) -> String {
    let list = |items: Vec<String>, len| match len {
        0..=SHOWN_ITEMS => format!("[{}]", items.join(", ")),
        _ => format!("[{}, ...] ({len} items)", items.join(", ")),
    };
    match value {
        Value::String(text) => json!(abbreviate(text, SHOWN_CHARS)).to_string(),
        Value::Bytes(all) => {
            list(all.iter().take(SHOWN_ITEMS).map(u8::to_string).collect(), all.len())
        }
        Value::Array(all) => list(all.iter().take(SHOWN_ITEMS).map(summarize).collect(), all.len()),
        _ => to_json(value),
    }
}

/// JSON has no infinity or NaN, so those become strings.
fn to_json(value: &Value) -> String {
    let text = match value {
        _ if let Some(number) = value.as_f64().filter(|it| !it.is_finite()) => {
            serde_json::to_string(&number.to_string())
        }
        Value::Bool(value) => serde_json::to_string(value),
        Value::Unsigned(number) => serde_json::to_string(number),
        Value::Signed(number) => serde_json::to_string(number),
        Value::F32(number) => serde_json::to_string(number),
        Value::F64(number) => serde_json::to_string(number),
        Value::String(text) => serde_json::to_string(text),
        Value::Bytes(bytes) => serde_json::to_string(bytes),
        Value::Array(items) => {
            Ok(format!("[{}]", Vec::from_iter(items.iter().map(to_json)).join(",")))
        }
        other => serde_json::to_string(&format!("{other:?}")),
    };
    text.expect("numbers and strings can always be written")
}
