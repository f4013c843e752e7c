//! Hugging Face's `.safetensors`: the size of a JSON index, the index, then the tensors end to end.
//!
//! The `safetensors` crate reads each entry. Its check of a whole file needs all of it in memory,
//! and does not say which tensor is wrong, so that is done here.

use std::collections::BTreeMap;
use std::sync::Arc;

use hal_core::{ErrorKind, Result, ensure, error};
use safetensors::tensor::TensorInfo;
use serde_json::value::RawValue;

use crate::source::Source;
use crate::tensor::{Contents, Layout, name_tensor};
use crate::{DataType, Tensor};

const INDEX_START: u64 = size_of::<u64>() as u64;
/// The format's own limit.
const MAX_INDEX_SIZE: u64 = 100_000_000;

pub(super) fn list(source: &Arc<Source>) -> Result<Vec<Tensor>> {
    read(source).map_err(|error| match error.kind() {
        ErrorKind::OutOfRange => error.with_kind(ErrorKind::InvalidArgument),
        _ => error,
    })
}

fn read(source: &Arc<Source>) -> Result<Vec<Tensor>> {
    let mut index_size = [0; INDEX_START as usize];
    source.read_into(0, &mut index_size)?;
    let index_size = u64::from_le_bytes(index_size);
    ensure!(index_size <= MAX_INDEX_SIZE, OutOfRange, "its index is over {MAX_INDEX_SIZE} bytes");
    let index = source.read(INDEX_START, index_size).map_err(|it| it.context("its index"))?;

    let data_start = INDEX_START + index_size;
    let mut end = data_start;
    let mut tensors = Vec::new();
    for (name, entry) in entries(&index)? {
        let tensor = tensor(source, &name, entry, data_start, end).map_err(name_tensor(&name))?;
        end += tensor.size();
        tensors.push(tensor);
    }
    let extra = source.len()?.saturating_sub(end);
    ensure!(extra == 0, InvalidArgument, "{extra} bytes at its end belong to no tensor");
    Ok(tensors)
}

/// The index's entries, in the order of their data.
fn entries(index: &[u8]) -> Result<Vec<(String, TensorInfo)>> {
    let mut index: BTreeMap<String, &RawValue> = serde_json::from_slice(index)
        .map_err(|cause| error!(InvalidArgument, "its index is damaged: {cause}"))?;
    index.remove("__metadata__");
    let mut entries = Vec::new();
    for (name, entry) in index {
        let entry: TensorInfo = serde_json::from_str(entry.get())
            .map_err(|cause| name_tensor(&name)(error!(InvalidArgument, "{cause} of its entry")))?;
        entries.push((name, entry));
    }
    entries.sort_by_key(|(_, entry)| entry.data_offsets);
    Ok(entries)
}

/// The tensor of `entry`, which must be at `offset` of the file.
fn tensor(
    source: &Arc<Source>,
    name: &str,
    entry: TensorInfo,
    data_start: u64,
    offset: u64,
) -> Result<Tensor> {
    let TensorInfo { dtype, shape, data_offsets: (start, end) } = entry;
    let data_type = DataType::from_name(&dtype.to_string())
        .ok_or_else(|| error!(Unsupported, "its type {dtype} is unknown"))?;
    let size = data_type.size(&shape)?;
    ensure!(
        end.checked_sub(start).is_some_and(|given| given as u64 == size),
        InvalidArgument,
        "{data_type} {shape:?} takes {size} bytes, but its offsets are {start} and {end}"
    );
    let expected = offset - data_start;
    ensure!(
        start as u64 == expected,
        InvalidArgument,
        "it starts at {start}, but the tensors before it end at {expected}"
    );
    Tensor::new(source, name, Some(Layout { data_type, shape }), size, Contents::At(offset))
}
