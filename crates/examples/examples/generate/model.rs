//! The model's shapes, which `llama.cu` has too, and random weights of those shapes.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use hal_core::{Array, Device};
use hal_weights::{Load, Weights};
use half::bf16;
use serde_json::json;

pub(crate) const LAYERS: u32 = 30;
pub(crate) const HIDDEN: usize = 576;
pub(crate) const INNER: usize = 1536;
pub(crate) const VOCABULARY: usize = 49152;
pub(crate) const HEADS: u32 = 9;
/// The length of all of a token's keys, and of its values.
pub(crate) const KEYS: usize = 192;
pub(crate) const END: u32 = 2;

pub(crate) const TABLE: &str = "model.embed_tokens.weight";
pub(crate) const LAST_GAIN: &str = "model.norm.weight";

/// The tensors of each layer, in the order that it uses them.
const LAYER: [(&str, &[usize]); 9] = [
    ("input_layernorm", &[HIDDEN]),
    ("self_attn.q_proj", &[HIDDEN, HIDDEN]),
    ("self_attn.k_proj", &[KEYS, HIDDEN]),
    ("self_attn.v_proj", &[KEYS, HIDDEN]),
    ("self_attn.o_proj", &[HIDDEN, HIDDEN]),
    ("post_attention_layernorm", &[HIDDEN]),
    ("mlp.gate_proj", &[INNER, HIDDEN]),
    ("mlp.up_proj", &[INNER, HIDDEN]),
    ("mlp.down_proj", &[HIDDEN, INNER]),
];

pub(crate) fn layer_names(layer: u32) -> [String; 9] {
    LAYER.map(|(name, _)| format!("model.layers.{layer}.{name}.weight"))
}

fn tensors() -> impl Iterator<Item = (String, &'static [usize])> {
    let shapes = LAYER.map(|(_, shape)| shape);
    let layers = (0..LAYERS).flat_map(move |layer| layer_names(layer).into_iter().zip(shapes));
    let others: [(_, &[usize]); 2] = [(TABLE, &[VOCABULARY, HIDDEN]), (LAST_GAIN, &[HIDDEN])];
    others.map(|(name, shape)| (name.to_owned(), shape)).into_iter().chain(layers)
}

/// Refuses weights that the kernels would read past.
pub(crate) fn load(weights: &Weights, device: &Device) -> Result<BTreeMap<String, Array<bf16>>> {
    let (mut load, mut arrays) = (Load::new(&device.queue(0)), BTreeMap::new());
    for (name, shape) in tensors() {
        let tensor = weights.tensor(&name)?;
        ensure!(tensor.shape() == Some(shape), "{name} must be {shape:?}, as in SmolLM2-135M");
        arrays.insert(name, load.add_array(tensor)?);
    }
    load.submit().send()?.wait()?;
    Ok(arrays)
}

/// A safetensors file in memory. The end token is made likely, so that sequences do end.
pub(crate) fn synthetic() -> Result<Weights> {
    let mut random = fastrand::Rng::with_seed(1);
    let mut index = serde_json::Map::new();
    let mut data = Vec::<u16>::new();
    for (name, shape) in tensors() {
        let start = 2 * data.len();
        let mean = if shape.len() == 1 { 1.0 } else { 0.0 };
        let end_line = (name == TABLE).then_some(END as usize);
        data.extend((0..shape.iter().product()).map(|at: usize| {
            let spread = if end_line == Some(at / HIDDEN) { 0.6 } else { 0.2 };
            let value: f32 = mean + spread * (random.f32() - 0.5);
            (value.to_bits() >> 16) as u16
        }));
        let offsets = [start, 2 * data.len()];
        index.insert(name, json!({ "dtype": "BF16", "shape": shape, "data_offsets": offsets }));
    }
    let index = serde_json::to_vec(&index)?;
    let file = [&(index.len() as u64).to_le_bytes(), &*index, bytemuck::cast_slice(&data)].concat();
    Ok(Weights::from_bytes(file)?)
}
