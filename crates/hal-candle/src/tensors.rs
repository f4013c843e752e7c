//! Copying tensors.

use candle_core::{Result, Tensor};

use crate::cuda;

/// Contiguous copies, with memory of their own and no history for gradients.
pub(crate) fn copies<'a>(tensors: impl IntoIterator<Item = &'a Tensor>) -> Result<Vec<Tensor>> {
    tensors.into_iter().map(copy).collect()
}

fn copy(source: &Tensor) -> Result<Tensor> {
    if !source.is_contiguous() {
        return source.detach().force_contiguous();
    }
    // SAFETY: all of it is written at once.
    let target = unsafe { source.empty_like() }?;
    overwrite([&target], [source]).map(|()| target)
}

/// Copies each source into its target, which is contiguous and of the same shape and type.
pub(crate) fn overwrite<'a>(
    targets: impl IntoIterator<Item = &'a Tensor>,
    sources: impl IntoIterator<Item = &'a Tensor>,
) -> Result<()> {
    for (target, source) in targets.into_iter().zip(sources) {
        let source = source.contiguous()?;
        if target.device().is_cuda() {
            // `slice_set` is slower there, and lacks some types.
            cuda::copy_bytes(target, &source)?;
        } else {
            target.flatten_all()?.slice_set(&source.flatten_all()?, 0, 0)?;
        }
    }
    Ok(())
}

/// Runs `function`, and then gives `state` the contents that it had before.
pub(crate) fn preserving<T>(state: &[Tensor], function: impl FnOnce() -> Result<T>) -> Result<T> {
    let saved = copies(state)?;
    let result = function();
    let restored = overwrite(state, &saved);
    result.and_then(|value| restored.map(|()| value))
}
