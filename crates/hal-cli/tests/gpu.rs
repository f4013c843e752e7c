//! The `hal` binary on the GPU that `HAL_TEST_DEVICE` names. Without one, the tests are ignored.

mod common;

use std::env;
use std::process::{Command, ExitCode};

use common::{Sandbox, floats};
use libtest_mimic::{Arguments, Trial};

macro_rules! named {
    ($($test:path),* $(,)?) => { [$((stringify!($test), $test as fn(&Sandbox))),*] };
}

fn main() -> ExitCode {
    let has_gpu = cuda_hal::driver().devices().is_ok_and(|devices| !devices.is_empty());
    let has_mpirun = Command::new("mpirun").arg("--version").output().is_ok();
    let tests = named![
        common::digits_match_scikit_learn,
        common::dynamic_shapes_give_results_of_any_size,
        common::weights_come_from_a_parameter_file,
        common::a_false_check_fails_and_all_are_counted,
        common::bench_counts_and_traces_every_callers_calls,
        a_module_for_both_devices_takes_the_gpu,
        a_module_for_a_later_gpu_falls_back_to_the_cpu,
        launch_passes_scalars_structs_and_buffers,
        launch_takes_the_workgroup_size_from_an_iree_executable,
        launch_reads_tritons_metadata,
        fault_in_a_kernel_is_an_error,
        two_ranks_reduce_and_gather_under_mpirun,
    ];
    let trials = tests.map(|(name, test)| {
        let run = move || {
            test(&Sandbox::new(&device()));
            Ok(())
        };
        let can_run = has_gpu && (has_mpirun || !name.ends_with("mpirun"));
        Trial::test(name.trim_start_matches("common::"), run).with_ignored_flag(!can_run)
    });
    libtest_mimic::run(&Arguments::from_args(), trials.into()).exit_code()
}

fn device() -> String {
    env::var("HAL_TEST_DEVICE").unwrap_or_else(|_| "cuda".to_owned())
}

fn a_module_for_both_devices_takes_the_gpu(sandbox: &Sandbox) {
    let ran = sandbox.hal("run --flagfile=models/digits/run.flags");
    assert!(ran.prints("10xi32=0 1 2 3 4 5 6 7 8 9\n").stderr.starts_with("running on cuda"));
}

fn a_module_for_a_later_gpu_falls_back_to_the_cpu(sandbox: &Sandbox) {
    let mut module = sandbox.read("models/digits/digits.vmfb");
    // Without its zip header, the module has no checksums to spoil.
    module.drain(..module.windows(4).position(|bytes| bytes == b"IREE").unwrap() - 8);
    let [ours, later] = [b".target sm_75\n", b".target sm_990"];
    while let Some(at) = module.windows(ours.len()).position(|bytes| bytes == ours) {
        module[at..][..later.len()].copy_from_slice(later);
    }
    sandbox.write("models/digits/digits.vmfb", module);
    let ran = sandbox.hal("run --flagfile=models/digits/run.flags");
    let notes = ran.prints("10xi32=0 1 2 3 4 5 6 7 8 9\n").stderr;
    assert!(notes.contains("compute_990") && notes.contains("running on cpu"), "{notes}");
}

fn launch_passes_scalars_structs_and_buffers(sandbox: &Sandbox) {
    sandbox.write("mixed", include_bytes!("../../cuda-hal/tests/fixtures/mixed.fatbin"));
    let launch = "launch mixed --kernel=mixed --device=DEVICE --grid=2 --arg=ui8=200 \
        --arg=3xi32=5 -6 7 --arg=i64=10000000000 --arg=i16=-300 --arg={i64=3; i32=-4; i64=0xff} \
        --arg=ui32=3 --arg=3xi64=-1";
    let [a, b, c] = [5i64, -6, 7].map(|x| ((x * 3 - 4) ^ 0xff) + 10_000_000_000 + 200 - 300);
    sandbox.hal(&format!("{launch} --block=2")).prints(&format!("arg[6]: 3xi64={a} {b} {c}\n"));
    sandbox.hal(launch).refuses("give one with --block");
}

fn launch_takes_the_workgroup_size_from_an_iree_executable(sandbox: &Sandbox) {
    let module = hal_vm::Module::open(sandbox.path("calls.vmfb")).unwrap();
    let add = module.executables().into_iter().find(|it| it.format.contains("cuda")).unwrap();
    sandbox.write("add.fb", add.image);
    sandbox
        .hal(
            "launch add.fb --device=DEVICE --grid=1 --arg=6xf32=1 2 3 4 5 6 --arg=6xf32=10 \
              --arg=6xf32=-1 --output=2=@sum.bin --repeat=10",
        )
        .prints("median of 10 runs");
    assert_eq!(sandbox.read("sum.bin"), floats(&[11., 12., 13., 14., 15., 16.]));
}

fn launch_reads_tritons_metadata(sandbox: &Sandbox) {
    sandbox.write("paired.ptx", include_bytes!("../../cuda-hal/tests/fixtures/triton/paired.ptx"));
    sandbox
        .write("paired.json", include_bytes!("../../cuda-hal/tests/fixtures/triton/paired.json"));
    let arguments = "--device=DEVICE --arg=3xf32=1 2 3 --arg=3xf32 --arg=i32=3";
    for launch in [
        format!("launch paired.json --grid=1 {arguments}"),
        format!("launch paired.ptx --grid=1 {arguments}"),
        format!("launch paired.ptx --grid=2 {arguments} --arg=i64=0 --arg=i64=0"),
    ] {
        sandbox.hal(&launch).prints("3xf32=2 4 6");
    }
}

fn fault_in_a_kernel_is_an_error(sandbox: &Sandbox) {
    sandbox.write("basics", include_bytes!("../../cuda-hal/tests/fixtures/basics.ptx"));
    sandbox
        .hal("launch basics --kernel=trap_now --device=DEVICE --grid=1 --block=1")
        .refuses("CUDA_ERROR");
}

fn two_ranks_reduce_and_gather_under_mpirun(sandbox: &Sandbox) {
    sandbox.write("in0.bin", floats(&[1., 2., 3., 4.]));
    sandbox.write("in1.bin", floats(&[10., 20., 30., 40.]));
    // NCCL lets ranks share a GPU only if it takes them to be on different hosts.
    let rank = r#"r=$OMPI_COMM_WORLD_RANK; NCCL_HOSTID=rank$r exec "$0" run --device="$1" \
        --module=collectives.vmfb --input=4xf32=@in$r.bin --output=@sum$r.bin --output=@all$r.bin"#;
    let mut mpirun = Command::new("mpirun");
    mpirun.args(["--allow-run-as-root", "--oversubscribe", "--timeout", "40", "-n", "2"]);
    mpirun.args(["sh", "-c", rank]).arg(common::binary()).arg(device());
    sandbox
        .run(mpirun.envs([("NCCL_SOCKET_IFNAME", "lo"), ("NCCL_IB_DISABLE", "1")]))
        .prints("EXEC");
    for rank in 0..2 {
        assert_eq!(sandbox.read(&format!("sum{rank}.bin")), floats(&[11., 22., 33., 44.]));
        assert_eq!(
            sandbox.read(&format!("all{rank}.bin")),
            floats(&[1., 2., 3., 4., 10., 20., 30., 40.])
        );
    }
}
