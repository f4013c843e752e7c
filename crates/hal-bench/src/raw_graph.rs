//! Baselines that are a chain of any kernels in a graph, or in the body of a WHILE node.
//!
//! They run with the context current. Their handles last until the process ends.

use std::ffi::{CStr, CString, c_void};
use std::ptr;

use anyhow::{Context as _, Result};
use cuda_hal::sys::{
    CUDA_CONDITIONAL_NODE_PARAMS, CUDA_KERNEL_NODE_PARAMS, CUfunction, CUgraph,
    CUgraphConditionalNodeType, CUgraphExec, CUgraphNode, CUgraphNodeParams, CUgraphNodeType,
    CUmodule, CUstream, CUstreamCaptureMode,
};
use hal_core::Buffer;

use crate::raw::{Raw, cu};

/// `CU_GRAPH_COND_ASSIGN_DEFAULT`: each launch starts with the handle's default value.
const ASSIGN_DEFAULT: u32 = 1;

/// A launch that is sound, over memory that outlives every graph that has it.
#[derive(Clone)]
pub(crate) struct Launch {
    pub(crate) function: CUfunction,
    pub(crate) grid: [u32; 2],
    pub(crate) threads: u32,
    /// The driver reads as many of each one's low bytes as the parameter has.
    pub(crate) arguments: Vec<u64>,
}

impl Launch {
    fn with_params<T>(&self, call: impl FnOnce(&CUDA_KERNEL_NODE_PARAMS) -> T) -> T {
        let mut pointers = [ptr::null_mut::<c_void>(); 8];
        for (index, argument) in self.arguments.iter().enumerate() {
            pointers[index] = ptr::from_ref(argument).cast_mut().cast();
        }
        let mut params = CUDA_KERNEL_NODE_PARAMS {
            func: self.function,
            kernelParams: pointers.as_mut_ptr(),
            ..Default::default()
        };
        [params.gridDimX, params.gridDimY, params.gridDimZ] = [self.grid[0], self.grid[1], 1];
        [params.blockDimX, params.blockDimY, params.blockDimZ] = [self.threads, 1, 1];
        call(&params)
    }
}

pub(crate) struct Module<'a> {
    raw: &'a Raw,
    handle: CUmodule,
}

impl<'a> Module<'a> {
    pub(crate) fn load(raw: &'a Raw, ptx: &[u8]) -> Result<Self> {
        let ptx = CString::new(ptx)?;
        // SAFETY: it is NUL-terminated PTX.
        let handle = unsafe { cu!(raw.context(), cuModuleLoadData(out, ptx.as_ptr().cast())) }?;
        Ok(Self { raw, handle })
    }

    pub(crate) fn function(&self, name: &CStr) -> Result<CUfunction> {
        // SAFETY: the module is live.
        Ok(unsafe {
            cu!(self.raw.context(), cuModuleGetFunction(out, self.handle, name.as_ptr()))
        }?)
    }
}

/// A graph in which each node follows the one before.
pub(crate) struct Chain<'a> {
    raw: &'a Raw,
    graph: CUgraph,
    nodes: Vec<CUgraphNode>,
}

impl<'a> Chain<'a> {
    pub(crate) fn of(raw: &'a Raw, launches: &[Launch]) -> Result<Self> {
        // SAFETY: this only makes a handle.
        let graph = unsafe { cu!(raw.context(), cuGraphCreate(out, 0)) }?;
        let mut chain = Self { raw, graph, nodes: Vec::new() };
        chain.extend(launches)?;
        Ok(chain)
    }

    /// One WHILE node, which runs `body` until `running` holds zero, and at `most` times. `turns`
    /// is a word that holds zero.
    pub(crate) fn looping(
        raw: &'a Raw,
        body: &[Launch],
        [running, turns]: [&Buffer; 2],
        most: u32,
    ) -> Result<Self> {
        const TOO_OLD: &str = "conditional nodes need a CUDA 12.4 driver";
        let context = raw.context();
        let mut outer = Self::of(raw, &[])?;
        let create = context.api().cuGraphConditionalHandleCreate.context(TOO_OLD)?;
        let add = context.api().cuGraphAddNode.context(TOO_OLD)?;
        let mut handle = 0;
        let mut node = ptr::null_mut();
        // SAFETY: the graph is live, and on success the driver points `phGraph_out` at the body.
        let graph = unsafe {
            let created = create(&raw mut handle, outer.graph, context.raw(), 1, ASSIGN_DEFAULT);
            context.check("cuGraphConditionalHandleCreate", created)?;
            let mut params = CUgraphNodeParams {
                type_: CUgraphNodeType::CU_GRAPH_NODE_TYPE_CONDITIONAL,
                ..Default::default()
            };
            params.__bindgen_anon_1.conditional = CUDA_CONDITIONAL_NODE_PARAMS {
                handle,
                type_: CUgraphConditionalNodeType::CU_GRAPH_COND_TYPE_WHILE,
                size: 1,
                phGraph_out: ptr::null_mut(),
                ctx: context.raw(),
            };
            let added =
                add(&raw mut node, outer.graph, ptr::null(), ptr::null(), 0, &raw mut params);
            context.check("cuGraphAddNode", added)?;
            *params.__bindgen_anon_1.conditional.phGraph_out
        };
        outer.nodes.push(node);

        let next_turn = Launch {
            function: Module::load(raw, include_bytes!("next_turn.ptx"))?.function(c"next_turn")?,
            grid: [1, 1],
            threads: 1,
            arguments: vec![handle, running.address()?, turns.address()?, most.into()],
        };
        Self { raw, graph, nodes: Vec::new() }.extend(&[body, &[next_turn]].concat())?;
        Ok(outer)
    }

    pub(crate) fn extend(&mut self, launches: &[Launch]) -> Result<()> {
        for launch in launches {
            let (after, count) = self.last();
            // SAFETY: the driver copies the parameters, and `after` is of this graph.
            let node = launch.with_params(|params| unsafe {
                cu!(self.raw.context(), cuGraphAddKernelNode(out, self.graph, after, count, params))
            });
            self.nodes.push(node?);
        }
        Ok(())
    }

    /// The graph of what `enqueue` puts on a stream.
    pub(crate) fn captured(raw: &'a Raw, enqueue: Enqueue<'_>) -> Result<Self> {
        Ok(Self { raw, graph: capture(raw, enqueue)?, nodes: Vec::new() })
    }

    /// Adds what `enqueue` puts on a stream, as one child graph.
    pub(crate) fn push_captured(&mut self, enqueue: Enqueue<'_>) -> Result<()> {
        let (after, count) = self.last();
        // SAFETY: the driver copies the child, and `after` is of this graph.
        let node = with_capture(self.raw, enqueue, |child| unsafe {
            cu!(self.raw.context(), cuGraphAddChildGraphNode(out, self.graph, after, count, child))
        });
        self.nodes.push(node?);
        Ok(())
    }

    /// Instantiates it, and uploads it so that its first launch is as quick as can be.
    pub(crate) fn finish(self) -> Result<Exec<'a>> {
        let Self { raw, graph, nodes } = self;
        // SAFETY: the handles are live.
        let exec = unsafe {
            let exec = cu!(raw.context(), cuGraphInstantiateWithFlags(out, graph, 0))?;
            cu!(raw.context(), cuGraphUpload(exec, raw.stream()))?;
            exec
        };
        raw.synchronize()?;
        Ok(Exec { raw, exec, nodes })
    }

    /// The dependencies of the next node, as the driver takes them.
    fn last(&self) -> (*const CUgraphNode, usize) {
        self.nodes.last().map_or((ptr::null(), 0), |node| (ptr::from_ref(node), 1))
    }
}

/// Work that is sound, over memory that outlives every graph that has it.
type Enqueue<'a> = &'a dyn Fn(CUstream) -> Result<()>;

fn with_capture<T>(
    raw: &Raw,
    enqueue: Enqueue<'_>,
    consume: impl FnOnce(CUgraph) -> hal_core::Result<T>,
) -> Result<T> {
    let graph = capture(raw, enqueue)?;
    let result = consume(graph)?;
    // SAFETY: the graph is ours to destroy.
    unsafe { cu!(raw.context(), cuGraphDestroy(graph)) }?;
    Ok(result)
}

fn capture(raw: &Raw, enqueue: Enqueue<'_>) -> Result<CUgraph> {
    let mut graph = ptr::null_mut();
    let mode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
    // SAFETY: the stream is live.
    unsafe {
        cu!(raw.context(), cuStreamBeginCapture(raw.stream(), mode))?;
        enqueue(raw.stream())?;
        cu!(raw.context(), cuStreamEndCapture(raw.stream(), &raw mut graph))?;
    }
    Ok(graph)
}

/// An instantiated [`Chain`].
pub(crate) struct Exec<'a> {
    raw: &'a Raw,
    exec: CUgraphExec,
    nodes: Vec<CUgraphNode>,
}

impl Exec<'_> {
    pub(crate) fn set_kernel(&self, node: usize, launch: &Launch) -> Result<()> {
        // SAFETY: the node is of this graph, and the driver copies the parameters.
        Ok(launch.with_params(|params| unsafe {
            cu!(
                self.raw.context(),
                cuGraphExecKernelNodeSetParams(self.exec, self.nodes[node], params)
            )
        })?)
    }

    pub(crate) fn set_captured(&self, node: usize, enqueue: Enqueue<'_>) -> Result<()> {
        // SAFETY: the node is of this graph, and the driver copies the child.
        with_capture(self.raw, enqueue, |child| unsafe {
            cu!(
                self.raw.context(),
                cuGraphExecChildGraphNodeSetParams(self.exec, self.nodes[node], child)
            )
        })
    }

    /// Launches it `times` times, and then waits.
    pub(crate) fn replay(&self, times: usize) -> Result<()> {
        for _ in 0..times {
            // SAFETY: see `Launch`.
            unsafe { cu!(self.raw.context(), cuGraphLaunch(self.exec, self.raw.stream())) }?;
        }
        self.raw.synchronize()
    }
}
