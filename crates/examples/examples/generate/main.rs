//! A small inference engine: `generate [URI [model.safetensors]]`. docs/serving.md goes through it.
//!
//! The model has SmolLM2-135M's shapes, and random weights unless a file is given. Every token is
//! checked against a reference on the host, which wants `--release`.

mod engine;
mod model;
mod reference;

use std::sync::atomic::Ordering::Acquire;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use hal_core::{ErrorKind, Priority, QueueOptions, Timepoint};
use hal_weights::Weights;

use crate::engine::{BUCKETS, Engine, MAX_TOKENS, PAGE_BYTES, PAGE_TOKENS, Row};

/// Batches of prompts in SmolLM2's chat format: "What is the capital of France?", "Name a color.",
/// "Count to five." and "Say hello."
const BATCHES: [&[&[u32]]; 2] = [
    &[
        &[1, 4093, 198, 1780, 314, 260, 3575, 282, 4649, 47, 2, 198, 1, 520, 9531, 198],
        &[1, 4093, 198, 5820, 253, 2380, 30, 2, 198, 1, 520, 9531, 198],
        &[1, 4093, 198, 9825, 288, 2531, 30, 2, 198, 1, 520, 9531, 198],
    ],
    &[&[1, 4093, 198, 36218, 33662, 30, 2, 198, 1, 520, 9531, 198]],
];
const PAGES: usize = 32;

fn main() -> Result<()> {
    let _trace = hal_trace::Trace::from_env()?;
    let mut arguments = std::env::args().skip(1);
    let device = cuda_hal::open(&arguments.next().unwrap_or("cuda".into()))?;
    let weights =
        arguments.next().map_or_else(model::synthetic, |path| Ok(Weights::open(path)?))?;
    let engine = Engine::new(&device, &weights, PAGES)?;

    // Decoding goes ahead of prefill whenever both have work.
    let prefill_queue = device.queue(0);
    let decode_queue = device.new_queue(QueueOptions::new().with_priority(Priority::High))?;
    let layers = engine.layers()?;
    let prefill = engine.prefill(&layers)?;
    let decoders = BUCKETS.map(|batch| engine.decode(&layers, batch));
    let decoders = decoders.into_iter().collect::<Result<Vec<_>>>()?;
    let idle = engine.upload(Vec::new())?;
    for decoder in decoders.iter().rev() {
        decode_queue.prepare(decoder).bind([&idle]).send()?;
    }

    // All prompts are sent at once, so later batches fill the cache while earlier ones decode.
    let cache = engine.cache.address()?;
    let mut free_pages = (0..PAGES).map(|page| cache + (page * PAGE_BYTES) as u64).collect();
    let mut admitted = Vec::new();
    for prompts in BATCHES {
        let mut last_rows = Vec::new();
        for prompt in prompts {
            let mut rows = rows(prompt, &mut free_pages)?;
            last_rows.extend(rows.pop());
            let count = rows.len() as u32;
            let rows = engine.upload(rows)?;
            prefill_queue
                .submit(&prefill.commands)
                .bind([&rows])
                .set(prefill.count, count)
                .send()?;
        }
        admitted.push((engine.upload(last_rows)?, prefill_queue.barrier().send()?));
    }

    for (prompts, (rows, prefilled)) in BATCHES.into_iter().zip(admitted) {
        let bucket = BUCKETS.iter().position(|&size| size as usize >= prompts.len());
        let decoder = &decoders[bucket.context("the batch is too large")?];
        engine.tokens.map::<u32>()?.fill(0);
        engine.running.map::<u32>()?.fill(1);
        let done = decode_queue.submit(decoder).bind([&rows]).after(&prefilled).send()?;
        for (prompt, answer) in prompts.iter().zip(stream(&engine, prompts.len(), &done)?) {
            let end = answer.iter().position(|&token| token == model::END);
            ensure!(answer.len() == end.map_or(MAX_TOKENS, |at| at + 1), "{answer:?} ends wrongly");
            reference::check(&weights, prompt, &answer)?;
        }
    }
    println!("every token is the reference's");
    Ok(())
}

/// A row for each token of a new sequence, with pages for all that it may generate.
fn rows(prompt: &[u32], free_pages: &mut Vec<u64>) -> Result<Vec<Row>> {
    let mut first = Row { is_running: 1, ..bytemuck::Zeroable::zeroed() };
    for page in &mut first.pages[..(prompt.len() + MAX_TOKENS).div_ceil(PAGE_TOKENS)] {
        *page = free_pages.pop().context("the cache is full")?;
    }
    let mut rows = Vec::new();
    for (&token, position) in prompt.iter().zip(0..) {
        rows.push(Row { token, position, ..first });
    }
    Ok(rows)
}

/// Prints the tokens of `count` sequences as they appear, until the loop is `done`.
fn stream(engine: &Engine, count: usize, done: &Timepoint) -> Result<Vec<Vec<u32>>> {
    // SAFETY: the kernels store each word whole, and nothing else writes any meanwhile.
    let words = unsafe { engine.tokens.atomics() }?;
    let mut answers = vec![Vec::new(); count];
    loop {
        let outcome = done.wait_timeout(Duration::from_millis(1));
        for (sequence, (answer, line)) in
            answers.iter_mut().zip(words.chunks(MAX_TOKENS)).enumerate()
        {
            let unread = line[answer.len()..].iter();
            for token in unread.map_while(|word| word.load(Acquire).checked_sub(1)) {
                println!("sequence {sequence}: {token}");
                answer.push(token);
            }
        }
        match outcome {
            Err(error) if error.kind() == ErrorKind::DeadlineExceeded => {}
            ended => return Ok(ended.map(|()| answers)?),
        }
    }
}
