//! Reading the index of one file. Each format's module gives tensors that lie within the file.

mod gguf;
mod irpa;
mod safetensors;

use std::fmt;
use std::sync::Arc;

use hal_core::{Result, error};

use crate::Tensor;
use crate::source::Source;

/// Far above any real tensor's, so that a damaged file cannot ask for a huge allocation.
const MAX_NAME_SIZE: u64 = 4096;

/// A kind of file that holds weights.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Format {
    /// Hugging Face's `.safetensors`.
    Safetensors,
    /// llama.cpp's `.gguf`.
    Gguf,
    /// IREE's parameter archive, `.irpa`.
    Irpa,
}

impl Format {
    /// The format that a file claims by its `start`, of which 16 bytes are enough.
    pub fn detect(start: &[u8]) -> Option<Self> {
        match start {
            [b'I', b'R', b'P', b'A', ..] => Some(Self::Irpa),
            [b'G', b'G', b'U', b'F', ..] => Some(Self::Gguf),
            // The zeros are the top of the index's size, which text cannot imitate.
            [_, _, _, _, 0, 0, 0, 0, b'{', ..] => Some(Self::Safetensors),
            _ => None,
        }
    }
}

impl fmt::Display for Format {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Safetensors => "safetensors",
            Self::Gguf => "GGUF",
            Self::Irpa => "IREE parameter archive",
        })
    }
}

/// What one file holds.
pub(crate) struct Listing {
    pub(crate) format: Format,
    pub(crate) tensors: Vec<Tensor>,
    /// Its place in a checkpoint of several files, if it says so itself. Only GGUF does.
    pub(crate) part: Option<Part>,
}

/// One of `count` files, numbered from 1.
#[derive(Clone, Copy)]
pub(crate) struct Part {
    pub(crate) number: u32,
    pub(crate) count: u32,
}

pub(crate) fn list(source: &Arc<Source>) -> Result<Listing> {
    let start = source.read(0, source.len()?.min(32))?;
    let format = Format::detect(&start).ok_or_else(|| match &start[..] {
        [] => error!(InvalidArgument, "the file is empty"),
        start if start.starts_with(b"version https://git-lfs") => {
            error!(InvalidArgument, "it is a Git LFS pointer, not weights: run `git lfs pull`")
        }
        _ => error!(InvalidArgument, "neither an .irpa nor a .safetensors nor a GGUF file"),
    })?;
    let whole = |tensors| Listing { format, tensors, part: None };
    match format {
        Format::Safetensors => safetensors::list(source).map(whole),
        Format::Gguf => gguf::list(source),
        Format::Irpa => irpa::list(source).map(whole),
    }
}
