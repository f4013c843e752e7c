//! How compute-sanitizer is run, and the tests that it cannot judge.

use super::plan::Phase;

pub(super) const LAUNCHER: &str = "compute-sanitizer --report-api-errors no --error-exitcode 86";
pub(super) const LEAK_CHECK: [&str; 2] = ["--leak-check", "full"];

/// Parts of the names of tests that time or count much work.
const MEASURING: &[&str] = &["a_known_duration", "two_hundred_thousand_zones", "long_running"];

/// Why `test` does not run under it, if it does not.
pub(super) fn exemption(phase: Phase, test: &str) -> Option<&'static str> {
    if phase == Phase::Faults {
        Some("it faults on purpose, which the sanitizer would report")
    } else if phase == Phase::Collectives {
        Some("ranks that share a GPU are not run under the sanitizer")
    } else if phase == Phase::Soak || MEASURING.iter().any(|part| test.contains(part)) {
        Some("it would measure the sanitizer")
    } else if test.contains("with_python") {
        Some("the sanitizer would report the memory that Python's libraries keep")
    } else if test.contains("closes_during_a_capture") {
        Some("under the sanitizer, unloading a module breaks another thread's capture")
    } else {
        None
    }
}
