//! Where weights are read from: a file, or its contents in memory.

use std::ops::Range;
use std::path::Path;
use std::sync::Arc;
use std::{fs, io};

use hal_core::{Result, ensure};
use memmap2::MmapRaw;

use crate::file::File;
use crate::mapping::Mappings;

/// Whether a file may be mapped into memory.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Access {
    Read,
    /// Whoever opens the file promises that it does not change while it is mapped.
    Map,
}

/// Bytes that any number of threads can read at once, from any offset.
pub(crate) enum Source {
    /// It has mappings only with [`Access::Map`].
    File(Box<File>, Option<Mappings>),
    Memory(Box<dyn AsRef<[u8]> + Send + Sync>),
}

impl Source {
    pub(crate) fn open(path: &Path, access: Access) -> Result<Arc<Self>> {
        let mappings = (access == Access::Map).then(Mappings::default);
        Ok(Arc::new(Self::File(Box::new(File::open(path)?), mappings)))
    }

    pub(crate) fn file(&self) -> Option<&File> {
        match self {
            Self::File(file, _) => Some(file),
            Self::Memory(_) => None,
        }
    }

    pub(crate) fn len(&self) -> u64 {
        match self {
            Self::File(file, _) => file.len(),
            Self::Memory(bytes) => (**bytes).as_ref().len() as u64,
        }
    }

    /// Fails unless it holds `size` bytes at `offset`.
    pub(crate) fn check_holds(&self, offset: u64, size: u64) -> Result<()> {
        let len = self.len();
        ensure!(
            offset.checked_add(size).is_some_and(|end| end <= len),
            OutOfRange,
            "the file is truncated: it has {len} bytes, too few for {size} at offset {offset}"
        );
        Ok(())
    }

    pub(crate) fn check_unchanged(&self) -> Result<()> {
        self.file().map_or(Ok(()), |file| file.read(|_| Ok(())))
    }

    pub(crate) fn read_into(&self, offset: u64, bytes: &mut [u8]) -> Result<()> {
        self.check_holds(offset, bytes.len() as u64)?;
        self.read_from(offset, |reader| Ok(reader.read_exact(bytes)?))
    }

    pub(crate) fn read(&self, offset: u64, size: u64) -> Result<Vec<u8>> {
        self.check_holds(offset, size)?;
        let mut bytes = vec![0; size as usize];
        self.read_into(offset, &mut bytes).map(|()| bytes)
    }

    /// Calls `read` with a reader that starts at `offset`, which is within the source.
    pub(crate) fn read_from<T>(
        &self,
        offset: u64,
        read: impl FnOnce(&mut dyn io::Read) -> Result<T>,
    ) -> Result<T> {
        match self {
            Self::File(file, _) => file.read(|file| read(&mut Reader { file, offset })),
            Self::Memory(bytes) => read(&mut &(**bytes).as_ref()[offset as usize..]),
        }
    }

    /// A mapping of the whole file in which `bytes` are the caller's alone, if it may be mapped.
    pub(crate) fn map(&self, bytes: Range<u64>) -> Result<Option<Arc<MmapRaw>>> {
        let Self::File(file, Some(mappings)) = self else { return Ok(None) };
        // SAFETY: it has mappings only if its opener promised that the file does not change.
        file.read(|file| unsafe { mappings.reserve(file, bytes) })
    }
}

/// Reads a file without using its cursor, which threads share.
struct Reader<'a> {
    file: &'a fs::File,
    offset: u64,
}

impl io::Read for Reader<'_> {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        #[cfg(unix)]
        let count = std::os::unix::fs::FileExt::read_at(self.file, bytes, self.offset)?;
        #[cfg(windows)]
        let count = std::os::windows::fs::FileExt::seek_read(self.file, bytes, self.offset)?;
        self.offset += count as u64;
        Ok(count)
    }
}
