//! Running a program on a device.

use std::time::Duration;

use hal_core::{
    Buffer, CommandBuffer, Executable, MemoryKind, Queue, Result, Semaphore, Submission, Timepoint,
    ensure,
};

use super::program::{Action, BUFFER_LEN, Base, Call, Event, Gate, LASTING, Number, Program};
use super::record::Lists;
use crate::context::injected;

/// A step that takes longer has hung.
const PATIENCE: Duration = Duration::from_secs(30);

/// Each step's outcome, and the lasting buffers at the end.
pub(super) fn run(
    queues: &[Queue],
    kernels: &Executable,
    program: &Program,
) -> Result<(Vec<Result<()>>, Vec<u8>)> {
    let device = queues[0].device();
    let count = program.steps.len();
    let semaphores = || Vec::from_iter((0..count).map(|_| Semaphore::new()));
    let mut run = Run {
        queues,
        program,
        buffers: Vec::new(),
        lists: Lists::new(device, kernels, program)?,
        gates: semaphores(),
        signals: semaphores(),
        sent: vec![None; count],
    };

    let mut rec = device.record();
    for (index, bytes) in program.memory.chunks(BUFFER_LEN).enumerate() {
        let kind = if index == 0 { MemoryKind::Pinned } else { MemoryKind::Device };
        // Skewed, so that rebinding a slot also changes its alignment.
        run.buffers.push(device.allocate_in(kind, BUFFER_LEN + 4 * index)?.slice(4 * index..)?);
        rec.update(&run.buffers[index], bytes)?;
    }
    device.queue(0).submit(&rec.finish()?).send()?.wait()?;

    for event in &program.schedule {
        match *event {
            Event::Send(step) => run.send(step)?,
            Event::Open(step) if program.steps[step].gate == Some(Gate::Fail) => {
                run.gates[step].fail(injected());
            }
            Event::Open(step) => run.gates[step].signal(1)?,
        }
    }
    let mut outcomes = Vec::new();
    for (index, done) in run.sent.iter().flatten().enumerate() {
        let outcome = done.wait_timeout(PATIENCE);
        let step = &program.steps[index];
        ensure!(done.query().is_ready(), DeadlineExceeded, "step {index} hangs: {step:?}");
        outcomes.push(outcome);
    }

    let result = device.allocate_in(MemoryKind::Pinned, LASTING * BUFFER_LEN)?;
    let mut rec = device.record();
    for (index, buffer) in run.buffers[..LASTING].iter().enumerate() {
        rec.copy(buffer, &result.slice(index * BUFFER_LEN..(index + 1) * BUFFER_LEN)?)?;
    }
    device.queue(0).submit(&rec.finish()?).send()?.wait()?;
    let memory = result.map()?.to_vec();
    Ok((outcomes, memory))
}

struct Run<'a> {
    queues: &'a [Queue],
    program: &'a Program,
    buffers: Vec<Buffer>,
    lists: Lists<'a>,
    gates: Vec<Semaphore>,
    signals: Vec<Semaphore>,
    sent: Vec<Option<Timepoint>>,
}

impl Run<'_> {
    fn send(&mut self, index: usize) -> Result<()> {
        let step = &self.program.steps[index];
        let queue = &self.queues[step.queue % self.queues.len()];
        let fails = step.fails;
        let submission = match &step.action {
            Action::Submit(call) => self.start(call, |commands| queue.submit(commands))?,
            Action::Prepare(call) => self.start(call, |commands| queue.prepare(commands))?,
            Action::Upload { target, bytes } => {
                queue.upload(bytes.clone(), &self.buffer(target.base).slice(target.bytes.clone())?)
            }
            Action::Call => queue.call(move || if fails { Err(injected()) } else { Ok(()) }),
            Action::Barrier => queue.barrier(),
            Action::Dealloca(buffer) => queue.dealloca(&self.buffers[*buffer]),
            Action::Alloca(_) => {
                let (buffer, done) = self.order(index, queue.alloca(BUFFER_LEN)).send()?;
                self.buffers.push(buffer);
                self.sent[index] = Some(done);
                return Ok(());
            }
        };
        self.sent[index] = Some(self.order(index, submission).send()?);
        Ok(())
    }

    /// The submission that `start` makes of a call's command buffer, with its table and values.
    fn start(
        &mut self,
        call: &Call,
        start: impl FnOnce(&CommandBuffer) -> Submission,
    ) -> Result<Submission> {
        let recorded = self.lists.get(call.list, &self.buffers)?;
        let mut submission = start(&recorded.commands);
        for binding in &call.table {
            submission = submission.bind([&self.buffer(binding.base).slice(binding.offset..)?]);
        }
        for (&variable, value) in recorded.variables.iter().zip(call.values) {
            let Number::Fixed(value) = value else { unreachable!("the host has no variables") };
            submission = submission.set(variable, value);
        }
        Ok(submission)
    }

    fn buffer(&self, base: Base) -> &Buffer {
        &self.buffers[base.buffer().expect("the host has only buffers")]
    }

    /// Adds a step's waits and its signal.
    fn order<T>(&self, index: usize, mut submission: Submission<T>) -> Submission<T> {
        let step = &self.program.steps[index];
        for &earlier in &step.after {
            let timepoint =
                self.sent[earlier].clone().filter(|_| (index + earlier).is_multiple_of(2));
            submission = submission.after(&timepoint.unwrap_or(self.signals[earlier].at(1)));
        }
        if step.gate.is_some() {
            submission = submission.after(&self.gates[index].at(1));
        }
        if !step.ordered {
            submission = submission.unordered();
        }
        submission.signal(&self.signals[index], 1 + index as u64 % 3)
    }
}
