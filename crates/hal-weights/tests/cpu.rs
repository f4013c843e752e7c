//! Loading onto cpu-hal.

mod suite;

fn main() -> std::process::ExitCode {
    suite::run(Some(|| cpu_hal::open("cpu")))
}
