//! Loads a model's weights onto any [`hal_core`] device, at the speed of its bus.
//!
//! ```
//! use hal_weights::{DataType, Weights};
//!
//! # fn main() -> hal_core::Result<()> {
//! # let path = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/sharded");
//! let weights = Weights::open(path)?; // a file, an index or a folder
//! let bias = weights.tensor("bias")?;
//! assert_eq!((bias.data_type(), bias.shape()), (Some(DataType::F32), Some(&[3][..])));
//!
//! let device = cpu_hal::open("cpu")?; // or cuda_hal::open("cuda://0")
//! let buffers = weights.load(&device)?;
//! assert_eq!(buffers["bias"].download::<f32>()?, [0.5, -1.5, 3.0]);
//! # Ok(()) }
//! ```
//!
//! - [`Weights`] lists the [`Tensor`]s of a `.safetensors` file, a sharded checkpoint, a GGUF file
//!   or an `.irpa` archive. Opening reads only headers and [metadata](Weights::metadata).
//! - A [`Load`] copies some tensors, or parts of them, into new or given buffers, with [`Progress`].
//!
//! Bytes arrive as the file has them: nothing is converted or dequantized.

mod checkpoint;
mod data_type;
mod file;
mod format;
mod json;
mod limits;
mod load;
mod mapping;
mod metadata;
mod ranges;
mod source;
mod tensor;
mod weights;

pub use data_type::DataType;
pub use format::Format;
pub use load::{Load, Progress};
pub use metadata::Value;
pub use tensor::Tensor;
pub use weights::Weights;
