//! Splits PTX into tokens.

use hal_core::{Error, Result, error};

pub(in crate::image) fn is_word(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || matches!(byte, b'_' | b'$' | b'%')
}

/// Words, directives, numbers, strings and punctuation, without comments or white space.
#[derive(Clone)]
pub(in crate::image) struct Tokens<'a> {
    text: &'a [u8],
    position: usize,
}

impl<'a> Tokens<'a> {
    pub(in crate::image) fn new(text: &'a [u8]) -> Self {
        Self { text, position: 0 }
    }

    /// Where the last token ended.
    pub(in crate::image) fn offset(&self) -> usize {
        self.position
    }

    /// The text from `start` to the end of the last token.
    pub(in crate::image) fn text_since(&self, start: usize) -> &'a [u8] {
        &self.text[start..self.position]
    }

    pub(in crate::image) fn next_if(
        &mut self,
        accept: impl FnOnce(&[u8]) -> bool,
    ) -> Option<&'a [u8]> {
        let mut ahead = self.clone();
        let token = ahead.next().filter(|token| accept(token))?;
        *self = ahead;
        Some(token)
    }

    pub(in crate::image) fn eat(&mut self, wanted: &[u8]) -> bool {
        self.next_if(|token| token == wanted).is_some()
    }

    pub(in crate::image) fn expect(&mut self, wanted: &str) -> Result<()> {
        self.parse(&format!("`{wanted}`"), |token| (token == wanted).then_some(()))
    }

    pub(in crate::image) fn parse<T>(
        &mut self,
        what: &str,
        parse: impl FnOnce(&str) -> Option<T>,
    ) -> Result<T> {
        let token = self.next();
        let value = token.and_then(|token| parse(str::from_utf8(token).ok()?));
        value.ok_or_else(|| self.unexpected(what, token))
    }

    pub(in crate::image) fn unexpected(&self, what: &str, found: Option<&[u8]>) -> Error {
        let line = self.text[..self.position].split(|&byte| byte == b'\n').count();
        let found = match found {
            Some(token) => format!("`{}`", token[..token.len().min(80)].escape_ascii()),
            None => "the end: the text is truncated".to_owned(),
        };
        error!(InvalidArgument, "line {line}: expected {what}, found {found}")
    }
}

impl<'a> Iterator for Tokens<'a> {
    type Item = &'a [u8];

    fn next(&mut self) -> Option<&'a [u8]> {
        loop {
            let rest = &self.text[self.position..];
            let run = |keep: fn(u8) -> bool| 1 + rest[1..].iter().take_while(|&&b| keep(b)).count();
            let (len, is_token) = match rest {
                [] => return None,
                [b'/', b'/', ..] => (run(|byte| byte != b'\n'), false),
                [b'/', b'*', body @ ..] => (
                    body.windows(2).position(|end| end == b"*/").map_or(rest.len(), |n| n + 4),
                    false,
                ),
                [space, ..] if space.is_ascii_whitespace() => (1, false),
                [b'"', ..] => (rest.len().min(run(|byte| !b"\"\n".contains(&byte)) + 1), true),
                [b'0'..=b'9', ..] => (run(|byte| is_word(byte) || byte == b'.'), true),
                [first, ..] if *first == b'.' || is_word(*first) => (run(is_word), true),
                _ => (1, true),
            };
            self.position += len;
            if is_token {
                return Some(&rest[..len]);
            }
        }
    }
}
