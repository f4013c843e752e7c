//! Launches of kernels, with copies of their arguments.

use std::ops::Range;

/// How many launch attributes a kernel keeps.
pub(crate) const ATTRIBUTES: usize = 5;

/// The part of a launch that is never patched. A graph is chosen by it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Code {
    /// A `CUfunction`.
    pub(crate) function: usize,
    pub(crate) block: [u32; 3],
    pub(crate) shared_bytes: u32,
    /// The first words of each attribute, such as a cluster's size. Zeros are the default.
    pub(crate) attributes: [[u32; 3]; ATTRIBUTES],
}

/// One launch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Kernel<'a> {
    pub(crate) code: &'a Code,
    pub(crate) grid: [u32; 3],
    /// As the kernel lays its parameters out.
    pub(crate) args: &'a [u8],
}

/// Launches in their order. All their arguments share one allocation.
#[derive(Default)]
pub(crate) struct Kernels {
    launches: Vec<(Code, [u32; 3], Range<usize>)>,
    args: Vec<u8>,
}

impl Kernels {
    /// An empty list with room for as much as this has.
    pub(super) fn with_same_room(&self) -> Self {
        Self { launches: Vec::with_capacity(self.len()), args: Vec::with_capacity(self.args.len()) }
    }

    /// Adds a launch, and returns its `len` bytes of arguments, which are zero.
    pub(crate) fn push(&mut self, code: Code, grid: [u32; 3], len: usize) -> &mut [u8] {
        let start = self.args.len().next_multiple_of(16);
        self.args.resize(start + len, 0);
        self.launches.push((code, grid, start..start + len));
        &mut self.args[start..]
    }

    /// The grid and the arguments of a launch.
    pub(crate) fn edit(&mut self, index: usize) -> (&mut [u32; 3], &mut [u8]) {
        let (_, grid, args) = &mut self.launches[index];
        (grid, &mut self.args[args.clone()])
    }

    pub(crate) fn get(&self, index: usize) -> Kernel<'_> {
        let (code, grid, args) = &self.launches[index];
        Kernel { code, grid: *grid, args: &self.args[args.clone()] }
    }

    pub(crate) fn len(&self) -> usize {
        self.launches.len()
    }

    pub(crate) fn iter(&self) -> impl DoubleEndedIterator<Item = Kernel<'_>> + ExactSizeIterator {
        (0..self.len()).map(|index| self.get(index))
    }
}
