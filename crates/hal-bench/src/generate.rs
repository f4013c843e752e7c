//! The example `generate`, beside the same kernels in raw graphs.

#[allow(dead_code, reason = "prefill is not measured")]
#[path = "../../examples/examples/generate/engine.rs"]
mod engine;
#[path = "../../examples/examples/generate/model.rs"]
mod model;

use anyhow::{Result, ensure};
use hal_core::Buffer;

use self::engine::{Engine, MAX_TOKENS, PAGE_BYTES, PAGE_TOKENS, Row, THREADS, workgroups};
use self::model::{HEADS, HIDDEN, INNER, KEYS, LAYERS, VOCABULARY};
use crate::measure::{compare, time};
use crate::raw_graph::{Chain, Launch, Module};
use crate::report::{Report, Target};
use crate::workload::Bench;

const TURNS: usize = 20;
const PAGES: usize = MAX_TOKENS / PAGE_TOKENS;

/// One sequence, from one token to its greatest length.
pub(crate) fn tokens(bench: &Bench, report: &mut Report) -> Result<()> {
    let device = &bench.device;
    let queue = bench.device.queue(0);
    let engine = Engine::new(device, &model::synthetic()?, PAGES)?;
    // With a logit of zero, the end token is never the likeliest.
    let end = model::END as usize * HIDDEN * 2;
    queue.fill(&engine.weights[model::TABLE].slice(end..end + HIDDEN * 2)?, 0u16).send()?.wait()?;
    let mut first = Row { token: 1, is_running: 1, ..bytemuck::Zeroable::zeroed() };
    for page in 0..PAGES {
        first.pages[page] = engine.cache.address()? + (page * PAGE_BYTES) as u64;
    }
    let rows = engine.upload(Vec::new())?;

    let decode = engine.decode(&engine.layers()?, 1)?;
    let scratch = device.allocate(1 << 20)?;
    let turns = device.upload(&[0u32])?;
    let step = raw_step(bench, &engine, &rows, &scratch)?;
    let flags = [&engine.running, &turns];
    let looped = Chain::looping(&bench.raw, &step, flags, MAX_TOKENS as u32)?.finish()?;
    let plain = Chain::of(&bench.raw, &step)?.finish()?;

    let expected = std::cell::OnceCell::new();
    let generate = |run: &dyn Fn() -> Result<()>| {
        queue.update(&rows.slice(..size_of::<Row>())?, &[first]).send()?.wait()?;
        engine.tokens.map::<u32>()?.fill(0);
        engine.running.map::<u32>()?.fill(1);
        let taken = time(run)?;
        let tokens = engine.tokens.map::<u32>()?[..MAX_TOKENS].to_vec();
        let agrees = *expected.get_or_init(|| tokens.clone()) == tokens;
        ensure!(agrees && !tokens.contains(&0), "the sides' tokens differ, or some are missing");
        Ok(taken)
    };
    let [ours, looped, plain] = compare(
        TURNS,
        [
            &mut || generate(&|| Ok(queue.submit(&decode).bind([&rows]).send()?.wait()?)),
            &mut || generate(&|| looped.replay(1)),
            &mut || generate(&|| plain.replay(MAX_TOKENS)),
        ],
    )?
    .map(|times| times.per(MAX_TOKENS));
    report.row("generate, a token", ours, "raw WHILE node", looped, Target::Within(1.01));
    report.row(
        "generate, a token",
        ours,
        "raw graphs that cannot stop",
        plain,
        Target::Within(1.01),
    );
    report.figure("generate", 1e6 / ours.median, "tokens a second");
    Ok(())
}

/// The launches of one token for one row.
fn raw_step(
    bench: &Bench,
    engine: &Engine,
    rows: &Buffer,
    scratch: &Buffer,
) -> Result<Vec<Launch>> {
    let module = Module::load(&bench.raw, engine::PTX)?;
    let mut step = Vec::new();
    let mut launch = |name, grid, arguments: &[u64]| {
        let grid = [grid, 1];
        let arguments = arguments.to_vec();
        step.push(Launch { function: module.function(name)?, grid, threads: THREADS, arguments });
        anyhow::Ok(())
    };
    let weight = |name: &str| engine.weights[name].address();
    let rows = rows.address()?;
    let table = weight(model::TABLE)?;
    let start = scratch.address()?;
    let [x, heads, inner, logits] = [0, 1, 2, 3].map(|index| start + (index << 16));

    launch(c"embed", 1, &[rows, table, x])?;
    for layer in 0..LAYERS {
        let mut weights = [0; 9];
        for (address, name) in weights.iter_mut().zip(model::layer_names(layer)) {
            *address = weight(&name)?;
        }
        let [gain, q, k, v, out, mlp_gain, gate, up, down] = weights;
        let pairs = workgroups((HIDDEN + 2 * KEYS) / 2);
        launch(c"project_qkv", pairs, &[rows, layer.into(), x, gain, q, k, v, heads])?;
        launch(c"attend", HEADS, &[rows, layer.into(), heads])?;
        launch(c"project_add", workgroups(HIDDEN), &[heads, HIDDEN as u64, out, x])?;
        launch(c"swiglu", workgroups(INNER), &[x, mlp_gain, gate, up, inner])?;
        launch(c"project_add", workgroups(HIDDEN), &[inner, INNER as u64, down, x])?;
    }
    launch(c"unembed", workgroups(VOCABULARY), &[x, weight(model::LAST_GAIN)?, table, logits])?;
    launch(c"pick", 1, &[rows, logits, engine.tokens.address()?, engine.running.address()?])?;
    Ok(step)
}
