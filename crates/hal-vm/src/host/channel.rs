//! `hal.channel.*`, and the encoding of collectives.

use hal_core::{Channel, Collective, ElementType, Operand, Reduction, Result, ensure, error};

use super::Runtime;
use crate::vm::{Args, Slot, downcast, objects};

objects!(Channel => "hal.channel");

/// An instruction that splits a channel, with the channel's address, the color and the key.
pub(super) type Split = (usize, usize, i32, i32);

/// Every channel that a module creates is the one that it was loaded with.
pub(super) fn create(runtime: &mut Runtime, args: Args<'_>) -> Result<Slot> {
    let given = &runtime.shared.channel;
    let Some(channel) = given.as_ref().and_then(downcast::<Channel>) else {
        return Err(error!(FailedPrecondition, "the module uses collectives, but has no channel"));
    };
    for (what, position, actual) in [("rank", 5, channel.rank()), ("size", 6, channel.count())] {
        let wanted: i32 = args.scalar(position);
        ensure!(
            wanted == -1 || wanted.cast_unsigned() == actual,
            InvalidArgument,
            "the module needs a channel whose {what} is {wanted}, not {actual}"
        );
    }
    Ok(Slot::Ref(given.clone()))
}

/// Programs repeat their splits on every call, and a split blocks all ranks, so results are kept.
/// They are kept by instruction, so that the ranks agree on which splits are new.
pub(super) fn split(runtime: &mut Runtime, args: Args<'_>) -> Result<Slot> {
    let (parent, color, key) = (args.object::<Channel>(0)?, args.scalar(1), args.scalar(2));
    let split = (args.site(), std::ptr::from_ref(parent).addr(), color, key);
    if let Some(child) = runtime.splits.get(&split) {
        return Ok(Slot::Ref(child.clone()));
    }
    let child = parent.split(u32::try_from(color).ok(), key)?;
    let child = child.map(|child| std::sync::Arc::new(child) as _);
    runtime.splits.insert(split, child.clone());
    Ok(Slot::Ref(child))
}

pub(super) fn rank_and_count(_: &mut Runtime, args: Args<'_>) -> Result<[Slot; 2]> {
    let channel = args.object::<Channel>(0)?;
    Ok([channel.rank(), channel.count()].map(Slot::scalar))
}

/// Decodes a collective, whose `code` has a byte each for the kind, reduction and element type.
///
/// The operands' lengths give the counts. The program's own count is not used, since for
/// `all_gather` the compiler writes that of the result.
pub(super) fn collective<'a>(
    code: u32,
    peers: u32,
    send: Operand<'a>,
    recv: Operand<'a>,
) -> Result<Collective<'a>> {
    let [kind, reduction, element, _] = code.to_le_bytes();
    let (reduction, element) = (|| self::reduction(reduction), || self::element(element));
    let peer = |rank: u32| Some(rank & 0xffff).filter(|&rank| rank != 0xffff);
    Ok(match kind {
        0 => Collective::all_gather(send, recv),
        1 => Collective::all_reduce(reduction()?, element()?, send, recv),
        2 => Collective::all_to_all(1, send, recv),
        3 => Collective::broadcast(peers, send, recv),
        4 => Collective::reduce(reduction()?, element()?, peers, send, recv),
        5 => Collective::reduce_scatter(reduction()?, element()?, send, recv),
        6 => Collective::send(peers, send),
        7 => Collective::recv(peers, recv),
        8 => Collective::send_recv(peer(peers), peer(peers >> 16), send, recv),
        _ => return Err(error!(InvalidArgument, "there is no collective of kind {kind}")),
    })
}

fn reduction(code: u8) -> Result<Reduction> {
    Ok(match code {
        1 => Reduction::Sum,
        2 => Reduction::Product,
        3 => Reduction::Min,
        4 => Reduction::Max,
        5 => Reduction::Average,
        _ => return Err(error!(InvalidArgument, "there is no reduction {code}")),
    })
}

fn element(code: u8) -> Result<ElementType> {
    Ok(match code {
        0 => ElementType::I8,
        1 => ElementType::U8,
        2 | 3 => return Err(error!(Unsupported, "collectives cannot reduce 16-bit integers")),
        4 => ElementType::I32,
        5 => ElementType::U32,
        6 => ElementType::I64,
        7 => ElementType::U64,
        8 => ElementType::F16,
        9 => ElementType::F32,
        10 => ElementType::F64,
        11 => ElementType::BF16,
        12 => ElementType::F8E5M2,
        13 => ElementType::F8E4M3,
        _ => return Err(error!(Unsupported, "collectives cannot reduce element type {code}")),
    })
}
