//! One submission of a command buffer: its table, and its way through the [`Step`]s.

use std::sync::Arc;
use std::time::Instant;

use smallvec::SmallVec;

use crate::backend::Work;
use crate::ir::{CommandList, Word};
use crate::memory::Scratch;
use crate::record::{Assignment, OnDevice, REPORT, Segment, Source, Step, Values};
use crate::schedule::{Action, Admission, Enqueuer, HEAVY, Issued, Need, Stage};
use crate::trace::Zones;
use crate::util::name::Name;
use crate::{AsBuffer, Buffer, CommandBuffer, ErrorKind, MemoryKind, Result, Timepoint};

pub(super) struct Execute {
    commands: CommandBuffer,
    queue: usize,
    purpose: Purpose,
    bindings: SmallVec<[Buffer; 4]>,
    assignments: Vec<Assignment>,
    values: Values,
    /// A hash of the grids that those make.
    grids: u64,
    serial: bool,
    channels_begun: usize,
    reports: Option<Buffer>,
    scratch: Option<Scratch>,
    /// When it was issued, if it is traced.
    issued: Option<Instant>,
    next_step: usize,
    /// The step that last put commands on the stream.
    running: usize,
    /// For each loop that the host is in, outermost first.
    turns_left: Vec<u32>,
    /// The indirect dispatch that was last given its grid. The next report comes after it has run.
    indirect: Option<Box<Segment>>,
}

#[derive(Clone, Copy, PartialEq)]
enum Purpose {
    Run,
    /// Only what makes a later run quick.
    WarmUp,
}

impl Execute {
    pub(super) fn new(commands: CommandBuffer, queue: usize) -> Self {
        Self {
            commands,
            queue,
            purpose: Purpose::Run,
            bindings: SmallVec::new(),
            assignments: Vec::new(),
            values: Values::new(),
            grids: 0,
            serial: false,
            channels_begun: 0,
            reports: None,
            scratch: None,
            issued: None,
            next_step: 0,
            running: 0,
            turns_left: Vec::new(),
            indirect: None,
        }
    }

    pub(super) fn warming_up(commands: CommandBuffer, queue: usize) -> Self {
        let assignments = commands.0.table.placeholders().collect();
        Self { purpose: Purpose::WarmUp, assignments, ..Self::new(commands, queue) }
    }

    pub(super) fn bind(&mut self, memory: &impl AsBuffer) -> Result<()> {
        self.commands.0.table.check_element(self.bindings.len(), memory.element())?;
        self.bindings.push(memory.as_buffer().clone());
        Ok(())
    }

    pub(super) fn set(&mut self, assignment: Assignment) {
        self.assignments.push(assignment);
    }

    /// Gets what the submission has to itself.
    fn begin(&mut self) -> Result<()> {
        let recorded = &*self.commands.0;
        let device = &recorded.device;
        for channel in &recorded.channels {
            channel.begin()?;
            self.channels_begun += 1;
        }
        if recorded.reports_len > 0 {
            let reports = device.allocate_uninit_in(MemoryKind::Pinned, recorded.reports_len)?;
            if recorded.zones.is_some() && self.purpose == Purpose::Run {
                Zones::clear(&mut reports.map()?);
                self.issued = Some(Instant::now());
            }
            self.reports = Some(reports);
        }
        self.scratch = recorded.scratch.borrow(device, device.queues().scratch(self.queue))?;
        Ok(())
    }

    /// Takes steps until one has put something on the stream, and says what the next needs of that.
    fn advance(&mut self, stream: &mut Enqueuer<'_>) -> Result<Need> {
        while let Some(step) = self.commands.0.steps.get(self.next_step) {
            self.running = self.next_step;
            self.next_step += 1;
            match step {
                Step::Run(segment) => {
                    self.send(segment, stream)?;
                    return Ok(segment.need());
                }
                Step::OnDevice(offer) => {
                    if self.offer(offer, stream)? {
                        self.next_step = offer.end;
                        return Ok(offer.segment.need());
                    }
                }
                Step::Indirect(segment) => {
                    let counts = self.report()?;
                    if !counts.contains(&0) {
                        let direct = segment.with_counts(&self.commands.0.device, counts);
                        let direct = direct.map_err(|it| it.with_operation("dispatch_indirect"))?;
                        self.send(&direct, stream)?;
                        self.indirect = Some(Box::new(direct));
                        return Ok(Need::Order);
                    }
                }
                &Step::EnterLoop { limit, divisor } => {
                    self.turns_left.push(self.word(limit).count().div_ceil(divisor));
                }
                &Step::NextTurn { exit } => {
                    let [condition, ..] = self.report()?;

                    match self.turns_left.pop() {
                        Some(left @ 1..) if condition != 0 => self.turns_left.push(left - 1),
                        _ => self.next_step = exit,
                    }
                }
                &Step::JumpIfZero(target) => {
                    if let [0, ..] = self.report()? {
                        self.next_step = target;
                    }
                }
                &Step::Jump(target) => self.next_step = target,
            }
        }
        stream.wait().map(|()| Need::Order)
    }

    /// Shows the backend every segment that a run may send as it is.
    fn warm_up(&mut self, stream: &mut Enqueuer<'_>) -> Result<()> {
        while let Some(step) = self.commands.0.steps.get(self.next_step) {
            self.next_step += 1;
            match step {
                Step::Run(segment) => self.send(segment, stream)?,
                Step::OnDevice(offer) if self.offer(offer, stream)? => self.next_step = offer.end,
                _ => {}
            }
        }
        // SAFETY: there is no work.
        unsafe { stream.execute(None) }
    }

    /// Whether the stream has taken it.
    fn offer(&self, offer: &OnDevice, stream: &mut Enqueuer<'_>) -> Result<bool> {
        match self.send(&offer.segment, stream) {
            Err(error) if error.kind() == ErrorKind::Unsupported => Ok(false),
            sent => sent.map(|()| true),
        }
    }

    /// Gives the stream one of the command buffer's segments.
    fn send(&self, segment: &Segment, stream: &mut Enqueuer<'_>) -> Result<()> {
        let recorded = &*self.commands.0;
        let mut own_table = SmallVec::new();
        let table = self.table(segment, &mut own_table);
        let Segment { list, prepared, .. } = segment;
        let work = Work {
            commands: list,
            prepared: prepared.as_deref().expect("only an indirect dispatch is not prepared"),
            table,
            grids: self.grids,
            serial: self.serial,
            counters: &recorded.counters,
        };
        // SAFETY: `Queue::submit` checked the device. `self` holds the commands and their memory,
        // which its claims keep from a dealloca.
        unsafe {
            match self.purpose {
                Purpose::Run => stream.execute(Some(&work)),
                Purpose::WarmUp => stream.warm_up(&work),
            }
        }
    }

    /// What the segment before has reported, which means that all that was sent has run.
    fn report(&self) -> Result<[u32; 3]> {
        self.commands.0.counters.count_host_step();
        let reports = self.reports.as_ref().expect("a command buffer with steps has reports");
        Ok(bytemuck::pod_read_unaligned(&reports.map()?[REPORT.range()]))
    }

    /// The table of `segment`, which is made in `own` unless it is that of the first submission.
    fn table<'a>(&'a self, segment: &Segment, own: &'a mut SmallVec<[u64; 32]>) -> &'a [u64] {
        let recorded = &*self.commands.0;
        let all = || (0..recorded.table.entries.len()).map(|entry| self.word(entry).0);
        match &segment.entries {
            Some(some) => own.extend(some.iter().map(|&entry| self.word(entry as usize).0)),
            None if !segment.list.is_reusable() => own.extend(all()),
            None => {
                // An allocation never moves once work on it has been issued.
                let first = recorded.first_table.get_or_init(|| all().collect());
                if recorded.table.varying().all(|entry| first[entry] == self.word(entry).0) {
                    return first;
                }
                own.extend_from_slice(first);
                recorded.table.varying().for_each(|entry| own[entry] = self.word(entry).0);
            }
        }
        own
    }

    /// What this submission's table holds at `entry`.
    fn word(&self, entry: usize) -> Word {
        let recorded = &*self.commands.0;
        let address = |buffer: Option<&Buffer>| {
            buffer.map_or(0, |buffer| buffer.allocation.address() + buffer.range.start as u64)
        };
        let scratch = || address(self.scratch.as_ref().map(|scratch| &scratch.block));
        Word(match &recorded.table.entries[entry].source {
            Source::Allocation(allocation) => allocation.address(),
            Source::Slot(slot) => address(Some(&self.bindings[*slot])),
            Source::Updates => address(recorded.updates.as_ref()),
            Source::Reports => address(self.reports.as_ref()),
            Source::OwnScratch => scratch(),
            Source::ChildScratch => scratch() + recorded.table.child_scratch_start() as u64,
            Source::Variable(variable) => return self.values[*variable],
            Source::Constant(value) => return *value,
        })
    }
}

impl Segment {
    /// What the step after it needs of it.
    fn need(&self) -> Need {
        if self.reports { Need::Settled } else { Need::Order }
    }
}

impl Action for Execute {
    fn title(&self) -> (&'static str, Name) {
        let kind = if self.purpose == Purpose::Run {
            "command buffer"
        } else {
            "preparing command buffer"
        };
        (kind, self.commands.0.counters.label.clone())
    }

    fn commands(&self) -> Option<Arc<CommandList>> {
        let segment = match self
            .commands
            .0
            .steps
            .get(self.running)
            .filter(|_| self.purpose == Purpose::Run)?
        {
            Step::Run(segment) | Step::OnDevice(OnDevice { segment, .. }) => segment,
            Step::Indirect(_) => self.indirect.as_deref()?,
            _ => return None,
        };
        Some(segment.list.clone())
    }

    fn check(&mut self) -> Result<()> {
        self.serial = self.commands.0.check_bindings(&self.bindings)?;
        if self.commands.0.table.has_variables() || !self.assignments.is_empty() {
            (self.values, self.grids) = self.commands.0.check_assignments(&self.assignments)?;
        }
        Ok(())
    }

    fn admit(&mut self, admission: &mut Admission<'_>) -> Result<()> {
        self.commands.0.footprint.admit(&self.bindings, admission)
    }

    fn claim(&mut self, stage: Stage, admission: &mut Admission<'_>) {
        self.commands.0.footprint.claim(&self.bindings, stage, admission);
    }

    fn check_contents(&self) -> Result<()> {
        match self.purpose {
            Purpose::Run => self.commands.0.check_contents(&self.bindings).map(drop),
            Purpose::WarmUp => Ok(()),
        }
    }

    fn count_added_wait(&self) {
        self.commands.0.counters.count_added_wait();
    }

    fn weight(&self) -> usize {
        let recorded = &*self.commands.0;
        // A native operation is the user's code, and a collective may wait for the other ranks.
        let may_block = recorded.has_natives || self.purpose == Purpose::WarmUp;
        if may_block { HEAVY } else { recorded.command_count }
    }

    fn issue(&mut self, stream: &mut Enqueuer<'_>, _: &Timepoint) -> Result<Issued> {
        if self.next_step == 0 {
            self.begin()?;
        }
        let need = match self.purpose {
            Purpose::Run => self.advance(stream),
            Purpose::WarmUp => self.warm_up(stream).map(|()| Need::Order),
        };
        let need =
            need.map_err(|error| self.commands.0.device.pool(MemoryKind::Device).explain(error))?;
        if self.next_step < self.commands.0.steps.len() {
            return Ok(Issued::Part(need));
        }
        self.scratch.iter().for_each(Scratch::give_back);
        Ok(Issued::All)
    }

    fn finish(&mut self, outcome: Result<()>) -> Result<()> {
        let recorded = &*self.commands.0;
        let begun = &recorded.channels[..self.channels_begun];
        let outcome = begun.iter().map(|channel| channel.end()).fold(outcome, Result::and);
        match self.purpose {
            Purpose::Run => recorded.note_outcome(&self.bindings, outcome),
            Purpose::WarmUp => outcome,
        }?;
        if let (Some(zones), Some(issued), Some(reports)) =
            (&recorded.zones, self.issued, &self.reports)
        {
            let label = recorded.device.scheduler(self.queue).label.get();
            zones.emit(&recorded.device, self.queue, &label, issued, &reports.map()?);
        }
        Ok(())
    }
}
