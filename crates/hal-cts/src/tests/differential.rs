//! [Random programs](crate::check_program) against a sequential model.

use hal_core::{Priority, QueueOptions};

use crate::context::{Cx, Outcome, in_parallel, setting};
use crate::differential::check_program_on;

tests! {
    once: [random_programs_match_the_model],
    each_style: [],
}

fn random_programs_match_the_model(cx: &Cx) -> Outcome {
    let threads = setting("HAL_CTS_THREADS", 3).max(1) as usize;
    let first = setting("HAL_CTS_SEED", 0);
    let count = setting("HAL_CTS_PROGRAMS", 150);
    cx.kernel("mix")?;
    cx.kernel("delay")?;
    let mut queues = Vec::from([0, 1, 2, 3].map(|index| cx.queue(index)));
    let features = cx.device.info().features;
    if features.queue_priorities {
        queues.push(cx.device.new_queue(QueueOptions::new().with_priority(Priority::High))?);
    }
    if features.queue_partitions {
        queues.push(cx.device.new_queue(QueueOptions::new().with_compute_units(1))?);
    }
    // Threads share the device, so that programs also disturb each other's timing and pools.
    let kernels = cx.executable()?;
    Ok(in_parallel(threads, |thread| {
        let mut seeds = (first..first + count).skip(thread).step_by(threads);
        seeds.try_for_each(|seed| {
            let mut queues = queues.clone();
            fastrand::Rng::with_seed(seed).shuffle(&mut queues);
            check_program_on(&queues, &kernels, seed)
        })
    })?)
}
