//! DLPack: handing a tensor to another library and taking it back, with no copy.
//!
//! A second open of the device, which shares nothing with the first, plays the other library. For
//! PyTorch, the pointer travels in a capsule named `dltensor_versioned`: `torch.from_dlpack` takes
//! one, and `tensor.__dlpack__(max_version=(1, 0))` makes one.

use hal_core::dlpack::Tensor;
use hal_core::{MemoryKind, Registry};

fn main() -> anyhow::Result<()> {
    let registry = Registry::new([cuda_hal::driver(), cpu_hal::driver()]);
    let uri = std::env::args().nth(1).unwrap_or("cuda".into());
    let (ours, theirs) = (registry.open(&uri)?, registry.open(&uri)?);

    // An export keeps the memory alive, even when our own handles are gone.
    let array = ours.array(&[1.0f32, 2.0, 3.0, 4.0, 5.0, 6.0])?;
    let address = array.buffer().address()?;
    let managed = Tensor::from_array(&array, &[2, 3])?.export()?;
    drop(array);

    // SAFETY: the tensor is fresh, and we touch its bytes no more.
    let tensor = unsafe { Tensor::import(&theirs, managed) }?;
    assert_eq!((tensor.shape(), tensor.buffer().address()?), (&[2, 3][..], address));

    // DLPack carries no ordering, so they finish with the second row before they hand it back.
    theirs.queue(0).fill(&tensor.array::<f32>()?.slice(3..)?, 9.0).send()?.wait()?;
    let managed = tensor.export()?;
    drop(tensor);

    // SAFETY: as above.
    let tensor = unsafe { Tensor::import(&ours, managed) }?;
    assert!(tensor.array::<u32>().is_err());
    assert_eq!(tensor.array::<f32>()?.download()?, [1.0, 2.0, 3.0, 9.0, 9.0, 9.0]);

    // Dropping the last import runs both deleters, and the block goes back to our pool.
    drop(tensor);
    assert_eq!(ours.memory_stats(MemoryKind::Device).used, 0);
    println!("a 2x3 tensor went there and back at {address:#x}");
    Ok(())
}
