//! `hal.fence.*`: one-time events. [`super::schedule`] says how they are kept cheap.

use std::sync::OnceLock;
use std::task::Poll;
use std::time::{Duration, Instant};

use hal_core::{Result, Semaphore, Timepoint, error};

use super::Runtime;
use super::schedule::{Fences, Points};
use crate::vm::{Args, Slot, objects, status_error};

const OK: u64 = 0;
const DEADLINE_EXCEEDED: u64 = 4;
const ABORTED: u64 = 10;
const PENDING: u64 = 17;

/// Empty until the first operation that signals or waits for it.
#[derive(Debug, Default)]
pub(crate) struct Fence(OnceLock<Source>);

objects!(Fence => "hal.fence");

#[derive(Debug)]
pub(super) enum Source {
    /// What signals it was sent first.
    Sent(Points),
    /// Something waited for it first, at this timepoint.
    Semaphore(Semaphore, Timepoint),
}

impl Source {
    pub(super) fn points(&self) -> &[Timepoint] {
        match self {
            Self::Sent(points) => points,
            Self::Semaphore(_, point) => std::slice::from_ref(point),
        }
    }
}

impl Fence {
    pub(super) fn source(&self) -> Option<&Source> {
        self.0.get()
    }

    pub(super) fn source_or_semaphore(&self) -> &Source {
        self.0.get_or_init(|| {
            let semaphore = Semaphore::new();
            let point = semaphore.at(1);
            Source::Semaphore(semaphore, point)
        })
    }

    /// The semaphore that whatever signals this fence must raise to 1, if it has one.
    pub(super) fn semaphore(&self) -> Result<Option<&Semaphore>> {
        match self.source() {
            None => Ok(None),
            Some(Source::Semaphore(semaphore, _)) => Ok(Some(semaphore)),
            Some(Source::Sent(_)) => Err(error!(FailedPrecondition, "a fence is signalled twice")),
        }
    }

    /// Notes what signals it, unless it has a semaphore for that.
    pub(super) fn resolve(&self, points: Points) {
        self.0.get_or_init(|| Source::Sent(points));
    }
}

/// The fences among the arguments that are repeated at `position`.
fn fences(args: Args<'_>, position: usize) -> impl Iterator<Item = Result<&Fence>> {
    args.repeated(position, 1).0.filter_map(|fence| fence.nullable(0).transpose())
}

fn all_points(runtime: &mut Runtime, args: Args<'_>, position: usize) -> Result<Points> {
    let mut points = Points::new();
    for fence in fences(args, position) {
        points.extend(runtime.schedule.points(fence?).iter().cloned());
    }
    Ok(points)
}

pub(super) fn create(_: &mut Runtime, _: Args<'_>) -> Result<Slot> {
    Ok(Slot::object(Fence::default()))
}

pub(super) fn join(runtime: &mut Runtime, args: Args<'_>) -> Result<Slot> {
    let points = all_points(runtime, args, 1)?;
    if points.is_empty() {
        return Ok(Slot::Ref(None));
    }
    Ok(Slot::object(Fence(Source::Sent(runtime.schedule.merge(points)?).into())))
}

pub(super) fn wait(runtime: &mut Runtime, args: Args<'_>) -> Result<Slot> {
    let milliseconds: u32 = args.scalar(0);
    if milliseconds == u32::MAX {
        fences(args, 2).try_for_each(|fence| runtime.schedule.follow_fence(fence?))?;
        return Ok(Slot::Bits(OK));
    }
    let points = all_points(runtime, args, 2)?;
    runtime.schedule.synchronize()?;
    let end = Instant::now() + Duration::from_millis(milliseconds.into());
    let watch = &runtime.schedule.watch;
    while watch.poll(&points, end.saturating_duration_since(Instant::now()))?.is_pending() {
        if Instant::now() >= end {
            return Ok(Slot::Bits(DEADLINE_EXCEEDED));
        }
    }
    Ok(Slot::Bits(OK))
}

pub(super) fn query(runtime: &mut Runtime, args: Args<'_>) -> Result<Slot> {
    let Some(fence) = args.nullable::<Fence>(0)? else { return Ok(Slot::Bits(OK)) };
    let Some(source) = fence.source() else { return Ok(Slot::Bits(PENDING)) };
    runtime.schedule.synchronize()?;
    let mut statuses = source.points().iter().map(|point| match point.query() {
        Poll::Ready(Ok(())) => OK,
        Poll::Ready(Err(_)) => ABORTED,
        Poll::Pending => PENDING,
    });
    Ok(Slot::Bits(statuses.find(|&status| status != OK).unwrap_or(OK)))
}

pub(super) fn signal(runtime: &mut Runtime, args: Args<'_>) -> Result<()> {
    runtime.schedule.barrier(Fences { wait: None, signal: args.nullable(0)? })
}

pub(super) fn fail(_: &mut Runtime, args: Args<'_>) -> Result<()> {
    if let Source::Semaphore(semaphore, _) = args.object::<Fence>(0)?.source_or_semaphore() {
        semaphore.fail(status_error(args.scalar(1), "the module failed a fence"));
    }
    Ok(())
}
