//! Collectives: what they are, and recording them.

use super::{Operand, Recorder};
use crate::backend::CollectiveOp;
use crate::ir::{self, Access, Region};
use crate::{Channel, ElementInfo, ElementType, Reduction, Result, ensure};

/// Stands for the side of a collective that this rank does not use.
const UNUSED: Region = Region::update(0, 0);

/// An operation that the ranks of a [`Channel`] take part in together, for
/// [`Recorder::collective`].
///
/// Counts follow from the operands' lengths, which must agree between ranks. Below, `n` is a length
/// and `N` the number of ranks. `send` and `recv` must not overlap, except *in place* as stated.
#[derive(Clone, Copy, Debug)]
pub struct Collective<'a> {
    op: CollectiveOp,
    /// The bytes of one element, or 1 where that does not matter.
    element_size: usize,
    send: Option<Operand<'a>>,
    recv: Option<Operand<'a>>,
}

impl<'a> Collective<'a> {
    fn new(
        op: CollectiveOp,
        element_size: usize,
        send: impl Into<Operand<'a>>,
        recv: impl Into<Operand<'a>>,
    ) -> Self {
        Self { op, element_size, send: Some(send.into()), recv: Some(recv.into()) }
    }

    /// Every rank receives all ranks' `n` bytes, in rank order. In place, `send` is this rank's
    /// part of `recv`.
    pub fn all_gather(send: impl Into<Operand<'a>>, recv: impl Into<Operand<'a>>) -> Self {
        Self::new(CollectiveOp::AllGather, 1, send, recv)
    }

    /// Every rank receives the reduction of all ranks' elements. In place, the two are the same.
    pub fn all_reduce(
        reduction: Reduction,
        element: ElementType,
        send: impl Into<Operand<'a>>,
        recv: impl Into<Operand<'a>>,
    ) -> Self {
        Self::new(CollectiveOp::AllReduce { reduction, element }, element.size(), send, recv)
    }

    /// Part `r` of `send` goes to rank `r`, whose data lands in part `r` of `recv`. The `N` parts
    /// must be whole numbers of elements of `element_size` bytes.
    pub fn all_to_all(
        element_size: usize,
        send: impl Into<Operand<'a>>,
        recv: impl Into<Operand<'a>>,
    ) -> Self {
        Self::new(CollectiveOp::AllToAll, element_size, send, recv)
    }

    /// Every rank receives `root`'s bytes; the others' `send` is ignored. In place, the two are
    /// the same.
    pub fn broadcast(
        root: u32,
        send: impl Into<Operand<'a>>,
        recv: impl Into<Operand<'a>>,
    ) -> Self {
        Self::new(CollectiveOp::Broadcast { root }, 1, send, recv)
    }

    /// `root` receives the reduction of all ranks' elements; the others' `recv` is ignored. In
    /// place, the two are the same.
    pub fn reduce(
        reduction: Reduction,
        element: ElementType,
        root: u32,
        send: impl Into<Operand<'a>>,
        recv: impl Into<Operand<'a>>,
    ) -> Self {
        Self::new(CollectiveOp::Reduce { reduction, element, root }, element.size(), send, recv)
    }

    /// Rank `r` receives part `r` of the reduction of all ranks' `N * n` bytes. In place, `recv` is
    /// this rank's part of `send`.
    pub fn reduce_scatter(
        reduction: Reduction,
        element: ElementType,
        send: impl Into<Operand<'a>>,
        recv: impl Into<Operand<'a>>,
    ) -> Self {
        Self::new(CollectiveOp::ReduceScatter { reduction, element }, element.size(), send, recv)
    }

    /// Sends bytes to rank `to`, which must receive as many.
    pub fn send(to: u32, send: impl Into<Operand<'a>>) -> Self {
        let op = CollectiveOp::SendRecv { to: Some(to), from: None };
        Self { op, element_size: 1, send: Some(send.into()), recv: None }
    }

    /// Receives the bytes that rank `from` sends.
    pub fn recv(from: u32, recv: impl Into<Operand<'a>>) -> Self {
        let op = CollectiveOp::SendRecv { to: None, from: Some(from) };
        Self { op, element_size: 1, send: None, recv: Some(recv.into()) }
    }

    /// A send and a receive at once. With no source, `recv` is filled with zeros.
    pub fn send_recv(
        to: Option<u32>,
        from: Option<u32>,
        send: impl Into<Operand<'a>>,
        recv: impl Into<Operand<'a>>,
    ) -> Self {
        Self::new(CollectiveOp::SendRecv { to, from }, 1, send, recv)
    }

    /// The sides that `rank` uses, with their access.
    fn sides(&self, rank: u32) -> [Option<Operand<'a>>; 2] {
        let (sends, receives) = match self.op {
            CollectiveOp::Broadcast { root } => (root == rank, true),
            CollectiveOp::Reduce { root, .. } => (true, root == rank),
            CollectiveOp::SendRecv { to, .. } => (to.is_some(), true),
            _ => (true, true),
        };
        let send = self.send.filter(|_| sends).map(|send| send.with_access(Access::Read));
        [send, self.recv.filter(|_| receives).map(|recv| recv.with_access(Access::Overwrite))]
    }

    fn check(&self, rank: u32, count: u32) -> Result<()> {
        let peers = match self.op {
            CollectiveOp::Broadcast { root } | CollectiveOp::Reduce { root, .. } => {
                [Some(root), None]
            }
            CollectiveOp::SendRecv { to, from } => [to, from],
            _ => [None, None],
        };
        for peer in peers.into_iter().flatten() {
            ensure!(peer < count, OutOfRange, "there is no rank {peer} among {count}");
        }
        self.check_elements(rank)?;
        let parts = if self.op == CollectiveOp::AllToAll { count as usize } else { 1 };
        let size = self.element_size;
        for len in self.sides(rank).iter().flatten().map(Operand::len) {
            ensure!(
                size > 0 && len.is_multiple_of(size.saturating_mul(parts)),
                InvalidArgument,
                "{len} bytes do not make {parts} equal part(s) of {size}-byte elements"
            );
        }
        let [Some(send), Some(recv)] = self.sides(rank) else { return Ok(()) };
        // In place, `part` is this rank's share of `whole`.
        let (part, whole, shares) = match self.op {
            CollectiveOp::AllGather => (send, recv, count),
            CollectiveOp::ReduceScatter { .. } => (recv, send, count),
            _ => (send, recv, 1),
        };
        let is_pair = matches!(self.op, CollectiveOp::SendRecv { .. });
        let (sent, received) = (send.range(), recv.range());
        ensure!(
            is_pair || part.len().checked_mul(shares as usize) == Some(whole.len()),
            InvalidArgument,
            "among {count} ranks, sending {} bytes does not match receiving {}",
            sent.len(),
            received.len()
        );
        let in_place = !is_pair
            && self.op != CollectiveOp::AllToAll
            && part.range().start == whole.range().start + (rank % shares) as usize * part.len();
        ensure!(
            in_place || !send.overlaps(&recv),
            InvalidArgument,
            "send {sent:?} overlaps recv {received:?}, and not in place"
        );
        Ok(())
    }

    /// Only reductions look inside elements.
    /// Refuses arrays of two types, or of another type than the one that is reduced.
    fn check_elements(&self, rank: u32) -> Result<()> {
        let [send, recv] = self.sides(rank).map(|side| side?.element);
        match (self.op, send.or(recv)) {
            (CollectiveOp::SendRecv { .. }, _) => return Ok(()),
            (
                CollectiveOp::AllReduce { element, .. }
                | CollectiveOp::Reduce { element, .. }
                | CollectiveOp::ReduceScatter { element, .. },
                Some(given),
            ) => {
                let fits =
                    given.number().map_or(given.size() == element.size(), |it| it == element);
                ensure!(
                    fits,
                    InvalidArgument,
                    "it reduces {element:?}, but was given an array of `{given}`"
                );
            }
            _ => {}
        }
        ElementInfo::check(recv, send)
    }

    fn alignment(&self) -> u32 {
        if self.op == CollectiveOp::AllToAll { 1 } else { self.element_size as u32 }
    }

    fn name(&self) -> &'static str {
        match self.op {
            CollectiveOp::AllGather => "all_gather",
            CollectiveOp::AllReduce { .. } => "all_reduce",
            CollectiveOp::AllToAll => "all_to_all",
            CollectiveOp::Broadcast { .. } => "broadcast",
            CollectiveOp::Reduce { .. } => "reduce",
            CollectiveOp::ReduceScatter { .. } => "reduce_scatter",
            CollectiveOp::SendRecv { .. } if self.recv.is_none() => "send",
            CollectiveOp::SendRecv { .. } if self.send.is_none() => "recv",
            CollectiveOp::SendRecv { .. } => "send_recv",
        }
    }
}

impl Recorder {
    /// Takes this rank's part in `collective`.
    ///
    /// A command buffer's collectives always start in program order, so every rank must record
    /// them in the same order. Neighbouring sends and receives on one channel that do not depend on
    /// each other progress together, up to 2,048 of them, so a ring cannot deadlock.
    /// Submissions that use any of a device's channels run in the order they were sent, on whichever
    /// queues, so every rank must also send them in the same order.
    ///
    /// # Errors
    ///
    /// `OutOfRange` for a rank that the channel lacks. `InvalidArgument` if the operands' lengths do
    /// not match, they overlap other than in place, or anything is another device's.
    pub fn collective(&mut self, channel: &Channel, collective: Collective<'_>) -> Result<()> {
        self.record(collective.name(), |rec| {
            rec.device.check_owns("the channel", channel.device())?;
            collective.check(channel.rank(), channel.count())?;
            let sides = collective.sides(channel.rank());
            let alignment = collective.alignment();
            sides
                .iter()
                .flatten()
                .try_for_each(|side| rec.table.check(&rec.device, side, alignment))?;
            if sides.iter().flatten().all(|side| side.len() == 0) {
                return Ok(());
            }
            for side in sides {
                rec.list.operand(side.map_or(UNUSED, |side| rec.table.region(&side, alignment)));
            }
            rec.table.name_token(&channel.order);
            rec.list.collective(ir::collectives::Recorded {
                channel: channel.backend.clone(),
                op: collective.op,
                name: collective.name(),
            });
            Ok(())
        })
    }
}
