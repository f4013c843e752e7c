//! Splits the body of a function into statements.

use smallvec::SmallVec;

use super::tokens::{Tokens, is_word};

/// An instruction or a declaration, without its label and its predicate.
pub(in crate::image) struct Statement<'a> {
    /// Such as `ld` or `.reg`.
    pub(in crate::image) opcode: &'a [u8],
    /// Such as `.global` and `.u32`, without their `::` parts.
    pub(in crate::image) modifiers: SmallVec<[&'a [u8]; 6]>,
    pub(in crate::image) names: SmallVec<[Name<'a>; 6]>,
}

/// A register, a variable, a function or a label among a statement's operands.
#[derive(Clone, Copy)]
pub(in crate::image) struct Name<'a> {
    pub(in crate::image) text: &'a [u8],
    /// Which operand it is in.
    pub(in crate::image) operand: usize,
    /// The innermost `[`, `{` or `(` around it.
    pub(in crate::image) bracket: Option<u8>,
    /// The number that is added to it, as in `[name+8]`.
    pub(in crate::image) offset: u32,
}

impl Statement<'_> {
    pub(in crate::image) fn has(&self, modifier: &str) -> bool {
        self.modifiers.contains(&modifier.as_bytes())
    }
}

pub(in crate::image) fn statements(body: &[u8]) -> impl Iterator<Item = Statement<'_>> {
    let mut tokens = Tokens::new(body);
    std::iter::from_fn(move || {
        loop {
            match tokens.next()? {
                b"{" | b"}" | b";" => {}
                b"@" => _ = tokens.find(|&token| token != b"!"),
                // The only directive in a body that has no semicolon.
                b".loc" => skip_location(&mut tokens),
                _ if tokens.eat(b":") => {}
                opcode => return Some(statement(opcode, &mut tokens)),
            }
        }
    })
}

fn statement<'a>(opcode: &'a [u8], tokens: &mut Tokens<'a>) -> Statement<'a> {
    let mut statement = Statement { opcode, modifiers: SmallVec::new(), names: SmallVec::new() };
    let mut brackets = SmallVec::<[u8; 8]>::new();
    let (mut operand, mut previous) = (0, opcode);
    for token in tokens.take_while(|&token| token != b";") {
        match token[0] {
            _ if previous == b":" => {}
            b'.' if statement.names.is_empty() => statement.modifiers.push(token),
            bracket @ (b'[' | b'{' | b'(') => brackets.push(bracket),
            b']' | b'}' | b')' => _ = brackets.pop(),
            b',' if brackets.is_empty() => operand += 1,
            b'0'..=b'9' => {
                if let Some(name) = statement.names.last_mut().filter(|_| previous == b"+") {
                    name.offset = str::from_utf8(token).ok().and_then(super::integer).unwrap_or(0);
                }
            }
            first if is_word(first) => {
                let bracket = brackets.last().copied();
                statement.names.push(Name { text: token, operand, bracket, offset: 0 });
            }
            _ => {}
        }
        previous = token;
    }
    statement
}

/// Skips what follows `.loc`, as in `1 2 3, function_name label+4, inlined_at 1 2 3`.
fn skip_location(tokens: &mut Tokens<'_>) {
    loop {
        while tokens.next_if(|token| token[0].is_ascii_digit() || token == b"+").is_some() {}
        if !tokens.eat(b",") {
            return;
        }
        tokens.nth(1); // The keyword, and the first token of its value.
    }
}
