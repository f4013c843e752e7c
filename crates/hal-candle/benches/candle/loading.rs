//! From a safetensors file in the page cache to tensors on the GPU.

use std::collections::HashMap;

use anyhow::{Result, ensure};
use candle_core::{DType, Device, Tensor, safetensors};
use candle_nn::VarBuilder;
use models::random_weights;

use crate::measure::take_turns;
use crate::report::{Report, Target};
use crate::time_on;

const TENSORS: usize = 128;
/// 16 MiB of `f32`.
const SHAPE: (usize, usize) = (2048, 2048);

pub(crate) fn two_gibibytes(device: &Device, report: &mut Report) -> Result<()> {
    let file = tempfile::NamedTempFile::new()?;
    let matrix = random_weights(DType::F32, &Device::Cpu).get(SHAPE, "matrix")?;
    let tensors: HashMap<_, _> = (0..TENSORS).map(|n| (n.to_string(), matrix.clone())).collect();
    safetensors::save(&tensors, file.path())?;

    let get_all = |weights: VarBuilder<'_>| -> Result<Vec<Tensor>> {
        (0..TENSORS).map(|n| Ok(weights.get(SHAPE, &n.to_string())?)).collect()
    };
    let ours = || get_all(hal_candle::var_builder(file.path(), DType::F32, device)?);
    let stock = || {
        let paths = [file.path()];
        // SAFETY: nothing changes the file.
        get_all(unsafe { VarBuilder::from_mmaped_safetensors(&paths, DType::F32, device) }?)
    };
    let values = |tensor: &Tensor| tensor.flatten_all()?.to_vec1::<f32>();
    ensure!(values(&ours()?[TENSORS - 1])? == values(&matrix)?, "the load is wrong");

    let [ours, stock] =
        take_turns(5, &mut [&mut || time_on(device, ours), &mut || time_on(device, stock)])?;
    report.row("loading 2 GiB into tensors", ours, "candle's mapped loader", stock, Target::None);
    Ok(())
}
