//! Running a program on a device.

use std::collections::HashMap;
use std::time::Duration;

use hal_core::{
    Buffer, CommandBuffer, Executable, MemoryKind, Queue, Readback, Result, Semaphore, Submission,
    Timepoint, ensure,
};

use super::program::{Action, BUFFER_LEN, Base, Call, Event, Gate, LASTING, Number, Program, Wait};
use super::record::Lists;
use crate::context::injected;

/// A step that takes longer has hung.
const PATIENCE: Duration = Duration::from_secs(30);

/// What a program has done.
pub(super) struct Ran {
    /// Each step's outcome, with the bytes that it downloaded.
    pub(super) outcomes: Vec<Result<Vec<u8>>>,
    pub(super) lasting: Vec<Buffer>,
}

pub(super) fn run(queues: &[Queue], kernels: &Executable, program: &Program) -> Result<Ran> {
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
        downloads: HashMap::new(),
    };

    let mut rec = device.record();
    for (index, bytes) in program.memory.chunks(BUFFER_LEN).enumerate() {
        let kind = if index == 0 { MemoryKind::Pinned } else { MemoryKind::Device };
        // Skewed, so that rebinding a slot also changes its alignment.
        run.buffers.push(device.allocate_in(kind, BUFFER_LEN + 4 * index)?.slice(4 * index..)?);
        rec.update(&run.buffers[index], bytes)?;
    }
    queues[0].submit(&rec.finish()?).send()?;
    for event in &program.schedule {
        match *event {
            Event::Send(step) => run.send(step)?,
            Event::Open(step) if program.steps[step].wait == Some(Wait::Gate(Gate::Fail)) => {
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
        let download = run.downloads.remove(&index);
        outcomes.push(download.map_or(outcome.map(|()| Vec::new()), Readback::wait));
    }
    Ok(Ran { outcomes, lasting: run.buffers[..LASTING].to_vec() })
}

struct Run<'a> {
    queues: &'a [Queue],
    program: &'a Program,
    buffers: Vec<Buffer>,
    lists: Lists<'a>,
    gates: Vec<Semaphore>,
    signals: Vec<Semaphore>,
    sent: Vec<Option<Timepoint>>,
    downloads: HashMap<usize, Readback<Vec<u8>>>,
}

impl Run<'_> {
    fn send(&mut self, index: usize) -> Result<()> {
        let step = &self.program.steps[index];
        let queue = &self.queues[step.queue];

        let submission = match &step.action {
            Action::Submit(call) => self.start(call, |commands| queue.submit(commands))?,
            Action::Prepare(call) => self.start(call, |commands| queue.prepare(commands))?,
            Action::Upload { target, bytes } => {
                queue.upload(bytes.clone(), &self.buffer(target.base).slice(target.bytes.clone())?)
            }
            Action::Download(source) => {
                let download =
                    queue.download(&self.buffer(source.base).slice(source.bytes.clone())?);
                let download = self.order(index, download).send()?;
                self.sent[index] = Some(download.timepoint().clone());
                self.downloads.insert(index, download);
                return Ok(());
            }
            &Action::Call { fails } => {
                queue.call(move || if fails { Err(injected()) } else { Ok(()) })
            }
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
        match step.wait {
            Some(Wait::Step(earlier)) => {
                let timepoint =
                    self.sent[earlier].clone().filter(|_| (index + earlier).is_multiple_of(2));
                submission = submission.after(&timepoint.unwrap_or(self.signals[earlier].at(1)));
            }
            Some(Wait::Gate(_)) => submission = submission.after(&self.gates[index].at(1)),
            None => {}
        }
        if !step.ordered {
            submission = submission.unordered();
        }
        submission.signal(&self.signals[index], 1 + index as u64 % 3)
    }
}
