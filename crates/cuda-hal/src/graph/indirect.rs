//! Indirect dispatches as device-updatable nodes, each after a *setter* kernel that gives it its grid.
//!
//! The host must not update such a node while a launch may be doing so. So an instance that has any
//! knows whether it is running, and a submission that would have to is left to the host.

use cuda_driver_sys::{
    CUevent, CUgraphDeviceNode, CUgraphNode, CUlaunchAttributeID, CUresult, CUstream,
};
use hal_core::Result;
use hal_core::backend::{Command, Indirect};

use super::node::{Place, Updater};
use crate::driver::{Context, Owned, call};
use crate::lower::{self, Launch, Lowering};

/// The nodes of one indirect dispatch.
pub(super) struct Updatable {
    pub(super) setter: CUgraphNode,
    pub(super) node: CUgraphNode,
    handle: CUgraphDeviceNode,
}

/// What an instance with updatable nodes keeps track of.
pub(super) struct SelfUpdating {
    /// The end of its latest launch.
    latest: Owned<CUevent>,
    /// The driver wants that done before the first launch, and after the host has updated one.
    pub(super) needs_upload: bool,
}

impl Updatable {
    /// `command` is `indirect`.
    pub(super) fn add(
        command: &Command<'_>,
        indirect: &Indirect<'_>,
        table: &[u64],
        place: Place<'_>,
        lowering: &mut Lowering,
    ) -> Result<Self> {
        let api = place.context().api();
        let node = place.first().add_kernel(&lowering.kernel(command, table)?)?;
        let id = CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_DEVICE_UPDATABLE_KERNEL_NODE;
        let mut value = lower::attribute(id).value;
        value.deviceUpdatableKernelNode.deviceUpdatable = 1;
        // SAFETY: the union holds the field for `id`, to which the driver adds the handle.
        let handle = unsafe {
            call!(api, cuGraphKernelNodeSetAttribute(node, id, &value))?;
            call!(api, cuGraphKernelNodeGetAttribute(node, id, &raw mut value))?;
            value.deviceUpdatableKernelNode.devNode
        };
        let setter = place.add_kernel(&setter(handle, indirect, table, lowering)?)?;
        // SAFETY: both are nodes of the place's graph.
        unsafe {
            call!(api, cuGraphAddDependencies?(place.graph(), &setter, &node, std::ptr::null(), 1))
        }?;
        Ok(Self { setter, node, handle })
    }

    /// Updates the setter, which is an ordinary node.
    pub(super) fn update_setter(
        &self,
        updater: Updater<'_>,
        indirect: &Indirect<'_>,
        table: &[u64],
        lowering: &mut Lowering,
    ) -> Result<()> {
        updater.set_kernel(&setter(self.handle, indirect, table, lowering)?)
    }
}

fn setter<'a>(
    handle: CUgraphDeviceNode,
    indirect: &Indirect<'_>,
    table: &[u64],
    lowering: &'a mut Lowering,
) -> Result<Launch<'a>> {
    let [counts, refusal] = [indirect.counts, indirect.refusal].map(|it| it.resolve(table).address);
    lowering.set_grid([handle.addr() as u64, counts, refusal, indirect.tag])
}

impl SelfUpdating {
    pub(super) fn new(context: &Context) -> Result<Self> {
        Ok(Self { latest: Owned::event(context)?, needs_upload: true })
    }

    pub(super) fn is_idle(&self) -> bool {
        let query = self.latest.context().api().cuEventQuery;
        // SAFETY: the handle is live.
        unsafe { query(self.latest.raw()) == CUresult::CUDA_SUCCESS }
    }

    /// Notes that the instance has just been put on `stream`. If that fails, it waits for it.
    pub(super) fn note_enqueued(&self, stream: &Owned<CUstream>) -> Result<()> {
        stream.record(&self.latest).inspect_err(|_| _ = stream.synchronize())
    }
}
