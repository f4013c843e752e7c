//! The parts of a dispatch that each submission's table decides, other than buffer arguments.
//!
//! A variable is a table entry that holds a value where others hold an address. So a variable, an
//! address inside a struct and a descriptor are all one thing: a region, and where its word goes.

use std::fmt;
use std::sync::Arc;

use super::{CommandList, Dispatch, DispatchOp, Grid, Op, Word};
use crate::Result;
use crate::ir::kernel::Configured;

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
        storage.clear();
        storage.extend_from_slice(self.values);
        let mut grid = self.grid;
        for Patch { region, into } in self.patches {
            let word = self.regions[*region as usize].word(table);
            match into {
                &Patched::Value { at, len } => {
                    storage[at..at + len].copy_from_slice(&word.bytes()[..len]);
                }
                Patched::Descriptor { at, descriptor } => {
                    descriptor.write(word.0, &mut storage[*at..][..descriptor.size()])?;
                }
                &Patched::Grid { axis, divisor } => grid[axis] = word.count().div_ceil(divisor),
            }
        }
        Ok(Dispatch { grid, values: storage, patches: &[], ..*self })
    }
}

impl CommandList {
    /// A list for one submission, with `counts` as the grid of its indirect dispatches.
    pub(crate) fn with_counts(&self, counts: [u32; 3]) -> Result<Self> {
        let mut list = Self { reusable: false, ..self.clone() };
        for node in &mut list.nodes {
            if let Op::Dispatch(op @ DispatchOp { grid: Grid::Indirect, .. }) = &mut node.op {
                self.kernel(op.kernel).check_named_grid(counts)?;
                op.grid = Grid::Direct(counts);
            }
        }
        Ok(list)
    }

    /// The grid of `op`, if every submission has the same.
    pub(crate) fn fixed_grid(&self, op: DispatchOp) -> Option<[u32; 3]> {
        let is_grid = |patch: &Patch| matches!(patch.into, Patched::Grid { .. });
        match op.grid {
            Grid::Direct(grid) if !self.patches[op.patches.range()].iter().any(is_grid) => {
                Some(grid)
            }
            _ => None,
        }
    }
}

/// A grid that has to be checked for each submission.
pub(crate) struct VariableGrid {
    kernel: Arc<Configured>,
    axes: [Axis; 3],
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Axis {
    Fixed(u32),
    Variable { entry: usize, divisor: u32 },
}

impl VariableGrid {
    /// Those of `list`, of which any that are alike count once.
    pub(crate) fn all_of(list: &CommandList) -> Vec<Self> {
        let mut grids = Vec::new();
        if list.has_patches() {
            list.for_each_command(&mut |list, index| grids.extend(Self::of(list, index)));
        }
        let key = |grid: &Self| (Arc::as_ptr(&grid.kernel), grid.axes);
        grids.sort_by_key(key);
        grids.dedup_by_key(|grid| key(grid));
        grids
    }

    fn of(list: &CommandList, index: usize) -> Option<Self> {
        let Op::Dispatch(op @ DispatchOp { grid: Grid::Direct(grid), .. }) = list.op(index) else {
            return None;
        };
        let mut axes = grid.map(Axis::Fixed);
        for patch in &list.patches[op.patches.range()] {
            if let Patched::Grid { axis, divisor } = patch.into {
                let entry = list.regions(index)[patch.region as usize].entry();
                axes[axis] = Axis::Variable { entry, divisor };
            }
        }
        let kernel = &list.kernels[op.kernel as usize];
        (axes != grid.map(Axis::Fixed)).then(|| Self { kernel: kernel.clone(), axes })
    }

    /// The table entries that it depends on.
    pub(crate) fn entries(&self) -> impl Iterator<Item = usize> {
        self.axes.into_iter().filter_map(|axis| match axis {
            Axis::Fixed(_) => None,
            Axis::Variable { entry, .. } => Some(entry),
        })
    }

    /// Checks the grid that results from the `word` of each table entry.
    pub(crate) fn check(&self, word: impl Fn(usize) -> Word) -> Result<()> {
        self.kernel.check_named_grid(self.axes.map(|axis| match axis {
            Axis::Fixed(count) => count,
            Axis::Variable { entry, divisor } => word(entry).count().div_ceil(divisor),
        }))
    }
}

impl Configured {
    fn check_named_grid(&self, grid: [u32; 3]) -> Result<()> {
        let name = &self.info.name;
        self.check_grid(grid).map_err(|error| error.context(format_args!("kernel {name:?}")))
    }
}
