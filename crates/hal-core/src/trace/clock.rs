//! Placing a device's timestamps on the host's clock.
//!
//! Work starts after it is issued and ends before it is seen to, so every traced submission bounds
//! the offset between the clocks from both sides. Keeping the offset within the newest bounds
//! follows any drift for as long as the program runs, and costs no work on the device.

use std::ops::RangeInclusive;
use std::time::{Duration, Instant};

use crate::util::sync::Mutex;

pub(crate) struct Clock {
    epoch: Instant,
    /// Host nanoseconds since `epoch`, less device nanoseconds.
    offset: Mutex<Option<i128>>,
}

impl Default for Clock {
    fn default() -> Self {
        Self { epoch: Instant::now(), offset: Mutex::default() }
    }
}

impl Clock {
    /// Learns that the device's `ticks` lay within the host's `bounds`, and returns a converter.
    pub(super) fn align(
        &self,
        ticks: RangeInclusive<u64>,
        bounds: RangeInclusive<Instant>,
    ) -> impl Fn(u64) -> Instant + use<> {
        let epoch = self.epoch;
        let offset_at = |host: &Instant, device: &u64| {
            host.saturating_duration_since(epoch).as_nanos() as i128 - i128::from(*device)
        };
        let lowest = offset_at(bounds.start(), ticks.start());
        let highest = offset_at(bounds.end(), ticks.end());
        // Starting from below, better bounds only move later zones later, so none overtakes
        // another. From above, submissions that are retired together would all seem to end at that
        // moment.
        let mut known = self.offset.lock();
        let offset = known.map_or(lowest, |known| known.max(lowest)).min(highest);
        *known = Some(offset);
        move |tick| {
            epoch + Duration::from_nanos(u64::try_from(i128::from(tick) + offset).unwrap_or(0))
        }
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;

    #[test]
    fn submissions_that_are_retired_together_keep_their_spacing() {
        let clock = Clock::default();
        let bounds = clock.epoch..=clock.epoch + Duration::from_secs(1);
        let starts = [5000, 6000, 9000].map(|at| clock.align(at..=at + 1000, bounds.clone())(at));
        assert_eq!(starts.map(|start| (start - clock.epoch).as_nanos()), [0, 1000, 4000]);
    }

    #[test]
    fn stays_within_the_bounds_through_ten_hours_of_drift() {
        for parts_per_million in [-50.0, 0.0, 50.0] {
            let clock = Clock::default();
            let device = |host: Duration| {
                (host.as_nanos() as f64 * (1.0 + parts_per_million / 1e6)) as u64 + (1 << 60)
            };
            for second in 1..36_000 {
                let start = Duration::from_secs(second);
                let end = start + Duration::from_micros(100);
                let slack = Duration::from_micros(5);
                let bounds = clock.epoch + start - slack..=clock.epoch + end + slack;
                let convert = clock.align(device(start)..=device(end), bounds);
                let error = (convert(device(start)) - clock.epoch).abs_diff(start);
                assert!(error < Duration::from_micros(6), "{error:?} off at second {second}");
            }
        }
    }
}
