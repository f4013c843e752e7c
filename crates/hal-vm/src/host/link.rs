//! Finds what provides each import: the user's closures, else a linked module, else IREE's own.

use std::collections::HashMap;

use hal_core::{Result, ensure, error};

use super::closure::{Closure, ImportedClosure};
use super::imports::{self, Native};
use crate::Module;
use crate::vm::{Entry, Globals, Import, ImportDeclaration, Instance, Program};

pub(super) enum HostFunction {
    Native(Native),
    Closure(ImportedClosure),
}

#[derive(Default)]
pub(super) struct Linked {
    pub(super) instances: Vec<Instance>,
    /// What each [`Import::Host`] stands for.
    pub(super) functions: Vec<HostFunction>,
}

/// Resolves the imports of `modules`, each of which may use those before it.
pub(super) fn link(modules: &[Module], closures: &HashMap<String, Closure>) -> Result<Linked> {
    let mut linked = Linked::default();
    for program in modules.iter().map(Module::program) {
        imports::check_versions(program)?;
        linked.check_versions(program)?;
        let imports = program.imports().iter().map(|import| linked.resolve(import, closures));
        let imports = imports.collect::<Result<_>>()?;
        let globals = Globals::new(program);
        linked.instances.push(Instance { program: program.clone(), imports, globals });
    }
    Ok(linked)
}

impl Linked {
    /// Fails if a linked module is older than `program` requires.
    fn check_versions(&self, program: &Program) -> Result<()> {
        for (name, wanted) in &program.dependencies {
            let linked = self.instances.iter().rfind(|instance| instance.program.name == *name);
            let Some(version) = linked.map(|instance| instance.program.version) else { continue };
            ensure!(
                version >= *wanted,
                Incompatible,
                "the module needs version {wanted} of `{name}`, but the linked one is version {version}"
            );
        }
        Ok(())
    }

    fn resolve(
        &mut self,
        import: &ImportDeclaration,
        closures: &HashMap<String, Closure>,
    ) -> Result<Import> {
        let name = &import.name;
        let function = if let Some(closure) = closures.get(name) {
            HostFunction::Closure(ImportedClosure::new(import, closure)?)
        } else if let Some(entry) = self.export(import)? {
            return Ok(Import::Linked(entry));
        } else if let Some(native) = imports::native(import)? {
            HostFunction::Native(native)
        } else {
            let missing = error!(Unsupported, "the module imports {name:?}, which is not provided");
            return if import.optional { Ok(Import::Missing(missing)) } else { Err(missing) };
        };
        self.functions.push(function);
        Ok(Import::Host(self.functions.len() - 1))
    }

    /// The function that `import` names as `module.function`, in the latest module that has it.
    fn export(&self, import: &ImportDeclaration) -> Result<Option<Entry>> {
        let ImportDeclaration { name, convention, .. } = import;
        let found = self.instances.iter().enumerate().rev().find_map(|(index, instance)| {
            let function = name.strip_prefix(&instance.program.name)?.strip_prefix('.')?;
            Some((index, instance.program.export(function)?))
        });
        let Some((instance, export)) = found else { return Ok(None) };
        ensure!(
            import.inputs().is_ok_and(|it| it == export.inputs)
                && import.outputs() == export.outputs,
            Incompatible,
            "the module calls {name:?} as {convention:?}, but it takes {:?} and returns {:?}",
            export.inputs,
            export.outputs
        );
        Ok(Some(Entry { instance, function: export.function }))
    }
}
