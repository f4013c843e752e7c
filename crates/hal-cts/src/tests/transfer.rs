//! Fills, updates and copies, recorded and sent straight to a queue.

use std::ops::Range;

use hal_core::{MemoryKind, Recorder, Result, Semaphore, Slot};

use crate::context::{Cx, Outcome, assert_holds, assert_pending, random_bytes};

tests! {
    once: [
        queue_transfers_work_at_every_size,
        an_update_takes_its_data_when_it_is_called,
        a_replayed_copy_may_change_its_alignment,
        a_replayed_fill_may_change_its_alignment,
    ],
    each_style: [
        fills_leave_their_neighbours_alone,
        copies_work_at_every_size_and_alignment,
        updates_work_at_every_size_and_alignment,
        every_kind_of_memory_is_an_operand,
        empty_commands_do_nothing_and_signal,
        two_hundred_submissions_in_a_burst_all_run,
        ten_thousand_commands_all_run,
    ],
}

/// Ranges of each length at each offset from a multiple of 64, with gaps between them, and the
/// length of a buffer that holds them all.
fn spread(lengths: &[usize], offsets: &[usize]) -> (Vec<Range<usize>>, usize) {
    let mut end = 0usize;
    let mut ranges = Vec::new();
    for len in lengths {
        for offset in offsets {
            let start = (end + 1).next_multiple_of(64) + offset;
            end = start + len;
            ranges.push(start..end);
        }
    }
    (ranges, end + 64)
}

fn fills_leave_their_neighbours_alone(cx: &Cx) -> Outcome {
    for width in [1, 2, 4] {
        let lengths = [1, 2, 3, 4, 5, 8, 17, 64, 1023, 16385].map(|count| count * width);
        let (ranges, len) = spread(&lengths, &[0, width, 2 * width, 3 * width, 16]);
        let mut expected = random_bytes(len);
        let buffer = cx.device.upload(&expected)?;
        let mut rec = cx.record();
        let place = rec.place(&buffer);
        for range in ranges {
            let (target, pattern) = (place.slice(range.clone())?, random_bytes(width));
            match *pattern {
                [a] => rec.fill(&target, a)?,
                [a, b] => rec.fill(&target, [a, b])?,
                _ => rec.fill(&target, [pattern[0], pattern[1], pattern[2], pattern[3]])?,
            }
            expected[range.clone()].copy_from_slice(&pattern.repeat(range.len() / width));
        }
        rec.run()?;
        assert_holds(&buffer, &expected);
    }
    Ok(())
}

fn copies_work_at_every_size_and_alignment(cx: &Cx) -> Outcome {
    let (ranges, len) = spread(&[1, 4, 15, 256, 4099, 1 << 16, 1 << 20], &[16, 8, 4, 1]);
    let (bytes, mut expected) = (random_bytes((1 << 20) + 64), random_bytes(len));
    let (source, target) = (cx.device.upload(&bytes)?, cx.device.upload(&expected)?);
    let mut rec = cx.record();
    let (from, to) = (rec.place(&source), rec.place(&target));
    for range in ranges {
        let start = range.start % 64 * 3;
        let read = start..start + range.len();
        rec.copy(&from.slice(read.clone())?, &to.slice(range.clone())?)?;
        expected[range].copy_from_slice(&bytes[read]);
    }
    rec.copy(&to.slice(..30)?, &to.slice(30..60)?)?;
    expected.copy_within(..30, 30);
    rec.run()?;
    assert_holds(&target, &expected);
    assert_holds(&source, &bytes);
    Ok(())
}

fn updates_work_at_every_size_and_alignment(cx: &Cx) -> Outcome {
    let (ranges, len) = spread(&[1, 4, 15, 256, 4099, (1 << 16) + 1, 300_000], &[0, 4, 1]);
    let mut expected = random_bytes(len);
    let buffer = cx.device.allocate(len + 8)?.slice(8..)?;
    let mut rec = cx.record();
    let place = rec.place(&buffer);
    rec.update(&place, &expected)?;
    for range in ranges {
        let data = random_bytes(range.len());
        rec.update(&place.slice(range.clone())?, &data)?;
        expected[range].copy_from_slice(&data);
    }
    rec.run()?;
    assert_holds(&buffer, &expected);
    Ok(())
}

fn every_kind_of_memory_is_an_operand(cx: &Cx) -> Outcome {
    for from in cx.kinds()? {
        for to in cx.kinds()? {
            let (source, target) =
                (cx.device.allocate_in(from, 64)?, cx.device.allocate_in(to, 64)?);
            let mut expected = random_bytes(64);
            let mut rec = cx.record();
            let (a, b) = (rec.place(&source), rec.place(&target));
            rec.update(&a, &expected)?;
            rec.fill(&a.slice(10..20)?, 0x0505u16)?;
            rec.copy(&a, &b)?;
            rec.run()?;
            expected[10..20].fill(5);
            assert_holds(&target, &expected);
        }
    }
    Ok(())
}

fn empty_commands_do_nothing_and_signal(cx: &Cx) -> Outcome {
    cx.record().run()?;
    let ((buffer, words), empty) = (cx.random(8)?, cx.device.allocate(0)?);
    let mut rec = cx.record();
    let (inside, nothing) = (rec.place(&buffer).slice(4..4)?, rec.place(&empty));
    rec.barrier();
    rec.fill(&inside, 0u32)?;
    rec.update::<u8>(&inside, &[])?;
    rec.copy(&nothing, &inside)?;
    rec.fill(&nothing, 0u8)?;
    let signalled = Semaphore::new();
    rec.build()?.on(&cx.queue(0)).signal(&signalled, 1).send()?;
    cx.queue(0).copy(&empty, &empty).signal(&signalled, 2).send()?;
    signalled.at(2).wait()?;
    assert_holds(&buffer, &words);
    Ok(())
}

fn two_hundred_submissions_in_a_burst_all_run(cx: &Cx) -> Outcome {
    let (buffer, _) = cx.random(200)?;
    for index in 0..200 {
        let mut rec = cx.record();
        let rest = rec.place(&buffer).slice(4 * index..)?;
        rec.fill(&rest, index as u32)?;
        rec.build()?.on(&cx.queue(0)).send()?;
    }
    assert_holds(&buffer, &Vec::from_iter(0..200u32));
    Ok(())
}

fn ten_thousand_commands_all_run(cx: &Cx) -> Outcome {
    let (buffer, mut expected) = cx.random(5000)?;
    let mut rec = cx.record();
    let place = rec.place(&buffer);
    for index in 0..5000 {
        // Each fill overwrites a word of the one before, so all are in one chain.
        let (rest, next) = (index..(index + 2).min(5000), (index + 7) % 5000);
        rec.fill(&place.slice(4 * rest.start..4 * rest.end)?, index as u32)?;
        rec.copy(&place.word(index)?, &place.word(next)?)?;
        expected[rest].fill(index as u32);
        expected[next] = expected[index];
    }
    rec.run()?;
    assert_holds(&buffer, &expected);
    Ok(())
}

fn queue_transfers_work_at_every_size(cx: &Cx) -> Outcome {
    let (ranges, len) = spread(&[4, 60, 4096, (1 << 16) + 4, 1 << 20], &[0, 4]);
    let mut expected = random_bytes(len);
    let (scratch, target) = (cx.device.allocate(len)?, cx.device.upload(&expected)?);
    let queue = cx.queue(0);
    for range in ranges {
        let (mut data, part) = (random_bytes(range.len()), scratch.slice(range.clone())?);
        queue.update(&part, &data).send()?;
        queue.fill(&part.slice(range.len() / 2..)?, 0x0303u16).send()?;
        queue.copy(&part, &target.slice(range.clone())?).send()?;
        data[range.len() / 2..].fill(3);
        expected[range].copy_from_slice(&data);
    }
    assert_holds(&target, &expected);
    Ok(())
}

/// Replays `command` over ranges of many lengths, with two slots bound ever less aligned. `model`
/// does the same to one range, given the bytes of the first slot, whose memory is of `kind`.
fn check_realigned(
    cx: &Cx,
    kind: MemoryKind,
    command: fn(&mut Recorder, Slot, Slot) -> Result<()>,
    model: fn(&[u8], &mut [u8]),
) -> Outcome {
    let (ranges, len) = spread(&[2, 4, 8, 16, 32, 48, 160, 256, 4096, 1 << 16], &[0]);
    let mut rec = cx.device.record_reusable();
    let (from, to) = (rec.slot(len), rec.slot(len));
    for range in &ranges {
        command(&mut rec, from.slice(range.clone())?, to.slice(range.clone())?)?;
    }
    let (commands, bytes) = (rec.finish()?, random_bytes(len + 256));
    let source = cx.device.allocate_in(kind, bytes.len())?;
    source.upload(&bytes)?;
    for (a, b) in [(0, 0), (128, 64), (32, 32), (16, 16), (8, 8), (0, 4), (4, 0), (3, 1), (0, 0)] {
        let mut expected = random_bytes(len + 256);
        let target = cx.device.upload(&expected)?;
        let table = [source.slice(a..)?, target.slice(b..)?];
        cx.queue(0).submit(&commands).bind(&table).send()?.wait()?;
        for range in &ranges {
            model(&bytes[a..][range.clone()], &mut expected[b..][range.clone()]);
        }
        assert_holds(&target, &expected);
    }
    Ok(())
}

fn a_replayed_copy_may_change_its_alignment(cx: &Cx) -> Outcome {
    cx.kinds()?.into_iter().try_for_each(|kind| {
        check_realigned(
            cx,
            kind,
            |rec, from, to| rec.copy(from, to),
            |from, to| to.copy_from_slice(from),
        )
    })
}

fn a_replayed_fill_may_change_its_alignment(cx: &Cx) -> Outcome {
    check_realigned(cx, MemoryKind::Device, |rec, _, to| rec.fill(to, 7u8), |_, to| to.fill(7))
}

fn an_update_takes_its_data_when_it_is_called(cx: &Cx) -> Outcome {
    let (buffer, gate, queue) = (cx.device.allocate(200_000)?, Semaphore::new(), cx.queue(0));
    let expected = random_bytes(buffer.len());
    let mut data = expected[..100_000].to_vec();
    let first = queue.update(&buffer.slice(..100_000)?, &data).after(&gate.at(1)).send()?;
    data.copy_from_slice(&expected[100_000..]);
    queue.update(&buffer.slice(100_000..)?, &data).after(&gate.at(1)).send()?;
    data.fill(0);
    assert_pending(&first);
    gate.signal(1)?;
    assert_holds(&buffer, &expected);
    Ok(())
}
