//! What an inference engine does to a step of 150 kernels: change it, loop over it, prepare it.

use anyhow::Result;
use hal_core::{Buffer, Kernel, Recorder, args};

use crate::measure::{compare, time, total};
use crate::raw_graph::{Chain, Launch, Module};
use crate::report::{Report, Target};
use crate::workload::{BLOCKS, Bench, THREADS, WORDS};

pub(crate) const STEP: usize = 150;
pub(crate) const TURNS: usize = 200;
const PTX: &[u8] = include_bytes!("serving.ptx");
const ALL: u32 = WORDS as u32;

/// A kernel that adds the first so many words of `Bench::step` to a sum, for us and for the driver.
pub(crate) struct Adder<'a> {
    bench: &'a Bench,
    pub(crate) kernel: Kernel,
    /// Ours, then the driver's.
    pub(crate) sums: [Buffer; 2],
    /// It adds all words.
    pub(crate) raw: Launch,
}

impl<'a> Adder<'a> {
    pub(crate) fn new(bench: &'a Bench) -> Result<Self> {
        let kernel = bench.device.load(PTX)?.kernel("add_first")?.with_workgroup_size(THREADS)?;
        let sums = [bench.zeros()?, bench.zeros()?];
        let raw = Launch {
            function: Module::load(&bench.raw, PTX)?.function(c"add_first")?,
            grid: [BLOCKS, 1],
            threads: THREADS,
            arguments: vec![sums[1].address()?, bench.step.address()?, ALL.into()],
        };
        Ok(Self { bench, kernel, sums, raw })
    }

    pub(crate) fn sum(&self) -> &Buffer {
        &self.sums[0]
    }

    /// Records `count` dependent additions of all words.
    pub(crate) fn record(&self, rec: &mut Recorder, count: usize) -> hal_core::Result<()> {
        let sum = self.sum();
        let step = self.bench.step.read();
        let arguments = args![sum, step, ALL];
        // SAFETY: there is one thread for each word.
        (0..count).try_for_each(|_| unsafe { rec.dispatch(&self.kernel, BLOCKS, arguments) })
    }

    pub(crate) fn raw_launches(&self, count: usize) -> Vec<Launch> {
        vec![self.raw.clone(); count]
    }

    /// Checks how many additions we made, and how many the driver did.
    pub(crate) fn check(&self, ours: usize, raw: usize) -> Result<()> {
        self.bench.check([&self.sums[0]], ours)?;
        self.bench.check([&self.sums[1]], raw)
    }
}

#[derive(Clone, Copy)]
enum Changed {
    Scalar,
    Grid,
}

/// Every fifth kernel adds all words on one send, and half of them on the next.
pub(crate) fn variables(bench: &Bench, report: &mut Report) -> Result<()> {
    const EVERY: usize = 5;
    for (changed, name, whole) in
        [(Changed::Scalar, "scalar", ALL), (Changed::Grid, "grid", BLOCKS)]
    {
        let adder = Adder::new(bench)?;
        let mut rec = bench.device.record_reusable();
        let size = rec.variable_in(1..=whole);
        for _ in 0..STEP / EVERY {
            let kernel = &adder.kernel;
            let sum = adder.sum();
            let step = bench.step.read();
            // SAFETY: there is at most one thread for each word.
            unsafe {
                match changed {
                    Changed::Scalar => rec.dispatch(kernel, BLOCKS, args![sum, step, size]),
                    Changed::Grid => rec.dispatch(kernel, size, args![sum, step, ALL]),
                }
            }?;
            adder.record(&mut rec, EVERY - 1)?;
        }
        let commands = rec.finish()?;
        let queue = bench.device.queue(0);
        let graph = Chain::of(&bench.raw, &adder.raw_launches(STEP))?.finish()?;
        let mut launch = adder.raw.clone();

        let mut our_sizes = [whole, whole / 2].into_iter().cycle();
        let mut raw_sizes = our_sizes.clone();
        let [ours, raw] = compare(
            TURNS,
            [
                &mut || {
                    let value = our_sizes.next().unwrap_or_default();
                    time(|| Ok(queue.submit(&commands).set(size, value).send()?.wait()?))
                },
                &mut || {
                    let value = raw_sizes.next().unwrap_or_default();
                    match changed {
                        Changed::Scalar => launch.arguments[2] = value.into(),
                        Changed::Grid => launch.grid[0] = value,
                    }
                    time(|| {
                        let mut nodes = (0..STEP).step_by(EVERY);
                        nodes.try_for_each(|node| graph.set_kernel(node, &launch))?;
                        graph.replay(1)
                    })
                },
            ],
        )?;

        let all = total(TURNS) * STEP;
        let left_out = total(TURNS) / 2 * (STEP / EVERY);
        for sum in &adder.sums {
            for (at, (&sum, step)) in
                sum.download::<u32>()?.iter().zip(&bench.step_words).enumerate()
            {
                let times = if at < WORDS / 2 { all } else { all - left_out };
                anyhow::ensure!(sum == step.wrapping_mul(times as u32), "word {at} is wrong");
            }
        }
        let work = format!("150 kernels, a {name} changed in 30");
        report.row(&work, ours, "raw update and replay", raw, Target::Within(1.05));
    }
    Ok(())
}

pub(crate) fn device_loop(bench: &Bench, report: &mut Report) -> Result<()> {
    const ROUNDS: usize = 30;
    const MOST: usize = 50;
    let adder = Adder::new(bench)?;
    let running = bench.device.upload(&[1u32])?;
    let turns = bench.device.upload(&[0u32])?;
    let mut rec = bench.device.record_reusable();
    rec.repeat_while(&running, MOST as u32, |body| adder.record(body, STEP))?;
    let commands = rec.finish()?;
    let body = adder.raw_launches(STEP);
    let graph = Chain::looping(&bench.raw, &body, [&running, &turns], MOST as u32)?.finish()?;

    let [ours, raw] =
        compare(ROUNDS, [&mut || time(|| bench.run(&commands)), &mut || time(|| graph.replay(1))])?;
    let work = "a turn of a device loop over 150 kernels";
    report.row(work, ours.per(MOST), "raw WHILE node", raw.per(MOST), Target::Within(1.03));
    let additions = total(ROUNDS) * MOST * STEP;
    adder.check(additions, additions)
}

/// Every sample has a new command buffer, so that first and later sends find the machine alike.
pub(crate) fn prepare(bench: &Bench, report: &mut Report) -> Result<()> {
    const ROUNDS: usize = 60;
    let adder = Adder::new(bench)?;
    let queue = bench.device.queue(0);
    let send_after = |earlier_sends| {
        let mut rec = bench.device.record_reusable();
        adder.record(&mut rec, STEP)?;
        let commands = rec.finish()?;
        queue.prepare(&commands).send()?.wait()?;
        (0..earlier_sends).try_for_each(|_| bench.run(&commands))?;
        time(|| bench.run(&commands))
    };
    let launch_after = |earlier_launches| {
        let graph = Chain::of(&bench.raw, &adder.raw_launches(STEP))?.finish()?;
        (0..earlier_launches).try_for_each(|_| graph.replay(1))?;
        time(|| graph.replay(1))
    };
    let [first, later, raw_first, raw_later] = compare(
        ROUNDS,
        [&mut || send_after(0), &mut || send_after(2), &mut || launch_after(0), &mut || {
            launch_after(2)
        }],
    )?;
    let work = "the first send after prepare";
    report.row(work, first, "a later send", later, Target::Within(1.1));
    report.row(work, first, "raw launch after upload", raw_first, Target::None);
    report.row("raw launch after upload", raw_first, "a later raw launch", raw_later, Target::None);
    adder.check(4 * total(ROUNDS) * STEP, 4 * total(ROUNDS) * STEP)
}
