//! Making command lists.

use std::any::Any;
use std::collections::HashMap;
use std::ops::Deref;
use std::sync::Arc;

use super::{
    CommandList, DispatchOp, Grid, Group, Indices, NativeOp, Node, Op, Patch, Patched, Region,
    Stored, VariableId, collectives,
};
use crate::ir::kernel::Configured;
use crate::{Result, ScalarKind, ensure, error};

const MAX_GROUP_DEPTH: usize = 64;

/// Appends commands, which the caller has validated, to a list.
///
/// A command's [operands](Self::operand) and arguments come first, then the method that names the
/// command, and then any [edges](Self::follow).
#[derive(Default)]
pub(crate) struct Builder {
    list: CommandList,
    next: Starts,
    /// The innermost open group.
    group: Option<u32>,
}

/// Where the next command's parts begin in the list's arrays.
#[derive(Default)]
struct Starts {
    regions: usize,
    arguments: usize,
    values: usize,
    patches: usize,
}

impl Builder {
    /// The most commands, operands, arguments or bytes of arguments that a recording may have.
    pub(crate) const CAPACITY: usize = 1 << 26;

    /// For a pass that rewrites all of `list`. It keeps the groups.
    pub(crate) fn rewriting(list: &CommandList) -> Self {
        let mut builder = Self::default();
        builder.list.reusable = list.reusable;
        builder.list.groups.clone_from(&list.groups);
        builder
    }

    pub(crate) fn reusable() -> Self {
        let mut builder = Self::default();
        builder.list.reusable = true;
        builder
    }

    pub(crate) fn finish(self) -> CommandList {
        self.list
    }

    /// Declares bytes that the next command touches, and returns their place among its regions.
    pub(crate) fn operand(&mut self, region: Region) -> u32 {
        self.list.regions.push(region);
        (self.list.regions.len() - 1 - self.next.regions) as u32
    }

    /// Passes the address of `region` to the next dispatch, which touches those bytes.
    pub(crate) fn buffer_argument(&mut self, region: Region) {
        let region = self.operand(region);
        self.list.arguments.push(Stored::Buffer(region));
    }

    /// Passes `bytes` to the next dispatch, and returns where they start among its values.
    pub(crate) fn value_argument(&mut self, bytes: &[u8], kind: Option<ScalarKind>) -> usize {
        let at = self.list.values.len() - self.next.values;
        self.list.values.extend_from_slice(bytes);
        let own = Indices::tail(&self.list.values[self.next.values..], at);
        self.list.arguments.push(Stored::Value(own, kind));
        at
    }

    /// Keeps the last value among the next dispatch's own, for its contract, but does not pass it.
    pub(crate) fn withhold_argument(&mut self) {
        self.list.arguments.pop();
    }

    /// Changes the next dispatch's values, from byte `at` on.
    pub(crate) fn overwrite_value(&mut self, at: usize, bytes: &[u8]) {
        self.list.values[self.next.values + at..][..bytes.len()].copy_from_slice(bytes);
    }

    /// Has each submission put what its table holds for `region` into the next dispatch.
    pub(crate) fn patch(&mut self, region: Region, into: Patched) {
        let region = self.operand(region);
        self.list.patches.push(Patch { region, into });
    }

    pub(crate) fn dispatch(&mut self, kernel: &Arc<Configured>, grid: Grid) {
        let CommandList { kernels, arguments, values, patches, .. } = &mut self.list;
        if !kernels.last().is_some_and(|last| Arc::ptr_eq(last, kernel)) {
            kernels.push(kernel.clone());
        }
        let dispatch = DispatchOp {
            kernel: kernels.len() as u32 - 1,
            grid,
            arguments: Indices::tail(arguments, self.next.arguments),
            values: Indices::tail(values, self.next.values),
            patches: Indices::tail(patches, self.next.patches),
        };
        self.push(Op::Dispatch(dispatch));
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

    /// A native operation, whose last operands are `variables`.
    pub(crate) fn native(
        &mut self,
        name: &str,
        payload: Arc<dyn Any + Send + Sync>,
        variables: Box<[VariableId]>,
    ) {
        let native = self.add_native(NativeOp { name: name.into(), payload, variables });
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

    /// A loop, whose operands are those of [`Op::Loop`].
    pub(crate) fn repeat(&mut self, body: CommandList, divisor: u32) {
        let body = self.add_body(body);
        self.push(Op::Loop { body, divisor });
    }

    /// A branch, whose operand is its condition.
    pub(crate) fn branch(&mut self, then: CommandList, otherwise: CommandList) {
        let then = self.add_body(then);
        self.add_body(otherwise);
        self.push(Op::Branch { then });
    }

    fn add_native(&mut self, op: NativeOp) -> u32 {
        self.list.natives.push(op);
        self.list.natives.len() as u32 - 1
    }

    fn add_body(&mut self, body: CommandList) -> u32 {
        self.list.bodies_size += body.size();
        self.list.bodies.push(body);
        self.list.bodies.len() as u32 - 1
    }

    /// Adds a copy of command `index` of `from`, without its edges.
    pub(crate) fn append(&mut self, from: &CommandList, index: usize) {
        self.list.regions.extend_from_slice(from.regions(index));
        match from.op(index) {
            Op::Dispatch(dispatch) => {
                self.list.patches.extend_from_slice(&from.patches[dispatch.patches.range()]);
                self.list.arguments.extend_from_slice(&from.arguments[dispatch.arguments.range()]);
                self.list.values.extend_from_slice(&from.values[dispatch.values.range()]);
                self.dispatch(&from.kernels[dispatch.kernel as usize], dispatch.grid);
            }
            Op::Native { native, is_collective } => {
                let native = self.add_native(from.natives[native as usize].clone());
                self.push(Op::Native { native, is_collective });
            }
            Op::Collective { collective } => {
                self.collective(from.collectives[collective as usize].clone());
            }
            Op::Loop { divisor, .. } => self.repeat(from.bodies(index)[0].clone(), divisor),
            Op::Branch { .. } => {
                self.branch(from.bodies(index)[0].clone(), from.bodies(index)[1].clone());
            }
            op @ (Op::Fill { .. } | Op::Copy | Op::Barrier | Op::Join | Op::Timestamp) => {
                self.push(op);
            }
        }
    }

    /// Refuses a `child` that [`inline`](Self::inline) has no room for.
    pub(crate) fn check_room_for(&self, child: &CommandList) -> Result<()> {
        let size = self.size() + child.size();
        let limit = Self::CAPACITY;
        ensure!(size < limit, OutOfRange, "together they are past the limit of {limit} commands");
        let depths = (0..child.groups.len() as u32).map(|group| child.group_depth(Some(group)));
        check_group_depth(self.group_depth(self.group) + depths.max().unwrap_or(0))
    }

    /// Adds all the commands and groups of `child`, which is on this list's table.
    pub(crate) fn inline(&mut self, child: &CommandList) {
        let outer = self.group;
        let first_group = self.list.groups.len() as u32;
        let moved = |group: Option<u32>| group.map(|group| first_group + group).or(outer);
        for Group { name, parent } in &child.groups {
            self.list.groups.push(Group { name: name.clone(), parent: moved(*parent) });
        }
        for (index, node) in child.nodes.iter().enumerate() {
            self.group = moved(node.group);
            self.append(child, index);
        }
        self.group = outer;
    }

    fn push(&mut self, op: Op) {
        let CommandList { nodes, regions, arguments, values, patches, .. } = &mut self.list;
        nodes.push(Node {
            op,
            regions: Indices::tail(regions, self.next.regions),
            edges: Indices::default(),
            group: self.group,
        });
        self.next = Starts {
            regions: regions.len(),
            arguments: arguments.len(),
            values: values.len(),
            patches: patches.len(),
        };
    }

    fn last_node(&mut self) -> &mut Node {
        self.list.nodes.last_mut().expect("a command has just been added")
    }

    /// Makes the latest command follow `earlier` ones, given latest first.
    pub(crate) fn follow(&mut self, earlier: impl IntoIterator<Item = u32>) {
        self.last_node().edges = Indices::append(&mut self.list.edges, earlier);
    }

    pub(crate) fn open_group(&mut self, name: &str) -> Result<()> {
        check_group_depth(self.group_depth(self.group) + 1)?;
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

    /// Puts the next commands in a copy of `group` of `from`. `copies` has those made so far.
    pub(crate) fn enter_copy_of_group(
        &mut self,
        from: &CommandList,
        group: Option<u32>,
        copies: &mut HashMap<u32, u32>,
    ) {
        let Some(group) = group else { return self.enter_group(None) };
        if !copies.contains_key(&group) {
            let Group { name, parent } = &from.groups[group as usize];
            self.enter_copy_of_group(from, *parent, copies);
            copies.insert(group, self.list.groups.len() as u32);
            self.list.groups.push(Group { name: name.clone(), parent: self.group });
        }
        self.group = Some(copies[&group]);
    }
}

impl CommandList {
    fn group_depth(&self, group: Option<u32>) -> usize {
        std::iter::successors(group, |&group| self.groups[group as usize].parent).count()
    }
}

fn check_group_depth(depth: usize) -> Result<()> {
    ensure!(depth <= MAX_GROUP_DEPTH, OutOfRange, "groups nest at most {MAX_GROUP_DEPTH} deep");
    Ok(())
}

impl Deref for Builder {
    type Target = CommandList;

    fn deref(&self) -> &CommandList {
        &self.list
    }
}
