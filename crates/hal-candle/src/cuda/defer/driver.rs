//! The driver's own functions, which do not pass through the stand-ins.

use std::ffi::{c_int, c_void};
use std::ptr::{null_mut, without_provenance_mut};

use cuda_hal::Context;
use cuda_hal::sys::{
    CUDA_KERNEL_NODE_PARAMS, CUevent_flags, CUfunction, CUgraph, CUgraphEdgeData, CUgraphNode,
    CUlaunchAttribute, CUlaunchAttributeID as Attribute, CUlaunchAttributeValue, CUlaunchConfig,
    CUpointer_attribute, CUresult, CUstream, CUstream_flags, CUstreamCaptureStatus,
};
use hal_core::Result;

use super::stand_ins::next;
use crate::plan::{ATTRIBUTES, Code, Kernel};

/// The calling thread's own stream in the current context, which is what candle uses.
pub(super) const STREAM: CUstream = without_provenance_mut(2);

/// The flags of an event that only orders work.
pub(super) const UNTIMED: u32 = CUevent_flags::CU_EVENT_DISABLE_TIMING.0;

/// The keys of a launch's `extra`.
pub(super) const ARGS_POINTER: *mut c_void = without_provenance_mut(1);
pub(super) const ARGS_SIZE: *mut c_void = without_provenance_mut(2);

/// The launch attributes that a copy of a captured kernel keeps. The others are hints, or concern
/// edges, which a copy has in their plain form.
const KEPT_ATTRIBUTES: [Attribute; ATTRIBUTES] = [
    Attribute::CU_LAUNCH_ATTRIBUTE_COOPERATIVE,
    Attribute::CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION,
    Attribute::CU_LAUNCH_ATTRIBUTE_CLUSTER_SCHEDULING_POLICY_PREFERENCE,
    Attribute::CU_LAUNCH_ATTRIBUTE_MEM_SYNC_DOMAIN,
    Attribute::CU_LAUNCH_ATTRIBUTE_PREFERRED_CLUSTER_DIMENSION,
];

/// Calls a function of the driver, and turns its code into a `Result`.
macro_rules! call {
    ($context:expr, $name:ident($($arg:expr),*)) => {
        $context.check(stringify!($name), ($context.api().$name)($($arg),*))
    };
}
pub(super) use call;

/// Calls one that CUDA 12.0 lacks, or that cuda-hal does not load. It is true if that succeeded.
macro_rules! succeeds {
    ($function:expr, $($arg:expr),*) => {
        $function.is_some_and(|it| it($($arg),*) == cuda_hal::sys::CUresult::CUDA_SUCCESS)
    };
}
pub(super) use succeeds;

/// Whether the driver can describe a kernel's parameters, which it does from CUDA 12.4 on.
pub(super) fn is_new_enough(context: &Context) -> bool {
    context.api().cuFuncGetParamInfo.is_some() && context.api().cuStreamGetCaptureInfo.is_some()
}

pub(super) fn is_current(context: &Context) -> bool {
    let mut current = null_mut();
    // SAFETY: it only writes its result.
    unsafe { (context.api().cuCtxGetCurrent)(&mut current) };
    current == context.raw()
}

/// Whether the stream is being captured, or cannot tell.
pub(super) fn is_capturing(context: &Context) -> bool {
    let mut status = CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_ACTIVE;
    // SAFETY: it only writes its result.
    unsafe { (context.api().cuStreamIsCapturing)(STREAM, &mut status) };
    status != CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE
}

/// Whether `address` is of ordinary host memory, which the driver does not know.
pub(super) fn is_pageable(address: u64) -> bool {
    let get = next!(cuPointerGetAttributes(u32, &CUpointer_attribute, &*mut u32, u64) -> CUresult);
    let (which, mut kind) = (CUpointer_attribute::CU_POINTER_ATTRIBUTE_MEMORY_TYPE, 0);
    // SAFETY: the attribute has four bytes, and any address may be asked about.
    let is_known = unsafe { succeeds!(get, 1, &which, &&raw mut kind, address) };
    is_known && kind == 0
}

/// The size of the allocation at `address`, or zero if there is none.
pub(super) fn allocation_size(address: u64) -> usize {
    let mut size = 0;
    let range = next!(cuMemGetAddressRange_v2(*mut u64, *mut usize, u64) -> CUresult);
    // SAFETY: it only writes its results, and any address may be asked about.
    _ = unsafe { succeeds!(range, &mut 0, &mut size, address) };
    size
}

/// The offset and the size of each parameter of `function`.
///
/// # Safety
///
/// `function` is loaded.
pub(super) unsafe fn params(context: &Context, function: CUfunction) -> Vec<(usize, usize)> {
    let param = |index| {
        let (mut offset, mut size) = (0, 0);
        let info = context.api().cuFuncGetParamInfo;
        // SAFETY: the caller vouches for the function, and the driver checks the index.
        unsafe { succeeds!(info, function, index, &mut offset, &mut size) }
            .then_some((offset, size))
    };
    (0..).map_while(param).collect()
}

/// The size of a buffer that holds all of `params`.
pub(super) fn packed_len(params: &[(usize, usize)]) -> usize {
    params.iter().map(|(offset, size)| offset + size).max().unwrap_or(0)
}

/// Copies a launch's arguments into one buffer.
///
/// # Safety
///
/// `values` has a pointer to a value for each of `params`.
pub(super) unsafe fn pack(params: &[(usize, usize)], values: *const *mut c_void, args: &mut [u8]) {
    for (index, &(offset, size)) in params.iter().enumerate() {
        let target = &mut args[offset..offset + size];
        // SAFETY: the caller vouches for the value.
        unsafe {
            let value = values.add(index).read();
            match size {
                8 => target.as_mut_ptr().copy_from(value.cast(), 8), // It needs no call.
                _ => target.as_mut_ptr().copy_from(value.cast(), size),
            }
        }
    }
}

/// The function's name, as it is linked.
///
/// # Safety
///
/// `function` is loaded.
pub(super) unsafe fn name(context: &Context, function: CUfunction) -> Option<String> {
    let mut name = std::ptr::null();
    // SAFETY: the caller vouches for the function, and its name is a C string.
    unsafe {
        succeeds!(context.api().cuFuncGetName, &mut name, function)
            .then(|| std::ffi::CStr::from_ptr(name).to_string_lossy().into_owned())
    }
}

/// Whether `node` waits for `earlier` and for nothing else.
///
/// # Safety
///
/// `node` is of a live graph.
pub(super) unsafe fn follows(node: CUgraphNode, earlier: CUgraphNode) -> bool {
    let dependencies = next!(
        cuGraphNodeGetDependencies_v2(
            CUgraphNode,
            *mut CUgraphNode,
            *mut CUgraphEdgeData,
            *mut usize,
        ) -> CUresult
    );
    let (mut nodes, mut edges, mut count) = ([null_mut(); 2], [CUgraphEdgeData::default(); 2], 2);
    // SAFETY: the caller vouches for the node, and both arrays have room for `count`.
    let is_known = unsafe {
        succeeds!(dependencies, node, nodes.as_mut_ptr(), edges.as_mut_ptr(), &mut count)
    };
    is_known && count == 1 && nodes[0] == earlier
}

/// The attributes of a kernel's node. One that the driver lacks is zero.
///
/// # Safety
///
/// `node` is a kernel's, in a live graph.
pub(super) unsafe fn attributes_of(node: CUgraphNode) -> [[u32; 3]; ATTRIBUTES] {
    let get = next!(
        cuGraphKernelNodeGetAttribute(
            CUgraphNode,
            Attribute,
            *mut CUlaunchAttributeValue,
        ) -> CUresult
    );
    KEPT_ATTRIBUTES.map(|id| {
        let mut value = CUlaunchAttributeValue::default();
        // SAFETY: the caller vouches for the node, and the value is zeroed and has that many words.
        unsafe {
            _ = succeeds!(get, node, id, &mut value);
            (&raw const value).cast::<[u32; 3]>().read()
        }
    })
}

/// Those of a kernel's attributes that are set, in the driver's form.
pub(super) fn attributes(code: &Code) -> impl Iterator<Item = CUlaunchAttribute> {
    let set =
        KEPT_ATTRIBUTES.into_iter().zip(code.attributes).filter(|(_, words)| *words != [0; 3]);
    set.map(|(id, words)| {
        let mut attribute = CUlaunchAttribute { id, ..Default::default() };
        // SAFETY: the value has room for that many words.
        unsafe { (&raw mut attribute.value).cast::<[u32; 3]>().write(words) };
        attribute
    })
}

/// Calls `function` with `kernel` in the driver's form, which is valid during the call.
pub(super) fn with_params<T>(
    kernel: Kernel<'_>,
    function: impl FnOnce(&CUDA_KERNEL_NODE_PARAMS) -> T,
) -> T {
    let Kernel { code, grid, args } = kernel;
    let mut size = args.len();
    let args = args.as_ptr().cast_mut().cast();
    let mut extra = [ARGS_POINTER, args, ARGS_SIZE, (&raw mut size).cast(), null_mut()];
    function(&CUDA_KERNEL_NODE_PARAMS {
        func: code.function as CUfunction,
        gridDimX: grid[0],
        gridDimY: grid[1],
        gridDimZ: grid[2],
        blockDimX: code.block[0],
        blockDimY: code.block[1],
        blockDimZ: code.block[2],
        sharedMemBytes: code.shared_bytes,
        extra: if kernel.args.is_empty() { null_mut() } else { extra.as_mut_ptr() },
        ..Default::default()
    })
}

/// Launches one kernel, outside any graph.
///
/// # Safety
///
/// `kernel` was listed, and this is its place in the order of the stream.
pub(super) unsafe fn launch(context: &Context, kernel: Kernel<'_>, stream: CUstream) -> Result<()> {
    let mut attributes: Vec<_> = attributes(kernel.code).collect();
    with_params(kernel, |params| {
        let config = CUlaunchConfig {
            gridDimX: params.gridDimX,
            gridDimY: params.gridDimY,
            gridDimZ: params.gridDimZ,
            blockDimX: params.blockDimX,
            blockDimY: params.blockDimY,
            blockDimZ: params.blockDimZ,
            sharedMemBytes: params.sharedMemBytes,
            hStream: stream,
            attrs: attributes.as_mut_ptr(),
            numAttrs: attributes.len() as u32,
        };
        // SAFETY: whoever launched it first vouched for the kernel and its arguments.
        unsafe { call!(context, cuLaunchKernelEx(&config, params.func, null_mut(), params.extra)) }
    })
}

/// A handle of the driver, which is destroyed with this.
pub(super) struct Owned<T> {
    pub(super) raw: *mut T,
    destroy: unsafe extern "C" fn(*mut T) -> CUresult,
    _context: Context,
}

// SAFETY: the driver's handles belong to no thread.
unsafe impl<T> Send for Owned<T> {}
// SAFETY: sharing it only shares the handle's value.
unsafe impl<T> Sync for Owned<T> {}

impl<T> Owned<T> {
    /// # Safety
    ///
    /// If `create` succeeds, it writes a new handle of `context` that `destroy` takes.
    pub(super) unsafe fn new(
        context: &Context,
        destroy: unsafe extern "C" fn(*mut T) -> CUresult,
        create: impl FnOnce(&mut *mut T) -> Result<()>,
    ) -> Result<Self> {
        let mut raw = null_mut();
        create(&mut raw).map(|()| Self { raw, destroy, _context: context.clone() })
    }
}

impl<T> Drop for Owned<T> {
    fn drop(&mut self) {
        // SAFETY: the handle is ours, and its context is alive. Work that uses it may still run.
        unsafe { (self.destroy)(self.raw) };
    }
}

pub(super) type Stream = Owned<cuda_hal::sys::CUstream_st>;
pub(super) type Event = Owned<cuda_hal::sys::CUevent_st>;
pub(super) type Graph = Owned<cuda_hal::sys::CUgraph_st>;
pub(super) type Executable = Owned<cuda_hal::sys::CUgraphExec_st>;

/// A stream of the current context, which is `context`. The legacy stream does not wait for it.
pub(super) fn new_stream(context: &Context) -> Result<Stream> {
    let flags = CUstream_flags::CU_STREAM_NON_BLOCKING.0;
    // SAFETY: it only writes its result.
    unsafe {
        let create = |raw: &mut _| call!(context, cuStreamCreate(raw, flags));
        Owned::new(context, context.api().cuStreamDestroy, create)
    }
}

/// An event of the current context, which is `context`.
pub(super) fn new_event(context: &Context) -> Result<Event> {
    // SAFETY: it only writes its result.
    unsafe {
        let create = |raw: &mut _| call!(context, cuEventCreate(raw, UNTIMED));
        Owned::new(context, context.api().cuEventDestroy, create)
    }
}

/// Makes later work on `later` wait for what is on `earlier` now.
///
/// # Safety
///
/// Both streams are live.
pub(super) unsafe fn order(
    context: &Context,
    [earlier, later]: [CUstream; 2],
    event: &Event,
) -> Result<()> {
    // SAFETY: the caller vouches for the streams.
    unsafe {
        call!(context, cuEventRecord(event.raw, earlier))?;
        call!(context, cuStreamWaitEvent(later, event.raw, 0))
    }
}

/// # Safety
///
/// `graph` is live.
pub(super) unsafe fn instantiate(context: &Context, graph: CUgraph) -> Result<Executable> {
    // SAFETY: the caller vouches for the graph.
    unsafe {
        Owned::new(context, context.api().cuGraphExecDestroy, |raw| {
            call!(context, cuGraphInstantiateWithFlags(raw, graph, 0))
        })
    }
}

/// The success of every CUDA library.
pub(super) const SUCCESS: c_int = 0;
