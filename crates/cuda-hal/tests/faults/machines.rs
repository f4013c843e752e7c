//! On each machine that people own, every feature works, takes its fallback, or is refused by name.
//!
//! The fake notes any call that its driver or GPU would not know. That proves our side only.

use cuda_hal::{NativeOp, RecordNative, TensorLayout, TensorMap};
use hal_core::{
    Device, ElementType, ErrorKind, Kernel, MemoryKind, Priority, Queue, QueueOptions, Recorder,
    Result, args,
};

use super::fake::state;
use super::profile::{AMPERE, BLACKWELL, HOPPER, Profile, TURING, WSL};
use crate::{open, step, with_fake};

const MACHINES: [Profile; 5] = [TURING, AMPERE, WSL, HOPPER, BLACKWELL];

/// What a feature comes to on one machine.
#[derive(Clone, Copy, Debug)]
enum Expected {
    /// It works, with this driver call.
    Calls(&'static str),
    /// It works, without this one.
    Avoids(&'static str),
    /// It is refused, with this in the message, before any work is enqueued.
    Refused(ErrorKind, &'static str),
}

use Expected::{Avoids, Calls, Refused};

/// Uses `feature` of the device at `uri` on each of [`MACHINES`].
#[track_caller]
fn check(uri: &'static str, feature: fn(&Device) -> Result<()>, expected: [Expected; 5]) {
    for (profile, expected) in MACHINES.into_iter().zip(expected) {
        let (outcome, fake) = with_fake(None, move || {
            state().profile = profile;
            feature(&open(uri, &[])?)
        });
        let has_called = |function| fake.calls.contains(&function);
        let is_right = match (expected, &outcome) {
            (Calls(function), Ok(())) => has_called(function),
            (Avoids(function), Ok(())) => !has_called(function),
            (Refused(kind, name), Err(error)) => {
                let has_run = has_called("cuLaunchKernelEx") || has_called("cuGraphLaunch");
                error.kind() == kind && error.to_string().contains(name) && !has_run
            }
            _ => false,
        };
        assert!(is_right, "{profile:?}: {outcome:?}, but expected {expected:?}");
    }
}

/// Sends `queue` a reusable command buffer of a plain dispatch, `kernel`, and what `more` records.
fn run(queue: &Queue, kernel: &Kernel, more: fn(&mut Recorder) -> Result<()>) -> Result<()> {
    let device = queue.device();
    let buffer = device.allocate(4)?;
    let mut rec = device.record_reusable();
    // SAFETY: the fake runs nothing.
    unsafe {
        rec.dispatch(&step(device)?, 1, args![buffer, 0u32])?;
        rec.dispatch(kernel, 16, args![buffer, 0u32])?;
    }
    more(&mut rec)?;
    queue.submit(&rec.finish()?).send()?.wait()
}

fn launch(device: &Device, shape: fn(&Kernel) -> Result<Kernel>) -> Result<()> {
    run(&device.queue(0), &shape(&step(device)?)?, |_| Ok(()))
}

fn on_queue(device: &Device, options: QueueOptions) -> Result<()> {
    run(&device.new_queue(options)?, &step(device)?, |_| Ok(()))
}

#[test]
fn the_basics_work_everywhere() {
    let plain = |device: &Device| launch(device, |kernel| Ok(kernel.clone()));
    check("cuda", plain, [Calls("cuGraphLaunch"); 5]);
    check("cuda?mode=stream&pools=off", plain, [Calls("cuLaunchKernelEx"); 5]);
    check("cuda?faults=name", plain, [Calls("cuGraphLaunch"); 5]);
    check("cuda?stack_size=4096", plain, [Calls("cuCtxSetLimit"); 5]);
    let timed = |device: &Device| {
        device.queue(0).fill(&device.allocate(4)?, 0u8).timed().send()?.wait().map(drop)
    };
    check("cuda", timed, [Calls("cuModuleLoadDataEx"); 5]);
}

#[test]
fn early_launch_is_an_ordinary_one_before_hopper() {
    let [plain, early] = [Avoids, Calls].map(|it| it("cuGraphAddDependencies"));
    let feature = |device: &Device| launch(device, Kernel::with_early_launch);
    check("cuda", feature, [plain, plain, plain, early, early]);
    let rewritten = |device: &Device| {
        let executable = device.load_for_early_launch(include_bytes!("../fixtures/basics.ptx"))?;
        run(&device.queue(0), &executable.kernel("step")?.with_workgroup_size(1)?, |_| Ok(()))
    };
    check("cuda", rewritten, [plain, plain, plain, early, early]);
}

#[test]
fn cooperative_launch_works_everywhere() {
    let feature = |device: &Device| launch(device, Kernel::with_cooperative_launch);
    check("cuda", feature, [Calls("cuOccupancyMaxActiveBlocksPerMultiprocessor"); 5]);
}

#[test]
fn shapes_are_held_to_the_gpus_limits() {
    let yes = Calls("cuGraphLaunch");
    let no = Refused(ErrorKind::OutOfRange, "cluster");
    check("cuda", |it| launch(it, |it| it.with_cluster_size(8)), [no, no, no, yes, yes]);
    check("cuda", |it| launch(it, |it| it.with_cluster_size(16)), [no, no, no, yes, no]);
    let no = Refused(ErrorKind::OutOfRange, "shared memory");
    check("cuda", |it| launch(it, |it| it.with_shared_memory(100 << 10)), [no, yes, no, yes, no]);
}

#[test]
fn native_operations_go_to_streams_before_cuda_12_3() {
    let feature = |device: &Device| {
        // SAFETY: it does nothing.
        let idle = |rec: &mut Recorder| unsafe {
            rec.native("idle", &[], NativeOp::replayed((), |(), _| Ok(())))
        };
        run(&device.queue(0), &step(device)?, idle)
    };
    let graph = Calls("cuGraphLaunch");
    check("cuda", feature, [Avoids("cuGraphLaunch"), graph, graph, graph, graph]);
}

#[test]
fn loops_pass_through_the_host_before_cuda_12_4() {
    let feature = |device: &Device| {
        run(&device.queue(0), &step(device)?, |rec| {
            let word = rec.scratch(4);
            rec.repeat_while(word, 2, |body| body.fill(word, 0u32))
        })
    };
    let [host, device] = [Avoids, Calls].map(|it| it("cuGraphAddNode"));
    check("cuda", feature, [host, device, device, device, device]);
    check("cuda?mode=stream", feature, [host; 5]);
}

#[test]
fn a_branch_with_two_bodies_runs_everywhere() {
    let feature = |device: &Device| {
        run(&device.queue(0), &step(device)?, |rec| {
            let word = rec.scratch(4);
            rec.branch(word, |body| body.fill(word, 0u32), |body| body.fill(word, 1u32))
        })
    };
    check("cuda", feature, [Calls("cuGraphLaunch"); 5]);
}

#[test]
fn tensor_maps_are_refused_before_hopper() {
    let feature = |device: &Device| {
        TensorMap::new(device, TensorLayout::new(ElementType::F32, &[8, 8], &[4, 4])).map(drop)
    };
    let no = Refused(ErrorKind::Unsupported, "tensor maps");
    let yes = Calls("cuTensorMapEncodeTiled");
    check("cuda", feature, [no, no, no, yes, yes]);
}

#[test]
fn priorities_work_everywhere_and_partitions_from_cuda_12_5() {
    let urgent =
        |device: &Device| on_queue(device, QueueOptions::new().with_priority(Priority::High));
    check("cuda", urgent, [Calls("cuStreamCreateWithPriority"); 5]);
    let shielded = |device: &Device| on_queue(device, QueueOptions::new().with_compute_units(16));
    let no = Refused(ErrorKind::Unsupported, "queue_partitions");
    let yes = Calls("cuGreenCtxStreamCreate");
    check("cuda", shielded, [no, no, yes, yes, yes]);
}

#[test]
fn managed_memory_is_refused_under_wsl() {
    let feature = |device: &Device| device.allocate_in(MemoryKind::Managed, 4).map(drop);
    let yes = Calls("cuMemAllocManaged");
    check("cuda", feature, [yes, yes, Refused(ErrorKind::Unsupported, "Managed"), yes, yes]);
}

#[test]
fn buffers_grow_everywhere() {
    check("cuda", |device| device.reserve(1 << 20)?.resize(1), [Calls("cuMemMap"); 5]);
}

#[test]
fn buffers_sleep_and_wake_everywhere() {
    let feature = |device: &Device| {
        let buffer = device.reserve(1 << 20)?;
        buffer.resize(1)?;
        buffer.sleep(hal_core::Contents::Discard)?;
        buffer.wake()
    };
    check("cuda", feature, [Calls("cuMemUnmap"); 5]);
}

#[test]
fn copies_between_gpus_pass_through_the_host_unless_they_are_peers() {
    let feature = |first: &Device| {
        let second = open("cuda://1", &[])?;
        let [source, target] = [first.allocate(1024)?, second.allocate(1024)?];
        second.queue(0).copy_between_devices(&source, &target).send()?.wait()
    };
    let [staged, direct] = [Avoids, Calls].map(|it| it("cuMemcpyPeerAsync"));
    check("cuda", feature, [staged, direct, staged, staged, staged]);
}

#[test]
fn the_oldest_driver_lacks_exactly_the_optional_symbols() {
    for symbol in super::table::symbols() {
        let is_optional = super::table::api(&[&symbol]).is_ok();
        let is_lacking = !TURING.exports(&symbol);
        assert_eq!(is_optional, is_lacking, "`profile.rs` must say since when there is {symbol}");
    }
}
