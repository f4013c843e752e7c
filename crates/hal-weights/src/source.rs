//! Where weights are read from: a file, or its contents in memory.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use hal_core::{Error, Result, ensure};
use memmap2::{MmapMut, MmapOptions};

/// Whether a file's bytes may be used where they are.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Access {
    Read,
    /// Whoever opens the file promises that it stays as it is while it is mapped.
    Map,
}

/// Bytes that any number of threads can read at once, from any offset.
pub(crate) enum Source {
    File { file: File, path: PathBuf, access: Access },
    Memory(Box<dyn AsRef<[u8]> + Send + Sync>),
}

impl Source {
    pub(crate) fn open(path: &Path, access: Access) -> Result<Arc<Self>> {
        // Before it is opened, which would wait for ever on a pipe.
        ensure!(fs::metadata(path)?.is_file(), InvalidArgument, "not a regular file");
        Ok(Arc::new(Self::File { file: File::open(path)?, path: path.to_owned(), access }))
    }

    pub(crate) fn path(&self) -> Option<&Path> {
        match self {
            Self::File { path, .. } => Some(path),
            Self::Memory(_) => None,
        }
    }

    /// Its length as of now.
    pub(crate) fn len(&self) -> Result<u64> {
        Ok(match self {
            Self::File { file, .. } => file.metadata()?.len(),
            Self::Memory(bytes) => (**bytes).as_ref().len() as u64,
        })
    }

    /// Fails unless it holds `size` bytes at `offset`.
    pub(crate) fn check_holds(&self, offset: u64, size: u64) -> Result<()> {
        let len = self.len()?;
        ensure!(
            offset.checked_add(size).is_some_and(|end| end <= len),
            OutOfRange,
            "the file is truncated: it has {len} bytes, too few for {size} at offset {offset}"
        );
        Ok(())
    }

    pub(crate) fn read_into(&self, offset: u64, bytes: &mut [u8]) -> Result<()> {
        let mut reader = Reader { source: self, offset };
        io::Read::read_exact(&mut reader, bytes)
            .or_else(|cause| self.check_holds(offset, bytes.len() as u64).and(Err(cause.into())))
    }

    pub(crate) fn read(&self, offset: u64, size: u64) -> Result<Vec<u8>> {
        self.check_holds(offset, size)?;
        let mut bytes = vec![0; size as usize];
        self.read_into(offset, &mut bytes).map(|()| bytes)
    }

    /// Reads in order from the start.
    pub(crate) fn reader(&self) -> impl io::Read {
        Reader { source: self, offset: 0 }
    }

    /// A private view of some of the file, if it may be mapped. Writes never reach the file.
    pub(crate) fn map(&self, offset: u64, len: usize) -> Option<Result<MmapMut>> {
        let Self::File { file, access: Access::Map, .. } = self else { return None };
        // SAFETY: `Access::Map` is the opener's promise that the file stays as it is.
        let mapping =
            unsafe { MmapOptions::new().offset(offset).len(len).no_reserve_swap().map_copy(file) };
        Some(mapping.map_err(|cause| Error::from(cause).context("cannot map it")))
    }
}

struct Reader<'a> {
    source: &'a Source,
    offset: u64,
}

impl io::Read for Reader<'_> {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        let count = match self.source {
            #[cfg(unix)]
            Source::File { file, .. } => {
                std::os::unix::fs::FileExt::read_at(file, bytes, self.offset)?
            }
            #[cfg(windows)]
            Source::File { file, .. } => {
                std::os::windows::fs::FileExt::seek_read(file, bytes, self.offset)?
            }
            Source::Memory(all) => {
                (**all).as_ref().get(self.offset as usize..).unwrap_or_default().read(bytes)?
            }
        };
        self.offset += count as u64;
        Ok(count)
    }
}
