//! An NCCL communicator on which no call waits for ever.

use std::ffi::c_int;
use std::ptr;
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use hal_core::{ErrorKind, Result, ensure, error};
use nccl_sys::{Api, NCCL_SPLIT_NOCOLOR, ncclComm_t};

use crate::UniqueId;
use crate::nccl::{Group, call};
use crate::watchdog::{InContext, Watchdog};

/// It is in NCCL's blocking mode: the other starts a thread for every group of calls.
pub(crate) struct Communicator {
    pub(crate) api: &'static Api,
    pub(crate) watchdog: Watchdog,
    pub(crate) rank: u32,
    pub(crate) count: u32,
    in_context: InContext,
    /// NCCL allows one thread at a time.
    turn: Mutex<()>,
}

impl Communicator {
    /// Joins the other ranks, on the device of the current CUDA context.
    pub(crate) fn join(
        api: &'static Api,
        in_context: InContext,
        id: &UniqueId,
        rank: u32,
        count: u32,
        timeout: Duration,
    ) -> Result<Self> {
        ensure!(rank < count, OutOfRange, "there is no rank {rank} in a channel of {count}");
        let c_rank = to_int("rank", rank)?;
        let c_count = to_int("count", count)?;
        let watchdog = Watchdog::spawn(api, in_context.clone(), timeout)?;
        let this = Self { api, watchdog, rank, count, in_context, turn: Mutex::new(()) };
        let mut raw = ptr::null_mut();
        let raw = &raw mut raw;
        // SAFETY: `raw` outlives the group. Inside a group NCCL sets it at once and waits only at
        // the end, so the watchdog has the new communicator in time to interrupt that wait.
        this.group(|_| unsafe {
            let result = call!(api.ncclCommInitRank(raw, c_count, id.to_raw(), c_rank));
            this.watchdog.adopt(*raw);
            result
        })
        .inspect_err(|error| this.watchdog.fail(error.clone()))
        .map_err(|error| error.context(format!("rank {rank} of {count} could not join")))?;
        Ok(this)
    }

    /// See [`hal_core::Channel::split`]. The child does not depend on its parent.
    pub(crate) fn split(&self, color: Option<u32>, key: i32) -> Result<Option<Self>> {
        let api = self.api;
        let c_color = color.map_or(Ok(NCCL_SPLIT_NOCOLOR), |color| to_int("colour", color))?;
        let in_context = self.in_context.clone();
        let watchdog = Watchdog::spawn(api, in_context.clone(), self.watchdog.timeout())?;
        let mut child = ptr::null_mut();
        // SAFETY: `child` outlives the group. With no configuration, it inherits the parent's.
        let result = self.group(|parent| unsafe {
            call!(api.ncclCommSplit(parent, c_color, key, &raw mut child, ptr::null_mut()))
        });
        // SAFETY: NCCL leaves null or a new communicator there, even when it fails.
        unsafe { watchdog.adopt(child) };
        result.inspect_err(|error| watchdog.fail(error.clone()))?;
        if color.is_none() {
            return Ok(None);
        }
        let (mut rank, mut count) = (0, 0);
        // SAFETY: the watchdog keeps `child` alive, and the other pointers are to locals.
        unsafe {
            call!(api.ncclCommUserRank(child, &mut rank))?;
            call!(api.ncclCommCount(child, &mut count))?;
        }
        let (rank, count) = (rank.cast_unsigned(), count.cast_unsigned());
        Ok(Some(Self { api, watchdog, rank, count, in_context, turn: Mutex::new(()) }))
    }

    /// Makes `calls` in one NCCL group, under the watchdog: the end of a group waits for the other
    /// ranks whenever it has to connect to them.
    pub(crate) fn group(&self, calls: impl FnOnce(ncclComm_t) -> Result<()>) -> Result<()> {
        let _turn = self.turn.lock().unwrap_or_else(PoisonError::into_inner);
        self.watchdog.begin()?;
        let result = Group::start(self.api).and_then(|group| {
            calls(self.watchdog.raw())?;
            group.end()
        });
        // A bad argument is the one error after which NCCL's state is still defined.
        if let Err(error) = &result
            && error.kind() != ErrorKind::InvalidArgument
        {
            self.watchdog.fail(error.clone());
        }
        self.watchdog.end().and(result)
    }
}

fn to_int(what: &str, value: u32) -> Result<c_int> {
    value.try_into().map_err(|_| error!(OutOfRange, "{what} {value} is over {}", c_int::MAX))
}

#[cfg(test)]
mod tests;
