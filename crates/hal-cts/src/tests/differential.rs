//! [Random programs](crate::check_program) against a sequential model.

use hal_core::{Priority, QueueOptions};

use crate::context::{Cx, Outcome, in_parallel, setting};
use crate::differential::check_program_on;

tests! {
    once: [random_programs_match_the_model],
    each_style: [],
}

fn random_programs_match_the_model(cx: &Cx) -> Outcome {
    let threads = setting("HAL_CTS_THREADS", 3).clamp(1, 16) as usize;
    let first = setting("HAL_CTS_SEED", 0);
    let count = setting("HAL_CTS_PROGRAMS", 150);
    cx.kernel("mix")?;
    cx.kernel("delay")?;
    // Threads share the device, so that programs also disturb each other's timing and pools. They
    // have queues of their own, since work that waits for a signal delays the rest of its queue.
    let cx = &cx.reopen(&format!("queues={}", 4 * threads))?;
    let queues_of = |thread| (4 * thread..4 * thread + 4).map(|index| cx.queue(index)).collect();
    let mut queues: Vec<Vec<_>> = (0..threads).map(queues_of).collect();
    let features = cx.device.info().features;
    if features.queue_priorities {
        queues[0].push(cx.device.new_queue(QueueOptions::new().with_priority(Priority::High))?);
    }
    if features.queue_partitions {
        queues[threads - 1].push(cx.device.new_queue(QueueOptions::new().with_compute_units(1))?);
    }
    let kernels = cx.executable()?;
    Ok(in_parallel(threads, |thread| {
        let mut seeds = (first..first + count).skip(thread).step_by(threads);
        seeds.try_for_each(|seed| {
            let mut queues = queues[thread].clone();
            fastrand::Rng::with_seed(seed).shuffle(&mut queues);
            check_program_on(&queues, &kernels, seed)
        })
    })?)
}
