//! Points out, in a model's profile, the kernels that a better build would speed up.

use std::collections::HashSet;

use hal_core::Device;
use hal_trace::Row;

use crate::modules::Modules;
use crate::terminal::count;

/// Less of the time than this is not worth a hint.
const MIN_SHARE: f64 = 0.05;
/// A grid is far smaller than the device if it has under one workgroup for this many units.
const IDLE_FACTOR: u64 = 4;
/// What IREE puts in the names of kernels that multiply matrices.
const PRODUCTS: [&str; 4] = ["_matmul", "_contract", "_conv", "_attention"];

pub(crate) struct Advisor {
    compute_units: u32,
    /// The GPU's kernels that have no instruction for tensor cores.
    without_tensor_cores: HashSet<String>,
}

impl Advisor {
    pub(crate) fn new(device: &Device, modules: &Modules) -> Self {
        let info = device.info();
        let executables = modules.all().flat_map(|module| module.executables());
        let ours = executables.filter(|it| info.formats.iter().any(|format| format == it.format));
        let without_tensor_cores = ours.flat_map(|it| without_tensor_cores(it.image)).collect();
        // The advice on grids names a GPU's flags.
        let compute_units = if info.is_host { 0 } else { info.compute_units };
        Self { compute_units, without_tensor_cores }
    }

    pub(crate) fn hints(&self, rows: &[Row]) -> Vec<String> {
        let rows = rows.iter().filter(|row| row.share >= MIN_SHARE);
        rows.flat_map(|row| self.hints_for(&row.name, row.workgroups)).collect()
    }

    fn hints_for(&self, kernel: &str, workgroups: Option<u64>) -> Vec<String> {
        let mut hints = Vec::new();
        let units = self.compute_units;
        if let Some(workgroups) = workgroups.filter(|&it| it < u64::from(units) / IDLE_FACTOR) {
            hints.push(format!(
                "{kernel} has {} for {units} compute units; a target such as \
                 --iree-cuda-target=a100, or a tuning spec, gives smaller tiles",
                count(workgroups as usize, "workgroup")
            ));
        }
        let operation = kernel.rsplit("_dispatch").next().unwrap_or(kernel);
        let is_product = PRODUCTS.iter().any(|word| operation.contains(word));
        if is_product && self.without_tensor_cores.contains(kernel) {
            hints.push(format!(
                "{kernel} multiplies matrices without tensor cores, which take static shapes \
                 and 16-bit inputs: see --iree-global-opt-demote-contraction-inputs-type=f16"
            ));
        }
        hints
    }
}

#[cfg(feature = "cuda")]
fn without_tensor_cores(image: &[u8]) -> Vec<String> {
    let Ok(image) = cuda_hal::image::Image::parse(image) else { return Vec::new() };
    image.kernels_without_tensor_cores().map(|kernel| kernel.name.clone()).collect()
}

#[cfg(not(feature = "cuda"))]
fn without_tensor_cores(_: &[u8]) -> Vec<String> {
    Vec::new()
}

#[cfg(all(test, feature = "cuda"))]
mod tests {
    use super::*;

    #[test]
    fn small_grids_and_products_without_tensor_cores_are_pointed_out() {
        let ptx = b".version 8.0 .target sm_80 .address_size 64
            .visible .entry f_dispatch_0_matmul_f32() { fma.rn.f32 a, b, c, d; }
            .visible .entry f_dispatch_1_matmul_f16() { mma.sync.aligned.m16n8k16 a, b, c, d; }
            .visible .entry my_matmul_dispatch_2_softmax() { ret; }";
        let without_tensor_cores = without_tensor_cores(ptx).into_iter().collect();
        let advisor = Advisor { compute_units: 132, without_tensor_cores };
        let hints = |kernel, workgroups| advisor.hints_for(kernel, Some(workgroups)).join("\n");

        assert!(hints("f_dispatch_0_matmul_f32", 500).contains("without tensor cores"));
        assert!(hints("f_dispatch_1_matmul_f16", 3).contains("has 3 workgroups for 132"));
        assert_eq!(hints("f_dispatch_1_matmul_f16", 96), "");
        assert_eq!(hints("my_matmul_dispatch_2_softmax", 96), "");
    }
}
