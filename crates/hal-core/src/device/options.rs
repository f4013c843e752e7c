//! The URI options that every driver has.

use crate::info::Uri;
use crate::memory::PoolOptions;
use crate::{Result, ensure};

pub(super) struct Options {
    pub(super) queues: usize,
    pub(super) follows_parked: bool,
    pub(super) pools: PoolOptions,
}

impl Options {
    /// All the keys of a driver that has these of its `own`.
    pub(super) fn keys<'a>(own: &[&'a str]) -> Vec<&'a str> {
        [&["queues", "pools", "memory_limit"], own, &["after_conflicts"]].concat()
    }

    pub(super) fn parse(uri: &Uri<'_>) -> Result<Self> {
        let queues = uri.option("queues")?.unwrap_or(4);
        ensure!((1..=64).contains(&queues), OutOfRange, "queues={queues} is not from 1 to 64");
        let memory_limit = uri.option("memory_limit")?.unwrap_or(usize::MAX);
        let follows_parked = uri.choice("after_conflicts", &[("off", false), ("on", true)])?;
        Ok(Self {
            queues,
            follows_parked,
            pools: PoolOptions { pools: uri.pools()?, memory_limit },
        })
    }
}
