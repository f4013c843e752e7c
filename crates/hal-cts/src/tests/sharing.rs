//! Memory that two devices use: copied between them, or shared through a descriptor.

use hal_core::ErrorKind::{Aborted, InvalidArgument};
use hal_core::{MemoryKind, Semaphore};

use crate::context::{
    Cx, Outcome, Stop, assert_holds, assert_pending, assert_refused, injected, random_bytes,
};

tests! {
    once: [
        bytes_are_copied_between_devices_both_ways,
        a_copy_between_devices_is_ordered_like_any_other,
        a_shared_buffer_outlives_its_exporter,
        a_read_only_import_refuses_writes,
    ],
    each_style: [],
}

fn bytes_are_copied_between_devices_both_ways(cx: &Cx) -> Outcome {
    for other in [cx.peer()?, cx.reopen("")?.device] {
        for (len, kind) in [
            (0, MemoryKind::Device),
            (1001, MemoryKind::Pinned),
            ((9 << 20) + 3, MemoryKind::Device),
        ] {
            let bytes = random_bytes(len);
            let ours = cx.device.upload(&bytes)?;
            let theirs = other.allocate_in(kind, len + 2)?;
            theirs.upload(&vec![0xaau8; len + 2])?;
            let (middle, back) = (theirs.slice(1..=len)?, cx.device.upload(&vec![0u8; len])?);
            cx.queue(0).copy_between_devices(&ours, &middle).send()?;
            cx.queue(0).copy_between_devices(&middle, &back).send()?.wait()?;
            assert_holds(&theirs, &[&[0xaa], &bytes[..], &[0xaa]].concat());
            assert_holds(&back, &bytes);
        }
        let (ours, theirs) = (cx.device.allocate(4)?, other.allocate(8)?);
        let copy = |from, to| cx.queue(0).copy_between_devices(from, to).send();
        assert_refused(copy(&ours, &theirs), InvalidArgument, &["4 bytes", "8"]);
        assert_refused(copy(&theirs, &theirs), InvalidArgument, &["overlap"]);
    }
    Ok(())
}

fn a_copy_between_devices_is_ordered_like_any_other(cx: &Cx) -> Outcome {
    let other = cx.peer()?;
    let gate = Semaphore::new();
    let (source, _) = other.queue(0).alloca(8).send()?;
    let (target, after) = (cx.device.allocate(8)?, cx.device.allocate(8)?);
    let filled = other.queue(0).fill(&source, 7u32).after(&gate.at(1)).send()?;
    let copied = cx.queue(0).copy_between_devices(&source, &target).after(&filled).send()?;
    cx.queue(0).copy(&target, &after).send()?;
    let freed = other.queue(1).dealloca(&source).send()?;
    assert_pending(&copied);
    gate.signal(1)?;
    freed.wait()?;
    assert!(copied.query().is_ready());
    assert_holds(&after, &[7u32, 7]);

    gate.fail(injected());
    let failed = cx.queue(0).copy_between_devices(&other.upload(&[1u32, 2])?, &target);
    assert_refused(failed.after(&gate.at(2)).send()?.wait(), Aborted, &["injected"]);
    assert_eq!(target.download::<u8>(), Err(injected()));
    Ok(())
}

#[cfg(unix)]
use unix::{a_read_only_import_refuses_writes, a_shared_buffer_outlives_its_exporter};

#[cfg(unix)]
mod unix {
    use hal_core::ErrorKind::FailedPrecondition;
    use hal_core::{Buffer, Permission};

    use super::*;

    const LEN: usize = (3 << 20) + 4;

    fn shareable(cx: &Cx) -> Result<(Buffer, Vec<u8>), Stop> {
        let has_feature = cx.device.info().features.shareable_memory;
        cx.require(has_feature, "shareable_memory", || cx.device.allocate_shareable(LEN))?;
        let (buffer, bytes) = (cx.device.allocate_shareable(LEN)?, random_bytes(LEN));
        buffer.upload(&bytes)?;
        Ok((buffer, bytes))
    }

    pub(super) fn a_shared_buffer_outlives_its_exporter(cx: &Cx) -> Outcome {
        let exporter = cx.reopen("")?;
        let (buffer, bytes) = shareable(&exporter)?;
        assert!(
            (LEN..LEN + (4 << 20)).contains(&exporter.device.memory_stats(MemoryKind::Device).used)
        );
        for other in [buffer.slice(1..)?, cx.device.allocate(4)?] {
            assert_refused(other.share(), InvalidArgument, &["allocate_shareable"]);
        }
        let descriptor = buffer.share()?;
        // SAFETY: it is from `share`, and the two buffers are used in turn.
        let import =
            |len| unsafe { cx.device.import_shared(&descriptor, len, Permission::ReadWrite) };
        for wrong in [4, LEN - 1, LEN + 1, 4 * LEN] {
            assert_refused(import(wrong), InvalidArgument, &["another length"]);
        }
        let imported = import(LEN)?;
        assert_holds(&imported, &bytes);
        cx.queue(0).fill(&imported, 7u8).send()?.wait()?;
        assert_holds(&buffer, &vec![7u8; LEN]);
        drop((buffer, exporter));
        let late = import(LEN)?;
        drop((imported, descriptor));
        assert_holds(&late, &vec![7u8; LEN]);
        Ok(())
    }

    pub(super) fn a_read_only_import_refuses_writes(cx: &Cx) -> Outcome {
        let (buffer, bytes) = shareable(cx)?;
        // SAFETY: it is from `share`, and nothing writes it any more.
        let view = unsafe { cx.device.import_shared(buffer.share()?, LEN, Permission::ReadOnly) }?;
        let (queue, copy) = (cx.queue(0), cx.device.allocate(LEN)?);
        for refused in [
            queue.fill(&view, 0u8).send().map(drop),
            queue.copy(&copy, &view).send().map(drop),
            queue.call_with([view.write()], |_| Ok(())).send().map(drop),
            view.upload(&bytes),
        ] {
            assert_refused(refused, FailedPrecondition, &["read-only"]);
        }
        queue.copy(&view, &copy).send()?;
        assert_holds(&copy, &bytes);
        Ok(())
    }
}

#[cfg(not(unix))]
use {
    needs_unix as a_read_only_import_refuses_writes,
    needs_unix as a_shared_buffer_outlives_its_exporter,
};

#[cfg(not(unix))]
fn needs_unix(_: &Cx) -> Outcome {
    Err(Stop::Skipped("file descriptors need a Unix system".into()))
}
