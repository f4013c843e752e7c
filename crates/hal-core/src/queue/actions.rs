//! The queue operations that put nothing on the stream.

use std::sync::Arc;

use smallvec::SmallVec;

use crate::ir::Access;
use crate::memory::{Allocation, PendingBlock, Shortage, Touch};
use crate::schedule::{Action, Admission, DeviceState, Enqueuer, HEAVY, Issued, Stage};
use crate::util::name::Name;
use crate::{Buffer, Result, Timepoint};

/// What the library's own host calls are called.
pub(super) const TRANSFER: &str = "transfer";

/// The claims under which a host call moves buffers' bytes.
pub(super) struct HostAccess(pub(super) SmallVec<[(Buffer, Access); 1]>);

impl HostAccess {
    fn touches(&self) -> impl Iterator<Item = (&Allocation, Touch)> {
        let touch = |buffer: &Buffer, access| Touch::all_of(buffer.range.clone(), access);
        self.0.iter().map(move |(buffer, access)| (&*buffer.allocation, touch(buffer, *access)))
    }
}

impl Action for HostAccess {
    fn title(&self) -> (&'static str, Name) {
        (TRANSFER, Name::default())
    }

    fn devices(&self) -> Vec<Arc<DeviceState>> {
        let mut devices: Vec<_> = self.0.iter().map(|(buffer, _)| buffer.device()).collect();
        devices.dedup();
        devices.into_iter().map(|device| device.state().clone()).collect()
    }

    fn admit(&mut self, job: &mut Admission<'_>) -> Result<()> {
        self.touches().try_for_each(|(allocation, touch)| allocation.admit(&touch, job))
    }

    fn claim(&mut self, stage: Stage, job: &mut Admission<'_>) {
        self.touches()
            .for_each(|(allocation, touch)| _ = allocation.claim(&touch, stage, job, None));
    }

    fn check_contents(&self) -> Result<()> {
        let mut reads = self.touches().filter(|(_, touch)| touch.access != Access::Overwrite);
        reads.try_for_each(|(allocation, touch)| allocation.check_contents(&touch.range))
    }

    fn finish(&mut self, outcome: Result<()>) -> Result<()> {
        self.touches()
            .for_each(|(it, touch)| it.note_outcome(&touch.range, touch.access, &outcome));
        outcome
    }
}

pub(super) struct Alloca {
    pub(super) allocation: Arc<Allocation>,
    pub(super) queue: usize,
}

impl Action for Alloca {
    fn title(&self) -> (&'static str, Name) {
        ("alloca", Name::default())
    }

    /// A miss calls the driver, and without pools it may wait for a free that waits for the device.
    fn weight(&self) -> usize {
        if self.allocation.device.pool(self.allocation.kind).keeps_blocks { 32 } else { HEAVY }
    }

    fn issue(&mut self, stream: &mut Enqueuer<'_>, _: &Timepoint) -> Result<Issued> {
        stream.wait()?;
        match self.allocation.commit(self.queue) {
            Ok(()) => Ok(Issued::All),
            Err(Shortage::Until(dealloca)) => Ok(Issued::Nothing(dealloca)),
            Err(Shortage::Final(error)) => Err(error.with_operation("alloca")),
        }
    }
}

pub(super) struct Dealloca {
    allocation: Arc<Allocation>,
    queue: usize,
    is_issued: bool,
    /// The block that it has put back in the pool.
    freed: Option<PendingBlock>,
}

impl Dealloca {
    pub(super) fn new(allocation: Arc<Allocation>, queue: usize) -> Self {
        Self { allocation, queue, is_issued: false, freed: None }
    }
}

impl Action for Dealloca {
    fn title(&self) -> (&'static str, Name) {
        ("dealloca", Name::default())
    }

    fn admit(&mut self, admission: &mut Admission<'_>) -> Result<()> {
        self.allocation.begin_dealloca(admission).map_err(|error| error.with_operation("dealloca"))
    }

    fn issue(&mut self, stream: &mut Enqueuer<'_>, done: &Timepoint) -> Result<Issued> {
        stream.wait()?;
        self.freed = self.allocation.release_in_order(self.queue, done);
        self.is_issued = true;
        Ok(Issued::All)
    }

    fn finish(&mut self, outcome: Result<()>) -> Result<()> {
        if let Some(pending) = self.freed.take() {
            self.allocation.device.pool(self.allocation.kind).dealloca_finished(pending);
        } else if !self.is_issued {
            self.allocation.cancel_dealloca();
        }
        outcome
    }
}
