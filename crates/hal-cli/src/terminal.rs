//! Printing. Every line goes through here, so that names from files cannot control the terminal.

/// Prints a line of results, returning an error where `println!` would panic on a closed pipe.
macro_rules! say {
    ($($format:tt)*) => {{
        use std::io::Write;
        let line = $crate::terminal::line(&format!($($format)*));
        std::io::stdout().write_all(line.as_bytes())
    }};
}

/// Prints a line that is not part of the results.
macro_rules! note {
    ($($format:tt)*) => {{
        use std::io::Write;
        let line = $crate::terminal::line(&format!($($format)*));
        let _ = std::io::stderr().write_all(line.as_bytes());
    }};
}

pub(crate) use {note, say};

/// Escapes the characters that move the cursor or reorder what follows, in a way that JSON allows.
pub(crate) fn line(text: &str) -> String {
    let mut line = String::with_capacity(text.len() + 1);
    for c in text.chars() {
        if c.is_control() || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}') {
            line += &format!("\\u{:04x}", u32::from(c));
        } else {
            line.push(c);
        }
    }
    line + "\n"
}

/// The first `limit` characters of `text`, and `...` if there are more.
pub(crate) fn abbreviate(text: &str, limit: usize) -> String {
    match text.char_indices().nth(limit) {
        Some((end, _)) => format!("{}...", &text[..end]),
        None => text.to_owned(),
    }
}

/// A size in the largest binary unit that it reaches.
pub(crate) fn bytes(size: u64) -> String {
    let power = size.max(1).ilog(1024);
    match ["B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"][power as usize] {
        "B" => format!("{size} B"),
        unit => format!("{:.1} {unit}", size as f64 / 1024f64.powi(power as i32)),
    }
}

/// A count and its noun: `1 check`, `2 checks`.
pub(crate) fn count(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}
