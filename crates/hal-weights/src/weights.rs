//! A checkpoint's tensors, by name.

use std::collections::BTreeMap;
use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use hal_core::{Buffer, Device, Result, error};

use crate::format::{self, Listing};
use crate::source::{Access, Source};
use crate::{Format, Load, Tensor, checkpoint};

/// The tensors of one file, or of the shards of a checkpoint. Clones share the open files.
#[derive(Clone)]
pub struct Weights {
    path: Option<PathBuf>,
    format: Format,
    /// Sorted by name, with none repeated.
    tensors: Arc<[Tensor]>,
}

impl Weights {
    /// Reads the index of the weights at `path`, which is one of:
    ///
    /// - a `.safetensors`, GGUF or `.irpa` file, told apart by its contents;
    /// - a `model.safetensors.index.json`, or the first file of a split GGUF;
    /// - a folder that holds one checkpoint.
    ///
    /// # Errors
    ///
    /// A missing shard, or a file that is truncated or inconsistent. The error names the file, and
    /// the tensor if there is one to name.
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

    /// Reads the index of one file's `contents`, which it keeps rather than copies.
    ///
    /// # Errors
    ///
    /// The contents are of no known format, truncated or inconsistent.
    pub fn from_bytes(contents: impl AsRef<[u8]> + Send + Sync + 'static) -> Result<Self> {
        let source = Arc::new(Source::Memory(Box::new(contents)));
        Ok(Self::new(None, format::list(&source)?))
    }

    fn open_with(path: &Path, access: Access) -> Result<Self> {
        Ok(Self::new(Some(path.to_owned()), checkpoint::list(path, access)?))
    }

    fn new(path: Option<PathBuf>, Listing { format, mut tensors, .. }: Listing) -> Self {
        // Only an archive may repeat a name. The first wins, as it does in IREE.
        tensors.sort_by(|a, b| a.name().cmp(b.name()));
        tensors.dedup_by(|later, first| later.name() == first.name());
        Self { path, format, tensors: tensors.into() }
    }

    /// The format of its files.
    pub fn format(&self) -> Format {
        self.format
    }

    /// Every tensor, sorted by name.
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
    /// For only some tensors, given buffers or progress, use a [`Load`].
    ///
    /// # Errors
    ///
    /// As for [`Load::add`] and [`Load::run`].
    pub fn load(&self, device: &Device) -> Result<BTreeMap<String, Buffer>> {
        let mut load = Load::new(&device.queue(0));
        let add = |tensor: &Tensor| Ok((tensor.name().to_owned(), load.add(tensor)?));
        let buffers = self.tensors.iter().map(add).collect::<Result<_>>()?;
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
