//! Lets kernels be launched before their predecessors end.
//!
//! - A kernel computes what it can from its arguments, and then runs `griddepcontrol.wait`, which
//!   returns once the kernels that it depends on have ended and their writes are visible.
//! - Its non-coherent loads become ordinary ones. `ld.global.nc` is a promise that nothing writes
//!   the memory while the kernel runs, which an early launch breaks, and the assembler would be
//!   within its rights to move such a load above the wait.
//! - Only a kernel whose every instruction is known to stay behind the wait is rewritten. The assembler
//!   does move others above it: loads of constants, reads of textures, and reads of the clock.
//! - No kernel has `griddepcontrol.launch_dependents`, so its successors are placed as it ends. Placed
//!   sooner, they may crowd onto the multiprocessors that it leaves idle: over eight builds of one
//!   model, that gained at most 6% and cost up to 25%.

use std::collections::HashSet;

use super::{Edit, Kernel, apply, kernels};
use crate::image::ptx;
use crate::image::ptx::Tokens;

/// The first version of PTX with `griddepcontrol`, and the first architecture.
const VERSION: (u32, u32) = (7, 8);
const ARCHITECTURE: u32 = 90;

/// How statements begin that neither branch nor touch memory.
const HARMLESS: [&str; 18] = [
    ".local", ".reg", ".shared", "add", "and", "bfe", "cvt", "cvta", "mad", "mov", "mul", "or",
    "selp", "setp", "shl", "shr", "sub", "xor",
];

/// The instructions that compute from registers alone, or whose access to memory stays in order.
#[rustfmt::skip]
const KNOWN: &[&str] = &[
    "abs", "activemask", "add", "addc", "and", "atom", "bar", "barrier", "bfe", "bfi", "bfind", "bmsk",
    "bra", "brev", "brx", "clz", "cnot", "copysign", "cos", "cp", "cvt", "cvta", "div", "dp2a", "dp4a",
    "ex2", "exit", "fence", "fma", "fns", "ld", "ldmatrix", "lg2", "lop3", "mad", "mad24", "madc",
    "match", "max", "membar", "min", "mma", "mov", "movmatrix", "mul", "mul24", "neg", "not", "or",
    "popc", "prmt", "rcp", "red", "redux", "rem", "ret", "rsqrt", "sad", "selp", "set", "setp", "shf",
    "shfl", "shl", "shr", "sin", "slct", "sqrt", "st", "stmatrix", "sub", "subc", "szext", "tanh",
    "testp", "trap", "vote", "wmma", "xor",
];

/// The special registers that hold the same value before and after the wait.
const FIXED: [&str; 7] =
    ["%ctaid", "%dynamic_smem_size", "%laneid", "%nctaid", "%ntid", "%tid", "%warpid"];

/// The new text and the names of the kernels that now wait. `None` if there are none, or if the code
/// has instructions that sm_90 lacks.
pub(in crate::image) fn rewrite(text: &[u8]) -> Option<(Vec<u8>, HashSet<Vec<u8>>)> {
    let mut edits = header_edits(text)?;
    let mut names = HashSet::new();
    for Kernel { name, body, .. } in
        kernels(text).filter(|it| stays_behind_wait(&text[it.body.clone()]))
    {
        names.insert(text[name].to_vec());
        let wait = body.start + harmless_len(&text[body.clone()]);
        edits.push(Edit::insert(wait, " griddepcontrol.wait;"));
        let mut tokens = Tokens::new(&text[body.clone()]);
        while let Some(token) = tokens.find(|token| token == b".nc") {
            let end = body.start + tokens.offset();
            edits.push(Edit { range: end - token.len()..end, text: String::new() });
        }
    }
    (!names.is_empty()).then(|| (apply(text, edits), names))
}

/// Raises the version and the target to those that have the wait.
fn header_edits(text: &[u8]) -> Option<Vec<Edit>> {
    let mut edits = Vec::new();
    let mut replace = |tokens: &Tokens<'_>, token: &[u8], text: &str| {
        edits.push(Edit {
            range: tokens.offset() - token.len()..tokens.offset(),
            text: text.into(),
        });
    };
    let mut tokens = Tokens::new(text);
    while let Some(token) = tokens.next() {
        match token {
            b".version" => {
                let version = tokens.next()?;
                if ptx::version(str::from_utf8(version).ok()?)? < VERSION {
                    replace(&tokens, version, "7.8");
                }
            }
            b".target" => {
                let target = tokens.next()?;
                let number = str::from_utf8(target).ok()?.trim_matches(|it: char| !it.is_numeric());
                if number.parse::<u32>().ok()? < ARCHITECTURE {
                    replace(&tokens, target, "sm_90");
                }
            }
            b"shfl" | b"vote" if !tokens.eat(b".sync") => return None,
            _ => {}
        }
    }
    Some(edits)
}

fn stays_behind_wait(body: &[u8]) -> bool {
    // A declaration such as `%r<9>` stands for `%r0` to `%r8`.
    let family = |name: &'_ [u8]| {
        name.len() - name.iter().rev().take_while(|it| it.is_ascii_digit()).count()
    };
    let mut known: HashSet<&[u8]> = FIXED.iter().map(|name| name.as_bytes()).collect();
    ptx::statements(body).all(|statement| {
        let mut names = statement.names.iter().map(|name| &name.text[..family(name.text)]);
        if statement.opcode == b".reg" {
            known.extend(&mut names);
        }
        let is_known = |opcode: &str| opcode.as_bytes() == statement.opcode;
        let is_ordered = KNOWN.iter().copied().any(is_known) && !statement.has(".const");
        (statement.opcode.starts_with(b".") || is_ordered)
            && names.all(|name| !name.starts_with(b"%") || known.contains(name))
    })
}

/// How much of a kernel's `body` may run before its predecessors have ended.
fn harmless_len(body: &[u8]) -> usize {
    let mut tokens = Tokens::new(body);
    loop {
        let len = tokens.offset();
        let is_harmless = match tokens.next() {
            Some(b"ld") => tokens.eat(b".param"),
            Some(first) => HARMLESS.iter().any(|harmless| harmless.as_bytes() == first),
            None => false,
        };
        if !(is_harmless && tokens.any(|token| token == b";")) {
            return len;
        }
    }
}

#[cfg(test)]
mod tests {
    fn rewrite(text: &str) -> Option<String> {
        super::rewrite(text.as_bytes()).map(|(text, _)| String::from_utf8(text).unwrap())
    }

    #[test]
    fn loads_become_coherent_and_the_header_allows_the_wait() {
        let before = ".version 7.6 .target sm_80 // .entry a() {
            .entry f() { ld.global.nc.v2.b32 {a, b}, [c]; }";
        let after = ".version 7.8 .target sm_90 // .entry a() {
            .entry f() { griddepcontrol.wait; ld.global.v2.b32 {a, b}, [c]; }";
        assert_eq!(rewrite(before).unwrap(), after);
    }

    #[test]
    fn a_kernel_waits_before_any_access_branch_or_label() {
        let start = ".version 8.7 .target sm_120a .entry a(.param .u64 p) {
            .reg .b32 %r<2>; ld.param.b64 b, [p]; mov.b32 %r1, %tid.x;";
        for rest in
            ["ld.b32 a, [b];", "@p bra L;", "L: add.s32 a, a, 1;", "{ ret; }", ".loc 1 2 3", ""]
        {
            let rewritten = rewrite(&format!("{start} {rest} }}")).unwrap();
            assert_eq!(rewritten, format!("{start} griddepcontrol.wait; {rest} }}"));
        }
    }

    #[test]
    fn only_kernels_of_known_instructions_are_rewritten() {
        for instruction in [
            "griddepcontrol.wait",
            "ldu.global.b32 a, [b]",
            "ld.const.u32 a, [b]",
            "cvta.const.u64 a, b",
            "tex.1d.v4.f32.s32 {a, b, c, d}, [t, {x}]",
            "tld4.r.2d.v4.f32.f32 {a, b, c, d}, [t, {x, y}]",
            "mov.u64 a, %globaltimer",
            "L: @p mov.u64 a, %clock64",
            "call f",
            "instruction_to_come a",
        ] {
            let other = format!(".entry a() {{ ld.global.nc.b32 a, [b]; {instruction}; }}");
            let text = format!(".version 8.0 .target sm_90 {other} .entry b() {{ ret; }}");
            let (rewritten, names) = super::rewrite(text.as_bytes()).unwrap();
            assert_eq!(names, [b"b".to_vec()].into(), "{instruction}");
            assert!(String::from_utf8(rewritten).unwrap().contains(&other), "{instruction}");
        }
    }

    #[test]
    fn code_that_sm_90_cannot_run_is_left() {
        assert_eq!(
            rewrite(".version 6.0 .target sm_60 .entry a() { shfl.up.b32 a, b, 1, 0; }"),
            None
        );
    }
}
