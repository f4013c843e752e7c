//! Reading the header of one file. Each format's module gives tensors that lie within the file.

pub(crate) mod foreign;
mod gguf;
mod irpa;
mod safetensors;

use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;

use hal_core::Result;

use crate::Tensor;
use crate::limits::Budget;
use crate::metadata::Metadata;
use crate::source::Source;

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
            // The header's size is under 256 MiB, which tells it from text and from other magic numbers.
            [_, _, _, 0..16, 0, 0, 0, 0, b'{' | b' ' | b'\t' | b'\r' | b'\n', ..] => {
                Some(Self::Safetensors)
            }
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

/// What a file holds, or all the files of a checkpoint.
pub(crate) struct Listing {
    pub(crate) format: Format,
    pub(crate) tensors: Vec<Tensor>,
    pub(crate) metadata: Metadata,
}

impl Listing {
    /// The other names of tensors that are stored once.
    ///
    /// safetensors' `save_model` and huggingface_hub drop all but one of a group of tied tensors, and
    /// write `dropped name: stored name` into the metadata.
    pub(crate) fn tied_tensors(&self) -> Vec<Tensor> {
        if self.format != Format::Safetensors {
            return Vec::new();
        }
        let stored: HashMap<_, _> = self.tensors.iter().map(|it| (it.name(), it)).collect();
        let is_dropped = |name: &str| name != "format" && !stored.contains_key(name);
        let dropped = self.metadata.iter().filter(|(name, _)| is_dropped(name));
        dropped.filter_map(|(name, value)| Some(stored.get(value.as_str()?)?.tie(name))).collect()
    }
}

pub(crate) fn list(source: &Arc<Source>, budget: &mut Budget) -> Result<Listing> {
    let start = source.read(0, source.len().min(foreign::START_SIZE))?;
    match Format::detect(&start) {
        Some(Format::Safetensors) => safetensors::list(source, budget),
        Some(Format::Gguf) => gguf::list(source, budget),
        Some(Format::Irpa) => irpa::list(source, budget),
        None => {
            let extension = source.file().and_then(|file| file.path.extension()?.to_str());
            Err(foreign::explain(&start, extension.unwrap_or_default()))
        }
    }
}
