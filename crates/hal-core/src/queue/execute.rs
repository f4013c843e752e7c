//! One submission of a command buffer.

use std::time::Instant;

use smallvec::SmallVec;

use crate::backend::Work;
use crate::memory::claim_all;
use crate::record::{Segment, Source, Step};
use crate::schedule::{Action, Admission, HEAVY, Issued, Need, Turn};
use crate::{Buffer, CommandBuffer, MemoryKind, Result, Timepoint};

pub(super) struct Execute {
    commands: CommandBuffer,
    queue: usize,
    bindings: SmallVec<[Buffer; 4]>,
    serial: bool,
    channels_begun: usize,
    next_step: usize,
    /// The latest indirect dispatch. It has run by the time that the next one's counts are known.
    indirect: Option<Box<Segment>>,
    reports: Option<Buffer>,
    /// When it was issued, if it is traced.
    issued: Option<Instant>,
}

impl Execute {
    pub(super) fn new(commands: CommandBuffer, queue: usize) -> Self {
        Self {
            commands,
            queue,
            bindings: SmallVec::new(),
            serial: false,
            channels_begun: 0,
            next_step: 0,
            indirect: None,
            reports: None,
            issued: None,
        }
    }

    pub(super) fn bind(&mut self, buffer: &Buffer) {
        self.bindings.push(buffer.clone());
    }

    fn begin(&mut self) -> Result<()> {
        let recorded = &*self.commands.0;
        for channel in &recorded.channels {
            channel.backend.begin()?;
            self.channels_begun += 1;
        }
        if recorded.reports_len > 0 {
            let (device, len) = (&recorded.device, recorded.reports_len);
            self.reports = Some(device.allocate_in(MemoryKind::Pinned, len)?);
            self.issued = recorded.zones.as_ref().map(|_| Instant::now());
        }
        Ok(())
    }

    /// # Safety
    ///
    /// `self` holds `segment`, and keeps it until the work has run.
    unsafe fn run(&self, segment: &Segment, turn: &mut Turn<'_>) -> Result<Issued> {
        let recorded = &*self.commands.0;
        let all = &recorded.table.entries;
        let mut table = SmallVec::<[u64; 32]>::new();
        match (&segment.entries, &recorded.standing) {
            (Some(some), _) => {
                table.extend(some.iter().map(|&it| self.address(&all[it as usize].source)))
            }
            (None, None) => table.extend(all.iter().map(|entry| self.address(&entry.source))),
            (None, Some(_)) => {
                // An allocation never moves once work on it has been issued.
                let first = || all.iter().map(|entry| self.address(&entry.source)).collect();
                table.extend_from_slice(recorded.first_table.get_or_init(first));
                for index in recorded.table.varying() {
                    table[index] = self.address(&all[index].source);
                }
            }
        }
        let (commands, prepared) = (&segment.list, &*segment.prepared);
        let work = Work { commands, prepared, table: &table, serial: self.serial };
        // SAFETY: `Queue::submit` checked the device. `self` holds the commands and their memory,
        // which its claims keep from a dealloca.
        unsafe { turn.execute(Some(&work)) }?;
        Ok(match recorded.steps.get(self.next_step) {
            None => Issued::All,
            Some(Step::Run(_)) => Issued::Part(Need::Order),
            Some(Step::Indirect(_)) => Issued::Part(Need::Settled),
        })
    }

    fn address(&self, source: &Source) -> u64 {
        let buffer = match source {
            Source::Allocation(allocation) => return allocation.address(),
            Source::Slot(slot) => Some(&self.bindings[*slot]),
            Source::Updates => self.commands.0.updates.as_ref(),
            Source::Reports => self.reports.as_ref(),
        };
        buffer.map_or(0, |buffer| buffer.allocation.address() + buffer.range.start as u64)
    }
}

impl Action for Execute {
    fn check(&mut self) -> Result<()> {
        self.serial = self.commands.0.check_bindings(&self.bindings)?;
        Ok(())
    }

    fn admit(&mut self, admission: &mut Admission<'_>) -> Result<()> {
        let recorded = &*self.commands.0;
        let table = &recorded.table;
        match &recorded.standing {
            Some(standing) if !admission.follows_conflicts => {
                standing.claim(admission)?;
                claim_all(table.slots().filter_map(|it| it.touch(&self.bindings)), admission)
            }
            _ => {
                claim_all(table.entries.iter().filter_map(|it| it.touch(&self.bindings)), admission)
            }
        }
    }

    fn weight(&self) -> usize {
        let list = &self.commands.0.list;
        // A native operation is the user's code, and a collective may wait for the other ranks.
        if list.has_natives() { HEAVY } else { list.len() }
    }

    fn issue(&mut self, turn: &mut Turn<'_>, _: &Timepoint) -> Result<Issued> {
        if self.next_step == 0 {
            self.begin()?;
        }
        let recorded = &*self.commands.0;
        while let Some(step) = recorded.steps.get(self.next_step) {
            self.next_step += 1;
            match step {
                // SAFETY: the command buffer holds its steps.
                Step::Run(segment) => return unsafe { self.run(segment, turn) },
                Step::Indirect(index) => {
                    let reports = self.reports.as_ref().expect("the counts need them").map()?;
                    let segment =
                        Segment::dispatch(&recorded.device, &recorded.list, *index, &reports)?;
                    self.indirect = segment.map(Box::new);
                }
            }
            if let Some(segment) = &self.indirect {
                // SAFETY: it is replaced only once the next counts are known, and so it has run.
                return unsafe { self.run(segment, turn) };
            }
        }
        turn.wait().map(|()| Issued::All)
    }

    fn finish(&mut self, outcome: Result<()>) -> Result<()> {
        let recorded = &*self.commands.0;
        let begun = &recorded.channels[..self.channels_begun];
        begun.iter().map(|channel| channel.backend.end()).fold(outcome, Result::and)?;
        if let (Some(zones), Some(issued), Some(reports)) =
            (&recorded.zones, self.issued, &self.reports)
        {
            zones.emit(&recorded.device, self.queue, issued, &reports.map()?);
        }
        Ok(())
    }
}
