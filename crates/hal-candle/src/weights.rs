//! A `VarBuilder` over hal-weights.

use std::collections::HashMap;
use std::path::Path;
use std::sync::{Mutex, PoisonError};

use candle_core::{DType, Device, Error, Result, Shape, Tensor, bail};
use candle_nn::var_builder::SimpleBackend;
use candle_nn::{Init, VarBuilder};
use hal_weights::{DataType, Weights};

/// The weights at `path`, as `dtype` on `device`. It takes the place of
/// `VarBuilder::from_mmaped_safetensors`.
///
/// `path` is what [`Weights::open`] takes: a file, the index of a sharded checkpoint, or its
/// folder. On CUDA every tensor is loaded now, and is held until it is first asked for. Elsewhere,
/// and for a second time, it is read then.
///
/// ```
/// use candle_core::{DType, Device};
///
/// # fn main() -> candle_core::Result<()> {
/// # let folder = tempfile::tempdir()?;
/// # let path = folder.path().join("model.safetensors");
/// # candle_core::Tensor::new(&[0.5f32, 3.], &Device::Cpu)?.save_safetensors("head.bias", &path)?;
/// let weights = hal_candle::var_builder(path, DType::F32, &Device::cuda_if_available(0)?)?;
/// assert_eq!(weights.pp("head").get(2, "bias")?.to_vec1::<f32>()?, [0.5, 3.]);
/// # Ok(()) }
/// ```
///
/// # Errors
///
/// A file is missing or damaged, or the device has no room. A tensor whose type candle lacks, such
/// as a quantized one, is an error only when it is asked for.
pub fn var_builder(
    path: impl AsRef<Path>,
    dtype: DType,
    device: &Device,
) -> Result<VarBuilder<'static>> {
    let weights = Weights::open(path).map_err(Error::wrap)?;
    let mut loaded = HashMap::new();
    if device.is_cuda() {
        let stored = weights.tensors().iter().flat_map(Stored::of);
        let usable: Vec<_> = stored.filter(Stored::loads_as_stored).collect();
        let names = usable.iter().map(|stored| stored.source.name().to_owned());
        loaded.extend(names.zip(crate::cuda::load(&usable, device)?));
    }
    let backend = Backend { weights, loaded: loaded.into() };
    Ok(VarBuilder::from_backend(Box::new(backend), dtype, device.clone()))
}

/// A tensor in a file, whose type candle has.
pub(crate) struct Stored<'a> {
    pub(crate) source: &'a hal_weights::Tensor,
    pub(crate) dtype: DType,
    pub(crate) shape: &'a [usize],
}

impl<'a> Stored<'a> {
    fn of(source: &'a hal_weights::Tensor) -> Result<Self> {
        let dtype = match source.data_type() {
            Some(DataType::U8 | DataType::BOOL) => DType::U8,
            Some(DataType::U16 | DataType::U32) => DType::U32,
            Some(DataType::I16) => DType::I16,
            Some(DataType::I32) => DType::I32,
            Some(DataType::I64) => DType::I64,
            Some(DataType::F4) => DType::F4,
            Some(DataType::F6_E2M3) => DType::F6E2M3,
            Some(DataType::F6_E3M2) => DType::F6E3M2,
            Some(DataType::F8_E8M0) => DType::F8E8M0,
            Some(DataType::F8_E4M3) => DType::F8E4M3,
            Some(DataType::BF16) => DType::BF16,
            Some(DataType::F16) => DType::F16,
            Some(DataType::F32) => DType::F32,
            Some(DataType::F64) => DType::F64,
            _ => bail!("candle's tensors cannot have the type of {source}"),
        };
        Ok(Self { source, dtype, shape: source.shape().unwrap_or_default() })
    }

    /// Whether its bytes can go straight into an empty tensor. candle widens `U16`, and makes
    /// tensors of the types that it cannot compute with only from bytes on the host.
    fn loads_as_stored(&self) -> bool {
        !self.is_widened()
            && !matches!(self.dtype, DType::F4 | DType::F6E2M3 | DType::F6E3M2 | DType::F8E8M0)
    }

    fn is_widened(&self) -> bool {
        self.source.data_type() == Some(DataType::U16)
    }

    pub(crate) fn read(&self, device: &Device) -> Result<Tensor> {
        let size = usize::try_from(self.source.size())?;
        let mut bytes = Vec::new();
        bytes
            .try_reserve_exact(size)
            .map_err(|error| Error::wrap(error).context(self.source.to_string()))?;
        bytes.resize(size, 0);
        self.source.read_into(&mut bytes).map_err(Error::wrap)?;
        if self.is_widened() {
            let values = bytes.as_chunks().0.iter().map(|&it| u32::from(u16::from_le_bytes(it)));
            return Tensor::from_vec(values.collect(), self.shape, device);
        }
        Tensor::from_raw_buffer(&bytes, self.dtype, self.shape, device)
    }
}

struct Backend {
    weights: Weights,
    /// Each is given out once, so that no two models share one that either may update.
    loaded: Mutex<HashMap<String, Tensor>>,
}

impl SimpleBackend for Backend {
    fn get(
        &self,
        shape: Shape,
        name: &str,
        _: Init,
        dtype: DType,
        device: &Device,
    ) -> Result<Tensor> {
        let tensor = self.get_unchecked(name, dtype, device)?;
        if *tensor.shape() != shape {
            let msg = format!("shape mismatch for {name}");
            let error =
                Error::UnexpectedShape { msg, expected: shape, got: tensor.shape().clone() };
            return Err(error.bt());
        }
        Ok(tensor)
    }

    fn get_unchecked(&self, name: &str, dtype: DType, device: &Device) -> Result<Tensor> {
        let loaded = self.loaded.lock().unwrap_or_else(PoisonError::into_inner).remove(name);
        let tensor = match (loaded, self.weights.tensor(name)) {
            (Some(loaded), _) => loaded.to_device(device)?,
            (None, Ok(source)) => Stored::of(source)?.read(device)?,
            // Models match on this variant, to try another name.
            (None, Err(_)) => return Err(Error::CannotFindTensor { path: name.into() }.bt()),
        };
        tensor.to_dtype(dtype)
    }

    fn contains_tensor(&self, name: &str) -> bool {
        self.weights.tensor(name).is_ok()
    }
}
