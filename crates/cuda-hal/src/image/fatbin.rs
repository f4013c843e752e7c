//! Reads a fatbin: a header, then members that each hold a cubin or PTX, perhaps compressed.

use std::borrow::Cow;
use std::collections::HashMap;
use std::fmt::Display;
use std::io::Read;

use hal_core::{Result, ensure, error};
use ruzstd::decoding::StreamingDecoder;

use super::bytes::{first, range, record};
use super::module::{Contents, Entry, SharedMemoryUse};
use super::{cubin, ptx};

const MAGIC: u32 = 0xba55_ed50;
const KIND_PTX: u16 = 1;
const KIND_CUBIN: u16 = 2;
const KIND_CONCATENATED: u16 = 0x100;
const FLAG_LZ4: u64 = 0x2000;
const FLAG_ZSTD: u64 = 0x8000;

/// What the compressed members may expand to, all together.
const MAX_EXPANDED: u64 = 1 << 30;

record! {
    struct Header {
        _magic: u32,
        version: u16,
        header_len: u16,
        body_len: u64,
    }
}

record! {
    struct MemberHeader {
        kind: u16,
        _version: u16,
        header_len: u32,
        payload_len: u64,
        compressed_len: u32,
        options_offset: u32,
        _target: [u32; 2],
        name_offset: u32,
        name_len: u32,
        flags: u64,
        _reserved: u64,
        expanded_len: u64,
    }
}

/// The same fatbin, with a member for each part that `nvcc --concat` has compressed as one. A CUDA
/// 13.0 driver finds no code in such a member.
pub(super) fn separate(bytes: &[u8]) -> Result<Cow<'_, [u8]>> {
    let members = members(bytes)?;
    if members.iter().all(|member| member.kind != KIND_CONCATENATED) {
        return Ok(bytes.into());
    }
    let mut body = Vec::new();
    for (index, member) in members.iter().enumerate() {
        match member.kind {
            KIND_CONCATENATED => add_parts(&mut body, member)
                .map_err(|error| error.context(format_args!("member {index}")))?,
            _ => body.extend(member.whole),
        }
    }
    let header = Header {
        _magic: MAGIC,
        version: 1,
        header_len: Header::LEN as u16,
        body_len: body.len() as u64,
    };
    Ok([header.to_bytes(), body].concat().into())
}

/// The parts' headers lie in the member's own, and their code in its payload.
fn add_parts(body: &mut Vec<u8>, member: &Member<'_>) -> Result<()> {
    let [count, _table_len]: [u32; 2] = first(member.options, "a table of parts")?;
    let mut headers = &member.options[size_of::<[u32; 2]>()..];
    let code = member.code()?;
    let mut code = &code[..];
    for _ in 0..count {
        let mut header = MemberHeader::read(headers, "a part's header")?;
        let header_len = part_header_len(&header, headers)?;
        let strings =
            &range(headers, 0, header_len as u64, "a part's header")?[MemberHeader::LEN..];
        let part = range(code, 0, header.payload_len, "a part")?;
        headers = &headers[header_len..];
        code = &code[part.len()..];

        // The padding ends PTX with a NUL, and aligns the next member.
        let padding = &[0; 8][part.len() % 8..];
        header.header_len = header_len as u32;
        header.payload_len += padding.len() as u64;
        body.extend([&header.to_bytes(), strings, part, padding].concat());
    }
    Ok(())
}

/// Reads a fatbin that is [separated](separate).
pub(super) fn read(bytes: &[u8]) -> Result<Contents> {
    let mut union = Union::default();
    for (index, member) in members(bytes)?.iter().enumerate() {
        let read = match member.kind {
            KIND_PTX => ptx::read,
            KIND_CUBIN => cubin::read,
            _ => continue,
        };
        let contents = member.code().and_then(|code| read(&code));
        union.add(contents.map_err(|error| error.context(format_args!("member {index}")))?);
    }
    let all = union.contents;
    ensure!(!all.architectures.is_empty(), InvalidArgument, "it holds neither a cubin nor PTX");
    Ok(all)
}

/// The contents of all members together.
#[derive(Default)]
struct Union {
    contents: Contents,
    /// Where each kernel is among the entries.
    positions: HashMap<String, usize>,
}

impl Union {
    fn add(&mut self, contents: Contents) {
        let all = &mut self.contents;
        all.architectures.extend(contents.architectures);
        all.ptx_version = all.ptx_version.max(contents.ptx_version);
        all.calls_device_runtime |= contents.calls_device_runtime;
        all.symbols.merge(contents.symbols);
        for entry in contents.entries {
            let position = *self.positions.entry(entry.symbol.clone()).or_insert(all.entries.len());
            match all.entries.get_mut(position) {
                Some(known) => keep_common(known, &entry),
                None => all.entries.push(entry),
            }
        }
    }
}

/// A part's header gives no length of its own. It ends with its last string and that one's NUL,
/// padded to 8 bytes.
fn part_header_len(header: &MemberHeader, bytes: &[u8]) -> Result<usize> {
    let end = |offset: u32, len: u32| offset as usize + len as usize + 1;
    let mut len = MemberHeader::LEN.max(end(header.name_offset, header.name_len));
    if header.options_offset != 0 {
        let options = bytes.get(header.options_offset as usize..).unwrap_or_default();
        let [offset, options_len] = first(options, "a part's options")?;
        len = len.max(end(offset, options_len));
    }
    Ok(len.next_multiple_of(8))
}

pub(super) fn is_fatbin(bytes: &[u8]) -> bool {
    bytes.starts_with(&MAGIC.to_le_bytes())
}

/// Forgets what differs between two builds of a kernel, since the driver may pick either.
fn keep_common(known: &mut Entry, other: &Entry) {
    known.param_sizes.take_if(|sizes| other.param_sizes.as_ref() != Some(sizes));
    if known.param_sizes.is_none() {
        known.param_uses.clear();
    } else if known.param_uses.is_empty() {
        known.param_uses.clone_from(&other.param_uses);
    }
    for (usage, other) in known.param_uses.iter_mut().zip(&other.param_uses) {
        usage.kind.take_if(|kind| other.kind != Some(*kind));
        usage.stores_through.extend(&other.stores_through);
        usage.escapes |= other.escapes;
    }
    known.required_threads.take_if(|size| other.required_threads != Some(*size));
    known.max_threads.take_if(|size| other.max_threads != Some(*size));
    if other.needs.grid_in_clusters {
        // Its grid cannot be given without that size, so the size stays.
        known.needs.grid_in_clusters = true;
        known.cluster = other.cluster;
    } else if !known.needs.grid_in_clusters {
        known.cluster.take_if(|size| other.cluster != Some(*size));
    }
    if known.needs.shared_memory != other.needs.shared_memory {
        known.needs.shared_memory = SharedMemoryUse::Possible;
    }
    // Only PTX shows it, and it only ever explains a fault.
    known.needs.grid_barrier |= other.needs.grid_barrier;
}

fn members(bytes: &[u8]) -> Result<Vec<Member<'_>>> {
    let header = Header::read(bytes, "the header")?;
    let version = header.version;
    ensure!(version == 1, Incompatible, "it has version {version}, and only 1 is known");
    let mut rest = range(bytes, header.header_len.into(), header.body_len, "the body")?;

    let mut members = Vec::new();
    while !rest.is_empty() {
        let header = MemberHeader::read(rest, "a member's header")?;
        let start = header.header_len as usize;
        ensure!(
            start >= MemberHeader::LEN,
            InvalidArgument,
            "a member's header has only {start} bytes"
        );
        let payload = range(rest, start as u64, header.payload_len, "a member")?;
        range(rest, header.name_offset.into(), header.name_len.into(), "a member's name")?;
        let options = rest.get(header.options_offset as usize..start).unwrap_or_default();
        let whole;
        (whole, rest) = rest.split_at(start + payload.len());

        let compression = header.flags & (FLAG_LZ4 | FLAG_ZSTD);
        let mut member =
            Member { kind: header.kind, whole, options, payload, compression, expanded_len: 0 };
        if compression != 0 {
            member.payload = range(payload, 0, header.compressed_len.into(), "compressed code")?;
            member.expanded_len = header.expanded_len;
        }
        members.push(member);
    }

    let expanded = members.iter().map(|member| member.expanded_len).fold(0, u64::saturating_add);
    ensure!(
        expanded <= MAX_EXPANDED,
        OutOfRange,
        "it expands to {expanded} bytes, and the limit is {MAX_EXPANDED}"
    );
    Ok(members)
}

struct Member<'a> {
    kind: u16,
    /// Its header and payload.
    whole: &'a [u8],
    /// The end of its header, which depends on its kind.
    options: &'a [u8],
    payload: &'a [u8],
    compression: u64,
    expanded_len: u64,
}

impl Member<'_> {
    fn code(&self) -> Result<Cow<'_, [u8]>> {
        let corrupt = |cause: &dyn Display| error!(InvalidArgument, "cannot decompress: {cause}");
        let mut code = Vec::new();
        match self.compression {
            0 => return Ok(self.payload.into()),
            FLAG_LZ4 => {
                // LZ4 cannot expand further, so a false length allocates little.
                code.resize((self.expanded_len as usize).min(255 * self.payload.len()), 0);
                let len = lz4_flex::block::decompress_into(self.payload, &mut code);
                code.truncate(len.map_err(|cause| corrupt(&cause))?);
            }
            _ => {
                let decoder =
                    StreamingDecoder::new(self.payload).map_err(|cause| corrupt(&cause))?;
                let mut bounded = decoder.take(self.expanded_len + 1);
                bounded.read_to_end(&mut code).map_err(|cause| corrupt(&cause))?;
            }
        }
        ensure!(
            code.len() as u64 == self.expanded_len,
            InvalidArgument,
            "it does not expand to the {} bytes that its header gives",
            self.expanded_len
        );
        Ok(code.into())
    }
}
