//! Loads a module's file: checks its version, reads its tables and decodes its functions.

use std::sync::Arc;

use flatbuffers::VerifierOptions;
use hal_core::{Error, Result, ensure, error};

use super::object::Bytes;
use super::op::Function;
use super::signature::{Signature, ValueType};
use super::{archive, decode};
use crate::bytes::{Reader, SharedBytes};
use crate::generated::vmfb;

const BYTECODE_VERSION: (u32, u32) = (17, 0);
const RODATA_ALIGNMENT: usize = 64;
/// The flag of an import or a dependency that may be missing.
const OPTIONAL: u32 = 2;
/// The most bytes of scalar globals, and the most reference globals.
const MAX_GLOBALS: u32 = 1 << 24;
/// The most references among a function's registers that an operand can name.
const MAX_REFS: u16 = 0x3fff;

/// A verified module, ready to run.
#[derive(Debug)]
pub(crate) struct Program {
    pub(crate) name: String,
    pub(crate) version: u32,
    pub(crate) exports: Vec<Export>,
    /// The modules that it requires, each with the oldest version that will do.
    pub(crate) dependencies: Vec<(String, u32)>,
    pub(super) declarations: Declarations,
    pub(super) functions: Vec<Function>,
    pub(super) global_bytes: usize,
    pub(super) global_refs: usize,
}

/// What instructions refer to by index.
#[derive(Debug)]
pub(super) struct Declarations {
    /// Names such as `i32` and `hal.buffer`, without any type arguments.
    pub(super) types: Vec<String>,
    pub(super) rodata: Vec<Arc<Bytes>>,
    pub(super) imports: Vec<ImportDeclaration>,
    pub(super) signatures: Vec<Signature>,
}

#[derive(Debug)]
pub(crate) struct ImportDeclaration {
    pub(crate) name: String,
    pub(crate) convention: String,
    pub(crate) optional: bool,
    pub(super) signature: Signature,
}

#[derive(Clone, Debug)]
pub(crate) struct Export {
    pub(crate) name: String,
    pub(crate) function: usize,
    pub(crate) inputs: Vec<ValueType>,
    pub(crate) outputs: Vec<ValueType>,
    attributes: Vec<(String, String)>,
}

impl Program {
    /// The compilers whose modules load, for the error that asks for one.
    pub(crate) const ADVICE: &str = "recompile it with IREE 3.11 to 3.14 \
        (`pip install iree-base-compiler==3.14.0`)";

    pub(crate) fn load(file: &SharedBytes) -> Result<Self> {
        let range = archive::flatbuffer(file)?;
        let external = range.end.next_multiple_of(RODATA_ALIGNMENT) as u64;
        // Tables may share their parts, so a small file could otherwise stand for a huge module.
        let limits = VerifierOptions { max_apparent_size: range.len() * 16, ..Default::default() };
        let module = vmfb::size_prefixed_root_as_module_with_opts(&limits, &file[range])
            .map_err(|cause| malformed(cause.to_string().lines().next().unwrap_or_default()))?;

        let (major, minor) = (module.bytecode_version() >> 16, module.bytecode_version() & 0xffff);
        let (our_major, our_minor) = BYTECODE_VERSION;
        ensure!(
            (major, minor) == BYTECODE_VERSION,
            Incompatible,
            "the module has bytecode version {major}.{minor}, and this runtime runs \
             {our_major}.{our_minor}: {}",
            Self::ADVICE
        );
        Self::read(module, file, external).map_err(malformed)
    }

    pub(crate) fn export(&self, name: &str) -> Option<&Export> {
        self.exports.iter().find(|export| export.name == name)
    }

    pub(crate) fn imports(&self) -> &[ImportDeclaration] {
        &self.declarations.imports
    }

    fn read(module: vmfb::Module<'_>, file: &SharedBytes, external: u64) -> Result<Self> {
        let segment = |segment| rodata(segment, file, external).map(Bytes::Constant).map(Arc::new);
        let signature = |signature| Signature::parse(convention(Some(signature)));
        let declarations = Declarations {
            types: all(module.types()).map(type_name).collect(),
            rodata: all(module.rodata()).map(segment).collect::<Result<_>>()?,
            imports: all(module.imports()).map(import).collect::<Result<_>>()?,
            signatures: all(module.signatures()).map(signature).collect::<Result<_>>()?,
        };
        let functions = functions(module, &declarations)?;
        let exports = all(module.exports()).map(|entry| export(entry, module, &declarations));
        let required = all(module.dependencies()).filter(|it| it.flags() & OPTIONAL == 0);
        let dependency = |it: vmfb::Dependency<'_>| (it.name().to_owned(), it.minimum_version());
        let (bytes, refs) = module.globals().map_or((0, 0), |it| (it.bytes(), it.refs()));
        ensure!(bytes.max(refs) <= MAX_GLOBALS, OutOfRange, "it has over {MAX_GLOBALS} globals");
        Ok(Self {
            name: module.name().to_owned(),
            version: module.version(),
            exports: exports.collect::<Result<_>>()?,
            dependencies: required.map(dependency).collect(),
            declarations,
            functions,
            global_bytes: bytes as usize,
            global_refs: refs as usize,
        })
    }
}

impl ImportDeclaration {
    /// Fails if the import is variadic, as only IREE's own are.
    pub(crate) fn inputs(&self) -> Result<Vec<ValueType>> {
        self.signature.fixed_inputs()
    }

    pub(crate) fn outputs(&self) -> &[ValueType] {
        &self.signature.outputs
    }
}

impl Export {
    pub(crate) fn attribute(&self, key: &str) -> Option<&str> {
        self.attributes.iter().find(|(name, _)| name == key).map(|(_, value)| &**value)
    }
}

fn malformed(cause: impl std::fmt::Display) -> Error {
    error!(InvalidArgument, "the module is malformed: {cause}")
}

/// The items of a vector that may be absent.
fn all<T: IntoIterator>(vector: Option<T>) -> impl Iterator<Item = T::Item> {
    vector.into_iter().flatten()
}

fn type_name(ty: vmfb::Type<'_>) -> String {
    ty.name().trim_start_matches('!').chars().take_while(|&c| c != '<').collect()
}

fn convention(signature: Option<vmfb::Signature<'_>>) -> &str {
    signature.and_then(|signature| signature.convention()).unwrap_or("0v_v")
}

fn rodata(segment: vmfb::Rodata<'_>, file: &SharedBytes, external: u64) -> Result<SharedBytes> {
    ensure!(segment.compression() <= 1, Unsupported, "a constant is compressed");
    match segment.embedded().map(|vector| vector.bytes()) {
        Some(bytes) => {
            file.slice((bytes.as_ptr().addr() - file.as_ptr().addr()) as u64, bytes.len() as u64)
        }
        None if segment.external_length() == 0 => file.slice(0, 0),
        None => file
            .slice(external.saturating_add(segment.external_offset()), segment.external_length()),
    }
}

fn import(entry: vmfb::Import<'_>) -> Result<ImportDeclaration> {
    let convention = convention(entry.signature());
    Ok(ImportDeclaration {
        name: entry.name().to_owned(),
        convention: convention.to_owned(),
        optional: entry.flags() & OPTIONAL != 0,
        signature: Signature::parse(convention)?,
    })
}

fn functions(module: vmfb::Module<'_>, declarations: &Declarations) -> Result<Vec<Function>> {
    let (count, signatures) = (all(module.functions()).count(), &declarations.signatures);
    ensure!(count == signatures.len(), InvalidArgument, "its functions and signatures differ");
    let mut code = Reader::new(module.bytecode().map_or(&[], |vector| vector.bytes()));
    let mut next = |entry: &vmfb::Function, signature| {
        let padding = u64::from(entry.offset()).checked_sub(code.position() as u64);
        code.take(padding.ok_or_else(|| error!(InvalidArgument, "it overlaps the one before"))?)?;
        ensure!(entry.refs() <= MAX_REFS, OutOfRange, "it has over {MAX_REFS} references");
        let body = code.take(entry.length().into())?;
        decode::function(declarations, signature, body, [entry.words(), entry.refs()])
    };
    let entries = all(module.functions()).zip(signatures).enumerate();
    entries
        .map(|(index, (entry, signature))| {
            next(entry, signature).map_err(|cause| cause.context(format!("function {index}")))
        })
        .collect()
}

fn export(
    entry: vmfb::Export<'_>,
    module: vmfb::Module<'_>,
    declarations: &Declarations,
) -> Result<Export> {
    let (name, function) = (entry.name().to_owned(), entry.function() as usize);
    let Some(signature) = declarations.signatures.get(function) else {
        return Err(error!(InvalidArgument, "there is no function for the export {name:?}"));
    };
    let attributes = all(module.signatures().and_then(|all| all.get(function).attributes()))
        .filter_map(|it| Some((it.key()?.to_owned(), it.value()?.to_owned())))
        .collect();
    let (inputs, outputs) = (signature.fixed_inputs()?, signature.outputs.clone());
    Ok(Export { name, function, inputs, outputs, attributes })
}
