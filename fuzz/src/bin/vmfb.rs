//! Compiled programs: the archive, the flatbuffer and the verifier. Running one needs trust.
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    if let Ok(module) = hal_vm::Module::new(bytes.to_vec()) {
        assert!(module.functions().iter().all(|it| module.function(it.name()).is_ok()));
        std::hint::black_box((module.imports().count(), module.targets(), module.executables()));
    }
});
