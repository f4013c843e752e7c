//! Whole forward passes of stock models, each timed to its end on the GPU.

use anyhow::Result;
use candle_core::{DType, Device, Tensor};
use candle_transformers::models::bert::BertModel;
use candle_transformers::models::stable_diffusion::unet_2d::UNet2DConditionModel;
use candle_transformers::models::t5::{Config, T5EncoderModel};
use hal_candle::Graphs;
use models::{Runner, bert, random_ids, random_weights};

use crate::limit::RawGraph;
use crate::measure::{compare, take_turns};
use crate::report::{Report, Target};
use crate::{ensure_same_bits, t5, time_on};

const TOKENS: usize = 128;
const EAGER: &str = "the same model, eager";

trait Forward: Fn() -> candle_core::Result<Tensor> {}
impl<F: Fn() -> candle_core::Result<Tensor>> Forward for F {}

pub(crate) fn bert_sentence(device: &Device, report: &mut Report) -> Result<()> {
    let model = minilm(device)?;
    let forward = bert_on(&model, (1, TOKENS))?;
    beside_the_limit("BERT, 1x128", &forward, &RawGraph::capture(&forward)?, device, report)
}

pub(crate) fn t5_sentence(device: &Device, report: &mut Report) -> Result<()> {
    let (config, weights) = (Config::default(), random_weights(DType::F32, device));
    let ids = random_ids(1, (1, TOKENS), device)?;
    let limit = t5::Encoder::load(&weights, &config, TOKENS)?;
    let limit = RawGraph::capture(|| limit.forward(&ids))?;
    let model = std::cell::RefCell::new(T5EncoderModel::load(weights, &config)?);
    let forward = || model.borrow_mut().forward(&ids);
    beside_the_limit("T5's encoder, 1x128", forward, &limit, device, report)
}

pub(crate) fn bert_batch(device: &Device, report: &mut Report) -> Result<()> {
    beside_eager("BERT, 32x128", 30, bert_on(&minilm(device)?, (32, TOKENS))?, device, report)
}

/// With the shapes of Stable Diffusion 1.5, for two images of 512 by 512, in `f16`.
pub(crate) fn unet(device: &Device, report: &mut Report) -> Result<()> {
    let weights = random_weights(DType::F16, device);
    let latents = weights.get((2, 4, 64, 64), "latents")?;
    let text = weights.get((2, 77, 1280), "text")?;
    let model = UNet2DConditionModel::new(weights, 4, 4, false, Default::default())?;
    beside_eager("a UNet's step", 5, || model.forward(&latents, 500., &text), device, report)
}

/// BERT on sentences whose lengths neither contender, nor cuBLAS, has seen.
pub(crate) fn new_shapes(device: &Device, report: &mut Report) -> Result<()> {
    const CALLS: usize = 8;
    let model = minilm(device)?;
    let mut lengths: Vec<_> = (8..256).filter(|&len| len != TOKENS).collect();
    fastrand::Rng::with_seed(1).shuffle(&mut lengths);
    let lengths = std::cell::RefCell::new(lengths.into_iter());
    let calls = |runner: &mut Runner| {
        let call = |len| {
            let forward = bert_on(&model, (1, len))?;
            time_on(device, || Ok(runner.run(forward)?))
        };
        lengths.borrow_mut().by_ref().take(CALLS).map(call).sum()
    };
    let mut graphs = Runner::deferred(device)?;
    graphs.run(bert_on(&model, (1, TOKENS))?)?;
    let mut eager = Runner::EAGER;
    let times = take_turns(15, &mut [&mut || calls(&mut graphs), &mut || calls(&mut eager)])?;
    let [ours, eager] = times.map(|times| times.per(CALLS));
    report.row("BERT, a length never seen", ours, EAGER, eager, Target::Within(1.3));

    let forward = bert_on(&model, (1, TOKENS))?;
    let mut first_call = || {
        let mut graphs = Graphs::new(device)?;
        time_on(device, || Ok(graphs.run(&forward)?))
    };
    let [ours, eager] = compare(5, [&mut first_call, &mut || time_on(device, || Ok(forward()?))])?;
    report.row("BERT, a call that builds every graph", ours, EAGER, eager, Target::Within(1.3));
    Ok(())
}

fn minilm(device: &Device) -> Result<BertModel> {
    let config = serde_json::from_value(bert::minilm_config())?;
    Ok(BertModel::load(random_weights(DType::F32, device), &config)?)
}

fn bert_on(model: &BertModel, shape: (usize, usize)) -> Result<impl Forward> {
    let ids = random_ids(1, shape, &model.device)?;
    let (types, mask) = (ids.zeros_like()?, ids.ones_like()?);
    Ok(move || model.forward(&ids, &types, Some(&mask)))
}

fn beside_the_limit(
    work: &str,
    forward: impl Forward,
    limit: &RawGraph<'_>,
    device: &Device,
    report: &mut Report,
) -> Result<()> {
    let mut graphs = Graphs::new(device)?;
    let mut ours = || time_on(device, || Ok(graphs.run(&forward)?));
    let mut eager = || time_on(device, || Ok(forward()?));
    let [ours, eager, raw] =
        compare(100, [&mut ours, &mut eager, &mut || time_on(device, || limit.launch())])?;
    ensure_same_bits(&graphs.run(&forward)?, &forward()?)?;
    ensure_same_bits(limit.launch()?, &forward()?)?;
    report.row(work, ours, "one raw graph", raw, Target::Within(1.05));
    report.row(work, ours, EAGER, eager, Target::None);
    Ok(())
}

fn beside_eager(
    work: &str,
    turns: usize,
    forward: impl Forward,
    device: &Device,
    report: &mut Report,
) -> Result<()> {
    let mut graphs = Graphs::new(device)?;
    let mut ours = || time_on(device, || Ok(graphs.run(&forward)?));
    let [ours, eager] = compare(turns, [&mut ours, &mut || time_on(device, || Ok(forward()?))])?;
    ensure_same_bits(&graphs.run(&forward)?, &forward()?)?;
    report.row(work, ours, EAGER, eager, Target::Within(1.02));
    Ok(())
}
