//! From the path that a user gives to the files that it stands for.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Component, Path, PathBuf};

use hal_core::{Error, Result, ensure, error};
use serde::Deserialize;

use crate::format::{self, Listing, Part};
use crate::source::{Access, Source};
use crate::tensor::name_tensor;

const INDEX_SUFFIX: &str = ".safetensors.index.json";
/// The index of a model with 140,000 tensors has 13 MB.
const MAX_INDEX_SIZE: u64 = 256 << 20;
const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();

/// Lists the weights at `path`. An error names the file that it is about.
pub(crate) fn list(path: &Path, access: Access) -> Result<Listing> {
    if path.is_dir() {
        let path = path.join(find_in_folder(path).map_err(name_file(path))?);
        return match Shard::parse(&path) {
            Some(shard) => list_shards(&shard, access),
            None => list(&path, access),
        };
    }
    match Shard::parse(path) {
        // As in llama.cpp. A shard of safetensors stands for itself, as it does in Python.
        Some(shard) if shard.number == 1 && has_extension(path, &["gguf"]) => {
            list_shards(&shard, access)
        }
        _ if has_extension(path, &["json"]) && !holds_weights(path) => {
            list_index(path, access).map_err(name_file(path))
        }
        _ => list_file(path, access),
    }
}

fn list_file(path: &Path, access: Access) -> Result<Listing> {
    let list = || {
        let listing = format::list(&Source::open(path, access)?)?;
        listing.part.map_or(Ok(()), |part| check_name(path, part))?;
        Ok(listing)
    };
    list().map_err(name_file(path))
}

/// The other parts are found by name alone, so a renamed one would pass for the whole model.
fn check_name(path: &Path, Part { number, count }: Part) -> Result<()> {
    let named = Shard::parse(path).is_some_and(|it| (it.number, it.count) == (number, count));
    ensure!(
        named && has_extension(path, &["gguf"]),
        InvalidArgument,
        "it is part {number} of {count}, so its name must end in -{number:05}-of-{count:05}.gguf"
    );
    Ok(())
}

/// The name of the one checkpoint in `folder`: its index, its only file or its first shard.
fn find_in_folder(folder: &Path) -> Result<PathBuf> {
    let mut indexes = BTreeSet::new();
    let mut others = BTreeMap::<_, Vec<_>>::new();
    for entry in fs::read_dir(folder)? {
        let entry = entry?;
        let name = PathBuf::from(entry.file_name());
        let text = name.to_string_lossy().to_lowercase();
        // Archives from macOS have a hidden `._name` beside each file.
        if text.starts_with('.') || entry.path().is_dir() {
            continue;
        }
        if text.ends_with(INDEX_SUFFIX) {
            indexes.insert(name);
        } else if has_extension(&name, &["safetensors", "gguf", "irpa"]) {
            let first = Shard::parse(&name).map(|it| Shard { number_width: 0, ..it }.sibling(1));
            others.entry(first.unwrap_or_else(|| name.clone())).or_default().push(name);
        }
    }
    // Only the lowest number shows whether they are padded.
    let number = |name: &PathBuf| Shard::parse(name).map(|shard| shard.number);
    let others = others.into_values().filter_map(|names| names.into_iter().min_by_key(number));
    let mut found = if indexes.is_empty() { others.collect() } else { indexes };
    ensure!(found.len() < 2, InvalidArgument, "it has several checkpoints; name one of {found:?}");
    found.pop_first().ok_or_else(|| error!(NotFound, "it has no .safetensors, .gguf or .irpa file"))
}

/// Follows Hugging Face's index, which says in what file each tensor is.
fn list_index(path: &Path, access: Access) -> Result<Listing> {
    #[derive(Deserialize)]
    struct Index {
        weight_map: BTreeMap<String, PathBuf>,
    }
    let source = Source::open(path, Access::Read)?;
    let size = source.len()?;
    ensure!(size <= MAX_INDEX_SIZE, OutOfRange, "an index has at most {MAX_INDEX_SIZE} bytes");
    let text = source.read(0, size)?;
    let Index { weight_map } =
        serde_json::from_slice(text.strip_prefix(BYTE_ORDER_MARK).unwrap_or(&text))
            .map_err(|cause| error!(InvalidArgument, "not the index of a checkpoint: {cause}"))?;

    let mut names_by_shard = BTreeMap::<&Path, Vec<&str>>::new();
    for (name, shard) in &weight_map {
        names_by_shard.entry(shard).or_default().push(name);
    }
    let listings = names_by_shard.into_iter().map(|(shard, names)| {
        let mut listing = list_named_shard(path, shard, access, &names)?;
        // A shard may hold more than the index says. Where two have a tensor, the index decides.
        listing.tensors.retain(|it| weight_map.get(it.name()).is_none_or(|home| home == shard));
        Ok(listing)
    });
    join(listings)
}

/// Lists `shard`, in which the index at `index` says that the tensors called `names` are.
fn list_named_shard(index: &Path, shard: &Path, access: Access, names: &[&str]) -> Result<Listing> {
    let is_inside = |part| matches!(part, Component::Normal(_) | Component::CurDir);
    if !shard.components().all(is_inside) {
        let outside = error!(InvalidArgument, "its shard {shard:?} is outside the folder");
        return Err(name_tensor(names[0])(outside));
    }
    let path = index.parent().unwrap_or(index).join(shard);
    if !path.exists() {
        return Err(name_tensor(names[0])(error!(NotFound, "its shard {shard:?} is missing")));
    }
    let listing = list_file(&path, access)?;
    let present: BTreeSet<_> = listing.tensors.iter().map(|tensor| tensor.name()).collect();
    match names.iter().find(|name| !present.contains(*name)) {
        Some(name) => Err(name_tensor(name)(error!(NotFound, "it is not in its shard {shard:?}"))),
        None => Ok(listing),
    }
}

fn list_shards(shard: &Shard, access: Access) -> Result<Listing> {
    join((1..=shard.count).map(|number| list_file(&shard.sibling(number), access)))
}

/// Joins the listings of shards, of which no two may have a tensor of the same name.
fn join(shards: impl Iterator<Item = Result<Listing>>) -> Result<Listing> {
    let mut format = None;
    let mut tensors = BTreeMap::new();
    for shard in shards {
        let shard = shard?;
        format.get_or_insert(shard.format);
        for tensor in shard.tensors {
            if let Some(first) = tensors.insert(tensor.name().to_owned(), tensor.clone()) {
                let other = first.path().unwrap_or(Path::new("")).display();
                return Err(tensor.blame(error!(InvalidArgument, "it is also in {other}")));
            }
        }
    }
    let format = format.ok_or_else(|| error!(InvalidArgument, "it names no tensors"))?;
    Ok(Listing { format, tensors: tensors.into_values().collect(), part: None })
}

/// A file that is named like `model-00002-of-00004.safetensors`.
struct Shard {
    path: PathBuf,
    prefix: String,
    number: u32,
    count: u32,
    /// How many digits the number and the count are written with. They may differ.
    number_width: usize,
    count_width: usize,
    extension: String,
}

impl Shard {
    fn parse(path: &Path) -> Option<Self> {
        let (rest, count) = path.file_stem()?.to_str()?.rsplit_once("-of-")?;
        let (prefix, number) = rest.rsplit_once('-')?;
        let shard = Self {
            path: path.to_owned(),
            prefix: prefix.to_owned(),
            number: number.parse().ok()?,
            count: count.parse().ok()?,
            number_width: number.len(),
            count_width: count.len(),
            extension: path.extension()?.to_str()?.to_owned(),
        };
        (1..=shard.count).contains(&shard.number).then_some(shard)
    }

    fn sibling(&self, number: u32) -> PathBuf {
        let Self { path, prefix, count, number_width, count_width, extension, .. } = self;
        path.with_file_name(format!(
            "{prefix}-{number:0number_width$}-of-{count:0count_width$}.{extension}"
        ))
    }
}

fn has_extension(path: &Path, extensions: &[&str]) -> bool {
    path.extension().is_some_and(|it| extensions.iter().any(|known| it.eq_ignore_ascii_case(known)))
}

/// Whether the file starts as weights do, which counts for more than its name.
fn holds_weights(path: &Path) -> bool {
    let start = Source::open(path, Access::Read).and_then(|source| source.read(0, 9));
    start.is_ok_and(|start| crate::Format::detect(&start).is_some())
}

fn name_file(path: &Path) -> impl FnOnce(Error) -> Error {
    move |error| error.context(path.display())
}
