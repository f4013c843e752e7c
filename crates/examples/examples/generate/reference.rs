//! The same model on the host, from its definition. It shares no code or constant with the engine.

use anyhow::{Result, ensure};
use hal_weights::Weights;
use rayon::prelude::*;

const HEAD: usize = 64;
/// Sums in another order differ by far less, and a wrong token's logit by far more.
const TOLERANCE: f32 = 1e-3;

/// A vector for each token of a sequence.
type Vectors = Vec<Vec<f32>>;

/// Checks that each of `generated` is the likeliest token after all that came before it.
pub(crate) fn check(weights: &Weights, prompt: &[u32], generated: &[u32]) -> Result<()> {
    let logits = forward(weights, &[prompt, generated].concat())?;
    for (index, (&token, logits)) in generated.iter().zip(&logits[prompt.len() - 1..]).enumerate() {
        let highest = logits.iter().copied().fold(f32::MIN, f32::max);
        let shortfall = highest - logits[token as usize];
        ensure!(
            shortfall < TOLERANCE,
            "token {index} is {token}, whose logit is {shortfall} short"
        );
    }
    Ok(())
}

/// The logits of what follows each of `tokens`.
pub(crate) fn forward(weights: &Weights, tokens: &[u32]) -> Result<Vectors> {
    let table = read(weights, "model.embed_tokens")?;
    let last_gain = read(weights, "model.norm")?;
    let lines: Vec<_> = table.chunks(last_gain.len()).collect();
    let mut x: Vectors = tokens.iter().map(|&token| lines[token as usize].to_vec()).collect();

    let layers = weights.tensors().iter().filter(|it| it.name().contains("q_proj")).count();
    for layer in 0..layers {
        let read = |name| read(weights, &format!("model.layers.{layer}.{name}"));
        let normal = normalize(&x, &read("input_layernorm")?);
        let queries = rotate(linear(&normal, &read("self_attn.q_proj")?));
        let keys = rotate(linear(&normal, &read("self_attn.k_proj")?));
        let values = linear(&normal, &read("self_attn.v_proj")?);
        let attended = queries.iter().enumerate().map(|(at, q)| attend(q, &keys[..=at], &values));
        let update = linear(&attended.collect(), &read("self_attn.o_proj")?);
        x = combine(x, update, |x, update| x + update);

        let normal = normalize(&x, &read("post_attention_layernorm")?);
        let gate = linear(&normal, &read("mlp.gate_proj")?);
        let up = linear(&normal, &read("mlp.up_proj")?);
        let inner = combine(gate, up, |gate, up| gate / (1.0 + (-gate).exp()) * up);
        x = combine(x, linear(&inner, &read("mlp.down_proj")?), |x, update| x + update);
    }
    Ok(linear(&normalize(&x, &last_gain), &table))
}

fn read(weights: &Weights, name: &str) -> Result<Vec<f32>> {
    let tensor = weights.tensor(&format!("{name}.weight"))?;
    let mut halves = vec![0u16; tensor.size() as usize / 2];
    tensor.read_into(bytemuck::cast_slice_mut(&mut halves))?;
    Ok(halves.into_iter().map(|half| f32::from_bits(u32::from(half) << 16)).collect())
}

fn dot(a: &[f32], b: &[f32]) -> f32 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

fn linear(x: &Vectors, matrix: &[f32]) -> Vectors {
    x.par_iter().map(|x| matrix.chunks(x.len()).map(|line| dot(line, x)).collect()).collect()
}

fn combine(mut a: Vectors, b: Vectors, function: fn(f32, f32) -> f32) -> Vectors {
    a.iter_mut().flatten().zip(b.concat()).for_each(|(a, b)| *a = function(*a, b));
    a
}

fn normalize(x: &Vectors, gain: &[f32]) -> Vectors {
    let normalize = |x: &Vec<f32>| {
        let rms = (dot(x, x) / x.len() as f32 + 1e-5).sqrt();
        x.iter().zip(gain).map(|(x, gain)| x / rms * gain).collect()
    };
    x.iter().map(normalize).collect()
}

/// Rotary position embedding: element `i` of a head turns with element `i` of its second half.
fn rotate(mut x: Vectors) -> Vectors {
    for (position, x) in x.iter_mut().enumerate() {
        for head in x.chunks_mut(HEAD) {
            let (low, high) = head.split_at_mut(HEAD / 2);
            for (i, (low, high)) in low.iter_mut().zip(high).enumerate() {
                let frequency = 1e5f32.powf(-2.0 * i as f32 / HEAD as f32);
                let (sin, cos) = (position as f32 * frequency).sin_cos();
                (*low, *high) = (*low * cos - *high * sin, *high * cos + *low * sin);
            }
        }
    }
    x
}

/// Several heads of `query` share each head of the keys and values.
fn attend(query: &[f32], keys: &[Vec<f32>], values: &Vectors) -> Vec<f32> {
    let mut out = Vec::new();
    for (index, head) in query.chunks(HEAD).enumerate() {
        let start = index / (query.len() / keys[0].len()) * HEAD;
        let score = |key: &Vec<f32>| dot(head, &key[start..]) / (HEAD as f32).sqrt();
        let highest = keys.iter().map(score).fold(f32::MIN, f32::max);
        let shares: Vec<_> = keys.iter().map(|key| (score(key) - highest).exp()).collect();
        let mixed =
            |i| shares.iter().zip(values).map(|(share, it)| share * it[start + i]).sum::<f32>();
        out.extend((0..HEAD).map(|i| mixed(i) / shares.iter().sum::<f32>()));
    }
    out
}
