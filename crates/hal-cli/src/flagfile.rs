//! `--flagfile=FILE`: further flags, one a line, as IREE's tools read them.

use std::ffi::OsString;
use std::fs;

use anyhow::{Context, Result, bail, ensure};

/// Bounds the work of files that name themselves or each other.
const MAX_FILES: usize = 100;

/// Replaces each `--flagfile` in `args` with the flags in its file.
pub(crate) fn expand(args: impl IntoIterator<Item = OsString>) -> Result<Vec<OsString>> {
    let mut pending: Vec<_> = args.into_iter().collect();
    pending.reverse();
    let (mut expanded, mut files) = (Vec::new(), 0);
    while let Some(arg) = pending.pop() {
        let path = match arg.to_str().and_then(|arg| arg.strip_prefix("--flagfile=")) {
            Some(path) => path.into(),
            None if arg == "--flagfile" => pending.pop().context("--flagfile needs a file")?,
            None => {
                expanded.push(arg);
                continue;
            }
        };
        files += 1;
        ensure!(files <= MAX_FILES, "over {MAX_FILES} flag files; does {path:?} include itself?");
        let flags = fs::read(&path).map_err(Into::into).and_then(|bytes| parse(&bytes));
        pending.extend(flags.with_context(|| format!("flag file {path:?}"))?.into_iter().rev());
    }
    Ok(expanded)
}

fn parse(bytes: &[u8]) -> Result<Vec<OsString>> {
    // This follows a byte order mark, and turns invalid bytes into U+FFFD, which a comment may hold.
    let (text, ..) = encoding_rs::UTF_8.decode(bytes);
    let mut flags = Vec::new();
    let lines = text.lines().flat_map(|line| line.split('\r'));
    for (number, line) in (1..).zip(lines.map(str::trim)) {
        ensure!(!line.contains('\0'), "line {number} is not UTF-8: save the file as UTF-8");
        if line.is_empty() || line.starts_with('#') || line.starts_with("//") {
            continue;
        }
        ensure!(!line.contains('\u{fffd}'), "line {number} is not UTF-8: save the file as UTF-8");
        if !line.starts_with("--") {
            bail!("line {number} is neither a --flag=value nor a # comment");
        }
        flags.push(match line.split_once('=') {
            Some((name, value)) => format!("{}={}", name.trim(), unquote(value.trim())).into(),
            None => line.into(),
        });
    }
    Ok(flags)
}

/// No shell has seen these lines, so quotes around a value are still there.
fn unquote(value: &str) -> &str {
    let inner =
        ['"', '\''].iter().find_map(|&quote| value.strip_prefix(quote)?.strip_suffix(quote));
    inner.unwrap_or(value)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_editors_file_reads_like_a_clean_one() {
        let text = "\u{feff}# why\r\n\r\n  --input = \"2xf32=1 2\" \r\n// how\r--profile";
        let utf16 = |to_bytes: fn(u16) -> [u8; 2]| text.encode_utf16().flat_map(to_bytes).collect();
        let latin1 = [b"# caf\xe9\n", &text.as_bytes()[3..]].concat();
        for file in [text.into(), utf16(u16::to_le_bytes), utf16(u16::to_be_bytes), latin1] {
            assert_eq!(parse(&file).unwrap(), ["--input=2xf32=1 2", "--profile"]);
        }
        for file in [&b"--input=@caf\xe9.npy"[..], &utf16(u16::to_le_bytes)[2..]] {
            assert!(parse(file).unwrap_err().to_string().contains("line 1 is not UTF-8"));
        }
    }

    #[test]
    fn nested_files_expand_in_place_and_cycles_are_refused() {
        let dir = tempfile::tempdir().unwrap();
        let flag = |name| format!("--flagfile={}", dir.path().join(name).display());
        fs::write(dir.path().join("outer"), format!("--b\n{}\n--d", flag("inner"))).unwrap();
        fs::write(dir.path().join("inner"), "--c").unwrap();
        let args = || ["--a".into(), flag("outer").into(), "--e".into()];
        assert_eq!(expand(args()).unwrap(), ["--a", "--b", "--c", "--d", "--e"]);

        fs::write(dir.path().join("inner"), flag("outer")).unwrap();
        assert!(expand(args()).unwrap_err().to_string().contains("include itself"));
    }
}
