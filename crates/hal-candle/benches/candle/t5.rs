//! The kernels of T5's encoder, for its limit.
//!
//! The stock model computes a table on the host in every call, and uploads it, which no raw capture
//! can hold. This has the table beforehand. The benchmark checks that the bits are the same.

use candle_core::{D, Module, Result, Tensor};
use candle_nn::{Embedding, Linear, VarBuilder, embedding, linear_no_bias, ops};
use candle_transformers::models::t5::Config;

pub(crate) struct Encoder {
    tokens: Embedding,
    distances: Embedding,
    /// For each pair of positions, the row of `distances`.
    buckets: Tensor,
    layers: Vec<Layer>,
    last_norm: Tensor,
    config: Config,
}

struct Layer {
    norms: [Tensor; 2],
    /// For queries, keys, values and the output.
    attention: [Linear; 4],
    up: Linear,
    down: Linear,
}

impl Encoder {
    pub(crate) fn load(weights: &VarBuilder<'_>, config: &Config, len: usize) -> Result<Self> {
        let Config { d_model: width, d_ff, num_heads, .. } = *config;
        let layer = |n| {
            let at = |name| weights.pp(format!("encoder.block.{n}.layer.{name}"));
            let norm = |name| at(name).get(width, "layer_norm.weight");
            let square = |name| linear_no_bias(width, width, at("0.SelfAttention").pp(name));
            Ok(Layer {
                norms: [norm("0")?, norm("1")?],
                attention: [square("q")?, square("k")?, square("v")?, square("o")?],
                up: linear_no_bias(width, d_ff, at("1.DenseReluDense.wi"))?,
                down: linear_no_bias(d_ff, width, at("1.DenseReluDense.wo"))?,
            })
        };
        let half = config.relative_attention_num_buckets / 2;
        let (exact, farthest) = (half / 2, config.relative_attention_max_distance);
        let bucket = |pair: usize| {
            let (query, key) = (pair / len, pair % len);
            let distance = query.abs_diff(key);
            let share = (distance as f32 / exact as f32).log(farthest as f32 / exact as f32);
            let coarse = (exact + (share * (half - exact) as f32) as usize).min(half - 1);
            (usize::from(query < key) * half + if distance < exact { distance } else { coarse })
                as u32
        };
        let distances = weights.pp("encoder.block.0.layer.0.SelfAttention.relative_attention_bias");
        Ok(Self {
            tokens: embedding(config.vocab_size, width, weights.pp("encoder.embed_tokens"))?,
            distances: embedding(2 * half, num_heads, distances)?,
            buckets: Tensor::from_iter((0..len * len).map(bucket), weights.device())?
                .reshape((len, len))?,
            layers: (0..config.num_layers).map(layer).collect::<Result<_>>()?,
            last_norm: weights.get(width, "encoder.final_layer_norm.weight")?,
            config: config.clone(),
        })
    }

    pub(crate) fn forward(&self, ids: &Tensor) -> Result<Tensor> {
        let norm = |x: &Tensor, weight| {
            let variance = (x.sqr()?.mean_keepdim(D::Minus1)? + self.config.layer_norm_epsilon)?;
            x.broadcast_div(&variance.sqrt()?)?.broadcast_mul(weight)
        };
        let bias = self.distances.forward(&self.buckets)?.permute((2, 0, 1))?.unsqueeze(0)?;
        let mut x = self.tokens.forward(ids)?;
        for Layer { norms, attention: [query, key, value, output], up, down } in &self.layers {
            let normed = norm(&x, &norms[0])?;
            let heads = |it: &Linear| {
                let split = (1, (), self.config.num_heads, self.config.d_kv);
                it.forward(&normed)?.reshape(split)?.transpose(1, 2)?.contiguous()
            };
            let (query, key, value) = (heads(query)?, heads(key)?, heads(value)?);
            let scores = ops::softmax_last_dim(&query.matmul(&key.t()?)?.broadcast_add(&bias)?)?;
            let attended = scores.matmul(&value)?.transpose(1, 2)?.reshape(x.shape())?;
            x = (x + output.forward(&attended)?)?;
            x = (&x + down.forward(&up.forward(&norm(&x, &norms[1])?)?.relu()?)?)?;
        }
        norm(&x, &self.last_norm)
    }
}
