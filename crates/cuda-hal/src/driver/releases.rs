//! Learning that memory has gone back to the driver, or to whoever lent it.
//!
//! A graph's fill and copy nodes refer to the driver's records of their memory, not only to
//! addresses. Launching or updating one whose memory was released crashes the process, even if new
//! memory has taken the same address. So a graph keeps a [`Watch`] on those addresses.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, RwLock};

/// All the watches of one context.
#[derive(Clone, Default)]
pub(crate) struct Releases(Arc<Shared>);

#[derive(Default)]
struct Shared {
    /// Written to announce a release, and read to hold those up.
    gate: RwLock<()>,
    watched: Mutex<Watched>,
}

#[derive(Default)]
struct Watched {
    /// The flag of the watch that each address is in.
    flags: BTreeMap<Key, Arc<AtomicBool>>,
    next_serial: u64,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Key {
    address: u64,
    serial: u64,
}

/// Some addresses, and whether memory at any of them was released while it was among them.
pub(crate) struct Watch {
    releases: Releases,
    is_released: Arc<AtomicBool>,
    keys: Vec<Key>,
}

impl Releases {
    /// Notes memory that is about to be released.
    pub(crate) fn announce(&self, addresses: Range<u64>) {
        let _gate = self.0.gate.write().unwrap_or_else(PoisonError::into_inner);
        let first_at = |address| Key { address, serial: 0 };
        let within = first_at(addresses.start)..first_at(addresses.end);
        for (_, is_released) in self.watched().flags.range(within) {
            is_released.store(true, Ordering::Release);
        }
    }

    pub(crate) fn watch(&self, addresses: impl IntoIterator<Item = u64>) -> Watch {
        let is_released = Arc::<AtomicBool>::default();
        let mut watched = self.watched();
        let keys = addresses.into_iter().map(|it| watched.insert(it, &is_released)).collect();
        Watch { releases: self.clone(), is_released, keys }
    }

    fn watched(&self) -> MutexGuard<'_, Watched> {
        super::lock(&self.0.watched)
    }
}

impl Watched {
    fn insert(&mut self, address: u64, is_released: &Arc<AtomicBool>) -> Key {
        let key = Key { address, serial: self.next_serial };
        self.next_serial += 1;
        self.flags.insert(key, is_released.clone());
        key
    }
}

impl Watch {
    pub(crate) fn is_released(&self) -> bool {
        self.is_released.load(Ordering::Acquire)
    }

    /// Makes `call`, during which no memory is released, unless some of this watch's has been.
    pub(crate) fn unless_released<T>(&self, call: impl FnOnce() -> T) -> Option<T> {
        let _gate = self.releases.0.gate.read().unwrap_or_else(PoisonError::into_inner);
        (!self.is_released()).then(call)
    }

    /// Watches `address` in place of the one that came at `index`.
    pub(crate) fn replace(&mut self, index: usize, address: u64) {
        let mut watched = self.releases.watched();
        watched.flags.remove(&self.keys[index]);
        self.keys[index] = watched.insert(address, &self.is_released);
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        let mut watched = self.releases.watched();
        self.keys.iter().for_each(|key| _ = watched.flags.remove(key));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_later_releases_of_the_watched_bytes_count() {
        let releases = Releases::default();
        releases.announce(0..100);
        let watches = [9, 10, 10, 19, 20].map(|address| releases.watch([50, address]));
        releases.announce(10..20);
        (0..10_000).for_each(|_| releases.announce(60..70));
        assert_eq!(watches.each_ref().map(Watch::is_released), [false, true, true, true, false]);
        assert_eq!(watches[1].unless_released(|| ()), None);

        let [mut moved, ..] = watches;
        moved.replace(1, 30);
        releases.announce(0..30);
        assert_eq!(moved.unless_released(|| ()), Some(()));
        releases.announce(30..31);
        assert!(moved.is_released());
    }

    #[test]
    fn a_watch_leaves_nothing_behind() {
        let releases = Releases::default();
        releases.watch([1, 2, 2]).replace(0, 3);
        assert!(releases.watched().flags.is_empty());
    }
}
