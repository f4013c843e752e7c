//! The scratch memory that the submissions to one queue share.
//!
//! A queue's stream runs them one after another, so one block does for all. But another submission
//! can come between two steps of one. So each borrows the block from its first step until it has
//! issued its last, and whoever finds it gone allocates another.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Weak};

use crate::util::sync::Mutex;
use crate::{Buffer, Device, Result};

/// What the command buffers that were sent to one queue share.
#[derive(Default)]
struct Home {
    /// The block, while it is not lent. It has at most [room to grow](with_room) past the largest need.
    idle: Option<Buffer>,
    /// How many of them need each number of bytes.
    needs: BTreeMap<usize, usize>,
}

/// What a queue has. It keeps no memory alive.
#[derive(Default)]
pub(crate) struct QueueScratch(Mutex<Weak<Mutex<Home>>>);

/// What a command buffer has. It keeps a block of `len` bytes at each queue it has been sent to.
pub(crate) struct KeptScratch {
    len: usize,
    homes: Mutex<Vec<Arc<Mutex<Home>>>>,
}

/// A block that one submission has borrowed, and keeps alive until it has run.
pub(crate) struct Scratch {
    pub(crate) block: Buffer,
    home: Arc<Mutex<Home>>,
}

impl QueueScratch {
    fn home(&self) -> Arc<Mutex<Home>> {
        let mut weak = self.0.lock();
        let home = weak.upgrade().unwrap_or_default();
        *weak = Arc::downgrade(&home);
        home
    }
}

impl KeptScratch {
    pub(crate) fn new(len: usize) -> Self {
        Self { len, homes: Mutex::default() }
    }

    /// Borrows the block of `queue` for one submission, if the command buffer needs any.
    pub(crate) fn borrow(&self, device: &Device, queue: &QueueScratch) -> Result<Option<Scratch>> {
        if self.len == 0 {
            return Ok(None);
        }
        let home = queue.home();
        let mut homes = self.homes.lock();
        if !homes.iter().any(|known| Arc::ptr_eq(known, &home)) {
            *home.lock().needs.entry(self.len).or_default() += 1;
            homes.push(home.clone());
        }
        drop(homes);
        let idle = home.lock().idle.take();
        let block = match idle {
            Some(block) if block.len() >= self.len => Ok(block),
            // Work in flight holds the block that this replaces, so needs that rise slowly must not miss each time.
            Some(block) if with_room(block.len()) >= self.len => {
                drop(block);
                allocate(device, with_room(self.len)).or_else(|_| allocate(device, self.len))
            }
            other => {
                drop(other);
                allocate(device, self.len)
            }
        };
        Ok(Some(Scratch { block: block.map_err(|error| error.context("scratch memory"))?, home }))
    }
}

fn with_room(len: usize) -> usize {
    len.saturating_add(len / 4)
}

fn allocate(device: &Device, len: usize) -> Result<Buffer> {
    let block = device.allocate_uninit(len)?;
    block.allocation.is_scratch.store(true, Ordering::Relaxed);
    device.pool(block.kind()).track(&block.allocation);
    Ok(block)
}

impl Drop for KeptScratch {
    fn drop(&mut self) {
        for home in self.homes.lock().iter() {
            let mut home = home.lock();
            let others = home.needs.remove(&self.len).map_or(0, |count| count - 1);
            if others > 0 {
                home.needs.insert(self.len, others);
            }
            let most = home.largest_block();
            home.idle.take_if(|block| block.len() > most);
        }
    }
}

impl Home {
    fn largest_block(&self) -> usize {
        self.needs.last_key_value().map_or(0, |(&len, _)| with_room(len))
    }
}

impl Scratch {
    /// Lets whatever the queue issues next use the block.
    pub(crate) fn give_back(&self) {
        let mut home = self.home.lock();
        let len = self.block.len();
        if len <= home.largest_block() && home.idle.as_ref().is_none_or(|other| other.len() < len) {
            home.idle = Some(self.block.clone());
        }
    }
}
