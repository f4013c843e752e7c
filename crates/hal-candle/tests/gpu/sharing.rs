//! Recordings and tensors beside hal-core's queues, buffers and traces.

use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use anyhow::Result;
use candle_core::{DType, Device, Tensor};
use hal_candle::{BorrowedTensor, Options, hal_device, record, to_buffer};
use hal_core::trace::{self, Event, Level, Sink};
use hal_core::{MemoryKind, Semaphore};

use crate::suite::{assert_error, assert_works, list, random, values};

list! {
    a_tensor_becomes_a_buffer_over_the_same_memory,
    a_buffer_keeps_its_tensor_alive,
    a_buffer_is_lent_as_a_tensor_and_given_back,
    memory_that_does_not_fit_is_refused,
    a_replay_takes_its_turn_on_a_queue,
    a_replay_is_traced_by_its_name,
    a_recording_outlives_a_trim,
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

/// The queue is held, so the replay has not even been launched when `send` returns.
fn a_replay_takes_its_turn_on_a_queue(device: &Device) -> Result<()> {
    let queue = hal_device(device)?.queue(1);
    let scale = Tensor::new(&[1f32], device)?;
    // SAFETY: the queue orders the fill and the replay, and no eager work overlaps with them.
    let buffer = unsafe { to_buffer(&queue, &scale) }?;
    let x = Tensor::new(&[5f32], device)?;
    let mut forward = Options::new().queue(&queue).record(device, [&x], move |[x]| x * &scale)?;

    let gate = Semaphore::new();
    queue.fill(&buffer, 3f32.to_bits()).after(&gate.at(1)).send()?;
    let call = forward.send([&x])?;
    let opener = thread::spawn(move || {
        thread::sleep(Duration::from_millis(20));
        gate.signal(1)
    });
    assert_eq!(values(&call.outputs()?)?, [15.]);
    Ok(opener.join().unwrap()?)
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

fn a_replay_is_traced_by_its_name(device: &Device) -> Result<()> {
    let names = Arc::new(ZoneNames::default());
    let _tracing = trace::install(names.clone(), Level::Commands)?;
    let queue = hal_device(device)?.queue(0);
    let x = Tensor::new(&[5f32], device)?;
    let mut negate =
        Options::new().name("negate").queue(&queue).record(device, [&x], |[x]| x.neg())?;
    for _ in 0..2 {
        assert_eq!(values(&pollster::block_on(negate.send([&x])?)?)?, [-5.]);
    }
    queue.barrier().send()?.wait()?;
    assert_eq!(names.0.lock().unwrap().iter().filter(|name| *name == "negate").count(), 2);
    Ok(())
}

fn a_recording_outlives_a_trim(device: &Device) -> Result<()> {
    let x = random(1, (512, 512), device)?;
    let mut forward = record(device, [&x], |[x]| x.exp()?.matmul(x)?.tanh())?;
    for _ in 0..2 {
        forward.check([&x])?;
        hal_device(device)?.trim()?;
    }
    Ok(())
}
