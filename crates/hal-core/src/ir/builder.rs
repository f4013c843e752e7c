//! Making command lists.

use std::any::Any;
use std::ops::Deref;
use std::sync::Arc;

use super::{CommandList, Grid, Group, Indices, NativeOp, Node, Op, Region, Stored, collectives};
use crate::kernel::Configured;
use crate::{Result, ensure, error};

const MAX_GROUP_DEPTH: usize = 64;

/// Appends commands, which the caller has validated, to a list.
///
/// A command's [operands](Self::operand) and arguments come first, then the method that names the
/// command, and then any [edges](Self::follow).
#[derive(Default)]
pub(crate) struct Builder {
    list: CommandList,
    /// Where the next command's regions begin.
    first_region: usize,
    /// Where the next dispatch's arguments begin.
    first_argument: usize,
    /// The innermost open group.
    group: Option<u32>,
}

impl Builder {
    /// The most commands, operands, arguments or bytes of arguments that a recording may have.
    pub(crate) const CAPACITY: usize = 1 << 26;

    /// For a pass that rewrites all of `list`. It keeps the groups.
    pub(crate) fn rewriting(list: &CommandList) -> Self {
        let mut builder = Self::for_part_of(list);
        builder.list.groups.clone_from(&list.groups);
        builder
    }

    /// For some of the commands of `list`, as a backend will get them.
    pub(crate) fn for_part_of(list: &CommandList) -> Self {
        Self {
            list: CommandList { reusable: list.reusable, ..Default::default() },
            ..Self::default()
        }
    }

    pub(crate) fn make_reusable(&mut self) {
        self.list.reusable = true;
    }

    pub(crate) fn is_full(&self) -> bool {
        let CommandList { nodes, regions, values, arguments, .. } = &self.list;
        nodes.len().max(regions.len()).max(values.len()).max(arguments.len()) >= Self::CAPACITY
    }

    pub(crate) fn finish(self) -> CommandList {
        self.list
    }

    /// Declares bytes that the next command touches.
    pub(crate) fn operand(&mut self, region: Region) {
        self.list.regions.push(region);
    }

    /// Passes the address of `region` to the next dispatch, which touches those bytes.
    pub(crate) fn buffer_argument(&mut self, region: Region) {
        let position = self.list.regions.len() - self.first_region;
        self.operand(region);
        self.list.arguments.push(Stored::Buffer(position as u32));
    }

    /// Passes `bytes` to the next dispatch.
    pub(crate) fn value_argument(&mut self, bytes: &[u8]) {
        let bytes = Indices::append(&mut self.list.values, bytes.iter().copied());
        self.list.arguments.push(Stored::Value(bytes));
    }

    pub(crate) fn dispatch(&mut self, kernel: &Arc<Configured>, grid: Grid) {
        let kernels = &mut self.list.kernels;
        if !kernels.last().is_some_and(|last| Arc::ptr_eq(last, kernel)) {
            kernels.push(kernel.clone());
        }
        let kernel = kernels.len() as u32 - 1;
        let arguments = Indices::tail(&self.list.arguments, self.first_argument);
        self.first_argument = self.list.arguments.len();
        self.push(Op::Dispatch { kernel, grid, arguments });
    }

    pub(crate) fn fill(&mut self, target: Region, pattern: u32, width: u8) {
        self.operand(target);
        self.push(Op::Fill { pattern, width });
    }

    pub(crate) fn copy(&mut self, source: Region, target: Region) {
        self.list.regions.extend([source, target]);
        self.push(Op::Copy);
    }

    pub(crate) fn timestamp(&mut self, target: Region) {
        self.operand(target);
        self.push(Op::Timestamp);
    }

    /// Adds a barrier, unless there is nothing for it to follow.
    pub(crate) fn barrier(&mut self) {
        if self.list.nodes.last().is_some_and(|last| !matches!(last.op, Op::Barrier)) {
            self.push(Op::Barrier);
        }
    }

    pub(crate) fn native(&mut self, name: &str, payload: Arc<dyn Any + Send + Sync>) {
        let native = self.add_native(NativeOp { name: name.into(), payload });
        self.push(Op::Native { native, is_collective: false });
    }

    pub(crate) fn collective(&mut self, collective: collectives::Recorded) {
        self.list.collectives.push(collective);
        self.push(Op::Collective { collective: self.list.collectives.len() as u32 - 1 });
    }

    /// The native operation that a channel has made of some collectives.
    pub(super) fn lowered_collectives(&mut self, op: NativeOp) {
        let native = self.add_native(op);
        self.push(Op::Native { native, is_collective: true });
    }

    fn add_native(&mut self, op: NativeOp) -> u32 {
        self.list.natives.push(op);
        self.list.natives.len() as u32 - 1
    }

    /// Adds a copy of command `index` of `from`, without its edges.
    pub(crate) fn append(&mut self, from: &CommandList, index: usize) {
        self.append_as(from, index, from.op(index));
    }

    /// Adds a copy of dispatch `index` of `from`, over `grid`.
    pub(crate) fn append_with_grid(&mut self, from: &CommandList, index: usize, grid: [u32; 3]) {
        let mut op = from.op(index);
        if let Op::Dispatch { grid: recorded, .. } = &mut op {
            *recorded = Grid::Fixed(grid);
        }
        self.append_as(from, index, op);
    }

    fn append_as(&mut self, from: &CommandList, index: usize, op: Op) {
        self.list.regions.extend_from_slice(from.regions(index));
        match op {
            Op::Dispatch { kernel, grid, arguments } => {
                for &argument in &from.arguments[arguments.range()] {
                    match argument {
                        Stored::Value(bytes) => self.value_argument(&from.values[bytes.range()]),
                        Stored::Buffer(_) => self.list.arguments.push(argument),
                    }
                }
                self.dispatch(&from.kernels[kernel as usize], grid);
            }
            Op::Native { native, is_collective } => {
                let native = self.add_native(from.natives[native as usize].clone());
                self.push(Op::Native { native, is_collective });
            }
            Op::Collective { collective } => {
                self.collective(from.collectives[collective as usize].clone());
            }
            Op::Fill { .. } | Op::Copy | Op::Barrier | Op::Timestamp => self.push(op),
        }
    }

    fn push(&mut self, op: Op) {
        let regions = Indices::tail(&self.list.regions, self.first_region);
        self.first_region = self.list.regions.len();
        self.list.nodes.push(Node { op, regions, edges: Indices::default(), group: self.group });
    }

    /// Makes the latest command follow `earlier` ones, given latest first.
    pub(crate) fn follow(&mut self, earlier: impl IntoIterator<Item = u32>) {
        self.set_dependencies(self.len() - 1, earlier);
    }

    pub(super) fn set_dependencies(
        &mut self,
        index: usize,
        earlier: impl IntoIterator<Item = u32>,
    ) {
        self.list.nodes[index].edges = Indices::append(&mut self.list.edges, earlier);
    }

    /// Gives each region a table entry of its own, and returns the entries that they had.
    pub(crate) fn renumber_entries(&mut self) -> Vec<u32> {
        let regions = self.list.regions.iter_mut().zip(0..);
        regions.map(|(region, own)| std::mem::replace(&mut region.entry, own)).collect()
    }

    pub(crate) fn open_group(&mut self, name: &str) -> Result<()> {
        let open = std::iter::successors(self.group, |&it| self.list.groups[it as usize].parent);
        ensure!(
            open.count() < MAX_GROUP_DEPTH,
            OutOfRange,
            "groups nest at most {MAX_GROUP_DEPTH} deep"
        );
        self.list.groups.push(Group { name: name.into(), parent: self.group });
        self.group = Some(self.list.groups.len() as u32 - 1);
        Ok(())
    }

    pub(crate) fn close_group(&mut self) -> Result<()> {
        let group = self.group.ok_or_else(|| error!(FailedPrecondition, "no group is open"))?;
        self.group = self.list.groups[group as usize].parent;
        Ok(())
    }

    pub(crate) fn check_groups_closed(&self) -> Result<()> {
        let Some(group) = self.group else { return Ok(()) };
        Err(error!(
            FailedPrecondition,
            "group {:?} is still open", self.groups[group as usize].name
        ))
    }

    /// Puts the next commands in `group` of the list that is being [rewritten](Self::rewriting).
    pub(crate) fn enter_group(&mut self, group: Option<u32>) {
        self.group = group;
    }
}

impl Deref for Builder {
    type Target = CommandList;

    fn deref(&self) -> &CommandList {
        &self.list
    }
}
