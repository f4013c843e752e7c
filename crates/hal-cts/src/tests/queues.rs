//! Queues with a priority, and queues on a partition.

use hal_core::ErrorKind::{InvalidArgument, ResourceExhausted};
use hal_core::{Priority, Queue, QueueOptions, Semaphore};

use crate::context::{Cx, Outcome, assert_holds, assert_refused, mixed};

tests! {
    once: [partitions_share_out_the_compute_units, added_queues_are_independent_and_limited],
    each_style: [work_moves_between_a_priority_and_the_rest, work_moves_between_a_partition_and_the_rest],
}

fn partition(cx: &Cx, count: u32) -> Outcome<Queue> {
    let options = QueueOptions::new().with_compute_units(count);
    let has_feature = cx.device.info().features.queue_partitions;
    cx.require(has_feature, "queue_partitions", || cx.device.new_queue(options))?;
    Ok(cx.device.new_queue(options)?)
}

fn partitions_share_out_the_compute_units(cx: &Cx) -> Outcome {
    let all = cx.device.info().compute_units;
    assert_eq!(cx.queue(0).compute_units(), all);
    let first = partition(cx, 1)?;
    let left = all - first.compute_units();
    let ask = |count| cx.device.new_queue(QueueOptions::new().with_compute_units(count));
    assert_refused(ask(0), InvalidArgument, &["empty"]);
    assert_refused(ask(left + 1), ResourceExhausted, &[&format!("{left} are outside")]);
    if left > 0 {
        assert_eq!(ask(left)?.compute_units(), left);
    }
    assert_refused(ask(1), ResourceExhausted, &[" 0 are outside"]);
    Ok(())
}

fn added_queues_are_independent_and_limited(cx: &Cx) -> Outcome {
    let count = cx.device.queue_count();
    let add = || cx.device.new_queue(QueueOptions::new());
    let queues = (0..64).map(|_| add()).collect::<Result<Vec<_>, _>>()?;
    assert_refused(add(), ResourceExhausted, &["64"]);
    assert!(queues.iter().map(Queue::index).eq(count + 1..=count + 64));
    assert_eq!(cx.device.queue_count(), count);

    let gate = Semaphore::new();
    let held = queues[0].barrier().after(&gate.at(1)).send()?;
    queues[63].barrier().signal(&gate, 1).send()?;
    Ok(held.wait()?)
}

fn work_moves_between_a_priority_and_the_rest(cx: &Cx) -> Outcome {
    let options = QueueOptions::new().with_priority(Priority::High);
    let has_feature = cx.device.info().features.queue_priorities;
    cx.require(has_feature, "queue_priorities", || cx.device.new_queue(options))?;
    take_turns(cx, &cx.device.new_queue(options)?)
}

fn work_moves_between_a_partition_and_the_rest(cx: &Cx) -> Outcome {
    take_turns(cx, &partition(cx, 1)?)
}

/// Runs one command buffer, with independent branches, on `queue` and on an ordinary one in turn.
fn take_turns(cx: &Cx, queue: &Queue) -> Outcome {
    let mix = cx.kernel("mix")?;
    let (a, a_words) = cx.random(1000)?;
    let sums = [cx.random(1000)?, cx.random(1000)?, cx.random(1000)?];
    let (scratch, ready) = queue.alloca(4000).send()?;
    let mut rec = cx.record();
    let (source, copy) = (rec.place(&a), rec.place(&scratch));
    rec.fill(&copy, 0u32)?;
    rec.copy(&source, &copy)?;
    for (sum, _) in &sums {
        let sum = rec.place(sum);
        rec.mix(&mix, &copy, &sum, 3)?;
    }
    let commands = rec.build()?;
    let mut last = ready;
    for queue in [queue, &cx.queue(0)].into_iter().cycle().take(6) {
        last = commands.on(queue).after(&last).send()?;
    }
    last.wait()?;
    for (sum, words) in sums {
        assert_holds(&sum, &(0..6).fold(words, |sum, _| mixed(&a_words, &sum, 3)));
    }
    Ok(())
}
