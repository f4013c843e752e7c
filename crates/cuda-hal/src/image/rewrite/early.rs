//! Lets kernels be launched before their predecessors end.
//!
//! - A kernel computes what it can from its arguments, and then runs `griddepcontrol.wait`, which
//!   returns once the kernels that it depends on have ended and their writes are visible.
//! - Its non-coherent loads become ordinary ones. `ld.global.nc` is a promise that nothing writes
//!   the memory while the kernel runs, which an early launch breaks, and the assembler would be
//!   within its rights to move such a load above the wait.
//! - No kernel has `griddepcontrol.launch_dependents`, so its successors are placed as it ends. Placed
//!   sooner, they may crowd onto the multiprocessors that it leaves idle: over eight builds of one
//!   model, that gained at most 6% and cost up to 25%.

use std::ops::Range;

use super::kernels;
use crate::image::ptx;
use crate::image::tokens::Tokens;

/// The first version of PTX with `griddepcontrol`, and the first architecture.
const VERSION: (u32, u32) = (7, 8);
const ARCHITECTURE: u32 = 90;

/// How statements begin that neither branch nor touch memory.
const HARMLESS: [&str; 18] = [
    ".local", ".reg", ".shared", "add", "and", "bfe", "cvt", "cvta", "mad", "mov", "mul", "or",
    "selp", "setp", "shl", "shr", "sub", "xor",
];

/// Some of the text, and what to put in its place.
struct Edit {
    range: Range<usize>,
    text: &'static str,
}

/// `None` if the code launches early by its own means, or has instructions that sm_90 lacks.
pub(in crate::image) fn rewrite(text: &[u8]) -> Option<Vec<u8>> {
    let mut edits = replacements(text)?;
    edits.extend(kernels(text).map(|kernel| {
        let position = kernel.body.start + harmless_len(&text[kernel.body]);
        Edit { range: position..position, text: " griddepcontrol.wait;" }
    }));
    edits.sort_by_key(|edit| (edit.range.start, edit.range.end));

    let mut rewritten = Vec::with_capacity(text.len());
    let mut copied = 0;
    for Edit { range, text: replacement } in edits {
        rewritten.extend(&text[copied..range.start]);
        rewritten.extend(replacement.bytes());
        copied = range.end;
    }
    rewritten.extend(&text[copied..]);
    Some(rewritten)
}

/// The edits of single tokens.
fn replacements(text: &[u8]) -> Option<Vec<Edit>> {
    let mut edits = Vec::new();
    let mut replace = |tokens: &Tokens<'_>, token: &[u8], text| {
        edits.push(Edit { range: tokens.position() - token.len()..tokens.position(), text });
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
            b".nc" => replace(&tokens, token, ""),
            b"shfl" | b"vote" if !tokens.eat(b".sync") => return None,
            b"griddepcontrol" | b"ldu" => return None,
            _ => {}
        }
    }
    Some(edits)
}

/// How much of a kernel's `body` may run before its predecessors have ended.
fn harmless_len(body: &[u8]) -> usize {
    let mut tokens = Tokens::new(body);
    loop {
        let len = tokens.position();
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
        super::rewrite(text.as_bytes()).map(|text| String::from_utf8(text).unwrap())
    }

    #[test]
    fn loads_become_coherent_and_the_header_allows_the_wait() {
        let before = ".version 7.6 .target sm_80 // .entry a() {
            .func f() { ld.global.nc.v2.b32 {a, b}, [c]; }";
        let after = ".version 7.8 .target sm_90 // .entry a() {
            .func f() { ld.global.v2.b32 {a, b}, [c]; }";
        assert_eq!(rewrite(before).unwrap(), after);
    }

    #[test]
    fn a_kernel_waits_before_any_access_branch_or_label() {
        let start =
            ".entry a(.param .u64 p) { .reg .b32 a; ld.param.b64 b, [p]; mov.b32 {c, d}, e;";
        for rest in
            ["ld.b32 a, [b];", "@p bra L;", "L: add.s32 a, a, 1;", "{ call f; }", ".loc 1 2 3", ""]
        {
            let rewritten = rewrite(&format!("{start} {rest} }}")).unwrap();
            assert_eq!(rewritten, format!("{start} griddepcontrol.wait; {rest} }}"));
        }
    }

    #[test]
    fn a_later_version_and_target_stay() {
        let header = ".version 8.7 .target sm_120a";
        assert_eq!(rewrite(header).unwrap(), header);
    }

    #[test]
    fn code_that_cannot_be_rewritten_is_left() {
        for instruction in
            ["griddepcontrol.wait", "shfl.up.b32 a, b, 1, 0", "ldu.global.b32 a, [b]"]
        {
            let text = format!(".version 6.0 .target sm_60 .entry a() {{ {instruction}; }}");
            assert_eq!(rewrite(&text), None, "{instruction}");
        }
    }
}
