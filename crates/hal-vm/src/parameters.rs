//! A model's weights, kept in files beside it and found by scope and key.

use std::collections::{BTreeMap, HashMap};
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, Weak};

use hal_core::{Result, error};
use hal_weights::{Tensor, Weights};

use crate::host::Allocation;
use crate::vm::lock;

/// The weights that a module loads by name, from any checkpoint that [`hal_weights`] opens.
///
/// Each file is added under a scope, which is empty for a module compiled without one. A scope may
/// hold several files; where keys repeat, the first one added wins, as it does in IREE.
///
/// Models that are loaded with the same `Parameters`, or with clones of it, share one copy on each
/// device of every weight that they use unchanged. It is freed with the last of them.
///
/// ```
/// # let path = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/splats.irpa");
/// let mut parameters = hal_vm::Parameters::new();
/// parameters.add("model", &hal_weights::Weights::open(path)?);
/// # Ok::<(), hal_core::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
pub struct Parameters {
    scopes: BTreeMap<String, BTreeMap<String, Parameter>>,
    device_copies: Arc<Mutex<DeviceCopies>>,
}

impl Parameters {
    /// No parameters.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds the tensors of `weights` to `scope`.
    pub fn add(&mut self, scope: &str, weights: &Weights) {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        let scope = self.scopes.entry(scope.to_owned()).or_default();
        for tensor in weights.tensors() {
            let parameter =
                || Parameter { id: NEXT_ID.fetch_add(1, Relaxed), tensor: tensor.clone() };
            scope.entry(tensor.name().to_owned()).or_insert_with(parameter);
        }
    }

    /// Adds the [mapped](Weights::map) weights at `path` to `scope`. Only headers are read now.
    ///
    /// # Errors
    ///
    /// As for [`Weights::open`].
    ///
    /// # Safety
    ///
    /// - Nothing changes or truncates the files while these parameters, or a model that was given
    ///   them, are alive. [`add`](Self::add) with [`Weights::open`] has no such condition.
    pub unsafe fn map_file(&mut self, scope: &str, path: impl AsRef<Path>) -> Result<()> {
        // SAFETY: the caller promises that the files stay as they are.
        unsafe { Weights::map(path) }.map(|weights| self.add(scope, &weights))
    }

    /// The parameter named `key` in `scope`, or an error that says what there is instead.
    pub(crate) fn lookup(&self, scope: &str, key: &str) -> Result<&Parameter> {
        let Some(entries) = self.scopes.get(scope) else {
            let scopes: Vec<_> = self.scopes.keys().collect();
            let given = match scopes[..] {
                [] => "no parameter file was given".to_owned(),
                _ => format!("files were given only for the scopes {scopes:?}"),
            };
            return Err(error!(
                NotFound,
                "parameter {key:?} of scope {scope:?} is needed, but {given}"
            ));
        };
        entries.get(key).ok_or_else(|| {
            let count = entries.len();
            error!(NotFound, "parameter {key:?} is not among the {count} of scope {scope:?}")
        })
    }

    pub(crate) fn device_copies(&self) -> MutexGuard<'_, DeviceCopies> {
        lock(&self.device_copies)
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Parameter {
    /// Unique in the process: clones of `Parameters` may hold different weights of one name.
    pub(crate) id: u64,
    pub(crate) tensor: Tensor,
}

/// Some bytes of a [`Parameter`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Part {
    pub(crate) parameter: u64,
    pub(crate) offset: u64,
    pub(crate) len: u64,
}

/// The constant weights that models share. Each device has at most one copy of a part.
pub(crate) type DeviceCopies = HashMap<Part, Vec<Weak<Allocation>>>;
