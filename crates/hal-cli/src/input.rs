//! The values of `--input` and `--expected_output`, in `iree-run-module`'s syntax.

use std::collections::btree_map::{BTreeMap, Entry};
use std::fs;
use std::io::{self, Read, Seek};
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use hal_vm::ElementType;

use crate::array::{Array, ArrayType, Source, npy, text};
use crate::terminal::{abbreviate, note};

/// Parses `specs` in order. `(null)` and `(ignored)` give `None`.
///
/// `scalar_type` says which positions take a bare number, and of what type.
pub(crate) fn parse(
    flag: &str,
    specs: &[String],
    scalar_type: impl Fn(usize) -> Option<ElementType>,
) -> Result<Vec<Option<Array>>> {
    let mut parser = Parser::default();
    for spec in specs {
        let result = parser.push(spec.trim(), scalar_type(parser.values.len()));
        result.with_context(|| format!("{flag}={}", abbreviate(spec, 200)))?;
    }
    for (path, file) in parser.files.iter().filter(|(_, file)| file.is_partly_read()) {
        let File { furthest: read, size, is_npy, .. } = file;
        // A raw file has no type, so its size is the only sign of a wrong one.
        ensure!(
            *is_npy,
            "{flag} uses only {read} of the {size} bytes in {path}: check its shape and type, or \
             cut it with `head -c {read}`"
        );
        note!("warning: {flag} used only {read} of the {size} bytes in {path}");
    }
    Ok(parser.values)
}

#[derive(Default)]
struct Parser<'a> {
    values: Vec<Option<Array>>,
    files: BTreeMap<&'a str, File>,
}

impl<'a> Parser<'a> {
    fn push(&mut self, spec: &'a str, scalar_type: Option<ElementType>) -> Result<()> {
        // `&` asks for a bare buffer, and the VM passes any tensor as one where that is expected.
        let spec = spec.strip_prefix('&').unwrap_or(spec);
        let (ty, elements) = spec.split_once('=').unwrap_or((spec, ""));
        let array = match (spec, scalar_type) {
            ("", _) => bail!("the value is empty"),
            ("(null)" | "(ignored)", _) => {
                self.values.push(None);
                return Ok(());
            }
            _ if spec.starts_with('*') && npy::has_extension(Path::new(spec)) => {
                while self.file(spec)?.left() > 0 {
                    let array = npy::take(self.file(spec)?)?;
                    self.values.push(Some(array));
                }
                return Ok(());
            }
            (_, Some(element)) if !spec.contains('=') && !spec.starts_with('@') => {
                text::parse(ArrayType { shape: Vec::new(), element }, spec)?
            }
            _ if spec.starts_with(['@', '+']) => npy::take(self.file(spec)?)?,
            _ if elements.starts_with('@') || is_continued_file(elements) => {
                let file = self.file(elements)?;
                ensure!(
                    !file.is_npy,
                    "a .npy file has its own shape and type; write just {elements}"
                );
                Array::take(ty.parse()?, file)?
            }
            _ => text::parse(ty.parse()?, elements)?,
        };
        self.values.push(Some(array));
        Ok(())
    }

    /// The file named by `@path`, from its start, or by `+path` or `*path`, from where it was left.
    fn file(&mut self, spec: &'a str) -> Result<&mut File> {
        let (mode, path) = spec.split_at(1);
        let file = match self.files.entry(path) {
            Entry::Occupied(file) => file.into_mut(),
            Entry::Vacant(slot) => slot.insert(File::open(path)?),
        };
        if mode == "@" {
            file.position = file.reader.seek(io::SeekFrom::Start(0))?;
        }
        Ok(file)
    }
}

/// Tells `+weights.bin` from `+1.5`.
fn is_continued_file(elements: &str) -> bool {
    let first = elements.split([' ', ',']).next().unwrap_or_default();
    first.starts_with('+') && first.parse::<f64>().is_err()
}

struct File {
    reader: Box<dyn Reader>,
    size: u64,
    is_npy: bool,
    position: u64,
    furthest: u64,
}

trait Reader: Read + Seek {}

impl<T: Read + Seek> Reader for T {}

impl File {
    fn open(path: &str) -> io::Result<Self> {
        let mut reader: Box<dyn Reader> = match fs::metadata(path)?.is_file() {
            true => Box::new(fs::File::open(path)?),
            // A pipe tells its size only by ending, and cannot start again.
            false => Box::new(io::Cursor::new(fs::read(path)?)),
        };
        let mut start = [0; npy::MAGIC.len()];
        let is_npy = reader.read_exact(&mut start).is_ok() && start == npy::MAGIC;
        let size = reader.seek(io::SeekFrom::End(0))?;
        reader.rewind()?;
        Ok(Self { reader, size, is_npy, position: 0, furthest: 0 })
    }

    fn is_partly_read(&self) -> bool {
        self.furthest < self.size
    }
}

impl Read for File {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        let count = self.reader.read(bytes)?;
        self.position += count as u64;
        self.furthest = self.furthest.max(self.position);
        Ok(count)
    }
}

impl Source for File {
    fn left(&self) -> u64 {
        self.size.saturating_sub(self.position)
    }
}
