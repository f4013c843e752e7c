//! Turning program order into the fewest edges that keep its meaning.

use std::collections::HashMap;
use std::sync::Arc;

use smallvec::SmallVec;

use super::hazards::{Earlier, Hazards, Join};
use super::{CommandList, Indices, Node, Op};

/// What orders the commands of one command buffer. Barriers always do.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Order {
    /// The result is that of running the commands one after another. Two overlap only if neither
    /// writes bytes that the other touches, also when slots turn out to alias.
    #[default]
    Inferred,
    /// Commands between two barriers may overlap, whatever they touch. This is IREE's rule. It has
    /// no effect on a command buffer that [runs](crate::Recorder::run) another.
    Explicit,
}

/// Fills in the edges of `list` and of its bodies, and adds the joins that save edges.
pub(crate) fn link(list: &mut CommandList, order: Order) {
    list.nodes.retain(|node| !matches!(node.op, Op::Join));
    list.bodies.iter_mut().for_each(|body| link(body, order));
    if list.len() < 2 {
        return;
    }
    let Conflicts { found, ends, joins } = Conflicts::of(list, order);
    let mut users = vec![0usize; joins.len()];
    for &earlier in found.iter().chain(joins.iter().flat_map(|join| &join.members)) {
        if let Some(join) = (earlier as usize).checked_sub(list.len()) {
            users[join] += 1;
        }
    }

    let mut linker = Linker::new(list.len());
    let mut joins = joins.into_iter().zip(users).peekable();
    let mut start = 0;
    for (index, (&node, end)) in list.nodes.iter().zip(ends).enumerate() {
        while let Some((join, users)) = joins.next_if(|(join, _)| join.before == index as u32) {
            linker.add_join(join.members, users, node.group);
        }
        linker.add_command(node, &found[start..end]);
        start = end;
    }
    list.nodes = linker.nodes;
    list.edges = linker.edges;
}

/// What each command must follow because of what it touches.
struct Conflicts {
    /// Those of each command in turn, and where each command's end.
    found: Vec<Earlier>,
    ends: Vec<usize>,
    joins: Vec<Join>,
}

impl Conflicts {
    fn of(list: &CommandList, order: Order) -> Self {
        let mut hazards = Hazards::new(list.len());
        let mut found = Vec::with_capacity(list.len());
        let mut ends = Vec::with_capacity(list.len());
        let mut own = Vec::new();
        let mut parts = Vec::new();
        let mut last_collective = None;
        let mut last_of_operation = HashMap::new();
        for (command, node) in (0..).zip(&list.nodes) {
            if matches!(node.op, Op::Native { is_collective: true, .. }) {
                own.extend(last_collective.replace(command));
            }
            if order == Order::Inferred {
                // A loop or a branch does all that its bodies may.
                parts.clear();
                parts.push((list, command as usize));
                for body in list.bodies(command as usize) {
                    body.for_each_command(&mut |list, index| parts.push((list, index)));
                }
                // A child that runs twice repeats its operations, each of which may own memory.
                for &(list, index) in &parts {
                    if let Op::Native { native, .. } = list.op(index) {
                        let operation = Arc::as_ptr(&list.natives[native as usize].payload).addr();
                        own.extend(last_of_operation.insert(operation, command));
                    }
                }
                for writes in [false, true] {
                    for &(list, index) in &parts {
                        for region in
                            list.regions(index).iter().filter(|it| it.access.writes() == writes)
                        {
                            hazards.access(command, region, &mut own);
                        }
                    }
                }
            }
            own.sort_unstable();
            own.dedup();
            found.extend(own.drain(..).filter(|&earlier| earlier != command));
            ends.push(found.len());
        }
        Self { found, ends, joins: hazards.into_joins() }
    }
}

/// Writes the linked list's nodes. A *position* is an index among those, which count the joins.
struct Linker {
    nodes: Vec<Node>,
    edges: Vec<u32>,
    /// Each command's position.
    positions: Vec<u32>,
    joins: Vec<Joined>,
    commands: usize,
    last_barrier: Option<u32>,
    last_join: Option<u32>,
    is_followed: Vec<bool>,
    ancestors: Vec<Ancestors>,
    /// The dependencies of the next node.
    next: Vec<u32>,
}

/// What it takes to follow a join.
enum Joined {
    /// Following the node at this position, if any.
    Node(Option<u32>),
    /// Following its members. They are looked at by its one user, and not before: a chain of such
    /// joins would otherwise copy all the earlier ones' members at each link.
    Members(Vec<Earlier>),
}

impl Linker {
    fn new(commands: usize) -> Self {
        Self {
            nodes: Vec::with_capacity(commands),
            edges: Vec::with_capacity(commands),
            positions: Vec::with_capacity(commands),
            joins: Vec::new(),
            commands,
            last_barrier: None,
            last_join: None,
            is_followed: Vec::with_capacity(commands),
            ancestors: Vec::with_capacity(commands),
            next: Vec::new(),
        }
    }

    fn add_command(&mut self, node: Node, conflicts: &[Earlier]) {
        let position = self.nodes.len() as u32;
        self.locate(conflicts);
        if matches!(node.op, Op::Barrier) {
            let since = self.last_barrier.replace(position).unwrap_or(0);
            self.next.extend((since..position).filter(|&it| !self.is_followed[it as usize]));
        } else if self.next.is_empty() {
            self.next.extend(self.last_barrier);
        }
        let ancestors = self.reduce();
        self.positions.push(position);
        self.push(node, ancestors);
    }

    /// Gives a join a node only if that saves edges.
    fn add_join(&mut self, members: Vec<Earlier>, users: usize, group: Option<u32>) {
        if users < 2 {
            return self.joins.push(Joined::Members(members));
        }
        self.locate(&members);
        let ancestors = self.reduce();
        if self.next.len() < 2 {
            return self.joins.push(Joined::Node(self.next.first().copied()));
        }
        // Those that wrote what a layer reads are often those that read what it writes.
        let is_alike = |join: u32| self.edges[self.nodes[join as usize].edges.range()] == self.next;
        if !self.last_join.is_some_and(is_alike) {
            self.last_join = Some(self.nodes.len() as u32);
            let none = Indices::default();
            let node = Node { op: Op::Join, regions: none, edges: none, group };
            self.push(node, ancestors);
        }
        self.joins.push(Joined::Node(self.last_join));
    }

    /// Starts the next node's dependencies. The last barrier stands for all before it, and anything
    /// after it implies it.
    fn locate(&mut self, earlier: &[Earlier]) {
        self.next.clear();
        let mut lists = SmallVec::from_buf([earlier]);
        while let Some(list) = lists.pop() {
            for &earlier in list {
                match (earlier as usize).checked_sub(self.commands).map(|join| &self.joins[join]) {
                    None => self.next.push(self.positions[earlier as usize]),
                    Some(Joined::Node(position)) => self.next.extend(position),
                    Some(Joined::Members(members)) => lists.push(members),
                }
            }
        }
        self.next.retain(|&position| Some(position) > self.last_barrier);
    }

    /// Sorts the next node's dependencies, latest first, and drops those that others imply.
    /// A driver replays a plain chain faster than the same order with extra edges.
    fn reduce(&mut self) -> Ancestors {
        let position = self.nodes.len() as u32;
        self.next.sort_unstable_by(|a, b| b.cmp(a));
        self.next.dedup();
        let mut known = Ancestors::default();
        let bit = |earlier: u32| 1u128.checked_shl(position - earlier - 1).unwrap_or(0);
        self.next.retain(|&earlier| {
            let is_implied = earlier < known.floor || known.recent & bit(earlier) != 0;
            let inherited = self.ancestors[earlier as usize];
            known.floor = known.floor.max(inherited.floor);
            known.recent |=
                bit(earlier) | inherited.recent.checked_shl(position - earlier).unwrap_or(0);
            !is_implied
        });
        while known.floor < position && known.recent & bit(known.floor) != 0 {
            known.floor += 1;
        }
        known
    }

    fn push(&mut self, node: Node, ancestors: Ancestors) {
        self.next.iter().for_each(|&earlier| self.is_followed[earlier as usize] = true);
        let edges = Indices::append(&mut self.edges, self.next.drain(..));
        self.nodes.push(Node { edges, ..node });
        self.is_followed.push(false);
        self.ancestors.push(ancestors);
    }
}

/// Some of the nodes that are known to finish before one.
#[derive(Clone, Copy, Default)]
struct Ancestors {
    /// Every node below this position.
    floor: u32,
    /// Bit `n` stands for the node `n + 1` places back.
    recent: u128,
}
