//! A checkpoint's tensors, by name.

use std::collections::BTreeMap;
use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use hal_core::{Buffer, Device, Result, error};

use crate::format::{self, Listing};
use crate::limits::Budget;
use crate::metadata::Metadata;
use crate::source::{Access, Source};
use crate::{Format, Load, Tensor, Value, checkpoint};

/// The tensors and metadata of one file, or of the shards of a checkpoint. Clones share them.
#[derive(Clone)]
pub struct Weights {
    path: Option<PathBuf>,
    format: Format,
    /// Sorted by name, with none repeated.
    tensors: Arc<[Tensor]>,
    metadata: Arc<Metadata>,
}

impl Weights {
    /// Lists the weights at `path`, which is one of:
    ///
    /// - a `.safetensors`, GGUF or `.irpa` file, told apart by its contents;
    /// - a `model.safetensors.index.json`, or any part of a split GGUF;
    /// - a folder, from which it takes what transformers, diffusers, Mistral's tools or llama.cpp do.
    ///
    /// Only headers are read now. If a file changes after this, reading its tensors fails.
    ///
    /// # Errors
    ///
    /// A shard is missing, a file is truncated or inconsistent, or a folder has several checkpoints
    /// to choose from. The error names the file, and the tensor if there is one to name.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        Self::open_with(path.as_ref(), Access::Read)
    }

    /// Like [`open`](Self::open), but on the CPU new buffers are mapped from the files, not copied.
    ///
    /// They then load at once, and share the system's cache with other processes. Writing to such a
    /// buffer changes neither the file nor any other buffer.
    ///
    /// # Errors
    ///
    /// As for [`open`](Self::open).
    ///
    /// # Safety
    ///
    /// - Nothing changes or truncates the files while a buffer that was loaded from them is alive.
    pub unsafe fn map(path: impl AsRef<Path>) -> Result<Self> {
        Self::open_with(path.as_ref(), Access::Map)
    }

    /// Lists the weights in one file's `contents`, which it keeps rather than copies.
    ///
    /// # Errors
    ///
    /// The contents are of no known format, truncated or inconsistent.
    pub fn from_bytes(contents: impl AsRef<[u8]> + Send + Sync + 'static) -> Result<Self> {
        let source = Arc::new(Source::Memory(Box::new(contents)));
        Ok(Self::new(None, format::list(&source, &mut Budget::new())?))
    }

    fn open_with(path: &Path, access: Access) -> Result<Self> {
        Ok(Self::new(Some(path.to_owned()), checkpoint::list(path, access)?))
    }

    fn new(path: Option<PathBuf>, listing: Listing) -> Self {
        let tied = listing.tied_tensors();
        let Listing { format, mut tensors, metadata } = listing;
        tensors.extend(tied);
        // Only an archive may repeat a name. The first wins, as it does in IREE.
        tensors.sort_by(|a, b| a.name().cmp(b.name()));
        tensors.dedup_by(|later, first| later.name() == first.name());
        Self { path, format, tensors: tensors.into(), metadata: metadata.into() }
    }

    /// The format of its files.
    pub fn format(&self) -> Format {
        self.format
    }

    /// The keys and values that its files store: a GGUF's hyperparameters and vocabulary, a
    /// safetensors file's `__metadata__`, and an index's `metadata`.
    ///
    /// Where shards differ on a key, the index wins, and then the first shard.
    ///
    /// ```
    /// # let path = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/model.gguf");
    /// let weights = hal_weights::Weights::open(path)?;
    /// let metadata = weights.metadata();
    /// assert_eq!(metadata["general.architecture"].as_str(), Some("gpt-oss"));
    /// assert_eq!(metadata["gpt-oss.context_length"].as_u64(), Some(8));
    /// # Ok::<(), hal_core::Error>(())
    /// ```
    pub fn metadata(&self) -> &BTreeMap<String, Value> {
        &self.metadata
    }

    /// Every tensor, sorted by name. A [tied](Tensor::tied_to) weight is there under each name.
    pub fn tensors(&self) -> &[Tensor] {
        &self.tensors
    }

    /// The tensor called `name`.
    ///
    /// # Errors
    ///
    /// `NotFound`, if there is none.
    pub fn tensor(&self, name: &str) -> Result<&Tensor> {
        let index = self.tensors.binary_search_by(|tensor| tensor.name().cmp(name));
        index.map(|index| &self.tensors[index]).map_err(|_| {
            let count = self.tensors.len();
            let missing = error!(NotFound, "tensor {name:?} is not among its {count}");
            missing.context(self.path.as_deref().unwrap_or(Path::new("the file")).display())
        })
    }

    /// Loads every tensor into a new buffer, and returns when any queue can use them.
    ///
    /// Tied weights share one buffer. For only some tensors, given buffers or progress, use a [`Load`].
    ///
    /// # Errors
    ///
    /// As for [`Load::add`] and [`Load::run`].
    pub fn load(&self, device: &Device) -> Result<BTreeMap<String, Buffer>> {
        let mut load = Load::new(&device.queue(0));
        let (stored, tied): (Vec<_>, _) =
            self.tensors.iter().partition(|it| it.tied_to().is_none());
        let mut buffers = BTreeMap::new();
        for tensor in stored.into_iter().chain(tied) {
            let shared = tensor.tied_to().and_then(|name| buffers.get(name)).cloned();
            buffers.insert(tensor.name().to_owned(), shared.map_or_else(|| load.add(tensor), Ok)?);
        }
        // Nothing on the queue can be using new buffers.
        load.submit().unordered().send()?.wait()?;
        Ok(buffers)
    }
}

impl fmt::Debug for Weights {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Weights")
            .field("path", &self.path)
            .field("format", &self.format)
            .field("tensors", &self.tensors.len())
            .finish()
    }
}
