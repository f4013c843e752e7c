//! Turning hal-core's collectives into NCCL calls on a stream.

use std::ffi::c_void;
use std::ptr;

use hal_core::backend::{CollectiveCall, CollectiveOp, Extent};
use hal_core::{ElementType, Reduction, Result, ensure, error};
use nccl_sys::{Api, Version, cudaStream_t, ncclComm_t, ncclDataType_t, ncclRedOp_t};

use crate::communicator::Communicator;
use crate::nccl::call;

/// What only moves data does so as bytes, so elements may have any width.
const BYTES: ncclDataType_t = ncclDataType_t::ncclUint8;

/// Enqueues calls that do not depend on each other.
///
/// Neighbouring sends and receives share an NCCL group, so that a ring cannot deadlock. Any other
/// collective has a group to itself. NCCL reorders and tunes those by what else their group holds,
/// which must therefore be the same on every rank, and batches are not: a reduce and a broadcast of
/// its result depend on each other only on the root.
///
/// # Safety
///
/// - The calls' extents are valid on `stream` until that work ends.
/// - The stream's context is current.
pub(crate) unsafe fn enqueue(
    communicator: &Communicator,
    batch: &[CollectiveCall],
    stream: cudaStream_t,
) -> Result<()> {
    let is_pairwise = |call: &CollectiveCall| {
        matches!(call.op, CollectiveOp::SendRecv { .. } | CollectiveOp::AllToAll)
    };
    batch.chunk_by(|a, b| is_pairwise(a) && is_pairwise(b)).try_for_each(|calls| {
        communicator.group(|raw| {
            // SAFETY: the caller's promise, and `raw` is valid throughout the group.
            calls
                .iter()
                .try_for_each(|call| unsafe { enqueue_one(communicator, raw, call, stream) })
        })
    })
}

/// # Safety
///
/// As for [`enqueue`], and `raw` is `communicator`'s.
unsafe fn enqueue_one(
    communicator: &Communicator,
    raw: ncclComm_t,
    call: &CollectiveCall,
    stream: cudaStream_t,
) -> Result<()> {
    let Communicator { api, count, .. } = *communicator;
    let (send, recv) = (pointer(call.send), pointer(call.recv));
    let (sent, received) = (call.send.len, call.recv.len);
    // SAFETY: hal-core has checked that each side is as long as NCCL takes it to be, and that the
    // ranks exist. A side that this rank does not use is null, which NCCL allows.
    unsafe {
        match call.op {
            CollectiveOp::AllGather => {
                call!(api.ncclAllGather(send, recv, sent, BYTES, raw, stream))
            }
            CollectiveOp::AllReduce { reduction, element } => {
                let n = sent / element.size();
                let ty = data_type(element)?;
                let op = red_op(reduction, count)?;
                call!(api.ncclAllReduce(send, recv, n, ty, op, raw, stream))
            }
            CollectiveOp::Broadcast { root } => {
                call!(api.ncclBroadcast(
                    send,
                    recv,
                    received,
                    BYTES,
                    root.cast_signed(),
                    raw,
                    stream
                ))
            }
            CollectiveOp::Reduce { reduction, element, root } => {
                let n = sent / element.size();
                let ty = data_type(element)?;
                let op = red_op(reduction, count)?;
                call!(api.ncclReduce(send, recv, n, ty, op, root.cast_signed(), raw, stream))
            }
            CollectiveOp::ReduceScatter { reduction, element } => {
                let n = received / element.size();
                let ty = data_type(element)?;
                let op = red_op(reduction, count)?;
                call!(api.ncclReduceScatter(send, recv, n, ty, op, raw, stream))
            }
            // NCCL has its own only since 2.28, and makes it of the same sends and receives.
            CollectiveOp::AllToAll => (0..count).try_for_each(|peer| {
                let part = sent / count as usize;
                let at = peer as usize * part;
                let peer = peer.cast_signed();
                call!(api.ncclSend(send.wrapping_byte_add(at), part, BYTES, peer, raw, stream))?;
                call!(api.ncclRecv(recv.wrapping_byte_add(at), part, BYTES, peer, raw, stream))
            }),
            // An empty side is skipped, since hal-core may have dropped the peer's whole call.
            CollectiveOp::SendRecv { to, from } => {
                if let Some(to) = to.filter(|_| sent > 0) {
                    call!(api.ncclSend(send, sent, BYTES, to.cast_signed(), raw, stream))?;
                }
                if let Some(from) = from.filter(|_| received > 0) {
                    call!(api.ncclRecv(recv, received, BYTES, from.cast_signed(), raw, stream))?;
                }
                Ok(())
            }
            op => Err(error!(Unsupported, "NCCL has no {op:?}")),
        }
    }
}

/// Refuses, while it is recorded, a collective that this NCCL is too old for.
pub(crate) fn check_support(api: &Api, op: CollectiveOp) -> Result<()> {
    const FP8: Version = Version::new(2, 24, 0);
    if let CollectiveOp::AllReduce { element, .. }
    | CollectiveOp::Reduce { element, .. }
    | CollectiveOp::ReduceScatter { element, .. } = op
        && matches!(element, ElementType::F8E4M3 | ElementType::F8E5M2)
    {
        let version = api.version();
        ensure!(
            version >= FP8,
            Unsupported,
            "reducing {element:?} needs NCCL {FP8}, not {version}"
        );
    }
    Ok(())
}

fn pointer(extent: Extent) -> *mut c_void {
    ptr::without_provenance_mut(if extent.len == 0 { 0 } else { extent.address as usize })
}

fn data_type(element: ElementType) -> Result<ncclDataType_t> {
    Ok(match element {
        ElementType::I8 => ncclDataType_t::ncclInt8,
        ElementType::U8 => ncclDataType_t::ncclUint8,
        ElementType::I32 => ncclDataType_t::ncclInt32,
        ElementType::U32 => ncclDataType_t::ncclUint32,
        ElementType::I64 => ncclDataType_t::ncclInt64,
        ElementType::U64 => ncclDataType_t::ncclUint64,
        ElementType::F8E4M3 => ncclDataType_t::ncclFloat8e4m3,
        ElementType::F8E5M2 => ncclDataType_t::ncclFloat8e5m2,
        ElementType::F16 => ncclDataType_t::ncclFloat16,
        ElementType::BF16 => ncclDataType_t::ncclBfloat16,
        ElementType::F32 => ncclDataType_t::ncclFloat32,
        ElementType::F64 => ncclDataType_t::ncclFloat64,
        _ => return Err(error!(Unsupported, "NCCL cannot reduce {element:?}")),
    })
}

fn red_op(reduction: Reduction, ranks: u32) -> Result<ncclRedOp_t> {
    Ok(match reduction {
        Reduction::Sum => ncclRedOp_t::ncclSum,
        Reduction::Product => ncclRedOp_t::ncclProd,
        Reduction::Min => ncclRedOp_t::ncclMin,
        Reduction::Max => ncclRedOp_t::ncclMax,
        // The same thing, but only a copy. NCCL 2.28 has no one-rank average of fp8.
        Reduction::Average if ranks == 1 => ncclRedOp_t::ncclSum,
        Reduction::Average => ncclRedOp_t::ncclAvg,
        _ => return Err(error!(Unsupported, "NCCL has no {reduction:?}")),
    })
}
