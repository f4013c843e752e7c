//! Fills, copies and small uploads, as kernels.
//!
//! A graph's own fill and copy nodes are slower, and crash the driver once their memory is released.
//! An upload's bytes travel as a kernel's arguments, so they need no pinned memory.

use hal_core::{Device, Result};

use crate::plan::{Code, Kernels};

/// The most threads of a fill or a copy. The driver does a larger one.
const UNIT_LIMIT: usize = 1 << 22;
const THREADS: u32 = 256;

/// The table of `upload`: each row is an address, and bytes to store there.
const ROWS: usize = 56;
const ROW_DATA: usize = 64;
const ROW: usize = size_of::<u64>() + ROW_DATA;
/// The longest upload that is listed.
pub(super) const UPLOAD_LIMIT: usize = ROWS * ROW_DATA;

pub(super) struct Transfers {
    copy: usize,
    fill: usize,
    upload: usize,
    _loaded: Vec<hal_core::Kernel>,
}

impl Transfers {
    pub(super) fn new(device: &Device) -> Result<Self> {
        let executable = device.load(include_bytes!("transfers.ptx"))?;
        let mut loaded = Vec::new();
        let mut function = |name| {
            let kernel = executable.kernel(name)?;
            cuda_hal::raw_function(&kernel).map(|raw| raw as usize).inspect(|_| loaded.push(kernel))
        };
        let (copy, fill, upload) = (function("copy")?, function("fill")?, function("upload")?);
        Ok(Self { copy, fill, upload, _loaded: loaded })
    }

    pub(super) fn copy(&self, target: u64, source: u64, len: usize) -> Option<Transfer> {
        Transfer::new(self.copy, [target, source], len, target | source)
    }

    pub(super) fn fill(&self, target: u64, byte: u8, len: usize) -> Option<Transfer> {
        Transfer::new(self.fill, [target, u64::from_ne_bytes([byte; 8])], len, target)
    }

    /// Adds an upload to the start of a block that none of `kernels` touches, so that it can share
    /// an earlier kernel with other uploads. It returns that kernel's index. It writes whole rows,
    /// which a block has room for.
    pub(super) fn upload(&self, kernels: &mut Kernels, block: u64, bytes: &[u8]) -> usize {
        let rows = bytes.chunks(ROW_DATA);
        let latest = kernels.iter().rposition(|it| it.code.function == self.upload);
        let with_room = latest.filter(|&it| kernels.get(it).grid[0] as usize + rows.len() <= ROWS);
        let index = with_room.unwrap_or_else(|| {
            kernels.push(code(self.upload, (ROW_DATA / 8) as u32), [0, 1, 1], ROWS * ROW);
            kernels.len() - 1
        });
        let ([used, ..], table) = kernels.edit(index);
        for (target, data) in (block..).step_by(ROW_DATA).zip(rows) {
            let row = &mut table[*used as usize * ROW..];
            row[..8].copy_from_slice(&target.to_ne_bytes());
            row[8..][..data.len()].copy_from_slice(data);
            *used += 1;
        }
        index
    }
}

/// A launch of `copy` or `fill`.
pub(super) struct Transfer {
    function: usize,
    operands: [u64; 2],
    units: u32,
    is_wide: bool,
}

impl Transfer {
    /// `addresses` has the bits of all the addresses among `operands`.
    fn new(function: usize, operands: [u64; 2], len: usize, addresses: u64) -> Option<Self> {
        let is_wide = (addresses | len as u64).is_multiple_of(16);
        let units = if is_wide { len / 16 } else { len };
        let transfer = Self { function, operands, units: units as u32, is_wide };
        (1..=UNIT_LIMIT).contains(&units).then_some(transfer)
    }

    pub(super) fn add_to(self, kernels: &mut Kernels) {
        let grid = [self.units.div_ceil(THREADS), 1, 1];
        let (operands, sizes) =
            kernels.push(code(self.function, THREADS), grid, 24).split_at_mut(16);
        operands.copy_from_slice(self.operands.map(u64::to_ne_bytes).as_flattened());
        sizes.copy_from_slice(
            [self.units, self.is_wide.into()].map(u32::to_ne_bytes).as_flattened(),
        );
    }
}

fn code(function: usize, threads: u32) -> Code {
    Code { function, block: [threads, 1, 1], ..Code::default() }
}
