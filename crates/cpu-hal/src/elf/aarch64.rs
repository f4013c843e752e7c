//! What kernel libraries need of an arm64 processor.

use std::arch::{asm, is_aarch64_feature_detected};
use std::ffi::c_int;

use object::elf;

use super::abi::{Dispatch, Environment, Function, Workgroup};

/// iree-compile's name for it.
pub(super) const NAME: &str = "arm_64";
/// ELF's number for it.
pub(super) const MACHINE: elf::Machine = elf::EM_AARCH64;

/// The bits of `iree/schemas/cpu_feature_bits.inl` that stable Rust can detect.
pub(super) fn features() -> u64 {
    macro_rules! bits {
        ($($bit:literal $name:tt)*) => {
            $(u64::from(is_aarch64_feature_detected!($name)) << $bit)|*
        };
    }
    bits!(
        0 "fp" 1 "lse" 10 "fp16" 11 "fhm" 12 "dotprod" 13 "i8mm" 14 "bf16" 20 "sve" 21 "sve2"
        23 "sve2-bitperm" 24 "f32mm" 25 "f64mm"
    )
}

/// Calls `function` with denormals flushed to zero, as IREE's own workers do.
///
/// # Safety
///
/// The call itself is sound.
pub(super) unsafe fn call(
    function: Function,
    environment: &Environment,
    dispatch: &Dispatch,
    workgroup: &Workgroup,
) -> c_int {
    const FLUSH: u64 = 1 << 24 | 1 << 19;
    let code: usize;
    // SAFETY: Rust code may run only in the default mode, so one block leaves it and comes back.
    // The callee preserves x20.
    unsafe {
        asm!(
            "mrs x20, fpcr",
            "orr x3, x3, x20",
            "msr fpcr, x3",
            "blr x4",
            "msr fpcr, x20",
            inlateout("x0") std::ptr::from_ref(environment) => code,
            in("x1") dispatch,
            in("x2") workgroup,
            in("x3") FLUSH,
            in("x4") function,
            out("x20") _,
            clobber_abi("C"),
        );
    }
    code as c_int
}
