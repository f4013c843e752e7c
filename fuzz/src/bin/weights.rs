//! Files of weights: `.irpa`, GGUF and safetensors.
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let Ok(weights) = hal_weights::Weights::from_bytes(bytes.to_vec()) else { return };
    for tensor in weights.tensors() {
        assert!(tensor.splat().is_some() || tensor.size() as usize <= bytes.len());
        let start = tensor.part(0..tensor.size().min(64)).unwrap();
        start.read_into(&mut vec![0; start.size() as usize]).unwrap();
    }
});
