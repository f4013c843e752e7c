//! Taking idle memory back from every pool of the process, for whatever has run out.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use super::Pool;
use crate::{ErrorKind, Result};

fn pools() -> MutexGuard<'static, Vec<Weak<Pool>>> {
    static POOLS: Mutex<Vec<Weak<Pool>>> = Mutex::new(Vec::new());
    POOLS.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A pool whose blocks are slow to release holds none of the device's own memory.
pub(super) fn register(pool: &Arc<Pool>) {
    if !pool.is_slow {
        let mut pools = pools();
        pools.retain(|pool| pool.strong_count() > 0);
        pools.push(Arc::downgrade(pool));
    }
}

/// Makes an `attempt` that needs device memory. If that runs out, releases the idle memory of every
/// open of the device whose [`uri`](crate::DeviceInfo::uri) this is, and makes it once more.
///
/// hal-core does this around allocating, loading and preparing. A stream does it around each launch
/// or graph build, holding no lock that dropping a [`Memory`](crate::backend::Memory) takes.
///
/// # Errors
///
/// That of the last attempt.
pub fn retry_after_trim<T>(uri: &str, mut attempt: impl FnMut() -> Result<T>) -> Result<T> {
    match attempt() {
        Err(error) if error.kind() == ErrorKind::ResourceExhausted => {
            let all: Vec<_> = pools().iter().filter_map(Weak::upgrade).collect();
            for pool in all.iter().filter(|pool| pool.backend.info().uri == uri) {
                pool.trim();
                pool.trim_backend();
            }
            attempt()
        }
        result => result,
    }
}
