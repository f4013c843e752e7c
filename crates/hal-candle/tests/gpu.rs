//! On the GPU that `HAL_TEST_DEVICE` names: all that the CPU runs, and what only replays can get
//! wrong. Without a GPU, the tests are ignored.

mod gpu {
    pub(crate) mod sharing;
    pub(crate) mod traps;
}
mod suite;

use candle_core::Device;
use libtest_mimic::{Arguments, Completion, Trial};

fn main() -> std::process::ExitCode {
    // Opening a device may synchronize the GPU, which would end another test's capture.
    let arguments = Arguments { test_threads: Some(1), ..Arguments::from_args() };
    let tests = suite::tests().chain(gpu::traps::TESTS).chain(gpu::sharing::TESTS);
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
