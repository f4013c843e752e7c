//! Speech to text, with candle-transformers' Whisper.

use candle_core::{Device, IndexOp, Result, Tensor};
use candle_transformers::models::whisper::model::Whisper;
use candle_transformers::models::whisper::{Config, N_FFT, SAMPLE_RATE, audio};
use serde_json::{Value, json};

/// The repository of the default model.
pub const WHISPER_TINY: &str = "openai/whisper-tiny";

/// Shapes that are quick on a CPU.
pub fn tiny_config() -> Value {
    json!({
        "num_mel_bins": 80, "max_source_positions": 100, "d_model": 64, "vocab_size": 256,
        "encoder_attention_heads": 2, "encoder_layers": 2, "max_target_positions": 160,
        "decoder_attention_heads": 2, "decoder_layers": 2,
    })
}

/// The spectrogram of as much of `samples` as the model hears at once.
pub fn spectrogram(config: &Config, samples: &[f32], device: &Device) -> Result<Tensor> {
    let bins = config.num_mel_bins;
    let values = audio::pcm_to_mel(config, samples, &mel_filters(bins));
    let all = Tensor::from_vec(values, (1, bins, ()), device)?;
    let frames = 2 * config.max_source_positions;
    all.pad_with_same(2, 0, frames.saturating_sub(all.dim(2)?))?.narrow(2, 0, frames)
}

/// The logits of the token after `tokens`. `is_first` says that `heard` is new.
pub fn logits(
    model: &mut Whisper,
    tokens: &[u32],
    heard: &Tensor,
    is_first: bool,
) -> Result<Tensor> {
    let ids = Tensor::new(tokens, heard.device())?.unsqueeze(0)?;
    let states = model.decoder.forward(&ids, heard, is_first)?;
    model.decoder.final_linear(&states.i((.., tokens.len() - 1..))?)?.flatten_all()
}

/// Triangles of equal area, evenly spaced on Slaney's mel scale, which is linear up to 1 kHz.
fn mel_filters(bins: usize) -> Vec<f32> {
    let step = 6.4f32.ln() / 27.;
    let highest = 15. + (SAMPLE_RATE as f32 / 2000.).ln() / step;
    let corner = |index: usize| match highest * index as f32 / (bins + 1) as f32 {
        mel @ ..15. => mel * 1000. / 15.,
        mel => 1000. * ((mel - 15.) * step).exp(),
    };
    let filter = |bin| {
        let [low, peak, high] = [bin, bin + 1, bin + 2].map(corner);
        (0..=N_FFT / 2).map(move |index| {
            let hertz = (index * SAMPLE_RATE) as f32 / N_FFT as f32;
            let height = ((hertz - low) / (peak - low)).min((high - hertz) / (high - peak));
            height.max(0.) * 2. / (high - low)
        })
    };
    (0..bins).flat_map(filter).collect()
}
