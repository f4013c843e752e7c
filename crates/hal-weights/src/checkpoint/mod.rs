//! From the path that a user gives to the files of its checkpoint.

mod candidate;
mod folder;
mod index;
mod name;

use std::collections::BTreeMap;
use std::io::Read;
use std::path::Path;

use hal_core::{Error, Result, ensure, error};

use self::name::{Shard, has_extension};
use crate::format::{self, Listing};
use crate::limits::Budget;
use crate::metadata::Metadata;
use crate::source::{Access, Source};
use crate::{Format, Value, file};

/// How many of a checkpoint's files stay open. A process may usually have 1,024 in all.
const MAX_OPEN_FILES: usize = 64;

/// Lists the weights at `path`. An error names the file that it is about.
pub(crate) fn list(path: &Path, access: Access) -> Result<Listing> {
    if path.is_dir() { folder::list(path, access) } else { list_file(path, access) }
}

/// Lists a file of weights or an index, with the other files that it stands for.
fn list_file(path: &Path, access: Access) -> Result<Listing> {
    let mut opener = Opener::new(access);
    if has_extension(path, &["json"]) && !holds_weights(path) {
        return index::list(path, &mut opener).map_err(in_file(path));
    }
    let listing = opener.file(path)?;
    // A part of a split GGUF means the whole model. A safetensors shard means itself, as in Python.
    let is_split = listing.format == Format::Gguf
        && listing.metadata.get(SPLIT_COUNT).and_then(Value::as_u64).is_none_or(|count| count > 1);
    match Shard::parse(path) {
        Some(shard) if is_split => {
            drop(listing);
            Opener::new(access).shards(&shard)
        }
        _ => Ok(listing),
    }
}

/// Opens the files of one checkpoint, which share its limits.
struct Opener {
    access: Access,
    budget: Budget,
    files: usize,
}

impl Opener {
    fn new(access: Access) -> Self {
        Self { access, budget: Budget::new(), files: 0 }
    }

    fn file(&mut self, path: &Path) -> Result<Listing> {
        let mut list = || {
            let source = Source::open(path, self.access)?;
            let listing = format::list(&source, &mut self.budget)?;
            self.files += 1;
            if let Some(file) = source.file().filter(|_| self.files > MAX_OPEN_FILES) {
                file.close();
            }
            check_split_name(path, &listing).map(|()| listing)
        };
        list().map_err(in_file(path))
    }

    /// Opens all the files that are numbered like `shard`.
    fn shards(&mut self, shard: &Shard) -> Result<Listing> {
        let mut totals = Vec::new();
        let listing = join(shard.all().map(|path| {
            let listing = self.file(&path)?;
            totals.extend(split_number(&listing, SPLIT_TENSORS).map(|total| (total, path)));
            Ok(listing)
        }))?;
        let found = listing.tensors.len() as u64;
        match totals.into_iter().find(|&(total, _)| total != found) {
            Some((total, path)) => Err(in_file(&path)(error!(
                InvalidArgument,
                "it says that the model has {total} tensors, but the parts hold {found}. They may \
                 be from different uploads: download all of them again"
            ))),
            None => Ok(listing),
        }
    }
}

/// Keys in each part of a split GGUF. A file that was merged from parts has a count of 0.
const SPLIT_COUNT: &str = "split.count";
const SPLIT_INDEX: &str = "split.no";
const SPLIT_TENSORS: &str = "split.tensors.count";

fn split_number(listing: &Listing, key: &str) -> Option<u64> {
    listing.metadata.get(key).filter(|_| listing.format == Format::Gguf)?.as_u64()
}

/// The other parts are found by name, so a renamed one would be taken for the whole model.
fn check_split_name(path: &Path, listing: &Listing) -> Result<()> {
    let Some(count @ 2..) = split_number(listing, SPLIT_COUNT) else { return Ok(()) };
    let number = split_number(listing, SPLIT_INDEX).unwrap_or(0).saturating_add(1);
    ensure!(
        Shard::parse(path).is_some_and(|it| (it.number, it.count) == (number, count))
            && has_extension(path, &["gguf"]),
        InvalidArgument,
        "it is part {number} of {count}, so its name must end in -{number:05}-of-{count:05}.gguf"
    );
    Ok(())
}

/// Joins the listings of shards. No two may have the same tensor. For metadata, the first wins.
fn join(shards: impl Iterator<Item = Result<Listing>>) -> Result<Listing> {
    let mut format = None;
    let mut tensors = BTreeMap::new();
    let mut metadata = Metadata::new();
    for shard in shards {
        let shard = shard?;
        format.get_or_insert(shard.format);
        for (key, value) in shard.metadata {
            metadata.entry(key).or_insert(value);
        }
        for tensor in shard.tensors {
            if let Some(first) = tensors.insert(tensor.name.clone(), tensor.clone()) {
                let other = first.path().unwrap_or(Path::new("")).display();
                return Err(tensor.locate(error!(InvalidArgument, "it is also in {other}")));
            }
        }
    }
    let format = format.ok_or_else(|| error!(InvalidArgument, "it names no tensors"))?;
    Ok(Listing { format, tensors: tensors.into_values().collect(), metadata })
}

/// Whether the file starts as weights do, which counts for more than its name.
fn holds_weights(path: &Path) -> bool {
    let mut start = Vec::new();
    let is_read =
        file::open_regular(path).is_ok_and(|it| it.take(16).read_to_end(&mut start).is_ok());
    is_read && Format::detect(&start).is_some()
}

/// Names a file in an error.
fn in_file(path: &Path) -> impl FnOnce(Error) -> Error {
    move |error| error.context(path.display())
}
