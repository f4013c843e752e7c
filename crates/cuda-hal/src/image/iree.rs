//! Reads IREE's containers, and checks what they declare against the code that they hold.
//!
//! An IREE kernel takes each of its bindings as a pointer, then each of its constants as 32 bits.

use std::collections::HashMap;
use std::iter::repeat_n;

use flatbuffers::{Follow, Verifiable, VerifierOptions};
use hal_core::{KernelInfo, Param, Result, SourceLocation, ensure, error};

use super::bytes::{range, record};
use super::module::Entry;
use super::{Export, Format, Module};
use crate::generated::{iree_cda1, iree_cuda};

/// The compiler assumes this alignment, and emits vector loads that need it.
const BINDING: Param = Param::Buffer { alignment: 16 };
const CONSTANT: Param = Param::Value { size: 4 };

/// Far above the 80 that IREE's own runtime allows.
const MAX_PARAMS: u64 = 1024;

record! {
    struct Header {
        _magic: u32,
        version: u32,
        body_len: u64,
        _reserved: [u64; 6],
    }
}

pub(super) fn read_with_header(bytes: &[u8]) -> Result<(Vec<Module>, Vec<Export>)> {
    let Header { version, body_len, .. } = Header::read(bytes, "the header")?;
    ensure!(version == 0, Incompatible, "it has version {version}, and only 0 is known");
    let body = range(bytes, Header::LEN as u64, body_len, "the flatbuffer")?;
    let is_cda1 = Format::of(body).is_ok_and(|format| format == Format::IreeBare);
    ensure!(is_cda1, InvalidArgument, "no `CDA1` flatbuffer follows the header");
    read_bare(body)
}

pub(super) fn read_bare(bytes: &[u8]) -> Result<(Vec<Module>, Vec<Export>)> {
    let root = verified::<iree_cda1::Executable<'_>>(bytes)?;
    let modules = root.modules().iter().map(|module| read_module(module.code().bytes()));
    let (modules, entries): (Vec<_>, Vec<_>) = modules.collect::<Result<_>>()?;
    ensure!(!modules.is_empty(), InvalidArgument, "it holds no code");

    let exports = root.exports().into_iter().flatten().map(|export| {
        let module = export.module_ordinal() as usize;
        let symbol = export.symbol();
        let entries = entries.get(module).ok_or_else(|| {
            error!(InvalidArgument, "kernel {symbol:?} is in module {module} of {}", entries.len())
        })?;
        let entry = find(entries, symbol)?;

        let bindings = export.binding_flags().map_or(0, |flags| flags.len());
        let dims = export.block_dims();
        let mut info = KernelInfo::new(export.name().unwrap_or(symbol));
        info.params = Some(declared_params(entry, bindings, export.constant_count() as usize)?);
        info.workgroup_size = workgroup_size(entry, [dims.x(), dims.y(), dims.z()]);
        info.shared_memory = export.shared_memory();
        let at = export.debug_info().and_then(|debug| debug.location());
        info.location = at.and_then(|at| location(at.file()?.bytes(), at.line()));
        Export::new(module, entry, info)
    });
    Ok((modules, exports.collect::<Result<_>>()?))
}

pub(super) fn read_legacy(bytes: &[u8]) -> Result<(Vec<Module>, Vec<Export>)> {
    let root = verified::<iree_cuda::Executable<'_>>(bytes)?;
    let symbols = root.symbols();
    let dims = root.block_dims();
    let shared_memory = root.shared_memory();
    ensure!(
        dims.len() == symbols.len() && shared_memory.len() == symbols.len(),
        InvalidArgument,
        "it has {} kernels, but {} workgroup sizes and {} shared memory sizes",
        symbols.len(),
        dims.len(),
        shared_memory.len()
    );
    let (module, entries) = read_module(root.code().bytes())?;

    let mut locations = root.locations().into_iter().flatten();
    let exports = symbols.iter().zip(dims).zip(shared_memory).map(|((symbol, dims), shared)| {
        let entry = find(&entries, symbol)?;
        let mut info = KernelInfo::new(symbol);
        info.params = inferred_params(entry)?;
        info.workgroup_size = workgroup_size(entry, [dims.x(), dims.y(), dims.z()]);
        info.shared_memory = shared;
        info.location = locations.next().and_then(|at| location(at.file()?.bytes(), at.line()));
        Export::new(0, entry, info)
    });
    Ok((vec![module], exports.collect::<Result<_>>()?))
}

fn verified<'a, T: Follow<'a> + Verifiable + 'a>(bytes: &'a [u8]) -> Result<T::Inner> {
    // Tables may share their parts, which could make a small file stand for a huge one.
    let options =
        VerifierOptions { max_apparent_size: bytes.len().saturating_mul(16), ..Default::default() };
    flatbuffers::root_with_opts::<T>(&options, bytes).map_err(|cause| {
        let cause = cause.to_string();
        let words: Vec<_> = cause.split_whitespace().collect();
        error!(InvalidArgument, "truncated or corrupt: {}", words.join(" "))
    })
}

fn read_module(code: &[u8]) -> Result<(Module, HashMap<String, Entry>)> {
    let (module, entries) = Module::read(code).map_err(|error| error.context("in its code"))?;
    Ok((module, entries.into_iter().map(|entry| (entry.symbol.clone(), entry)).collect()))
}

fn find<'a>(entries: &'a HashMap<String, Entry>, symbol: &str) -> Result<&'a Entry> {
    let missing = || error!(InvalidArgument, "it exports {symbol:?}, which is not in its code");
    entries.get(symbol).ok_or_else(missing)
}

/// The parameters for these counts, if the kernel really takes them.
fn declared_params(entry: &Entry, bindings: usize, constants: usize) -> Result<Vec<Param>> {
    let subject =
        format_args!("kernel {:?} has {bindings} bindings and {constants} constants", entry.symbol);
    let count = bindings as u64 + constants as u64;
    ensure!(count <= MAX_PARAMS, OutOfRange, "{subject}, and the limit is {MAX_PARAMS} in all");
    if let Some(sizes) = used_param_sizes(entry) {
        ensure!(
            sizes.iter().eq(repeat_n(&8, bindings).chain(repeat_n(&4, constants))),
            InvalidArgument,
            "{subject}, but its code takes parameters of {sizes:?} bytes"
        );
    }
    Ok(repeat_n(BINDING, bindings).chain(repeat_n(CONSTANT, constants)).collect())
}

/// The legacy container has no counts, so they come from the signature.
fn inferred_params(entry: &Entry) -> Result<Option<Vec<Param>>> {
    let Some(sizes) = used_param_sizes(entry) else { return Ok(None) };
    let bindings = sizes.iter().take_while(|&&size| size == 8).count();
    declared_params(entry, bindings, sizes.len() - bindings).map(Some)
}

/// A kernel that uses none of its parameters is compiled with none, which tells nothing.
fn used_param_sizes(entry: &Entry) -> Option<&[u32]> {
    entry.param_sizes.as_deref().filter(|sizes| !sizes.is_empty())
}

fn workgroup_size(entry: &Entry, declared: [u32; 3]) -> Option<[u32; 3]> {
    if declared == [0; 3] { entry.required_threads } else { Some(declared) }
}

fn location(file: &[u8], line: i32) -> Option<SourceLocation> {
    let line = u32::try_from(line).ok().filter(|&line| line > 0)?;
    Some(SourceLocation { file: String::from_utf8_lossy(file).into_owned(), line })
}
