//! Custom ops, and CUDA calls that are not candle's.

use std::ffi::{c_int, c_void};
use std::ptr::null_mut;

use anyhow::Result;
use candle_core::cuda::WrapErr;
use candle_core::cuda::cudarc::cublas::{Asum, AsumConfig, sys as cublas};
use candle_core::cuda::cudarc::driver::{CudaSlice, DevicePtr, LaunchConfig, PushKernelArg, sys};
use candle_core::quantized::{GgmlDType, QMatMul, QTensor};
use candle_core::{DType, Device, Module, Storage, Tensor};
use candle_nn::moe;
use cuda_hal::Context;
use cuda_hal::sys::{CUresult, CUstream};
use hal_candle::{Graphs, eagerly, hal_device};

use crate::suite::{assert_error, assert_same_as_eager, assert_works, list, random, values};

list! {
    a_custom_kernel_is_listed_whatever_it_touches,
    a_module_may_be_unloaded_and_another_loaded,
    a_kernel_of_the_runtime_is_listed,
    quantized_products_of_every_kind,
    mixtures_of_experts_allocate_and_wait_through_the_runtime,
    unseen_work_is_caught_in_its_place,
    unseen_work_that_cannot_be_caught_is_an_error_and_then_eager,
    cublas_returns_numbers_and_keeps_its_settings,
    pinned_memory_and_other_streams_stay_in_order,
    a_closure_may_capture_and_be_captured,
}

const STREAM: CUstream = 2 as _;

/// A kernel that adds `amount` to the float whose address is in its argument's memory. It has the
/// name of one of candle's.
fn ptx(amount: f32) -> String {
    format!(
        ".version 7.0
        .target sm_52
        .address_size 64
        .visible .entry uneg_f32(.param .u64 cell) {{
            .reg .b64 address;
            ld.param.u64 address, [cell];
            ld.global.u64 address, [address];
            red.global.add.f32 [address], {amount:?};
            ret;
        }}"
    )
}

fn with_slice<T>(tensor: &Tensor, function: impl FnOnce(&CudaSlice<f32>) -> T) -> T {
    let Storage::Cuda(storage) = &*tensor.storage_and_layout().0 else { panic!("not on a GPU") };
    function(storage.as_cuda_slice().unwrap())
}

fn address(tensor: &Tensor) -> u64 {
    with_slice(tensor, |slice| slice.device_ptr(slice.stream()).0)
}

/// The driver as cuda-hal loads it, which passes the stand-ins by as a shared library would.
fn unseen(device: &Device) -> Result<Context> {
    Ok(Context::of(&hal_device(device)?)?.clone())
}

const ONE_THREAD: LaunchConfig =
    LaunchConfig { grid_dim: (1, 1, 1), block_dim: (1, 1, 1), shared_mem_bytes: 0 };

fn a_custom_kernel_is_listed_whatever_it_touches(device: &Device) -> Result<()> {
    let cuda = device.as_cuda_device()?;
    let counters = assert_same_as_eager(device, |runner| {
        let step = |x: Tensor, _| {
            let y = x.neg()?.sin()?;
            let cell = cuda.clone_htod(&[address(&y)])?;
            let add = cuda.get_or_load_custom_func("uneg_f32", "test", &ptx(1.5))?;
            // SAFETY: the cell has the address of a float.
            unsafe { add.builder().arg(&cell).launch(ONE_THREAD) }.w()?;
            y + x
        };
        Ok(vec![runner.run(|| (0..50).try_fold(random(1, 4, device)?, step))?])
    })?;
    assert!(counters.kernels >= 200 && counters.eager.is_empty(), "{counters}");
    Ok(())
}

fn a_module_may_be_unloaded_and_another_loaded(device: &Device) -> Result<()> {
    let stream = device.as_cuda_device()?.cuda_stream();
    let total = Tensor::zeros(1, DType::F32, device)?;
    let cell = stream.clone_htod(&[address(&total)])?;
    let mut graphs = Graphs::new(device)?;
    // The modules are unloaded during their call and after it, in turn.
    for (amount, is_kept) in [(1., false), (20., true), (300., false), (4000., true)] {
        graphs.run(|| {
            let module = stream.context().load_module(ptx(amount).into()).w()?;
            let add = module.load_function("uneg_f32").w()?;
            // SAFETY: the cell has the address of a float.
            unsafe { stream.launch_builder(&add).arg(&cell).launch(ONE_THREAD) }.w()?;
            Ok(is_kept.then_some(module))
        })?;
    }
    assert_eq!(values(&total)?, [4321.]);
    Ok(())
}

/// As code from nvcc before CUDA 13 launches it: by its symbol. Later code is in the next test.
fn a_kernel_of_the_runtime_is_listed(device: &Device) -> Result<()> {
    #[repr(C)]
    struct Dim3([u32; 3]);
    unsafe extern "C" {
        fn mmvq_gguf_quantize_q8_1_f32();
        fn cudaLaunchKernel_ptsz(
            symbol: unsafe extern "C" fn(),
            grid: Dim3,
            block: Dim3,
            args: *const *const c_void,
            shared_bytes: usize,
            stream: CUstream,
        ) -> c_int;
    }
    let counters = assert_same_as_eager(device, |runner| {
        let quantize = |seed| {
            let (x, blocks) = (random(seed, 256, device)?.sin()?, random(0, 8 * 9, device)?);
            let args = [address(&x), address(&blocks), 256, 256];
            let args = args.each_ref().map(|it| std::ptr::from_ref(it).cast());
            let (kernel, grid, block) =
                (mmvq_gguf_quantize_q8_1_f32, Dim3([1; 3]), Dim3([256, 1, 1]));
            // SAFETY: it turns 256 floats into eight blocks of 36 bytes.
            let code =
                unsafe { cudaLaunchKernel_ptsz(kernel, grid, block, args.as_ptr(), 0, null_mut()) };
            assert_eq!(code, 0);
            blocks.copy()
        };
        Ok((1..4).map(|seed| runner.run(|| quantize(seed))).collect::<Result<_, _>>()?)
    })?;
    assert!(counters.caught == 0 && !counters.eager.contains_key("cudaLaunchKernel_ptsz"));
    Ok(())
}

/// The batches grow, so candle replaces its scratch memory while earlier products are only listed.
fn quantized_products_of_every_kind(device: &Device) -> Result<()> {
    use GgmlDType::*;
    let weights = random(1, (256, 512), &Device::Cpu)?;
    let counters = assert_same_as_eager(device, |runner| {
        // Scratch memory belongs to a device.
        let device = Device::new_cuda(crate::ordinal()?)?;
        let mut results = Vec::new();
        for kind in [Q4_0, Q5_1, Q8_0, Q2K, Q4K, Q6K, F16] {
            let layer = QMatMul::from_qtensor(QTensor::quantize_onto(&weights, kind, &device)?)?;
            let forward = |rows| layer.forward(&random(rows, (rows, 512), &device)?.sin()?)?.tanh();
            let all = || [1, 3, 8, 9, 130].map(forward).into_iter().collect();
            results.extend(runner.run::<Vec<_>>(all)?);
        }
        Ok(results)
    })?;
    assert_eq!(counters.caught, 0);
    Ok(())
}

fn mixtures_of_experts_allocate_and_wait_through_the_runtime(device: &Device) -> Result<()> {
    let weights = random(1, (4, 64, 256), &Device::Cpu)?;
    let quantized = QTensor::quantize_onto(&weights, GgmlDType::Q8_0, device)?;
    let weights = weights.to_dtype(DType::F16)?.to_device(device)?;
    assert_same_as_eager(device, |runner| {
        let forward = |is_prefill| {
            let x = random(2, (8, 256), device)?.sin()?;
            let tokens = Tensor::arange(0u32, 8, device)?;
            let experts = Tensor::new(&[0u32, 0, 1, 1, 1, 2, 3, 3], device)?;
            let half = x.to_dtype(DType::F16)?;
            let dense = moe::moe_gemm(&half, &weights, &None, &tokens, &experts, 1, is_prefill)?;
            let sparse = moe::moe_gemm_gguf(
                &x,
                &quantized,
                &None,
                &tokens,
                &experts,
                1,
                is_prefill,
                DType::F16,
            )?;
            dense.to_dtype(DType::F32)? + sparse
        };
        Ok(runner.run(|| [true, false].map(forward).into_iter().collect())?)
    })
    .map(drop)
}

fn unseen_work_is_caught_in_its_place(device: &Device) -> Result<()> {
    let (cuda, context) = (device.as_cuda_device()?, unseen(device)?);
    let add = cuda.get_or_load_custom_func("uneg_f32", "test", &ptx(1.5))?;
    let counters = assert_same_as_eager(device, |runner| {
        let step = |x: Tensor, n: u32| {
            let (api, y) = (context.api(), x.sin()?);
            let cell = cuda.clone_htod(&[address(&y)])?;
            let mut at = cell.device_ptr(cell.stream()).0;
            let (function, mut args) = (add.cu_function().cast(), [(&raw mut at).cast()]);
            for turn in 0..=n % 3 {
                // SAFETY: the cell has the address of a float, and `y` has four.
                let code = unsafe {
                    match (n + turn) % 5 {
                        0 => {
                            (api.cuMemsetD32Async)(address(&y) + 4, (n as f32).to_bits(), 2, STREAM)
                        }
                        _ => (api.cuLaunchKernel)(
                            function,
                            1,
                            1,
                            1,
                            1,
                            1,
                            1,
                            0,
                            STREAM,
                            args.as_mut_ptr(),
                            null_mut(),
                        ),
                    }
                };
                assert_eq!(code, CUresult::CUDA_SUCCESS);
            }
            if n.is_multiple_of(2) { y + x } else { Ok(y) }
        };
        Ok(vec![runner.run(|| (0..40).try_fold(random(1, 4, device)?, step))?])
    })?;
    assert!(counters.caught >= 30, "{counters}");
    Ok(())
}

fn unseen_work_that_cannot_be_caught_is_an_error_and_then_eager(device: &Device) -> Result<()> {
    let context = unseen(device)?;
    let (api, x) = (context.api(), Tensor::new(&[3f32], device)?);
    // SAFETY: `to` has one float.
    let calls: [&dyn Fn(u64) -> CUresult; 3] = unsafe {
        [
            &|to| (api.cuMemcpyHtoDAsync)(to, [9f32].as_ptr().cast(), 4, STREAM),
            &|to| (api.cuMemsetD32Async)(to, 9f32.to_bits(), 1, null_mut()),
            &|_| (api.cuStreamSynchronize)(STREAM),
        ]
    };
    for call in calls {
        let mut graphs = Graphs::new(device)?;
        let wrapped = || x.sqr().inspect(|y| _ = eagerly(|| call(address(y))))?.neg();
        assert_eq!(values(&graphs.run(wrapped)?)?, [-9.]);
        let bare = || x.sqr().inspect(|y| _ = call(address(y)))?.neg();
        assert_error(graphs.run(bare), &["another library", "hal_candle::eagerly"]);
        assert_eq!(values(&graphs.run(bare)?)?, [-9.]);
        assert!(graphs.counters().to_string().contains("1 eager (another library"));
        assert_works(device)?;
    }
    Ok(())
}

fn cublas_returns_numbers_and_keeps_its_settings(device: &Device) -> Result<()> {
    let blas = device.as_cuda_device()?.cublas_handle();
    let (x, workspace) = (random(1, (64, 16384), device)?, random(2, 1024, device)?);
    let counters = assert_same_as_eager(device, |runner| {
        let forward = || {
            let (y, mut sum) = (x.sin()?, 0.);
            // SAFETY: `y` has that many floats.
            with_slice(&y, |y| unsafe { blas.asum(AsumConfig { n: 999, incx: 1 }, y, &mut sum) })
                .w()?;
            y.matmul(&x.t()?)? * f64::from(sum)
        };
        let set_mode = |mode| {
            // SAFETY: the handle is live.
            unsafe { cublas::cublasSetMathMode(*blas.handle(), mode) }.result()
        };
        let mut results = vec![runner.run(forward)?];
        set_mode(cublas::cublasMath_t::CUBLAS_TF32_TENSOR_OP_MATH)?;
        results.push(runner.run(forward)?);
        set_mode(cublas::cublasMath_t::CUBLAS_DEFAULT_MATH)?;
        Ok(results)
    })?;
    assert_eq!(counters.eager["cublasGemmStridedBatchedEx"], 1);
    // SAFETY: the workspace outlives the products.
    unsafe { cublas::cublasSetWorkspace_v2(*blas.handle(), address(&workspace) as _, 4096) }
        .result()?;
    assert_same_as_eager(device, |runner| Ok(vec![runner.run(|| x.sin()?.matmul(&x.t()?))?]))
        .map(drop)
}

fn pinned_memory_and_other_streams_stay_in_order(device: &Device) -> Result<()> {
    let stream = device.as_cuda_device()?.cuda_stream();
    let large = random(1, (2048, 2048), device)?;
    assert_same_as_eager(device, |runner| {
        // SAFETY: a copy writes it before it is read.
        let mut pinned = unsafe { stream.context().alloc_pinned::<f32>(1) }?;
        let mut forward = || {
            let slow = large.matmul(&large)?.max_all()?;
            with_slice(&slow, |slow| stream.memcpy_dtoh(slow, &mut pinned)).w()?;
            let uploaded = stream.clone_htod(&pinned).w()?;
            let other = stream.fork().w()?;
            let copy = other.clone_dtoh(&uploaded).w()?;
            other.synchronize().w()?;
            slow.sqr()? + f64::from(copy[0])
        };
        Ok(vec![runner.run(&mut forward)?])
    })
    .map(drop)
}

fn a_closure_may_capture_and_be_captured(device: &Device) -> Result<()> {
    let stream = device.as_cuda_device()?.cuda_stream();
    let total = Tensor::ones(1, DType::F32, device)?;
    let triple = || total.slice_set(&(&total * 3.)?, 0, 0);
    let capture = |work: &mut dyn FnMut() -> candle_core::Result<()>| {
        stream.begin_capture(sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL).w()?;
        work()?;
        stream.end_capture(sys::CUgraphInstantiate_flags(0)).w().map(Option::unwrap)
    };
    let mut graphs = Graphs::new(device)?;
    graphs.run(|| {
        triple()?;
        let graph = capture(&mut || triple())?;
        total.slice_set(&(&total + 1.)?, 0, 0)?;
        graph.launch().w()
    })?;
    assert_eq!(values(&total)?, [12.]);
    let graph = capture(&mut || graphs.run(triple))?;
    (0..2).try_for_each(|_| graph.launch())?;
    assert_eq!(values(&total)?, [108.]);
    Ok(())
}
