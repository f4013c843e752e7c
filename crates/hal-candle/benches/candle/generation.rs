//! Greedy generation with SmolLM2-135M's shapes, in `bf16`. The host reads each token.

use anyhow::Result;
use candle_core::{DType, Device, Tensor};
use candle_transformers::models::llama::{Cache, Llama};
use models::llama::{self, Step};
use models::random_weights;

use crate::measure::take_turns;
use crate::report::{Report, Target};
use crate::tuned::{Tuned, time_on};

const TOKENS: usize = 48;
/// A fixed-shape step attends to all of its cache, however little is used.
const CAPACITY: usize = 512;

pub(crate) fn tokens(device: &Device, report: &mut Report) -> Result<()> {
    let config = llama::parse(&llama::smollm2_config())?;
    let step = Step::load(&random_weights(DType::BF16, device), &config, CAPACITY)?;
    let zero = Tensor::new(&[0u32], device)?;
    let options = hal_candle::Options::new().state(step.cache());
    let mut next = options.record(device, [&zero; 2], move |[token, at]| step.next(token, at))?;
    next.check([&zero; 2])?;
    let mut replayed = || {
        time_on(device, || {
            generate(device, |token, at| next.call([token, &Tensor::new(&[at], device)?]))
        })
    };

    let tuned = Tuned::new()?;
    let device = &tuned.device;
    let weights = random_weights(DType::BF16, device);
    let step = Step::load(&weights, &config, CAPACITY)?;
    let mut eager = || {
        tuned.time(|| generate(device, |token, at| step.next(token, &Tensor::new(&[at], device)?)))
    };
    let model = Llama::load(weights, &config)?;
    let mut stock = || {
        let mut cache = Cache::new(true, DType::BF16, &config, device)?;
        tuned.time(|| {
            generate(device, |token, at| {
                model.forward(&token.unsqueeze(0)?, at as usize, &mut cache)?.argmax(1)
            })
        })
    };

    // The first turn warms up, and is above the upper quartile.
    let times = take_turns(5, &mut [&mut replayed, &mut eager, &mut stock])?;
    let [replayed, eager, stock] = times.map(|times| times.per(TOKENS));
    report.row("Llama, a token", replayed, "tuned stock Llama", stock, Target::Faster(4.));
    report.row("Llama, a token", replayed, "the same step, tuned eager", eager, Target::None);
    report.figure("Llama, replayed", 1e6 / replayed.median, "tokens a second");
    Ok(())
}

fn generate(
    device: &Device,
    next: impl FnMut(&Tensor, u32) -> candle_core::Result<Tensor>,
) -> Result<Vec<u32>> {
    Ok(llama::generate(&[1], CAPACITY, device, next)?.take(TOKENS).collect::<Result<_, _>>()?)
}
