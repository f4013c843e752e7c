//! Answers a question, with an unmodified model of candle-transformers.
//!
//! `cargo run --release --features cuda --example chat -- "Why is the sky blue?"`

use std::fs::File;
use std::path::PathBuf;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use candle_core::quantized::gguf_file::Content;
use candle_core::{Device, Tensor};
use candle_transformers::models::quantized_llama::ModelWeights;
use clap::Parser;
use hal_candle::Graphs;
use models::Checkpoint;
use models::language::{Model, SMOLLM2, Sizes};

/// Answer a question.
#[derive(Parser)]
struct Args {
    #[arg(default_value = "What is the capital of France?")]
    question: String,
    /// The most tokens to generate.
    #[arg(long, default_value_t = 128)]
    tokens: usize,
    /// A Hugging Face repository, or a folder. The prompt is in ChatML.
    #[arg(long, default_value = SMOLLM2)]
    model: String,
    /// Take the weights of a Llama from this GGUF file, and the tokenizer from --model.
    #[arg(long, value_name = "FILE")]
    gguf: Option<PathBuf>,
    /// Use a tiny model with random weights, and download nothing.
    #[arg(long, conflicts_with_all = ["model", "gguf"])]
    synthetic: bool,
    /// Run plain candle, for comparison.
    #[arg(long)]
    eager: bool,
}

fn main() -> Result<()> {
    let args = Args::parse();
    let device = Device::cuda_if_available(0)?;
    let checkpoint = match (args.synthetic, &args.gguf) {
        (true, _) => Checkpoint::synthetic(Sizes::TINY.config("llama")),
        (_, Some(_)) => Checkpoint::without_weights(&args.model)?,
        (_, None) => Checkpoint::open(&args.model)?,
    };
    let mut model = match &args.gguf {
        Some(path) => {
            let mut file = File::open(path).with_context(|| format!("cannot open {path:?}"))?;
            let content = Content::read(&mut file).map_err(|error| error.with_path(path))?;
            Model::quantized(ModelWeights::from_gguf(content, &mut file, &device)?)
        }
        None => {
            let weights = checkpoint.var_builder(device.bf16_default_to_f32(), &device)?;
            Model::load(&checkpoint.config, weights)?
        }
    };
    let chat = format!("<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n", args.question);
    let mut tokens = checkpoint.encode(&chat)?;
    let (prompt_len, end) = (tokens.len(), checkpoint.token("<|im_end|>"));
    let context = checkpoint.config["max_position_embeddings"].as_u64().unwrap_or(4096) as usize;
    ensure!(prompt_len < context, "the question has {prompt_len} tokens, of at most {context}");

    let mut graphs = Graphs::new(&device)?;
    let (mut position, mut times) = (0, Vec::new());
    while times.len() < args.tokens && tokens.len() < context {
        let mut step =
            || model.next(&Tensor::new(&tokens[position..], &device)?.unsqueeze(0)?, position);
        let next = if args.eager { step()? } else { graphs.run(step)? };
        position = tokens.len();
        tokens.push(next.reshape(())?.to_scalar()?);
        times.push(Instant::now());
        if tokens.last() == end.as_ref() {
            break;
        }
    }
    println!("{}", checkpoint.decode(&tokens[prompt_len..])?);
    // The first two load the kernels of a prompt and of a token.
    if let [_, second, .., last] = times[..] {
        let rate = (times.len() - 2) as f64 / (last - second).as_secs_f64();
        eprintln!("{} tokens, {rate:.1} a second after the first two", times.len());
    }
    eprintln!("{}", graphs.counters());
    Ok(())
}
