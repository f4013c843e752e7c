//! What kernel libraries need of an x86-64 processor.

use std::arch::{asm, is_x86_feature_detected};
use std::ffi::c_int;

use object::elf;

use super::abi::{Dispatch, Environment, Function, Workgroup};

/// iree-compile's name for it.
pub(super) const NAME: &str = "x86_64";
/// ELF's number for it.
pub(super) const MACHINE: elf::Machine = elf::EM_X86_64;

/// The bits of `iree/schemas/cpu_feature_bits.inl`, less AMX, which needs the system's permission.
pub(super) fn features() -> u64 {
    macro_rules! bits {
        ($($bit:literal $name:tt)*) => { $(u64::from(is_x86_feature_detected!($name)) << $bit)|* };
    }
    bits!(
        0 "sse3" 1 "ssse3" 2 "sse4.1" 3 "sse4.2" 4 "sse4a" 10 "avx" 11 "fma" 14 "f16c" 15 "avx2"
        20 "avx512f" 21 "avx512cd" 22 "avx512vl" 23 "avx512dq" 24 "avx512bw" 25 "avx512ifma"
        26 "avx512vbmi" 27 "avx512vpopcntdq" 28 "avx512vnni" 29 "avx512vbmi2" 30 "avx512bitalg"
        31 "avx512bf16" 32 "avx512fp16"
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
    const DEFAULT: u32 = 0x1f80;
    static MODES: [u32; 2] = [DEFAULT | 0x8040, DEFAULT];
    let code;
    // SAFETY: Rust code may run only in the default mode, so one block leaves it and comes back.
    // The callee preserves r12, and finds the stack aligned for a call.
    unsafe {
        asm!(
            "ldmxcsr [r12]",
            "call {function}",
            "ldmxcsr [r12 + 4]",
            function = in(reg) function,
            in("r12") &MODES,
            in("rdi") environment,
            in("rsi") dispatch,
            in("rdx") workgroup,
            lateout("eax") code,
            clobber_abi("C"),
        );
    }
    code
}
