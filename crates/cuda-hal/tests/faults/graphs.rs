//! The edges and updates that the driver is given.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use cuda_driver_sys::CUgraphNodeType;
use cuda_hal::{NativeOp, RecordNative};
use hal_core::{
    Buffer, CommandStats, Device, ErrorKind, Kernel, Order, Recorder, Result, args, ensure, uses,
};

use super::fake::{Severity, state};
use crate::{open, step, with_fake};

/// Records a dispatch that writes the given word of a buffer.
type WriteWord<'a> = &'a dyn Fn(&mut Recorder, usize);

/// The dependencies of each node in the graph of what `record` records.
fn graph_of(order: Order, record: fn(&mut Recorder, WriteWord<'_>)) -> Vec<Vec<usize>> {
    let (outcome, fake) = with_fake(None, move || {
        let device = open("cuda?mode=graph", &[])?;
        let (kernel, buffer) = (step(&device)?, device.allocate_uninit(1024)?);
        let mut rec = device.record_reusable().with_order(order);
        record(&mut rec, &|rec, word| write_word(rec, &kernel, &buffer, word).unwrap());
        device.queue(0).submit(&rec.finish()?).send()?.wait()
    });
    outcome.unwrap();
    fake.nodes
}

fn write_word(rec: &mut Recorder, kernel: &Kernel, buffer: &Buffer, word: usize) -> Result<()> {
    // SAFETY: the fake runs nothing.
    unsafe { rec.dispatch(kernel, [1, 1, 1], args![buffer.slice(4 * word..4 * word + 4)?, 0u32]) }
}

#[test]
fn independent_dispatches_have_no_edges() {
    for order in [Order::Inferred, Order::Explicit] {
        let graph = graph_of(order, |rec, write| (0..100).for_each(|word| write(rec, word)));
        assert_eq!(graph, [[0usize; 0]; 100]);
    }
}

#[test]
fn dispatches_on_the_same_bytes_form_a_plain_chain() {
    let graph = graph_of(Order::Inferred, |rec, write| (0..4).for_each(|_| write(rec, 0)));
    assert_eq!(graph, [vec![], vec![0], vec![1], vec![2]]);
}

#[test]
fn leading_and_doubled_barriers_still_order() {
    for order in [Order::Inferred, Order::Explicit] {
        let graph = graph_of(order, |rec, write| {
            rec.barrier();
            (0..2).for_each(|word| write(rec, word));
            rec.barrier();
            rec.barrier();
            (2..4).for_each(|word| write(rec, word));
            rec.barrier();
        });
        assert_eq!(graph, [vec![], vec![], vec![0, 1], vec![0, 1]]);
    }
}

#[test]
fn a_wide_barrier_costs_an_edge_for_each_command() {
    let graph = graph_of(Order::Explicit, |rec, write| {
        (0..100).for_each(|word| write(rec, word));
        rec.barrier();
        (0..100).for_each(|word| write(rec, word));
    });
    assert_eq!(graph, [vec![vec![]; 100], vec![(0..100).collect()], vec![vec![100]; 100]].concat());
}

#[test]
fn only_the_nodes_of_a_changed_slot_are_repointed() {
    let (outcome, fake) = with_fake(None, || {
        let device = open("cuda?mode=graph", &[])?;
        let (kernel, fixed) = (step(&device)?, device.allocate_uninit(4)?);
        let [a, b, c] =
            [device.allocate_uninit(4)?, device.allocate_uninit(4)?, device.allocate_uninit(4)?];
        let mut rec = device.record_reusable();
        let (input, output) = (rec.slot(4), rec.slot(4));
        rec.fill(input, 1u32)?;
        rec.copy(input, &fixed)?;
        (0..50).try_for_each(|_| write_word(&mut rec, &kernel, &fixed, 0))?;
        // SAFETY: the fake runs nothing.
        unsafe { rec.dispatch(&kernel, [1, 1, 1], args![output, 0u32])? };
        let commands = rec.finish()?;

        let repointed_for = |table: [&Buffer; 2]| {
            device.queue(0).submit(&commands).bind(table).send()?.wait()?;
            Ok(std::mem::take(&mut state().repointed))
        };
        [[&a, &b], [&a, &b], [&a, &c], [&b, &c]]
            .map(repointed_for)
            .into_iter()
            .collect::<Result<Vec<_>>>()
    });
    assert_eq!(outcome.unwrap(), [vec![], vec![], vec![52], vec![0, 1]]);
    assert_eq!(fake.nodes.len(), 53, "the graph should be built once");
}

#[test]
fn early_launch_survives_barriers() {
    let (outcome, fake) = with_fake(None, || {
        let device = open("cuda", &[])?;
        let early = step(&device)?.with_early_launch()?;
        let buffer = device.allocate_uninit(8)?;
        let mut rec = device.record_reusable().with_order(Order::Explicit);
        for width in [1, 1, 2, 1] {
            (0..width).try_for_each(|word| write_word(&mut rec, &early, &buffer, word))?;
            rec.barrier();
        }
        rec.fill(&buffer, 0u8)?;
        rec.barrier();
        write_word(&mut rec, &early, &buffer, 0)?;
        device.queue(0).submit(&rec.finish()?).send()?.wait()
    });
    outcome.unwrap();
    assert_eq!(fake.nodes, [vec![], vec![0], vec![1], vec![1], vec![2, 3], vec![4], vec![5]]);
    let programmatic = fake.calls.iter().filter(|it| **it == "cuGraphAddDependencies").count();
    assert_eq!(programmatic, 5, "all but the edges to and from the fill");
}

#[test]
fn layers_in_which_all_read_all_take_a_few_edges_for_each_kernel() {
    const WIDTH: usize = 200;
    let (outcome, fake) = with_fake(None, || {
        let device = open("cuda", &[])?;
        let kernel = step(&device)?;
        let sides = [device.allocate_uninit(4 * WIDTH)?, device.allocate_uninit(4 * WIDTH)?];
        let mut rec = device.record_reusable();
        for (layer, word) in (0..10).flat_map(|layer| (0..WIDTH).map(move |word| (layer, word))) {
            let output = sides[1 - layer % 2].slice(4 * word..4 * word + 4)?;
            // SAFETY: the fake runs nothing.
            unsafe {
                rec.dispatch(&kernel, 1, args![output, 0u32, uses(sides[layer % 2].read())])
            }?;
        }
        device.queue(0).submit(&rec.finish()?).send()?.wait()
    });
    outcome.unwrap();
    let edges: usize = fake.nodes.iter().map(Vec::len).sum();
    assert!(edges <= 3 * 10 * WIDTH, "{edges} edges");
    assert_eq!(fake.nodes.iter().filter(|it| it.is_empty()).count(), WIDTH);
}

/// Sends a command buffer with some bindings, and tells whether that built a graph.
type Builds<'a> = &'a dyn Fn(&[Buffer]) -> bool;

/// Runs `test` with the command buffer that `record` makes.
fn with_builds(
    record: fn(&Device, &mut Recorder) -> Result<()>,
    test: fn(&Device, Builds<'_>) -> Result<()>,
) -> CommandStats {
    let (outcome, _) = with_fake(None, move || {
        let device = open("cuda?mode=graph&pools=off", &[])?;
        let mut rec = device.record_reusable();
        record(&device, &mut rec)?;
        let commands = rec.finish()?;
        test(&device, &|table| {
            let before = commands.stats().builds;
            device.queue(0).submit(&commands).bind(table).send().unwrap().wait().unwrap();
            commands.stats().builds > before
        })?;
        Result::<_>::Ok(commands.stats())
    });
    outcome.unwrap()
}

const LONG: usize = 1 << 20;

#[test]
fn a_graph_is_built_again_only_when_memory_of_a_long_transfer_was_released() {
    let record = |device: &Device, rec: &mut Recorder| {
        let [source, target, filled, short, argument] = [LONG; 5].map(|len| rec.slot(len));
        rec.copy(source, target)?;
        rec.fill(filled, 1u32)?;
        rec.fill(short.slice(4..)?, 1u32)?;
        // SAFETY: the fake runs nothing.
        unsafe { rec.dispatch(&step(device)?, 1, args![argument, 0u32]) }
    };
    with_builds(record, |device, builds| {
        let mut table = (0..5).map(|_| device.allocate_uninit(LONG)).collect::<Result<Vec<_>>>()?;
        assert!(builds(&table));
        for (slot, is_tracked) in [true, true, true, false, false].into_iter().enumerate() {
            assert!(!builds(&table));
            table[slot] = device.allocate_uninit(LONG)?;
            assert_eq!(builds(&table), is_tracked, "slot {slot}");
        }
        (0..5000).try_for_each(|_| device.allocate_uninit(4).map(drop))?;
        let first = std::mem::replace(&mut table[0], device.allocate_uninit(LONG)?);
        assert!(!builds(&table));
        drop(first);
        assert!(builds(&table));
        Ok(())
    });
}

#[test]
fn an_import_that_comes_back_on_every_step_is_not_built_for_again() {
    fn import_each_step(device: &Device, builds: Builds<'_>) -> Result<()> {
        let lender = device.allocate_uninit(LONG)?;
        // SAFETY: the fake runs nothing.
        let import = || unsafe { device.import_device(lender.address()?, LONG, ()) };
        (0..10).try_for_each(|_| import().map(|it| _ = builds(&[it])))
    }
    fn copy<const LEN: usize>(device: &Device, rec: &mut Recorder) -> Result<()> {
        let target = rec.slot(LEN);
        rec.copy(&device.allocate_uninit(LEN)?, target)
    }
    assert_eq!(with_builds(copy::<4096>, import_each_step).builds, 1);
    assert_eq!(with_builds(copy::<LONG>, import_each_step).builds, 2);
    assert_eq!(with_builds(idle_over_a_slot, import_each_step).builds, 1);
}

fn idle_over_a_slot(_: &Device, rec: &mut Recorder) -> Result<()> {
    let slot = rec.slot(4);
    // SAFETY: it does nothing.
    unsafe { rec.native("idle", &[slot.write()], NativeOp::replayed((), |(), _| Ok(()))) }
}

/// Whether each of `count` sends, each with a new address, builds a graph.
fn builds_for_new_addresses(
    device: &Device,
    builds: Builds<'_>,
    count: usize,
) -> Result<Vec<bool>> {
    let all = device.allocate_uninit(4 * count)?;
    (0..count).map(|word| Ok(builds(&[all.slice(4 * word..)?]))).collect()
}

#[test]
fn a_native_operation_over_new_buffers_is_captured_alone() {
    let stats = with_builds(idle_over_a_slot, |device, builds| {
        builds_for_new_addresses(device, builds, 20).map(drop)
    });
    assert_eq!([stats.builds, stats.captures, stats.repoints], [2, 20, 18]);
}

#[test]
fn one_with_host_work_becomes_a_child_once_instances_do_not_keep_up() {
    with_builds(idle_over_a_slot, |device, builds| {
        state().captured = CUgraphNodeType::CU_GRAPH_NODE_TYPE_HOST;
        let built = builds_for_new_addresses(device, builds, 30)?;
        assert_eq!(built, [&[true; 19][..], &[false; 11]].concat());
        Ok(())
    });
}

#[test]
fn one_that_allocates_or_cannot_be_swapped_keeps_an_instance_for_each_table() {
    fn alternate(device: &Device, builds: Builds<'_>) -> Result<()> {
        let tables = [[device.allocate_uninit(4)?], [device.allocate_uninit(4)?]];
        (0..10).for_each(|turn| _ = builds(&tables[turn % 2]));
        Ok(())
    }
    let allocating = with_builds(idle_over_a_slot, |device, builds| {
        state().captured = CUgraphNodeType::CU_GRAPH_NODE_TYPE_MEM_ALLOC;
        alternate(device, builds)
    });
    let refused = with_builds(idle_over_a_slot, |device, builds| {
        state().fails_next = Some(("cuGraphExecChildGraphNodeSetParams", Severity::Once));
        alternate(device, builds)
    });
    assert_eq!([allocating.builds, refused.builds], [2, 2]);
    assert_eq!(allocating.captures, 3, "only the first build should try it as a child");
}

#[test]
fn a_send_makes_as_many_driver_calls_over_400_allocations_as_over_4() {
    let calls_for = |allocations| {
        let (outcome, _) = with_fake(None, move || {
            let device = open("cuda", &[])?;
            let kernel = step(&device)?;
            let mut rec = device.record_reusable();
            for _ in 0..allocations {
                write_word(&mut rec, &kernel, &device.allocate_uninit(4)?, 0)?;
            }
            let commands = rec.finish()?;
            device.queue(0).prepare(&commands).send()?.wait()?;
            let before = state().calls.len();
            device.queue(0).submit(&commands).send()?.wait()?;
            let is_work = |it: &&&str| it.starts_with("cuGraph") || it.contains("Pointer");
            Result::<_>::Ok(state().calls[before..].iter().filter(is_work).copied().collect())
        });
        outcome.unwrap()
    };
    let calls: [Vec<_>; 2] = [4, 400].map(calls_for);
    assert_eq!(calls, [["cuGraphLaunch"]; 2]);
}

#[test]
fn one_failed_swap_builds_once_and_swapping_goes_on() {
    let stats = with_builds(idle_over_a_slot, |device, builds| {
        builds_for_new_addresses(device, builds, 3)?;
        state().fails_next = Some(("cuGraphExecChildGraphNodeSetParams", Severity::Once));
        builds_for_new_addresses(device, builds, 20).map(drop)
    });
    assert_eq!(stats.builds, 3);
}

#[test]
fn a_native_operation_is_refused_memory_that_is_not_backed() {
    let (outcome, _) = with_fake(None, || {
        let device = open("cuda", &[])?;
        let mut rec = device.record();
        idle_over_a_slot(&device, &mut rec)?;
        let reserved = device.reserve(4096)?;
        device.queue(0).submit(&rec.finish()?).bind([&reserved]).send().map(drop)
    });
    assert!(outcome.is_err_and(|error| error.to_string().contains("backed")));
}

#[test]
fn a_loop_stays_on_the_gpu_beside_an_uncaptured_operation_and_after_an_error() {
    let (outcome, _) = with_fake(None, || {
        let device = open("cuda", &[])?;
        let is_first = AtomicBool::new(true);
        let flaky = NativeOp::replayed(is_first, |is_first, _| {
            ensure!(!is_first.swap(false, Relaxed), InvalidArgument, "not this time");
            Ok(())
        });
        let mut rec = device.record_reusable();
        let word = rec.scratch(4);
        // SAFETY: they do nothing.
        unsafe {
            rec.native("before", &[word.write()], NativeOp::uncaptured(|_| Ok(())))?;
            rec.repeat_while(word, 2, |body| body.native("flaky", &[], flaky))?;
        }
        let commands = rec.finish()?;
        let send = || device.queue(0).submit(&commands).send()?.wait();
        assert_eq!(send().unwrap_err().kind(), ErrorKind::InvalidArgument);
        send().map(|()| commands.stats().host_steps)
    });
    assert_eq!(outcome.unwrap(), 0);
}

/// Each of these faults a real GPU.
#[test]
fn no_body_is_empty_or_within_another() {
    let (outcome, fake) = with_fake(None, || {
        let device = open("cuda", &[])?;
        let word = device.upload(&[0u32])?;
        let mut rec = device.record_reusable();
        rec.repeat_while(&word, 2, |_| Ok(()))?;
        device.queue(0).submit(&rec.finish()?).send()?.wait()?;
        let nodes = state().nodes.len();

        let mut rec = device.record_reusable();
        rec.repeat_while(&word, 2, |outer| outer.repeat_while(&word, 2, |_| Ok(())))?;
        let nested = rec.finish()?;
        device.queue(0).submit(&nested).send()?.wait()?;
        Result::<_>::Ok((nodes, nested.stats().host_steps))
    });
    let (nodes, host_steps) = outcome.unwrap();
    assert_eq!(
        fake.nodes[..nodes],
        [vec![], vec![0], vec![], vec![2]],
        "decide, loop: idle, decide"
    );
    assert_eq!(host_steps, 1);
}

/// Loading would wait for whatever is running.
#[test]
fn nothing_is_loaded_once_a_kernel_or_a_loop_can_be_running() {
    type Start = fn(&Device, &mut Recorder) -> Result<()>;
    let with_kernel: Start = |device, _| step(device).map(drop);
    let with_loop: Start =
        |device, rec| rec.repeat_while(&device.allocate_uninit(4)?, 1, |_| Ok(()));
    for start in [with_kernel, with_loop, idle_over_a_slot] {
        let (outcome, _) = with_fake(None, move || {
            let device = open("cuda", &[])?;
            let mut rec = device.record();
            start(&device, &mut rec)?;
            rec.finish()?;
            let before = state().calls.len();
            let mut rec = device.record_reusable();
            let slot = rec.slot(4);
            rec.when(slot, |then| then.fill(slot, 0u32))?;
            let sent = device.queue(0).submit(&rec.finish()?).bind([&device.allocate_uninit(4)?]);
            sent.timed().send()?.wait()?;
            Result::<_>::Ok(state().calls[before..].contains(&"cuModuleLoadDataEx"))
        });
        assert!(!outcome.unwrap());
    }
}
