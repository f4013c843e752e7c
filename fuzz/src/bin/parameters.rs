//! Parameter archives.
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let mut parameters = hal_vm::Parameters::new();
    let added = parameters.add_bytes("model", bytes.to_vec());
    for entry in parameters.entries() {
        assert!(added.is_ok(), "a refused file added {:?}", entry.key);
        assert!(entry.splat.is_some() || entry.size as usize <= bytes.len());
    }
});
