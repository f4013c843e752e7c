//! llama.cpp's GGUF: a header, metadata as keys and values, an entry for each tensor, then the data.
//!
//! The types and their block sizes, which change often, come from `gguf-rs-lib`. Its reader refuses
//! files that llama.cpp loads (version 2, scalars, keys such as `gpt-oss.context_length`), so the
//! records are read here.

use std::collections::HashSet;
use std::io::{self, BufReader, Read};
use std::sync::Arc;

use gguf_rs_lib::format::types::{GGUFTensorType, GGUFValueType};
use hal_core::{Result, ensure, error};

use super::{Format, Listing};
use crate::limits::{Budget, MAX_FIELD_SIZE, shorten};
use crate::metadata::Metadata;
use crate::source::Source;
use crate::tensor::{Contents, Layout, in_tensor};
use crate::{DataType, Tensor, Value};

const DEFAULT_ALIGNMENT: u64 = 32;
/// Real metadata has no arrays in arrays.
const MAX_NESTING: usize = 64;

struct Entry {
    name: String,
    layout: Layout,
    /// From the start of the data.
    offset: u64,
}

pub(super) fn list(source: &Arc<Source>, budget: &mut Budget) -> Result<Listing> {
    let (metadata, mut entries, header_size) = source.read_from(0, |reader| {
        let mut parser = Parser { reader: BufReader::new(reader), position: 0, budget };
        parser.header().map(|(metadata, entries)| (metadata, entries, parser.position))
    })?;
    let alignment =
        metadata.get("general.alignment").map_or(Some(DEFAULT_ALIGNMENT), Value::as_u64);
    let alignment = alignment.filter(|&it| it > 0 && it <= u32::MAX.into());
    let alignment = alignment
        .ok_or_else(|| error!(InvalidArgument, "its general.alignment is not a positive u32"))?;
    // An empty tensor has the offset of the one that follows it.
    entries.sort_by_key(|entry| (entry.offset, !entry.layout.shape.contains(&0)));

    let data_start = header_size.next_multiple_of(alignment);
    let mut names = HashSet::new();
    let mut end = 0;
    let tensors = entries.iter().map(|Entry { name, layout, offset }| {
        let mut tensor = || {
            ensure!(names.insert(name), InvalidArgument, "two tensors have this name");
            ensure!(*offset >= end, InvalidArgument, "it overlaps the tensor before it");
            ensure!(
                offset.is_multiple_of(alignment),
                InvalidArgument,
                "its offset {offset} is not aligned to {alignment}"
            );
            let size = layout.data_type.size(&layout.shape)?;
            end = offset.saturating_add(size);
            let contents = Contents::At(data_start.saturating_add(*offset));
            Tensor::new(source, name, Some(layout.clone()), size, contents)
        };
        tensor().map_err(in_tensor(name))
    });
    Ok(Listing { format: Format::Gguf, tensors: tensors.collect::<Result<_>>()?, metadata })
}

/// Reads little-endian fields in order.
struct Parser<'a, R> {
    reader: R,
    position: u64,
    budget: &'a mut Budget,
}

impl<R: Read> Parser<'_, R> {
    fn header(&mut self) -> Result<(Metadata, Vec<Entry>)> {
        let _magic = self.u32()?;
        match self.u32()? {
            2 | 3 => {}
            version if matches!(version.swap_bytes(), 1..=3) => {
                let advice = "convert it with `gguf-convert-endian FILE little`";
                return Err(error!(Unsupported, "it is a big-endian GGUF file: {advice}"));
            }
            version => {
                let advice = "convert the model again with llama.cpp's convert_hf_to_gguf.py";
                return Err(error!(
                    Incompatible,
                    "it has GGUF version {version}, not 2 or 3: {advice}"
                ));
            }
        }
        let (tensor_count, key_count) = (self.u64()?, self.u64()?);
        self.budget.spend_entries(tensor_count.saturating_add(key_count)).map_err(|it| {
            it.context(format_args!("it claims {tensor_count} tensors and {key_count} keys"))
        })?;

        let mut metadata = Metadata::new();
        for index in 0..key_count {
            let key = self.name().map_err(|it| it.context(format_args!("metadata key {index}")))?;
            let mut read_value = || {
                ensure!(!metadata.contains_key(&key), InvalidArgument, "the key is repeated");
                let value_type = self.value_type()?;
                self.value(value_type, 0)
            };
            let value = read_value();
            let value =
                value.map_err(|it| it.context(format_args!("metadata {:?}", shorten(&key))))?;
            metadata.insert(key, value);
        }
        let entry = |index| {
            let name = self.name().map_err(|it| it.context(format_args!("tensor {index}")))?;
            let layout = self.layout().map_err(in_tensor(&name))?;
            let offset = self.u64().map_err(in_tensor(&name))?;
            Ok(Entry { name, layout, offset })
        };
        Ok((metadata, (0..tensor_count).map(entry).collect::<Result<_>>()?))
    }

    fn layout(&mut self) -> Result<Layout> {
        let rank = self.u32()?;
        self.budget.spend_shape(rank as usize)?;
        let lens = (0..rank).map(|_| self.u64().map(|len| len as usize));
        let mut shape = lens.collect::<Result<Vec<_>>>()?;
        shape.reverse(); // The file has the innermost first.
        let code = self.u32()?;
        let data_type = GGUFTensorType::from_u32(code)
            .ok()
            .and_then(|it| Some(DataType::new(it.name(), it.block_size(), it.block_size_bytes()?)))
            .ok_or_else(|| error!(Unsupported, "its type {code} is unknown"))?;
        let [row, block] = [shape.last().copied().unwrap_or(1), data_type.block_elements()];
        ensure!(
            row.is_multiple_of(block),
            InvalidArgument,
            "rows of {row} are not blocks of {block}"
        );
        Ok(Layout::new(data_type, shape))
    }

    fn value(&mut self, value_type: GGUFValueType, depth: usize) -> Result<Value> {
        use GGUFValueType as Type;
        Ok(match value_type {
            Type::Bool => Value::Bool(self.take()? != [0]),
            Type::U8 => Value::Unsigned(u8::from_le_bytes(self.take()?).into()),
            Type::U16 => Value::Unsigned(u16::from_le_bytes(self.take()?).into()),
            Type::U32 => Value::Unsigned(self.u32()?.into()),
            Type::U64 => Value::Unsigned(self.u64()?),
            Type::I8 => Value::Signed(i8::from_le_bytes(self.take()?).into()),
            Type::I16 => Value::Signed(i16::from_le_bytes(self.take()?).into()),
            Type::I32 => Value::Signed(i32::from_le_bytes(self.take()?).into()),
            Type::I64 => Value::Signed(i64::from_le_bytes(self.take()?)),
            Type::F32 => Value::F32(f32::from_le_bytes(self.take()?)),
            Type::F64 => Value::F64(f64::from_le_bytes(self.take()?)),
            Type::String => {
                let size = self.u64()?;
                let text = String::from_utf8(self.bytes(size)?);
                text.map_or_else(|not_text| Value::Bytes(not_text.into_bytes()), Value::String)
            }
            Type::Array => self.array(depth + 1)?,
        })
    }

    fn array(&mut self, depth: usize) -> Result<Value> {
        ensure!(depth <= MAX_NESTING, OutOfRange, "its arrays nest over {MAX_NESTING} deep");
        let (item_type, count) = (self.value_type()?, self.u64()?);
        if item_type == GGUFValueType::U8 {
            return self.bytes(count).map(Value::Bytes);
        }
        // Twice its size, to allow for the smallest allocation that an item can own.
        self.budget.spend(count, 2 * size_of::<Value>() as u64)?;
        let mut items = Vec::with_capacity(count as usize);
        for _ in 0..count {
            items.push(self.value(item_type, depth)?);
        }
        Ok(Value::Array(items))
    }

    fn value_type(&mut self) -> Result<GGUFValueType> {
        let code = self.u32()?;
        GGUFValueType::from_u32(code)
            .map_err(|_| error!(InvalidArgument, "there is no type of value {code}"))
    }

    fn name(&mut self) -> Result<String> {
        let size = self.u64()?;
        ensure!(size <= MAX_FIELD_SIZE, OutOfRange, "its name is over {MAX_FIELD_SIZE} bytes long");
        let name = String::from_utf8(self.bytes(size)?);
        name.map_err(|_| error!(InvalidArgument, "its name is not UTF-8"))
    }

    fn bytes(&mut self, size: u64) -> Result<Vec<u8>> {
        self.budget.spend_bytes(size)?;
        let mut bytes = vec![0; size as usize];
        self.fill(&mut bytes).map(|()| bytes)
    }

    fn u32(&mut self) -> Result<u32> {
        self.take().map(u32::from_le_bytes)
    }

    fn u64(&mut self) -> Result<u64> {
        self.take().map(u64::from_le_bytes)
    }

    fn take<const N: usize>(&mut self) -> Result<[u8; N]> {
        let mut bytes = [0; N];
        self.fill(&mut bytes).map(|()| bytes)
    }

    fn fill(&mut self, bytes: &mut [u8]) -> Result<()> {
        self.position += bytes.len() as u64;
        self.reader.read_exact(bytes).map_err(|cause| match cause.kind() {
            io::ErrorKind::UnexpectedEof => {
                error!(OutOfRange, "the file is truncated within its header")
            }
            _ => cause.into(),
        })
    }
}
