//! Expected values come from the fixtures' sources, in `tests/fixtures/src`.

use flatbuffers::FlatBufferBuilder;
use hal_core::ErrorKind::{self, Incompatible, InvalidArgument, OutOfRange};
use hal_core::Param::{self, Word};

use super::{Format, Image, SharedMemoryUse};
use crate::generated::{iree_cda1, iree_cuda};

const BINDING: Param = Param::Buffer { alignment: 16 };
const HEADER: &str = ".version 8.0\n.target sm_80\n.address_size 64\n";

const fn value(size: u32) -> Param {
    Param::Value { size }
}

fn fixtures_dir() -> std::path::PathBuf {
    [env!("CARGO_MANIFEST_DIR"), "tests", "fixtures"].iter().collect()
}

fn fixture(name: &str) -> Vec<u8> {
    std::fs::read(fixtures_dir().join(name)).unwrap()
}

fn all_fixtures() -> Vec<(String, Vec<u8>)> {
    let names = std::fs::read_dir(fixtures_dir()).unwrap();
    let mut names: Vec<_> = names.map(|f| f.unwrap().file_name().into_string().unwrap()).collect();
    names.retain(|name| [".ptx", ".cubin", ".fatbin", ".fb"].iter().any(|end| name.ends_with(end)));
    names.sort();
    assert!(names.len() >= 14);
    names.into_iter().map(|name| (name.clone(), fixture(&name))).collect()
}

fn parse(name: &str) -> Image {
    Image::parse(&fixture(name)).unwrap()
}

fn export<'a>(image: &'a Image, name: &str) -> &'a super::Export {
    image.exports.iter().find(|export| export.info.name == name).unwrap()
}

fn params<'a>(image: &'a Image, name: &str) -> &'a [Param] {
    export(image, name).info.params.as_deref().unwrap()
}

#[track_caller]
fn assert_refused(bytes: impl AsRef<[u8]>, kind: ErrorKind, words: &str) {
    let error = Image::parse(bytes.as_ref()).unwrap_err();
    assert!(error.kind() == kind && error.to_string().contains(words), "{error:?}");
}

fn patched(name: &str, offset: usize, patch: &[u8]) -> Vec<u8> {
    let mut bytes = fixture(name);
    bytes[offset..][..patch.len()].copy_from_slice(patch);
    bytes
}

#[test]
fn a_c_signature_reads_the_same_in_every_format() {
    for (name, format, architectures, ptx_version) in [
        ("mixed.ptx", Format::Ptx, &["compute_75"][..], Some((8, 0))),
        ("mixed.cubin", Format::Cubin, &["sm_90"], None),
        ("mixed.fatbin", Format::Fatbin, &["compute_75", "sm_90"], Some((9, 0))),
        ("mixed-lz4.fatbin", Format::Fatbin, &["compute_75", "sm_100", "sm_90"], Some((9, 0))),
    ] {
        let image = parse(name);
        let mut found: Vec<_> = image.architectures().collect();
        found.sort_unstable();
        assert_eq!((image.format(), &*found), (format, architectures));
        assert_eq!((image.ptx_version(), image.kernels().len()), (ptx_version, 2));
        let expected = [value(1), Word, Word, value(2), value(24), value(4), Word];
        assert_eq!(params(&image, "mixed"), expected, "{name}");
        assert_eq!(params(&image, "nothing"), [], "{name}");
    }
}

#[test]
fn nvccs_kernels_have_the_globals_that_they_may_touch() {
    use hal_core::backend::Access::{MayWrite, Read, Write};
    let globals = |name: &str, kernel: &str| {
        let globals = parse(name).modules[0].symbols.globals_of(kernel.as_bytes());
        Vec::from_iter(globals.into_iter().map(|it| (it.name, it.access)))
    };
    assert_eq!(
        globals("hidden.ptx", "read_late"),
        [("offset".into(), Read), ("scale".into(), Read)]
    );
    assert_eq!(globals("hidden.ptx", "write_late"), [("offset".into(), Write)]);
    assert_eq!(globals("hidden.ptx", "sine"), []);
    assert_eq!(
        globals("hidden.cubin", "sine"),
        [("offset".into(), MayWrite), ("scale".into(), Read)]
    );
}

#[test]
fn an_iree_kernel_stores_only_through_its_result_and_can_launch_early() {
    let image = parse("multiply-iree-3.14.fb").rewritten();
    let uses = image.exports[0].info.param_uses[..3].iter().map(|it| it.is_read_only());
    assert_eq!(Vec::from_iter(uses), [true, true, false]);
    assert!(image.exports[0].needs.early_launch);
}

#[test]
fn all_three_iree_containers_give_bindings_then_constants() {
    for (name, format, constants, threads) in [
        ("multiply-iree-3.14.fb", Format::Iree, 4, 32),
        ("multiply-iree-3.8.fb", Format::IreeBare, 4, 32),
        ("multiply-iree-2023.fb", Format::IreeLegacy, 2, 64),
    ] {
        let image = parse(name);
        let [kernel] = image.kernels().collect::<Vec<_>>()[..] else { panic!("{name}") };
        assert_eq!((image.format(), image.ptx_version()), (format, Some((7, 6))));
        assert!(kernel.name.starts_with("multiply_dispatch_0"));
        assert_eq!(kernel.params, Some([vec![BINDING; 3], vec![value(4); constants]].concat()));
        assert_eq!(kernel.workgroup_size, Some([threads, 1, 1]));
    }
    let location = parse("multiply-iree-3.14.fb").exports.remove(0).info.location.unwrap();
    assert_eq!((&*location.file, location.line), ("multiply.mlir", 1));
}

#[test]
fn a_required_workgroup_size_is_read_and_a_maximum_is_not_taken_for_one() {
    for name in ["src/bounds.ptx", "bounds-cuda12.cubin"] {
        let image = parse(name);
        assert_eq!(export(&image, "exact").info.workgroup_size, Some([64, 2, 1]));
        assert_eq!(export(&image, "bounded").info.workgroup_size, None);
        assert_eq!(params(&image, "exact"), [Word, value(12)]);
        assert_eq!(params(&image, "bounded"), [value(2), Word]);
    }
    assert!(parse("bounds-cuda12.cubin").architectures().eq(["sm_90"]));
}

#[test]
fn a_triton_kernel_shows_its_warps_and_its_two_scratch_pointers() {
    let image = parse("triton/softmax.cubin");
    assert_eq!(params(&image, "softmax"), [Word, Word, value(4), Word, Word]);
    assert_eq!(export(&image, "softmax").info.workgroup_size, Some([128, 1, 1]));
    assert!(image.architectures().eq(["sm_90a"]));
}

#[test]
fn a_compiled_in_cluster_size_is_read() {
    for image in [parse("hopper.ptx"), parse("hopper.cubin")] {
        assert_eq!(export(&image, "rotate_by_fours").info.cluster_size, Some([4, 1, 1]));
        assert_eq!(export(&image, "rotate").info.cluster_size, None);
    }
    assert!(parse("hopper.cubin").architectures().eq(["sm_90a"]));
}

#[test]
fn a_grid_that_counts_clusters_is_noticed() {
    let ptx = format!("{HEADER}.entry count_groups .blocksareclusters .reqnctapercluster 2 {{}}");
    for image in [Image::parse(ptx.as_bytes()).unwrap(), parse("clustered.cubin")] {
        let export = export(&image, "count_groups");
        assert!(export.needs.grid_in_clusters && export.info.cluster_size == Some([2, 1, 1]));
    }
    assert!(!export(&parse("hopper.cubin"), "rotate_by_fours").needs.grid_in_clusters);
}

#[test]
fn what_a_kernel_needs_of_its_launch_is_read() {
    let image = parse("demanding.ptx");
    let needs = |name| export(&image, name).needs;
    assert_eq!(
        ["exchange", "maybe_reverse", "always_reverse"].map(|name| needs(name).shared_memory),
        [SharedMemoryUse::None, SharedMemoryUse::Possible, SharedMemoryUse::Always]
    );
    assert!(needs("exchange").grid_barrier && !needs("always_reverse").grid_barrier);
    let triton = parse("triton/softmax.cubin");
    assert_eq!(export(&triton, "softmax").needs.shared_memory, SharedMemoryUse::Possible);
    assert!(parse("nested.ptx").modules[0].calls_device_runtime);
    assert!(!image.modules[0].calls_device_runtime);
}

#[test]
fn the_parts_of_a_concatenated_fatbin_are_read() {
    let image = parse("concatenated.fatbin");
    assert!(image.architectures().eq(["compute_75", "compute_90"]));
    assert!(image.kernels().eq(parse("mixed.ptx").kernels().chain(parse("hopper.ptx").kernels())));
    let for_driver = image.modules[0].code.as_bytes();
    assert!(for_driver.windows(12).any(|it| it == b".entry mixed"), "the parts are still packed");
}

#[test]
fn comments_in_any_encoding_reach_the_driver_as_ascii() {
    let ptx = [b"// gr\xf6\xdfe\n", format!("{HEADER}/* → */ .entry k {{}}").as_bytes()].concat();
    let image = Image::parse(&ptx).unwrap();
    let expected = format!("// gr??e\n{HEADER}/* ??? */ .entry k {{}}\0");
    assert!(image.modules[0].code.as_bytes().starts_with(expected.as_bytes()));
}

#[test]
fn parameters_over_4_kib_are_read() {
    assert_eq!(params(&parse("wide.cubin"), "pick"), [value(4400), value(4), Word]);
}

#[test]
fn ptx_as_editors_save_it_reaches_the_driver_clean() {
    let crlf = String::from_utf8(fixture("mixed.ptx")).unwrap().replace('\n', "\r\n");
    let image = Image::parse(format!("\u{feff}{crlf}\0").as_bytes()).unwrap();
    assert!(image.kernels().eq(parse("mixed.ptx").kernels()));
    let code = &image.modules[0].code;
    assert!(code.as_bytes().starts_with(format!("{crlf}\0").as_bytes()));
    assert_eq!(code.as_ptr().addr() % 8, 0);
}

#[test]
fn only_kernels_with_a_body_are_exported() {
    let ptx = format!(
        r#"//  CUDA .entry in_a_comment() {{
        {HEADER} /* .entry in_a_block() {{ */ .file 1 "dir//{{.entry in_a_string.cu"
        .entry real(.param.u32 a);
        .func (.param .b32 r) helper(.param .b64 a) {{ {{ ret; }} }}
        .entry real(.param.u32/**/a) .pragma "nounroll"; .reqntid 0x20 {{ ret; }}
        .entry bare {{ ret; }}
        .entry textured(.param .texref t) {{ ret; }}"#
    );
    let image = Image::parse(ptx.as_bytes()).unwrap();
    assert!(image.kernels().map(|kernel| &kernel.name).eq(["real", "bare", "textured"]));
    assert_eq!(params(&image, "real"), [value(4)]);
    assert_eq!(export(&image, "real").info.workgroup_size, Some([32, 1, 1]));
    assert_eq!(export(&image, "textured").info.params, None);
}

#[test]
fn bad_ptx_is_refused_with_its_line() {
    assert_refused(format!("{HEADER}.entry k(.param .u32 a b) {{}}"), InvalidArgument, "line 4");
    assert_refused(format!("{HEADER}.entry k() {{ ret;"), InvalidArgument, "truncated");
    assert_refused(format!("{HEADER}\0.entry k() {{}}"), InvalidArgument, "NUL");
    assert_refused(format!("{HEADER}.entry k {{}} .entry k {{}}"), InvalidArgument, "two kernels");
    assert_refused(HEADER.replace("64", "32"), Incompatible, "32-bit");
}

#[test]
fn files_given_by_mistake_are_named() {
    assert_refused([], InvalidArgument, "empty");
    assert_refused(b"PK\x03\x04\x2d\0\0\0", InvalidArgument, ".vmfb");
    assert_refused(b"\x40\0\0\0\x08\0\0\0IREE", InvalidArgument, ".vmfb");
    assert_refused(fixture("src/mixed.cu"), InvalidArgument, "CUDA C++ source");
    assert_refused(fixture("src/multiply.mlir"), InvalidArgument, "MLIR");
    assert_refused(patched("mixed.cubin", 18, &[62, 0]), InvalidArgument, "for a CPU");
    assert_refused(b"\xff\xfe.\0v\0", InvalidArgument, "UTF-16");
}

#[test]
fn headers_are_checked() {
    assert_refused(patched("multiply-iree-3.14.fb", 4, &[1]), Incompatible, "version 1");
    assert_refused(patched("multiply-iree-3.14.fb", 8, &[0xff; 8]), InvalidArgument, "truncated");
    assert_refused(patched("multiply-iree-3.14.fb", 8, &[0; 8]), InvalidArgument, "no `CDA1`");
    assert_refused(patched("mixed.fatbin", 4, &[2]), Incompatible, "version 2");
    assert_refused(patched("mixed-lz4.fatbin", 16 + 60, &[1]), OutOfRange, "limit");
    let trailing = [fixture("multiply-iree-3.14.fb"), vec![7; 5]].concat();
    assert_eq!(Image::parse(&trailing).unwrap().kernels().len(), 1);
}

#[test]
fn a_fatbin_keeps_what_its_members_agree_on() {
    let member = |code: &str| {
        let code = format!("{HEADER}{code}");
        let sizes = [1 | 64 << 32, code.len() as u64, 0, 0, 0, 0, 0, 0].map(u64::to_le_bytes);
        [sizes.as_flattened(), code.as_bytes()].concat()
    };
    let body = [
        member(".entry same(.param .u32 a) .reqntid 32 {} .entry other(.param .u32 a) {}"),
        member(".entry same(.param .u32 a) .reqntid 64 {} .entry other() {} .entry new() {}"),
    ];
    let body = body.concat();
    let fatbin = [&fixture("mixed.fatbin")[..8], &(body.len() as u64).to_le_bytes(), &body];
    let image = Image::parse(&fatbin.concat()).unwrap();
    assert_eq!(params(&image, "same"), [value(4)]);
    assert_eq!(export(&image, "same").info.workgroup_size, None);
    assert_eq!(export(&image, "other").info.params, None);
    assert_eq!(params(&image, "new"), []);
}

/// An export of a `CDA1` container that a test builds.
#[derive(Clone, Copy)]
struct Declared {
    module: u32,
    symbol: &'static str,
    name: Option<&'static str>,
    dims: [u32; 3],
    bindings: usize,
    constants: u32,
}

const GOOD: Declared =
    Declared { module: 0, symbol: "k", name: None, dims: [32, 2, 1], bindings: 1, constants: 1 };

fn code() -> Vec<u8> {
    format!("{HEADER}.entry k(.param .u64 a, .param .u32 b) .maxntid 64 {{}} .entry idle() {{}}")
        .into()
}

fn cda1(code: &[u8], exports: &[Declared]) -> Vec<u8> {
    let builder = &mut FlatBufferBuilder::new();
    let exports = exports.iter().map(|export| {
        let [x, y, z] = export.dims;
        let args = iree_cda1::ExportArgs {
            module_ordinal: export.module,
            symbol: Some(builder.create_string(export.symbol)),
            block_dims: Some(&iree_cda1::BlockDims::new(x, y, z)),
            shared_memory: 4096,
            constant_count: export.constants,
            binding_flags: Some(builder.create_vector(&vec![0u64; export.bindings])),
            debug_info: None,
            name: export.name.map(|name| builder.create_string(name)),
        };
        iree_cda1::Export::create(builder, &args)
    });
    let exports: Vec<_> = exports.collect();
    let exports = Some(builder.create_vector(&exports));
    let code = Some(builder.create_vector(code));
    let module = iree_cda1::Module::create(builder, &iree_cda1::ModuleArgs { code });
    let modules = Some(builder.create_vector(&[module]));
    let root =
        iree_cda1::Executable::create(builder, &iree_cda1::ExecutableArgs { exports, modules });
    iree_cda1::finish_executable_buffer(builder, root);
    builder.finished_data().to_vec()
}

fn legacy(symbol: &str, shared_memory: &[u32]) -> Vec<u8> {
    let builder = &mut FlatBufferBuilder::new();
    let symbol = builder.create_string(symbol);
    let args = iree_cuda::ExecutableArgs {
        symbols: Some(builder.create_vector(&[symbol])),
        block_dims: Some(builder.create_vector(&[iree_cuda::BlockDims::new(32, 1, 1)])),
        shared_memory: Some(builder.create_vector(shared_memory)),
        code: Some(builder.create_vector(&code())),
        locations: None,
    };
    let root = iree_cuda::Executable::create(builder, &args);
    iree_cuda::finish_executable_buffer(builder, root);
    builder.finished_data().to_vec()
}

#[test]
fn an_export_is_found_by_its_name_and_loaded_by_its_symbol() {
    let image =
        Image::parse(&cda1(&code(), &[Declared { name: Some("k$async"), ..GOOD }])).unwrap();
    let export = export(&image, "k$async");
    assert_eq!((&*export.symbol, export.module, export.info.shared_memory), (c"k", 0, 4096));
}

#[test]
fn an_idle_kernel_keeps_its_declared_parameters() {
    let idle = Declared { symbol: "idle", dims: [0; 3], ..GOOD };
    let image = Image::parse(&cda1(&code(), &[idle])).unwrap();
    assert_eq!(params(&image, "idle"), [BINDING, value(4)]);
    assert_eq!(image.exports[0].info.workgroup_size, None);
    assert_eq!(Image::parse(&legacy("idle", &[0])).unwrap().exports[0].info.params, None);
}

#[test]
fn a_cubin_in_a_container_is_checked_too() {
    let rotate = [Declared { symbol: "rotate", bindings: 2, constants: 0, ..GOOD }];
    let cubin = fixture("hopper.cubin");
    assert_eq!(params(&Image::parse(&cda1(&cubin, &rotate)).unwrap(), "rotate"), [BINDING; 2]);
    assert_refused(cda1(&cubin[..cubin.len() - 1], &rotate), InvalidArgument, "truncated");
}

#[test]
fn declarations_that_contradict_the_code_or_cuda_are_refused() {
    for (export, kind, words) in [
        (Declared { module: 1, ..GOOD }, InvalidArgument, "module 1 of 1"),
        (Declared { symbol: "gone", ..GOOD }, InvalidArgument, "not in its code"),
        (Declared { name: Some(""), ..GOOD }, InvalidArgument, "no name"),
        (Declared { bindings: 2, constants: 0, ..GOOD }, InvalidArgument, "[8, 4] bytes"),
        (Declared { constants: 0, ..GOOD }, InvalidArgument, "[8, 4] bytes"),
        (Declared { symbol: "idle", constants: u32::MAX, ..GOOD }, OutOfRange, "limit"),
        (Declared { dims: [32, 0, 1], ..GOOD }, InvalidArgument, "a zero"),
        (Declared { dims: [64, 2, 1], ..GOOD }, InvalidArgument, "at most 64"),
        (Declared { dims: [1 << 16, 1 << 16, 1], ..GOOD }, OutOfRange, "1024 threads"),
        (Declared { dims: [1, 1, 65], ..GOOD }, OutOfRange, "64 along z"),
    ] {
        assert_refused(cda1(&code(), &[export]), kind, words);
    }
    assert_refused(cda1(&code(), &[GOOD, GOOD]), InvalidArgument, "two kernels");
    assert_refused(cda1(&[], &[]), InvalidArgument, "empty");
    assert_refused(legacy("k", &[]), InvalidArgument, "0 shared memory sizes");
}

#[test]
fn truncation_is_refused_or_changes_no_kernel() {
    for (name, bytes) in all_fixtures() {
        let whole = Image::parse(&bytes).unwrap();
        // Every cut near either end, where the headers and tables are, and some between.
        let cuts = (0..bytes.len()).filter(|&n| n < 200 || bytes.len() - n < 200 || n % 37 == 0);
        for len in cuts {
            let Ok(cut) = Image::parse(&bytes[..len]) else { continue };
            // PTX may end between kernels, and a bare flatbuffer ends in padding.
            assert!(matches!(cut.format(), Format::Ptx | Format::IreeBare | Format::IreeLegacy));
            assert!(cut.kernels().eq(whole.kernels().take(cut.kernels().len())), "{name}: {len}");
        }
    }
}

#[test]
fn mutation_never_panics() {
    let mut rng = fastrand::Rng::with_seed(1);
    for (name, original) in all_fixtures() {
        let mut refused = 0;
        for _ in 0..1000 {
            let mut bytes = original.clone();
            for _ in 0..rng.u32(1..=4) {
                let end = if rng.bool() { 256 } else { bytes.len() };
                let at = rng.usize(..end - 8);
                match rng.u32(..4) {
                    0 => bytes[at] ^= 1 << rng.u32(..8),
                    1 => bytes[at] = rng.u8(..),
                    2 => bytes[at..][..rng.usize(1..=8)].fill(if rng.bool() { 0 } else { 0xff }),
                    _ => bytes.copy_within(at..at + 8, rng.usize(..end - 8)),
                }
            }
            refused += u32::from(Image::parse(&bytes).map(Image::rewritten).is_err());
        }
        assert!(refused > 0, "{name}");
    }
}
