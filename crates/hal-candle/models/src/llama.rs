//! One step of Llama, with fixed shapes, so that it can be recorded.
//!
//! candle-transformers' Llama takes its position as a number, and grows its cache by `cat`. Here the
//! position is a tensor, and the cache has a fixed capacity and is updated in place.

use candle_core::{DType, Device, Module, Result, Tensor, bail};
use candle_nn::ops::softmax_last_dim;
use candle_nn::rotary_emb::rope;
use candle_nn::{Embedding, Linear, RmsNorm, VarBuilder, embedding, rms_norm};
use candle_transformers::models::llama::{Config, LlamaConfig};
use serde_json::{Value, json};

/// The repository of the default model.
pub const SMOLLM2: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";

/// The shapes of [`SMOLLM2`].
pub fn smollm2_config() -> Value {
    json!({
        "hidden_size": 576, "intermediate_size": 1536, "vocab_size": 49152,
        "num_hidden_layers": 30, "num_attention_heads": 9, "num_key_value_heads": 3,
        "rms_norm_eps": 1e-5, "rope_theta": 1e5, "max_position_embeddings": 8192,
        "tie_word_embeddings": true,
    })
}

/// Shapes that are quick on a CPU.
pub fn tiny_config() -> Value {
    json!({
        "hidden_size": 96, "intermediate_size": 128, "vocab_size": 256, "num_hidden_layers": 2,
        "num_attention_heads": 6, "num_key_value_heads": 2, "rms_norm_eps": 1e-5,
        "max_position_embeddings": 1024,
    })
}

/// The configuration that a `config.json` describes.
pub fn parse(config: &Value) -> serde_json::Result<Config> {
    serde_json::from_value(config.clone()).map(|it: LlamaConfig| it.into_config(false))
}

/// The model and its cache.
#[derive(Debug)]
pub struct Step {
    embedding: Embedding,
    layers: Vec<Layer>,
    norm: RmsNorm,
    head: Linear,
    heads: Heads,
    /// Every position that the cache has room for.
    positions: Tensor,
    /// For each of those, the angles of the rotary embedding.
    angles: Tensor,
}

#[derive(Clone, Copy, Debug)]
struct Heads {
    queries: usize,
    /// There are as many of values.
    keys: usize,
    width: usize,
}

#[derive(Debug)]
struct Layer {
    attention_norm: RmsNorm,
    /// Gives queries, keys and values at once.
    attention_in: Linear,
    attention_out: Linear,
    mlp_norm: RmsNorm,
    /// Gives the gate and what it gates at once.
    mlp_in: Linear,
    mlp_out: Linear,
    /// By head and position, in the type of the weights.
    keys: Tensor,
    values: Tensor,
}

/// What every layer needs to know of the position.
struct Place {
    cos: Tensor,
    sin: Tensor,
    /// For each query: zero up to the position, and minus infinity after it.
    mask: Tensor,
    /// The position, for each element of a key.
    index: Tensor,
}

impl Step {
    /// Loads the model, with a cache for `capacity` tokens.
    pub fn load(weights: &VarBuilder<'_>, config: &Config, capacity: usize) -> Result<Self> {
        if config.rope_scaling.is_some() {
            bail!("this step has no scaled rotary embedding");
        }
        if capacity > config.max_position_embeddings {
            bail!("the model takes {} tokens, not {capacity}", config.max_position_embeddings);
        }
        let width = config.hidden_size;
        let heads = Heads {
            queries: config.num_attention_heads,
            keys: config.num_key_value_heads,
            width: width / config.num_attention_heads,
        };
        let embedding = embedding(config.vocab_size, width, weights.pp("model.embed_tokens"))?;
        let head = match config.tie_word_embeddings {
            true => embedding.embeddings().clone(),
            false => weights.get((config.vocab_size, width), "lm_head.weight")?,
        };
        let layer = |n| Layer::load(&weights.pp("model.layers").pp(n), config, heads, capacity);

        let positions = Tensor::arange(0, capacity as u32, weights.device())?;
        let frequency = |n| config.rope_theta.powf(n as f32 / heads.width as f32).recip();
        let frequencies = (0..heads.width).step_by(2).map(frequency);
        let frequencies = Tensor::from_iter(frequencies, weights.device())?;
        Ok(Self {
            embedding,
            layers: (0..config.num_hidden_layers).map(layer).collect::<Result<_>>()?,
            norm: rms_norm(width, config.rms_norm_eps, weights.pp("model.norm"))?,
            head: Linear::new(head, None),
            heads,
            angles: positions.to_dtype(DType::F32)?.unsqueeze(1)?.broadcast_mul(&frequencies)?,
            positions,
        })
    }

    /// The tensors that a step updates.
    pub fn cache(&self) -> impl Iterator<Item = &Tensor> {
        self.layers.iter().flat_map(|layer| [&layer.keys, &layer.values])
    }

    /// The logits of what follows `token`. Each input is one `u32`, and `position` must be below
    /// the capacity.
    pub fn logits(&self, token: &Tensor, position: &Tensor) -> Result<Tensor> {
        let Heads { queries, keys, width } = self.heads;
        let dtype = self.head.weight().dtype();
        let angles = self.angles.index_select(position, 0)?;
        let mask = self.positions.broadcast_le(position)?.to_dtype(DType::F32)?.log()?;
        let place = Place {
            cos: angles.cos()?.to_dtype(dtype)?,
            sin: angles.sin()?.to_dtype(dtype)?,
            mask: mask.to_dtype(dtype)?.broadcast_left((keys, queries / keys))?.contiguous()?,
            index: position.broadcast_as((keys, 1, width))?.contiguous()?,
        };
        let mut x = self.embedding.forward(token)?;
        for layer in &self.layers {
            x = (layer.attention(&x, &place, self.heads)? + x)?;
            x = (layer.mlp(&x)? + x)?;
        }
        x.apply(&self.norm)?.apply(&self.head)?.to_dtype(DType::F32)
    }

    /// The likeliest token to follow, which can be the next step's input as it is.
    pub fn next(&self, token: &Tensor, position: &Tensor) -> Result<Tensor> {
        self.logits(token, position)?.argmax(1)
    }
}

impl Layer {
    fn load(weights: &VarBuilder<'_>, config: &Config, heads: Heads, len: usize) -> Result<Self> {
        let width = config.hidden_size;
        let inner = config.intermediate_size;
        let norm = |name| rms_norm(width, config.rms_norm_eps, weights.pp(name));
        let matrix =
            |name, rows: usize, columns: usize| weights.pp(name).get((rows, columns), "weight");
        let joined = |parts: &[Tensor]| Tensor::cat(parts, 0).map(|it| Linear::new(it, None));
        let attention = [
            // Scaling the queries here saves a kernel in every step.
            (matrix("self_attn.q_proj", width, width)? / (heads.width as f64).sqrt())?,
            matrix("self_attn.k_proj", heads.keys * heads.width, width)?,
            matrix("self_attn.v_proj", heads.keys * heads.width, width)?,
        ];
        let mlp = [matrix("mlp.gate_proj", inner, width)?, matrix("mlp.up_proj", inner, width)?];
        let cache_shape = (heads.keys, len, heads.width);
        let cache = || Tensor::zeros(cache_shape, weights.dtype(), weights.device());
        Ok(Self {
            attention_norm: norm("input_layernorm")?,
            attention_in: joined(&attention)?,
            attention_out: Linear::new(matrix("self_attn.o_proj", width, width)?, None),
            mlp_norm: norm("post_attention_layernorm")?,
            mlp_in: joined(&mlp)?,
            mlp_out: Linear::new(matrix("mlp.down_proj", width, inner)?, None),
            keys: cache()?,
            values: cache()?,
        })
    }

    fn attention(&self, x: &Tensor, place: &Place, heads: Heads) -> Result<Tensor> {
        let Heads { queries, keys, width } = heads;
        let all = x.apply(&self.attention_norm)?.apply(&self.attention_in)?;
        let all = all.reshape((queries + 2 * keys, 1, width))?;
        let rotated = all.narrow(0, 0, queries + keys)?.unsqueeze(0)?;
        let rotated = rope(&rotated, &place.cos, &place.sin)?.squeeze(0)?;
        self.keys.scatter_set(&place.index, &rotated.narrow(0, queries, keys)?, 1)?;
        self.values.scatter_set(&place.index, &all.narrow(0, queries + keys, keys)?, 1)?;

        // The queries that share a head of keys are the rows of one product.
        let query = rotated.narrow(0, 0, queries)?.reshape((keys, queries / keys, width))?;
        let scores = (query.matmul(&self.keys.t()?)? + &place.mask)?;
        let mixed = softmax_last_dim(&scores)?.matmul(&self.values)?;
        mixed.reshape(x.shape())?.apply(&self.attention_out)
    }

    fn mlp(&self, x: &Tensor) -> Result<Tensor> {
        candle_nn::ops::swiglu(&x.apply(&self.mlp_norm)?.apply(&self.mlp_in)?)?.apply(&self.mlp_out)
    }
}

/// The tokens that follow `prompt`, until `capacity` is full. `next` is given a token and its
/// position, and gives the token after it.
pub fn generate(
    prompt: &[u32],
    capacity: usize,
    device: &Device,
    mut next: impl FnMut(&Tensor, u32) -> Result<Tensor>,
) -> Result<impl Iterator<Item = Result<u32>>> {
    let Some((&last, earlier)) = prompt.split_last().filter(|_| prompt.len() <= capacity) else {
        bail!("a prompt must have 1 to {capacity} tokens, not {}", prompt.len());
    };
    for (position, &token) in (0..).zip(earlier) {
        next(&Tensor::new(&[token], device)?, position)?;
    }
    let mut token = Tensor::new(&[last], device)?;
    Ok((earlier.len() as u32..capacity as u32).map(move |position| {
        token = next(&token, position)?;
        token.squeeze(0)?.to_scalar()
    }))
}
