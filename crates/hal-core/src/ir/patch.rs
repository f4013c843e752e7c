//! The parts of a dispatch that each submission's table decides, other than buffer arguments.
//!
//! A variable is a table entry that holds a value where others hold an address. So a variable, an
//! address inside a struct and a descriptor are all one thing: a region, and where its word goes.

use std::fmt;
use std::sync::Arc;

use smallvec::SmallVec;

use super::{Argument, CommandList, Dispatch, DispatchOp, Given, Grid, Op, Region, Word};
use crate::Result;

#[derive(Clone)]
pub(crate) struct Patch {
    /// One of the command's own regions.
    pub(super) region: u32,
    pub(super) into: Patched,
}

/// Where a region's word goes. `at` counts from the first of the dispatch's values.
#[derive(Clone)]
pub(crate) enum Patched {
    /// Its first `len` bytes.
    Value { at: usize, len: usize },
    /// What the descriptor makes of it.
    Descriptor { at: usize, descriptor: Arc<dyn Descriptor> },
    /// Its count divided by `divisor`, rounded up.
    Grid { axis: usize, divisor: u32 },
}

/// A kernel argument that holds a buffer's address in a form that only the backend knows, such as
/// a CUDA tensor map. See [`descriptor_arg`](crate::backend::descriptor_arg).
pub trait Descriptor: fmt::Debug + Send + Sync + 'static {
    /// How many bytes the argument has.
    fn size(&self) -> usize;

    /// What the buffer's address must be a multiple of.
    fn alignment(&self) -> u32;

    /// Refuses a buffer of `len` bytes on `device`, if it cannot describe one.
    fn check(&self, device: &crate::Device, len: usize) -> Result<()>;

    /// Writes the argument, of [`size`](Self::size) bytes, for a buffer at `address`. It may be
    /// called on any thread, whenever a submission is issued.
    fn write(&self, address: u64, argument: &mut [u8]) -> Result<()>;
}

impl<'a> Dispatch<'a> {
    /// This dispatch as a submission with `table` runs it: with its variables set, and addresses in
    /// the values that hold some. `storage` is for those values.
    ///
    /// A backend launches only what this returns. Its grid may be empty, and then there is nothing to run.
    ///
    /// # Errors
    ///
    /// Those of a [`Descriptor`].
    #[inline]
    pub fn resolve<'b>(&self, table: &[u64], storage: &'b mut Vec<u8>) -> Result<Dispatch<'b>>
    where
        'a: 'b,
    {
        if self.patches.is_empty() {
            return Ok(Dispatch { ..*self });
        }
        let grid = self.apply(|region| region.word(table), storage)?;
        for Patch { region, into } in self.patches {
            if let Patched::Descriptor { at, descriptor } = into {
                let address = self.regions[*region as usize].word(table).0;
                descriptor.write(address, &mut storage[*at..][..descriptor.size()])?;
            }
        }
        Ok(Dispatch { grid, values: storage, patches: &[], ..*self })
    }

    /// Puts its values in `storage`, with the `word` of each patch's region, and returns its grid.
    pub(super) fn apply(
        &self,
        word: impl Fn(&Region) -> Word,
        storage: &mut Vec<u8>,
    ) -> Result<[u32; 3]> {
        storage.clear();
        storage.extend_from_slice(self.values);
        let mut grid = self.grid;
        for Patch { region, into } in self.patches {
            let word = word(&self.regions[*region as usize]);
            match *into {
                Patched::Value { at, len } => {
                    storage[at..at + len].copy_from_slice(&word.bytes()[..len])
                }
                Patched::Grid { axis, divisor } => {
                    grid[axis] = grid[axis].saturating_mul(word.count().div_ceil(divisor))
                }
                Patched::Descriptor { .. } => {}
            }
        }
        let Some(contract) = &self.configured.contract else { return Ok(grid) };
        let arrays = self.arguments().filter_map(|argument| match argument {
            Argument::Buffer(region) => Some(region.len),
            Argument::Value(_) => None,
        });
        let arrays = &arrays.collect::<SmallVec<[_; 16]>>();
        contract(Given { values: storage, arrays }).map(|grid| self.configured.in_workgroups(grid))
    }

    /// Whether variables decide its grid.
    pub fn has_variable_grid(&self) -> bool {
        let is_computed = self.configured.contract.is_some();
        self.patches.iter().any(|patch| is_computed || matches!(patch.into, Patched::Grid { .. }))
    }
}

impl CommandList {
    /// A list for one submission, with `counts` as the grid of its indirect dispatches.
    pub(crate) fn with_counts(&self, counts: [u32; 3]) -> Result<Self> {
        let mut list = Self { reusable: false, ..self.clone() };
        for node in &mut list.nodes {
            if let Op::Dispatch(op @ DispatchOp { grid: Grid::Indirect, .. }) = &mut node.op {
                let kernel = self.kernel(op.kernel);
                kernel.check_grid(kernel.in_workgroups(counts)).map_err(|it| kernel.blame(it))?;
                op.grid = Grid::Direct(counts);
            }
        }
        Ok(list)
    }

    /// The grid of command `index`, if that is a dispatch and every submission has the same.
    pub(crate) fn fixed_grid(&self, index: usize) -> Option<[u32; 3]> {
        self.direct_dispatch(index).filter(|it| !it.has_variable_grid()).map(|it| it.grid)
    }

    pub(super) fn direct_dispatch(&self, index: usize) -> Option<Dispatch<'_>> {
        match self.op(index) {
            Op::Dispatch(op @ DispatchOp { grid: Grid::Direct(grid), .. }) => {
                Some(self.dispatch(index, op, grid))
            }
            _ => None,
        }
    }
}
