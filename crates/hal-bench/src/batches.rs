//! A step of 150 declared kernels, whose batch size changes on every send.

use anyhow::{Result, ensure};
use hal_core::{Array, In, InOut, TypedKernel};

use crate::measure::{compare, time, total};
use crate::raw_graph::Chain;
use crate::report::{Report, Target};
use crate::serving::{Adder, STEP};
use crate::workload::{Bench, KERNELS, THREADS, WORDS};

const TURNS: usize = 30;
/// Each turn sends this many steps.
const SENDS: usize = 64;

type AddFirst = TypedKernel<(InOut<u32>, In<u32>, u32)>;

fn declare(bench: &Bench, adder: &Adder<'_>) -> Result<(AddFirst, Array<u32>, Array<u32>)> {
    // SAFETY: a thread adds one of the first `n` words.
    let kernel = unsafe {
        adder.kernel.declare::<(InOut<u32>, In<u32>, u32)>(|(sum, step, n)| {
            sum.require([n])?;
            step.require([n])?;
            Ok([n.div_ceil(THREADS), 1, 1])
        })
    }?;
    Ok((kernel, adder.sum().typed()?, bench.step.typed()?))
}

pub(crate) fn changing(bench: &Bench, report: &mut Report) -> Result<()> {
    for sizes in [8, 64] {
        let adder = Adder::new(bench)?;
        let (kernel, sum, step) = declare(bench, &adder)?;
        let mut rec = bench.device.record_reusable();
        let n = rec.variable();
        (0..STEP).try_for_each(|_| rec.launch(&kernel, (&sum, &step, n)))?;
        let (commands, queue) = (rec.finish()?, bench.device.queue(0));

        let words = |index: usize| ((1 + index) * WORDS / sizes) as u32;
        let launch = |index| {
            let mut launch = adder.raw.clone();
            (launch.grid[0], launch.arguments[2]) =
                (words(index).div_ceil(THREADS), words(index).into());
            launch
        };
        let graph = |index| Chain::of(&bench.raw, &vec![launch(index); STEP])?.finish();
        let graphs = (0..sizes).map(graph).collect::<Result<Vec<_>>>()?;
        let updated = graph(0)?;
        // A stride that has no factor in common with the sizes takes each as often.
        let order = || (0..SENDS).map(move |send| send * 37 % sizes);
        let send = |index| queue.submit(&commands).set(n, words(index)).send()?.wait();
        let update = |index| {
            let launch = launch(index);
            (0..STEP).try_for_each(|node| updated.set_kernel(node, &launch))?;
            updated.replay(1)
        };
        // Nothing is prepared: the sizes get their graphs as they recur.
        let [ours, each, by_hand] = compare(
            TURNS,
            [
                &mut || time(|| Ok(order().try_for_each(send)?)),
                &mut || time(|| order().try_for_each(|index| graphs[index].replay(1))),
                &mut || time(|| order().try_for_each(update)),
            ],
        )?
        .map(|times| times.per(SENDS));

        for (sum, sides) in adder.sums.iter().zip([1, 2]) {
            let times = |at| {
                order().filter(|&index| at < words(index)).count() * total(TURNS) * STEP * sides
            };
            let expected = bench
                .step_words
                .iter()
                .zip(0..)
                .map(|(word, at)| word.wrapping_mul(times(at) as u32));
            ensure!(expected.eq(sum.download::<u32>()?), "a sum is wrong");
        }
        let work = format!("150 kernels, among {sizes} batch sizes");
        report.row(&work, ours, "a raw graph for each", each, Target::Within(1.03));
        report.row(&work, ours, "raw node updates", by_hand, Target::Faster(1.35));
    }
    Ok(())
}

pub(crate) fn recording(bench: &Bench, report: &mut Report) -> Result<()> {
    let adder = Adder::new(bench)?;
    let (kernel, sum, step) = declare(bench, &adder)?;
    let launches = || {
        let mut rec = bench.device.record_reusable();
        (0..KERNELS).try_for_each(|_| rec.launch(&kernel, (&sum, &step, WORDS as u32)))?;
        Ok(rec.finish().map(drop)?)
    };
    let dispatches = || {
        let mut rec = bench.device.record_reusable();
        adder.record(&mut rec, KERNELS)?;
        Ok(rec.finish().map(drop)?)
    };
    let [launch, dispatch] = compare(200, [&mut || time(launches), &mut || time(dispatches)])?;
    report.row(
        "recording 1,000 safe launches",
        launch,
        "as many dispatches",
        dispatch,
        Target::Within(1.1),
    );
    Ok(())
}
