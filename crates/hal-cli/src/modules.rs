//! The modules that `--module` names.

use std::collections::BTreeSet;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use hal_vm::Module;

use crate::terminal::note;

/// The modules that hal-vm itself provides.
const BUILT_IN: [&str; 3] = ["hal", "io_parameters", "check"];

pub(crate) struct Modules {
    pub(crate) main: Module,
    /// What it imports from, directly or not, in the order given.
    pub(crate) libraries: Vec<Module>,
}

impl Modules {
    /// Reads the last of `paths`, and of the others only as many as its imports need.
    pub(crate) fn read(paths: &[PathBuf]) -> Result<Self> {
        let (last, earlier) = paths.split_last().context("no --module=FILE was given")?;
        let main = read(last)?;
        let mut needed: BTreeSet<_> = imported_modules(&main).collect();
        let mut libraries = Vec::new();
        for path in earlier.iter().rev() {
            let module = (!needed.is_empty()).then(|| read(path)).transpose()?;
            match module.filter(|module| needed.remove(module.name())) {
                Some(library) => {
                    needed.extend(imported_modules(&library));
                    libraries.insert(0, library);
                }
                None => note!(
                    "warning: --module={} is not used: no later module imports from it",
                    path.display()
                ),
            }
        }
        Ok(Self { main, libraries })
    }

    /// The libraries, then the main one.
    pub(crate) fn all(&self) -> impl DoubleEndedIterator<Item = &Module> {
        self.libraries.iter().chain([&self.main])
    }

    pub(crate) fn use_collectives(&self) -> bool {
        self.all().flat_map(Module::imports).any(|import| import == "hal.channel.create")
    }
}

fn imported_modules(module: &Module) -> impl Iterator<Item = String> {
    let names = module.imports().filter_map(|import| import.split('.').next());
    names.filter(|name| !BUILT_IN.contains(name)).map(str::to_owned)
}

/// `-` is standard input.
fn read(path: &Path) -> Result<Module> {
    if path != "-" {
        return Ok(Module::open(path)?);
    }
    let mut bytes = Vec::new();
    io::stdin().read_to_end(&mut bytes)?;
    Module::new(bytes).context("standard input")
}
