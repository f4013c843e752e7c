//! Checks of collectives, which every rank of a channel runs together.
//!
//! ```no_run
//! # fn rank(channel: &hal_core::Channel) -> hal_core::Result<()> {
//! use hal_cts::collectives::{Part, check};
//!
//! for part in Part::ALL {
//!     check(channel, *part)?;
//! }
//! # Ok(()) }
//! ```
//!
//! They need no kernels. Every rank can compute every rank's input, so each checks its own results.

mod element;
mod kinds;

use hal_core::{
    Buffer, Channel, Collective, ElementType, ErrorKind, Reduction, Result, ensure, error,
};

use self::element::{decode, encode, input};
use self::kinds::kinds;
use crate::context::difference;
use crate::recording::{Recording, Style};

/// One group of checks. The counts are of collectives, on each rank.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Part {
    /// Every kind, out of place and in place, in a one-shot command buffer: 15.
    Kinds,
    /// The same in a reusable command buffer, run with three binding tables: 45.
    Replay,
    /// Every reduction of every element type but fp8: 50.
    Reductions,
    /// Every reduction of the two fp8 types, which not all hardware has: 10.
    Fp8Reductions,
    /// A ring in which every rank sends first, and collectives that feed each other:
    /// 6.
    Ring,
    /// Two splits, one of which leaves a rank out, and a collective on each result.
    Split,
    /// Bad sizes, ranks and overlaps, none of which reaches the other ranks.
    Refusals,
    /// Collectives that are sent to two queues run in the order that they were sent.
    TwoQueues,
}

impl Part {
    /// Every part.
    pub const ALL: &[Self] = &[
        Self::Kinds,
        Self::Replay,
        Self::Reductions,
        Self::Fp8Reductions,
        Self::Ring,
        Self::Split,
        Self::Refusals,
        Self::TwoQueues,
    ];
}

/// Takes this rank's share in `part`. Every rank must run the same parts in the same order.
///
/// A wrong result is an [`Internal`](ErrorKind::Internal) error that says where it is.
pub fn check(channel: &Channel, part: Part) -> Result<()> {
    use ElementType::*;
    let result = match part {
        Part::Kinds => kinds(channel, Style::DirectOneShot, 1),
        Part::Replay => kinds(channel, Style::TableReusable, 3),
        Part::Reductions => reductions(channel, &[I8, U8, I32, U32, I64, U64, F16, BF16, F32, F64]),
        Part::Fp8Reductions => reductions(channel, &[F8E4M3, F8E5M2]),
        Part::Ring => ring(channel),
        Part::Split => split(channel),
        Part::Refusals => refusals(channel),
        Part::TwoQueues => two_queues(channel),
    };
    let (rank, count) = (channel.rank(), channel.count());
    result.map_err(|error| error.context(format_args!("{part:?} on rank {rank} of {count}")))
}

/// Random words that are the same on every rank.
fn words(seed: u32, rank: u32, count: usize) -> Vec<u32> {
    let mut rng = fastrand::Rng::with_seed(u64::from(seed) << 32 | u64::from(rank));
    (0..count).map(|_| rng.u32(1..)).collect()
}

fn expect(what: &str, buffer: &Buffer, expected: &[u32]) -> Result<()> {
    let wrong = difference(&buffer.download()?, expected);
    wrong.map_or(Ok(()), |wrong| Err(error!(Internal, "{what}: {wrong}")))
}

fn sum(column: impl Iterator<Item = u32>) -> u32 {
    column.fold(0, u32::wrapping_add)
}

/// The words in one rank's share. It is odd, so that nothing is aligned by luck.
const SHARE: usize = 37;

#[derive(Clone, Copy)]
struct Ranks {
    own: u32,
    count: u32,
}

impl Ranks {
    fn last(self) -> u32 {
        self.count - 1
    }

    fn next(self) -> u32 {
        (self.own + 1) % self.count
    }

    fn previous(self) -> u32 {
        (self.own + self.last()) % self.count
    }
}

fn reductions(channel: &Channel, elements: &[ElementType]) -> Result<()> {
    use Reduction::*;
    /// The bytes for each case: a send side and a receive side of the widest type.
    const ROW: usize = 16 * SHARE;
    let (device, own, count) = (channel.device(), channel.rank(), channel.count());
    let pairs = |element: &ElementType| [Sum, Product, Min, Max, Average].map(|it| (it, *element));
    let cases: Vec<_> = elements.iter().flat_map(pairs).collect();

    let mut bytes = vec![0xa5; ROW * cases.len()];
    let buffer = device.allocate(bytes.len())?;
    let mut rec = Recording::new(device, Style::DirectOneShot);
    for (index, &(reduction, element)) in cases.iter().enumerate() {
        let values = (0..SHARE).map(|i| input(reduction, element, i, own, count));
        let data: Vec<_> = values.flat_map(|value| encode(element, value)).collect();
        let side = |start: usize| buffer.slice(start..start + data.len());
        bytes[ROW * index..][..data.len()].copy_from_slice(&data);
        let (send, recv) = (side(ROW * index)?, side(ROW * index + ROW / 2)?);
        rec.collective(channel, Collective::all_reduce(reduction, element, &send, &recv))?;
    }
    buffer.upload(&bytes)?;
    rec.run()?;

    for (&(reduction, element), row) in cases.iter().zip(buffer.download()?.chunks(ROW)) {
        let (results, rest) = row[ROW / 2..].split_at(SHARE * element.size());
        let what = format!("{reduction:?} of {element:?}");
        ensure!(rest.iter().all(|byte| *byte == 0xa5), Internal, "{what} wrote past its end");
        for (i, result) in results.chunks(element.size()).enumerate() {
            let actual = decode(element, result);
            let (expected, tolerance) = element::reduce(reduction, element, i, count);
            let close = (actual - expected).abs() <= tolerance;
            ensure!(close, Internal, "{what}: item {i} is {actual}, not {expected}");
        }
    }
    Ok(())
}

fn ring(channel: &Channel) -> Result<()> {
    /// Too many words for a transport to buffer, so a send that waits for its receive would hang.
    const LARGE: usize = 3 << 19;
    let (device, ranks) = (channel.device(), Ranks { own: channel.rank(), count: channel.count() });
    let (send, recv) = (device.upload(&words(0, ranks.own, LARGE))?, device.allocate(4 * LARGE)?);
    let mut rec = Recording::new(device, Style::DirectOneShot);
    rec.collective(channel, Collective::send(ranks.next(), &send))?;
    rec.collective(channel, Collective::recv(ranks.previous(), &recv))?;
    rec.run()?;
    expect("the ring", &recv, &words(0, ranks.previous(), LARGE))?;

    // Each command reads what the one before wrote, with no barrier.
    let buffer = device.allocate(16)?;
    let mut rec = Recording::new(device, Style::DirectReusable);
    let all = rec.place(&buffer);
    let [a, b, c, d] = [all.word(0)?, all.word(1)?, all.word(2)?, all.word(3)?];
    let (next, previous) = (Some(ranks.next()), Some(ranks.previous()));
    rec.fill(&a, ranks.own + 1)?;
    rec.collective(channel, Collective::send_recv(next, previous, &a, &b))?;
    rec.collective(channel, Collective::all_reduce(Reduction::Sum, ElementType::U32, &b, &c))?;
    rec.collective(channel, Collective::all_reduce(Reduction::Sum, ElementType::U32, &c, &c))?;
    rec.copy(&c, &d)?;
    rec.collective(channel, Collective::broadcast(0, &a, &c))?;
    rec.run()?;
    let total = ranks.count * sum(1..=ranks.count);
    expect("the chain", &buffer, &[ranks.own + 1, ranks.previous() + 1, 1, total])
}

fn split(channel: &Channel) -> Result<()> {
    let (device, own, count) = (channel.device(), channel.rank(), channel.count());
    type Choice = fn(u32) -> (Option<u32>, i32);
    let odd_and_even_reversed: Choice = |rank| (Some(rank % 2 * 7), -(rank as i32));
    let all_but_the_first: Choice = |rank| ((rank > 0).then_some(0), 0);
    for choose in [odd_and_even_reversed, all_but_the_first] {
        let (color, key) = choose(own);
        let child = channel.split(color, key)?;
        ensure!(child.is_some() == color.is_some(), Internal, "colour {color:?} gave {child:?}");
        let Some(child) = child else { continue };
        let mut members: Vec<_> = (0..count).filter(|rank| choose(*rank).0 == color).collect();
        members.sort_by_key(|rank| choose(*rank).1);
        let fits = members.len() == child.count() as usize && members[child.rank() as usize] == own;
        ensure!(fits, Internal, "{child:?} is not this rank's place among {members:?}");

        let (send, recv) = (device.upload(&[own])?, device.allocate(4 * members.len())?);
        let mut rec = Recording::new(device, Style::DirectReusable);
        rec.collective(&child, Collective::all_gather(&send, &recv))?;
        drop(child);
        rec.run()?;
        expect("the members", &recv, &members)?;
    }
    Ok(())
}

/// Each rank holds up another of its queues, so that only the library keeps their orders alike.
fn two_queues(channel: &Channel) -> Result<()> {
    let (device, own, count) = (channel.device(), channel.rank(), channel.count());
    device
        .queue(own as usize % 2)
        .call(|| {
            std::thread::sleep(std::time::Duration::from_millis(20));
            Ok(())
        })
        .send()?;
    let send = |seed: u32| {
        let array = device.array(&words(seed, own, SHARE))?;
        let mut rec = device.record();
        rec.collective(
            channel,
            Collective::all_reduce(Reduction::Sum, ElementType::U32, &array, &array),
        )?;
        device.queue(seed as usize % 2).submit(&rec.finish()?).send().map(|_| (seed, array))
    };
    (0..4).map(send).collect::<Result<Vec<_>>>()?.into_iter().try_for_each(|(seed, array)| {
        let column = |at| sum((0..count).map(|rank| words(seed, rank, SHARE)[at]));
        expect("a sum", array.buffer(), &Vec::from_iter((0..SHARE).map(column)))
    })
}

fn refusals(channel: &Channel) -> Result<()> {
    use ErrorKind::{InvalidArgument, OutOfRange};
    let (device, count) = (channel.device(), channel.count());
    let whole = 8 * count as usize;
    let (first, second) = (device.allocate(whole + 8)?, device.allocate(whole + 8)?);
    let (a, b) = (|range| first.slice(range), |range| second.slice(range));
    let sum = |send, recv| Collective::all_reduce(Reduction::Sum, ElementType::F32, send, recv);
    let ids = a(0..8)?.typed::<u32>()?;
    let mut rec = Recording::new(device, Style::DirectOneShot);
    for (what, collective, kind) in [
        ("unequal sides", sum(&a(0..8)?, &b(0..4)?), InvalidArgument),
        ("part of an element", sum(&a(0..6)?, &b(0..6)?), InvalidArgument),
        ("misaligned elements", sum(&a(2..6)?, &b(0..4)?), InvalidArgument),
        ("a partial overlap", sum(&a(0..8)?, &a(4..12)?), InvalidArgument),
        ("a short gather", Collective::all_gather(&a(0..8)?, &b(0..whole - 1)?), InvalidArgument),
        (
            "a remainder",
            Collective::all_to_all(8, &a(0..whole + 4)?, &b(0..whole + 4)?),
            InvalidArgument,
        ),
        (
            "all_to_all in place",
            Collective::all_to_all(8, &a(0..whole)?, &a(0..whole)?),
            InvalidArgument,
        ),
        (
            "an array of another type",
            Collective::all_reduce(Reduction::Sum, ElementType::F32, &ids, &ids),
            InvalidArgument,
        ),
        (
            "arrays of two types",
            Collective::broadcast(channel.rank(), &ids, &b(0..8)?.typed::<f32>()?),
            InvalidArgument,
        ),
        ("no such root", Collective::broadcast(count, &a(0..8)?, &b(0..8)?), OutOfRange),
        ("no such target", Collective::send(count, &a(0..8)?), OutOfRange),
        ("no such source", Collective::recv(u32::MAX, &a(0..8)?), OutOfRange),
    ] {
        let result = rec.collective(channel, collective);
        let is_refused = result.as_ref().is_err_and(|error| error.kind() == kind);
        ensure!(is_refused, Internal, "{what} gave {result:?}, not {kind:?}");
    }
    // Nothing was recorded, and neither is a collective of no bytes, so no rank waits for another.
    rec.collective(channel, Collective::broadcast(0, &a(0..0)?, &b(0..0)?))?;
    rec.run()
}
