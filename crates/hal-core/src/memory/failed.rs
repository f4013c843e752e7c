//! Bytes that hold an error, because the work that was to write them failed.
//!
//! Jobs that conflict finish in the order they were placed, and each applies its outcome as it
//! finishes. So the errors change just as if the jobs had run one at a time.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use rangemap::{RangeMap, RangeSet};

use super::Allocation;
use crate::ir::Access;
use crate::util::sync::Mutex;
use crate::{Error, Result};

/// The errors of one allocation.
#[derive(Default)]
pub(super) struct FailedBytes {
    /// Whether `errors` has any. It is written under that lock.
    has_any: AtomicBool,
    errors: Mutex<RangeMap<usize, Error>>,
}

impl Allocation {
    /// Whether any of `range` holds an error.
    pub(crate) fn has_failed(&self, range: &Range<usize>) -> bool {
        self.error_in(range).is_some()
    }

    /// The error that some of `range` holds.
    pub(crate) fn check_contents(&self, range: &Range<usize>) -> Result<()> {
        self.error_in(range).map_or(Ok(()), |error| Err(error.inherited(self.label.get())))
    }

    fn error_in(&self, range: &Range<usize>) -> Option<Error> {
        let FailedBytes { has_any, errors } = &self.failed;
        let may_have = !range.is_empty() && has_any.load(Ordering::Acquire);
        may_have.then(|| errors.lock().overlapping(range).next().map(|it| it.1.clone()))?
    }

    /// Records the `outcome` of an operation that had this `access` to `range`.
    pub(crate) fn note_outcome(&self, range: &Range<usize>, access: Access, outcome: &Result<()>) {
        let FailedBytes { has_any, errors } = &self.failed;
        match outcome {
            _ if range.is_empty() => {}
            Ok(()) if access == Access::Overwrite && has_any.load(Ordering::Acquire) => {
                let mut errors = errors.lock();
                errors.remove(range.clone());
                has_any.store(!errors.is_empty(), Ordering::Release);
            }
            Err(error) if access >= Access::Write && !self.usage.lock().rules().is_concurrent => {
                let mut errors = errors.lock();
                errors.insert(range.clone(), error.clone());
                has_any.store(true, Ordering::Release);
                self.device.state().count_failed_write();
            }
            _ => {}
        }
    }
}

/// Follows a job's accesses in program order, to find whether it reads an error before it has
/// overwritten that.
#[derive(Clone, Default)]
pub(crate) struct Overwritten<'a>(HashMap<*const Allocation, (&'a Allocation, RangeSet<usize>)>);

impl<'a> Overwritten<'a> {
    /// Notes the next access, or returns the error that it would read.
    pub(crate) fn access(
        &mut self,
        allocation: &'a Arc<Allocation>,
        range: Range<usize>,
        access: Access,
    ) -> Result<()> {
        if allocation.has_failed(&range) {
            let entry = self.0.entry(Arc::as_ptr(allocation));
            let (_, overwritten) = entry.or_insert_with(|| (allocation, RangeSet::new()));
            if access == Access::Overwrite {
                overwritten.insert(range);
            } else {
                overwritten.gaps(&range).try_for_each(|gap| allocation.check_contents(&gap))?;
            }
        }
        Ok(())
    }

    /// Removes the errors of what was overwritten, once the job has succeeded.
    pub(crate) fn clear_errors(self) {
        for (allocation, ranges) in self.0.into_values() {
            ranges.iter().for_each(|it| allocation.note_outcome(it, Access::Overwrite, &Ok(())));
        }
    }
}
