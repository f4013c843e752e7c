//! Reads CUDA executables, with no driver and no GPU.
//!
//! ```
//! use cuda_hal::image::{Format, Image};
//! use hal_core::Param;
//!
//! let image = Image::parse(
//!     b".version 8.0 .target sm_80 .address_size 64
//!       .visible .entry scale(.param .u64 data, .param .f32 factor) { ret; }",
//! )?;
//! assert_eq!(image.format(), Format::Ptx);
//!
//! let scale = image.kernels().next().unwrap();
//! assert_eq!(scale.name, "scale");
//! assert_eq!(scale.params, Some(vec![Param::Word, Param::Value { size: 4 }]));
//! # Ok::<(), hal_core::Error>(())
//! ```
//!
//! The driver takes code without a length and arguments without types. So this module checks that
//! a binary's tables lie within it, and reads each kernel's real signature from the code.
//!
//! # How it works
//!
//! `format` tells what the bytes are. A container (`iree`, `fatbin`) is opened, and each piece of
//! code in it goes to the reader of its kind (`ptx`, `cubin`). Those give an *entry* for each kernel
//! as it was compiled. An *export* is an entry under the name and shape that users see, which a
//! container may declare, and which is then checked against the entry. Before PTX goes to the
//! driver, `rewrite` may change it for speed.

#![forbid(unsafe_code)]

mod bytes;
mod cubin;
mod fatbin;
mod format;
mod iree;
mod module;
mod ptx;
mod rewrite;
mod symbols;
#[cfg(test)]
mod tests;

use std::collections::HashSet;
use std::ffi::CString;

use hal_core::{KernelInfo, Param, Result, ensure, error};

pub use self::format::Format;
use self::module::Entry;
pub(crate) use self::module::{Code, Module, Needs, SharedMemoryUse};
use self::rewrite::{early, marks, twins};
pub(crate) use self::symbols::Symbols;

/// A checked executable: its code, and what it says about its kernels.
#[derive(Debug)]
pub struct Image {
    pub(crate) modules: Vec<Module>,
    pub(crate) exports: Vec<Export>,
    format: Format,
}

impl Image {
    /// Reads an executable in any [`Format`], which is told from its contents.
    ///
    /// # Errors
    /// `InvalidArgument` if it is truncated, inconsistent or no CUDA executable; `Incompatible` if
    /// it is of an unknown version or for 32-bit addresses; `OutOfRange` if a kernel asks for more
    /// threads than any device has, an IREE export has over 1,024 parameters, or a fatbin expands
    /// to over 1 GiB.
    pub fn parse(bytes: &[u8]) -> Result<Self> {
        let format = Format::of(bytes)?;
        let (modules, exports) = match format {
            Format::Iree => iree::read_with_header(bytes),
            Format::IreeBare => iree::read_bare(bytes),
            Format::IreeLegacy => iree::read_legacy(bytes),
            Format::Ptx | Format::Cubin | Format::Fatbin => read_plain(bytes),
        }
        .map_err(|error| error.context(format_args!("cannot read this {format}")))?;

        let mut names = HashSet::new();
        for Export { info: KernelInfo { name, .. }, .. } in &exports {
            ensure!(!name.is_empty(), InvalidArgument, "a kernel of this {format} has no name");
            ensure!(names.insert(name), InvalidArgument, "two kernels are named {name:?}");
        }
        Ok(Self { modules, exports, format })
    }

    /// Gives the kernels that IREE compiled to PTX their [twins].
    pub(crate) fn with_twins(mut self) -> Self {
        if !matches!(self.format, Format::Iree | Format::IreeBare | Format::IreeLegacy) {
            return self;
        }
        let add = |module: &mut Module| {
            let mut text = module.ptx()?.to_vec();
            let names = twins::add(&mut text);
            module.code = Code::new(&text);
            Some(names)
        };
        let names: Vec<_> = self.modules.iter_mut().map(add).collect();
        for export in &mut self.exports {
            let symbol = export.symbol.as_bytes();
            if names[export.module].as_ref().is_some_and(|names| names.contains(symbol)) {
                export.twin = CString::new([symbol, twins::SUFFIX.as_bytes()].concat()).ok();
            }
        }
        self
    }

    /// Rewrites what it can of the code for [early] launch.
    pub(crate) fn for_early_launch(mut self) -> Self {
        let rewrite = |module: &mut Module| {
            let (text, kernels) = early::rewrite(module.ptx()?)?;
            module.code = Code::new(&text);
            Some(kernels)
        };
        let rewritten: Vec<_> = self.modules.iter_mut().map(rewrite).collect();
        for export in &mut self.exports {
            let kernels = rewritten[export.module].as_ref();
            export.needs.early_launch =
                kernels.is_some_and(|it| it.contains(export.symbol.as_bytes()));
        }
        self
    }

    /// Has the kernels of its PTX store marks. [`raw_function`](crate::raw_function) must give a kernel
    /// with no more parameters than it had, from another copy of the module, so one with globals is left as it is.
    pub(crate) fn with_marks(mut self) -> Self {
        let mut exports: Vec<Vec<_>> = self.modules.iter().map(|_| Vec::new()).collect();
        self.exports.iter_mut().for_each(|export| exports[export.module].push(export));
        for (module, mut exports) in self.modules.iter_mut().zip(exports) {
            let Some(text) = module.ptx() else { continue };
            exports.retain(|it| module.symbols.globals_of(it.symbol.as_bytes()).is_empty());
            let symbols = exports.iter().flat_map(|it| it.twin.iter().chain([&it.symbol]));
            let (marked, names) = marks::add(text, &symbols.map(|it| it.as_bytes()).collect());
            for export in exports {
                export.needs.mark = names.contains(export.symbol.as_bytes());
                export.twin.take_if(|twin| names.contains(twin.as_bytes()) != export.needs.mark);
            }
            module.unmarked = Some(std::mem::replace(&mut module.code, Code::new(&marked)));
        }
        self
    }

    /// With every rewrite, for damaged input to reach them all.
    #[cfg(any(test, fuzzing))]
    pub fn rewritten(self) -> Self {
        self.with_twins().for_early_launch().with_marks()
    }

    /// How the executable was packaged.
    pub fn format(&self) -> Format {
        self.format
    }

    /// The kernels, in the executable's order. For a fatbin, those of any of its architectures.
    pub fn kernels(&self) -> impl ExactSizeIterator<Item = &KernelInfo> {
        self.exports.iter().map(|export| &export.info)
    }

    /// What the code was compiled for, in nvcc's terms: `sm_90` is machine code, and `compute_80`
    /// is PTX, which the driver compiles for that architecture or a later one.
    pub fn architectures(&self) -> impl Iterator<Item = &str> {
        let mut seen = HashSet::new();
        let all = self.modules.iter().flat_map(|module| &module.architectures);
        all.map(String::as_str).filter(move |name| seen.insert(*name))
    }

    /// The kernels that are PTX, and whose own code has no instruction for tensor cores.
    pub fn kernels_without_tensor_cores(&self) -> impl Iterator<Item = &KernelInfo> {
        let is_ptx = |export: &&Export| self.modules[export.module].ptx().is_some();
        self.exports.iter().filter(is_ptx).filter(|it| !it.needs.tensor_cores).map(|it| &it.info)
    }

    /// The major and minor version of the newest PTX in the executable, if it has any.
    pub fn ptx_version(&self) -> Option<(u32, u32)> {
        self.modules.iter().filter_map(|module| module.ptx_version).max()
    }
}

/// A kernel, and where the driver finds it.
#[derive(Debug)]
pub(crate) struct Export {
    /// An index into [`Image::modules`].
    pub(crate) module: usize,
    /// The kernel's name in that module. A fatbin may lack it for some architectures.
    pub(crate) symbol: CString,
    /// The name of its twin for small grids, if it has one.
    pub(crate) twin: Option<CString>,
    /// An IREE kernel that uses none of the parameters listed here is compiled with none.
    pub(crate) info: KernelInfo,
    pub(crate) needs: Needs,
}

impl Export {
    fn new(module: usize, entry: &Entry, mut info: KernelInfo) -> Result<Self> {
        let symbol = CString::new(&*entry.symbol)
            .map_err(|_| error!(InvalidArgument, "the name {:?} holds a NUL", entry.symbol))?;
        if let Some(size) = info.workgroup_size {
            entry.check_workgroup_size(size)?;
        }
        info.cluster_size = entry.cluster;
        info.param_uses.clone_from(&entry.param_uses);
        Ok(Self { module, symbol, twin: None, info, needs: entry.needs })
    }
}

/// A parameter of a C signature, of which only the size is known.
pub(crate) fn plain_param(size: u32) -> Param {
    if size == 8 { Param::Word } else { Param::Value { size } }
}

/// Reads code that has no container, and exports all of its kernels.
fn read_plain(bytes: &[u8]) -> Result<(Vec<Module>, Vec<Export>)> {
    let (module, entries) = Module::read(bytes)?;
    let exports = entries.iter().map(|entry| {
        let mut info = KernelInfo::new(&entry.symbol);
        info.params = entry
            .param_sizes
            .as_ref()
            .map(|sizes| sizes.iter().copied().map(plain_param).collect());
        info.workgroup_size = entry.required_threads;
        info.location.clone_from(&entry.location);
        Export::new(0, entry, info)
    });
    Ok((vec![module], exports.collect::<Result<_>>()?))
}
