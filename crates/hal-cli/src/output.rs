//! The destinations of `--output`, in `iree-run-module`'s syntax.

use std::collections::btree_map::{BTreeMap, Entry};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use anyhow::{Context, Result, bail};

use crate::array::npy;
use crate::draft::Draft;
use crate::interrupt;
use crate::stored::Stored;

/// Where one result goes.
#[derive(Clone, Debug)]
pub(crate) enum Output {
    Discard,
    Print,
    Replace(PathBuf),
    Append(PathBuf),
}

impl FromStr for Output {
    type Err = anyhow::Error;

    fn from_str(spec: &str) -> Result<Self> {
        Ok(match spec.split_at_checked(1) {
            _ if spec.is_empty() => Self::Discard,
            Some(("-", "")) => Self::Print,
            Some(("@", path)) => Self::Replace(path.into()),
            Some(("+", path)) => Self::Append(path.into()),
            _ => bail!("expected @FILE to write, +FILE to append, - to print, or nothing"),
        })
    }
}

/// Sends each array to its output, printing at most `limit` elements of each.
///
/// The files come first, so that they are written even if nobody reads what is printed.
pub(crate) fn deliver(arrays: &[(&Output, &Stored)], limit: usize) -> Result<()> {
    write_files(arrays)?;
    let mut printed = arrays.iter().filter(|(output, _)| matches!(output, Output::Print));
    printed.try_for_each(|(_, array)| array.print("", limit))
}

/// No file changes unless all could be written.
fn write_files(arrays: &[(&Output, &Stored)]) -> Result<()> {
    let _uninterrupted = interrupt::defer();
    let failure = |path: &Path| format!("cannot write {}", path.display());
    let mut drafts = BTreeMap::new();
    for &(output, array) in arrays {
        let (Output::Replace(path) | Output::Append(path)) = output else { continue };
        let mut write = || {
            // `f.npy` and `./f.npy` are one file.
            let draft = match (drafts.entry(Draft::destination(path)?), output) {
                (Entry::Occupied(draft), Output::Append(_)) => draft.into_mut(),
                (entry, Output::Append(_)) => entry.insert_entry(Draft::append(path)?).into_mut(),
                (entry, _) => entry.insert_entry(Draft::replace(path)?).into_mut(),
            };
            write_array(draft, path, array)
        };
        write().with_context(|| failure(path))?;
    }
    drafts.into_iter().try_for_each(|(path, draft)| draft.commit().with_context(|| failure(&path)))
}

/// A `.npy` file gets the array's shape and type too, and any other only its bytes.
fn write_array(draft: &Draft, path: &Path, array: &Stored) -> Result<()> {
    let mut file = draft.file();
    if npy::has_extension(path) {
        file.write_all(&npy::header(array.ty())?)?;
    }
    array.pieces().try_for_each(|piece| Ok(file.write_all(&piece?)?))
}
