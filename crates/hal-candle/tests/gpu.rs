//! On the GPU that `HAL_TEST_DEVICE` names: all that the CPU runs, and what only deferring can
//! get wrong. Without a GPU, the tests are ignored.

mod gpu {
    pub(crate) mod bounds;
    pub(crate) mod families;
    pub(crate) mod libraries;
    pub(crate) mod sharing;
    pub(crate) mod threads;
}
mod suite;

use candle_core::Device;
use libtest_mimic::{Arguments, Completion, Trial};

fn main() -> std::process::ExitCode {
    // Tracing and the GPU's memory belong to the process, and counters depend on other threads.
    let arguments = Arguments { test_threads: Some(1), ..Arguments::from_args() };
    use gpu::*;
    let lists = [families::TESTS, libraries::TESTS, threads::TESTS, sharing::TESTS, bounds::TESTS];
    let tests = suite::tests().chain(lists.into_iter().flatten());
    let trials = tests.map(|test| {
        Trial::ignorable_test(test.name(), || {
            if cuda_hal::driver().devices().unwrap_or_default().is_empty() {
                return Ok(Completion::ignored_with("there is no GPU"));
            }
            test.run(&Device::new_cuda(ordinal()?)?).map(|()| Completion::Completed)
        })
    });
    libtest_mimic::run(&arguments, trials.collect()).exit_code()
}

fn ordinal() -> anyhow::Result<usize> {
    let uri = std::env::var("HAL_TEST_DEVICE").unwrap_or("cuda".into());
    Ok(cuda_hal::open(&uri)?.info().ordinal)
}
