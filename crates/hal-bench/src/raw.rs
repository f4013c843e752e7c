//! The baselines: the driver, called as hand-written code would call it.
//!
//! They run with the context current. Their handles last until the process ends.

use std::ffi::{CString, c_void};
use std::ptr;

use anyhow::Result;
use cuda_hal::Context;
use cuda_hal::sys::{
    CUDA_KERNEL_NODE_PARAMS, CUevent, CUevent_flags, CUfunction, CUgraphExec, CUgraphNode,
    CUstream, CUstream_flags,
};
use hal_core::Device;

use crate::workload::{BLOCKS, PTX, THREADS};

/// Calls the driver. With `out` first, returns what the function writes there.
macro_rules! cu {
    ($context:expr, $function:ident(out $(, $argument:expr)*)) => {{
        let mut out = Default::default();
        cu!($context, $function(&raw mut out $(, $argument)*)).map(|()| out)
    }};
    ($context:expr, $function:ident($($argument:expr),*)) => {
        $context.check(stringify!($function), ($context.api().$function)($($argument),*))
    };
}

pub(crate) use cu;

/// The addresses of a sum and of what is added to it, each of `WORDS` words that outlive the work.
pub(crate) type Operands = [u64; 2];

pub(crate) struct Raw {
    context: Context,
    add: CUfunction,
    streams: [CUstream; 2],
    events: [CUevent; 2],
}

pub(crate) struct Graph {
    exec: CUgraphExec,
    nodes: Vec<CUgraphNode>,
}

impl Raw {
    pub(crate) fn new(device: &Device) -> Result<Self> {
        let (context, ptx) = (Context::of(device)?, CString::new(PTX)?);
        // SAFETY: these only make handles.
        Ok(context.with(|| unsafe {
            let module = cu!(context, cuModuleLoadData(out, ptx.as_ptr().cast()))?;
            let add = cu!(context, cuModuleGetFunction(out, module, c"add".as_ptr()))?;
            let stream =
                || cu!(context, cuStreamCreate(out, CUstream_flags::CU_STREAM_NON_BLOCKING.0));
            let event =
                || cu!(context, cuEventCreate(out, CUevent_flags::CU_EVENT_DISABLE_TIMING.0));
            Ok(Self {
                context: context.clone(),
                add,
                streams: [stream()?, stream()?],
                events: [event()?, event()?],
            })
        })?)
    }

    /// The same kernel, on a stream of the highest priority.
    pub(crate) fn with_high_priority(&self) -> Result<Self> {
        let (flags, mut highest) = (CUstream_flags::CU_STREAM_NON_BLOCKING.0, 0);
        // SAFETY: these only write their results.
        let stream = unsafe {
            cu!(self.context, cuCtxGetStreamPriorityRange(&mut 0, &raw mut highest))?;
            cu!(self.context, cuStreamCreateWithPriority(out, flags, highest))?
        };
        Ok(Self { context: self.context.clone(), streams: [stream; 2], ..*self })
    }

    pub(crate) fn context(&self) -> &Context {
        &self.context
    }

    pub(crate) fn stream(&self) -> CUstream {
        self.streams[0]
    }

    pub(crate) fn launch(&self, stream: usize, mut operands: Operands) -> Result<()> {
        let (mut pointers, stream) = (pointers(&mut operands), self.streams[stream]);
        let (arguments, extra) = (pointers.as_mut_ptr(), ptr::null_mut());
        // SAFETY: see `Operands`.
        Ok(unsafe {
            cu!(
                self.context,
                cuLaunchKernel(self.add, BLOCKS, 1, 1, THREADS, 1, 1, 0, stream, arguments, extra)
            )
        }?)
    }

    pub(crate) fn synchronize(&self) -> Result<()> {
        // SAFETY: the handle is live.
        Ok(unsafe { cu!(self.context, cuStreamSynchronize(self.streams[0])) }?)
    }

    /// Makes the other stream wait for `stream`.
    pub(crate) fn hand_over(&self, stream: usize) -> Result<()> {
        // SAFETY: the handles are live.
        unsafe {
            cu!(self.context, cuEventRecord(self.events[stream], self.streams[stream]))?;
            Ok(cu!(
                self.context,
                cuStreamWaitEvent(self.streams[1 - stream], self.events[stream], 0)
            )?)
        }
    }

    pub(crate) fn allocate_and_free(&self, len: usize) -> Result<()> {
        // SAFETY: nothing uses the memory.
        unsafe {
            let address = cu!(self.context, cuMemAllocAsync(out, len, self.streams[0]))?;
            Ok(cu!(self.context, cuMemFreeAsync(address, self.streams[0]))?)
        }
    }

    pub(crate) fn upload(&self, bytes: &[u8], target: &hal_core::Buffer) -> Result<()> {
        let (address, len) = (target.address()?, bytes.len().min(target.len()));
        // SAFETY: both sides have `len` bytes until the copy has ended.
        unsafe {
            cu!(
                self.context,
                cuMemcpyHtoDAsync(address, bytes.as_ptr().cast(), len, self.streams[0])
            )
        }?;
        self.synchronize()
    }

    pub(crate) fn download(&self, source: &hal_core::Buffer, bytes: &mut [u8]) -> Result<()> {
        let (address, len) = (source.address()?, bytes.len().min(source.len()));
        // SAFETY: as for `upload`.
        unsafe {
            cu!(
                self.context,
                cuMemcpyDtoHAsync(bytes.as_mut_ptr().cast(), address, len, self.streams[0])
            )
        }?;
        self.synchronize()
    }

    /// A graph of one node for each of `nodes`: its operands, and the range of nodes it follows.
    pub(crate) fn graph(
        &self,
        nodes: impl Iterator<Item = (Operands, std::ops::Range<usize>)>,
    ) -> Result<Graph> {
        // SAFETY: the driver copies the parameters, and every dependency is a node of this graph.
        unsafe {
            let graph = cu!(self.context, cuGraphCreate(out, 0))?;
            let mut added = Vec::new();
            for (mut operands, after) in nodes {
                let (mut pointers, after): (_, &[CUgraphNode]) =
                    (pointers(&mut operands), &added[after]);
                let params = self.params(&mut pointers);
                added.push(cu!(
                    self.context,
                    cuGraphAddKernelNode(out, graph, after.as_ptr(), after.len(), &params)
                )?);
            }
            Ok(Graph {
                exec: cu!(self.context, cuGraphInstantiateWithFlags(out, graph, 0))?,
                nodes: added,
            })
        }
    }

    pub(crate) fn repoint(&self, graph: &Graph, node: usize, mut operands: Operands) -> Result<()> {
        let mut pointers = pointers(&mut operands);
        let params = self.params(&mut pointers);
        // SAFETY: the node is of this graph, and the driver copies the parameters.
        Ok(unsafe {
            cu!(
                self.context,
                cuGraphExecKernelNodeSetParams(graph.exec, graph.nodes[node], &params)
            )
        }?)
    }

    pub(crate) fn launch_graph(&self, graph: &Graph) -> Result<()> {
        // SAFETY: see `Operands`.
        Ok(unsafe { cu!(self.context, cuGraphLaunch(graph.exec, self.streams[0])) }?)
    }

    pub(crate) fn replay(&self, graph: &Graph) -> Result<()> {
        self.launch_graph(graph)?;
        self.synchronize()
    }

    fn params(&self, pointers: &mut [*mut c_void; 2]) -> CUDA_KERNEL_NODE_PARAMS {
        let mut params = CUDA_KERNEL_NODE_PARAMS {
            func: self.add,
            kernelParams: pointers.as_mut_ptr(),
            ..Default::default()
        };
        [params.gridDimX, params.gridDimY, params.gridDimZ] = [BLOCKS, 1, 1];
        [params.blockDimX, params.blockDimY, params.blockDimZ] = [THREADS, 1, 1];
        params
    }
}

fn pointers(operands: &mut Operands) -> [*mut c_void; 2] {
    operands.each_mut().map(|address| ptr::from_mut(address).cast())
}
