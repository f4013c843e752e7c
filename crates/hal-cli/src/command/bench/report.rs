//! What `hal bench` prints.

use std::time::Duration;

use anyhow::Result;
use serde_json::json;

use crate::terminal::{count, say};

pub(super) struct Report<'a> {
    pub(super) function: &'a str,
    pub(super) device: &'a str,
    pub(super) concurrency: usize,
    /// There is at least one.
    pub(super) repetitions: Vec<Repetition>,
}

pub(super) struct Repetition {
    pub(super) elapsed: Duration,
    /// The latencies of every caller's calls. There is at least one.
    pub(super) latencies: Vec<Duration>,
}

impl Repetition {
    fn calls_per_second(&self) -> f64 {
        self.latencies.len() as f64 / self.elapsed.as_secs_f64()
    }

    fn percentiles(&self) -> [(&'static str, Duration); 5] {
        let mut sorted = self.latencies.clone();
        sorted.sort_unstable();
        [("min", 0), ("p50", 50), ("p90", 90), ("p99", 99), ("max", 100)]
            .map(|(name, percent)| (name, percentile(&sorted, percent)))
    }

    fn json(&self) -> serde_json::Value {
        let micros = self.percentiles().map(|(name, time)| (name, time.as_nanos() as f64 / 1e3));
        json!({
            "calls": self.latencies.len(),
            "seconds": self.elapsed.as_secs_f64(),
            "calls_per_second": self.calls_per_second(),
            "latency_us": serde_json::Value::from_iter(micros),
        })
    }
}

impl Report<'_> {
    pub(super) fn print(&self) -> Result<()> {
        let Self { function, device, .. } = self;
        let total = self.total();
        let calls = count(total.latencies.len(), "call");
        let callers = count(self.concurrency, "caller");
        say!("{function} on {device}: {calls} from {callers} in {:.2?}", total.elapsed)?;
        let percentiles = total.percentiles().map(|(name, time)| format!("{name} {time:.2?}"));
        say!("latency     {}", percentiles.join("  "))?;
        say!("throughput  {:.1} calls/s", total.calls_per_second())?;
        let rates = self.rates();
        if let Some(deviation) = standard_deviation(&rates) {
            let least = rates.iter().copied().fold(f64::INFINITY, f64::min);
            let most = rates.iter().copied().fold(0.0, f64::max);
            say!(
                "spread      {least:.1} to {most:.1} calls/s over {} repetitions, standard \
                 deviation {deviation:.1}",
                rates.len()
            )?;
        }
        Ok(())
    }

    pub(super) fn print_json(&self) -> Result<()> {
        let mut report = self.total().json();
        report["function"] = self.function.into();
        report["device"] = self.device.into();
        report["concurrency"] = self.concurrency.into();
        report["repetitions"] = self.repetitions.iter().map(Repetition::json).collect();
        report["calls_per_second_stddev"] = standard_deviation(&self.rates()).into();
        Ok(say!("{report}")?)
    }

    /// All the repetitions as one.
    fn total(&self) -> Repetition {
        Repetition {
            elapsed: self.repetitions.iter().map(|it| it.elapsed).sum(),
            latencies: self.repetitions.iter().flat_map(|it| &it.latencies).copied().collect(),
        }
    }

    fn rates(&self) -> Vec<f64> {
        self.repetitions.iter().map(Repetition::calls_per_second).collect()
    }
}

/// The smallest of the `sorted` samples that at least `percent` of them do not exceed.
fn percentile(sorted: &[Duration], percent: usize) -> Duration {
    sorted[(sorted.len() * percent).div_ceil(100).saturating_sub(1)]
}

/// The sample standard deviation, which needs at least two values.
fn standard_deviation(values: &[f64]) -> Option<f64> {
    let count = values.len() as f64;
    let mean = values.iter().sum::<f64>() / count;
    let squares: f64 = values.iter().map(|value| (value - mean).powi(2)).sum();
    (values.len() > 1).then(|| (squares / (count - 1.0)).sqrt())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn percentiles_are_nearest_ranks() {
        let samples: Vec<_> = (1..=10).map(Duration::from_secs).collect();
        let seconds = [0, 50, 90, 99, 100].map(|percent| percentile(&samples, percent).as_secs());
        assert_eq!(seconds, [1, 5, 9, 10, 10]);
    }

    #[test]
    fn the_deviation_is_a_samples() {
        assert_eq!(standard_deviation(&[2.0, 5.0, 8.0]), Some(3.0));
        assert_eq!(standard_deviation(&[2.0]), None);
    }
}
