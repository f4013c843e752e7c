//! A model's weights, kept in files beside it and found by scope and key.

use std::collections::{BTreeMap, HashMap};
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, Weak};

use hal_core::{Result, error};
use hal_weights::{Format, Tensor, Weights};

use crate::host::Allocation;
use crate::vm::lock;

/// The weights that a module loads by name, from anything that [`hal_weights`] opens.
///
/// Each file is added under a scope, which is empty for a module compiled without one. A scope may
/// hold several files; where keys repeat, the first one added wins, as it does in IREE.
///
/// Models that are loaded with the same `Parameters`, or with clones of it, share one copy on each
/// device of every weight that they use unchanged. It is freed with the last of them.
///
/// ```
/// let index = br#"{"bias": {"dtype": "F32", "shape": [1], "data_offsets": [0, 4]}}"#;
/// let file = [&(index.len() as u64).to_le_bytes()[..], index, &1f32.to_le_bytes()].concat();
///
/// let mut parameters = hal_vm::Parameters::new();
/// parameters.add_bytes("model", file)?;
/// let bias = parameters.entries().next().unwrap();
/// assert_eq!((bias.scope, bias.key, bias.size), ("model", "bias", 4));
/// # Ok::<(), hal_core::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
pub struct Parameters {
    scopes: BTreeMap<String, BTreeMap<String, Parameter>>,
    residents: Arc<Mutex<Residents>>,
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

    /// Adds the [mapped](Weights::map) weights at `path` to `scope`. Only their index is read now.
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

    /// Adds the entries of a file's `contents` to `scope`.
    ///
    /// # Errors
    ///
    /// As for [`Weights::from_bytes`]. None of them is added.
    pub fn add_bytes(
        &mut self,
        scope: &str,
        contents: impl AsRef<[u8]> + Send + Sync + 'static,
    ) -> Result<()> {
        Weights::from_bytes(contents).map(|weights| self.add(scope, &weights))
    }

    /// Whether a file that starts with `bytes` claims to be in one of the supported formats.
    pub fn recognizes(bytes: &[u8]) -> bool {
        Format::detect(bytes).is_some()
    }

    /// Every parameter, sorted by scope and key.
    pub fn entries(&self) -> impl Iterator<Item = ParameterInfo<'_>> {
        self.scopes.iter().flat_map(|(scope, entries)| {
            entries.iter().map(move |(key, Parameter { tensor, .. })| ParameterInfo {
                scope,
                key,
                size: tensor.size(),
                splat: tensor.splat(),
            })
        })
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

    pub(crate) fn residents(&self) -> MutexGuard<'_, Residents> {
        lock(&self.residents)
    }
}

/// One entry of [`Parameters`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ParameterInfo<'a> {
    /// The scope that its file was added to.
    pub scope: &'a str,
    /// Its name within the scope.
    pub key: &'a str,
    /// Its size in bytes.
    pub size: u64,
    /// The pattern that fills it, if the file stores that instead of its contents.
    pub splat: Option<&'a [u8]>,
}

#[derive(Clone, Debug)]
pub(crate) struct Parameter {
    /// Tells it from one of the same name that a clone of its `Parameters` was given.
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

/// The constants that models have on devices: for each part, at most one copy on each.
pub(crate) type Residents = HashMap<Part, Vec<Weak<Allocation>>>;
