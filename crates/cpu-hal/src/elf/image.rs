//! Checking an ELF file's outline, since the dynamic loader crashes on one that is cut short.

use std::fmt::Display;

use hal_core::{Error, Result, ensure, error};
use object::LittleEndian as LE;
use object::elf::{self, FileHeader64};
use object::read::elf::{FileHeader, ProgramHeader};

use super::arch;

/// Accepts a whole shared library for this processor.
pub(crate) fn check(image: &[u8]) -> Result<()> {
    ensure!(
        image.starts_with(&elf::ELFMAG),
        Incompatible,
        "the image is not an ELF library: the CPU loads those of iree-compile's llvm-cpu backend"
    );
    let (header, _) = object::from_bytes::<FileHeader64<LE>>(image)
        .map_err(|()| damaged("its header does not fit"))?;
    let machine = header.e_machine(LE);
    ensure!(
        header.is_class_64() && header.is_little_endian() && machine == arch::MACHINE,
        Incompatible,
        "the ELF file is for {}, but this processor is {}",
        machine_name(machine),
        arch::NAME
    );
    ensure!(header.e_type(LE) == elf::ET_DYN, Incompatible, "the ELF file is not a shared library");

    for segment in header.program_headers(LE, image).map_err(damaged)? {
        segment.data(LE, image).map_err(|()| damaged("a segment lies outside it"))?;
    }
    header.section_headers(LE, image).map(drop).map_err(damaged)
}

fn damaged(cause: impl Display) -> Error {
    error!(InvalidArgument, "the ELF file is cut short or corrupt: {cause}")
}

fn machine_name(machine: elf::Machine) -> String {
    match machine {
        elf::EM_X86_64 => "x86_64".into(),
        elf::EM_AARCH64 => "arm_64".into(),
        elf::EM_CUDA => "CUDA".into(),
        elf::EM_RISCV => "RISC-V".into(),
        _ => format!("machine {}", machine.0),
    }
}
