//! A backend's channel, and collectives as it sees them.

use std::any::Any;
use std::sync::Arc;

use super::Extent;
use crate::{ElementType, Reduction, Result};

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

/// One rank's end of a group that runs collectives.
///
/// # Safety
///
/// The native operations it makes touch only the bytes that their calls name.
pub unsafe trait Channel: Any + Send + Sync {
    /// This rank's position in the group.
    fn rank(&self) -> u32;

    /// How many ranks the group has.
    fn count(&self) -> u32;

    /// See [`Channel::split`](crate::Channel::split).
    fn split(&self, color: Option<u32>, key: i32) -> Result<Option<Arc<dyn Channel>>>;

    /// Whether its collectives may run beside those of the device's other channels. By default all of
    /// them run in one order, as NCCL needs.
    fn is_independent(&self) -> bool {
        false
    }

    /// A submission that uses the channel is about to be issued. An error fails it unissued.
    fn begin(&self) -> Result<()> {
        Ok(())
    }

    /// Called once for each successful [`begin`](Self::begin), when that work no longer runs. An
    /// error fails the submission: an aborted collective may end like any other work.
    fn end(&self) -> Result<()> {
        Ok(())
    }

    /// Makes the [`Native::payload`](super::Native::payload) that runs `group` on the channel's device.
    ///
    /// hal-core keeps the channel alive until the payload and [`Work::prepared`](crate::backend::Work::prepared) are dropped.
    fn lower(self: Arc<Self>, group: CollectiveGroup) -> Result<Box<dyn Any + Send + Sync>>;
}
