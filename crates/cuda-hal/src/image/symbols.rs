//! The global variables that each kernel reaches without an argument.

use std::collections::{BTreeMap, HashMap, HashSet};

use hal_core::backend::{Access, GlobalUse};

/// For each kernel, function and global, the symbols that it names, with its access to those that
/// are globals.
#[derive(Debug, Default)]
pub(crate) struct Symbols(HashMap<Symbol, Vec<(Symbol, Option<Access>)>>);

type Symbol = Box<[u8]>;

impl Symbols {
    pub(super) fn add(&mut self, owner: &[u8], symbol: &[u8], access: Option<Access>) {
        // The compiler's own strings and tables are constant, though it does not declare them so.
        const COMPILERS: [&[u8]; 3] = [b"$str", b"__unnamed_", b"__cudart_"];
        if !COMPILERS.iter().any(|prefix| symbol.starts_with(prefix)) {
            self.0.entry(owner.into()).or_default().push((symbol.into(), access));
        }
    }

    /// Adds those of the same code for another architecture.
    pub(super) fn merge(&mut self, other: Self) {
        other
            .0
            .into_iter()
            .for_each(|(owner, named)| self.0.entry(owner).or_default().extend(named));
    }

    /// The globals that `kernel` names, directly or through what it names, in the order of their names.
    pub(crate) fn globals_of(&self, kernel: &[u8]) -> Vec<GlobalUse> {
        let mut globals = BTreeMap::new();
        let mut seen = HashSet::from([kernel]);
        let mut pending = vec![kernel];
        while let Some(owner) = pending.pop() {
            for (symbol, access) in self.0.get(owner).into_iter().flatten() {
                if let Some(access) = *access {
                    let known = globals.entry(symbol).or_insert(access);
                    *known = access.max(*known);
                }
                pending.extend(seen.insert(symbol).then_some(&**symbol));
            }
        }
        let global = |(name, access): (&Symbol, _)| GlobalUse {
            name: String::from_utf8_lossy(name).into(),
            access,
        };
        globals.into_iter().map(global).collect()
    }
}
