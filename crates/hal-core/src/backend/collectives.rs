//! Collectives as a [`Channel`](super::Channel) sees them.

use super::Extent;
use crate::{ElementType, Reduction};

/// Neighbouring collectives of one channel, which become one native operation.
#[derive(Clone, Debug, Default)]
pub struct CollectiveGroup {
    ops: Vec<CollectiveOp>,
}

impl CollectiveGroup {
    pub(crate) fn new(ops: Vec<CollectiveOp>) -> Self {
        Self { ops }
    }

    /// The collectives in program order.
    pub fn ops(&self) -> &[CollectiveOp] {
        &self.ops
    }

    /// Pairs the collectives with the native operation's resolved `operands`, and cuts them into
    /// batches wherever one depends on another.
    ///
    /// Batches run in order. Within one, neighbouring sends and receives must make progress
    /// together, so that a ring of them cannot deadlock. Ranks may be cut in different places.
    pub fn batches(&self, operands: &[Extent]) -> Vec<Vec<CollectiveCall>> {
        let mut batches: Vec<Vec<CollectiveCall>> = Vec::new();
        for (&op, &[send, recv]) in self.ops.iter().zip(operands.as_chunks().0) {
            let call = CollectiveCall { op, send, recv };
            match batches.last_mut() {
                Some(batch) if !batch.iter().any(|other| call.conflicts(other)) => batch.push(call),
                _ => batches.push(vec![call]),
            }
        }
        batches
    }
}

/// One collective with its addresses. Lengths and ranks are valid, and a side that this rank does
/// not use is empty. See [`Collective`](crate::Collective) for what each does.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct CollectiveCall {
    /// What to do.
    pub op: CollectiveOp,
    /// What this rank contributes.
    pub send: Extent,
    /// Where this rank's result goes.
    pub recv: Extent,
}

impl CollectiveCall {
    fn conflicts(&self, other: &Self) -> bool {
        let overlap = |a: Extent, b: Extent| {
            a.address.max(b.address) < (a.address + a.len as u64).min(b.address + b.len as u64)
        };
        overlap(self.recv, other.recv)
            || overlap(self.recv, other.send)
            || overlap(self.send, other.recv)
    }
}

/// A kind of collective and its parameters. Those with no element type move bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each mirrors the constructor of `Collective` with its name")]
pub enum CollectiveOp {
    AllGather,
    AllReduce {
        reduction: Reduction,
        element: ElementType,
    },
    AllToAll,
    Broadcast {
        root: u32,
    },
    Reduce {
        reduction: Reduction,
        element: ElementType,
        root: u32,
    },
    ReduceScatter {
        reduction: Reduction,
        element: ElementType,
    },
    /// Also stands for a plain send or receive. With no source, `recv` is filled with zeros.
    SendRecv {
        to: Option<u32>,
        from: Option<u32>,
    },
}
