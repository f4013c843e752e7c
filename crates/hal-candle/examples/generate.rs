//! Answers a question, by replaying one step of Llama for each token.
//!
//! `cargo run --release --features cuda --example generate -- "Why is the sky blue?"`
//!
//! The step is in `models/src/llama.rs`.

use std::time::Instant;

use anyhow::Result;
use candle_core::{Device, Tensor};
use candle_transformers::models::llama::LlamaEosToks;
use clap::Parser;
use models::Checkpoint;
use models::llama::{self, Step};

/// Answer a question.
#[derive(Parser)]
struct Args {
    #[arg(default_value = "What is the capital of France?")]
    question: String,
    /// The most tokens to generate.
    #[arg(long, default_value_t = 128)]
    tokens: u16,
    /// A Hugging Face repository, or a folder. The prompt is in ChatML.
    #[arg(long, default_value = llama::SMOLLM2)]
    model: String,
    /// Use a tiny model with random weights, and download nothing.
    #[arg(long, conflicts_with = "model")]
    synthetic: bool,
}

fn main() -> Result<()> {
    let args = Args::parse();
    let device = Device::cuda_if_available(0)?;
    let dtype = device.bf16_default_to_f32();
    let checkpoint = match args.synthetic {
        true => Checkpoint::synthetic(llama::tiny_config()),
        false => Checkpoint::open(&args.model)?,
    };
    let weights = match &checkpoint.weights {
        Some(path) => hal_candle::var_builder(path, dtype, &device)?,
        None => models::random_weights(dtype, &device),
    };
    let config = llama::parse(&checkpoint.config)?;
    let chat = format!("<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n", args.question);
    let prompt = checkpoint.encode(&chat)?;
    let capacity = prompt.len() + usize::from(args.tokens);
    let step = Step::load(&weights, &config, capacity)?;
    drop(weights);

    let zero = Tensor::new(&[0u32], &device)?;
    let options = hal_candle::Options::new().state(step.cache());
    let mut next =
        options.record(&device, [&zero, &zero], move |[token, at]| step.next(token, at))?;

    let tokens = llama::generate(&prompt, capacity, &device, |token, position| {
        next.call([token, &Tensor::new(&[position], &device)?])
    })?;
    let is_end = |token: &u32| match &config.eos_token_id {
        Some(LlamaEosToks::Single(end)) => end == token,
        Some(LlamaEosToks::Multiple(ends)) => ends.contains(token),
        None => false,
    };
    device.synchronize()?;
    let start = Instant::now();
    let answer = tokens.take(args.tokens.into()).take_while(|it| !it.as_ref().is_ok_and(is_end));
    let answer = answer.collect::<Result<Vec<_>, _>>()?;
    let rate = answer.len() as f64 / start.elapsed().as_secs_f64();
    println!("{}", checkpoint.decode(&answer)?);
    eprintln!("{} tokens, {rate:.1} a second", answer.len());
    Ok(())
}
