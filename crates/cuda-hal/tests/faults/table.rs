//! The fake driver's entries in the function table.

use std::cell::RefCell;
use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::{ptr, slice};

use cuda_driver_sys::*;

use super::fake::Class::{Anywhere, InContext, Release};
use super::fake::{Kind, PUSHED, state};

/// The table of a driver that exports its profile's symbols, but for the `absent` ones.
pub(crate) fn api(absent: &[&str]) -> Result<Api, LoadError> {
    extern "C" fn not_faked() -> CUresult {
        state().misuses.push("a function that `table.rs` lacks was called".into());
        CUresult::CUDA_ERROR_NOT_SUPPORTED
    }
    let profile = state().profile;
    let is_there = |name: &str| profile.exports(name) && !absent.contains(&name);
    let lookup = |name: &CStr| match is_there(name.to_str().unwrap()) {
        true => not_faked as *const c_void,
        false => ptr::null(),
    };
    // SAFETY: `install` replaces every entry that is called, and a C function may ignore arguments.
    let mut api = unsafe { Api::resolve(lookup) }?;
    install(&mut api);
    Ok(api)
}

/// Every symbol that the bindings look for.
pub(crate) fn symbols() -> Vec<String> {
    let names = RefCell::new(Vec::new());
    let lookup = |name: &CStr| {
        names.borrow_mut().push(name.to_str().unwrap().to_owned());
        symbols as *const c_void
    };
    // SAFETY: nothing is called through the table.
    unsafe { Api::resolve(lookup) }.unwrap();
    names.into_inner()
}

/// Defines `install`, which sets each entry to a function that goes through `State::call`.
macro_rules! entries {
    (|$fake:ident| $(
        $class:ident $name:ident $(($optional:ident))? [$($argument:tt: $type:ty),*] $effect:block
    )*) => {
        fn install(api: &mut Api) {$(
            #[allow(non_snake_case, unused_unsafe, unused_variables)]
            unsafe extern "C" fn $name($($argument: $type),*) -> CUresult {
                // SAFETY: the caller's pointers are valid, as the real function requires.
                state().call(stringify!($name), $class, |$fake| unsafe { $effect })
            }
            api.$name = entries!(@value api $name $($optional)?);
        )*}
    };
    (@value $api:ident $name:ident) => { $name };
    (@value $api:ident $name:ident optional) => { $api.$name.and(Some($name)) };
}

type Nodes = *const CUgraphNode;
type Pointers = *mut *mut c_void;

entries! { |fake|
    Anywhere cuInit[_: c_uint] {}
    Anywhere cuDriverGetVersion[out: *mut c_int] { *out = fake.profile.driver }
    Anywhere cuGetErrorName[_: CUresult, out: *mut *const c_char] { *out = c"INJECTED".as_ptr() }
    Anywhere cuGetErrorString[_: CUresult, out: *mut *const c_char] { *out = c"injected".as_ptr() }
    Anywhere cuDeviceGetCount[out: *mut c_int] { *out = 2 }
    Anywhere cuDeviceGet[out: *mut CUdevice, ordinal: c_int] { *out = ordinal }
    Anywhere cuDeviceGetName[out: *mut c_char, _: c_int, _: CUdevice] { *out = 0 }
    Anywhere cuDeviceGetUuid[out: *mut CUuuid, device: CUdevice] {
        (*out).bytes[15] = device as c_char
    }
    Anywhere cuDeviceTotalMem[out: *mut usize, _: CUdevice] { *out = 1 << 24 }
    Anywhere cuDeviceGetAttribute[out: *mut c_int, which: CUdevice_attribute, _: CUdevice] {
        match fake.profile.attribute(which) {
            Some(value) => *out = value,
            None => fake.misuse(&format!("`profile.rs` lacks {which:?}")),
        }
    }

    Anywhere cuDevicePrimaryCtxRetain[out: *mut CUcontext, device: CUdevice] {
        *out = fake.create(Kind::Context, device as usize) as _
    }
    Release cuDevicePrimaryCtxRelease[device: CUdevice] { fake.release_context(device) }
    Anywhere cuCtxGetCurrent[out: *mut CUcontext] { *out = std::ptr::null_mut() }
    Anywhere cuCtxPushCurrent[context: CUcontext] {
        fake.get(Kind::Context, context as _);
        PUSHED.set(PUSHED.get() + 1);
    }
    Release cuCtxPopCurrent[_: *mut CUcontext] {
        let left = PUSHED.get().checked_sub(1);
        left.map_or_else(|| fake.misuse("nothing to pop"), |left| PUSHED.set(left))
    }
    InContext cuCtxGetLimit[out: *mut usize, _: CUlimit] { *out = 1024 }
    InContext cuCtxSetLimit[_: CUlimit, _: usize] {}
    InContext cuCtxGetStreamPriorityRange[_: *mut c_int, highest: *mut c_int] { *highest = -5 }
    Anywhere cuThreadExchangeStreamCaptureMode[_: *mut CUstreamCaptureMode] {}

    // A split gives groups of eight, and a partition is the same context as the GPU's primary one.
    Anywhere cuDeviceGetDevResource(optional)[_: CUdevice, out: *mut CUdevResource, _: CUdevResourceType] {
        (*out).__bindgen_anon_1.sm.smCount = fake.profile.multiprocessors as u32
    }
    Anywhere cuDevSmResourceSplitByCount(optional)[
        out: *mut CUdevResource, count: *mut c_uint, _: *const CUdevResource, rest: *mut CUdevResource,
        _: c_uint, _: c_uint
    ] {
        let all = fake.profile.multiprocessors as u32;
        *count = all / 8;
        (0..*count as usize).for_each(|group| (*out.add(group)).__bindgen_anon_1.sm.smCount = 8);
        (*rest).__bindgen_anon_1.sm.smCount = all % 8
    }
    Anywhere cuDevResourceGenerateDesc(optional)[_: *mut CUdevResourceDesc, _: *mut CUdevResource, _: c_uint] {}
    Anywhere cuGreenCtxCreate(optional)[out: *mut CUgreenCtx, _: CUdevResourceDesc, _: CUdevice, _: c_uint] {
        *out = fake.create(Kind::Partition, 0) as _
    }
    Release cuGreenCtxDestroy(optional)[green: CUgreenCtx] { fake.destroy(Kind::Partition, green as _) }
    Anywhere cuCtxFromGreenCtx(optional)[out: *mut CUcontext, _: CUgreenCtx] {
        let primary = fake.live.iter().find(|(_, object)| object.kind == Kind::Context);
        *out = primary.map_or(0, |(handle, _)| *handle) as _;
    }
    Anywhere cuGreenCtxStreamCreate(optional)[out: *mut CUstream, green: CUgreenCtx, _: c_uint, _: c_int] {
        fake.get(Kind::Partition, green as _);
        *out = fake.create(Kind::Stream, 0) as _;
    }

    InContext cuMemAlloc[out: *mut CUdeviceptr, len: usize] {
        *out = fake.create(Kind::Memory, len)
    }
    InContext cuMemAllocManaged[out: *mut CUdeviceptr, len: usize, _: c_uint] {
        *out = fake.create_on_host(Kind::Memory, len)
    }
    Release cuMemFree[address: CUdeviceptr] { fake.destroy(Kind::Memory, address) }
    InContext cuMemHostAlloc[out: Pointers, len: usize, _: c_uint] {
        *out = fake.create_on_host(Kind::HostMemory, len) as _
    }
    Release cuMemFreeHost[host: *mut c_void] { fake.destroy(Kind::HostMemory, host as _) }
    InContext cuPointerGetAttribute[_: *mut c_void, _: CUpointer_attribute, _: CUdeviceptr] {}
    InContext cuMemHostRegister[host: *mut c_void, len: usize, _: c_uint] {
        fake.insert(host as _, Kind::Registration, len);
    }
    Release cuMemHostUnregister[host: *mut c_void] { fake.destroy(Kind::Registration, host as _) }
    InContext cuMemHostGetDevicePointer[out: *mut CUdeviceptr, host: *mut c_void, _: c_uint] {
        *out = host as _
    }
    InContext cuMemPoolCreate[out: *mut CUmemoryPool, _: *const CUmemPoolProps] {
        *out = fake.create(Kind::Pool, 0) as _
    }
    Release cuMemPoolDestroy[pool: CUmemoryPool] { fake.destroy(Kind::Pool, pool as _) }
    InContext cuMemPoolSetAccess[pool: CUmemoryPool, _: *const CUmemAccessDesc, _: usize] {
        fake.get(Kind::Pool, pool as _);
    }
    InContext cuMemPoolTrimTo[pool: CUmemoryPool, _: usize] { fake.get(Kind::Pool, pool as _); }
    InContext cuDeviceGraphMemTrim[_: CUdevice] {}
    InContext cuMemAllocFromPoolAsync[
        out: *mut CUdeviceptr, len: usize, pool: CUmemoryPool, _: CUstream
    ] {
        fake.get(Kind::Pool, pool as _);
        *out = fake.create(Kind::PoolMemory, len);
    }
    Release cuMemFreeAsync[address: CUdeviceptr, stream: CUstream] {
        fake.get(Kind::Stream, stream as _);
        fake.destroy(Kind::PoolMemory, address);
    }

    // A page has 4 KiB. The addresses are on the books a page below themselves, clear of any mapping.
    InContext cuMemGetAllocationGranularity[
        out: *mut usize, _: *const CUmemAllocationProp, _: CUmemAllocationGranularity_flags
    ] {
        *out = 4096
    }
    InContext cuMemAddressReserve[out: *mut CUdeviceptr, _: usize, _: usize, _: u64, _: u64] {
        *out = fake.create(Kind::Addresses, 0) + 4096
    }
    Release cuMemAddressFree[address: CUdeviceptr, _: usize] {
        fake.destroy(Kind::Addresses, address - 4096)
    }
    InContext cuMemCreate[out: *mut u64, _: usize, _: *const CUmemAllocationProp, _: u64] {
        *out = fake.create(Kind::Pages, 0)
    }
    Release cuMemRelease[pages: u64] { fake.destroy(Kind::Pages, pages) }
    InContext cuMemMap[address: CUdeviceptr, len: usize, _: usize, pages: u64, _: u64] {
        fake.get(Kind::Pages, pages);
        fake.insert(address, Kind::Mapping, len);
    }
    Release cuMemUnmap[address: CUdeviceptr, _: usize] { fake.destroy(Kind::Mapping, address) }
    InContext cuMemSetAccess[address: CUdeviceptr, len: usize, _: *const CUmemAccessDesc, _: usize] {
        fake.check_range(address, len)
    }

    Anywhere cuDeviceCanAccessPeer[out: *mut c_int, _: CUdevice, _: CUdevice] {
        *out = fake.profile.are_peers.into()
    }
    InContext cuCtxEnablePeerAccess[peer: CUcontext, _: c_uint] {
        fake.get(Kind::Context, peer as _);
    }
    InContext cuMemcpyPeerAsync[
        target: CUdeviceptr, _: CUcontext, source: CUdeviceptr, _: CUcontext, len: usize,
        stream: CUstream
    ] {
        if !fake.loses_peer_copies {
            fake.copy(target, source, len);
        }
        fake.enqueue(stream as _);
    }

    InContext cuStreamCreate[out: *mut CUstream, _: c_uint] {
        *out = fake.create(Kind::Stream, 0) as _
    }
    InContext cuStreamCreateWithPriority[out: *mut CUstream, _: c_uint, _: c_int] {
        *out = fake.create(Kind::Stream, 0) as _
    }
    Release cuStreamDestroy[stream: CUstream] { fake.destroy(Kind::Stream, stream as _) }
    InContext cuStreamSynchronize[stream: CUstream] { fake.finish(Kind::Stream, stream as _) }
    InContext cuStreamWaitEvent[stream: CUstream, event: CUevent, _: c_uint] {
        fake.wait(stream as _, event as _)
    }
    InContext cuEventCreate[out: *mut CUevent, _: c_uint] {
        *out = fake.create(Kind::Event, 0) as _
    }
    Release cuEventDestroy[event: CUevent] { fake.destroy(Kind::Event, event as _) }
    InContext cuEventRecord[event: CUevent, stream: CUstream] {
        fake.record(event as _, stream as _)
    }
    Anywhere cuEventSynchronize[event: CUevent] { fake.finish(Kind::Event, event as _) }
    Anywhere cuEventQuery[event: CUevent] { fake.finish(Kind::Event, event as _) }

    // A function's handle is its module's, so that using it after an unload shows.
    InContext cuModuleLoadDataEx[
        out: *mut CUmodule, code: *const c_void, _: c_uint, _: *mut CUjit_option, _: Pointers
    ] {
        // A binary's header has a zero in it too.
        let text = CStr::from_ptr(code.cast()).to_string_lossy();
        if text.contains(".version") && !fake.profile.compiles(&text) {
            fake.misuse("the PTX is too new for this driver or GPU");
        }
        *out = fake.create(Kind::Module, 16) as _;
    }
    Release cuModuleUnload[module: CUmodule] { fake.destroy(Kind::Module, module as _) }
    InContext cuModuleGetFunction[out: *mut CUfunction, module: CUmodule, _: *const c_char] {
        *out = module.cast()
    }
    InContext cuModuleGetGlobal[
        out: *mut CUdeviceptr, len: *mut usize, module: CUmodule, _: *const c_char
    ] {
        (*out, *len) = (module as _, 16)
    }
    InContext cuFuncGetAttribute[out: *mut c_int, _: CUfunction_attribute, _: CUfunction] {
        *out = 256
    }
    InContext cuFuncSetAttribute[function: CUfunction, _: CUfunction_attribute, _: c_int] {
        fake.get(Kind::Module, function as _);
    }

    InContext cuOccupancyMaxActiveBlocksPerMultiprocessor[
        out: *mut c_int, _: CUfunction, _: c_int, _: usize
    ] {
        *out = 2
    }
    InContext cuOccupancyMaxActiveClusters[out: *mut c_int, _: CUfunction, _: *const CUlaunchConfig] {
        *out = 2
    }

    InContext cuLaunchKernelEx[
        config: *const CUlaunchConfig, function: CUfunction, _: Pointers, _: Pointers
    ] {
        fake.get(Kind::Module, function as _);
        fake.enqueue((*config).hStream as _);
    }
    InContext cuMemcpyAsync[
        target: CUdeviceptr, source: CUdeviceptr, len: usize, stream: CUstream
    ] {
        fake.copy(target, source, len);
        fake.enqueue(stream as _);
    }
    InContext cuMemsetD8Async[target: CUdeviceptr, _: u8, count: usize, stream: CUstream] {
        fake.check_range(target, count);
        fake.enqueue(stream as _);
    }
    InContext cuMemsetD32Async[target: CUdeviceptr, _: u32, count: usize, stream: CUstream] {
        fake.check_range(target, 4 * count);
        fake.enqueue(stream as _);
    }

    InContext cuGraphCreate[out: *mut CUgraph, _: c_uint] {
        *out = fake.create(Kind::Graph, 0) as _
    }
    Release cuGraphDestroy[graph: CUgraph] { fake.destroy(Kind::Graph, graph as _) }
    InContext cuGraphAddEmptyNode[out: *mut CUgraphNode, _: CUgraph, after: Nodes, count: usize] {
        *out = fake.add_node(handles(after, count)) as _
    }
    InContext cuGraphAddKernelNode[
        out: *mut CUgraphNode, _: CUgraph, after: Nodes, count: usize,
        params: *const CUDA_KERNEL_NODE_PARAMS
    ] {
        fake.get(Kind::Module, (*params).func as _);
        *out = fake.add_node(handles(after, count)) as _;
    }
    InContext cuGraphAddMemsetNode[
        out: *mut CUgraphNode, _: CUgraph, after: Nodes, count: usize,
        params: *const CUDA_MEMSET_NODE_PARAMS, _: CUcontext
    ] {
        fake.check_range((*params).dst, (*params).width * (*params).elementSize as usize);
        *out = fake.add_node(handles(after, count)) as _;
    }
    InContext cuGraphAddMemcpyNode[
        out: *mut CUgraphNode, _: CUgraph, after: Nodes, count: usize,
        params: *const CUDA_MEMCPY3D, _: CUcontext
    ] {
        fake.check_range((*params).srcDevice, (*params).WidthInBytes);
        fake.check_range((*params).dstDevice, (*params).WidthInBytes);
        *out = fake.add_node(handles(after, count)) as _;
    }
    InContext cuGraphAddDependencies(optional)[
        _: CUgraph, from: Nodes, to: Nodes, _: *const CUgraphEdgeData, count: usize
    ] {
        for (&from, &to) in handles(from, count).iter().zip(handles(to, count)) {
            let (from, to) = (fake.node(from), fake.node(to));
            fake.nodes[to].push(from);
        }
    }
    InContext cuGraphKernelNodeSetAttribute[
        node: CUgraphNode, _: CUkernelNodeAttrID, _: *const CUkernelNodeAttrValue
    ] {
        fake.node(node as _);
    }

    InContext cuStreamBeginCaptureToGraph(optional)[
        stream: CUstream, _: CUgraph, after: Nodes, _: *const CUgraphEdgeData, count: usize,
        _: CUstreamCaptureMode
    ] {
        if let Some(it) = fake.get(Kind::Stream, stream as _) {
            it.capture = Some(handles(after, count).to_vec());
        }
    }
    InContext cuStreamUpdateCaptureDependencies(optional)[
        stream: CUstream, after: *mut CUgraphNode, _: *const CUgraphEdgeData, count: usize,
        _: c_uint
    ] {
        if let Some(it) = fake.get(Kind::Stream, stream as _) {
            it.capture = Some(handles(after, count).to_vec());
        }
    }
    InContext cuStreamGetCaptureInfo(optional)[
        stream: CUstream, status: *mut CUstreamCaptureStatus, _: *mut u64, _: *mut CUgraph,
        out: *mut Nodes, _: *mut *const CUgraphEdgeData, count: *mut usize
    ] {
        if let Some(last) = fake.get(Kind::Stream, stream as _).and_then(|it| it.capture.as_ref()) {
            *status = CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_ACTIVE;
            (*out, *count) = (last.as_ptr().cast(), last.len());
        }
    }
    InContext cuStreamBeginCapture[stream: CUstream, _: CUstreamCaptureMode] {
        fake.get(Kind::Stream, stream as _).into_iter().for_each(|it| it.capture = Some(Vec::new()));
        fake.capturing_alone.insert(stream as _);
    }
    Release cuStreamEndCapture[stream: CUstream, out: *mut CUgraph] {
        fake.get(Kind::Stream, stream as _).into_iter().for_each(|it| it.capture = None);
        let fails = fake.is_dead || fake.fault.is_some_and(|it| it.call + 1 == fake.calls.len());
        if fake.capturing_alone.remove(&(stream as _)) && !fails {
            *out = fake.create(Kind::Graph, 0) as _;
        }
    }
    // A graph that was captured alone has one node, of the kind that the test has chosen.
    InContext cuGraphGetNodes[graph: CUgraph, _: *mut CUgraphNode, count: *mut usize] {
        fake.get(Kind::Graph, graph as _);
        *count = 1;
    }
    InContext cuGraphNodeGetType[_: CUgraphNode, out: *mut CUgraphNodeType] { *out = fake.captured }
    InContext cuGraphKernelNodeGetParams[_: CUgraphNode, _: *mut CUDA_KERNEL_NODE_PARAMS] {}
    InContext cuGraphAddChildGraphNode[
        out: *mut CUgraphNode, _: CUgraph, after: Nodes, count: usize, child: CUgraph
    ] {
        fake.get(Kind::Graph, child as _);
        *out = fake.add_node(handles(after, count)) as _;
    }
    InContext cuGraphExecChildGraphNodeSetParams[
        exec: CUgraphExec, node: CUgraphNode, child: CUgraph
    ] {
        fake.get(Kind::Graph, child as _);
        fake.repoint(exec as _, node as _)
    }
    InContext cuGraphConditionalHandleCreate(optional)[
        _: *mut u64, _: CUgraph, _: CUcontext, _: c_uint, _: c_uint
    ] {}
    InContext cuGraphAddNode(optional)[
        out: *mut CUgraphNode, _: CUgraph, after: Nodes, _: *const CUgraphEdgeData, count: usize,
        params: *mut CUgraphNodeParams
    ] {
        static BODIES: [u64; 2] = [1, 2];
        (*params).__bindgen_anon_1.conditional.phGraph_out = BODIES.as_ptr().cast_mut().cast();
        *out = fake.add_node(handles(after, count)) as _;
    }
    InContext cuGraphNodeSetEnabled[exec: CUgraphExec, node: CUgraphNode, _: c_uint] {
        fake.repoint(exec as _, node as _)
    }
    InContext cuGraphUpload[exec: CUgraphExec, _: CUstream] { fake.get(Kind::GraphExec, exec as _); }
    InContext cuTensorMapEncodeTiled[
        _: *mut CUtensorMap, _: CUtensorMapDataType, _: u32, _: *mut c_void, _: *const u64,
        _: *const u64, _: *const u32, _: *const u32, _: CUtensorMapInterleave,
        _: CUtensorMapSwizzle, _: CUtensorMapL2promotion, _: CUtensorMapFloatOOBfill
    ] {}

    InContext cuGraphInstantiateWithFlags[out: *mut CUgraphExec, graph: CUgraph, _: u64] {
        fake.get(Kind::Graph, graph as _);
        *out = fake.create(Kind::GraphExec, 0) as _;
    }
    Release cuGraphExecDestroy[exec: CUgraphExec] { fake.destroy(Kind::GraphExec, exec as _) }
    InContext cuGraphLaunch[exec: CUgraphExec, stream: CUstream] {
        fake.get(Kind::GraphExec, exec as _);
        fake.enqueue(stream as _);
    }
    InContext cuGraphExecKernelNodeSetParams[
        exec: CUgraphExec, node: CUgraphNode, _: *const CUDA_KERNEL_NODE_PARAMS
    ] {
        fake.repoint(exec as _, node as _)
    }
    InContext cuGraphExecMemsetNodeSetParams[
        exec: CUgraphExec, node: CUgraphNode, _: *const CUDA_MEMSET_NODE_PARAMS, _: CUcontext
    ] {
        fake.repoint(exec as _, node as _)
    }
    InContext cuGraphExecMemcpyNodeSetParams[
        exec: CUgraphExec, node: CUgraphNode, _: *const CUDA_MEMCPY3D, _: CUcontext
    ] {
        fake.repoint(exec as _, node as _)
    }
}

/// # Safety
///
/// Unless `count` is zero, that many nodes lie at `nodes` for `'a`.
unsafe fn handles<'a>(nodes: Nodes, count: usize) -> &'a [u64] {
    // SAFETY: the caller vouches for the array, and CUDA's pointers have 64 bits.
    if count == 0 { &[] } else { unsafe { slice::from_raw_parts(nodes.cast(), count) } }
}
