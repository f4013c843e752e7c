//! The decoder as command buffers, each recorded once.

use std::collections::BTreeMap;

use anyhow::Result;
use bytemuck::{Pod, Zeroable};
use hal_core::{Array, Buffer, CommandBuffer, Device, MemoryKind, Variable, args, uses};
use half::bf16;

use super::kernels::Kernels;
use super::model::{self, HEADS, HIDDEN, INNER, KEYS, LAYERS, VOCABULARY};

pub(crate) const PAGE_TOKENS: usize = 16;
pub(crate) const PAGE_BYTES: usize = LAYERS as usize * PAGE_TOKENS * 2 * KEYS * size_of::<f32>();
/// The most tokens that go through the layers at once.
pub(crate) const MAX_ROWS: usize = 64;
/// The most sequences that decode at once.
pub(crate) const MAX_BATCH: usize = 8;
/// The most tokens that a sequence generates.
pub(crate) const MAX_TOKENS: usize = 64;

/// One token of one sequence, as the kernels see it.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Row {
    /// The addresses of the sequence's pages of the cache.
    pub(crate) pages: [u64; (MAX_ROWS + MAX_TOKENS) / PAGE_TOKENS],
    pub(crate) token: u32,
    pub(crate) position: u32,
    pub(crate) is_running: u32,
    /// How much of its line of [`Engine::tokens`] is filled.
    pub(crate) generated: u32,
}

pub(crate) struct Engine {
    device: Device,
    kernels: Kernels,
    pub(crate) weights: BTreeMap<String, Array<bf16>>,
    /// The keys and values of all sequences, in pages.
    pub(crate) cache: Buffer,
    /// For each row a line of `MAX_TOKENS`, which holds each token plus one.
    pub(crate) tokens: Array<u32>,
    /// The loop goes on until a kernel clears this word.
    pub(crate) running: Array<u32>,
}

/// Commands over the first `count` of the rows that are bound to them.
pub(crate) struct Pass {
    pub(crate) commands: CommandBuffer,
    pub(crate) count: Variable<u32>,
}

impl Engine {
    pub(crate) fn new(
        device: &Device,
        checkpoint: &hal_weights::Weights,
        pages: usize,
    ) -> Result<Self> {
        let cache = device.allocate(pages * PAGE_BYTES)?.with_label("cache");
        // SAFETY: a page belongs to one sequence at a time, which decodes only once it is prefilled.
        unsafe { cache.allow_concurrent_use() }?;
        let pinned = |words| device.allocate_in(MemoryKind::Pinned, 4 * words)?.typed();
        Ok(Self {
            device: device.clone(),
            kernels: Kernels::new(device)?,
            weights: model::load(checkpoint, device)?,
            cache,
            tokens: pinned(MAX_BATCH * MAX_TOKENS)?,
            running: pinned(1)?,
        })
    }

    /// Takes some rows through all layers, which adds them to the cache. Its parameters are the
    /// rows, the hidden state that it leaves, and how many rows there are.
    pub(crate) fn layers(&self) -> Result<CommandBuffer> {
        let Kernels { embed, project_qkv, attend, project_add, swiglu, .. } = &self.kernels;
        let mut rec = self.device.record_reusable();
        let rows = rec.array_slot::<Row>(MAX_ROWS);
        let x = rec.array_slot::<f32>(MAX_ROWS * HIDDEN);
        let count = rec.variable_in(0..=MAX_ROWS as u32);
        let heads = rec.array_scratch::<f32>(MAX_ROWS * HIDDEN);
        let inner = rec.array_scratch::<f32>(MAX_ROWS * INNER);

        let table = self.weights[model::TABLE].read();
        // SAFETY: the server admits only tokens that are in the table.
        unsafe { rec.dispatch(embed, (1, count), args![rows.read(), table, x]) }?;
        for layer in 0..LAYERS {
            let [gain, q, k, v, out, mlp_gain, gate, up, down] =
                model::layer_names(layer).map(|name| &self.weights[&name]);
            let [gain, q, k, v] = [gain, q, k, v].map(Array::read);
            rec.push_group(&format!("layer {layer}"))?;
            // SAFETY: `model::load` has checked the weights' shapes, every array has room for
            // `count` rows, and a row's pages are its sequence's own, within the cache.
            unsafe {
                let (grid, cache) = ((Kernels::QKV_WORKGROUPS, count), uses(self.cache.write()));
                rec.dispatch(
                    project_qkv,
                    grid,
                    args![rows.read(), layer, x.read(), gain, q, k, v, heads, cache],
                )?;
                rec.dispatch(
                    attend,
                    (HEADS, count),
                    args![rows.read(), layer, heads, uses(self.cache.read())],
                )?;
            }
            rec.launch(project_add, (heads, HIDDEN as u32, out, x, count))?;
            rec.launch(swiglu, (x, mlp_gain, gate, up, inner, count))?;
            rec.launch(project_add, (inner, INNER as u32, down, x, count))?;
            rec.pop_group()?;
        }
        Ok(rec.finish()?)
    }

    /// Fills the cache from the rows.
    pub(crate) fn prefill(&self, layers: &CommandBuffer) -> Result<Pass> {
        let mut rec = self.device.record_reusable().with_label("prefill");
        let rows = rec.array_slot::<Row>(MAX_ROWS);
        let count = rec.variable_in(0..=MAX_ROWS as u32);
        let x = rec.array_scratch::<f32>(MAX_ROWS * HIDDEN);
        rec.run_with(layers, args![rows, x, count])?;
        Ok(Pass { commands: rec.finish()?, count })
    }

    /// Generates one token for each row, and moves the row on to it.
    pub(crate) fn step(&self, layers: &CommandBuffer) -> Result<Pass> {
        let Kernels { unembed, pick, .. } = &self.kernels;
        let [gain, table] = [model::LAST_GAIN, model::TABLE].map(|name| &self.weights[name]);
        let mut rec = self.device.record_reusable();
        let rows = rec.array_slot::<Row>(MAX_ROWS);
        let count = rec.variable_in(0..=MAX_BATCH as u32);
        let x = rec.array_scratch::<f32>(MAX_ROWS * HIDDEN);
        let logits = rec.array_scratch::<f32>(MAX_BATCH * VOCABULARY);
        rec.run_with(layers, args![rows, x, count])?;
        rec.launch(unembed, (x, gain, table, logits, count))?;
        // SAFETY: `tokens` has a line for each row, and the kernel ends a row whose line is full.
        unsafe {
            rec.dispatch(pick, (1, count), args![rows, logits.read(), self.tokens, self.running])
        }?;
        Ok(Pass { commands: rec.finish()?, count })
    }

    /// Takes steps without the host, until all rows have ended or the returned variable's turns are up.
    pub(crate) fn decode(&self, step: &Pass) -> Result<(Pass, Variable<u32>)> {
        let mut rec = self.device.record_reusable().with_label("decode");
        let rows = rec.array_slot::<Row>(MAX_ROWS);
        let count = rec.variable_in(0..=MAX_BATCH as u32);
        let turns = rec.variable_in(0..=MAX_TOKENS as u32);
        rec.repeat_while(&self.running, turns, |turn| {
            turn.run_with(&step.commands, args![rows, count])
        })?;
        Ok((Pass { commands: rec.finish()?, count }, turns))
    }
}
