//! Fills, copies, reads and writes of a device's memory.
//!
//! Each function needs its extents to be memory that the running submission has claimed, so that it
//! is valid and no other queue races with it.

use std::slice;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Release};

use hal_core::backend::Extent;

use crate::memory::pointer;

/// `target` is aligned to `width`, the bytes after which `pattern` repeats.
pub(crate) unsafe fn fill(target: Extent, pattern: u32, width: u8) {
    let start = pointer(target);
    // SAFETY: the bytes are claimed and aligned.
    unsafe {
        match width {
            1 => start.write_bytes(pattern as u8, target.len),
            2 => slice::from_raw_parts_mut(start.cast(), target.len / 2).fill(pattern as u16),
            _ => slice::from_raw_parts_mut(start.cast(), target.len / 4).fill(pattern),
        }
    }
}

/// The two are equally long. One aligned word is copied atomically, as the host may be using it.
pub(crate) unsafe fn copy(source: Extent, target: Extent) {
    // SAFETY: the bytes are claimed.
    unsafe {
        match word(source).zip(word(target)) {
            Some((source, target)) => target.store(source.load(Acquire), Release),
            None => pointer(source).copy_to(pointer(target), target.len),
        }
    }
}

/// `source` is one aligned word.
pub(crate) unsafe fn load(source: Extent) -> u32 {
    // SAFETY: the bytes are claimed and aligned.
    unsafe { AtomicU32::from_ptr(pointer(source).cast()) }.load(Acquire)
}

pub(crate) unsafe fn read(source: Extent) -> Vec<u8> {
    // SAFETY: the bytes are claimed.
    unsafe { slice::from_raw_parts(pointer(source), source.len) }.to_vec()
}

pub(crate) unsafe fn write(target: Extent, bytes: &[u8]) {
    // SAFETY: the bytes are claimed.
    unsafe { slice::from_raw_parts_mut(pointer(target), target.len) }.copy_from_slice(bytes);
}

/// `extent` as an atomic, if it is one aligned word.
unsafe fn word<'a>(extent: Extent) -> Option<&'a AtomicU32> {
    let is_word = extent.len == size_of::<u32>() && extent.address.is_multiple_of(4);
    // SAFETY: the bytes are claimed and aligned.
    is_word.then(|| unsafe { AtomicU32::from_ptr(pointer(extent).cast()) })
}
