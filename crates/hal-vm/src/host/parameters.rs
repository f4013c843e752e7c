//! `io_parameters.*`: brings weights from [`Parameters`](crate::Parameters) to a device.

use std::sync::{Arc, Weak};
use std::task::Poll;

use hal_core::{Device, MemoryKind, Result, Timepoint, error};
use hal_weights::{Load, Tensor};

use super::buffer::Request;
use super::queue::fences;
use super::schedule::Points;
use super::{Allocation, Memory, Runtime, Upload};
use crate::bytes::{Reader, span};
use crate::parameters::{DeviceCopies, Part};
use crate::vm::{Args, Bytes, Item, List, Slot};

/// The alignment that IREE's CPU kernels assume of a buffer.
const ALIGNMENT: usize = 64;

/// Some of a parameter, and where in a buffer it goes.
struct Piece {
    part: Part,
    /// The whole parameter, and the part to load.
    weight: Tensor,
    source: Tensor,
    target_offset: u64,
}

/// Gives each parameter a buffer of its own. A constant's is shared with other models.
pub(super) fn load(runtime: &mut Runtime, args: Args<'_>) -> Result<Slot> {
    let request = Request::new(args, 6);
    let queue = runtime.queue(args)?.clone();
    let pieces = pieces(runtime, args, 8)?;
    let shared = runtime.shared.clone();
    // Held until the new ones are in it, so that models which load at once also share.
    let mut shared_copies = shared.parameters.device_copies();

    let mut load = Load::new(&queue).with_alignment(ALIGNMENT);
    let mut buffers = Vec::new();
    let mut new_copies = Vec::new();
    let mut ends = Points::new();
    let mut sizes = Vec::new();
    for Piece { part, weight, source, target_offset } in pieces {
        let is_plain = request.kind == MemoryKind::Device && target_offset == 0;
        let is_shared = is_plain && request.constant;
        let memory =
            if is_shared && let Some(allocation) = find(&shared_copies, part, queue.device()) {
                ends.extend(allocation.uploaded.get().cloned());
                Memory::all_of(allocation)
            } else if is_plain {
                let memory = request.wrap(load.add(&source)?);
                new_copies.extend(is_shared.then(|| (part, memory.allocation.clone())));
                sizes.push(part.len);
                memory
            } else {
                let memory =
                    request.allocate(queue.device(), target_offset.saturating_add(part.len))?;
                load.add_into(&source, &memory.slice(target_offset, part.len)?)?;
                sizes.push(part.len);
                memory
            };
        memory.note_weight(target_offset, part.len, &weight);
        buffers.push(Item::Ref(Some(Arc::new(memory))));
    }

    // The buffers are new, so this need not wait for the program, nor fail with it.
    let progress = Some(load.progress());
    let end = load.submit().unordered().send()?;
    for (part, allocation) in new_copies {
        allocation.uploaded.get_or_init(|| end.clone());
        let copies = shared_copies.entry(part).or_default();
        copies.retain(|copy| copy.strong_count() > 0);
        copies.push(Arc::downgrade(&allocation));
    }
    drop(shared_copies);
    ends.push(end.clone());
    if let Some(loading) = &mut runtime.loading {
        loading.uploads.push(Upload { end, sizes, progress });
    }
    runtime.schedule.join(fences(args)?, &ends)?;
    Ok(Slot::object(List::new(buffers)))
}

/// The copy of `part` that is on `device`, or on its way there.
fn find(shared_copies: &DeviceCopies, part: Part, device: &Device) -> Option<Arc<Allocation>> {
    let has_failed = |end: &Timepoint| matches!(end.query(), Poll::Ready(Err(_)));
    let mut copies = shared_copies.get(&part)?.iter().filter_map(Weak::upgrade);
    copies
        .find(|copy| copy.whole.device() == device && !copy.uploaded.get().is_some_and(has_failed))
}

/// Puts parameters in one buffer.
pub(super) fn gather(runtime: &mut Runtime, args: Args<'_>) -> Result<()> {
    let target = Memory::argument(args, 5)?;
    let mut load = Load::new(runtime.schedule.queue_on(target.buffer.device())?);
    let mut sizes = Vec::new();
    for Piece { part, weight, source, target_offset } in pieces(runtime, args, 6)? {
        load.add_into(&source, &target.slice(target_offset, part.len)?)?;
        if runtime.loading.is_some() {
            target.note_weight(target_offset, part.len, &weight);
        }
        sizes.push(part.len);
    }
    let progress = Some(load.progress());
    let end = runtime.schedule.send(fences(args)?, load.submit())?;
    if let Some(loading) = &mut runtime.loading {
        loading.uploads.push(Upload { end, sizes, progress });
    }
    Ok(())
}

pub(super) fn scatter(_: &mut Runtime, args: Args<'_>) -> Result<()> {
    let scope = args.text(5)?;
    Err(error!(Unsupported, "the module writes parameters of scope {scope:?}, which are read-only"))
}

/// Looks up what three tables from `position` on ask for: the ranges of the keys within the second
/// table, the keys' text, and for each key a source offset, a target offset and a length.
fn pieces(runtime: &mut Runtime, args: Args<'_>, position: usize) -> Result<Vec<Piece>> {
    let scope = args.text(4)?;
    let table = |index| args.object::<Bytes>(position + index).map(Bytes::contents);
    let [keys, text, spans] = [table(0)?, table(1)?, table(2)?];
    let mut keys = Reader::new(&keys);
    let mut spans = Reader::new(&spans);
    let mut pieces = Vec::new();
    while !spans.rest().is_empty() {
        let key = &text[span(keys.integer(4)?, keys.integer(4)?, text.len())?];
        let key = String::from_utf8_lossy(key);
        let offset = spans.integer(8)?;
        let target_offset = spans.integer(8)?;
        let len = spans.integer(8)?;

        let parameter = runtime.shared.parameters.lookup(&scope, &key)?;
        let bytes = offset..offset.saturating_add(len);
        runtime.weight_check.read(parameter, bytes.clone())?;
        let part = Part { parameter: parameter.id, offset, len };
        let weight = parameter.tensor.clone();
        pieces.push(Piece { part, source: weight.part(bytes)?, weight, target_offset });
    }
    Ok(pieces)
}
