//! Driver handles that free themselves.

use cuda_driver_sys::{
    CUevent, CUevent_flags, CUgraph, CUgraphNode, CUgraphNodeType, CUresult, CUstream,
    CUstream_flags,
};
use hal_core::Result;

use super::{Context, call, get};

/// A handle, the function that destroys it, and the context that it needs until then.
pub(crate) struct Owned<Handle: Copy> {
    raw: Handle,
    destroy: Option<Destructor<Handle>>,
    context: Context,
}

type Destructor<Handle> = unsafe extern "C" fn(Handle) -> CUresult;

// SAFETY: no driver handle is tied to a thread.
unsafe impl<Handle: Copy> Send for Owned<Handle> {}
// SAFETY: the driver locks its objects, except graphs, which `graph::Instance` uses through `&mut`.
unsafe impl<Handle: Copy> Sync for Owned<Handle> {}

impl<Handle: Copy> Owned<Handle> {
    /// # Safety
    ///
    /// `raw` is a live handle of `context` that nothing else destroys, and `destroy` fits it.
    pub(crate) unsafe fn new(context: &Context, raw: Handle, destroy: Destructor<Handle>) -> Self {
        Self { raw, destroy: Some(destroy), context: context.clone() }
    }

    pub(crate) fn raw(&self) -> Handle {
        self.raw
    }

    pub(crate) fn context(&self) -> &Context {
        &self.context
    }

    /// Gives up a handle that the driver has destroyed by itself.
    pub(crate) fn disown(&mut self) {
        self.destroy = None;
    }
}

impl<Handle: Copy> Drop for Owned<Handle> {
    fn drop(&mut self) {
        if let Some(destroy) = self.destroy {
            // SAFETY: see `new`.
            self.context.clean_up(|| unsafe { destroy(self.raw) });
        }
    }
}

/// These need the context to be current.
impl Owned<CUstream> {
    /// A stream that does not synchronize with the default one, and is placed as `context` is.
    pub(crate) fn stream(context: &Context) -> Result<Self> {
        let api = context.api();
        // SAFETY: the handle is new.
        unsafe {
            let raw = match context.placement() {
                Some(placement) => placement.stream(context)?,
                None => get!(api, cuStreamCreate(CUstream_flags::CU_STREAM_NON_BLOCKING.0))?,
            };
            Ok(Self::new(context, raw, api.cuStreamDestroy))
        }
    }

    pub(crate) fn synchronize(&self) -> Result<()> {
        // SAFETY: the handle is live.
        unsafe { call!(self.context.api(), cuStreamSynchronize(self.raw)) }
    }

    /// Waits for what `event` last recorded. Recording it again does not affect this wait.
    pub(crate) fn wait(&self, event: &Owned<CUevent>) -> Result<()> {
        // SAFETY: both handles are live, and need be only during the call.
        unsafe { call!(self.context.api(), cuStreamWaitEvent(self.raw, event.raw, 0)) }
    }

    pub(crate) fn record(&self, event: &Owned<CUevent>) -> Result<()> {
        // SAFETY: as for `wait`.
        unsafe { call!(self.context.api(), cuEventRecord(event.raw, self.raw)) }
    }
}

impl Owned<CUevent> {
    /// An event without a timestamp, which is much the cheaper kind. The context must be current.
    pub(crate) fn event(context: &Context) -> Result<Self> {
        let api = context.api();
        // SAFETY: the handle is new.
        unsafe {
            let raw = get!(api, cuEventCreate(CUevent_flags::CU_EVENT_DISABLE_TIMING.0))?;
            Ok(Self::new(context, raw, api.cuEventDestroy))
        }
    }
}

impl Owned<CUgraph> {
    /// Its nodes with their types. A child graph's nodes stand in for the node that has it.
    pub(crate) fn nodes(&self) -> Result<Vec<(CUgraphNode, CUgraphNodeType)>> {
        let api = self.context.api();
        let (mut all, mut graphs) = (Vec::new(), vec![self.raw]);
        // SAFETY: the graphs are live. The first call only counts, and the second has room for that many.
        unsafe {
            while let Some(graph) = graphs.pop() {
                let mut count = 0;
                call!(api, cuGraphGetNodes(graph, std::ptr::null_mut(), &raw mut count))?;
                let mut nodes = vec![std::ptr::null_mut(); count];
                if count > 0 {
                    call!(api, cuGraphGetNodes(graph, nodes.as_mut_ptr(), &raw mut count))?;
                }
                for node in nodes {
                    let mut kind = CUgraphNodeType::CU_GRAPH_NODE_TYPE_EMPTY;
                    call!(api, cuGraphNodeGetType(node, &raw mut kind))?;
                    if kind == CUgraphNodeType::CU_GRAPH_NODE_TYPE_GRAPH {
                        let mut child = std::ptr::null_mut();
                        call!(api, cuGraphChildGraphNodeGetGraph(node, &raw mut child))?;
                        graphs.push(child);
                    } else {
                        all.push((node, kind));
                    }
                }
            }
        }
        Ok(all)
    }
}
