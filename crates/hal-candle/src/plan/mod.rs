//! The bookkeeping of deferred work. It makes no driver call, so it is tested without a GPU.

mod kernels;
mod order;
mod pool;
mod segment;

pub(crate) use self::kernels::{ATTRIBUTES, Code, Kernel, Kernels};
pub(crate) use self::order::{Access, Set, members};
pub(crate) use self::pool::Pool;
pub(crate) use self::segment::Segment;

/// Keys are addresses and handles, and lookups are on the path of every launch.
pub(crate) type Map<K, V> = foldhash::HashMap<K, V>;
