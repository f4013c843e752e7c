//! Loading onto the GPU that `HAL_TEST_DEVICE` names. Without one, the tests are ignored.

mod suite;

fn main() -> std::process::ExitCode {
    let uri = || std::env::var("HAL_TEST_DEVICE").unwrap_or("cuda".into());
    let gpus = cuda_hal::driver().devices().unwrap_or_default();
    suite::run((!gpus.is_empty()).then_some(move || cuda_hal::open(&uri())))
}
