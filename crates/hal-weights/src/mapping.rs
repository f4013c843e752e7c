//! Memory maps of a file. Its tensors share one, because Linux allows a process only 65,530.

use std::fs::File;
use std::ops::Range;
use std::sync::{Arc, Mutex, PoisonError, Weak};

use hal_core::{Error, Result};
use memmap2::{MmapOptions, MmapRaw};

use crate::ranges::Ranges;

/// A tensor needs another mapping each time that it is loaded again. Past this many, it is copied.
const MAX_MAPPINGS: usize = 16;

/// The copy-on-write mappings of one whole file, each with the bytes that it has given out.
#[derive(Default)]
pub(crate) struct Mappings(Mutex<Vec<(Weak<MmapRaw>, Ranges<()>)>>);

impl Mappings {
    /// A mapping of `file` in which no earlier caller was given any of `bytes`.
    ///
    /// # Safety
    ///
    /// - The file does not change while the mapping is alive.
    pub(crate) unsafe fn reserve(
        &self,
        file: &File,
        bytes: Range<u64>,
    ) -> Result<Option<Arc<MmapRaw>>> {
        let mut mappings = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        mappings.retain(|(mapping, _)| mapping.strong_count() > 0);
        for (mapping, taken) in mappings.iter_mut() {
            if let Some(mapping) = mapping.upgrade()
                && taken.insert(bytes.clone(), ()).is_ok()
            {
                return Ok(Some(mapping));
            }
        }
        if mappings.len() == MAX_MAPPINGS {
            return Ok(None);
        }
        // SAFETY: the caller promises that the file does not change.
        let mapping = unsafe { MmapOptions::new().no_reserve_swap().map_copy(file) };
        let mapping = mapping.map_err(|cause| Error::from(cause).context("cannot map it"))?;
        let (mapping, mut taken) = (Arc::new(MmapRaw::from(mapping)), Ranges::default());
        _ = taken.insert(bytes, ());
        mappings.push((Arc::downgrade(&mapping), taken));
        Ok(Some(mapping))
    }
}
