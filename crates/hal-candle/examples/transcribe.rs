//! Writes down English speech, with candle-transformers' unmodified Whisper.
//!
//! `cargo run --release --features cuda --example transcribe -- speech.wav`

use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use candle_core::{Device, Tensor};
use candle_transformers::models::whisper::model::Whisper;
use candle_transformers::models::whisper::{self as stock, Config, N_SAMPLES, SAMPLE_RATE};
use clap::Parser;
use hal_candle::Graphs;
use hound::{SampleFormat, WavReader};
use models::{Checkpoint, Runner, whisper};

/// Write down English speech.
#[derive(Parser)]
struct Args {
    /// A WAV file.
    audio: PathBuf,
    /// A Hugging Face repository, or a folder.
    #[arg(long, default_value = whisper::WHISPER_TINY)]
    model: String,
    /// Use a tiny model with random weights, and download nothing.
    #[arg(long, conflicts_with = "model")]
    synthetic: bool,
    /// Run plain candle, for comparison.
    #[arg(long)]
    eager: bool,
}

fn main() -> Result<()> {
    let args = Args::parse();
    let samples = read(&args.audio).with_context(|| format!("cannot read {:?}", args.audio))?;
    let device = Device::cuda_if_available(0)?;
    let checkpoint = match args.synthetic {
        true => Checkpoint::synthetic(whisper::tiny_config()),
        false => Checkpoint::open(&args.model)?,
    };
    let config: Config = serde_json::from_value(checkpoint.config.clone())?;
    let mut model = Whisper::load(&checkpoint.var_builder(stock::DTYPE, &device)?, config.clone())?;
    let prompt = [stock::SOT_TOKEN, "<|en|>", stock::TRANSCRIBE_TOKEN, stock::NO_TIMESTAMPS_TOKEN];
    let prompt = prompt.map(|name| checkpoint.token(name).unwrap_or(0));
    let end = checkpoint.token(stock::EOT_TOKEN);
    let is_suppressed = |token| config.suppress_tokens.contains(&(token as u32));
    let bias = (0..config.vocab_size).map(|it| if is_suppressed(it) { f32::MIN } else { 0. });
    let bias = Tensor::from_iter(bias, &device)?;

    let mut runner = Runner((!args.eager).then(|| Graphs::new(&device)).transpose()?);
    let mut seconds = Vec::new();
    for part in samples.chunks(N_SAMPLES) {
        let spectrogram = whisper::spectrogram(&config, part, &device)?;
        let heard = runner.run(|| model.encoder.forward(&spectrogram, true))?;
        let mut tokens = prompt.to_vec();
        while tokens.len() < config.max_target_positions / 2 && tokens.last() != end.as_ref() {
            let (start, is_first) = (Instant::now(), tokens.len() == prompt.len());
            tokens.push(runner.run(|| {
                let logits = whisper::logits(&mut model, &tokens, &heard, is_first)?;
                (logits + &bias)?.argmax(0)?.to_scalar()
            })?);
            seconds.extend((!is_first).then(|| start.elapsed().as_secs_f64()));
        }
        println!("{}", checkpoint.decode(&tokens[prompt.len()..])?.trim());
    }
    if !seconds.is_empty() {
        let rate = seconds.len() as f64 / seconds.iter().sum::<f64>();
        eprintln!("{} tokens after the first, {rate:.1} a second", seconds.len());
    }
    runner.0.inspect(|graphs| eprintln!("{}", graphs.counters()));
    Ok(())
}

/// The file's sound as one channel, at Whisper's rate.
fn read(path: &Path) -> Result<Vec<f32>> {
    let mut file = WavReader::open(path)?;
    let format = file.spec();
    ensure!(format.sample_rate >= 1000, "it has {} samples a second", format.sample_rate);
    let scale = 0.5f32.powi(i32::from(format.bits_per_sample) - 1);
    let samples: Result<Vec<f32>, _> = match format.sample_format {
        SampleFormat::Float => file.samples().collect(),
        SampleFormat::Int => file.samples::<i32>().map(|it| Ok(it? as f32 * scale)).collect(),
    };
    let (samples, channels) = (samples?, usize::from(format.channels));
    // Each new sample is the mean of the old ones that it spans.
    let frame = |index: usize| index * format.sample_rate as usize / SAMPLE_RATE;
    let mean = |index| {
        let end = frame(index + 1).max(frame(index) + 1);
        let span = samples.get(frame(index) * channels..end * channels)?;
        Some(span.iter().sum::<f32>() / span.len() as f32)
    };
    Ok((0..).map_while(mean).collect())
}
