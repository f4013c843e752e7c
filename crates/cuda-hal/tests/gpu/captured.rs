//! Captured work: another library's calls on its own stream, replayed among dispatches.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::{ptr, thread};

use cuda_driver_sys::{Api, CUgraphMem_attribute, CUresult, CUstream, CUstream_flags};
use cuda_hal::{Context, NativeOp, RecordNative};
use hal_core::{
    Buffer, CommandBuffer, Device, ErrorKind, MemoryKind, Recorder, Result, args, error,
};

use super::support::{
    assert_error, assert_works, basic, open, poisoned, run, stepped, tests, words,
};

tests! {
    AnyGpu: captured_work_is_ordered_among_dispatches,
    AnyGpu: captured_work_that_allocates_takes_turns_on_all_queues,
    AnyGpu: captured_work_runs_in_a_loop,
    AnyGpu: an_empty_capture_runs,
    AnyGpu: captured_work_keeps_its_owner,
    AnyGpu: a_captured_copy_may_use_pinned_memory,
    AnyGpu: captured_work_refuses_an_operand_that_moves,
    AnyGpu: an_allocation_that_outlives_its_capture_is_refused,
    AnyGpu: a_captured_copy_of_pageable_memory_is_refused,
    AnyGpu: a_broken_capture_leaves_its_stream_usable,
    AnyGpu: a_stream_that_cannot_be_captured_is_refused,
    AnyGpu: other_threads_work_on_during_a_capture,
    AnyGpu: another_device_closes_during_a_capture,
    OwnProcess: a_trim_returns_the_memory_of_captured_work,
}

const WORDS: usize = 1 << 16;
const BYTES: usize = WORDS * 4;

/// Another library, with a stream of its own.
struct Library {
    device: Device,
    context: Context,
    stream: CUstream,
}

impl Library {
    fn new(device: &Device) -> Result<Self> {
        let context = Context::of(device)?.clone();
        let mut stream = ptr::null_mut();
        let flags = CUstream_flags::CU_STREAM_NON_BLOCKING.0;
        context.with(|| {
            // SAFETY: the pointer is valid.
            let code = unsafe { (context.api().cuStreamCreate)(&mut stream, flags) };
            context.check("cuStreamCreate", code)
        })?;
        Ok(Self { device: device.clone(), context, stream })
    }

    fn call(&self, function: impl FnOnce(&Api) -> CUresult) -> Result<()> {
        self.context.check("the library's call", function(self.context.api()))
    }

    fn copy(&self, source: u64, target: u64, len: usize) -> Result<()> {
        // SAFETY: the tests pass ranges that they own.
        self.call(|api| unsafe { (api.cuMemcpyAsync)(target, source, len, self.stream) })
    }

    fn allocate(&self, len: usize) -> Result<u64> {
        let mut address = 0;
        // SAFETY: the pointer is valid.
        self.call(|api| unsafe { (api.cuMemAllocAsync)(&mut address, len, self.stream) })?;
        Ok(address)
    }

    fn free(&self, address: u64) -> Result<()> {
        // SAFETY: the tests pass what `allocate` gave.
        self.call(|api| unsafe { (api.cuMemFreeAsync)(address, self.stream) })
    }

    fn synchronize(&self) -> Result<()> {
        // SAFETY: the stream is live.
        self.call(|api| unsafe { (api.cuStreamSynchronize)(self.stream) })
    }

    /// Moves each word of `data` down by one, by way of `scratch`.
    fn rotate(&self, data: &Buffer, scratch: u64) -> Result<()> {
        let data = data.address()?;
        self.copy(data, scratch, BYTES)?;
        self.copy(scratch + 4, data, BYTES - 4)?;
        self.copy(scratch, data + BYTES as u64 - 4, 4)
    }

    fn capture(&self, enqueue: impl FnOnce() -> Result<()>) -> Result<NativeOp> {
        // SAFETY: the stream is ours alone, and each test declares the memory that it uses.
        unsafe { NativeOp::capture(&self.device, self.stream, (), |()| enqueue()) }
    }

    /// Work that rotates `data` through `len` bytes that it allocates and frees.
    fn allocating_rotation(&self, data: &Buffer, len: usize) -> Result<NativeOp> {
        self.capture(|| {
            let scratch = self.allocate(len)?;
            self.rotate(data, scratch)?;
            self.free(scratch)
        })
    }

    /// Checks that the stream runs work, that it can be captured, and that the device works.
    fn assert_usable(&self) -> Result<()> {
        let mut expected = words(7, WORDS);
        let data = self.device.upload(&expected)?;
        let scratch = self.device.allocate(BYTES)?;
        self.context.with(|| self.rotate(&data, scratch.address()?).and(self.synchronize()))?;
        let commands = alone(&data, self.allocating_rotation(&data, BYTES)?)?;
        self.device.queue(0).submit(&commands).send()?.wait()?;
        expected.rotate_left(2);
        assert!(data.download::<u32>()? == expected);
        assert_works(&self.device)
    }
}

impl Drop for Library {
    fn drop(&mut self) {
        // SAFETY: the stream is ours.
        let destroy = || self.call(|api| unsafe { (api.cuStreamDestroy)(self.stream) });
        self.context.with(destroy).unwrap();
    }
}

/// A command buffer of only `op`, which updates `data`.
fn alone(data: &Buffer, op: NativeOp) -> Result<CommandBuffer> {
    let mut rec = data.device().record_reusable();
    // SAFETY: the callers' work touches only `data` and its own memory.
    unsafe { rec.native("captured", &[data.write()], op) }?;
    rec.finish()
}

fn captured_work_is_ordered_among_dispatches(device: &Device) -> Result<()> {
    let library = Library::new(device)?;
    let step = basic(device, "step")?;
    let data = device.allocate(BYTES)?;
    let scratch = device.allocate(BYTES)?;
    for allocates in [false, true] {
        let mut expected = words(1, WORDS);
        data.upload(&expected)?;
        let op = match allocates {
            true => library.allocating_rotation(&data, BYTES)?,
            false => library.capture(|| library.rotate(&data, scratch.address()?))?,
        };
        assert!(data.download::<u32>()? == expected, "capturing ran the work");

        let mut rec = device.record_reusable();
        // SAFETY: there is one thread for each word, and the work touches only these operands.
        unsafe {
            rec.dispatch(&step, WORDS as u32 / 32, args![data, 1u32])?;
            rec.native("rotate", &[data.write(), scratch.write()], op)?;
            rec.dispatch(&step, WORDS as u32 / 64, args![data, 2u32])?;
        }
        let commands = rec.finish()?;
        for queue in 0..6 {
            device.queue(queue).submit(&commands).after_conflicts().send()?;
            expected = stepped(&expected, [1]);
            expected.rotate_left(1);
            let half = stepped(&expected[..WORDS / 2], [2]);
            expected[..WORDS / 2].copy_from_slice(&half);
        }
        assert!(data.download::<u32>()? == expected, "allocates: {allocates}");
    }
    Ok(())
}

/// Nothing else orders the submissions, so a rotation is lost if two of them overlap.
fn captured_work_that_allocates_takes_turns_on_all_queues(device: &Device) -> Result<()> {
    let mut expected = words(2, WORDS);
    let data = device.upload(&expected)?;
    let commands = alone(&data, Library::new(device)?.allocating_rotation(&data, BYTES)?)?;
    thread::scope(|scope| {
        for queue in (0..4).map(|index| device.queue(index)) {
            let commands = &commands;
            scope.spawn(move || (0..25).for_each(|_| _ = queue.submit(commands).send().unwrap()));
        }
    });
    expected.rotate_left(100);
    assert!(data.download::<u32>()? == expected);
    Ok(())
}

fn captured_work_runs_in_a_loop(device: &Device) -> Result<()> {
    let library = Library::new(device)?;
    let mut expected = words(6, WORDS);
    let data = device.upload(&expected)?;
    let scratch = device.allocate(BYTES)?;
    let forever = device.upload(&[1u32])?;
    let plain = library.capture(|| library.rotate(&data, scratch.address()?))?;
    for op in [plain, library.allocating_rotation(&data, BYTES)?] {
        let operands = [data.write(), scratch.write()];
        // SAFETY: the work touches only these operands.
        let body = |body: &mut Recorder| unsafe { body.native("rotate", &operands, op) };
        run(device, |rec| rec.repeat_while(&forever, 5, body))?;
        expected.rotate_left(5);
        assert!(data.download::<u32>()? == expected);
    }
    Ok(())
}

fn an_empty_capture_runs(device: &Device) -> Result<()> {
    let op = Library::new(device)?.capture(|| Ok(()))?;
    let data = device.allocate(4)?;
    run(device, |rec| {
        rec.fill(&data, 1u32)?;
        // SAFETY: the work touches nothing.
        unsafe { rec.native("nothing", &[data.write()], op) }?;
        rec.fill(&data, 2u32)
    })?;
    assert_eq!(data.download::<u32>()?, [2]);
    Ok(())
}

fn captured_work_keeps_its_owner(device: &Device) -> Result<()> {
    let library = Library::new(device)?;
    let expected = words(3, WORDS);
    let owner = Arc::new(device.upload(&expected)?);
    let out = poisoned::<u32>(device, WORDS)?;
    let weak = Arc::downgrade(&owner);
    // SAFETY: the stream is ours, the source is the owner, and the target is declared.
    let op = unsafe {
        NativeOp::capture(device, library.stream, owner, |source| {
            library.copy(source.address()?, out.address()?, BYTES)
        })
    }?;
    let commands = alone(&out, op)?;
    let _likely_reuse = poisoned::<u32>(device, WORDS)?;
    device.queue(0).submit(&commands).send()?.wait()?;
    assert!(out.download::<u32>()? == expected);
    assert_eq!(weak.strong_count(), 1);
    drop(commands);
    assert_eq!(weak.strong_count(), 0);
    Ok(())
}

fn a_captured_copy_may_use_pinned_memory(device: &Device) -> Result<()> {
    let library = Library::new(device)?;
    let pinned = device.allocate_in(MemoryKind::Pinned, BYTES)?;
    let commands = alone(&pinned, library.allocating_rotation(&pinned, BYTES)?)?;
    let mut expected = words(4, WORDS);
    pinned.upload(&expected)?;
    device.queue(0).submit(&commands).send()?;
    expected.rotate_left(1);
    assert!(pinned.download::<u32>()? == expected);
    Ok(())
}

fn captured_work_refuses_an_operand_that_moves(device: &Device) -> Result<()> {
    let library = Library::new(device)?;
    let mut expected = words(8, WORDS);
    let data = device.upload(&expected)?;
    let other = device.allocate(BYTES)?;
    let scratch = device.allocate(BYTES)?;
    let plain = library.capture(|| library.rotate(&data, scratch.address()?))?;
    for op in [plain, library.allocating_rotation(&data, BYTES)?] {
        let mut rec = device.record_reusable();
        let slot = rec.slot(BYTES);
        // SAFETY: it runs only with `data` bound, which outlives it.
        unsafe { rec.native("rotate", &[slot.write(), scratch.overwrite()], op) }?;
        let commands = rec.finish()?;
        let submit = |buffer| device.queue(0).submit(&commands).bind([buffer]).send()?.wait();
        submit(&data)?;
        assert_error(submit(&other).err(), ErrorKind::InvalidArgument, &["rotate", "has moved"]);
        submit(&data)?;
        expected.rotate_left(2);
        assert!(data.download::<u32>()? == expected);
    }
    Ok(())
}

fn an_allocation_that_outlives_its_capture_is_refused(device: &Device) -> Result<()> {
    let library = Library::new(device)?;
    let leaky = library.capture(|| {
        library.free(library.allocate(512)?)?;
        library.allocate(4096).map(drop)
    });
    assert_error(leaky.err(), ErrorKind::InvalidArgument, &["outlives", "1 of them, 4096 bytes"]);
    library.assert_usable()
}

fn a_captured_copy_of_pageable_memory_is_refused(device: &Device) -> Result<()> {
    let library = Library::new(device)?;
    let mut host = [0u8; 64];
    let data = device.allocate(64)?;
    let stream = library.stream;
    let data = data.address()?;
    let host = host.as_mut_ptr();
    let assert_refused = |words, copy: &dyn Fn() -> Result<()>| {
        assert_error(library.capture(copy).err(), ErrorKind::InvalidArgument, &[words]);
    };
    assert_refused("64 bytes is from pageable", &|| library.copy(host.addr() as u64, data, 64));
    assert_refused("64 bytes is to pageable", &|| library.copy(data, host.addr() as u64, 64));
    assert_refused("from pageable", &|| {
        // SAFETY: both ranges are ours.
        library.call(|api| unsafe { (api.cuMemcpyHtoDAsync)(data, host.cast(), 64, stream) })
    });
    assert_refused("to pageable", &|| {
        // SAFETY: both ranges are ours.
        library.call(|api| unsafe { (api.cuMemcpyDtoHAsync)(host.cast(), data, 64, stream) })
    });
    library.assert_usable()
}

fn a_broken_capture_leaves_its_stream_usable(device: &Device) -> Result<()> {
    let library = Library::new(device)?;
    let assert_invalidated = |enqueue: &dyn Fn() -> Result<()>| {
        let words = ["invalidated", "do not synchronize"];
        assert_error(library.capture(enqueue).err(), ErrorKind::FailedPrecondition, &words);
        library.assert_usable()
    };
    assert_invalidated(&|| library.synchronize())?;
    assert_invalidated(&|| library.synchronize().or(Ok(())))?;
    // SAFETY: the pointer is valid.
    assert_invalidated(&|| library.call(|api| unsafe { (api.cuMemAlloc)(&mut 0, 64) }))?;

    let failed = library.capture(|| library.allocate(64).and(Err(error!(Aborted, "not today"))));
    assert_error(failed.err(), ErrorKind::Aborted, &["not today"]);
    library.assert_usable()?;

    let panicked = catch_unwind(AssertUnwindSafe(|| library.capture(|| panic!("on purpose"))));
    assert_eq!(panicked.unwrap_err().downcast_ref(), Some(&"on purpose"));
    library.assert_usable()
}

fn a_stream_that_cannot_be_captured_is_refused(device: &Device) -> Result<()> {
    let library = Library::new(device)?;
    // SAFETY: the legacy stream is always valid, and nothing is enqueued.
    let legacy = unsafe { NativeOp::capture(device, ptr::null_mut(), (), |()| Ok(())) };
    assert_error(legacy.err(), ErrorKind::FailedPrecondition, &["legacy"]);
    let nested = library.capture(|| library.capture(|| Ok(())).map(drop));
    assert_error(nested.err(), ErrorKind::FailedPrecondition, &["already capturing"]);
    library.assert_usable()
}

fn other_threads_work_on_during_a_capture(device: &Device) -> Result<()> {
    let library = Library::new(device)?;
    library.capture(|| thread::scope(|it| it.spawn(|| assert_works(device)).join().unwrap()))?;
    library.assert_usable()
}

/// A device's own threads may do this at any moment, so no program could keep it from a capture.
fn another_device_closes_during_a_capture(device: &Device) -> Result<()> {
    let (library, other) = (Library::new(device)?, open()?);
    Library::new(&other)?.assert_usable()?;
    let step = basic(&other, "step")?;
    let close = move || {
        drop(step);
        other.trim()
    };
    library.capture(|| thread::spawn(close).join().unwrap())?;
    library.assert_usable()
}

/// The driver keeps one account of graphs' memory for the whole process.
fn a_trim_returns_the_memory_of_captured_work(device: &Device) -> Result<()> {
    const SCRATCH: usize = 256 << 20;
    let library = Library::new(device)?;
    let mut expected = words(5, WORDS);
    let reserved = || {
        let which = CUgraphMem_attribute::CU_GRAPH_MEM_ATTR_RESERVED_MEM_CURRENT;
        let gpu = device.info().ordinal as i32;
        let mut bytes = 0usize;
        let out = (&raw mut bytes).cast();
        // SAFETY: the attribute has eight bytes.
        library.call(|api| unsafe { (api.cuDeviceGetGraphMemAttribute)(gpu, which, out) })?;
        Ok::<_, hal_core::Error>(bytes)
    };
    let data = device.upload(&expected)?;
    let commands = alone(&data, library.allocating_rotation(&data, SCRATCH)?)?;
    for _ in 0..2 {
        device.queue(0).submit(&commands).send()?.wait()?;
        assert!(reserved()? >= SCRATCH);
        device.trim()?;
        assert_eq!(reserved()?, 0);
    }
    expected.rotate_left(2);
    assert!(data.download::<u32>()? == expected);
    Ok(())
}
