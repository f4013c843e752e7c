//! Random programs, run on a device and by a model that does one thing at a time.

mod commands;
mod execute;
mod generate;
mod model;
mod program;
mod record;

use hal_core::{Device, Executable, Queue, Result, ensure, error};

use crate::context::{difference, injected};

/// Runs the random program of `seed` on `device`, and compares every byte and every submission's
/// outcome with those of running it sequentially on the host.
///
/// A program has hundreds of commands over overlapping ranges, in command buffers that are replayed
/// with tables that may alias, on several queues, with variables, scratch memory, children, loops,
/// branches, allocas, waits sent before their signals, and injected failures. `kernels` must have
/// [`mix` and `delay`](crate#kernels), and may have `mix_packed`. A mismatch is an
/// [`Internal`](hal_core::ErrorKind::Internal) error that names the seed.
pub fn check_program(device: &Device, kernels: &Executable, seed: u64) -> Result<()> {
    check_program_on(&[0, 1, 2, 3].map(|index| device.queue(index)), kernels, seed)
}

/// The same on up to the first four of `queues`.
pub(crate) fn check_program_on(queues: &[Queue], kernels: &Executable, seed: u64) -> Result<()> {
    let program = generate::program(seed);
    let check = || {
        let (outcomes, memory) = execute::run(queues, kernels, &program)?;
        for (index, (step, outcome)) in program.steps.iter().zip(outcomes).enumerate() {
            let expected = if step.fails { Err(injected()) } else { Ok(()) };
            ensure!(outcome == expected, Internal, "step {index} gave {outcome:?}: {step:?}");
        }
        let wrong = difference(&memory, &model::run(&program));
        wrong
            .map_or(Ok(()), |wrong| Err(error!(Internal, "memory differs from the model: {wrong}")))
    };
    check().map_err(|error| error.context(format_args!("program {seed}")))
}
