//! Allocating, importing and mapping memory, and the host's access to it.

use std::ptr::NonNull;
use std::sync::Arc;

use hal_core::ErrorKind::{FailedPrecondition, InvalidArgument, ResourceExhausted, Unsupported};
use hal_core::{Buffer, Device, MemoryKind, Result};

use crate::context::{
    Cx, Outcome, assert_holds, assert_refused, eventually, random_bytes, random_words,
};

tests! {
    once: [
        every_kind_keeps_what_is_uploaded,
        uploads_and_downloads_span_many_chunks,
        statistics_follow_allocations_and_trim,
        available_memory_is_within_the_devices,
        running_out_is_an_error_and_the_device_goes_on,
        mappings_read_and_write_sub_ranges,
        mappings_are_exclusive,
        imported_host_memory_is_shared_and_released_once,
        a_range_imports_again_after_release,
        an_exported_address_imports,
    ],
    each_style: [host_access_waits_for_earlier_work, an_upload_is_visible_to_every_queue_at_once],
}

fn every_kind_keeps_what_is_uploaded(cx: &Cx) -> Outcome {
    for kind in cx.kinds()? {
        for len in [0, 1, 3, 256, 4097] {
            let (buffer, mut bytes) = (cx.device.allocate_in(kind, len)?, random_bytes(len));
            assert_eq!((buffer.kind(), buffer.len(), buffer.device()), (kind, len, &cx.device));
            buffer.upload(&bytes)?;
            let part = len / 3..len / 2;
            bytes[part.clone()].fill(7);
            buffer.slice(part.clone())?.upload(&bytes[part])?;
            assert_holds(&buffer, &bytes);
            assert_holds(&buffer.slice(len / 4..)?, &bytes[len / 4..]);
        }
    }
    Ok(())
}

fn uploads_and_downloads_span_many_chunks(cx: &Cx) -> Outcome {
    let bytes = random_bytes((9 << 20) + 5);
    let buffer = cx.device.upload(&bytes)?;
    assert_holds(&buffer.slice(3..)?, &bytes[3..]);
    Ok(())
}

fn statistics_follow_allocations_and_trim(cx: &Cx) -> Outcome {
    for kind in cx.kinds()? {
        let stats = || cx.device.memory_stats(kind);
        let buffers =
            [cx.device.allocate_in(kind, 1 << 16)?, cx.device.allocate_in(kind, 1 << 17)?];
        assert_eq!((stats().used, stats().allocations), (3 << 16, 2));
        drop(buffers);
        cx.device.trim()?;
        assert_eq!((stats().used, stats().pooled, stats().peak), (0, 0, 3 << 16));
    }
    Ok(())
}

/// Other processes may allocate meanwhile, so this cannot follow our own allocations.
fn available_memory_is_within_the_devices(cx: &Cx) -> Outcome {
    match cx.device.available_memory() {
        Ok(bytes) => assert!((1..=cx.device.info().memory).contains(&bytes), "{bytes}"),
        Err(error) => assert_eq!(error.kind(), Unsupported),
    }
    Ok(())
}

fn running_out_is_an_error_and_the_device_goes_on(cx: &Cx) -> Outcome {
    for len in [1 << 50, usize::MAX] {
        assert_refused(cx.device.allocate(len), ResourceExhausted, &[&len.to_string()]);
    }
    let (buffer, words) = cx.random(64)?;
    assert_holds(&buffer, &words);

    let small = cx.reopen("memory_limit=4096")?.device;
    let all = small.allocate(4096)?;
    assert_refused(small.allocate(256), ResourceExhausted, &["256", "4096"]);
    drop(all);
    assert_holds(&small.upload(&words)?, &words);
    Ok(())
}

fn mappings_read_and_write_sub_ranges(cx: &Cx) -> Outcome {
    for kind in cx.kinds()?.into_iter().filter(|&kind| kind != MemoryKind::Device) {
        let (buffer, copy) = (cx.device.allocate_in(kind, 256)?, cx.device.allocate(256)?);
        let mut expected = random_bytes(256);
        buffer.map()?.copy_from_slice(&expected);
        for (value, range) in (0u8..).zip([0..100, 64..256, 7..130, 9..9]) {
            buffer.slice(range.clone())?.map()?.fill(value);
            expected[range.clone()].fill(value);
            cx.queue(0).copy(&buffer, &copy).send()?.wait()?;
            assert_holds(&copy, &expected);

            cx.queue(0).fill(&buffer.slice(range.clone())?, !value).send()?;
            expected[range].fill(!value);
            assert_eq!(*buffer.slice(5..)?.map::<u8>()?, expected[5..]);
        }
    }
    Ok(())
}

fn mappings_are_exclusive(cx: &Cx) -> Outcome {
    let buffer = cx.device.allocate_in(MemoryKind::Pinned, 64)?;
    let (low, high) = (buffer.slice(..32)?, buffer.slice(32..)?);
    let mut mapping = low.map::<u32>()?;
    assert_refused(buffer.map::<u8>(), FailedPrecondition, &["mapped"]);
    assert_refused(buffer.download::<u8>(), FailedPrecondition, &["mapped"]);
    assert_refused(cx.queue(0).fill(&buffer, 1u8).send(), FailedPrecondition, &["mapped"]);
    cx.queue(0).fill(&high, 5u32).send()?;
    mapping.fill(5);
    drop(mapping);
    assert_holds(&buffer, &[5u32; 16]);

    assert_refused(cx.device.allocate(4)?.map::<u8>(), FailedPrecondition, &["download"]);
    assert_refused(buffer.slice(1..5)?.map::<u32>(), InvalidArgument, &["aligned"]);
    assert_refused(buffer.slice(..6)?.map::<u32>(), InvalidArgument, &["6 bytes"]);
    Ok(())
}

/// Imports `words` with an owner that also holds a clone of `token`.
pub(super) fn import(device: &Device, mut words: Vec<u32>, token: &Arc<()>) -> Result<Buffer> {
    let bytes = bytes_of(&mut words);
    // SAFETY: the vector is the owner, and moving it does not move its items.
    unsafe { device.import_host(bytes, (words, token.clone())) }
}

fn bytes_of(words: &mut [u32]) -> NonNull<[u8]> {
    let len = size_of_val(words);
    NonNull::slice_from_raw_parts(NonNull::from(words).cast(), len)
}

fn imported_host_memory_is_shared_and_released_once(cx: &Cx) -> Outcome {
    let (token, mut words) = (Arc::new(()), random_words(1000));
    let buffer = import(&cx.device, words.clone(), &token)?;
    cx.queue(0).fill(&buffer.slice(40..80)?, 9u32).send()?;
    words[10..20].fill(9);
    assert_eq!(*buffer.map::<u32>()?, words);
    assert_holds(&buffer, &words);
    assert_eq!(Arc::strong_count(&token), 2);
    drop(buffer);
    eventually("the owner is dropped", || Arc::strong_count(&token) == 1);
    Ok(())
}

fn a_range_imports_again_after_release(cx: &Cx) -> Outcome {
    let mut words = random_words(5000);
    for round in 0..10u32 {
        // SAFETY: the words outlive the buffer, and are read only once its work has finished.
        let buffer = unsafe { cx.device.import_host(bytes_of(&mut words), ()) }?;
        cx.queue(0).fill(&buffer, round).send()?.wait()?;
        drop(buffer);
        assert_eq!(words, [round; 5000]);
    }
    Ok(())
}

fn an_exported_address_imports(cx: &Cx) -> Outcome {
    let (buffer, words) = cx.random(64)?;
    let address = buffer.slice(64..)?.address()?;
    assert_eq!(address, buffer.address()? + 64);
    // SAFETY: the buffer that owns the bytes becomes the owner, so nothing else can use them.
    let imported = unsafe { cx.device.import_device(address, 128, buffer) }?;
    assert_holds(&imported, &words[16..48]);
    Ok(())
}

fn host_access_waits_for_earlier_work(cx: &Cx) -> Outcome {
    let delay = cx.kernel("delay")?;
    for kind in cx.kinds()? {
        let (source, target) = (cx.device.allocate_in(kind, 4)?, cx.device.allocate_in(kind, 4)?);
        let mut rec = cx.record();
        let (a, b) = (rec.place(&source), rec.place(&target));
        rec.slow_copy(&delay, &a, &b)?;
        let copy = rec.build()?;

        source.upload(&[1u32])?;
        copy.on(&cx.queue(1)).send()?;
        source.upload(&[2u32])?;
        assert_holds(&target, &[1u32]);
        copy.on(&cx.queue(2)).send()?;
        match kind {
            MemoryKind::Device => assert_holds(&target, &[2u32]),
            _ => assert_eq!(*target.map::<u32>()?, [2]),
        }
    }
    Ok(())
}

fn an_upload_is_visible_to_every_queue_at_once(cx: &Cx) -> Outcome {
    let (mix, len) = (cx.kernel("mix")?, 16 << 10);
    let (source, target) = (cx.device.allocate(len)?, cx.device.allocate(len)?);
    let mut rec = cx.record();
    let (a, b) = (rec.place(&source), rec.place(&target));
    rec.mix(&mix, &a, &b, 0)?;
    let copy = rec.build()?;
    for round in 0..12 {
        let words = random_words(len / 4);
        source.upload(&words)?;
        copy.on(&cx.queue(round)).send()?.wait()?;
        assert_holds(&target, &words);
    }
    Ok(())
}
