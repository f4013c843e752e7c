//! Arrays that may be large. They move a piece at a time, so none is ever in memory twice.

use std::hash::{DefaultHasher, Hasher};
use std::io::{self, Write};

use anyhow::Result;
use hal_core::{Buffer, Device};

use crate::array::{Array, ArrayType, text};

/// Large enough for a transfer's fixed cost not to matter.
const PIECE_BYTES: usize = 1 << 20;

pub(crate) enum Stored {
    Host(Array),
    Device(ArrayType, Buffer),
}

/// Moves `bytes` to the device, giving the host's memory back as it goes.
pub(crate) fn upload(device: &Device, mut bytes: Vec<u8>) -> Result<Buffer> {
    let buffer = device.allocate_uninit(bytes.len())?;
    while !bytes.is_empty() {
        let start = bytes.len().saturating_sub(16 * PIECE_BYTES);
        buffer.slice(start..bytes.len())?.upload(&bytes[start..])?;
        bytes.truncate(start);
        bytes.shrink_to_fit();
    }
    Ok(buffer)
}

impl Stored {
    pub(crate) fn ty(&self) -> &ArrayType {
        match self {
            Self::Host(Array { ty, .. }) | Self::Device(ty, _) => ty,
        }
    }

    /// Its bytes in order, cut between elements.
    pub(crate) fn pieces(&self) -> impl Iterator<Item = Result<Vec<u8>>> {
        let len = match self {
            Self::Host(array) => array.bytes.len(),
            Self::Device(_, buffer) => buffer.len(),
        };
        let step = PIECE_BYTES.next_multiple_of(self.ty().element_size().unwrap_or(1));
        (0..len).step_by(step).map(move |start| {
            let range = start..len.min(start + step);
            Ok(match self {
                Self::Host(array) => array.bytes[range].to_vec(),
                Self::Device(_, buffer) => buffer.slice(range)?.download()?,
            })
        })
    }

    pub(crate) fn to_array(&self) -> Result<Array> {
        Ok(match self {
            Self::Host(array) => array.clone(),
            Self::Device(ty, buffer) => Array { ty: ty.clone(), bytes: buffer.download()? },
        })
    }

    /// Tells whether it has changed, without keeping a copy.
    pub(crate) fn fingerprint(&self) -> Result<u64> {
        let mut hasher = DefaultHasher::new();
        self.pieces().try_for_each(|piece| piece.map(|piece| hasher.write(&piece)))?;
        Ok(hasher.finish())
    }

    /// Prints `label`, then at most `limit` elements, as one line.
    pub(crate) fn print(&self, label: &str, limit: usize) -> Result<()> {
        let mut out = io::BufWriter::new(io::stdout().lock());
        write!(out, "{label}")?;
        text::write(&mut out, self.ty(), self.pieces(), limit)?;
        writeln!(out)?;
        Ok(out.flush()?)
    }
}
