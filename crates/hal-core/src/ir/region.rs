//! The bytes that commands touch.

use std::ops::Range;

/// The table's entry for pinned memory that holds the data of updates.
const UPDATES: u32 = 0;
/// Its entry for pinned memory, new for each submission, in which the device reports to the host.
pub(crate) const REPORTS: u32 = 1;

/// Bytes at a fixed distance from one entry of [`Work::table`](crate::backend::Work::table).
#[derive(Clone, Copy, Debug)]
pub struct Region {
    pub(crate) entry: u32,
    pub(crate) access: Access,
    pub(crate) offset: usize,
    pub(crate) len: usize,
    pub(crate) is_bound: bool,
}

impl Region {
    /// Bytes that the device writes for the host to read.
    pub(crate) const fn report(offset: usize, len: usize) -> Self {
        Self { entry: REPORTS, access: Access::Write, offset, len, is_bound: false }
    }

    /// Bytes of the data of updates.
    pub(crate) const fn update(offset: usize, len: usize) -> Self {
        Self { entry: UPDATES, access: Access::Read, offset, len, is_bound: false }
    }

    /// No bytes, but the [`word`](Self::word) of `entry`.
    pub(crate) const fn variable(entry: u32) -> Self {
        Self { entry, access: Access::Read, offset: 0, len: 0, is_bound: false }
    }

    /// Whether it is of a [slot](crate::Slot) that each submission binds. Others seldom move.
    pub fn is_bound(&self) -> bool {
        self.is_bound
    }

    /// Which entry of the table it moves with.
    pub fn entry(&self) -> usize {
        self.entry as usize
    }

    /// How many bytes it has.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether it has none, as only a dispatch's or a native operation's operand can.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Where it lies in a submission with `table`.
    pub fn resolve(&self, table: &[u64]) -> Extent {
        Extent { address: table[self.entry()] + self.offset as u64, len: self.len }
    }

    pub(crate) fn word(&self, table: &[u64]) -> Word {
        Word(self.resolve(table).address)
    }

    pub(crate) fn range(&self) -> Range<usize> {
        self.offset..self.offset + self.len
    }
}

/// Names a variable among those of all recorders.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct VariableId {
    pub(crate) recorder: u64,
    /// Its place among its recorder's variables.
    pub(crate) index: u32,
    pub(crate) size: u8,
    pub(crate) kind: Option<crate::ScalarKind>,
}

/// One entry of a table: an address, or a variable's bytes with zeros after them.
#[derive(Clone, Copy)]
pub(crate) struct Word(pub(crate) u64);

impl Word {
    /// `value` has at most eight bytes.
    pub(crate) fn of(value: &[u8]) -> Self {
        let mut bytes = [0; 8];
        bytes[..value.len()].copy_from_slice(value);
        Self(u64::from_ne_bytes(bytes))
    }

    pub(crate) fn bytes(self) -> [u8; 8] {
        self.0.to_ne_bytes()
    }

    /// The value of a `u32` variable.
    pub(crate) fn count(self) -> u32 {
        bytemuck::pod_read_unaligned(&self.bytes()[..4])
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

/// How an operation uses some bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Access {
    /// Only reads them.
    Read,
    /// Reads them, and is ordered as if it wrote them. A failure leaves no error in them.
    MayWrite,
    /// Reads and writes them.
    Write,
    /// Writes them without reading.
    Overwrite,
}

impl Access {
    /// Whether it is ordered as a write.
    pub(crate) fn writes(self) -> bool {
        self != Self::Read
    }
}
