//! The table of results.

use hal_core::DeviceInfo;
use serde_json::{Value, json};

use crate::measure::Times;

/// What a row must achieve against its baseline.
#[derive(Clone, Copy)]
pub(crate) enum Target {
    /// At most this many times the baseline's time.
    Within(f64),
    /// At least this many times faster.
    Faster(f64),
    /// For one, where the baseline is bound by the host and so varies with the machine.
    None,
}

/// Prints rows as they come, and keeps them.
pub(crate) struct Report {
    machine: Value,
    rows: Vec<Value>,
    figures: Vec<Value>,
}

impl Report {
    pub(crate) fn new(device: &DeviceInfo) -> Self {
        let cuda = device.properties["driver_version"];
        let cuda = format!("{}.{}", cuda / 1000, cuda % 1000 / 10);
        println!(
            "{}, CUDA {cuda} driver. Medians in µs, ± half the interquartile range.",
            device.name
        );
        Self {
            machine: json!({ "gpu": device.name, "cuda": cuda }),
            rows: Vec::new(),
            figures: Vec::new(),
        }
    }

    pub(crate) fn row(
        &mut self,
        work: &str,
        ours: Times,
        baseline: &str,
        theirs: Times,
        target: Target,
    ) {
        let ratio = ours.median / theirs.median;
        let (result, goal, met) = match target {
            Target::Within(most) => (format!("{ratio:.3}x"), format!("<= {most}x"), ratio <= most),
            Target::Faster(least) => (
                format!("{:.2}x faster", 1.0 / ratio),
                format!(">= {least}x"),
                1.0 / ratio >= least,
            ),
            Target::None => (format!("{ratio:.3}x"), String::new(), true),
        };
        let show =
            |times: Times| format!("{:.2} ±{:.2}", times.median, (times.high - times.low) / 2.0);
        let verdict = if met { "" } else { "MISSED" };
        println!(
            "{work:<44} {:>18}  {baseline:<28} {:>18} {result:>14} {goal:<8} {verdict}",
            show(ours),
            show(theirs)
        );
        let quartiles = |times: Times| [times.low, times.median, times.high];
        self.rows.push(json!({
            "work": work, "quartiles_us": quartiles(ours),
            "baseline": baseline, "baseline_quartiles_us": quartiles(theirs),
            "ratio": ratio, "target": goal, "met": met,
        }));
    }

    /// A figure with no baseline.
    pub(crate) fn figure(&mut self, name: &str, value: f64, unit: &str) {
        println!("{name:<44} {value:>18.2}  {unit}");
        self.figures.push(json!({ "name": name, "value": value, "unit": unit }));
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.rows.is_empty() && self.figures.is_empty()
    }

    pub(crate) fn missed(&self) -> usize {
        self.rows.iter().filter(|row| row["met"] == false).count()
    }

    pub(crate) fn json(&self) -> Value {
        json!({ "machine": self.machine, "rows": self.rows, "figures": self.figures })
    }
}
