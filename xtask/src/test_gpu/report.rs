//! The table of results, and why tests failed or were skipped.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Result, ensure};

use super::job::{Job, Outcome, Run};

/// How many lines of a failed job's output and of its failures are shown, and how many tests for
/// each reason.
const SHOWN_LINES: usize = 40;
const SHOWN_TESTS: usize = 12;

#[derive(Default)]
pub(super) struct Report {
    /// Passed, failed and skipped, by binary, device and kind of binding.
    rows: BTreeMap<(String, String, &'static str), [usize; 3]>,
    /// For each way of not passing, the tests and their devices.
    reasons: BTreeMap<Outcome, BTreeMap<String, Vec<String>>>,
    times: Vec<(Duration, String)>,
}

impl Report {
    /// Counts a job's results. If any failed, its output is printed now.
    pub(super) fn add(&mut self, job: &Job, run: Run) {
        let Job { binary, device, .. } = job;
        if run.results.iter().any(|(_, outcome, _)| matches!(outcome, Outcome::Failed(_))) {
            for (what, text) in [("output", &run.output), ("failures", &run.failures)] {
                let lines: Vec<_> = text.lines().filter(|line| !line.is_empty()).collect();
                println!("---- {binary} {device}: {} lines of {what} ----", lines.len());
                lines.iter().take(SHOWN_LINES).for_each(|line| println!("{line}"));
            }
        }
        for (test, outcome, time) in run.results {
            let is_style = |style: &&str| test.contains(&format!("::{style}_"));
            let bindings = ["direct", "table"].into_iter().find(is_style).unwrap_or("-");
            let row = self.rows.entry((binary.clone(), device.clone(), bindings)).or_default();
            row[match outcome {
                Outcome::Passed => 0,
                Outcome::Failed(_) => 1,
                Outcome::Skipped(_) => 2,
            }] += 1;
            self.times.push((time, format!("{binary} {device} {test}")));
            let tests = self.reasons.entry(outcome).or_default();
            tests.entry(format!("{binary} {test}")).or_default().push(device.clone());
        }
    }

    /// Prints everything, and fails if any test did.
    pub(super) fn finish(mut self, time: Duration) -> Result<()> {
        println!("\n{:<18}{:<33}{:<9} passed failed skipped", "binary", "device", "bindings");
        for ((binary, device, bindings), [passed, failed, skipped]) in &self.rows {
            println!("{binary:<18}{device:<33}{bindings:<9} {passed:>6} {failed:>6} {skipped:>7}");
        }
        println!("\nslowest:");
        self.times.sort();
        for (time, test) in self.times.iter().rev().take(5) {
            println!("    {:5.1} s {test}", time.as_secs_f32());
        }
        for (outcome, tests) in self.reasons.iter().rev() {
            match outcome {
                Outcome::Passed => continue,
                Outcome::Failed(reason) => println!("\nFAILED, {reason}:"),
                Outcome::Skipped(reason) => println!("\nskipped, {reason}:"),
            }
            for (test, devices) in tests.iter().take(SHOWN_TESTS) {
                match &devices[..] {
                    [device] => println!("    {test} on {device}"),
                    _ => println!("    {test} in {} configurations", devices.len()),
                }
            }
            if tests.len() > SHOWN_TESTS {
                println!("    and {} more", tests.len() - SHOWN_TESTS);
            }
        }
        let total = |column: usize| self.rows.values().map(|row| row[column]).sum::<usize>();
        let [passed, failed, skipped] = [0, 1, 2].map(total);
        let seconds = time.as_secs_f32();
        println!("\n{passed} passed, {failed} failed, {skipped} skipped in {seconds:.1} s");
        ensure!(failed == 0, "{failed} tests failed");
        Ok(())
    }
}
