//! The decoder as command buffers, each recorded once.

use std::collections::BTreeMap;

use anyhow::Result;
use bytemuck::{Pod, Zeroable};
use hal_core::{
    Buffer, CommandBuffer, Device, Executable, Kernel, MemoryKind, Variable, args, uses,
};

use super::model::{self, HEADS, HIDDEN, INNER, KEYS, LAYERS, VOCABULARY};

pub(crate) const PTX: &[u8] = include_bytes!("../../kernels/llama.ptx");
pub(crate) const THREADS: u32 = 256;
pub(crate) const PAGE_TOKENS: usize = 16;
pub(crate) const PAGE_BYTES: usize = LAYERS as usize * PAGE_TOKENS * 2 * KEYS * FLOAT;
/// The most tokens that go through the layers at once.
pub(crate) const MAX_ROWS: usize = 64;
/// The most tokens that a sequence generates.
pub(crate) const MAX_TOKENS: usize = 64;
/// The batch sizes that have a command buffer.
pub(crate) const BUCKETS: [u32; 3] = [1, 2, 4];
const FLOAT: usize = size_of::<f32>();

/// One token of one sequence, as the kernels see it. Rows of zeros pad a batch.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Row {
    /// The addresses of the sequence's pages of the cache.
    pub(crate) pages: [u64; (MAX_ROWS + MAX_TOKENS) / PAGE_TOKENS],
    pub(crate) token: u32,
    pub(crate) position: u32,
    pub(crate) is_running: u32,
    pub(crate) generated: u32,
}

pub(crate) struct Engine {
    device: Device,
    kernels: Executable,
    pub(crate) weights: BTreeMap<String, Buffer>,
    /// The keys and values of all sequences, in pages.
    pub(crate) cache: Buffer,
    /// For each row a line of `MAX_TOKENS`, which fills while the loop runs.
    pub(crate) tokens: Buffer,
    /// The loop goes on until a kernel, or the host, clears this word.
    pub(crate) running: Buffer,
}

pub(crate) struct Prefill {
    pub(crate) commands: CommandBuffer,
    /// How many rows there are.
    pub(crate) count: Variable<u32>,
}

impl Engine {
    pub(crate) fn new(
        device: &Device,
        weights: &hal_weights::Weights,
        pages: usize,
    ) -> Result<Self> {
        model::check(weights)?;
        let cache = device.allocate(pages * PAGE_BYTES)?;
        // SAFETY: each sequence has pages of its own, and is decoded only `after` its prefill.
        unsafe { cache.allow_concurrent_use() }?;
        Ok(Self {
            device: device.clone(),
            kernels: device.load(PTX)?,
            weights: weights.load(device)?,
            cache,
            tokens: device.allocate_in(MemoryKind::Pinned, MAX_ROWS * MAX_TOKENS * 4)?,
            running: device.allocate_in(MemoryKind::Pinned, 4)?,
        })
    }

    /// `rows`, padded to what every command buffer here binds.
    pub(crate) fn upload(&self, mut rows: Vec<Row>) -> Result<Buffer> {
        rows.resize(MAX_ROWS, Row::zeroed());
        Ok(self.device.upload(&rows)?)
    }

    /// Takes some rows through all layers, which adds them to the cache. Its parameters are the
    /// rows, the hidden state that it leaves, and how many rows there are.
    pub(crate) fn layers(&self) -> Result<CommandBuffer> {
        let [embed, project_qkv, attend, project_add, swiglu] =
            self.kernels(["embed", "project_qkv", "attend", "project_add", "swiglu"])?;
        let mut rec = self.device.record_reusable();
        let rows = rec.slot(MAX_ROWS * size_of::<Row>());
        let x = rec.slot(MAX_ROWS * HIDDEN * FLOAT);
        let count = rec.variable_in(0..=MAX_ROWS as u32);
        let heads = rec.scratch(MAX_ROWS * HIDDEN * FLOAT);
        let inner = rec.scratch(MAX_ROWS * INNER * FLOAT);
        let lines = |lines| (workgroups(lines), count);

        // SAFETY: `model::check` has seen the weights' shapes, every buffer has room for `count`
        // rows, and a row's pages are its sequence's own, within the cache.
        unsafe {
            rec.dispatch(&embed, (1, count), args![rows.read(), self.weight(model::TABLE), x])?;
            for layer in 0..LAYERS {
                let [gain, q, k, v, out, mlp_gain, gate, up, down] =
                    model::layer_names(layer).map(|name| self.weight(&name));
                rec.push_group(&format!("layer {layer}"))?;
                // The kernels find the pages through the rows, so the cache is no argument.
                rec.dispatch(
                    &project_qkv,
                    lines((HIDDEN + 2 * KEYS) / 2),
                    args![
                        rows.read(),
                        layer,
                        x.read(),
                        gain,
                        q,
                        k,
                        v,
                        heads,
                        uses(self.cache.write())
                    ],
                )?;
                rec.dispatch(
                    &attend,
                    (HEADS, count),
                    args![rows.read(), layer, heads, uses(self.cache.read())],
                )?;
                rec.dispatch(
                    &project_add,
                    lines(HIDDEN),
                    args![heads.read(), HIDDEN as u32, out, x],
                )?;
                rec.dispatch(&swiglu, lines(INNER), args![x.read(), mlp_gain, gate, up, inner])?;
                rec.dispatch(
                    &project_add,
                    lines(HIDDEN),
                    args![inner.read(), INNER as u32, down, x],
                )?;
                rec.pop_group()?;
            }
        }
        Ok(rec.finish()?)
    }

    /// Fills the cache from the bound rows.
    pub(crate) fn prefill(&self, layers: &CommandBuffer) -> Result<Prefill> {
        let mut rec = self.device.record_reusable();
        let rows = rec.slot(MAX_ROWS * size_of::<Row>());
        let x = rec.scratch(MAX_ROWS * HIDDEN * FLOAT);
        let count = rec.variable_in(0..=MAX_ROWS as u32);
        rec.run_with(layers, args![rows, x, count])?;
        Ok(Prefill { commands: rec.finish()?, count })
    }

    /// Generates tokens for `batch` bound rows until all have ended, without the host.
    pub(crate) fn decode(&self, layers: &CommandBuffer, batch: u32) -> Result<CommandBuffer> {
        let [unembed, pick] = self.kernels(["unembed", "pick"])?;
        let [gain, table] = [model::LAST_GAIN, model::TABLE].map(|name| self.weight(name));
        let mut rec = self.device.record_reusable();
        let rows = rec.slot(MAX_ROWS * size_of::<Row>());
        let x = rec.scratch(MAX_ROWS * HIDDEN * FLOAT);
        let logits = rec.scratch(batch as usize * VOCABULARY * FLOAT);
        rec.repeat_while(&self.running, MAX_TOKENS as u32, |turn| {
            turn.run_with(layers, args![rows, x, batch])?;
            // SAFETY: as in `layers`.
            unsafe {
                let lines = [workgroups(VOCABULARY), batch];
                turn.dispatch(&unembed, lines, args![x.read(), gain, table, logits])?;
                turn.dispatch(
                    &pick,
                    [1, batch],
                    args![rows, logits.read(), self.tokens, self.running],
                )
            }
        })?;
        Ok(rec.finish()?)
    }

    fn weight(&self, name: &str) -> hal_core::Operand<'_> {
        self.weights[name].read()
    }

    fn kernels<const N: usize>(&self, names: [&str; N]) -> Result<[Kernel; N]> {
        let kernel = |name| self.kernels.kernel(name)?.with_workgroup_size(THREADS);
        let kernels = names.into_iter().map(kernel).collect::<Result<Vec<_>, _>>()?;
        Ok(kernels.try_into().expect("there is one for each name"))
    }
}

/// Each warp computes one of a matrix's `lines`.
pub(crate) fn workgroups(lines: usize) -> u32 {
    lines as u32 / (THREADS / 32)
}
