//! A compiled program, and what can be learned of it without a device.

use std::collections::HashSet;
use std::fmt;
use std::path::Path;
use std::sync::Arc;

use hal_core::{Device, Error, Result, error};

use crate::bytes::SharedBytes;
use crate::vm::{Export, Program, ShapeFinder};
use crate::{Function, Loader, Model};

/// A `.vmfb` file from `iree-compile`, verified and decoded. Clones share it.
///
/// ```
/// # fn main() -> hal_core::Result<()> {
/// # let path = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/model.vmfb");
/// let module = hal_vm::Module::open(path)?;
/// assert_eq!(module.targets(), ["cuda", "local"]);
/// for function in module.functions() {
///     println!("{function}");
/// }
/// # Ok(()) }
/// ```
#[doc(alias = "vmfb")]
#[derive(Clone)]
pub struct Module(Arc<Inner>);

struct Inner {
    program: Arc<Program>,
    functions: Vec<Function>,
}

impl Module {
    /// Reads the file at `path`.
    ///
    /// # Errors
    ///
    /// It cannot be read; or as for [`new`](Self::new).
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let contents = std::fs::read(path).map_err(Error::from);
        contents.and_then(Self::new).map_err(|cause| cause.context(path.display()))
    }

    /// Verifies a file's `contents`, which it keeps rather than copies: a `Vec`, a memory map, or
    /// the result of `include_bytes!`.
    ///
    /// # Errors
    ///
    /// `InvalidArgument` if it is no module or is damaged, and `Incompatible` if its bytecode is of
    /// another version.
    pub fn new(contents: impl AsRef<[u8]> + Send + Sync + 'static) -> Result<Self> {
        let program = Arc::new(Program::load(&SharedBytes::new(contents))?);
        let is_public = |export: &&Export| !matches!(&*export.name, "__init" | "__deinit");
        let mut shapes = ShapeFinder::new(&program);
        let exports = program.exports.iter().filter(is_public);
        let functions = exports.map(|export| Function::new(export, &mut shapes)).collect();
        Ok(Self(Arc::new(Inner { program, functions })))
    }

    /// The name that its source gave it, or `module`.
    pub fn name(&self) -> &str {
        &self.program().name
    }

    /// The functions that a [`Model`] can call.
    pub fn functions(&self) -> &[Function] {
        &self.0.functions
    }

    /// The function called `name`, which may start with the module's name and a dot.
    ///
    /// # Errors
    ///
    /// `NotFound`, with the names that there are.
    pub fn function(&self, name: &str) -> Result<&Function> {
        const SHOWN: usize = 16;
        let find = |name: &str| self.functions().iter().find(|function| function.name() == name);
        let unqualified = || name.strip_prefix(self.name())?.strip_prefix('.');
        find(name).or_else(|| find(unqualified()?)).ok_or_else(|| {
            let names: Vec<_> = self.functions().iter().take(SHOWN).map(Function::name).collect();
            let more = if self.functions().len() > SHOWN { " and more" } else { "" };
            error!(NotFound, "no function is named {name:?}; the module has {names:?}{more}")
        })
    }

    /// The functions outside it that it calls, such as `io_parameters.load`.
    pub fn imports(&self) -> impl Iterator<Item = &str> {
        self.program().imports().iter().map(|import| &*import.name)
    }

    /// The devices that it was compiled for, by IREE's names (`cuda`, `local`), preferred first.
    pub fn targets(&self) -> Vec<&str> {
        let queries = self.program().constant_arguments("hal.device.query.i64", [1, 2]);
        let mut seen = HashSet::new();
        let ids = queries.into_iter().filter(|[category, _]| category == b"hal.device.id");
        ids.filter_map(|[_, pattern]| Some(str::from_utf8(pattern).ok()?.trim_end_matches('*')))
            .filter(|&id| seen.insert(id))
            .collect()
    }

    /// The compiled kernels inside it, for every target.
    pub fn executables(&self) -> Vec<EmbeddedExecutable<'_>> {
        let calls = self.program().constant_arguments("hal.executable.create", [2, 3]);
        let executable = |[format, image]: [_; 2]| {
            Some(EmbeddedExecutable { format: str::from_utf8(format).ok()?, image })
        };
        calls.into_iter().filter_map(executable).collect()
    }

    /// Starts to load it on `device`, with parameters, a channel or another queue.
    pub fn loader(&self, device: &Device) -> Loader<'_> {
        Loader::new(self, device)
    }

    /// Loads it on the first queue of `device`.
    ///
    /// # Errors
    ///
    /// As for [`Loader::load`].
    ///
    /// # Safety
    ///
    /// As for [`Loader::load`].
    pub unsafe fn load(&self, device: &Device) -> Result<Model> {
        // SAFETY: the caller's contract is the same.
        unsafe { self.loader(device).load() }
    }

    pub(crate) fn program(&self) -> &Arc<Program> {
        &self.0.program
    }
}

impl fmt::Debug for Module {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Module").field(&self.name()).field(&self.functions()).finish()
    }
}

/// Compiled kernels inside a [`Module`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct EmbeddedExecutable<'a> {
    /// One of the [formats](hal_core::DeviceInfo::formats) of a device that can run it.
    pub format: &'a str,
    /// What [`Device::load`] takes.
    pub image: &'a [u8],
}
