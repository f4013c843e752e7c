//! What became of the work.

use std::collections::BTreeMap;
use std::fmt;

/// Something that defers, or else why every closure runs eagerly.
pub(crate) type OrEager<T> = Result<T, &'static str>;

/// What a [`Graphs`](crate::Graphs) has done so far, and what it holds now.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Counters {
    /// Kernels that were launched in graphs.
    pub kernels: u64,
    /// Those of them whose arguments had to be patched.
    pub patched: u64,
    /// Launches of graphs.
    pub launches: u64,
    /// Graphs that had to be built, since none in the cache had the same kernels.
    pub built: u64,
    /// Matrix products that had to be captured from cuBLAS, since their arguments were new.
    pub products_captured: u64,
    /// How often another library's work was caught on the stream, and run in its place.
    pub caught: u64,
    /// What ran eagerly, and how often: the name of a CUDA call, or why whole closures did.
    pub eager: BTreeMap<&'static str, u64>,
    /// The graphs in the cache.
    pub cached_graphs: usize,
    /// The kernels in those.
    pub cached_kernels: usize,
    /// The GPU memory that is kept for reuse.
    pub idle_bytes: usize,
}

#[cfg(feature = "cuda")]
impl Counters {
    pub(crate) fn count_eager(&mut self, reason: &'static str) {
        *self.eager.entry(reason).or_default() += 1;
    }
}

/// One line, for a log.
impl fmt::Display for Counters {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { kernels, patched, launches, built, products_captured, caught, .. } = self;
        write!(f, "{kernels} kernels in {launches} graph launches: {patched} patched, ")?;
        write!(f, "{built} graphs built, {products_captured} products captured, {caught} caught")?;
        self.eager.iter().try_for_each(|(reason, count)| write!(f, "; {count} eager ({reason})"))
    }
}
