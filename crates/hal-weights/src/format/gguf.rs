//! llama.cpp's GGUF: a header, metadata as keys and values, an entry for each tensor, then the data.
//!
//! The types and their block sizes, which change often, come from `gguf-rs-lib`. Its reader refuses
//! files that llama.cpp loads (version 2, scalars, keys such as `gpt-oss.context_length`), so the
//! records are read here.

use std::collections::HashSet;
use std::io::{self, BufReader, Read};
use std::sync::Arc;

use gguf_rs_lib::format::types::{GGUFTensorType, GGUFValueType};
use hal_core::{Error, Result, ensure, error};

use super::{Format, Listing, MAX_NAME_SIZE, Part};
use crate::source::Source;
use crate::tensor::{Contents, Layout, name_tensor};
use crate::{DataType, Tensor};

const DEFAULT_ALIGNMENT: u64 = 32;
/// llama.cpp allows 4, and converters of video models write 5.
const MAX_RANK: u32 = 64;
/// Real metadata has no arrays in arrays.
const MAX_NESTING: usize = 64;

/// What the metadata says of where tensors are.
struct Metadata {
    alignment: u64,
    part: Option<Part>,
}

struct Entry {
    name: String,
    layout: Layout,
    /// From the start of the data.
    offset: u64,
}

pub(super) fn list(source: &Arc<Source>) -> Result<Listing> {
    let mut fields = Fields { reader: BufReader::new(source.reader()), position: 0 };
    let _magic = fields.u32()?;
    match fields.u32()? {
        2 | 3 => {}
        version if matches!(version.swap_bytes(), 1..=3) => {
            return Err(error!(Unsupported, "it is a big-endian GGUF file"));
        }
        version => return Err(error!(Incompatible, "it has GGUF version {version}, not 2 or 3")),
    }
    let tensor_count = fields.u64()?;
    let key_count = fields.u64()?;
    let Metadata { alignment, part } = read_metadata(&mut fields, key_count)?;
    let entry = |index| {
        let name = fields.name().map_err(|it| it.context(format_args!("tensor {index}")))?;
        read_entry(&mut fields, name.clone()).map_err(name_tensor(&name))
    };
    let mut entries = (0..tensor_count).map(entry).collect::<Result<Vec<_>>>()?;
    // An empty tensor has the offset of the one that follows it.
    entries.sort_by_key(|entry| (entry.offset, !entry.layout.shape.contains(&0)));

    let data_start = fields.position.next_multiple_of(alignment);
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
        tensor().map_err(name_tensor(name))
    });
    Ok(Listing { format: Format::Gguf, tensors: tensors.collect::<Result<_>>()?, part })
}

fn read_metadata(fields: &mut Fields<impl Read>, key_count: u64) -> Result<Metadata> {
    let mut alignment = DEFAULT_ALIGNMENT;
    let mut part = Part { number: 1, count: 1 };
    for index in 0..key_count {
        let key = fields.name().map_err(|it| it.context(format_args!("metadata key {index}")))?;
        let mut read_value = || match (&*key, fields.value_type()?) {
            ("general.alignment", GGUFValueType::U32) => {
                alignment = fields.u32()?.into();
                ensure!(alignment > 0, InvalidArgument, "it is 0");
                Ok(())
            }
            ("general.alignment", other) => Err(error!(InvalidArgument, "a {other} is not a u32")),
            ("split.no", GGUFValueType::U16) => {
                fields.u16().map(|it| part.number = u32::from(it) + 1)
            }
            ("split.count", GGUFValueType::U16) => fields.u16().map(|it| part.count = it.into()),
            (_, value_type) => fields.skip_values(value_type, 1, 0),
        };
        read_value().map_err(|cause| cause.context(format_args!("metadata {key:?}")))?;
    }
    // A file that was merged from parts keeps the keys, with a count of 0.
    Ok(Metadata { alignment, part: (part.count > 1).then_some(part) })
}

fn read_entry(fields: &mut Fields<impl Read>, name: String) -> Result<Entry> {
    let rank = fields.u32()?;
    ensure!(rank <= MAX_RANK, OutOfRange, "it has {rank} dimensions, over {MAX_RANK}");
    let lens = (0..rank).map(|_| fields.u64().map(|len| len as usize));
    let mut shape = lens.collect::<Result<Vec<_>>>()?;
    shape.reverse(); // The file has the innermost first.
    let code = fields.u32()?;
    let data_type = GGUFTensorType::from_u32(code)
        .ok()
        .and_then(|it| Some(DataType::new(it.name(), it.block_size(), it.block_size_bytes()?)))
        .ok_or_else(|| error!(Unsupported, "its type {code} is unknown"))?;
    let [row, block] = [shape.last().copied().unwrap_or(1), data_type.block_elements()];
    ensure!(row.is_multiple_of(block), InvalidArgument, "rows of {row} are not blocks of {block}");
    Ok(Entry { name, layout: Layout { data_type, shape }, offset: fields.u64()? })
}

/// The little-endian fields that are yet to be read.
struct Fields<R> {
    reader: R,
    position: u64,
}

impl<R: Read> Fields<R> {
    fn fill(&mut self, bytes: &mut [u8]) -> Result<()> {
        self.position += bytes.len() as u64;
        self.reader.read_exact(bytes).map_err(|cause| match cause.kind() {
            io::ErrorKind::UnexpectedEof => truncated(),
            _ => cause.into(),
        })
    }

    fn array<const N: usize>(&mut self) -> Result<[u8; N]> {
        let mut bytes = [0; N];
        self.fill(&mut bytes).map(|()| bytes)
    }

    fn u16(&mut self) -> Result<u16> {
        self.array().map(u16::from_le_bytes)
    }

    fn u32(&mut self) -> Result<u32> {
        self.array().map(u32::from_le_bytes)
    }

    fn u64(&mut self) -> Result<u64> {
        self.array().map(u64::from_le_bytes)
    }

    fn name(&mut self) -> Result<String> {
        let size = self.u64()?;
        ensure!(size <= MAX_NAME_SIZE, OutOfRange, "its name is over {MAX_NAME_SIZE} bytes long");
        let mut name = vec![0; size as usize];
        self.fill(&mut name)?;
        String::from_utf8(name).map_err(|_| error!(InvalidArgument, "its name is not UTF-8"))
    }

    fn value_type(&mut self) -> Result<GGUFValueType> {
        let code = self.u32()?;
        GGUFValueType::from_u32(code)
            .map_err(|_| error!(InvalidArgument, "there is no type of value {code}"))
    }

    fn skip_values(&mut self, value_type: GGUFValueType, count: u64, depth: usize) -> Result<()> {
        ensure!(depth <= MAX_NESTING, OutOfRange, "its arrays nest over {MAX_NESTING} deep");
        if let Some(size) = value_type.size_in_bytes() {
            return self.skip(count.saturating_mul(size as u64));
        }
        for _ in 0..count {
            if value_type == GGUFValueType::String {
                let size = self.u64()?;
                self.skip(size)?;
            } else {
                let item_type = self.value_type()?;
                let item_count = self.u64()?;
                self.skip_values(item_type, item_count, depth + 1)?;
            }
        }
        Ok(())
    }

    fn skip(&mut self, size: u64) -> Result<()> {
        let skipped = io::copy(&mut self.reader.by_ref().take(size), &mut io::sink())?;
        self.position += skipped;
        if skipped == size { Ok(()) } else { Err(truncated()) }
    }
}

fn truncated() -> Error {
    error!(OutOfRange, "the file is truncated within its index")
}
