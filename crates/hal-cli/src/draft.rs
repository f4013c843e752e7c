//! Writing files atomically: an unfinished write leaves the old contents.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use tempfile::TempPath;

/// A file being written. Unless it is committed, dropping it leaves what was there before.
pub(crate) struct Draft {
    file: File,
    pending: Pending,
}

enum Pending {
    /// It is a temporary file beside its destination.
    Rename { from: TempPath, to: PathBuf },
    /// It is the destination, whose own bytes end here.
    Growth { from: u64 },
    /// It is committed, or it is a pipe or a device, where nothing can be taken back.
    Nothing,
}

impl Draft {
    /// Starts an empty file that will take the place of `path`, with the same permissions.
    pub(crate) fn replace(path: &Path) -> io::Result<Self> {
        let permissions = match File::options().append(true).open(path) {
            Ok(file) if file.metadata()?.is_file() => Some(file.metadata()?.permissions()),
            Ok(file) => return Ok(Self { file, pending: Pending::Nothing }),
            Err(error) if error.kind() == io::ErrorKind::NotFound => None,
            Err(error) => return Err(error),
        };
        let to = Self::destination(path)?;
        let mut builder = tempfile::Builder::new();
        let draft = builder.prefix(".hal-").make_in(parent(&to), |path| File::create_new(path))?;
        let (file, from) = draft.into_parts();
        permissions.map_or(Ok(()), |permissions| file.set_permissions(permissions))?;
        Ok(Self { file, pending: Pending::Rename { from, to } })
    }

    /// Starts adding to the end of `path`.
    pub(crate) fn append(path: &Path) -> io::Result<Self> {
        if !path.is_file() {
            return Self::replace(path);
        }
        let file = File::options().append(true).open(path)?;
        Ok(Self { pending: Pending::Growth { from: file.metadata()?.len() }, file })
    }

    /// The canonical name of the file that `path` leads to, which need not exist.
    pub(crate) fn destination(path: &Path) -> io::Result<PathBuf> {
        match fs::canonicalize(path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => match fs::read_link(path) {
                Ok(target) => Self::destination(&parent(path).join(target)),
                Err(_) => Ok(fs::canonicalize(parent(path))?.join(path.file_name().ok_or(error)?)),
            },
            found => found,
        }
    }

    pub(crate) fn file(&self) -> &File {
        &self.file
    }

    /// The temporary file, for a writer that opens it by name.
    pub(crate) fn temporary_path(&self) -> Option<&Path> {
        match &self.pending {
            Pending::Rename { from, .. } => Some(from),
            _ => None,
        }
    }

    pub(crate) fn commit(mut self) -> io::Result<()> {
        if !matches!(self.pending, Pending::Nothing) {
            // Some file systems only now say that the disk is full.
            self.file.sync_data()?;
        }
        match std::mem::replace(&mut self.pending, Pending::Nothing) {
            Pending::Rename { from, to } => Ok(from.persist(to)?),
            _ => Ok(()),
        }
    }
}

impl Drop for Draft {
    fn drop(&mut self) {
        if let Pending::Growth { from } = self.pending {
            let _ = self.file.set_len(from);
        }
    }
}

fn parent(path: &Path) -> &Path {
    path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."))
}
