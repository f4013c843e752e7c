//! Changes to PTX that leave its kernels' results as they are.
//!
//! None moves a line, so that the driver's messages still find theirs.

pub(super) mod early;
pub(super) mod marks;
pub(super) mod twins;

use std::ops::Range;

use super::ptx::Tokens;

/// Some of the text, and what to put in its place.
struct Edit {
    range: Range<usize>,
    text: String,
}

impl Edit {
    fn insert(at: usize, text: impl Into<String>) -> Self {
        Self { range: at..at, text: text.into() }
    }
}

/// Of edits that overlap, as only malformed text gives, the first counts.
fn apply(text: &[u8], mut edits: Vec<Edit>) -> Vec<u8> {
    edits.sort_by_key(|edit| (edit.range.start, edit.range.end));
    let mut edited = Vec::with_capacity(text.len());
    let mut copied = 0;
    for Edit { range, text: replacement } in edits {
        if let Some(kept) = text.get(copied..range.start) {
            edited.extend([kept, replacement.as_bytes()].concat());
            copied = range.end;
        }
    }
    edited.extend(&text[copied..]);
    edited
}

/// Where the parts of a kernel are in the text.
struct Kernel {
    name: Range<usize>,
    /// From the end of the name: the parameters and directives.
    header: Range<usize>,
    /// Between the braces.
    body: Range<usize>,
}

/// The kernels that `text` defines, up to any that is cut short.
fn kernels(text: &[u8]) -> impl Iterator<Item = Kernel> {
    let mut tokens = Tokens::new(text);
    std::iter::from_fn(move || {
        loop {
            tokens.find(|token| token == b".entry")?;
            let name_len = tokens.next()?.len();
            let name = tokens.offset() - name_len..tokens.offset();
            let mut is_in_pragma = false;
            let end = tokens.find(|&token| match token {
                b".pragma" => std::mem::replace(&mut is_in_pragma, true),
                b";" => !std::mem::take(&mut is_in_pragma),
                _ => token == b"{",
            })?;
            if end != b"{" {
                continue;
            }
            let start = tokens.offset();
            let mut depth = 1usize;
            tokens.find(|&token| {
                depth = depth + usize::from(token == b"{") - usize::from(token == b"}");
                depth == 0
            })?;
            let header = name.end..start - 1;
            return Some(Kernel { name, header, body: start..tokens.offset() - 1 });
        }
    })
}
