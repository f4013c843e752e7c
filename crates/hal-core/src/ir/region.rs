//! The bytes that commands touch.

use std::ops::Range;

/// The table's entry for pinned memory that holds the data of updates.
pub(crate) const UPDATES: u32 = 0;
/// Its entry for pinned memory, new for each submission, in which the device reports to the host.
pub(crate) const REPORTS: u32 = 1;

/// Bytes at a fixed distance from one entry of [`Work::table`](crate::backend::Work::table).
#[derive(Clone, Copy, Debug)]
pub struct Region {
    pub(crate) entry: u32,
    pub(crate) access: Access,
    pub(crate) offset: usize,
    pub(crate) len: usize,
}

impl Region {
    /// Which entry of the table it moves with.
    pub fn entry(&self) -> usize {
        self.entry as usize
    }

    /// How many bytes it has.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether it has none, as only an argument or a native operation's operand can.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Where it lies in a submission with `table`.
    pub fn resolve(&self, table: &[u64]) -> Extent {
        Extent { address: table[self.entry()] + self.offset as u64, len: self.len }
    }

    pub(crate) fn range(&self) -> Range<usize> {
        self.offset..self.offset + self.len
    }
}

/// Bytes at a device address.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Extent {
    /// The first byte's address.
    pub address: u64,
    /// How many bytes.
    pub len: usize,
}

/// Writing includes reading: the two are ordered alike.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Access {
    Read,
    Write,
}
