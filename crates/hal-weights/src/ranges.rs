//! Ranges of bytes that do not overlap, each with a value.

use std::collections::BTreeMap;
use std::ops::Range;

/// From each range's start to its end and its value.
pub(crate) struct Ranges<T>(BTreeMap<u64, (u64, T)>);

impl<T> Default for Ranges<T> {
    fn default() -> Self {
        Self(BTreeMap::new())
    }
}

impl<T: Copy> Ranges<T> {
    /// Adds `range`, or fails with the value of one that it overlaps.
    pub(crate) fn insert(&mut self, range: Range<u64>, value: T) -> Result<(), T> {
        if range.is_empty() {
            return Ok(());
        }
        if let Some((_, &(end, other))) = self.0.range(..range.end).next_back()
            && end > range.start
        {
            return Err(other);
        }
        self.0.insert(range.start, (range.end, value));
        Ok(())
    }
}
