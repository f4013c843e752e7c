//! Reads a cubin: an ELF file whose `.nv.info.<kernel>` sections describe its kernels.

use std::collections::{HashMap, HashSet};
use std::fmt::Display;

use hal_core::backend::Access;
use hal_core::{Error, Result, ensure, error};
use object::elf::{self, FileHeader64, SectionHeader64, SectionType};
use object::read::elf::{FileHeader, ProgramHeader, SectionHeader, SectionTable, Sym, SymbolTable};
use object::{LittleEndian as LE, SectionIndex};

use super::Symbols;
use super::bytes::{first, range, record};
use super::module::{Contents, Entry, SharedMemoryUse, is_device_runtime};

const STO_CUDA_ENTRY: u8 = 0x10;

const SHT_CUDA_INFO: SectionType = SectionType(0x7000_0000);
const SHT_CUDA_SHARED: SectionType = SectionType(0x7000_000a);
const SHT_CUDA_COMPAT: SectionType = SectionType(0x7000_0086);
/// CUDA's own types for global, local, shared and reserved shared memory, which like `SHT_NOBITS`
/// take no room in the file.
const SHT_CUDA_WITHOUT_DATA: [u32; 4] = [0x7000_0007, 0x7000_0009, SHT_CUDA_SHARED.0, 0x7000_0015];

const EIATTR_MAX_THREADS: u8 = 0x05;
const EIATTR_REQNTID: u8 = 0x10;
const EIATTR_KPARAM_INFO: u8 = 0x17;
const EIATTR_CTA_PER_CLUSTER: u8 = 0x3d;
/// Replaces `EIATTR_KPARAM_INFO` in kernels with over 4 KiB of parameters.
const EIATTR_BLOCKS_ARE_CLUSTERS: u8 = 0x5b;
const EIATTR_KPARAM_INFO_V2: u8 = 0x45;
const EICOMPAT_ACCELERATOR_TARGET: u8 = 0x09;

type Header = FileHeader64<LE>;

pub(super) fn read(bytes: &[u8]) -> Result<Contents> {
    let cubin = Cubin::parse(bytes)?;
    cubin.check_bounds()?;
    let entries = cubin.entries()?;
    Ok(Contents {
        symbols: cubin.symbols(&entries)?,
        entries,
        architectures: vec![cubin.architecture()?],
        ptx_version: None,
        calls_device_runtime: cubin.calls_device_runtime(),
    })
}

pub(super) fn is_cubin(bytes: &[u8]) -> bool {
    const MACHINE: usize = std::mem::offset_of!(Header, e_machine);
    let machine = bytes.get(MACHINE..MACHINE + 2);
    bytes.starts_with(&elf::ELFMAG) && machine == Some(&elf::EM_CUDA.0.to_le_bytes())
}

struct Cubin<'a> {
    bytes: &'a [u8],
    header: &'a Header,
    sections: SectionTable<'a, Header>,
    symbols: SymbolTable<'a, Header>,
}

impl<'a> Cubin<'a> {
    fn parse(bytes: &'a [u8]) -> Result<Self> {
        let (header, _) =
            object::from_bytes::<Header>(bytes).map_err(|()| corrupt("the header does not fit"))?;
        let is_usual = header.is_class_64() && header.is_little_endian();
        ensure!(is_usual, Incompatible, "it is not 64-bit and little-endian");
        let sections = header.sections(LE, bytes).map_err(corrupt)?;
        let symbols = sections.symbols(LE, bytes, elf::SHT_SYMTAB).map_err(corrupt)?;
        ensure!(!symbols.is_empty(), InvalidArgument, "it has no symbol table");
        Ok(Self { bytes, header, sections, symbols })
    }

    /// Checks the offsets that the driver follows without knowing where the file ends.
    fn check_bounds(&self) -> Result<()> {
        let Self { bytes, header, sections, symbols } = self;
        let segments = header.program_headers(LE, *bytes).map_err(corrupt)?;
        ensure!(
            segments.len() == usize::from(header.e_phnum(LE)),
            InvalidArgument,
            "its segment table is missing"
        );
        for segment in segments {
            range(bytes, segment.p_offset(LE), segment.p_filesz(LE), "a segment")?;
        }

        let mut described = 0;
        for section in sections.iter() {
            let link = section.sh_link(LE) as usize;
            ensure!(link < sections.len(), InvalidArgument, "there is no section {link}");
            let data = self.data(section)?;
            described += if section.sh_type(LE) == SHT_CUDA_INFO { data.len() } else { 0 };
        }
        // Sections that overlapped could make a small file slow to read.
        ensure!(described <= bytes.len(), InvalidArgument, "its `.nv.info` sections overlap");

        let section_names = header.section_strings_index(LE, *bytes).map_err(corrupt)?;
        self.check_names(section_names, sections.iter().map(|section| section.sh_name(LE)))?;
        self.check_names(symbols.string_section(), symbols.iter().map(|it| it.st_name(LE)))
    }

    /// In a table that ends in a NUL, a name that starts within it ends within it.
    fn check_names(
        &self,
        table: SectionIndex,
        mut offsets: impl Iterator<Item = u32>,
    ) -> Result<()> {
        let names = self.data(self.sections.section(table).map_err(corrupt)?)?;
        ensure!(names.ends_with(&[0]), InvalidArgument, "section {table} is not a string table");
        offsets.try_for_each(|offset| range(names, offset.into(), 1, "a name").map(drop))
    }

    fn data(&self, section: &SectionHeader64<LE>) -> Result<&'a [u8]> {
        match section.file_range(LE) {
            Some((offset, len)) if !SHT_CUDA_WITHOUT_DATA.contains(&section.sh_type(LE).0) => {
                range(self.bytes, offset, len, "a section")
            }
            _ => Ok(&[]),
        }
    }

    fn entries(&self) -> Result<Vec<Entry>> {
        let infos = self.sections.iter().filter(|it| it.sh_type(LE) == SHT_CUDA_INFO);
        let mut info_of_code: HashMap<_, _> = infos.map(|it| (it.info_link(LE), it)).collect();
        let with_dynamic_shared_memory = self.with_dynamic_shared_memory();

        let mut entries = Vec::new();
        let mut name_bytes = 0;
        for (index, symbol) in self.symbols.enumerate() {
            if symbol.st_type() != elf::STT_FUNC || symbol.st_other().0 & STO_CUDA_ENTRY == 0 {
                continue;
            }
            let code = self.symbols.symbol_section(LE, symbol, index).map_err(corrupt)?;
            let Some(code) = code else { continue };
            let name = self.symbols.symbol_name(LE, symbol).map_err(corrupt)?;
            let name = str::from_utf8(name).map_err(|_| corrupt("a kernel's name is not text"))?;
            name_bytes += name.len();
            ensure!(name_bytes <= self.bytes.len(), InvalidArgument, "its kernels' names overlap");
            let info = info_of_code.remove(&code).ok_or_else(|| {
                error!(InvalidArgument, "kernel {name:?} has no `.nv.info` section")
            })?;
            let entry = entry(name, self.data(info)?);
            let mut entry =
                entry.map_err(|error| error.context(format_args!("kernel {name:?}")))?;
            if with_dynamic_shared_memory.contains(&code) {
                entry.needs.shared_memory = SharedMemoryUse::Possible;
            }
            entries.push(entry);
        }
        Ok(entries)
    }

    /// Machine code does not show which kernel uses which global, so each may write all that can be.
    fn symbols(&self, kernels: &[Entry]) -> Result<Symbols> {
        const ALL: &[u8] = b"";
        let mut symbols = Symbols::default();
        kernels.iter().for_each(|kernel| symbols.add(kernel.symbol.as_bytes(), ALL, None));
        let names = self
            .sections
            .section(self.header.section_strings_index(LE, self.bytes).map_err(corrupt)?);
        let names = self.data(names.map_err(corrupt)?)?;
        let mut name_bytes = 0;
        for (index, symbol) in self.symbols.enumerate().filter(|(_, it)| it.st_size(LE) > 0) {
            let section = self.symbols.symbol_section(LE, symbol, index).ok().flatten();
            let Some(section) = section.and_then(|it| self.sections.section(it).ok()) else {
                continue;
            };
            let access = match &names[section.sh_name(LE) as usize..] {
                name if name.starts_with(b".nv.global") => Access::MayWrite,
                name if name.starts_with(b".nv.constant3\0") => Access::Read,
                _ => continue,
            };
            let name = self.symbols.symbol_name(LE, symbol).map_err(corrupt)?;
            name_bytes += name.len();
            ensure!(name_bytes <= self.bytes.len(), InvalidArgument, "its globals' names overlap");
            symbols.add(ALL, name, Some(access));
        }
        Ok(symbols)
    }

    /// The sections of code that have a section of shared memory with no variable in it. In a file
    /// that declares dynamic shared memory every kernel gets one, whether it uses any or not.
    fn with_dynamic_shared_memory(&self) -> HashSet<SectionIndex> {
        // From sm_90 on, the section starts with what the system reserves.
        let reserved = if self.target().number >= 90 { 1024 } else { 0 };
        let is_empty_shared = |section: &&SectionHeader64<LE>| {
            [elf::SHT_NOBITS, SHT_CUDA_SHARED].contains(&section.sh_type(LE))
                && section.sh_size(LE) == reserved
        };
        self.sections.iter().filter(is_empty_shared).map(|it| it.info_link(LE)).collect()
    }

    fn calls_device_runtime(&self) -> bool {
        let names = self.sections.section(self.symbols.string_section());
        let names = names.ok().and_then(|section| self.data(section).ok()).unwrap_or_default();
        let mut undefined = self.symbols.iter().filter(|symbol| symbol.is_undefined(LE));
        // Only a name's start matters, and finding every end could take quadratic time.
        undefined.any(|it| names.get(it.st_name(LE) as usize..).is_some_and(is_device_runtime))
    }

    /// The flags changed with ABI version 8, which CUDA 13 uses for every architecture.
    fn target(&self) -> Target {
        let flags = self.header.e_flags(LE).0;
        match self.header.e_ident.abi_version {
            ..8 => Target { number: flags & 0xff, specific: flags & 0x800 != 0 },
            8.. => Target { number: flags >> 8 & 0xff, specific: flags & 0x8 != 0 },
        }
    }

    fn architecture(&self) -> Result<String> {
        let Target { number, mut specific } = self.target();
        if let Some(compat) = self.sections.iter().find(|it| it.sh_type(LE) == SHT_CUDA_COMPAT) {
            let is_set =
                |it: &Attribute<'_>| it.id == EICOMPAT_ACCELERATOR_TARGET && it.value == [1, 0];
            specific |= attributes(self.data(compat)?)?.iter().any(is_set);
        }
        Ok(format!("sm_{number}{}", if specific { "a" } else { "" }))
    }
}

/// `sm_90a` is number 90, and specific to that one architecture.
struct Target {
    number: u32,
    specific: bool,
}

fn corrupt(cause: impl Display) -> Error {
    error!(InvalidArgument, "truncated or corrupt: {cause}")
}

record! {
    /// The value of `EIATTR_KPARAM_INFO`, and of its second version.
    struct ParamInfo {
        _index: u32,
        ordinal: u16,
        _offset: u16,
        size_in_v2: u16,
        size_above_two_flags: u16,
    }
}

fn entry(symbol: &str, info: &[u8]) -> Result<Entry> {
    let mut entry = Entry { symbol: symbol.to_owned(), ..Entry::default() };
    let mut params = Vec::new();
    for Attribute { id, value } in attributes(info)? {
        let dimensions = || first(value, "a size");
        let param = || ParamInfo::read(value, "a parameter");
        match id {
            EIATTR_MAX_THREADS => entry.max_threads = Some(dimensions()?),
            EIATTR_REQNTID => entry.required_threads = Some(dimensions()?),
            EIATTR_CTA_PER_CLUSTER => entry.cluster = Some(dimensions()?),
            EIATTR_BLOCKS_ARE_CLUSTERS => entry.needs.grid_in_clusters = true,
            EIATTR_KPARAM_INFO => {
                params.push(param().map(|it| (it.ordinal, it.size_above_two_flags >> 2))?);
            }
            EIATTR_KPARAM_INFO_V2 => params.push(param().map(|it| (it.ordinal, it.size_in_v2))?),
            _ => {}
        }
    }

    params.sort_unstable();
    let in_sequence = params.iter().map(|&(ordinal, _)| usize::from(ordinal)).eq(0..params.len());
    ensure!(in_sequence, InvalidArgument, "a parameter is missing or described twice");
    entry.param_sizes = Some(params.into_iter().map(|(_, size)| size.into()).collect());
    Ok(entry)
}

struct Attribute<'a> {
    id: u8,
    value: &'a [u8],
}

/// Splits a section into attributes. Each has a format, an id, and two bytes that are its value
/// or the length of the value that follows.
fn attributes(mut data: &[u8]) -> Result<Vec<Attribute<'_>>> {
    const EIFMT_SVAL: u8 = 4;
    let mut attributes = Vec::new();
    while !data.is_empty() {
        let [format, id, short @ ..]: [u8; 4] = first(data, "an attribute")?;
        let (start, len) =
            if format == EIFMT_SVAL { (4, u16::from_le_bytes(short)) } else { (2, 2) };
        attributes.push(Attribute { id, value: range(data, start, len.into(), "an attribute")? });
        data = &data[start as usize + usize::from(len)..];
    }
    Ok(attributes)
}
