//! The queue operations that put nothing on the stream.

use std::sync::Arc;

use crate::ir::Access;
use crate::memory::{Allocation, Shortage};
use crate::schedule::{Action, Dependencies, Issued, Turn};
use crate::{Buffer, Result, Timepoint};

/// The claim under which a host call moves a buffer's bytes.
pub(super) struct HostAccess {
    pub(super) buffer: Buffer,
    pub(super) access: Access,
}

impl Action for HostAccess {
    fn admit(&mut self, done: &Timepoint, waits: &mut Dependencies) -> Result<()> {
        self.buffer.allocation.claim(self.buffer.range.clone(), self.access, done, waits)
    }
}

pub(super) struct Alloca {
    pub(super) allocation: Arc<Allocation>,
    pub(super) queue: usize,
}

impl Action for Alloca {
    fn issue(&mut self, turn: &mut Turn<'_>, _: &Timepoint) -> Result<Issued> {
        turn.wait()?;
        match self.allocation.commit(self.queue) {
            Ok(()) => Ok(Issued::All),
            Err(Shortage { relief: Some(dealloca), .. }) => Ok(Issued::Nothing(dealloca)),
            Err(Shortage { error, .. }) => Err(error.with_operation("alloca")),
        }
    }

    fn finishes_quickly(&self) -> bool {
        self.allocation.drops_quickly
    }
}

pub(super) struct Dealloca {
    allocation: Arc<Allocation>,
    queue: usize,
    /// Its own end, once the memory has gone back to the pool.
    issued: Option<Timepoint>,
}

impl Dealloca {
    pub(super) fn new(allocation: Arc<Allocation>, queue: usize) -> Self {
        Self { allocation, queue, issued: None }
    }
}

impl Action for Dealloca {
    fn admit(&mut self, _: &Timepoint, waits: &mut Dependencies) -> Result<()> {
        self.allocation.begin_dealloca(waits).map_err(|error| error.with_operation("dealloca"))
    }

    fn issue(&mut self, turn: &mut Turn<'_>, done: &Timepoint) -> Result<Issued> {
        turn.wait()?;
        self.allocation.release(Some((self.queue, done.clone())));
        self.issued = Some(done.clone());
        Ok(Issued::All)
    }

    fn finishes_quickly(&self) -> bool {
        self.allocation.drops_quickly
    }

    fn finish(&mut self, outcome: Result<()>) -> Result<()> {
        match &self.issued {
            Some(done) => self.allocation.device.pool(self.allocation.kind).dealloca_finished(done),
            None => self.allocation.cancel_dealloca(),
        }
        outcome
    }
}
