//! Lets a device's commands use another device's memory, which the compiler assumes that they can.
//!
//! The allocation is copied to the device before the commands run, and back after them. Nothing
//! else can use it meanwhile, since a call's operations run in order.

use std::sync::Arc;

use hal_core::{Buffer, Queue, Result, Submission};

use super::schedule::{Fences, Points};
use super::{Allocation, Memory, Runtime};

/// The copies that one submission needs.
#[derive(Default)]
pub(super) struct Mirrors(Vec<Mirror>);

struct Mirror {
    original: Arc<Allocation>,
    copy: Buffer,
    /// Of the copy's device.
    queue: Queue,
}

impl Mirrors {
    /// Some bytes of `memory`, or of its mirror if it is not where `queue` can use it.
    pub(super) fn reach(
        &mut self,
        queue: &Queue,
        memory: &Memory,
        offset: u64,
        len: u64,
    ) -> Result<Buffer> {
        let bytes = memory.slice(offset, len)?;
        if bytes.device() == queue.device() {
            return Ok(bytes);
        }
        let original = &memory.allocation;
        let copy = match self.0.iter().find(|mirror| is_same(&mirror.original, original)) {
            Some(mirror) => mirror.copy.clone(),
            None => {
                let copy = queue.device().allocate_uninit(original.whole.len())?;
                let queue = queue.clone();
                self.0.push(Mirror { original: original.clone(), copy: copy.clone(), queue });
                copy
            }
        };
        let start = memory.offset + offset as usize;
        copy.slice(start..start + bytes.len())
    }

    /// Sends `submission` between the copies in and the copies out.
    pub(super) fn send(
        self,
        runtime: &mut Runtime,
        fences: Fences<'_>,
        mut submission: Submission,
    ) -> Result<()> {
        let schedule = &mut runtime.schedule;
        if self.0.is_empty() {
            return schedule.send(fences, submission).map(drop);
        }
        let wait = Fences { signal: None, ..fences };
        for Mirror { original, copy, queue } in &self.0 {
            let copy_in = queue.copy_between_devices(&original.whole, copy);
            submission = submission.after(&schedule.send(wait, copy_in)?);
        }
        let ran = schedule.send(wait, submission)?;
        let mut ends = Points::from_elem(ran.clone(), 1);
        for Mirror { original, copy, queue } in &self.0 {
            if !original.constant || runtime.loading.is_some() {
                let copy_out = queue.copy_between_devices(copy, &original.whole);
                ends.push(schedule.send(wait, copy_out.after(&ran))?);
            }
        }
        schedule.join(fences, &ends)
    }
}

/// Two of the caller's tensors may be one buffer, whose mirrors would overwrite each other's results.
fn is_same(one: &Arc<Allocation>, other: &Arc<Allocation>) -> bool {
    let place = |it: &Allocation| {
        let address = if it.from_alloca { None } else { it.whole.address().ok() };
        Some((it.whole.device().clone(), address?, it.whole.len()))
    };
    Arc::ptr_eq(one, other) || place(one).is_some_and(|it| Some(it) == place(other))
}
