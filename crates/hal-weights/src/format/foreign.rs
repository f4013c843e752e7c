//! Recognizes files that people mistake for weights that we read, and says what to do about each.

use hal_core::{Error, error};

/// How much of a file's start [`explain`] needs.
pub(super) const START_SIZE: u64 = 512;

const PYTORCH: &str = "it is a PyTorch checkpoint, which is a pickled program. Convert it in \
    Python: safetensors.torch.save_file(torch.load(FILE, map_location=\"cpu\", weights_only=True), \
    \"model.safetensors\"), or for a transformers model, from_pretrained and then save_pretrained";
const NUMPY: &str = "it holds NumPy arrays. Convert it in Python: load them with numpy.load, and \
    pass a dict of them to safetensors.numpy.save_file";
const OTHER_FRAMEWORK: &str = "it holds Keras, TensorFlow or Flax weights. Load them with that \
    framework, and save them with safetensors.tensorflow.save_file or safetensors.flax.save_file";
const ONNX: &str = "it is an ONNX model. Extract its weights with `iree-import-onnx FILE \
    --externalize-params --save-params-to model.irpa`";
const GGML: &str = "it is in one of the GGML formats that came before GGUF. Convert it with \
    llama.cpp's convert_llama_ggml_to_gguf.py";

/// The extensions of other frameworks' weights.
pub(crate) const EXTENSIONS: &[&str] =
    &["bin", "pt", "pth", "ckpt", "h5", "msgpack", "npz", "onnx"];

/// The error for a file in none of our formats. It is `Unsupported` if the file holds weights.
pub(super) fn explain(start: &[u8], extension: &str) -> Error {
    let contains = |text: &[u8]| start.windows(text.len()).any(|bytes| bytes == text);
    let is_zip = start.starts_with(b"PK\x03\x04");
    let advice = match start {
        [] => return error!(InvalidArgument, "the file is empty"),
        _ if start.starts_with(b"version https://git-lfs") => {
            return error!(
                InvalidArgument,
                "it is a Git LFS pointer, not weights: run `git lfs pull`"
            );
        }
        // `torch.save` writes the pickle first, and TorchScript the tensors.
        _ if is_zip && (contains(b"/data.pkl") || contains(b"/data/0")) => PYTORCH,
        // Before version 1.6 it wrote a bare pickle.
        [0x80, 2..=5, ..] => PYTORCH,
        _ if is_zip && contains(b".npy") || start.starts_with(b"\x93NUMPY") => NUMPY,
        _ if start.starts_with(b"\x89HDF") || extension == "msgpack" => OTHER_FRAMEWORK,
        [0x08, ..] if extension == "onnx" => ONNX,
        [b'l', b'm', b'g', b'g', ..]
        | [b'f', b'm', b'g', b'g', ..]
        | [b't', b'j', b'g', b'g', ..] => GGML,
        _ => {
            let hint = match start.trim_ascii_start() {
                [b'<', ..] => ": it looks like a web page, so download it again from its raw link",
                [b'P', b'K', ..] | [0x1f, 0x8b, ..] => ": it looks like an archive, so unpack it",
                _ => "",
            };
            return error!(
                InvalidArgument,
                "neither an .irpa nor a .safetensors nor a GGUF file{hint}"
            );
        }
    };
    error!(Unsupported, "{advice}")
}
