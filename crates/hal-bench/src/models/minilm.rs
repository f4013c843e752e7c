//! The rows of all-MiniLM-L6-v2, with 128 tokens to a sentence.

use std::fs;

use anyhow::Result;

use super::{CUDA, Call, FASTEST_IREE, Models, NO_SLOWER, PLAIN, SECONDS, TURNS, WITHOUT};
use crate::measure::{take_turns, time};
use crate::python;
use crate::report::{Report, Target};

const PYTORCH: &str = "PyTorch's fp16 CUDA graph";
/// The most that an element may differ from the f32 model's.
const TOLERANCE: &str = "--expected_f32_threshold=0.01";

impl Models {
    /// The build that uses tensor cores.
    pub(crate) fn minilm(&self, report: &mut Report) -> Result<()> {
        const WORK: &str = "MiniLM 1x128, early launch";
        let Some(call) = self.minilm_call("minilm", "half.irpa", 1) else { return Ok(()) };
        let call = call.with(&[CUDA]);
        let iree = self.fastest(&call)?;
        let early = self.near_f32(&call, 1)?;
        let plain = early.with(&[PLAIN]);
        let [ours, plain_time, iree_time] = take_turns(
            TURNS,
            &mut [&mut || self.ours(&early), &mut || self.ours(&plain), &mut || self.iree(&iree)],
        )?;
        report.row(WORK, ours, WITHOUT, plain_time, Target::Faster(1.05));
        report.row(WORK, ours, FASTEST_IREE, iree_time, Target::Faster(1.7));
        self.beside_pytorch(report, WORK, &early, [1, 1], Target::Within(1.0))?;
        let work = "MiniLM 1x128, 8 callers, time per call";
        self.beside_pytorch(report, work, &plain, [1, 8], Target::Within(1.0))?;

        let first = call.with(&["--output="]);
        let run = |tool: &[&str]| time(|| self.run(tool, &first).map(drop));
        let [ours, theirs] = take_turns(
            TURNS,
            &mut [&mut || run(&["hal", "run"]), &mut || run(&["iree-run-module"])],
        )?;
        let work = "process start to MiniLM's first result";
        report.row(work, ours, "iree-run-module", theirs, Target::Within(1.0));
        Ok(())
    }

    pub(crate) fn minilm_in_batches(&self, report: &mut Report) -> Result<()> {
        const WORK: &str = "MiniLM 32x128, early launch";
        let Some(call) = self.minilm_call("minilm_batch", "half.irpa", 32) else { return Ok(()) };
        let early = self.near_f32(&call.with(&[CUDA]), 32)?;
        let plain = early.with(&[PLAIN]);
        let [ours, plain] =
            take_turns(TURNS, &mut [&mut || self.ours(&early), &mut || self.ours(&plain)])?;
        report.row(WORK, ours, WITHOUT, plain, NO_SLOWER);
        self.beside_pytorch(report, WORK, &early, [32, 1], Target::None)
    }

    pub(crate) fn minilm_in_f32(&self, report: &mut Report) -> Result<()> {
        let Some(call) = self.minilm_call("minilm_f32", "minilm.irpa", 1) else { return Ok(()) };
        self.latency(report, "MiniLM 1x128 in f32", &call, Target::Faster(1.1))
    }

    pub(crate) fn minilm_of_any_shape(&self, report: &mut Report) -> Result<()> {
        let Some(call) = self.minilm_call("minilm_dynamic", "minilm.irpa", 1) else {
            return Ok(());
        };
        self.latency(report, "MiniLM in f32, dynamic shapes", &call, Target::Faster(1.3))
    }

    pub(crate) fn minilm_on_cpu(&self, report: &mut Report) -> Result<()> {
        let Some(call) = self.minilm_call("minilm_cpu", "minilm.irpa", 1) else { return Ok(()) };
        let threads = std::thread::available_parallelism()?.get().min(8);
        let iree =
            call.with(&["--device=local-task", &format!("--task_topology_group_count={threads}")]);
        let ours =
            self.checked(&call.with(&[&format!("--device=cpu?threads={threads}")]), &iree)?;
        // More turns, since a CPU's times vary more than a GPU's.
        let [ours, theirs] =
            take_turns(3 * TURNS, &mut [&mut || self.ours(&ours), &mut || self.iree(&iree)])?;
        let work = format!("MiniLM on {threads} CPU threads");
        report.row(&work, ours, "IREE's local-task", theirs, Target::Within(1.05));
        Ok(())
    }

    /// PyTorch has a graph and a stream for each caller.
    fn beside_pytorch(
        &self,
        report: &mut Report,
        work: &str,
        call: &Call,
        [batch, callers]: [usize; 2],
        target: Target,
    ) -> Result<()> {
        if !python::has(&["torch", "transformers"], work) {
            return Ok(());
        }
        let call = call.with(&[&format!("--concurrency={callers}")]);
        let mut pytorch = || python::ask(&format!("minilm {batch} {callers} {SECONDS}"));
        let [ours, theirs] = take_turns(TURNS, &mut [&mut || self.ours(&call), &mut pytorch])?;
        report.row(work, ours, PYTORCH, theirs, target);
        Ok(())
    }

    /// `call`, made to fail unless each of its sentences gives what the f32 model did on the CPU.
    fn near_f32(&self, call: &Call, batch: usize) -> Result<Call> {
        let path = self.scratch.path().join(format!("expected-{batch}.bin"));
        fs::write(&path, fs::read(self.dir.join("minilm_f32.bin"))?.repeat(batch))?;
        let expected = format!("--expected_output={batch}x128x384xf32=@{}", path.display());
        Ok(call.with(&[&expected, TOLERANCE]))
    }

    fn minilm_call(&self, module: &str, weights: &str, batch: usize) -> Option<Call> {
        let weights = self.weights.as_ref().map(|dir| dir.join(weights)).filter(|it| it.exists());
        let tokens = fs::read_to_string(self.dir.join("minilm_tokens.txt")).ok();
        let Some((weights, tokens)) = weights.zip(tokens) else {
            println!("{module}: skipped, for want of --weights");
            return None;
        };
        let inputs = [&vec![tokens; batch].join(" "), "1", "0"];
        let mut flags = inputs.map(|it| format!("--input={batch}x128xi64={it}")).to_vec();
        flags.push(format!("--parameters=model={}", weights.display()));
        Some(Call { module: module.into(), function: "torch_jit".into(), flags })
    }
}
