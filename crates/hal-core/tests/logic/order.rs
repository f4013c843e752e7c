//! The dependencies between commands.

use std::ops::Range;

use fastrand::Rng;
use hal_core::{Collective, Order, Result, args};

use crate::support::program::{self, Step, Use, actual, required};
use crate::support::spy::{Prepared, Spy};

fn prepare(program: &[Step], order: Order) -> Vec<Prepared> {
    program::prepare(&Spy::open("queues=1"), program, order, |_, _| {})
}

fn read(bytes: Range<usize>) -> Step {
    Step::Touch(vec![Use { buffer: 0, bytes, writes: false }])
}

fn write(bytes: Range<usize>) -> Step {
    Step::Touch(vec![Use { buffer: 0, bytes, writes: true }])
}

/// Barriers are left out on both sides, since crowds add joins that look like them.
fn assert_enough_order(program: &[Step], what: &str) {
    let commands = prepare(program, Order::Inferred);
    let needed = required(program, Order::Inferred);
    let given = actual(&commands);
    let steps = (0..program.len()).filter(|&at| !matches!(program[at], Step::Barrier));
    let pairs: Vec<_> =
        steps.zip((0..commands.len()).filter(|&at| !commands[at].is_barrier)).collect();
    for (place, &(step, command)) in pairs.iter().enumerate() {
        let missing = pairs[..place].iter().find(|&&(a, b)| needed[step][a] && !given[command][b]);
        assert_eq!(missing, None, "{what}: step {step} does not follow that one");
    }
}

/// Programs for which exact dependencies take on the order of `n * n` steps to find or to list.
fn crowds(n: usize) -> [(&'static str, Vec<Step>); 6] {
    let each = |step: fn(Range<usize>) -> Step| (0..n).map(move |at| step(at..at + 1));
    let all = |step: fn(Range<usize>) -> Step| (0..n).map(move |_| step(0..n));
    let windows = (0..n).map(|at| read(at..at + n));
    let appends = (0..n).flat_map(|at| [write(at..at + 1), read(0..at + 1)]);
    [
        ("whole reads after small writes", each(write).chain(all(read)).collect()),
        ("small writes after whole reads", all(read).chain(each(write)).collect()),
        ("the same, backwards", all(read).chain(each(write).rev()).collect()),
        ("small writes after sliding reads", windows.chain(each(write)).collect()),
        ("a cache that grows, then is cleared", appends.chain([write(0..n)]).collect()),
        ("both sides of a barrier", each(write).chain([Step::Barrier]).chain(all(read)).collect()),
    ]
}

#[test]
fn random_programs_get_exactly_the_order_they_need() {
    for seed in 0..300 {
        let mut random = Rng::with_seed(seed);
        // Some are longer than the window within which implied edges are noticed.
        let steps = random.usize(..if seed % 10 == 0 { 400 } else { 40 });
        let len = random.usize(1..200);
        let program = program::random(&mut random, steps, len);
        for order in [Order::Inferred, Order::Explicit] {
            let given = actual(&prepare(&program, order));
            assert!(given == required(&program, order), "seed {seed}, {order:?}: {program:?}");
        }
    }
}

#[test]
fn short_programs_have_no_edge_that_others_imply() {
    for seed in 0..100 {
        let program = program::random(&mut Rng::with_seed(seed), 128, 32);
        let commands = prepare(&program, Order::Inferred);
        let follows = actual(&commands);
        for Prepared { dependencies, .. } in &commands {
            for (index, &later) in dependencies.iter().enumerate() {
                let implied = |&earlier: &u32| follows[later as usize][earlier as usize];
                assert!(dependencies.is_sorted_by(|a, b| a > b), "seed {seed}");
                assert!(!dependencies[index + 1..].iter().any(implied), "seed {seed}");
            }
        }
    }
}

#[test]
fn a_long_chain_with_shared_weights_stays_a_plain_chain() {
    let layer = |at: usize| {
        let access = |bytes, writes| Use { buffer: 0, bytes, writes };
        let (input, output) = (1 + at % 2, 2 - at % 2);
        Step::Touch(vec![
            access(0..1, false),
            access(input..input + 1, false),
            access(output..output + 1, true),
        ])
    };
    let program: Vec<_> = [write(0..3)].into_iter().chain((0..2000).map(layer)).collect();
    for (before, command) in (0..).zip(&prepare(&program, Order::Inferred)[1..]) {
        assert_eq!(command.dependencies, [before]);
    }
}

#[test]
fn a_barrier_joins_any_number_of_commands_with_one_edge_each() {
    let side = || (0..5000).map(|at| write(at..at + 1));
    let program: Vec<_> = side().chain([Step::Barrier]).chain(side()).collect();
    let commands = prepare(&program, Order::Explicit);
    assert_eq!(commands[5000].dependencies, (0..5000).rev().collect::<Vec<_>>());
    assert!(commands[5001..].iter().all(|command| command.dependencies == [5000]));
}

#[test]
fn crowds_keep_every_conflict_in_order() {
    for n in [32, 33, 400] {
        for (name, program) in crowds(n) {
            assert_enough_order(&program, &format!("{name}, {n} each"));
        }
    }
}

#[test]
fn random_crowds_keep_every_conflict_in_order() {
    for seed in 0..4 {
        let (mut random, mut program) = (Rng::with_seed(seed), Vec::new());
        for phase in 0..4 {
            for _ in 0..random.usize(250..450) {
                let at = random.usize(..2000);
                // Mostly wide reads and mostly narrow writes take turns.
                program.push(match (phase + seed + u64::from(random.u16(..300) == 0)) % 2 {
                    0 => read(at / 500 * 100..2000 - at % 3 * 100),
                    _ => write(at..at + random.usize(1..4)),
                });
            }
        }
        assert_enough_order(&program, &format!("seed {seed}"));
    }
}

#[test]
fn crowds_take_a_bounded_number_of_edges_per_command() {
    // Exact dependencies would take a thousand per command here, or five hundred for the windows.
    for (name, program) in crowds(2000) {
        let commands = prepare(&program, Order::Inferred);
        let edges: usize = commands.iter().map(|command| command.dependencies.len()).sum();
        assert!(edges <= 20 * commands.len(), "{name}: {edges} edges");
    }
}

#[test]
fn layers_in_which_all_read_all_stay_parallel_and_take_a_few_edges() {
    const WIDTH: usize = 100;
    let kernel = |layer: usize, at: usize| {
        let input = Use { buffer: layer % 2, bytes: 0..WIDTH, writes: false };
        Step::Touch(vec![input, Use { buffer: 1 - layer % 2, bytes: at..at + 1, writes: true }])
    };
    let program: Vec<_> = (0..6 * WIDTH).map(|at| kernel(at / WIDTH, at % WIDTH)).collect();
    let commands = prepare(&program, Order::Inferred);
    let edges: usize = commands.iter().map(|command| command.dependencies.len()).sum();
    assert!(edges <= 2 * program.len(), "{edges} edges");
    let follows = actual(&commands);
    let kernels: Vec<_> = (0..commands.len()).filter(|&at| !commands[at].is_barrier).collect();
    for (b, a) in (0..kernels.len()).flat_map(|b| (0..b).map(move |a| (b, a))) {
        assert_eq!(follows[kernels[b]][kernels[a]], a / WIDTH < b / WIDTH, "{a} and {b}");
    }
}

#[test]
fn the_copies_of_one_native_operation_take_turns() -> Result<()> {
    let (device, spy) = Spy::open("");
    let mut rec = device.record();
    for _ in 0..2 {
        let slot = rec.slot(4);
        program::touch(&mut rec, &[slot.write()]);
    }
    let child = rec.finish()?;
    let mut rec = device.record();
    for _ in 0..2 {
        rec.run_with(&child, args![device.allocate_uninit(4)?, device.allocate_uninit(4)?])?;
    }
    rec.finish()?;
    let prepared = spy.prepared.lock().unwrap();
    let edges: Vec<_> = prepared.iter().map(|it| &*it.dependencies).collect();
    assert_eq!(edges, [&[][..], &[], &[0], &[1]]);
    Ok(())
}

#[test]
fn collectives_are_gathered_across_children() -> Result<()> {
    let (device, spy) = Spy::open("");
    let channel = spy.channel(&device);
    let mut rec = device.record();
    rec.collective(&channel, Collective::recv(0, &device.allocate_uninit(4)?))?;
    let receive = rec.finish()?;
    let mut rec = device.record();
    rec.collective(&channel, Collective::send(0, &device.allocate_uninit(4)?))?;
    rec.run(&receive)?;
    rec.finish()?;
    assert_eq!(spy.prepared.lock().unwrap().len(), 1);
    Ok(())
}
