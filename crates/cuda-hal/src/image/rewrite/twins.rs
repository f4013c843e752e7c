//! Gives each kernel a *twin*: the same code, compiled for a grid that fits on the GPU at once.
//!
//! IREE tells the assembler only a kernel's workgroup size, so it aims at the most workgroups on a
//! multiprocessor. To save registers for that, it spills, and has each load wait for the one before.
//! A small grid has no further workgroups to hide those waits behind, and is up to three times
//! faster with `.minnctapersm 1`, which lifts that aim. A large grid is slower with it, so both
//! are compiled and each launch takes the one that suits it.

use std::collections::HashSet;

use super::kernels;
use crate::image::ptx::Tokens;

/// What a twin's name adds to its kernel's.
pub(in crate::image) const SUFFIX: &str = "$small_grid";

/// Appends the twins to `text`, and returns the names of the kernels that have one.
pub(in crate::image) fn add(text: &mut Vec<u8>) -> HashSet<Vec<u8>> {
    // Debugging sections refer to labels, which would then be there twice.
    if has_any(text, &[b".section"]) {
        return HashSet::new();
    }
    let mut twins = Vec::new();
    let mut names = HashSet::new();
    for kernel in kernels(text) {
        let [name, header, body] = [kernel.name, kernel.header, kernel.body].map(|it| &text[it]);
        if has_any(header, &[b".maxntid", b".reqntid"])
            && !has_any(header, &[b".minnctapersm", b".maxnreg"])
        {
            let suffix = SUFFIX.as_bytes();
            let parts =
                [b"\n.visible .entry ", name, suffix, header, b".minnctapersm 1 {", body, b"}"];
            twins.extend(parts.concat());
            names.insert(name.to_vec());
        }
    }
    text.extend(twins);
    names
}

fn has_any(text: &[u8], wanted: &[&[u8]]) -> bool {
    Tokens::new(text).any(|token| wanted.contains(&token))
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_kernel_gets_a_twin_unless_its_registers_are_settled() {
        let before = r#".entry declared(); .entry unsized() { ret; }
            .entry settled() .maxntid 32 .maxnreg 64 { ret; }
            .entry a(.param .u64 p) .pragma "nounroll"; .maxntid 32 { { ret; } /* } */ }"#;
        let twin = r#"
.visible .entry a$small_grid(.param .u64 p) .pragma "nounroll"; .maxntid 32 .minnctapersm 1 { { ret; } /* } */ }"#;
        let mut text = before.as_bytes().to_vec();
        assert_eq!(super::add(&mut text), [b"a".to_vec()].into());
        assert_eq!(String::from_utf8(text).unwrap(), format!("{before}{twin}"));
    }
}
