//! Running collectives that must progress together.
//!
//! Ranks exchange copies of what they send, and each works out its own result. So no rank touches
//! another's memory, and any of them can give up at any time.

use std::sync::Arc;

use hal_core::backend::{CollectiveCall, CollectiveOp};
use hal_core::{Result, ensure};

use super::Rank;
use super::mail::Lane;
use super::reduce::reduce;
use crate::transfer;

#[derive(Clone)]
pub(super) struct Message {
    rank: u32,
    op: CollectiveOp,
    /// The longer side of the call, which is the same on every rank, even one that sends nothing.
    len: usize,
    bytes: Arc<Vec<u8>>,
}

/// # Safety
///
/// The calls' extents are valid memory, which the submission has claimed.
pub(super) unsafe fn run(us: &Rank, calls: &[CollectiveCall]) -> Result<()> {
    let (mut sent, mut wanted, mut counts) = (Vec::new(), Vec::new(), Vec::new());
    for call in calls {
        // SAFETY: the caller's contract.
        let bytes = Arc::new(unsafe { transfer::read(call.send) });
        let message = Message { rank: us.rank, op: call.op, len: longer_side(call), bytes };
        let (lane, targets, sources) = match call.op {
            CollectiveOp::SendRecv { to, from } => {
                let only = |peer: Option<u32>, len| match peer {
                    Some(peer) if len > 0 => peer..peer + 1,
                    _ => 0..0,
                };
                (Lane::Pair, only(to, call.send.len), only(from, call.recv.len))
            }
            _ => (Lane::All, 0..us.count, 0..us.count),
        };
        counts.push(sources.len());
        sent.extend(targets.map(|peer| (us.route_to(lane, peer), message.clone())));
        wanted.extend(sources.map(|peer| us.route_from(lane, peer)));
    }

    let mail = &us.group.calls;
    let mut received = mail.exchange(sent, &wanted, us.group.timeout)?.into_iter();
    for (call, count) in calls.iter().zip(counts) {
        let messages: Vec<_> = received.by_ref().take(count).collect();
        let bytes = result(us.rank, call, &messages).map_err(|error| mail.fail(error))?;
        // SAFETY: the caller's contract.
        unsafe { transfer::write(call.recv, &bytes) };
    }
    Ok(())
}

/// What `rank` receives from `call`, given its sources' messages in rank order.
fn result(rank: u32, call: &CollectiveCall, messages: &[Message]) -> Result<Vec<u8>> {
    messages.iter().try_for_each(|message| check_match(rank, call, message))?;
    let len = call.recv.len;
    // Part `index` of what each rank sent, where parts have `len` bytes.
    let parts = |index: u32, len: usize| -> Vec<&[u8]> {
        messages.iter().map(|message| &message.bytes[index as usize * len..][..len]).collect()
    };
    Ok(match call.op {
        _ if len == 0 || messages.is_empty() => vec![0; len],
        CollectiveOp::SendRecv { .. } => messages[0].bytes.to_vec(),
        CollectiveOp::Broadcast { root } => messages[root as usize].bytes.to_vec(),
        CollectiveOp::AllGather => parts(0, call.send.len).concat(),
        CollectiveOp::AllToAll => parts(rank, len / messages.len()).concat(),
        CollectiveOp::AllReduce { reduction, element }
        | CollectiveOp::Reduce { reduction, element, .. } => {
            reduce(reduction, element, &parts(0, len))?
        }
        CollectiveOp::ReduceScatter { reduction, element } => {
            reduce(reduction, element, &parts(rank, len))?
        }
        other => return Err(hal_core::error!(Unsupported, "the CPU cannot run {other:?}")),
    })
}

fn check_match(rank: u32, call: &CollectiveCall, message: &Message) -> Result<()> {
    let peer = message.rank;
    if let CollectiveOp::SendRecv { .. } = call.op {
        let (sent, wanted) = (message.bytes.len(), call.recv.len);
        ensure!(
            sent == wanted,
            InvalidArgument,
            "the ranks do not match: rank {peer} sent {sent} bytes, rank {rank} expected {wanted}"
        );
    } else {
        let (op, len) = (call.op, longer_side(call));
        ensure!(
            (message.op, message.len) == (op, len),
            InvalidArgument,
            "the ranks do not match: rank {rank} ran {op:?} on {len} bytes, rank {peer} {:?} on {}",
            message.op,
            message.len
        );
    }
    Ok(())
}

fn longer_side(call: &CollectiveCall) -> usize {
    call.send.len.max(call.recv.len)
}
