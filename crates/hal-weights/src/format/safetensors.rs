//! Hugging Face's `.safetensors`: the size of a JSON header, the header, then the tensors' data.
//!
//! The `safetensors` crate parses each entry. Its check of a whole file needs all of it in memory,
//! and does not say which tensor is wrong, so that check is done here.

use std::collections::BTreeMap;
use std::sync::Arc;

use hal_core::{ErrorKind, Result, ensure, error};
use safetensors::tensor::TensorInfo;

use super::{Format, Listing};
use crate::limits::{Budget, MAX_FIELD_SIZE, MAX_JSON_SIZE};
use crate::metadata::{self, Metadata};
use crate::source::Source;
use crate::tensor::{Contents, Layout, in_tensor};
use crate::{DataType, Tensor, json};

const HEADER_START: u64 = size_of::<u64>() as u64;

pub(super) fn list(source: &Arc<Source>, budget: &mut Budget) -> Result<Listing> {
    read(source, budget).map_err(|error| match error.kind() {
        ErrorKind::OutOfRange => error.with_kind(ErrorKind::InvalidArgument),
        _ => error,
    })
}

fn read(source: &Arc<Source>, budget: &mut Budget) -> Result<Listing> {
    let mut size = [0; HEADER_START as usize];
    source.read_into(0, &mut size)?;
    let size = u64::from_le_bytes(size);
    ensure!(size <= MAX_JSON_SIZE, OutOfRange, "its header is over {MAX_JSON_SIZE} bytes");
    let header = source.read(HEADER_START, size).map_err(|it| it.context("its header"))?;
    let (entries, metadata) = parse_header(header, budget)?;

    let data_start = HEADER_START + size;
    let mut end = data_start;
    let mut tensors = Vec::with_capacity(entries.len());
    for (name, entry) in entries {
        let tensor = tensor(source, &name, entry, data_start, end).map_err(in_tensor(&name))?;
        end += tensor.size();
        tensors.push(tensor);
    }
    let extra = source.len().saturating_sub(end);
    ensure!(extra == 0, InvalidArgument, "{extra} bytes at its end belong to no tensor");
    Ok(Listing { format: Format::Safetensors, tensors, metadata })
}

/// The tensors' entries, in the order of their data, and the metadata.
fn parse_header(
    header: Vec<u8>,
    budget: &mut Budget,
) -> Result<(Vec<(String, TensorInfo)>, Metadata)> {
    let header = String::from_utf8(header)
        .map_err(|_| error!(InvalidArgument, "its header is not UTF-8"))?;
    let mut entries = BTreeMap::new();
    let mut metadata = Metadata::new();
    json::for_each_entry(&header, budget, |name, text, budget| {
        if name == "__metadata__" {
            metadata = metadata::from_json(text, budget)?;
        } else {
            let entry = parse_entry(text, budget).map_err(in_tensor(&name))?;
            entries.insert(name, entry);
        }
        Ok(())
    })?;
    let mut entries = Vec::from_iter(entries);
    entries.sort_by_key(|(_, entry)| entry.data_offsets);
    Ok((entries, metadata))
}

fn parse_entry(text: &str, budget: &mut Budget) -> Result<TensorInfo> {
    let size = text.len() as u64;
    ensure!(
        size <= MAX_FIELD_SIZE,
        OutOfRange,
        "its entry has {size} bytes, over {MAX_FIELD_SIZE}"
    );
    let entry: TensorInfo = json::parse(text)?;
    budget.spend_shape(entry.shape.len()).map(|()| entry)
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
    Tensor::new(source, name, Some(Layout::new(data_type, shape)), size, Contents::At(offset))
}
