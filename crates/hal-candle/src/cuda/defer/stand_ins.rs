//! The functions that stand in for CUDA's. No other module defines such a symbol.
//!
//! candle and cudarc link CUDA's libraries by name, and the linker prefers a definition in the
//! program to one in a shared library. Each one here passes its call on to the library, unless this
//! thread is deferring and its list takes it. The symbols are weak, so that a static library wins
//! with no conflict, and hidden, so that shared libraries keep the real ones.
//!
//! A call that is not here is either independent of the stream, or is caught by the list's capture.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::sync::atomic::Ordering::SeqCst;

use cuda_hal::sys::{CUmodule, CUstream};

use super::driver::{STREAM, SUCCESS};
use super::functions::Launch;
use super::functions::Target::{self, Function, Kernel, Symbol};
use super::products::{self, Matrix, Product};
use super::threads::{self, without_captures};
use super::{List, UNLOADS, events, exit, ptx, with_events, with_list};

/// The error that the driver and the runtime call "unknown".
const FAILED: c_int = 999;

/// The library's own function of this name and type, if there is one.
macro_rules! next {
    ($name:ident($($param:ty),* $(,)?) -> $result:ty) => {{
        type Function = Option<unsafe extern "C" fn($($param),*) -> $result>;
        static FOUND: std::sync::OnceLock<Function> = std::sync::OnceLock::new();
        let name = concat!(stringify!($name), "\0");
        // SAFETY: the symbol is null, or a function of this type.
        *FOUND.get_or_init(|| unsafe {
            std::mem::transmute::<*mut std::ffi::c_void, Function>(super::stand_ins::find(name))
        })
    }};
}
pub(super) use next;

/// # Safety
///
/// `name` ends in a zero.
pub(super) unsafe fn find(name: &str) -> *mut c_void {
    cfg_select! {
        // SAFETY: the caller vouches for the name.
        target_os = "linux" => unsafe { libc::dlsym(libc::RTLD_NEXT, name.as_ptr().cast()) },
        _ => { _ = name; std::ptr::null_mut() }
    }
}

/// What a call that is passed on does.
enum Effect {
    /// It is independent of every stream.
    Nothing,
    /// It puts work on this stream, or depends on what is there.
    Uses(usize),
    /// It makes the host wait for this stream.
    Awaits(usize),
    /// It may wait for the whole GPU on the side, which CUDA refuses while any stream is being captured.
    AwaitsGpu,
    /// It unloads kernels, which no list may hold by then, and no cache afterwards.
    Unloads,
}
use Effect::{Awaits, AwaitsGpu, Nothing, Unloads, Uses};

/// For a call whose stream is not among its arguments, and is taken not to be the legacy one.
const SOME_STREAM: usize = 2;

/// The stream that a function whose name ends in `_ptsz` means.
fn ptsz(stream: usize) -> usize {
    if stream == 0 { STREAM as usize } else { stream }
}

/// Whether this thread's list has taken a call.
fn is_listed(stream: usize, take: impl FnOnce(&mut List) -> Option<()>) -> bool {
    with_list(|list| list.offer(stream as CUstream, take)).flatten().is_some()
}

/// Makes `call` eagerly, after this thread's deferred work.
fn pass(name: &'static str, effect: Effect, call: impl FnOnce() -> c_int) -> c_int {
    if let Nothing = effect {
        return call();
    }
    exit::note_use();
    let has_failed = with_list(|list| {
        list.flush();
        list.counters.count_eager(name);
        if let Awaits(_) = effect {
            list.end_step();
        }
        list.has_failed()
    });
    let code = match effect {
        // The legacy stream, by either of its names, waits for the others.
        AwaitsGpu | Uses(0 | 1) | Awaits(0 | 1) => without_captures(call),
        Unloads => without_captures(|| {
            UNLOADS.fetch_add(1, SeqCst);
            call()
        }),
        _ => call(),
    };
    // The host must not take what it reads for a result.
    if has_failed == Some(true) && matches!(effect, Awaits(_)) { FAILED } else { code }
}

/// Defines stand-ins. A parameter with no type is a pointer or an integer that is only passed on,
/// which on these platforms takes a word. The body either returns early, or gives the [`Effect`].
macro_rules! stand_ins {
    ($($name:ident($($param:ident $(: $type:ty)?),*) => $body:expr;)*) => {
        $(
            #[allow(non_snake_case, reason = "it is CUDA's name")]
            #[allow(unused_unsafe, unused_variables, unreachable_code, reason = "bodies differ")]
            #[allow(clippy::diverging_sub_expression, reason = "a body may always return")]
            #[cfg_attr(not(target_os = "linux"), allow(dead_code))]
            unsafe extern "C" fn $name($($param: word_or!($($type)?)),*) -> c_int {
                // SAFETY: the caller keeps the contract of the real function.
                let effect = unsafe { $body };
                let real = next!($name($(word_or!($($type)?)),*) -> c_int);
                // SAFETY: as above.
                pass(stringify!($name), effect, || real.map_or(FAILED, |it| unsafe { it($($param),*) }))
            }
        )*

        #[cfg(all(target_os = "linux", any(target_arch = "x86_64", target_arch = "aarch64")))]
        std::arch::global_asm!(
            ".pushsection .text.hal_candle_stand_ins, \"ax\"",
            ".balign 4",
            ".globl hal_candle_stand_ins",
            ".hidden hal_candle_stand_ins",
            "hal_candle_stand_ins:",
            $(
                concat!(".weak ", stringify!($name)),
                concat!(".hidden ", stringify!($name)),
                concat!(".type ", stringify!($name), ", %function"),
                concat!(stringify!($name), ": ", jump!(), " {", stringify!($name), "}"),
            )*
            ".popsection",
            $($name = sym $name,)*
        );
    };
}

macro_rules! word_or {
    () => {
        usize
    };
    ($type:ty) => {
        $type
    };
}

#[cfg(target_arch = "x86_64")]
macro_rules! jump {
    () => {
        "jmp"
    };
}
#[cfg(target_arch = "aarch64")]
macro_rules! jump {
    () => {
        "b"
    };
}

/// Makes the linker take the object that has the stand-ins, in whatever order it meets the libraries.
pub(super) fn link() {
    #[cfg(all(target_os = "linux", any(target_arch = "x86_64", target_arch = "aarch64")))]
    {
        unsafe extern "C" {
            fn hal_candle_stand_ins();
        }
        std::hint::black_box(hal_candle_stand_ins as unsafe extern "C" fn());
    }
}

/// The end of a body: success if `$take` lists the call, and otherwise an eager use of `$stream`.
macro_rules! list {
    ($stream:expr, $take:expr) => {
        if is_listed($stream, $take) { return SUCCESS } else { Uses($stream) }
    };
}

/// A runtime's `dim3`.
#[derive(Clone, Copy)]
#[repr(C)]
struct Dim3([u32; 3]);

type Args = *const *mut c_void;

#[rustfmt::skip]
stand_ins! {
    // What is listed.
    cuLaunchKernel(
        function, x: u32, y: u32, z: u32, width: u32, height: u32, depth: u32,
        shared_bytes: u32, stream, args: Args, extra
    ) => list!(stream, |list| {
        let sizes = [Dim3([x, y, z]), Dim3([width, height, depth])];
        (extra == 0).then(|| launch(list, Function(function), sizes, args, shared_bytes as usize))?
    });
    cudaLaunchKernel(symbol, grid: Dim3, block: Dim3, args: Args, shared, stream) =>
        list!(stream, |list| launch(list, Symbol(symbol), [grid, block], args, shared));
    cudaLaunchKernel_ptsz(symbol, grid: Dim3, block: Dim3, args: Args, shared, stream) =>
        list!(ptsz(stream), |list| launch(list, Symbol(symbol), [grid, block], args, shared));
    __cudaLaunchKernel(kernel, grid: Dim3, block: Dim3, args: Args, shared, stream) =>
        list!(stream, |list| launch(list, Kernel(kernel), [grid, block], args, shared));
    __cudaLaunchKernel_ptsz(kernel, grid: Dim3, block: Dim3, args: Args, shared, stream) =>
        list!(ptsz(stream), |list| launch(list, Kernel(kernel), [grid, block], args, shared));
    cuMemsetD8Async(to: u64, byte: u8, len, stream) => list!(stream, |list| list.fill(to, byte, len));
    cuMemcpyDtoDAsync_v2(to: u64, from: u64, len, stream) =>
        list!(stream, |list| list.copy(to, from, len));
    cuMemcpyHtoDAsync_v2(to: u64, from: *const u8, len, stream) =>
        list!(stream, |list| list.upload(to, from, len));
    cublasGemmStridedBatchedEx(
        handle, transpose_a: c_int, transpose_b: c_int, m: c_int, n: c_int, k: c_int,
        alpha: *const c_void, a: u64, a_type: c_int, lda: c_int, a_stride: i64,
        b: u64, b_type: c_int, ldb: c_int, b_stride: i64,
        beta: *const c_void, c: u64, c_type: c_int, ldc: c_int, c_stride: i64,
        batch: c_int, compute_type: c_int, algorithm: c_int
    ) => {
        let multiply = |list: &mut List| {
            products::is_like_ours(handle).then_some(())?;
            let scales = products::read_scales([alpha, beta], c_type, compute_type)?;
            let matrices = [(a, a_type, lda, a_stride), (b, b_type, ldb, b_stride), (c, c_type, ldc, c_stride)]
                .map(|(address, data_type, leading, stride)| Matrix { address, data_type, leading, stride });
            let (transposes, sizes) = ([transpose_a, transpose_b], [m, n, k]);
            let product = Product { transposes, sizes, scales, matrices, batch, compute_type, algorithm };
            let listed = list.offer(STREAM, |list| list.multiply(&product));
            listed.map(|()| SUCCESS).or_else(|| list.multiply_eagerly(&product))
        };
        if let Some(status) = with_list(multiply).flatten() { return status } else { blas(handle) }
    };

    // Memory.
    cuMemAllocAsync(address: *mut u64, len, stream) =>
        list!(stream, |list| list.allocate(len).map(|it| address.write(it)));
    cuMemFreeAsync(address: u64, stream) => {
        if is_listed(stream, |list| list.free_block(address)) { return SUCCESS }
        threads::before_free(address);
        list!(stream, |list| list.free_other(address))
    };
    cudaFreeAsync(address: u64, stream) => { threads::before_free(address); Uses(stream) };
    cudaFreeAsync_ptsz(address: u64, stream) => { threads::before_free(address); Uses(ptsz(stream)) };
    cuMemFree_v2(address: u64) => { threads::before_free(address); AwaitsGpu };
    cudaFree(address: u64) => { threads::before_free(address); AwaitsGpu };
    cuMemFreeHost(address) => AwaitsGpu;
    cudaFreeHost(address) => AwaitsGpu;
    cuMemAllocFromPoolAsync(address, len, pool, stream) => Uses(stream);
    cudaMallocAsync(address, len, stream) => Uses(stream);
    cudaMallocAsync_ptsz(address, len, stream) => Uses(ptsz(stream));
    cuStreamAttachMemAsync(stream, address, len, flags) => Uses(stream);
    cuMemPrefetchAsync_v2(address, len, location, flags, stream) => Uses(stream);

    // Copies.
    cuMemcpyDtoHAsync_v2(to, from, len, stream) => Awaits(stream);
    cuMemcpyAsync(to, from, len, stream) => Uses(stream);
    cuMemcpy2DAsync_v2(copy, stream) => Uses(stream);
    cuMemcpyPeerAsync(to, to_context, from, from_context, len, stream) => Uses(stream);
    cuMemcpy(to, from, len) => Awaits(0);
    cuMemcpyDtoH_v2(to, from, len) => Awaits(0);
    cuMemcpyHtoD_v2(to, from, len) => Uses(0);
    cuMemcpyDtoD_v2(to, from, len) => Uses(0);
    cuMemsetD8_v2(to, byte, len) => Uses(0);
    cudaMemcpy(to, from, len, kind) => Awaits(0);
    cudaMemcpy_ptds(to, from, len, kind) => Awaits(ptsz(0));
    cudaMemcpyAsync(to, from, len, kind, stream) => Uses(stream);
    cudaMemcpyAsync_ptsz(to, from, len, kind, stream) => Uses(ptsz(stream));
    cudaMemset(to, byte, len) => Uses(0);
    cudaMemsetAsync(to, byte, len, stream) => Uses(stream);
    cudaMemsetAsync_ptsz(to, byte, len, stream) => Uses(ptsz(stream));

    // Waits and events.
    cuCtxSynchronize() => Awaits(0);
    cudaDeviceSynchronize() => Awaits(0);
    cuStreamSynchronize(stream) => Awaits(stream);
    cudaStreamSynchronize(stream) => Awaits(stream);
    cudaStreamSynchronize_ptsz(stream) => Awaits(ptsz(stream));
    cuStreamQuery(stream) => Uses(stream);
    cuStreamWaitEvent(stream, event, flags) => Uses(stream);
    cudaStreamWaitEvent(stream, event, flags) => Uses(stream);
    cudaStreamWaitEvent_ptsz(stream, event, flags) => Uses(ptsz(stream));
    cuEventRecord(event, stream) => { events::note_use(event); Uses(stream) };
    cudaEventRecord(event, stream) => { events::note_use(event); Uses(stream) };
    cudaEventRecord_ptsz(event, stream) => { events::note_use(event); Uses(ptsz(stream)) };
    cuLaunchHostFunc(stream, function, data) => Uses(stream);

    // Other launches, captures and graphs.
    cuLaunchCooperativeKernel(function, x, y, z, width, height, depth, shared, stream, args) => Uses(stream);
    cuLaunchKernelEx(config, function, args, extra) => Uses(SOME_STREAM);
    cudaLaunchKernelExC(config, symbol, args) => Uses(SOME_STREAM);
    cudaLaunchKernelExC_ptsz(config, symbol, args) => Uses(SOME_STREAM);
    cuStreamIsCapturing(stream, status) => Uses(stream);
    cuStreamBeginCapture_v2(stream, mode) => Uses(stream);
    cuGraphLaunch(graph, stream) => Uses(stream);
    cuGraphUpload(graph, stream) => Uses(stream);

    // Code. Loading it may take seconds, for which no capture should stay open.
    cuModuleLoad(module, path) => Uses(SOME_STREAM);
    cuModuleLoadData(module: *mut usize, image: *const c_char) => {
        let real = next!(cuModuleLoadData(*mut usize, *const c_char) -> c_int);
        let load = || real.map_or(FAILED, |it| it(module, image));
        let code = pass("cuModuleLoadData", Uses(SOME_STREAM), load);
        if code == SUCCESS { ptx::note_loaded(module.read(), image) }
        return code
    };
    cuModuleGetFunction(function: *mut usize, module: CUmodule, name: *const c_char) => {
        let found = with_list(|list| list.find_function(module, CStr::from_ptr(name))).flatten();
        if found.map(|it| function.write(it)).is_some() { return SUCCESS } else { Nothing }
    };
    cuModuleUnload(module) => { ptx::note_unloaded(module); Unloads };
    cuLibraryUnload(library) => Unloads;
    cuFuncSetAttribute(function, attribute, value) => Uses(SOME_STREAM);

    // cuBLAS. Under a capture it would allocate its workspace, and could not return a number.
    cublasDestroy_v2(handle) => { products::note_destroyed(handle); AwaitsGpu };
    cublasSetWorkspace_v2(handle, start, len) => { products::note_customized(handle); Uses(SOME_STREAM) };
    cublasSetSmCountTarget(handle, count) => { products::note_customized(handle); Uses(SOME_STREAM) };
    cublasSetAtomicsMode(handle, mode) => { products::note_customized(handle); Uses(SOME_STREAM) };
    cublasSasum_v2(handle, n, x, incx, sum) => blas(handle);
    cublasDasum_v2(handle, n, x, incx, sum) => blas(handle);
    cublasSgemv_v2(handle, t, m, n, alpha, a, lda, x, incx, beta, y, incy) => blas(handle);
    cublasDgemv_v2(handle, t, m, n, alpha, a, lda, x, incx, beta, y, incy) => blas(handle);
    cublasSgemm_v2(handle, ta, tb, m, n, k, alpha, a, lda, b, ldb, beta, c, ldc) => blas(handle);
    cublasDgemm_v2(handle, ta, tb, m, n, k, alpha, a, lda, b, ldb, beta, c, ldc) => blas(handle);
    cublasSgemmStridedBatched(
        handle, ta, tb, m, n, k, alpha, a, lda, sa, b, ldb, sb, beta, c, ldc, sc, batch
    ) => blas(handle);
    cublasDgemmStridedBatched(
        handle, ta, tb, m, n, k, alpha, a, lda, sa, b, ldb, sb, beta, c, ldc, sc, batch
    ) => blas(handle);
    cublasGemmEx(
        handle, ta, tb, m, n, k, alpha, a, at, lda, b, bt, ldb, beta, c, ct, ldc, compute, algorithm
    ) => blas(handle);
    cublasGemmGroupedBatchedEx(
        handle, ta, tb, m, n, k, alpha, a, at, lda, b, bt, ldb, beta, c, ct, ldc, groups, sizes, compute
    ) => blas(handle);

    // cuRAND. A generator waits for the GPU at its first use after seeding.
    curandDestroyGenerator(generator) => AwaitsGpu;
    curandGenerate(generator, to, count) => AwaitsGpu;
    curandGenerateLongLong(generator, to, count) => AwaitsGpu;
    curandGenerateUniform(generator, to, count) => AwaitsGpu;
    curandGenerateUniformDouble(generator, to, count) => AwaitsGpu;
    curandGenerateNormal(generator, to, count, mean: f32, deviation: f32) => AwaitsGpu;
    curandGenerateNormalDouble(generator, to, count, mean: f64, deviation: f64) => AwaitsGpu;
    curandGenerateLogNormal(generator, to, count, mean: f32, deviation: f32) => AwaitsGpu;
    curandGenerateLogNormalDouble(generator, to, count, mean: f64, deviation: f64) => AwaitsGpu;
    curandGeneratePoisson(generator, to, count, mean: f64) => AwaitsGpu;

    // cuDNN, which candle sets up during its first convolution on a thread.
    cudnnCreate(handle) => AwaitsGpu;
    cudnnDestroy(handle) => AwaitsGpu;
    cudnnGetConvolutionForwardAlgorithm_v7(handle, x, w, kind, y, room, count, found) => Uses(SOME_STREAM);
    cudnnConvolutionForward(
        handle, alpha, x_kind, x, w_kind, w, kind, algorithm, workspace, len, beta, y_kind, y
    ) => Uses(SOME_STREAM);

    // NCCL. All ranks must agree on whether a collective is captured.
    ncclGroupEnd() => Uses(SOME_STREAM);
    ncclAllReduce(from, to, count, kind, op, channel, stream) => Uses(stream);
    ncclReduceScatter(from, to, count, kind, op, channel, stream) => Uses(stream);
    ncclReduce(from, to, count, kind, op, root, channel, stream) => Uses(stream);
    ncclAllGather(from, to, count, kind, channel, stream) => Uses(stream);
    ncclBroadcast(from, to, count, kind, root, channel, stream) => Uses(stream);
    ncclSend(from, count, kind, peer, channel, stream) => Uses(stream);
    ncclRecv(to, count, kind, peer, channel, stream) => Uses(stream);

    // A tensor's events.
    cuEventCreate(event: *mut usize, flags: u32) => {
        let reused = with_events(|it| it.create(flags)).flatten().map(|it| event.write(it));
        if reused.is_some() { return SUCCESS } else { Nothing }
    };
    cuEventDestroy_v2(event) => match with_events(|it| it.keep(event)) {
        Some(true) => return SUCCESS,
        _ => { events::note_use(event); Nothing }
    };
}

/// # Safety
///
/// `handle` is live.
unsafe fn blas(handle: usize) -> Effect {
    // SAFETY: the caller's contract is the same.
    Uses(unsafe { products::stream_of(handle) })
}

/// # Safety
///
/// They are the arguments of a launch.
unsafe fn launch(
    list: &mut List,
    target: Target,
    [Dim3(grid), Dim3(block)]: [Dim3; 2],
    args: Args,
    shared_bytes: usize,
) -> Option<()> {
    // SAFETY: the caller's contract is the same.
    unsafe { list.launch(&Launch { target, grid, block, shared_bytes, args }) }
}
