//! Sharing a process with other users of CUDA, and telling devices apart.

use std::ffi::c_uint;
use std::ptr::{self, NonNull};
use std::thread;

use cuda_driver_sys::{
    Api, CUcontext, CUdevice, CUdeviceptr, CUresult, CUstream_flags, CUstreamCaptureMode,
};
use cuda_hal::interop::{export_to_stream, import_event, import_stream};
use hal_core::{Device, ErrorKind, MemoryKind, Result, args};

use super::support::{assert_error, assert_works, basic, open, run, stepped, tests, words};

tests! {
    AnyGpu: a_foreign_context_stays_current,
    AnyGpu: a_thread_without_a_context_is_left_without_one,
    AnyGpu: another_holder_of_the_primary_context_keeps_its_memory,
    AnyGpu: an_imported_pointer_is_used_in_place,
    AnyGpu: memory_pinned_by_its_owner_imports_and_stays_pinned,
    AnyGpu: an_exported_address_reaches_the_buffer,
    AnyGpu: a_foreign_stream_is_ordered_both_ways,
    AnyGpu: what_a_queue_does_on_the_host_follows_a_foreign_stream_too,
    AnyGpu: a_stream_that_is_being_captured_is_refused_and_neither_side_is_harmed,
    AnyGpu: memory_that_is_pinned_only_at_its_ends_is_refused,
    AnyGpu: two_opens_of_one_gpu_interleave_on_a_thread,
    TwoGpus: two_gpus_interleave_on_a_thread,
    AnyGpu: devices_open_by_ordinal_and_by_whole_uuid,
}

#[track_caller]
fn check(result: CUresult) {
    assert_eq!(result, CUresult::CUDA_SUCCESS);
}

fn current_context(api: &Api) -> CUcontext {
    let mut context = ptr::null_mut();
    // SAFETY: the pointer is valid.
    check(unsafe { (api.cuCtxGetCurrent)(&mut context) });
    context
}

fn a_foreign_context_stays_current(device: &Device) -> Result<()> {
    type Create = unsafe extern "C" fn(*mut CUcontext, c_uint, CUdevice) -> CUresult;
    type Destroy = unsafe extern "C" fn(CUcontext) -> CUresult;
    let api = Api::load().unwrap();
    let name = if cfg!(windows) { "nvcuda.dll" } else { "libcuda.so.1" };
    // SAFETY: the driver is already loaded for good, and these are the two symbols' signatures.
    let (create, destroy) = unsafe {
        let library = libloading::Library::new(name).unwrap();
        let create = *library.get::<Create>("cuCtxCreate_v2").unwrap();
        (create, *library.get::<Destroy>("cuCtxDestroy_v2").unwrap())
    };
    let mut foreign = ptr::null_mut();
    // SAFETY: the pointer is valid. The new context becomes current.
    check(unsafe { create(&mut foreign, 0, 0) });

    assert_works(device)?;
    assert_eq!(current_context(&api), foreign);
    assert_works(&open()?)?;
    assert_eq!(current_context(&api), foreign);

    // SAFETY: the context is ours. Whatever was made in it by mistake goes with it.
    check(unsafe { destroy(foreign) });
    assert_works(device)
}

fn a_thread_without_a_context_is_left_without_one(device: &Device) -> Result<()> {
    let (api, device) = (Api::load().unwrap(), device.clone());
    let work = move || assert_works(&device).map(|()| current_context(&api).is_null());
    assert!(thread::spawn(work).join().unwrap()?);
    Ok(())
}

/// Another library, which holds the primary context and some memory in it.
struct Neighbour {
    api: Api,
    device: CUdevice,
    context: CUcontext,
    memory: CUdeviceptr,
}

impl Neighbour {
    fn new(device: &Device, data: &[u32]) -> Self {
        let (api, device) = (Api::load().unwrap(), device.info().ordinal as CUdevice);
        let (mut context, mut memory) = (ptr::null_mut(), 0);
        // SAFETY: the pointers are valid, and the copy fills the new allocation.
        unsafe {
            check((api.cuDevicePrimaryCtxRetain)(&mut context, device));
            check((api.cuCtxPushCurrent)(context));
            check((api.cuMemAlloc)(&mut memory, size_of_val(data)));
            check((api.cuMemcpyHtoD)(memory, data.as_ptr().cast(), size_of_val(data)));
            check((api.cuStreamSynchronize)(ptr::null_mut()));
        }
        Self { api, device, context, memory }
    }

    fn read(&self, address: CUdeviceptr, count: usize) -> Vec<u32> {
        assert_eq!(current_context(&self.api), self.context);
        let mut data = vec![0u32; count];
        // SAFETY: `data` has room, and the driver checks the device address.
        check(unsafe { (self.api.cuMemcpyDtoH)(data.as_mut_ptr().cast(), address, 4 * count) });
        data
    }
}

impl Drop for Neighbour {
    fn drop(&mut self) {
        // SAFETY: this undoes `new`.
        unsafe {
            check((self.api.cuMemFree)(self.memory));
            check((self.api.cuCtxPopCurrent)(&mut self.context));
            check((self.api.cuDevicePrimaryCtxRelease)(self.device));
        }
    }
}

fn another_holder_of_the_primary_context_keeps_its_memory(device: &Device) -> Result<()> {
    let data = words(1, 64);
    let neighbour = Neighbour::new(device, &data);
    // Were each close to release once too often, this would use up every other reference.
    for _ in 0..8 {
        assert_works(&open()?)?;
    }
    assert_eq!(neighbour.read(neighbour.memory, 64), data);
    Ok(())
}

fn an_imported_pointer_is_used_in_place(device: &Device) -> Result<()> {
    let data = words(2, 64);
    let neighbour = Neighbour::new(device, &data);
    let step = basic(device, "step")?;
    // SAFETY: the neighbour outlives the buffer, and there is one thread for each imported word.
    unsafe {
        let second_half = device.import_device(neighbour.memory + 128, 128, ())?;
        run(device, |rec| rec.dispatch(&step, [1, 1, 1], args![second_half, 9u32]))?;
    }
    device.trim()?;
    let expected = [&data[..32], &stepped(&data[32..], [9])].concat();
    assert_eq!(neighbour.read(neighbour.memory, 64), expected);
    Ok(())
}

fn memory_pinned_by_its_owner_imports_and_stays_pinned(device: &Device) -> Result<()> {
    let (data, other) = (words(5, 64), open()?);
    let owner = other.allocate_in(MemoryKind::Pinned, 256)?;
    let bytes = NonNull::from(&mut *owner.map::<u8>()?);
    // SAFETY: `owner` keeps the bytes, and is not used until the import is gone.
    unsafe { device.import_host(bytes, owner.clone()) }?.upload(&data)?;
    assert_eq!(owner.download::<u32>()?, data);
    Ok(())
}

fn an_exported_address_reaches_the_buffer(device: &Device) -> Result<()> {
    let data = words(3, 64);
    let (buffer, neighbour) = (device.upload(&data)?, Neighbour::new(device, &[0]));
    assert_eq!(neighbour.read(buffer.slice(40..)?.address()?, 54), data[10..]);
    Ok(())
}

fn a_foreign_stream_is_ordered_both_ways(device: &Device) -> Result<()> {
    const COUNT: usize = 1 << 22;
    let (queue, step) = (device.queue(0), basic(device, "step")?);
    let neighbour = Neighbour::new(device, &vec![0; COUNT]);
    let (api, ours) = (&neighbour.api, device.upload(&vec![0u32; COUNT])?);
    let (address, mut stream) = (ours.address()?, ptr::null_mut());
    // SAFETY: the stream and both allocations outlive the work, which covers `COUNT` words.
    unsafe {
        check((api.cuStreamCreate)(&mut stream, CUstream_flags::CU_STREAM_NON_BLOCKING.0));
        // Enough work that the stream is still busy when ours is sent.
        (1..=100).for_each(|value| check((api.cuMemsetD32Async)(address, value, COUNT, stream)));
        let mut last = import_stream(&queue, stream)?;
        for addend in 0..10u32 {
            let grid = [COUNT as u32 / 32, 1, 1];
            last = queue.dispatch(&step, grid, args![ours, addend]).after(&last).send()?;
        }
        export_to_stream(&queue, &last, stream)?;
        check((api.cuMemcpyAsync)(neighbour.memory, address, 4 * COUNT, stream));
        check((api.cuStreamSynchronize)(stream));
        check((api.cuStreamDestroy)(stream));
    }
    assert!(neighbour.read(neighbour.memory, COUNT) == stepped(&[100], 0..10).repeat(COUNT));
    Ok(())
}

fn what_a_queue_does_on_the_host_follows_a_foreign_stream_too(device: &Device) -> Result<()> {
    const COUNT: usize = 1 << 26;
    let neighbour = Neighbour::new(device, &[0]);
    let (api, queue, ours) = (&neighbour.api, device.queue(0), device.allocate(4 * COUNT)?);
    let (address, mut stream) = (ours.address()?, ptr::null_mut());
    // SAFETY: the stream and the allocation outlive the work, which covers `COUNT` words.
    unsafe {
        check((api.cuStreamCreate)(&mut stream, CUstream_flags::CU_STREAM_NON_BLOCKING.0));
        (1..=500).for_each(|value| check((api.cuMemsetD32Async)(address, value, COUNT, stream)));
        import_stream(&queue, stream)?;
        // A download this long is staged by the host.
        let words = queue.download::<u32>(&ours.slice(..16 << 20)?).send()?.wait()?;
        check((api.cuStreamSynchronize)(stream));
        check((api.cuStreamDestroy)(stream));
        assert!(words.iter().all(|&word| word == 500));
    }
    Ok(())
}

fn a_stream_that_is_being_captured_is_refused_and_neither_side_is_harmed(
    device: &Device,
) -> Result<()> {
    let queue = device.queue(0);
    let neighbour = Neighbour::new(device, &[0; 2]);
    let api = &neighbour.api;
    let (mut stream, mut event, mut graph, mut exec) = Default::default();
    // SAFETY: every handle is made before it is used, and the memory has two words.
    unsafe {
        check((api.cuStreamCreate)(&mut stream, CUstream_flags::CU_STREAM_NON_BLOCKING.0));
        check((api.cuEventCreate)(&mut event, 0));
        check((api.cuStreamBeginCapture)(
            stream,
            CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL,
        ));
        check((api.cuMemsetD32Async)(neighbour.memory, 7, 1, stream));
        check((api.cuEventRecord)(event, stream));
        let now = queue.barrier().send()?;
        for refused in [
            import_stream(&queue, stream).err(),
            import_event(&queue, event).err(),
            export_to_stream(&queue, &now, stream).err(),
        ] {
            assert_error(refused, ErrorKind::FailedPrecondition, &["being captured"]);
        }
        assert_works(device)?;
        check((api.cuMemsetD32Async)(neighbour.memory + 4, 8, 1, stream));
        check((api.cuStreamEndCapture)(stream, &mut graph));
        check((api.cuGraphInstantiateWithFlags)(&mut exec, graph, 0));
        check((api.cuGraphLaunch)(exec, stream));
        check((api.cuEventRecord)(event, stream));
        import_event(&queue, event)?.wait()?;
        check((api.cuGraphExecDestroy)(exec));
        check((api.cuGraphDestroy)(graph));
        check((api.cuEventDestroy)(event));
        check((api.cuStreamDestroy)(stream));
    }
    assert_eq!(neighbour.read(neighbour.memory, 2), [7, 8]);
    Ok(())
}

fn memory_that_is_pinned_only_at_its_ends_is_refused(device: &Device) -> Result<()> {
    const PART: usize = 1 << 16;
    let neighbour = Neighbour::new(device, &[0]);
    let mut bytes = vec![0u8; 5 * PART];
    let all = NonNull::from(&mut bytes[..]);
    let ends = [0, 4 * PART].map(|offset| all.cast::<u8>().as_ptr().wrapping_add(offset).cast());
    // SAFETY: the bytes outlive their registrations, and the import.
    unsafe {
        ends.into_iter().for_each(|end| check((neighbour.api.cuMemHostRegister)(end, PART, 0)));
        let refused = device.import_host(all, ()).err();
        let within = NonNull::slice_from_raw_parts(all.cast::<u8>().add(100), 1000);
        device.queue(0).fill(&device.import_host(within, ())?, 7u8).send()?.wait()?;
        ends.into_iter().for_each(|end| check((neighbour.api.cuMemHostUnregister)(end)));
        assert_error(refused, ErrorKind::FailedPrecondition, &["already"]);
    }
    assert_eq!(bytes[99..=100], [0, 7]);
    Ok(())
}

fn two_opens_of_one_gpu_interleave_on_a_thread(device: &Device) -> Result<()> {
    interleave([device, &open()?])
}

fn two_gpus_interleave_on_a_thread(device: &Device) -> Result<()> {
    let other = usize::from(device.info().ordinal == 0);
    interleave([device, &cuda_hal::open(&format!("cuda://{other}"))?])
}

fn interleave(devices: [&Device; 2]) -> Result<()> {
    let input = words(4, 32);
    let steps = [basic(devices[0], "step")?, basic(devices[1], "step")?];
    let data = [devices[0].upload(&input)?, devices[1].upload(&input)?];
    let mut last = devices[1].queue(0).barrier().send()?;
    for addend in 0..20u32 {
        let turn = addend as usize % 2;
        let (queue, args) = (devices[turn].queue(0), args![data[turn], addend]);
        // SAFETY: there is one thread for each word.
        last = unsafe { queue.dispatch(&steps[turn], [1, 1, 1], args) }.after(&last).send()?;
    }
    last.wait()?;
    assert_eq!(data[0].download::<u32>()?, stepped(&input, (0..20).step_by(2)));
    assert_eq!(data[1].download::<u32>()?, stepped(&input, (1..20).step_by(2)));
    Ok(())
}

fn devices_open_by_ordinal_and_by_whole_uuid(_: &Device) -> Result<()> {
    let devices = cuda_hal::driver().devices()?;
    for listed in &devices {
        assert!(listed.uri.starts_with("cuda://GPU-"), "{}", listed.uri);
        assert_eq!(cuda_hal::open(&listed.uri)?.info(), listed);
        assert_eq!(cuda_hal::open(&format!("cuda://{}", listed.ordinal))?.info(), listed);

        let (most, last) = listed.uri.split_at(listed.uri.len() - 1);
        let near_miss = format!("{most}{}", u8::from(last == "0"));
        assert_error(cuda_hal::open(&near_miss).err(), ErrorKind::NotFound, &[]);
    }
    let past_the_end = format!("cuda://{}", devices.len());
    assert_error(cuda_hal::open(&past_the_end).err(), ErrorKind::NotFound, &[]);
    Ok(())
}
