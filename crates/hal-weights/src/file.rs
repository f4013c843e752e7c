//! A file of weights that must stay as it was when it was opened.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, SystemTime};

use hal_core::{Result, ensure};

/// Longer than a tick of the clock that Linux takes files' timestamps from.
const CLOCK_TICK: Duration = Duration::from_millis(12);

pub(crate) struct File {
    /// As the user gave it, for messages.
    pub(crate) path: PathBuf,
    absolute_path: PathBuf,
    /// `None` once it is [closed](Self::close).
    handle: Mutex<Option<Arc<fs::File>>>,
    when_opened: fs::Metadata,
}

impl File {
    pub(crate) fn open(path: &Path) -> Result<Self> {
        let handle = open_regular(path)?;
        let when_opened = handle.metadata()?;
        // Another write in the same tick would not change the timestamp, so let the tick pass.
        if let Some(age) = modified(&when_opened).and_then(|time| time.elapsed().ok()) {
            std::thread::sleep(CLOCK_TICK.saturating_sub(age));
        }
        let handle = Mutex::new(Some(Arc::new(handle)));
        Ok(Self {
            path: path.into(),
            absolute_path: std::path::absolute(path)?,
            handle,
            when_opened,
        })
    }

    /// Its length when it was opened.
    pub(crate) fn len(&self) -> u64 {
        self.when_opened.len()
    }

    /// Gives up its file descriptor. Each later use opens it again by name.
    pub(crate) fn close(&self) {
        *self.handle() = None;
    }

    /// Calls `read`, and then fails if the file has changed, since it may have read new bytes.
    pub(crate) fn read<T>(&self, read: impl FnOnce(&fs::File) -> Result<T>) -> Result<T> {
        let kept = self.handle().clone();
        let handle = kept.map_or_else(|| open_regular(&self.absolute_path).map(Arc::new), Ok)?;
        let outcome = read(&handle);
        let (then, now) = (&self.when_opened, handle.metadata()?);
        ensure!(
            now.len() >= then.len(),
            OutOfRange,
            "the file is truncated: it has changed from {} bytes to {} since it was opened",
            then.len(),
            now.len()
        );
        ensure!(
            now.len() == then.len()
                && modified(&now) == modified(then)
                && !self.was_disguised(&now),
            FailedPrecondition,
            "the file has changed since it was opened: open it again"
        );
        outcome
    }

    /// Whether it was replaced or rewritten and given its old modification time, as `cp -p` may do.
    #[cfg(unix)]
    fn was_disguised(&self, now: &fs::Metadata) -> bool {
        use std::os::unix::fs::MetadataExt;
        let then = &self.when_opened;
        let status_time = |it: &fs::Metadata| (it.ctime(), it.ctime_nsec());
        // Linking, `chmod`, `chown` and renaming also set that time, and change no contents.
        let status = |it: &fs::Metadata| (it.nlink(), it.mode(), it.uid(), it.gid());
        let has_its_name =
            || fs::metadata(&self.absolute_path).is_ok_and(|it| it.ino() == now.ino());
        now.ino() != then.ino()
            || status_time(now) != status_time(then)
                && status(now) == status(then)
                && has_its_name()
    }

    #[cfg(not(unix))]
    fn was_disguised(&self, _: &fs::Metadata) -> bool {
        false
    }

    fn handle(&self) -> MutexGuard<'_, Option<Arc<fs::File>>> {
        self.handle.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

fn modified(metadata: &fs::Metadata) -> Option<SystemTime> {
    metadata.modified().ok()
}

pub(crate) fn open_regular(path: &Path) -> Result<fs::File> {
    // Checked first, because opening a pipe can block forever.
    ensure!(fs::metadata(path)?.is_file(), InvalidArgument, "not a regular file");
    Ok(fs::File::open(path)?)
}
