//! What users of IREE's tools bring to the `hal` binary: their flags, values, modules and weights.

#[allow(dead_code)]
mod common;

use common::{Sandbox, safetensors};
use serde_json::json;

macro_rules! files {
    ($($name:literal from $folder:literal,)*) => {
        [$(($name, &include_bytes!(concat!($folder, $name))[..])),*]
    };
}

const SQUARE: &str = "--module=calls.vmfb --function=square --device=local-task --input=1xi32=7";

fn sandbox() -> Sandbox {
    let sandbox = Sandbox::new("cpu");
    let files = files![
        "narrow.npy" from "fixtures/",
        "narrow.vmfb" from "fixtures/",
        "application.vmfb" from "../../hal-vm/tests/fixtures/",
        "devices-cpus.vmfb" from "../../hal-vm/tests/fixtures/",
        "endless.vmfb" from "../../hal-vm/tests/fixtures/",
        "imported.vmfb" from "../../hal-vm/tests/fixtures/",
        "library.vmfb" from "../../hal-vm/tests/fixtures/",
        "model.gguf" from "../../hal-weights/tests/fixtures/",
        "model.irpa" from "../../hal-weights/tests/fixtures/",
        "sharded/model-00001-of-00002.safetensors" from "../../hal-weights/tests/fixtures/",
        "sharded/model-00002-of-00002.safetensors" from "../../hal-weights/tests/fixtures/",
        "sharded/model.safetensors.index.json" from "../../hal-weights/tests/fixtures/",
    ];
    std::fs::create_dir(sandbox.path("sharded")).unwrap();
    files.iter().for_each(|(name, contents)| sandbox.write(name, contents));
    sandbox
}

#[test]
fn flags_that_only_tune_are_ignored_with_a_warning() {
    let flags = "cuda_use_streams=true cuda_allow_inline_execution cuda_async_allocations=false \
        cuda_tracing=0 cuda_default_index_from_mpi hip_dylib_path=x vulkan_tracing=true \
        task_abort_on_failure task_worker_spin_us=5 task_topology_group_count=1 module_mode=mmap \
        device_allocator=caching device_lead_allocator=0 \
        device_replay_file_policy=reference device_profiling_filter_queue=-1 device_capture_file=";
    let sandbox = sandbox();
    let line: String = flags.split(' ').map(|flag| format!(" --{flag}")).collect();
    for command in ["run", "bench --iterations=1"] {
        let ran = sandbox.hal(&format!("{command} {SQUARE} --output=-{line}")).prints("1xi32=49");
        for name in flags.split(' ').filter_map(|flag| flag.split('=').next()) {
            assert!(ran.stderr.contains(&format!("warning: --{name} is ignored: ")), "{ran:#?}");
        }
        assert!(ran.stderr.contains("--device=cpu?threads=N"));
    }
}

#[test]
fn flags_for_what_we_lack_are_refused_unless_they_are_off() {
    let sandbox = sandbox();
    let flags = "agents_md device_capture_tool device_profiling_mode device_profiling_output \
        device_replay_output dump_task_topologies executable_plugin instrument_file \
        trace_execution benchmark_filter benchmark_list_tests benchmark_out";
    for flag in flags.split(' ') {
        let bench = format!("bench {SQUARE} --iterations=1 --{flag}");
        let ran =
            sandbox.hal(&format!("{bench}=x")).refuses(&format!("--{flag} is not supported: "));
        assert_eq!(ran.status, Some(2));
        assert_eq!(sandbox.hal(&format!("{bench}=")).prints("1 call").stderr, "");
    }
    for flag in ["batch_size=8", "benchmark_format=csv"] {
        sandbox
            .hal(&format!("bench {SQUARE} --{flag}"))
            .refuses(&format!("{flag} is not supported"));
    }
}

#[test]
fn the_other_flags_work() {
    let sandbox = sandbox();
    for listing in ["list_drivers", "list_devices=local-task", "dump_devices"] {
        sandbox.hal(&format!("bench --{listing}")).prints("cpu://0: ");
    }
    let flags = "--benchmark_format=json --benchmark_min_time=4x --benchmark_repetitions=3 \
        --benchmark_min_warmup_time=0.01 --batch_concurrency=2 --batch_size=1 \
        --enable_output_processing --dispatch_statistics --print_statistics --cuda_default_index=0";
    let ran = sandbox.hal(&format!("bench {SQUARE} {flags}")).prints("repetitions");
    assert!(ran.stderr.contains("square_dispatch_0") && ran.stderr.contains("at its peak"));
    let report: serde_json::Value = serde_json::from_str(&ran.stdout).unwrap();
    assert_eq!([&report["calls"], &report["repetitions"][2]["calls"]], [24, 8]);
    assert!(report["calls_per_second_stddev"].is_f64());
}

#[test]
fn bench_warms_up_repeats_and_transfers_as_asked() {
    let sandbox = sandbox();
    let bench = format!("bench {SQUARE} --iterations=5 --repetitions=2 --profile");
    let calls = |flags: &str, name: &str| {
        let ran = sandbox.hal(&format!("{bench}{flags}")).prints("over 2 repetitions");
        let row = ran.stderr.lines().find(|line| line.contains(name));
        row.map_or(0, |row| row.split_whitespace().next().unwrap().parse().unwrap())
    };
    assert_eq!(calls(" --warm-up=0", "square_dispatch"), 10);
    assert_eq!(calls(" --warm-up=7 --expected_output=1xi32=49", "square_dispatch"), 17);
    assert_eq!(calls(" --warm-up=0", "copy"), 0);
    assert_eq!(calls(" --warm-up=0 --transfers", "copy"), 20);
}

#[test]
fn a_repeated_flag_that_is_overridden_gets_a_warning() {
    let earlier = "--module=absent.vmfb --device=vulkan --function=add";
    let ran = sandbox().hal(&format!("run {earlier} {SQUARE}")).prints("1xi32=49");
    for warning in ["--module=absent.vmfb is not", "--device=vulkan is not", "--function is repeat"]
    {
        assert!(ran.stderr.contains(warning), "{ran:#?}");
    }
}

#[test]
fn a_module_imports_from_earlier_ones() {
    let sandbox = sandbox();
    let application = "--module=application.vmfb --input=4xf32=1 2 3 4";
    let ran = sandbox.hal(&format!("run --module=library.vmfb --module=calls.vmfb {application}"));
    assert!(ran.prints("4xf32=5 9 13 17").stderr.contains("--module=calls.vmfb is not used"));
    sandbox.hal(&format!("run {application}")).refuses(r#"imports "library.step""#);
}

#[test]
fn a_module_for_two_devices_takes_two() {
    let sandbox = sandbox();
    let call = "--module=devices-cpus.vmfb --input=4xf32=1 --output=- --device=local-task";
    for command in ["run", "bench --iterations=3 --concurrency=2"] {
        let ran = sandbox.hal(&format!("{command} {call} --device=local-sync"));
        assert_eq!(ran.prints("4xf32=3 21 201 2001").stderr, "");
    }
    sandbox.hal(&format!("run {call}")).refuses("device `b` not found");
}

#[test]
fn a_timeout_stops_a_program_that_loops() {
    let spin = "run --module=endless.vmfb --function=spin --timeout=0.05";
    sandbox().hal(spin).refuses("spin: it took over 50ms");
}

#[test]
fn a_wrong_input_is_named_by_its_position() {
    let sandbox = sandbox();
    sandbox.hal("inspect imported.vmfb").prints("  scale(tensor<?x3xf32>, tensor<3xi64>) -> ");
    let scale = "run --module=imported.vmfb --device=cpu --input=2x3xf32=1";
    sandbox
        .hal(&format!("{scale} --input=3xi32=1"))
        .refuses("scale: input 1 must be 3xi64, not 3xi32");
}

#[test]
fn types_that_numpy_lacks_come_from_its_files_and_from_text() {
    let sandbox = sandbox();
    let run = |flags: &str| sandbox.hal(&format!("run --module=narrow.vmfb --device=cpu {flags}"));
    let square = "--function=square_bf16 --input=@narrow.npy";
    run(&format!("{square} --output=@squares.npy")).prints("EXEC");
    run(&format!("{square} --expected_output=@squares.npy")).prints("[SUCCESS]");
    run("--function=square_bf16 --input=@squares.npy").prints("3xbf16=0.0625 81 20736");

    // Without its first array, which has a header of 128 bytes and three of two.
    sandbox.write("f8.npy", &sandbox.read("narrow.npy")[134..]);
    let expected = "--expected_output=3xf8E4M3FN=0.5 -3 12 --expected_output=3xf8E5M2=0.5 -3 12";
    run(&format!("--function=same_f8 --input=*f8.npy {expected}")).prints("[SUCCESS]");
    run("--function=square_bf16 --input=@f8.npy")
        .refuses("has elements of 8 bits, for a tensor<3xbf16>");

    for packed in ["21 83", "1 2 3 -8"] {
        run(&format!("--function=widen_i4 --input=4xi4={packed}")).prints("4xi32=1 2 3 -8");
    }
}

/// A GGUF file with one tensor of four `f32`.
fn gguf(name: &str, values: [f32; 4]) -> Vec<u8> {
    let long = |value: usize| (value as u64).to_le_bytes();
    let [version, rank, data_type] = [3u32, 1, 0].map(u32::to_le_bytes);
    let header = [&b"GGUF"[..], &version, &long(1), &long(0)].concat();
    let tensor = [&long(name.len())[..], name.as_bytes(), &rank, &long(4), &data_type, &long(0)];
    let mut file = [header, tensor.concat()].concat();
    file.resize(file.len().next_multiple_of(32), 0);
    [file, common::floats(&values)].concat()
}

#[test]
fn weights_come_from_gguf_or_a_folder_and_a_wrong_size_is_named() {
    let sandbox = sandbox();
    let weigh = "run --module=weighted.vmfb --device=cpu --input=4xf32=2 --parameters=model=";
    std::fs::create_dir(sandbox.path("folder")).unwrap();
    sandbox.write("folder/w.gguf", gguf("weights", [1.0, 2.0, 3.0, 4.0]));
    for path in ["folder/w.gguf", "folder"] {
        assert_eq!(sandbox.hal(&format!("{weigh}{path}")).prints("4xf32=2 4 6 8").stderr, "");
    }
    sandbox.write("long", safetensors("weights", &[1.0; 8]));
    let cause = r#"parameter "weights" has 32 bytes of F32 [8], but the module reads 16"#;
    sandbox.hal(&format!("{weigh}long")).refuses(cause);
    let ran = sandbox.hal(&format!("{weigh}long --allow-mismatched-parameters")).prints("=2 2 2 2");
    assert_eq!(ran.stderr, format!("warning: {cause}\n"));

    sandbox.write("epoch=3", safetensors("weights", &[2.0; 4]));
    for mode in ["file", "preload", "mmap"] {
        sandbox.hal(&format!("{weigh}epoch=3 --parameter_mode={mode}")).prints("=4 4 4 4");
    }
    let unscoped = weigh.replace("model=", "epoch=3");
    sandbox.hal(&unscoped).refuses(r#"only for the scopes [""]"#);
}

#[test]
fn inspect_lists_weights_of_every_format() {
    let sandbox = sandbox();
    let paths = "model.gguf model.irpa sharded sharded/model.safetensors.index.json \
        sharded/model-00001-of-00002.safetensors";
    for path in paths.split(' ') {
        sandbox.hal(&format!("inspect {path}")).prints("        12 B  bias  F32 [3]\n");
    }
    sandbox
        .hal("inspect model.gguf")
        .prints("GGUF: 3 parameters")
        .prints("quantized  Q8_0 [3, 32]");
    sandbox.write("pointer.safetensors", "version https://git-lfs.github.com/spec/v1\n");
    sandbox.hal("inspect pointer.safetensors").refuses("git lfs pull");
    sandbox.write("pytorch_model.bin", b"PK\x03\x04...archive/data.pkl");
    sandbox.hal("inspect pytorch_model.bin").refuses("PyTorch");
}

#[test]
fn inspect_shortens_metadata_and_gives_all_of_it_as_json() {
    let sandbox = sandbox();
    let ran = sandbox.hal("inspect model.gguf --json").prints("");
    let report: serde_json::Value = serde_json::from_str(&ran.stdout).unwrap();
    assert_eq!(report["metadata"]["tokenizer.ggml.tokens"], json!(["a", [255]]));
    assert_eq!(report["metadata"]["tokenizer.ggml.scores"], json!([0.5, "-inf"]));
    assert_eq!(report["metadata"]["uint64"], u64::MAX);
    assert_eq!(report["tensors"][1]["shape"], json!([3, 32]));

    let template = "\u{9b}x".repeat(1000);
    let table = json!({"dtype": "U8", "shape": [1], "data_offsets": [0, 1]});
    let header = json!({"__metadata__": {"head": "table", "template": template}, "table": table})
        .to_string();
    sandbox.write("tied", [&header.len().to_le_bytes(), header.as_bytes(), &[0]].concat());
    let ran = sandbox.hal("inspect tied").prints("2 parameters, 1 B").prints("(tied to table)");
    assert!(ran.stdout.contains(r#"template = "\u009bx"#) && ran.stdout.len() < 500, "{ran:#?}");
    let ran = sandbox.hal("inspect tied --json").prints("");
    let report: serde_json::Value = serde_json::from_str(&ran.stdout).unwrap();
    assert_eq!(report["metadata"]["template"], template);
    assert_eq!(report["tensors"][0]["tied_to"], "table");
    sandbox.hal("inspect calls.vmfb --json").refuses("only for weights");
}
