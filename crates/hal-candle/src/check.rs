//! Comparing a replay with an eager run.

use candle_core::{Result, Tensor, bail};

/// What one run left behind.
pub(crate) struct Outcome {
    pub(crate) outputs: Vec<Tensor>,
    pub(crate) state: Vec<Tensor>,
}

pub(crate) fn compare(name: &str, eager: &Outcome, replayed: &Outcome) -> Result<()> {
    let outputs = difference("output", &eager.outputs, &replayed.outputs)?;
    if let Some(difference) = outputs.or(difference("state", &eager.state, &replayed.state)?) {
        bail!(
            "a replay of {name:?} differs from an eager run, in {difference}. The closure depends \
             on something that a replay does not repeat: make values from the host and random \
             numbers inputs, and declare tensors that it updates with `Options::state`"
        );
    }
    Ok(())
}

/// Where the first difference is, if there is one. Bits are compared, so NaN equals itself.
fn difference(role: &str, eager: &[Tensor], replayed: &[Tensor]) -> Result<Option<String>> {
    if eager.len() != replayed.len() {
        return Ok(Some(format!("the number of {role}s")));
    }
    for (index, (eager, replayed)) in eager.iter().zip(replayed).enumerate() {
        if eager.shape() != replayed.shape() || eager.dtype() != replayed.dtype() {
            return Ok(Some(format!("the shape or type of {role} {index}")));
        }
        if let Some(byte) = bytes(eager)?.iter().zip(bytes(replayed)?).position(|(a, b)| *a != b) {
            let element = byte / eager.dtype().size_in_bytes();
            return Ok(Some(format!("element {element} of {role} {index}")));
        }
    }
    Ok(None)
}

fn bytes(tensor: &Tensor) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    tensor.write_bytes(&mut bytes).map(|()| bytes)
}
