//! Lending a buffer to another library.

use std::ptr::NonNull;

use crate::ir::Access;
use crate::memory::Touch;
use crate::{Buffer, Result};

/// While it lives, the buffer's memory stays: a dealloca leaves it, and it cannot shrink or sleep.
pub(crate) struct Loan(Buffer);

impl Loan {
    /// The borrower may read and write all of `buffer`.
    pub(crate) fn new(buffer: &Buffer) -> Result<Self> {
        let mut usage = buffer.allocation.usage.lock();
        usage.rules().check(&Touch::all_of(buffer.range.clone(), Access::Write))?;
        buffer.allocation.check_contents(&buffer.range)?;
        usage.loans += 1;
        Ok(Self(buffer.clone()))
    }

    /// The address by which the host reaches the buffer, if it can.
    pub(crate) fn host(&self) -> Option<NonNull<u8>> {
        let first = self.0.allocation.backing.lock().as_ref()?.memory().host()?;
        NonNull::new(first.as_ptr().wrapping_add(self.0.range.start))
    }
}

impl Drop for Loan {
    fn drop(&mut self) {
        self.0.allocation.usage.lock().loans -= 1;
    }
}
