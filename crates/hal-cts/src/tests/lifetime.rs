//! Handles work and drop on any thread, in any order, and release what they held.

use std::any::Any;
use std::sync::Arc;
use std::thread;

use hal_core::{MemoryKind, Semaphore, args};

use super::memory::import;
use crate::context::{Cx, Outcome, assert_holds, eventually, in_parallel, mixed, random_words};

tests! {
    once: [
        work_that_nobody_waits_for_still_runs_and_is_released,
        the_queue_holds_the_last_reference_from_many_threads,
        two_devices_interleave_on_one_thread,
        a_command_buffer_outlives_the_memory_of_its_earlier_tables,
    ],
    each_style: [
        handles_drop_in_any_order_with_work_in_flight,
        a_command_buffer_and_its_buffer_drop_either_way_round,
        each_step_may_be_on_a_new_thread,
        recording_goes_on_while_other_threads_use_the_device,
    ],
}

fn work_that_nobody_waits_for_still_runs_and_is_released(cx: &Cx) -> Outcome {
    let (token, device) = (Arc::new(()), cx.reopen("queues=2")?.device);
    let buffer = import(&device, random_words(1024), &token)?;
    let (sender, seen) = std::sync::mpsc::channel();
    device.queue(0).fill(&buffer, 6u32).send()?;
    let report = move || buffer.download::<u32>().map(|words| _ = sender.send(words));
    device.queue(0).call(report).send()?;
    drop(device);
    assert_eq!(seen.recv(), Ok(vec![6; 1024]));
    eventually("the imported memory is released", || Arc::strong_count(&token) == 1);
    Ok(())
}

fn the_queue_holds_the_last_reference_from_many_threads(cx: &Cx) -> Outcome {
    const ROUNDS: usize = 16;
    let (token, (output, _)) = (Arc::new(()), cx.random(8 * ROUNDS)?);
    in_parallel(8, |thread| -> Outcome {
        for index in thread * ROUNDS..(thread + 1) * ROUNDS {
            let imported = import(&cx.device, vec![index as u32; 1 << 16], &token)?;
            let (word, target) = (imported.slice(8192..8196)?, output.slice(4 * index..)?);
            for _ in 0..16 {
                cx.queue(index).copy(&word, &target.slice(..4)?).send()?;
            }
        }
        Ok(())
    })?;
    assert_holds(&output, &Vec::from_iter(0..8 * ROUNDS as u32));
    eventually("every import is released", || Arc::strong_count(&token) == 1);
    Ok(())
}

/// New memory often gets the address of what was just released, which must fool no backend.
fn a_command_buffer_outlives_the_memory_of_its_earlier_tables(cx: &Cx) -> Outcome {
    let (token, mut rec) = (Arc::new(()), cx.device.record_reusable());
    let (source, target) = (rec.slot(256), rec.slot(512));
    rec.copy(source, target.slice(..256)?)?;
    rec.fill(target.slice(256..)?, 7u32)?;
    let commands = rec.finish()?;
    for kind in cx.kinds()?.into_iter().map(Some).chain([None]) {
        for _ in 0..4 {
            cx.device.trim()?;
            let buffer = match kind {
                Some(kind) => cx.device.allocate_in(kind, 512)?,
                None => import(&cx.device, vec![0; 128], &token)?,
            };
            let (source, words) = cx.random(64)?;
            cx.queue(0).submit(&commands).bind([&source, &buffer]).send()?.wait()?;
            assert_holds(&buffer, &[words, vec![7; 64]].concat());
        }
    }
    Ok(())
}

fn two_devices_interleave_on_one_thread(cx: &Cx) -> Outcome {
    let devices = [cx.device.clone(), cx.peer()?];
    let buffers = [devices[0].allocate(40)?, devices[1].allocate(40)?];
    let mut previous = devices[0].queue(0).barrier().send()?;
    for index in 0..20 {
        let (queue, rest) =
            (devices[index % 2].queue(0), buffers[index % 2].slice(index / 2 * 4..)?);
        previous = queue.fill(&rest, index as u32).after(&previous).send()?;
    }
    previous.wait()?;
    assert_holds(&buffers[0], &Vec::from_iter((0..20u32).step_by(2)));
    assert_holds(&buffers[1], &Vec::from_iter((1..20u32).step_by(2)));
    Ok(())
}

/// Each handle is dropped first once and last once, and each pair goes both ways round.
fn handles_drop_in_any_order_with_work_in_flight(cx: &Cx) -> Outcome {
    const HANDLES: usize = 7;
    for order in 0..2 * HANDLES {
        let (own, token) = (cx.reopen("queues=1")?, Arc::new(()));
        let (delay, executable) = (own.kernel("delay")?, own.executable()?);
        let (buffer, semaphore) = (import(&own.device, vec![1, 2], &token)?, Semaphore::new());
        let mut rec = own.record();
        let words = rec.place(&buffer);
        rec.slow_copy(&delay, &words.word(0)?, &words.word(1)?)?;
        let (built, queue) = (rec.build()?, own.queue(0));
        let done = built.on(&queue).signal(&semaphore, 1).send()?;
        let mut handles: [Box<dyn Any>; HANDLES] = [
            Box::new(own),
            Box::new(queue),
            Box::new((buffer, words)),
            Box::new(semaphore),
            Box::new(executable),
            Box::new(delay),
            Box::new(built),
        ];
        handles.rotate_left(order % HANDLES);
        if order >= HANDLES {
            handles.reverse();
            done.wait()?;
        }
        drop(handles);
        done.wait()?;
        eventually("the imported memory is released", || Arc::strong_count(&token) == 1);
    }
    Ok(())
}

fn a_command_buffer_and_its_buffer_drop_either_way_round(cx: &Cx) -> Outcome {
    for first in 0..2 {
        let (buffer, mut rec) = (cx.device.allocate(1 << 16)?, cx.record());
        let place = rec.place(&buffer);
        rec.fill(&place, 1u8)?;
        let built = rec.build()?;
        built.on(&cx.queue(0)).send()?.wait()?;
        let mut handles: Vec<Box<dyn Any>> = vec![Box::new(built), Box::new((buffer, place))];
        handles.remove(first);
        cx.device.trim()?;
        drop(handles);
        cx.device.trim()?;
        assert_eq!(cx.device.memory_stats(MemoryKind::Device).used, 0);
        let (buffer, words) = cx.random(16)?;
        assert_holds(&buffer, &words);
    }
    Ok(())
}

fn each_step_may_be_on_a_new_thread(cx: &Cx) -> Outcome {
    fn elsewhere<T: Send>(step: impl FnOnce() -> T + Send) -> T {
        thread::scope(|scope| scope.spawn(step).join().expect("the step does not panic"))
    }
    let own = elsewhere(|| cx.reopen("queues=1"))?;
    let mix = elsewhere(|| own.kernel("mix"))?;
    let ((input, a), (output, b)) = (elsewhere(|| own.random(9))?, elsewhere(|| own.random(9))?);
    let mut rec = own.record();
    let (x, y) = (rec.place(&input), rec.place(&output));
    elsewhere(|| rec.mix(&mix, &x, &y, 3))?;
    let built = elsewhere(|| rec.build())?;
    let done = elsewhere(|| built.on(&own.queue(0)).send())?;
    elsewhere(|| done.wait())?;
    elsewhere(|| assert_holds(&output, &mixed(&a, &b, 3)));
    elsewhere(|| drop((built, done)));
    elsewhere(|| drop((mix, input, output, x, y)));
    elsewhere(|| own.device.trim())?;
    elsewhere(|| drop(own));
    Ok(())
}

fn recording_goes_on_while_other_threads_use_the_device(cx: &Cx) -> Outcome {
    let ids = cx.kernel("ids")?;
    let kinds = cx.kinds()?;
    in_parallel(6, |thread| {
        for round in 0..6u32 {
            let buffer = cx.device.allocate_in(kinds[thread % kinds.len()], 4)?;
            let mut rec = cx.record();
            let word = rec.place(&buffer);
            rec.update(&word, &[round])?;
            for _ in 0..10 {
                // SAFETY: the buffer has a word for the one workgroup.
                unsafe { rec.dispatch(&ids, [1; 3], args![word]) }?;
            }
            rec.build()?.on(&cx.queue(thread)).send()?;
            assert_holds(&buffer, &[round + 10]);
            cx.device.trim()?;
        }
        Ok(())
    })
}
