//! Changes to PTX that make its kernels faster and leave their results as they are.
//!
//! None moves a line, so that the driver's messages still find theirs.

pub(super) mod early;
pub(super) mod twins;

use std::ops::Range;

use super::ptx::Tokens;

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
