//! The scratch memory that the submissions to one queue share.
//!
//! A queue's stream runs them one after another, so one block does for all. But another submission
//! can come between two steps of one. So each borrows the block from its first step until it has
//! issued its last, and whoever finds it gone allocates another.

use std::sync::{Arc, Weak};

use crate::sync::Mutex;
use crate::{Buffer, Device, Result};

/// Where a queue's block is while it is not lent.
#[derive(Default)]
struct Home(Mutex<Option<Buffer>>);

/// What a queue has. It keeps no memory alive.
#[derive(Default)]
pub(crate) struct QueueScratch(Mutex<Weak<Home>>);

/// What a command buffer has. It keeps alive the blocks of the queues that it has been sent to.
#[derive(Default)]
pub(crate) struct KeptScratch(Mutex<Vec<Arc<Home>>>);

/// A block that one submission has borrowed, and keeps alive until it has run.
pub(crate) struct Scratch {
    pub(crate) block: Buffer,
    home: Arc<Home>,
}

impl QueueScratch {
    /// Lends at least `len` bytes to a submission of the command buffer that has `kept`.
    pub(crate) fn lend(&self, device: &Device, len: usize, kept: &KeptScratch) -> Result<Scratch> {
        let home = self.home();
        kept.add(&home);
        let idle = home.0.lock().take().filter(|block| block.len() >= len);
        let block = idle.map_or_else(|| device.allocate(len), Ok);
        Ok(Scratch { block: block.map_err(|error| error.context("scratch memory"))?, home })
    }

    fn home(&self) -> Arc<Home> {
        let mut weak = self.0.lock();
        let home = weak.upgrade().unwrap_or_default();
        *weak = Arc::downgrade(&home);
        home
    }
}

impl KeptScratch {
    fn add(&self, home: &Arc<Home>) {
        let mut homes = self.0.lock();
        if !homes.iter().any(|known| Arc::ptr_eq(known, home)) {
            homes.push(home.clone());
        }
    }
}

impl Scratch {
    /// Lets whatever the queue issues next use the block.
    pub(crate) fn give_back(&self) {
        let mut idle = self.home.0.lock();
        if idle.as_ref().is_none_or(|other| other.len() < self.block.len()) {
            *idle = Some(self.block.clone());
        }
    }
}
