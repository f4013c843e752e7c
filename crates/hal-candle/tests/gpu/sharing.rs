//! Deferred work and tensors beside hal-core's queues, buffers and traces.

use std::sync::{Arc, Mutex};
use std::thread;

use anyhow::Result;
use candle_core::{DType, Device, Tensor};
use hal_candle::{BorrowedTensor, Graphs, hal_device, record, to_buffer};
use hal_core::MemoryKind;
use hal_core::trace::{self, Event, Level, Sink};

use crate::suite::{assert_error, assert_same_bits, assert_works, list, random, values};

list! {
    a_tensor_becomes_a_buffer_over_the_same_memory,
    a_buffer_keeps_its_tensor_alive,
    a_buffer_is_lent_as_a_tensor_and_given_back,
    memory_that_does_not_fit_is_refused,
    a_trace_has_candles_kernels_by_name,
    a_queue_takes_its_turn_inside_a_call,
}

fn a_tensor_becomes_a_buffer_over_the_same_memory(device: &Device) -> Result<()> {
    let queue = hal_device(device)?.queue(0);
    let tensor = Tensor::arange(0f32, 6., device)?.reshape((3, 2))?.sqr()?;
    // SAFETY: candle leaves the tensor alone until the fill has ended.
    let row = unsafe { to_buffer(&queue, &tensor.get(1)?) }?;
    let copy = queue.device().allocate(8)?;
    queue.copy(&row, &copy).send()?;
    queue.fill(&row, 0.5f32.to_bits()).send()?.wait()?;
    assert_eq!(copy.download::<f32>()?, [4., 9.]);
    assert_eq!(values(&tensor)?, [0., 1., 0.5, 0.5, 16., 25.]);
    Ok(())
}

fn a_buffer_keeps_its_tensor_alive(device: &Device) -> Result<()> {
    let queue = hal_device(device)?.queue(0);
    // SAFETY: nothing else has the tensor.
    let buffer = unsafe { to_buffer(&queue, &Tensor::new(&[1f32, 2.], device)?) }?;
    let _likely_reuse: Vec<_> = (0..64).map(|seed| random(seed, 2, device)).collect();
    queue.barrier().send()?.wait()?;
    assert_eq!(buffer.download::<f32>()?, [1., 2.]);
    thread::spawn(move || drop(buffer)).join().unwrap();
    assert_works(device)
}

fn a_buffer_is_lent_as_a_tensor_and_given_back(device: &Device) -> Result<()> {
    let queue = hal_device(device)?.queue(0);
    let buffer = queue.device().allocate(16)?;
    queue.fill(&buffer, 3f32.to_bits()).send()?;
    // SAFETY: no view outlives the tensor, and nothing else uses the buffer meanwhile.
    let tensor = unsafe { BorrowedTensor::new(&queue, &buffer, (2, 2), DType::F32, device) }?;
    let product = record(device, [&tensor], |[x]| x.matmul(x))?.call([&tensor])?;
    tensor.slice_set(&product.narrow(0, 0, 1)?, 0, 1)?;
    drop(tensor);
    assert_works(device)?;
    assert_eq!(buffer.download::<f32>()?, [3., 3., 18., 18.]);
    Ok(())
}

fn memory_that_does_not_fit_is_refused(device: &Device) -> Result<()> {
    let queue = hal_device(device)?.queue(0);
    let buffer = queue.device().allocate(16)?;
    let pinned = queue.device().allocate_in(MemoryKind::Pinned, 16)?;
    // SAFETY: each is refused.
    unsafe {
        assert_error(to_buffer(&queue, &random(1, (2, 3), device)?.t()?), &["not a contiguous"]);
        assert_error(to_buffer(&queue, &random(1, 2, &Device::Cpu)?), &["cuda"]);
        let lend =
            |buffer, len: usize| BorrowedTensor::new(&queue, buffer, len, DType::F32, device);
        assert_error(lend(&buffer, 5), &["16 bytes", "[5]"]);
        assert_error(lend(&buffer, usize::MAX), &["16 bytes"]);
        assert_error(lend(&pinned, 4), &["not device memory"]);
        let misaligned = buffer.slice(1..9)?;
        assert_error(lend(&misaligned, 2), &["aligned"]);
    }
    Ok(())
}

#[derive(Default)]
struct ZoneNames(Mutex<Vec<String>>);

impl Sink for ZoneNames {
    fn event(&self, event: &Event<'_>) {
        if let Event::Executed { zones, .. } = event {
            self.0.lock().unwrap().extend(zones.iter().map(|zone| zone.label.name.clone()));
        }
    }
}

fn a_trace_has_candles_kernels_by_name(device: &Device) -> Result<()> {
    let x = random(1, (64, 64), device)?.to_dtype(DType::BF16)?;
    let forward = || x.t()?.neg()?.matmul(&x)?.tanh();
    let mut graphs = Graphs::new(device)?;
    let names = Arc::new(ZoneNames::default());
    let _tracing = trace::install(names.clone(), Level::Commands)?;
    for _ in 0..2 {
        assert_same_bits(&graphs.run(forward)?, &forward()?);
    }
    hal_device(device)?.queue(0).barrier().send()?.wait()?;
    let names = names.0.lock().unwrap();
    let count = |name| names.iter().filter(|it| *it == name).count();
    assert_eq!([count("uneg_bf16"), count("utanh_bf16")], [2, 2], "{names:?}");
    Ok(())
}

fn a_queue_takes_its_turn_inside_a_call(device: &Device) -> Result<()> {
    let queue = hal_device(device)?.queue(0);
    let copy = queue.device().allocate(8)?;
    let x = Tensor::new(&[2f32, 3.], device)?;
    let result = Graphs::new(device)?.run(|| {
        // SAFETY: the queue and the stream each wait for the other, and no view is made.
        unsafe {
            let squares = to_buffer(&queue, &x.sqr()?)?;
            queue.copy(&squares, &copy).send().and_then(|it| it.wait()).unwrap();
            BorrowedTensor::new(&queue, &copy, 2, DType::F32, device)?.neg()
        }
    })?;
    assert_eq!(values(&result)?, [-4., -9.]);
    Ok(())
}
