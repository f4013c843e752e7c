//! Random programs, run on a device and by a model that does one thing at a time.

mod commands;
mod execute;
mod generate;
mod model;
mod program;
mod record;

use hal_core::{Buffer, Device, Executable, Queue, Result, ensure, error};

use crate::context::{difference, injected};

/// Runs the random program of `seed` on `device`, and compares every byte and every submission's
/// outcome with those of running it sequentially on the host.
///
/// A program has hundreds of commands over overlapping ranges, in command buffers that are replayed
/// with tables that may alias, on several queues, with variables, scratch memory, children, loops,
/// branches, allocas, waits sent before their signals, and injected failures whose bytes are then
/// read. Nothing tells a submission of those that it conflicts with. The device needs four queues,
/// which nothing else uses meanwhile. `kernels` must have
/// [`mix` and `delay`](crate#kernels), and may have `mix_packed`. A mismatch is an
/// [`Internal`](hal_core::ErrorKind::Internal) error that names the seed.
pub fn check_program(device: &Device, kernels: &Executable, seed: u64) -> Result<()> {
    ensure!(device.queue_count() >= 4, InvalidArgument, "random programs need four queues");
    check_program_on(&[0, 1, 2, 3].map(|index| device.queue(index)), kernels, seed)
}

/// The same on the first four of `queues`.
pub(crate) fn check_program_on(queues: &[Queue], kernels: &Executable, seed: u64) -> Result<()> {
    let program = generate::program(seed);
    let check = || {
        let (ran, expected) = (execute::run(queues, kernels, &program)?, model::run(&program));
        for (index, (outcome, expected)) in
            ran.outcomes.into_iter().zip(expected.outcomes).enumerate()
        {
            let step = &program.steps[index];
            let is_right = outcome == expected.ok_or_else(injected);
            ensure!(
                is_right,
                Internal,
                "step {index} differs from the model, with {outcome:?}: {step:?}"
            );
        }
        let mut buffers = ran.lasting.iter().zip(expected.memory.chunks(program::BUFFER_LEN));
        buffers.try_for_each(|(buffer, expected)| check_buffer(buffer, expected))
    };
    check().map_err(|error| error.context(format_args!("program {seed}")))
}

/// Reads each stretch of good bytes, and both ends of each stretch that holds an error.
fn check_buffer(buffer: &Buffer, expected: &[Option<u8>]) -> Result<()> {
    let mut start = 0;
    for stretch in expected.chunk_by(|a, b| a.is_some() == b.is_some()) {
        let (end, good) =
            (start + stretch.len(), Vec::from_iter(stretch.iter().copied().flatten()));
        let read = |range| buffer.slice(range)?.download::<u8>();
        let wrong = match good.is_empty() {
            true => difference(
                &[read(start..start + 1), read(end - 1..end)],
                &[Err(injected()), Err(injected())],
            ),
            false => read(start..end)
                .map_or_else(|error| Some(error.to_string()), |it| difference(&it, &good)),
        };
        if let Some(wrong) = wrong {
            return Err(error!(
                Internal,
                "memory differs from the model from byte {start} on: {wrong}"
            ));
        }
        start = end;
    }
    Ok(())
}
