//! IREE's parameter archives: a chain of headers, each with a table of entries, a segment of names
//! and a segment of data. Fields are little-endian and packed; offsets count from their header.

use std::sync::Arc;

use hal_core::{Result, ensure, error};
use serde::Deserialize;

use super::{Format, Listing};
use crate::limits::{Budget, MAX_FIELD_SIZE};
use crate::metadata::Metadata;
use crate::source::Source;
use crate::tensor::{Contents, Layout, in_tensor};
use crate::{DataType, Tensor};

const HEADER_SIZE: u64 = 88;
const ENTRY_ALIGNMENT: u64 = 16;
/// The size of the fields that all types of entry start with.
const MIN_ENTRY_SIZE: u64 = 60;
/// The size of a splat's fields, which are the most that an entry has.
const MAX_ENTRY_SIZE: u64 = MIN_ENTRY_SIZE + 25;

const SKIP: u32 = 0;
const SPLAT: u32 = 1;
const DATA: u32 = 2;
const EXTERNAL: u32 = 3;

pub(super) fn list(source: &Arc<Source>, budget: &mut Budget) -> Result<Listing> {
    let mut tensors = Vec::new();
    let mut next = Some(0);
    while let Some(start) = next {
        let header = Header::read(source, start)?;
        // The header counts as an entry, so that a long chain of empty ones ends too.
        let paid = budget.spend_entries(header.entry_count.saturating_add(1));
        paid.map_err(|it| it.context(format_args!("it claims {} entries", header.entry_count)))?;
        let mut position = 0;
        for index in 0..header.entry_count {
            let entry = header.read_entry(source, position);
            let entry = entry.map_err(|error| error.context(format_args!("entry {index}")))?;
            position += entry.size.next_multiple_of(ENTRY_ALIGNMENT);
            if entry.kind != SKIP {
                budget.spend_bytes(
                    entry.name.len() as u64 + entry.metadata.size.min(MAX_FIELD_SIZE),
                )?;
                let tensor = header.tensor(source, &entry, budget);
                tensors.push(tensor.map_err(in_tensor(&entry.name))?);
            }
        }
        // Last, since a tensor that is cut short makes a better error.
        for Span { offset, size } in [header.entries, header.names, header.storage] {
            source.check_holds(offset, size)?;
        }
        next = header.next;
    }
    Ok(Listing { format: Format::Irpa, tensors, metadata: Metadata::new() })
}

/// Some bytes of the file.
#[derive(Clone, Copy)]
struct Span {
    offset: u64,
    size: u64,
}

struct Header {
    entry_count: u64,
    entries: Span,
    names: Span,
    storage: Span,
    /// Where the next header is.
    next: Option<u64>,
}

struct Entry {
    size: u64,
    kind: u32,
    name: String,
    metadata: Span,
    /// The fields that depend on its kind.
    body: Vec<u8>,
}

impl Header {
    fn read(source: &Source, start: u64) -> Result<Self> {
        let header = source.read(start, HEADER_SIZE).map_err(|it| it.context("its header"))?;
        let mut fields = Fields(&header);
        ensure!(fields.take()? == *b"IRPA", InvalidArgument, "a linked header is not an archive's");
        let major = u16::from_le_bytes(fields.take()?);
        let minor = u16::from_le_bytes(fields.take()?);
        ensure!(
            major == 0 && minor == 0,
            Incompatible,
            "the archive has version {major}.{minor}; only 0.0 is supported"
        );
        let size = fields.u64()?;
        ensure!(
            size == HEADER_SIZE,
            InvalidArgument,
            "a header has {size} bytes, not {HEADER_SIZE}"
        );
        let next = fields.u64()?;
        let _flags = fields.u64()?;
        let archive = Span { offset: start, size: u64::MAX - start };
        Ok(Self {
            next: (next != 0).then(|| start.saturating_add(next)),
            entry_count: fields.u64()?,
            entries: fields.span(archive, "its entry table")?,
            names: fields.span(archive, "its names")?,
            storage: fields.span(archive, "its data")?,
        })
    }

    /// Reads the entry at `position` of the table.
    fn read_entry(&self, source: &Source, position: u64) -> Result<Entry> {
        let room = self.entries.size.saturating_sub(position);
        ensure!(room >= MIN_ENTRY_SIZE, OutOfRange, "it lies outside the table");
        let mut entry = source.read(self.entries.offset + position, room.min(MAX_ENTRY_SIZE))?;
        let size = Fields(&entry).u64()?;
        ensure!(size <= room, OutOfRange, "its {size} bytes overrun the table");
        source.check_holds(self.entries.offset + position, size)?;
        entry.truncate(size as usize);

        let mut fields = Fields(&entry);
        let _size = fields.u64()?;
        let kind = u32::from_le_bytes(fields.take()?);
        let _flags = fields.u64()?;
        let name = fields.span(self.names, "its name")?;
        let metadata = fields.span(self.names, "its metadata")?;
        let _alignment = fields.u64()?;
        let name = if kind == SKIP { String::new() } else { read_name(source, name)? };
        Ok(Entry { size, kind, name, metadata, body: fields.0.to_vec() })
    }

    fn tensor(&self, source: &Arc<Source>, entry: &Entry, budget: &mut Budget) -> Result<Tensor> {
        let mut fields = Fields(&entry.body);
        let size;
        let contents = match entry.kind {
            SPLAT => {
                size = fields.u64()?;
                let pattern: [u8; 16] = fields.take()?;
                let [width] = fields.take()?;
                ensure!(
                    matches!(width, 1 | 2 | 4 | 8 | 16) && size.is_multiple_of(width.into()),
                    InvalidArgument,
                    "a pattern of {width} bytes cannot fill {size} bytes"
                );
                Contents::Splat(pattern[..width.into()].to_vec())
            }
            DATA => {
                let data = fields.span(self.storage, "its data")?;
                size = data.size;
                Contents::At(data.offset)
            }
            EXTERNAL => {
                let advice = "open the file that holds it instead";
                return Err(error!(Unsupported, "its data is in another file: {advice}"));
            }
            kind => return Err(error!(Unsupported, "unknown entry type {kind}")),
        };
        let layout = read_layout(source, entry.metadata)
            .filter(|layout| layout.data_type.size(&layout.shape) == Ok(size));
        budget.spend_shape(layout.as_ref().map_or(0, |layout| layout.shape.len()))?;
        Tensor::new(source, &entry.name, layout, size, contents)
    }
}

fn read_name(source: &Source, Span { offset, size }: Span) -> Result<String> {
    ensure!(size <= MAX_FIELD_SIZE, OutOfRange, "its name is over {MAX_FIELD_SIZE} bytes long");
    String::from_utf8(source.read(offset, size)?)
        .map_err(|_| error!(InvalidArgument, "its name is not UTF-8"))
}

/// The type and shape that IREE's Python packages store in an entry's free-form metadata.
fn read_layout(source: &Source, Span { offset, size }: Span) -> Option<Layout> {
    #[derive(Deserialize)]
    struct Note {
        dtype: String,
        shape: Vec<usize>,
    }
    let metadata = (size <= MAX_FIELD_SIZE).then(|| source.read(offset, size).ok())??;
    let note = metadata.strip_prefix(b"TENSORv0:").or(metadata.strip_prefix(b"PYTORCH:"))?;
    let Note { dtype, shape } = serde_json::from_slice(note).ok()?;
    Some(Layout::new(DataType::from_numpy_name(&dtype)?, shape))
}

/// The fields of a record that are yet to be read.
struct Fields<'a>(&'a [u8]);

impl Fields<'_> {
    fn take<const N: usize>(&mut self) -> Result<[u8; N]> {
        let split = self.0.split_first_chunk();
        let (field, rest) = split.ok_or_else(|| error!(OutOfRange, "truncated archive record"))?;
        self.0 = rest;
        Ok(*field)
    }

    fn u64(&mut self) -> Result<u64> {
        self.take().map(u64::from_le_bytes)
    }

    /// Reads an offset and a size, and gives that part of `segment`.
    fn span(&mut self, segment: Span, what: &str) -> Result<Span> {
        let offset = self.u64()?;
        let size = self.u64()?;
        if size == 0 {
            return Ok(Span { offset: 0, size }); // Writers leave any offset in an empty range.
        }
        ensure!(
            offset.checked_add(size).is_some_and(|end| end <= segment.size),
            OutOfRange,
            "{what}, {size} bytes at offset {offset}, cannot lie within {} bytes",
            segment.size
        );
        Ok(Span { offset: segment.offset + offset, size })
    }
}
