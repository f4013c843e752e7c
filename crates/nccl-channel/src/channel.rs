//! A communicator as hal-core's channel, whose collectives are cuda-hal's native operations.

use std::any::Any;
use std::sync::Arc;

use cuda_hal::{Context, NativeCall, NativeOp};
use hal_core::Result;
use hal_core::backend::{self, CollectiveCall, CollectiveGroup, CollectiveOp};

use crate::communicator::Communicator;
use crate::enqueue::{check_support, enqueue};

pub(crate) struct NcclChannel {
    /// Before the context, so that it is dropped first.
    pub(crate) communicator: Communicator,
    pub(crate) context: Context,
}

// SAFETY: `run` hands NCCL and the driver nothing but the calls' own extents.
unsafe impl backend::Channel for NcclChannel {
    fn rank(&self) -> u32 {
        self.communicator.rank
    }

    fn count(&self) -> u32 {
        self.communicator.count
    }

    fn split(&self, color: Option<u32>, key: i32) -> Result<Option<Arc<dyn backend::Channel>>> {
        let child = self.context.with(|| self.communicator.split(color, key))?;
        let context = self.context.clone();
        Ok(child.map(|communicator| Arc::new(Self { communicator, context }) as _))
    }

    fn begin(&self) -> Result<()> {
        self.communicator.watchdog.begin()
    }

    fn end(&self) -> Result<()> {
        self.communicator.watchdog.end()
    }

    fn lower(self: Arc<Self>, group: CollectiveGroup) -> Result<Box<dyn Any + Send + Sync>> {
        group.ops().iter().try_for_each(|&op| check_support(self.communicator.api, op))?;
        Ok(Box::new(NativeOp::replayed((self, group), |(channel, group), native| {
            group.batches(native.operands()).iter().try_for_each(|batch| channel.run(batch, native))
        })))
    }
}

impl NcclChannel {
    fn run(&self, batch: &[CollectiveCall], native: &NativeCall<'_>) -> Result<()> {
        let memset = self.context.api().cuMemsetD8Async;
        let stream = native.stream();
        for CollectiveCall { op, recv, .. } in batch {
            if matches!(op, CollectiveOp::SendRecv { from: None, .. }) && recv.len > 0 {
                // SAFETY: a native operation's operands are valid for work on its stream.
                let code = unsafe { memset(recv.address, 0, recv.len, stream) };
                self.context.check("cuMemsetD8Async", code)?;
            }
        }
        // SAFETY: as above, and its context is current.
        unsafe { enqueue(&self.communicator, batch, stream.cast()) }
    }
}
