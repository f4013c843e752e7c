//! Collectives between the devices of one process.

mod batch;
mod mail;
mod minifloat;
mod reduce;

use std::any::Any;
use std::sync::Arc;
use std::time::Duration;

use hal_core::backend::{self, CollectiveGroup, Native};
use hal_core::{Channel, Device, Result, ensure};

use self::mail::{Lane, Mail, Route};
use crate::device::CpuDevice;
use crate::execute::{NativeOp, Run};

const MAX_RANKS: usize = 1024;

/// Connects `devices` as ranks, and returns each one's channel, in order.
///
/// Ranks wait for each other on their queues, so one thread can drive them all, except through
/// [`split`](Channel::split). A device may appear twice if its ranks use different queues.
///
/// A collective fails, and with it the channel on every rank, if the ranks' calls do not match, if
/// a rank that it needs was dropped, or if one keeps it waiting for a minute. Floats are reduced in
/// `f64` in rank order and rounded once, and 8-bit floats saturate; integers wrap.
///
/// ```
/// # fn main() -> hal_core::Result<()> {
/// use hal_core::{Collective, ElementType, Reduction};
///
/// let devices = [cpu_hal::open("cpu")?, cpu_hal::open("cpu")?];
/// let mut totals = Vec::new();
/// for channel in cpu_hal::channels(&devices)? {
///     let device = channel.device();
///     let x = device.upload(&[channel.rank() + 1])?;
///     let mut rec = device.record();
///     rec.collective(&channel, Collective::all_reduce(Reduction::Sum, ElementType::U32, &x, &x))?;
///     device.queue(0).submit(&rec.finish()?).send()?;
///     totals.push(x);
/// }
/// assert_eq!(totals[0].download::<u32>()?, [3]);
/// assert_eq!(totals[1].download::<u32>()?, [3]);
/// # Ok(()) }
/// ```
///
/// # Errors
///
/// `OutOfRange` unless there are 1 to 1,024 devices, and `InvalidArgument` if one is not of this crate.
pub fn channels(devices: &[Device]) -> Result<Vec<Channel>> {
    channels_with_timeout(devices, Duration::from_secs(60))
}

/// Like [`channels`], with `timeout` as the longest that a rank waits for the others.
///
/// # Errors
///
/// Those of [`channels`].
pub fn channels_with_timeout(devices: &[Device], timeout: Duration) -> Result<Vec<Channel>> {
    let count = devices.len();
    ensure!(
        (1..=MAX_RANKS).contains(&count),
        OutOfRange,
        "a channel has 1 to {MAX_RANKS} ranks, not {count}"
    );
    devices.iter().try_for_each(CpuDevice::check)?;
    let (group, count) = (Group::new(timeout), count as u32);
    let channel = |(device, rank): (&Device, u32)| {
        let shares_device = devices.iter().filter(|other| *other == device).count() > 1;
        backend::new_channel(
            device,
            Arc::new(Rank { group: group.clone(), rank, count, shares_device }),
        )
    };
    Ok(devices.iter().zip(0..).map(channel).collect())
}

/// What the ranks of a channel share.
struct Group {
    calls: Mail<batch::Message>,
    splits: Mail<Split>,
    timeout: Duration,
}

impl Group {
    fn new(timeout: Duration) -> Arc<Self> {
        Arc::new(Self { calls: Mail::new(), splits: Mail::new(), timeout })
    }
}

/// Every rank proposes a group, and each colour takes that of its first rank.
#[derive(Clone)]
struct Split {
    color: Option<u32>,
    key: i32,
    rank: u32,
    proposed: Arc<Group>,
}

struct Rank {
    group: Arc<Group>,
    rank: u32,
    count: u32,
    /// Whether another rank of the group is on the same device, and so must run beside it.
    shares_device: bool,
}

impl Rank {
    fn route_to(&self, lane: Lane, to: u32) -> Route {
        Route { lane, from: self.rank, to }
    }

    fn route_from(&self, lane: Lane, from: u32) -> Route {
        Route { lane, from, to: self.rank }
    }
}

// SAFETY: a batch reads only its calls' `send`, and writes only their `recv`.
unsafe impl backend::Channel for Rank {
    fn rank(&self) -> u32 {
        self.rank
    }

    fn count(&self) -> u32 {
        self.count
    }

    fn split(&self, color: Option<u32>, key: i32) -> Result<Option<Arc<dyn backend::Channel>>> {
        self.begin()?;
        let Group { splits, timeout, .. } = &*self.group;
        let ours = Split { color, key, rank: self.rank, proposed: Group::new(*timeout) };
        let sent =
            (0..self.count).map(|peer| (self.route_to(Lane::All, peer), ours.clone())).collect();
        let wanted: Vec<_> = (0..self.count).map(|peer| self.route_from(Lane::All, peer)).collect();
        let mut members =
            splits.exchange(sent, &wanted, *timeout).map_err(|it| it.with_operation("split"))?;

        members.retain(|member| color.is_some() && member.color == color);
        members.sort_by_key(|member| (member.key, member.rank));
        Ok(members.iter().position(|member| member.rank == self.rank).map(|rank| {
            let group = members[0].proposed.clone();
            Arc::new(Self { group, rank: rank as u32, count: members.len() as u32, ..*self }) as _
        }))
    }

    fn is_independent(&self) -> bool {
        self.shares_device
    }

    fn begin(&self) -> Result<()> {
        self.group.calls.status().and(self.group.splits.status())
    }

    fn lower(self: Arc<Self>, group: CollectiveGroup) -> Result<Box<dyn Any + Send + Sync>> {
        Ok(Box::new(NativeOp(Box::new(Lowered { rank: self, group }))))
    }
}

impl Drop for Rank {
    fn drop(&mut self) {
        self.group.calls.leave(self.rank);
        self.group.splits.leave(self.rank);
    }
}

struct Lowered {
    rank: Arc<Rank>,
    group: CollectiveGroup,
}

impl Run for Lowered {
    unsafe fn run(&self, native: &Native<'_>, table: &[u64]) -> Result<()> {
        let operands: Vec<_> = native.operands.iter().map(|it| it.resolve(table)).collect();
        // SAFETY: the calls name only the operands.
        let run = |calls: &Vec<_>| unsafe { batch::run(&self.rank, calls) };
        self.group.batches(&operands).iter().try_for_each(run)
    }
}
