//! The example `generate`, beside the same kernels in raw graphs.

#[allow(dead_code, reason = "prefill is not measured")]
#[path = "../../examples/examples/generate/engine.rs"]
mod engine;
#[path = "../../examples/examples/generate/kernels.rs"]
mod kernels;
#[path = "../../examples/examples/generate/model.rs"]
mod model;

use std::time::Duration;

use anyhow::{Result, ensure};
use hal_core::{Array, Buffer};

use self::engine::{Engine, MAX_BATCH, MAX_ROWS, MAX_TOKENS, PAGE_BYTES, PAGE_TOKENS, Row};
use self::kernels::{Kernels, THREADS, workgroups};
use self::model::{HEADS, HIDDEN, INNER, LAYERS, VOCABULARY};
use crate::measure::{compare, time};
use crate::raw_graph::{Chain, Launch, Module};
use crate::report::{Report, Target};
use crate::workload::Bench;

const TURNS: usize = 20;
const PAGES: usize = MAX_TOKENS / PAGE_TOKENS;

/// The engine, with a sequence's first token in each of its rows.
struct Workload<'a> {
    bench: &'a Bench,
    engine: Engine,
    first: Vec<Row>,
    rows: Array<Row>,
    /// For the raw graphs.
    scratch: Buffer,
}

pub(crate) fn tokens(bench: &Bench, report: &mut Report) -> Result<()> {
    let workload = Workload::new(bench)?;
    workload.one_sequence(report)?;
    workload.changing_batch(report)
}

impl<'a> Workload<'a> {
    fn new(bench: &'a Bench) -> Result<Self> {
        let device = &bench.device;
        let engine = Engine::new(device, &model::synthetic()?, MAX_BATCH * PAGES)?;
        // With a logit of zero, the end token is never the likeliest.
        let end = model::END as usize * HIDDEN;
        engine.weights[model::TABLE]
            .slice(end..end + HIDDEN)?
            .upload(&[half::bf16::ZERO; HIDDEN])?;
        let mut pages = (engine.cache.address()?..).step_by(PAGE_BYTES);
        let first = (0..MAX_BATCH as u32).map(|index| {
            let mut row = Row { token: 3 + index, is_running: 1, ..bytemuck::Zeroable::zeroed() };
            row.pages[..PAGES].fill_with(|| pages.next().unwrap_or_default());
            row
        });
        Ok(Self {
            bench,
            first: first.collect(),
            engine,
            rows: device.zeros(MAX_ROWS)?,
            scratch: device.allocate(8 << 20)?,
        })
    }

    /// Times `run` from the first tokens on, and returns the tokens too.
    fn generate(&self, run: &dyn Fn() -> Result<()>) -> Result<(Duration, Vec<u32>)> {
        self.rows.slice(..MAX_BATCH)?.upload(&self.first)?;
        self.engine.tokens.map()?.fill(0);
        self.engine.running.map()?.fill(1);
        Ok((time(run)?, self.engine.tokens.map()?.to_vec()))
    }

    /// From one token to its greatest length.
    fn one_sequence(&self, report: &mut Report) -> Result<()> {
        let Self { bench, engine, rows, .. } = self;
        let (decode, turns) = engine.decode(&engine.step(&engine.layers()?)?)?;
        let step = self.raw_step(1)?;
        let flags = [engine.running.buffer(), &bench.device.upload(&[0u32])?];
        let looped = Chain::looping(&bench.raw, &step, flags, MAX_TOKENS as u32)?.finish()?;
        let plain = Chain::of(&bench.raw, &step)?.finish()?;

        let expected = std::cell::OnceCell::new();
        let generate = |run: &dyn Fn() -> Result<()>| {
            let (taken, tokens) = self.generate(run)?;
            let agrees = *expected.get_or_init(|| tokens.clone()) == tokens;
            ensure!(
                agrees && !tokens[..MAX_TOKENS].contains(&0),
                "the sides' tokens differ, or some are missing"
            );
            Ok(taken)
        };
        let ours = || {
            let submission = bench.device.queue(0).submit(&decode.commands).bind([rows]);
            Ok(submission.set(decode.count, 1).set(turns, MAX_TOKENS as u32).send()?.wait()?)
        };
        let [ours, looped, plain] = compare(
            TURNS,
            [&mut || generate(&ours), &mut || generate(&|| looped.replay(1)), &mut || {
                generate(&|| plain.replay(MAX_TOKENS))
            }],
        )?
        .map(|times| times.per(MAX_TOKENS));
        report.row("generate, a token", ours, "raw WHILE node", looped, Target::Within(1.01));
        report.row("generate, a token", ours, "raw graphs that cannot stop", plain, Target::None);
        report.figure("generate", 1e6 / ours.median, "tokens a second");
        Ok(())
    }

    /// A step of 153 kernels that the host waits for, with another batch size each time.
    fn changing_batch(&self, report: &mut Report) -> Result<()> {
        let Self { bench, engine, rows, .. } = self;
        let (step, queue) = (engine.step(&engine.layers()?)?, bench.device.queue(0));
        let sizes = || 1..=MAX_BATCH as u32;
        let mut graphs = Vec::new();
        for batch in sizes() {
            queue.prepare(&step.commands).bind([rows]).set(step.count, batch).send()?.wait()?;
            graphs.push(Chain::of(&bench.raw, &self.raw_step(batch)?)?.finish()?);
        }
        let expected = std::cell::OnceCell::new();
        let generate = |run: &dyn Fn() -> Result<()>| {
            let (taken, tokens) = self.generate(run)?;
            ensure!(*expected.get_or_init(|| tokens.clone()) == tokens, "the sides' tokens differ");
            Ok(taken)
        };
        let send =
            |batch| queue.submit(&step.commands).bind([rows]).set(step.count, batch).send()?.wait();
        let [ours, raw] = compare(
            TURNS,
            [&mut || generate(&|| Ok(sizes().try_for_each(send)?)), &mut || {
                generate(&|| graphs.iter().try_for_each(|it| it.replay(1)))
            }],
        )?
        .map(|times| times.per(MAX_BATCH));
        report.row(
            "a decode step of 153 kernels, among 8 batch sizes",
            ours,
            "a raw graph for each",
            raw,
            Target::Within(1.02),
        );
        Ok(())
    }

    /// The launches of one token for each of `batch` rows.
    fn raw_step(&self, batch: u32) -> Result<Vec<Launch>> {
        let Self { bench, engine, rows, scratch, .. } = self;
        let module = Module::load(&bench.raw, kernels::PTX)?;
        let mut step = Vec::new();
        let mut launch = |name, grid, arguments: &[u64]| {
            let grid = [grid, batch];
            let arguments = arguments.to_vec();
            step.push(Launch {
                function: module.function(name)?,
                grid,
                threads: THREADS,
                arguments,
            });
            anyhow::Ok(())
        };
        let weight = |name: &str| engine.weights[name].buffer().address();
        let rows = rows.buffer().address()?;
        let table = weight(model::TABLE)?;
        let start = scratch.address()?;
        let [x, heads, inner, logits] = [0, 1, 2, 3].map(|index| start + (index << 20));

        launch(c"embed", 1, &[rows, table, x])?;
        for layer in 0..LAYERS {
            let mut weights = [0; 9];
            for (address, name) in weights.iter_mut().zip(model::layer_names(layer)) {
                *address = weight(&name)?;
            }
            let [gain, q, k, v, out, mlp_gain, gate, up, down] = weights;
            let pairs = Kernels::QKV_WORKGROUPS;
            launch(c"project_qkv", pairs, &[rows, layer.into(), x, gain, q, k, v, heads])?;
            launch(c"attend", HEADS, &[rows, layer.into(), heads])?;
            launch(c"project_add", workgroups(HIDDEN), &[heads, HIDDEN as u64, out, x])?;
            launch(c"swiglu", workgroups(INNER), &[x, mlp_gain, gate, up, inner])?;
            launch(c"project_add", workgroups(HIDDEN), &[inner, INNER as u64, down, x])?;
        }
        launch(c"unembed", workgroups(VOCABULARY), &[x, weight(model::LAST_GAIN)?, table, logits])?;
        let [tokens, running] = [&engine.tokens, &engine.running].map(|it| it.buffer().address());
        launch(c"pick", 1, &[rows, logits, tokens?, running?])?;
        Ok(step)
    }
}
