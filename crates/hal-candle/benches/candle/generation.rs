//! Greedy generation with stock models. The host reads each token before the next.

use std::time::Duration;

use anyhow::{Result, ensure};
use candle_core::{DType, Device};
use models::language::{Model, Sizes};
use models::{Runner, random_ids, random_weights};

use crate::limit::RawGraph;
use crate::measure::{take_turns, time};
use crate::pytorch::PyTorch;
use crate::report::{Report, Target};

/// A turn has a prompt of this many tokens, generates as many, and then times as many.
const TOKENS: usize = 64;
/// The limit is the mean of this many graphs, since cuBLAS picks its kernels by the context's length.
const LENGTHS: usize = 8;
const TURNS: usize = 3;

pub(crate) fn llama_135m(device: &Device, report: &mut Report) -> Result<()> {
    let model = stock("llama", Sizes::SMOLLM2_135M, device)?;
    tokens("Llama 135M, a token", &model, device, report)
}

pub(crate) fn llama_1b(device: &Device, report: &mut Report) -> Result<()> {
    tokens("Llama 1B, a token", &stock("llama", Sizes::LLAMA_1B, device)?, device, report)
}

pub(crate) fn llama_1b_quantized(device: &Device, report: &mut Report) -> Result<()> {
    let model = Model::random_quantized(Sizes::LLAMA_1B, device)?;
    tokens("Llama 1B in Q4_K, a token", &model, device, report)
}

pub(crate) fn qwen3(device: &Device, report: &mut Report) -> Result<()> {
    tokens("Qwen3 0.6B, a token", &stock("qwen3", Sizes::QWEN3_600M, device)?, device, report)
}

pub(crate) fn gemma3(device: &Device, report: &mut Report) -> Result<()> {
    tokens("Gemma 3 1B, a token", &stock("gemma3_text", Sizes::GEMMA3_1B, device)?, device, report)
}

pub(crate) fn beside_pytorch(device: &Device, report: &mut Report) -> Result<()> {
    let Some(pytorch) = PyTorch::start(Sizes::LLAMA_1B, 2 * TOKENS..3 * TOKENS)? else {
        return Ok(());
    };
    let model = stock("llama", Sizes::LLAMA_1B, device)?;
    let mut ours = || Ok(turn(&model, Runner::deferred(device)?, device)?.timed);
    let (mut graph, mut compiled) = (|| pytorch.time("graph"), || pytorch.time("compiled"));
    let times = take_turns(TURNS, &mut [&mut graph, &mut compiled, &mut ours])?;
    let [graph, compiled, ours] = times.map(|times| times.per(TOKENS));
    report.row("Llama 1B, a token", ours, "PyTorch's graph", graph, Target::None);
    report.row("Llama 1B, a token", ours, "torch.compile", compiled, Target::None);
    Ok(())
}

fn stock(family: &str, sizes: Sizes, device: &Device) -> Result<Model> {
    Model::load(&sizes.config(family), random_weights(DType::BF16, device))
}

fn tokens(work: &str, model: &Model, device: &Device, report: &mut Report) -> Result<()> {
    let graphs = raw_graphs(model, device)?;
    let mut limit = || {
        let replay =
            |graph: &RawGraph<'_>| Ok(graph.launch()?.reshape(())?.to_scalar::<u32>().map(drop)?);
        let timed = |graph| {
            replay(graph)?; // The driver may move memory from the graph before.
            time(|| (0..TOKENS / LENGTHS).try_for_each(|_| replay(graph)))
        };
        graphs.iter().map(timed).sum()
    };
    let (mut our_turns, mut expected) = (Vec::new(), Vec::new());
    let mut ours = || {
        our_turns.push(turn(model, Runner::deferred(device)?, device)?);
        Ok(our_turns[our_turns.len() - 1].timed)
    };
    let mut eager = || {
        let turn = turn(model, Runner::EAGER, device)?;
        expected = turn.tokens;
        Ok(turn.timed)
    };
    let times = take_turns(TURNS, &mut [&mut eager, &mut ours, &mut limit])?;
    ensure!(our_turns.iter().all(|it| it.tokens == expected), "the tokens are not eager's");
    let [eager, ours, limit] = times.map(|times| times.per(TOKENS));
    report.row(work, ours, "one raw graph", limit, Target::Within(1.1));
    report.row(work, ours, "the same model, eager", eager, Target::None);
    our_turns.sort_by_key(|it| it.first);
    let first = our_turns[TURNS / 2].first.as_secs_f64() * 1e6 / TOKENS as f64;
    report.figure(&format!("{work}, of the first {TOKENS}"), first, "µs");
    Ok(())
}

struct Turn {
    tokens: Vec<u32>,
    /// Of the first tokens, during which graphs are built.
    first: Duration,
    timed: Duration,
}

/// `runner` is new, so that it has seen none of the shapes.
fn turn(model: &Model, mut runner: Runner, device: &Device) -> Result<Turn> {
    let mut model = model.clone();
    let mut generated = model.generate(&mut runner, &random_ids(1, (1, TOKENS), device)?);
    let mut tokens = Vec::new();
    let mut take = |count| {
        time(|| {
            Ok(generated.by_ref().take(count).try_for_each(|it| it.map(|it| tokens.push(it)))?)
        })
    };
    let (_, first) = (take(1)?, take(TOKENS)?);
    let timed = take(TOKENS)?;
    Ok(Turn { tokens, first, timed })
}

/// Graphs of the steps in the middle of those that are timed.
fn raw_graphs(model: &Model, device: &Device) -> Result<Vec<RawGraph<'static>>> {
    let first = 2 * TOKENS + (TOKENS - LENGTHS) / 2;
    let capture = |position| {
        let mut model = model.clone();
        let token = model.next(&random_ids(1, (1, position), device)?, 0)?;
        RawGraph::capture(move || model.clone().next(&token, position))
    };
    (first..first + LENGTHS).map(capture).collect()
}
