//! Building a graph from a command list.
//!
//! Nodes are added one by one, and only native operations are captured: while a stream captures,
//! any other library's `cuCtxSynchronize` fails.

use cuda_driver_sys::{CUgraph, CUgraphNode};
use hal_core::backend::{Command, CommandList, Native, Region, Work};
use hal_core::trace::{self, Activity};
use hal_core::{Result, ensure};
use smallvec::{SmallVec, smallvec};

use super::child::{Contents, Outline};
use super::control::{Handle, Moment};
use super::instance::{Instance, Node, Parts};
use super::node::{Place, Transfer};
use super::sites::Sites;
use super::{Children, Style, capture};
use crate::driver::{Context, Owned, get};
use crate::exec::lower::{self, Lowering};

/// Up to this many nodes before a barrier are joined directly to each node after it.
const MAX_FAN_IN: usize = 8;

/// Builds and instantiates the graph of `work`. The context must be current.
pub(super) fn instantiate(
    work: &Work<'_>,
    sites: &Sites,
    style: Style,
    context: &Context,
    lowering: &mut Lowering,
) -> Result<Instance> {
    let _span = trace::span(Activity::Instantiate);
    work.counters.count_build();
    let api = context.api();
    // SAFETY: the handle is new.
    let root = unsafe { Owned::new(context, get!(api, cuGraphCreate(0))?, api.cuGraphDestroy) };
    let parts = Parts::default();
    let mut builder = Builder { work, sites, style, context, lowering, root, inline: None, parts };
    let added = builder.add_list(builder.root.raw(), work.commands);
    let Builder { mut root, inline, parts, .. } = builder;
    let ended = inline.map_or(Ok(()), |inline| inline.end(&mut root));

    added.and(ended).and_then(|_| Instance::new(root, parts, work))
}

/// Owns the graph while it is built. Every graph that it names is that one, or a body within it.
struct Builder<'a> {
    work: &'a Work<'a>,
    sites: &'a Sites,
    style: Style,
    context: &'a Context,
    lowering: &'a mut Lowering,
    root: Owned<CUgraph>,
    /// Open from the first inline operation on.
    inline: Option<capture::Inline>,
    parts: Parts,
}

/// The nodes of one graph whose completion is that of some commands.
#[derive(Clone)]
struct Ends {
    nodes: SmallVec<[CUgraphNode; 2]>,
    /// Whether all are the nodes of dispatches, which a kernel can be launched early after.
    are_dispatches: bool,
}

impl Ends {
    fn at(node: CUgraphNode) -> Self {
        Self { nodes: smallvec![node], are_dispatches: false }
    }

    fn of_all<'a>(all: impl Iterator<Item = &'a Self>) -> Self {
        let mut union = Self { nodes: SmallVec::new(), are_dispatches: true };
        for ends in all {
            union.nodes.extend_from_slice(&ends.nodes);
            union.are_dispatches &= ends.are_dispatches;
        }
        union.nodes.sort_unstable();
        union.nodes.dedup();
        union
    }
}

impl<'a> Builder<'a> {
    fn add_list(&mut self, graph: CUgraph, list: &CommandList) -> Result<Ends> {
        let mut ends = Vec::<Ends>::with_capacity(list.len());
        let mut is_last = vec![true; list.len()];
        for (index, command) in trace::issuing(list).enumerate() {
            let previous = (index as u32).checked_sub(1);
            let dependencies =
                if self.work.serial { previous.as_slice() } else { list.dependencies(index) };
            dependencies.iter().for_each(|&earlier| is_last[earlier as usize] = false);
            let mut after =
                Ends::of_all(dependencies.iter().map(|&earlier| &ends[earlier as usize]));
            let place = self.place(graph, &after);
            if let Some(mark) = self.lowering.mark(list, index)? {
                after = Ends::at(place.add_kernel(&mark)?);
            }
            let added = self.add(graph, &command, &after);
            ends.push(added.map_err(|error| lower::blame(&command, error))?);
        }
        Ok(Ends::of_all(ends.iter().zip(is_last).filter_map(|(it, last)| last.then_some(it))))
    }

    fn place<'b>(&self, graph: CUgraph, after: &'b Ends) -> Place<'b>
    where
        'a: 'b,
    {
        // SAFETY: see `Builder`. Ends are only used with the graph that they were made in.
        unsafe { Place::new(self.context, graph, &after.nodes) }
    }

    /// Adds the nodes of `command`, and notes them for its site and those of its bodies.
    fn add(&mut self, graph: CUgraph, command: &Command<'_>, after: &Ends) -> Result<Ends> {
        match command {
            Command::Barrier => {
                self.parts.nodes.push(Node::Nothing);
                self.narrow(graph, after.clone())
            }
            Command::Native(op) => self.add_native(graph, op, after),
            Command::Loop(_) | Command::Branch(_) => self.add_conditional(graph, command, after),
            Command::Fill { target, .. } if !self.style.is_kernel(command) => {
                self.add_transfer(graph, command, &[*target], after)
            }
            Command::Copy { source, target } if !self.style.is_kernel(command) => {
                self.add_transfer(graph, command, &[*source, *target], after)
            }
            _ => self.add_kernel(graph, command, after),
        }
    }

    /// `ends`, through an empty node if they are so many that the edges from them would multiply.
    fn narrow(&self, graph: CUgraph, ends: Ends) -> Result<Ends> {
        if ends.nodes.len() <= MAX_FAN_IN {
            return Ok(ends);
        }
        self.place(graph, &ends).add_empty().map(Ends::at)
    }

    fn add_kernel(&mut self, graph: CUgraph, command: &Command<'_>, after: &Ends) -> Result<Ends> {
        let place = self.place(graph, after);
        let launch = self.lowering.kernel(command, self.work.table)?;
        let node = match launch.early && after.are_dispatches {
            true => place.add_early_kernel(&launch)?,
            false => place.add_kernel(&launch)?,
        };
        self.parts.nodes.push(Node::Kernel { node, grid: launch.grid() });
        Ok(Ends { are_dispatches: matches!(command, Command::Dispatch(_)), ..Ends::at(node) })
    }

    fn add_transfer(
        &mut self,
        graph: CUgraph,
        command: &Command<'_>,
        regions: &[Region],
        after: &Ends,
    ) -> Result<Ends> {
        let node =
            self.place(graph, after).add_transfer(&Transfer::of(command, self.work.table)?)?;
        self.parts.tracked.extend(regions.iter().map(Region::entry));
        self.parts.nodes.push(Node::Transfer(node));
        Ok(Ends::at(node))
    }

    fn add_native(&mut self, graph: CUgraph, op: &Native<'_>, after: &Ends) -> Result<Ends> {
        let place = self.place(graph, after);
        let entries = op.operands.iter().map(Region::entry);
        let is_in_body = graph != self.root.raw();
        let takes_host_work = !is_in_body && self.style.children == Children::All;
        let most = if takes_host_work { Contents::HostWork } else { Contents::Transfers };
        let demands = self.sites.demands(self.parts.nodes.len());
        if (is_in_body || self.style.tries_child(op)) && demands.get() <= Some(&most) {
            let stream = match &mut self.parts.capturing {
                Some(stream) => stream,
                none => none.insert(Owned::stream(self.context)?),
            };
            let captured = capture::alone(op, self.work, stream)?;
            let outline = Outline::of(&captured)?;
            let contents = outline.contents();
            if contents <= most {
                let node = place.add_child(&captured)?;
                self.parts.tracked.extend(entries.filter(|_| contents > Contents::Kernels));
                self.parts.nodes.push(Node::Child(node, outline));
                return Ok(Ends::at(node));
            }
            demands.get_or_init(|| contents);
        }
        ensure!(!is_in_body, Unsupported, "the GPU cannot repeat operation {:?}", op.name);

        let inline = match &mut self.inline {
            Some(inline) => inline,
            none => none.insert(capture::Inline::begin(&self.root)?),
        };
        // SAFETY: it is not in a body.
        let nodes = unsafe { inline.add(op, self.work, place) }?;
        self.parts.inline.extend(entries.clone().chain(op.variables.iter().map(Region::entry)));
        self.parts.tracked.extend(entries);
        self.parts.nodes.push(Node::Nothing);
        self.narrow(graph, Ends { nodes: nodes.into(), are_dispatches: false })
    }

    fn add_conditional(
        &mut self,
        graph: CUgraph,
        command: &Command<'_>,
        after: &Ends,
    ) -> Result<Ends> {
        let handle = Handle::new(self.place(graph, after))?;
        let site = self.parts.nodes.len();
        self.parts.nodes.push(Node::Deciders(handle, Vec::new()));
        let add_decider = |builder: &mut Self, moment, graph, after: &Ends| {
            let place = builder.place(graph, after);
            let launch = handle.decider(command, moment, builder.work.table, builder.lowering)?;
            place.add_kernel(&launch).map(|node| (moment, node))
        };

        let entry @ (_, first) = add_decider(self, Moment::Entry, graph, after)?;
        let mut deciders = vec![entry];
        let conditional = handle.add_node(command, self.place(graph, &Ends::at(first)))?;
        match command {
            Command::Loop(it) => {
                let body = conditional.bodies[0];
                let turn = self.add_body(body, it.body)?;
                deciders.push(add_decider(self, Moment::EndOfTurn, body, &turn)?);
            }
            Command::Branch(it) => {
                for (&body, list) in conditional.bodies.iter().zip([it.then, it.otherwise]) {
                    self.add_body(body, list)?;
                }
            }
            _ => return Err(lower::unsupported(command)),
        }
        self.parts.nodes[site] = Node::Deciders(handle, deciders);
        Ok(Ends::at(conditional.node))
    }

    /// Ends the body with a kernel, since any submission may disable all the others, and bodies
    /// with no work fault an H200 (Xid 13, `INVALIDATE_ACTIVE_QMD`) within a hundred launches.
    fn add_body(&mut self, body: CUgraph, list: &CommandList) -> Result<Ends> {
        let ends = self.add_list(body, list)?;
        self.place(body, &ends).add_kernel(&self.lowering.idle()?).map(Ends::at)
    }
}
