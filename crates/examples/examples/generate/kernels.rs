//! The kernels of `llama.cu`. Those that only index by their place in the grid are declared, and so
//! are safe to launch. The others follow the tokens and pages in a row, and need `dispatch`.

use hal_core::{Device, GridOnly, In, InOut, Kernel, Out, Result, TypedKernel, ensure};
use half::bf16;

use super::model::{HIDDEN, INNER, KEYS, VOCABULARY};

pub(crate) const PTX: &[u8] = include_bytes!("../../kernels/llama.ptx");
pub(crate) const THREADS: u32 = 256;

/// The kernels read two weights at a time.
type Matrix = In<bf16, 4>;
type Rows = GridOnly<u32>;
type ProjectAdd = (In<f32>, u32, Matrix, InOut<f32>, Rows);
type Swiglu = (In<f32>, In<bf16>, Matrix, Matrix, Out<f32>, Rows);
type Unembed = (In<f32>, In<bf16>, Matrix, Out<f32>, Rows);

pub(crate) struct Kernels {
    pub(crate) embed: Kernel,
    pub(crate) project_qkv: Kernel,
    pub(crate) attend: Kernel,
    pub(crate) project_add: TypedKernel<ProjectAdd>,
    pub(crate) swiglu: TypedKernel<Swiglu>,
    pub(crate) unembed: TypedKernel<Unembed>,
    pub(crate) pick: Kernel,
}

impl Kernels {
    /// Each warp makes two of a row's queries, keys or values.
    pub(crate) const QKV_WORKGROUPS: u32 = workgroups((HIDDEN + 2 * KEYS) / 2);

    pub(crate) fn new(device: &Device) -> Result<Self> {
        let executable = device.load(PTX)?;
        let kernel = |name| executable.kernel(name)?.with_workgroup_size(THREADS);
        // SAFETY: in each, a warp computes one element of one row, from that row and one line of
        // each matrix.
        let (project_add, swiglu, unembed) = unsafe {
            let project_add = kernel("project_add")?.declare::<ProjectAdd>(
                |(input, width, matrix, x, rows)| {
                    ensure!(
                        width % 64 == 0 && width < 1 << 15,
                        InvalidArgument,
                        "{width} is no width"
                    );
                    input.require([rows, width])?;
                    matrix.require([HIDDEN, width as usize])?;
                    x.require([rows as usize, HIDDEN])?;
                    Ok([workgroups(HIDDEN), rows, 1])
                },
            )?;
            let swiglu =
                kernel("swiglu")?.declare::<Swiglu>(|(x, gain, gate, up, out, rows)| {
                    x.require([rows as usize, HIDDEN])?;
                    gain.require([HIDDEN])?;
                    gate.require([INNER, HIDDEN])?;
                    up.require([INNER, HIDDEN])?;
                    out.require([rows as usize, INNER])?;
                    Ok([workgroups(INNER), rows, 1])
                })?;
            let unembed =
                kernel("unembed")?.declare::<Unembed>(|(x, gain, table, logits, rows)| {
                    x.require([rows as usize, HIDDEN])?;
                    gain.require([HIDDEN])?;
                    table.require([VOCABULARY, HIDDEN])?;
                    logits.require([rows as usize, VOCABULARY])?;
                    Ok([workgroups(VOCABULARY), rows, 1])
                })?;
            (project_add, swiglu, unembed)
        };
        let [embed, project_qkv, attend, pick] =
            ["embed", "project_qkv", "attend", "pick"].map(kernel);
        Ok(Self {
            embed: embed?,
            project_qkv: project_qkv?,
            attend: attend?,
            project_add,
            swiglu,
            unembed,
            pick: pick?,
        })
    }
}

/// Each warp computes one of a matrix's `lines`.
pub(crate) const fn workgroups(lines: usize) -> u32 {
    lines as u32 / (THREADS / 32)
}
