//! The `hal` binary, on the CPU.

mod common;

use std::fs::File;
use std::process::Command;

use common::{Sandbox, floats, safetensors};

const ADD: &str = "run --module=calls.vmfb --function=add --device=cpu";

fn sandbox() -> Sandbox {
    Sandbox::new("cpu")
}

macro_rules! on_every_device {
    ($($name:ident),* $(,)?) => {$(
        #[test]
        fn $name() {
            common::$name(&sandbox());
        }
    )*};
}

on_every_device!(
    digits_match_scikit_learn,
    dynamic_shapes_give_results_of_any_size,
    weights_come_from_a_parameter_file,
    a_false_check_fails_and_all_are_counted,
    bench_counts_and_traces_every_callers_calls,
);

#[test]
fn the_readmes_command_says_which_device_it_chose() {
    let ran = sandbox().hal("run --flagfile=models/digits/run.flags");
    assert!(ran.prints("10xi32=0 1 2 3 4 5 6 7 8 9\n").stderr.starts_with("running on c"));
}

#[test]
fn results_are_laid_out_as_iree_run_module_does() {
    let ran = sandbox().hal(&format!(
        "{ADD} --device=local-task --input=2x3xf32=[1 2 3][4 5 6] --input=2x3xf32=0.5"
    ));
    assert_eq!(
        ran.stdout,
        "EXEC @add\nresult[0]: hal.buffer_view\n2x3xf32=[1.5 2.5 3.5][4.5 5.5 6.5]\n\
         result[1]: hal.buffer_view\n2x3xf32=[1 2 3][4 5 6]\n"
    );
}

#[test]
fn scalars_take_their_types_from_the_signature() {
    let scalars = "run --module=calls.vmfb --function=scalars --device=cpu --input=-21 --input=1.5";
    sandbox().hal(scalars).prints("result[0]: i32=-42\nresult[1]: f32=2.25\n");
    sandbox()
        .hal(&format!("{scalars} --expected_output=-42 --expected_output=2"))
        .refuses("2.25 instead of 2");
}

#[test]
fn a_result_can_go_to_storage_that_is_passed_in() {
    let negate = "run --module=calls.vmfb --function=negate_into --device=cpu --input=2xf32=1 -2";
    sandbox().hal(&format!("{negate} --input=&2xf32")).prints("2xf32=-1 2\n");
}

#[test]
fn files_written_by_one_run_feed_the_next() {
    let sandbox = sandbox();
    sandbox.write("in.bin", floats(&[1., 2., 3., 4., 5., 6., 10., 20., 30., 40., 50., 60.]));
    let inputs = "--input=2x3xf32=@in.bin --input=2x3xf32=+in.bin";
    sandbox.hal(&format!("{ADD} {inputs} --output=@both.npy --output=+both.npy")).prints("EXEC");
    sandbox
        .hal(&format!("{ADD} --input=*both.npy --output=@sum.bin --output=-"))
        .prints("=[11 22 33][44 55 66]\n");
    assert_eq!(sandbox.read("sum.bin"), floats(&[12., 24., 36., 48., 60., 72.]));

    let partly = |input| sandbox.hal(&format!("{ADD} --input={input} --input=2x3xf32"));
    partly("2x3xf32=@in.bin").refuses("--input uses only 24 of the 48 bytes in in.bin");
    let ran = partly("@both.npy").prints("EXEC");
    assert_eq!(ran.stderr, "warning: --input used only 152 of the 304 bytes in both.npy\n");
    sandbox
        .hal(&format!("{ADD} --input=2x3xf32=@both.npy --input=2x3xf32"))
        .refuses("write just @both.npy");
}

#[test]
fn a_wrong_result_fails_unless_it_is_within_the_threshold() {
    let line = format!(
        "{ADD} --input=2x3xf32=1 --input=2x3xf32=2 --expected_output=2x3xf32=3 3 3 3 3.01 3 --expected_output=(ignored)"
    );
    sandbox()
        .hal(&line)
        .refuses("result[0]: 1 of 6 elements differ; the first, at index 4, is 3 instead of 3.01");
    sandbox().hal(&format!("{line} --expected_f32_threshold=0.02")).prints("[SUCCESS]");
}

#[test]
fn a_module_can_come_from_standard_input() {
    let sandbox = sandbox();
    let mut hal = Command::new(common::binary());
    hal.args(["run", "--module=-", "--function=square", "--device=cpu", "--input=1xi32=7"]);
    sandbox.run(hal.stdin(File::open(sandbox.path("calls.vmfb")).unwrap())).prints("1xi32=49");
}

#[test]
fn bad_calls_are_refused_with_their_cause() {
    let sandbox = sandbox();
    sandbox.write("cut.vmfb", &sandbox.read("calls.vmfb")[..2000]);
    sandbox.write("short.bin", [0; 20]);
    for (flags, cause) in [
        ("", "takes 2 inputs, but got 1"),
        (" --input=3x2xf32", "3x2"),
        (" --input=2x3xi32", "i32"),
        (" --input=2x3xf32=1 2", "takes 6 values"),
        (" --input=3.5", "expected a shape and a type"),
        (" --input=@missing.npy", "--input=@missing.npy: No such file"),
        (" --input=2x3xf32=@short.bin", "takes 24 bytes, but 20 are left"),
        (" --input=2x3xf32 --output=-", "has 2 results, but --output gave 1"),
        (" --input=2x3xf32 --output=out.npy", "expected @FILE"),
        (" --input=2x3xf32 --output=@no/out.npy --output=", "cannot write no/out.npy"),
        (" --input=2x3xf32 --device=vulkan", r#"no driver is named "vulkan""#),
        (" --input=2x3xf32 --device=cpu?colour=red", "colour"),
        (" --function=subtract", "subtract"),
        (" --module=cut.vmfb", "cut.vmfb"),
        (" --flagfile=missing", "missing"),
    ] {
        sandbox.hal(&format!("{ADD} --input=2x3xf32{flags}")).refuses(cause);
    }
    sandbox
        .hal("run --module=calls.vmfb")
        .refuses(r#"["add", "square", "scalars", "negate_into"]"#);
    sandbox.hal("check calls.vmfb").refuses("no tests");
    sandbox.hal("run --module=collectives.vmfb --device=cpu --input=4xf32").refuses("collectives");
}

#[test]
fn devices_lists_each_backend_or_says_why_not() {
    sandbox().hal("run --list_devices").prints("cpu://0: ").prints("  has: cooperative_launch");
    let drivers: serde_json::Value =
        serde_json::from_str(&sandbox().hal("devices --json").stdout).unwrap();
    let (cuda, cpu) = (&drivers[0], &drivers[1]);
    assert_eq!([&cuda["driver"], &cpu["driver"]], ["cuda", "cpu"]);
    assert_ne!(cuda["unavailable"].is_string(), cuda["devices"][0].is_object());
    assert_eq!(cpu["devices"][0]["features"]["early_launch"], false);
    assert!(cpu["devices"][0]["compute_units"].as_u64() > Some(0));
}

#[test]
fn inspect_shows_modules_and_cuda_executables() {
    let sandbox = sandbox();
    sandbox
        .hal("inspect calls.vmfb")
        .prints("devices: cuda, local\n")
        .prints("  add(%input0: tensor<2x3xf32>, %input1: tensor<2x3xf32>)")
        .prints("  add_dispatch_0_elementwise_6_f32(buffer, buffer, buffer)\n")
        .prints("--trust runs its code");
    sandbox.write("k.ptx", ".version 8.0 .target sm_80 .address_size 64 .visible .entry k(.param .u64 p, .param .u16 n) { ret; }");
    sandbox
        .hal("inspect k.ptx")
        .prints("PTX for compute_80 (PTX 8.0), 1 kernel\n  k(buffer or 8 bytes, 2 bytes)\n");
    sandbox.hal("inspect models/digits/run.flags").refuses("run.flags");
}

#[test]
fn names_from_files_cannot_control_the_terminal() {
    let sandbox = sandbox();
    sandbox.write("w", safetensors("é\x1b[2J\n\u{9b}\u{202e}", &[0.0; 512]));
    sandbox.hal("inspect w").prints(
        "1 parameter, 2.0 KiB\n     2.0 KiB  é\\u001b[2J\\u000a\\u009b\\u202e  F32 [512]\n",
    );
    sandbox.write("flags", "--\u{9b}2J");
    sandbox.hal("run --flagfile=flags").refuses("--\\u009b2J");
}

/// A sandbox in which `add.so` holds the kernel of `add`.
fn with_library() -> Sandbox {
    let sandbox = sandbox();
    let module = hal_vm::Module::open(sandbox.path("calls.vmfb")).unwrap();
    let library = module.executables().into_iter().find(|it| it.format.contains("elf")).unwrap();
    sandbox.write("add.so", library.image);
    sandbox
}

#[test]
fn launch_runs_a_cpu_kernel_and_writes_its_buffers() {
    let sandbox = with_library();
    sandbox.hal("inspect add.so --trust").prints("_6_f32(buffer, buffer, buffer)\n");
    let launch = "launch add.so --grid=1 --arg=6xf32=1 2 3 4 5 6 --arg=6xf32=10 --arg=6xf32=-1";
    let ran = sandbox.hal(launch).prints("(first run)");
    assert!(ran.stdout.starts_with("arg[2]: 6xf32=11 12 13 14 15 16\n"), "{ran:#?}");
    sandbox.hal(&format!("{launch} --output=2=@sum.bin --repeat=5")).prints("median of 5 runs");
    assert_eq!(sandbox.read("sum.bin"), floats(&[11., 12., 13., 14., 15., 16.]));
    sandbox.hal(&format!("{launch} --grid=0 --output=2=-")).prints("6xf32=-1 -1 -1 -1 -1 -1\n");
}

#[test]
fn bad_launches_are_refused_with_their_cause() {
    let sandbox = with_library();
    for (flags, cause) in [
        ("", "takes 3 arguments, but was given 2"),
        (" --arg=f32=1", "argument 2"),
        (" --arg=6xf32 --kernel=mul", r#"no kernel is named "mul""#),
        (" --arg=6xf32 --grid=1,70000", "past the limit of 65535"),
        (" --arg=6xf32 --grid=1,1,1,1", "only three axes"),
        (" --arg=6xf32 --output=3=-", "argument 3"),
    ] {
        sandbox
            .hal(&format!("launch add.so --grid=1 --arg=6xf32 --arg=6xf32{flags}"))
            .refuses(cause);
    }
}
