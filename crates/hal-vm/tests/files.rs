//! What a module tells of itself, and files that are not what they should be.

use hal_core::{Error, ErrorKind};
use hal_vm::{ElementType, Module, ValueType};

const MODEL: &[u8] = include_bytes!("fixtures/model.vmfb");
const SCRIPT: &[u8] = include_bytes!("fixtures/script.vmfb");
const IMPORTS: &[u8] = include_bytes!("fixtures/imports.vmfb");
const ARITHMETIC: &[u8] = include_bytes!("fixtures/arithmetic.vmfb");

/// The flatbuffer and all after it, as if compiled with no zip: nothing then has a checksum.
fn bare(zip: &[u8]) -> Vec<u8> {
    zip[64..].to_vec()
}

/// Overwrites each occurrence of `from`.
fn patched(zip: &[u8], from: &[u8], to: &[u8]) -> Vec<u8> {
    let mut file = bare(zip);
    let starts: Vec<_> = (0..file.len()).filter(|&at| file[at..].starts_with(from)).collect();
    assert!(!starts.is_empty());
    starts.into_iter().for_each(|at| file[at..at + to.len()].copy_from_slice(to));
    file
}

fn refusal(file: Vec<u8>) -> Error {
    let device = cpu_hal::open("cpu").unwrap();
    // SAFETY: the tests change only names and versions, and never call a kernel.
    Module::new(file).and_then(|module| unsafe { module.load(&device) }).unwrap_err()
}

#[track_caller]
fn assert_says(error: Error, kind: ErrorKind, causes: &[&str]) {
    let names_all = causes.iter().all(|cause| error.to_string().contains(cause));
    assert!(error.kind() == kind && names_all, "{error:?}");
}

#[test]
fn a_module_lists_its_functions_targets_and_executables() {
    let module = Module::new(MODEL).unwrap();
    let names: Vec<_> = module.functions().iter().map(|function| function.name()).collect();
    assert_eq!(names, ["double", "square", "layers", "triple_until", "pick", "negate$async"]);
    let pick = module.function("pick").unwrap();
    assert_eq!(pick.to_string(), "pick(%input0: tensor<4xf32>, %input1: index) -> (%output0: f32)");
    assert_eq!(pick.inputs(), [ValueType::Ref, ValueType::I64]);
    assert_eq!(module.function("negate$async").unwrap().inputs(), [ValueType::Ref]);
    assert_eq!(module.targets(), ["cuda", "local"]);
    assert!(module.imports().any(|import| import == "hal.fence.await"));

    let executables = module.executables();
    assert!(executables.len() >= 10);
    for pair in executables.chunks(2) {
        assert_eq!((pair[0].format, &pair[0].image[..4]), ("cuda-nvptx-fb", &b"CDA1"[..]));
        assert_eq!((pair[1].format, &pair[1].image[..4]), ("embedded-elf-x86_64", &b"\x7fELF"[..]));
    }
    let script = Module::new(bare(SCRIPT)).unwrap();
    assert_eq!(script.function("gcd").unwrap().to_string(), "gcd(i64, i64) -> (i64)");
}

#[test]
fn a_function_tells_its_tensors_whether_or_not_they_are_declared() {
    let imported = Module::new(include_bytes!("fixtures/imported.vmfb")).unwrap();
    for name in ["scale", "scale$async"] {
        let tensors = "(tensor<?x3xf32>, tensor<3xi64>)";
        let function = imported.function(name).unwrap();
        assert_eq!(function.to_string(), format!("{name}{tensors} -> {tensors}"));
        assert_eq!(function.output_info()[0].shape(), Some(&[None, Some(3)][..]));
        assert_eq!(function.input_info()[1].element_type(), Some(ElementType::I64));
    }

    // This one only passes its input on, and asserts nothing.
    let application = Module::new(include_bytes!("fixtures/application.vmfb")).unwrap();
    let x = &application.function("main").unwrap().input_info()[0];
    assert_eq!((x.name(), x.shape()), (None, Some(&[Some(4)][..])));

    let library = Module::new(include_bytes!("fixtures/library.vmfb")).unwrap();
    assert_eq!(library.function("step").unwrap().output_info()[0].name(), Some("y"));
    let model = Module::new(MODEL).unwrap();
    assert_eq!(model.function("pick").unwrap().input_info()[1].shape(), None);
}

#[test]
fn other_files_are_refused_by_name() {
    for file in [&b""[..], b"func.func @main() {\n  return\n}\n", &[0; 4096]] {
        assert_says(refusal(file.to_vec()), ErrorKind::InvalidArgument, &["not a module"]);
    }
    assert_says(Module::open("absent.vmfb").unwrap_err(), ErrorKind::NotFound, &["absent.vmfb"]);
}

#[test]
fn another_bytecode_version_names_both_and_the_compiler() {
    let error = refusal(patched(SCRIPT, &[0, 0, 17, 0], &[0, 0, 15, 0]));
    assert_says(error, ErrorKind::Incompatible, &["15.0", "17.0", "iree-base-compiler==3.14.0"]);
}

#[test]
fn imports_that_are_unknown_or_differ_are_named() {
    let unknown = refusal(patched(IMPORTS, b"hal.fence.query", b"hal.fence.qeury"));
    assert_says(unknown, ErrorKind::Unsupported, &["hal.fence.qeury"]);
    let differs = refusal(patched(IMPORTS, b"0rIi_i", b"0rIf_i"));
    assert_says(differs, ErrorKind::Incompatible, &["hal.buffer.load", "0rIf_i", "0rIi_i"]);
}

#[test]
fn a_module_for_another_device_names_both_sides() {
    let error = refusal(patched(MODEL, b"embedded-elf-x86_64", b"embedded-elf-mips64"));
    let causes = ["cuda-nvptx-fb", "embedded-elf-mips64", "a cpu device loads"];
    assert_says(error, ErrorKind::Incompatible, &causes);
}

#[test]
fn every_truncation_is_refused() {
    for len in (0..SCRIPT.len()).chain((0..MODEL.len()).step_by(61)) {
        for file in [SCRIPT, MODEL].into_iter().filter(|file| len < file.len()) {
            assert_eq!(Module::new(&file[..len]).unwrap_err().kind(), ErrorKind::InvalidArgument);
        }
    }
}

#[test]
fn a_damaged_kernel_is_refused() {
    let module = Module::new(MODEL).unwrap();
    for executable in module.executables() {
        let mut file = MODEL.to_vec();
        file[executable.image.as_ptr().addr() - MODEL.as_ptr().addr() + 500] ^= 1;
        assert_says(refusal(file), ErrorKind::InvalidArgument, &["damaged", "wrong checksum"]);
    }
}

/// Changes a few bytes of the flatbuffer, and of no kernel.
fn mutated(zip: &[u8], random: &mut fastrand::Rng) -> Vec<u8> {
    let mut file = bare(zip);
    let len = u32::from_le_bytes(*file.first_chunk().unwrap()) as usize;
    for _ in 0..random.usize(1..4) {
        let byte = &mut file[random.usize(..len)];
        *byte = [random.u8(..), *byte ^ (1 << random.u8(..8)), 0, 0xff][random.usize(..4)];
    }
    file
}

#[test]
fn mutated_files_without_checksums_never_panic_the_verifier() {
    let (mut random, mut accepted) = (fastrand::Rng::with_seed(1), 0);
    for zip in [MODEL, SCRIPT, IMPORTS].into_iter().cycle().take(3000) {
        if let Ok(module) = Module::new(mutated(zip, &mut random)) {
            drop((module.targets(), module.executables(), format!("{module:?}")));
            accepted += 1;
        }
    }
    assert!((300..2700).contains(&accepted), "{accepted} of 3000 were accepted");
}

#[test]
fn mutated_programs_that_verify_never_panic_the_interpreter() {
    let (mut random, device, mut calls) =
        (fastrand::Rng::with_seed(2), cpu_hal::open("cpu").unwrap(), 0);
    for _ in 0..3000 {
        let Ok(module) = Module::new(mutated(ARITHMETIC, &mut random)) else { continue };
        // SAFETY: the fixture has no kernels.
        let Ok(mut model) = (unsafe { module.load(&device) }) else { continue };
        for function in module.functions() {
            let inputs: Vec<_> =
                function.inputs().iter().map(|_| random.i32(-9..9).into()).collect();
            calls += u32::from(model.call(function.name(), &inputs).is_ok());
        }
    }
    assert!(calls > 1000, "only {calls} calls ran");
}
