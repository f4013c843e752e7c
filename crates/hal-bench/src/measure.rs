//! Timing contenders in turns, so that drift in the machine touches them alike.

use std::time::{Duration, Instant};

use anyhow::Result;

/// Untimed turns before the timed ones.
const WARM_UP: usize = 3;

/// The quartiles of one contender's times, in microseconds.
#[derive(Clone, Copy)]
pub(crate) struct Times {
    pub(crate) low: f64,
    pub(crate) median: f64,
    pub(crate) high: f64,
}

impl Times {
    fn of(mut samples: Vec<f64>) -> Self {
        samples.sort_by(f64::total_cmp);
        let [low, median, high] = [1, 2, 3].map(|quarter| samples[samples.len() * quarter / 4]);
        Self { low, median, high }
    }

    /// The times of one of `count` equal parts.
    pub(crate) fn per(self, count: usize) -> Self {
        let [low, median, high] =
            [self.low, self.median, self.high].map(|time| time / count as f64);
        Self { low, median, high }
    }
}

/// Runs each contender [`total(turns)`](total) times. A contender [times](time) itself, so that it
/// can leave its preparation out.
pub(crate) fn compare<const N: usize>(
    turns: usize,
    mut contenders: [Contender<'_>; N],
) -> Result<[Times; N]> {
    take_turns(WARM_UP, &mut contenders)?;
    take_turns(turns, &mut contenders)
}

/// Runs each contender just `turns` times: for processes, which warm themselves up.
///
/// The first round is in the order given. Later ones vary it, since a contender's time depends on
/// the caches and clocks that the one before it leaves.
pub(crate) fn take_turns<const N: usize>(
    turns: usize,
    contenders: &mut [Contender<'_>; N],
) -> Result<[Times; N]> {
    let mut samples = [const { Vec::new() }; N];
    for index in (0..turns).flat_map(order::<N>) {
        samples[index].push(contenders[index]()?.as_secs_f64() * 1e6);
    }
    Ok(samples.map(Times::of))
}

/// Who runs when in `round`. Rotating alone would leave each behind the same neighbour, so every
/// other full rotation goes backwards.
fn order<const N: usize>(round: usize) -> [usize; N] {
    let mut order = std::array::from_fn(|place| (round + place) % N);
    if round / N % 2 == 1 {
        order.reverse();
    }
    order
}

type Contender<'a> = &'a mut dyn FnMut() -> Result<Duration>;

pub(crate) const fn total(turns: usize) -> usize {
    WARM_UP + turns
}

pub(crate) fn time(work: impl FnOnce() -> Result<()>) -> Result<Duration> {
    let start = Instant::now();
    work().map(|()| start.elapsed())
}

#[cfg(test)]
mod tests {
    #[test]
    fn every_contender_takes_every_place_and_follows_both_neighbours() {
        let rounds: Vec<[usize; 3]> = (0..6).map(super::order).collect();
        assert_eq!(rounds, [[0, 1, 2], [1, 2, 0], [2, 0, 1], [2, 1, 0], [0, 2, 1], [1, 0, 2]]);
    }
}
