//! A library that trades tensors with PyTorch and JAX through DLPack. `with_python.py` drives it:
//!
//! ```sh
//! cargo build -p examples --example with_python
//! python3 crates/examples/examples/with_python.py target/debug/examples/libwith_python.so torch
//! ```
//!
//! These are C functions so that the example needs no binding generator. With PyO3, the same
//! pointers go into and come out of a `PyCapsule`.

use std::ffi::c_void;
use std::ptr::NonNull;
use std::sync::LazyLock;

use hal_core::dlpack::{DataType, DlpackPlace, Tensor};
use hal_core::{Device, MemoryKind, Result};

const KINDS: [MemoryKind; 3] = [MemoryKind::Device, MemoryKind::Pinned, MemoryKind::Managed];

static GPU: LazyLock<Result<Device>> = LazyLock::new(|| cuda_hal::open("cuda://0"));

/// A 2x3 tensor of 1 to 6, in the memory at index `kind` of `KINDS` and said to be at `place`.
#[unsafe(no_mangle)]
extern "C" fn lend(kind: usize, place: DlpackPlace, versioned: bool) -> Option<NonNull<c_void>> {
    reporting(|gpu| {
        let buffer = gpu.allocate_in(KINDS[kind], 24)?;
        buffer.upload(&[1f32, 2.0, 3.0, 4.0, 5.0, 6.0])?;
        let tensor = Tensor::new(buffer, DataType::float(32), &[2, 3])?.with_place(place)?;
        Ok(if versioned { tensor.export()?.cast() } else { tensor.export_unversioned()?.cast() })
    })
}

/// Takes over a tensor of `f32`, and adds up a copy of it that the GPU makes.
///
/// # Safety
///
/// `managed` is from a capsule of that kind, and no work is writing its bytes.
#[unsafe(no_mangle)]
unsafe extern "C" fn sum(managed: NonNull<c_void>, versioned: bool) -> f32 {
    let sum = reporting(|gpu| {
        // SAFETY: the caller's contract. Both libraries' deleters may run on any thread.
        let tensor = unsafe {
            if versioned {
                Tensor::import(gpu, managed.cast())
            } else {
                Tensor::import_unversioned(gpu, managed.cast())
            }
        }?;
        let copy = gpu.allocate(tensor.buffer().len())?;
        gpu.queue(0).copy(tensor.buffer(), &copy).send()?.wait()?;
        Ok(copy.download::<f32>()?.iter().sum())
    });
    sum.unwrap_or(f32::NAN)
}

/// How many of our buffers are alive.
#[unsafe(no_mangle)]
extern "C" fn buffers() -> usize {
    let count = |gpu: &Device| Ok(KINDS.iter().map(|&it| gpu.memory_stats(it).allocations).sum());
    reporting(count).unwrap_or(0)
}

fn reporting<T>(work: impl FnOnce(&Device) -> Result<T>) -> Option<T> {
    GPU.clone().and_then(|gpu| work(&gpu)).inspect_err(|error| eprintln!("{error}")).ok()
}
