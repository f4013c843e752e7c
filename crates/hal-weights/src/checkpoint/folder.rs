//! Opens a folder's checkpoint, or says what in the folder does open.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use hal_core::{Error, ErrorKind, Result, error};

use super::candidate::{Candidate, Form, best, find_candidates, visible_entries};
use super::name::{Shard, has_extension};
use super::{in_file, index};
use crate::format::{Listing, foreign};
use crate::json;
use crate::limits::{Budget, MAX_FIELD_SIZE};
use crate::source::Access;

const CONFIG: &str = "config.json";
/// The most files or folders that are opened in order to suggest them in an error.
const MAX_SUGGESTIONS: usize = 16;
/// Enough to reach `snapshots/<commit>` in Hugging Face's cache.
const SUBFOLDER_DEPTH: usize = 2;

pub(super) fn list(folder: &Path, access: Access) -> Result<Listing> {
    let candidates = find_candidates(folder).map_err(in_file(folder))?;
    open(folder, &candidates, access).map_err(|error| {
        let mut paths = Vec::new();
        if candidates.is_empty() || is_pipeline(folder) {
            paths = subfolders_with_checkpoints(folder, SUBFOLDER_DEPTH);
        }
        paths.extend(candidates.into_iter().map(|candidate| candidate.path));
        suggest(error, folder, &paths)
    })
}

fn open(folder: &Path, candidates: &[Candidate], access: Access) -> Result<Listing> {
    let refuse = |error| Err(in_file(folder)(error));
    if is_pipeline(folder) {
        return refuse(error!(InvalidArgument, "it is a diffusers pipeline of several models"));
    }
    if let Some(name) = name_in_config(folder).map_err(in_file(&folder.join(CONFIG)))? {
        return super::list_file(&folder.join(name), access);
    }
    let best = best(candidates);
    if let [only] = best[..] {
        return only.open(access);
    }
    let Some(first) = best.first() else { return Err(explain_no_checkpoint(folder)) };
    // transformers takes the single file and diffusers the shards, and either may be the newer. So
    // the single file is taken only if the shards are incomplete.
    let (singles, sharded): (Vec<&Candidate>, _) =
        best.iter().partition(|it| it.form == Form::Single);
    if let [single] = singles[..]
        && best.iter().all(|it| it.name == first.name)
        && sharded.iter().all(|it| it.open(Access::Read).is_err())
    {
        return single.open(access);
    }
    let names = list_names(folder, best.iter().map(|it| &it.path));
    let advice = match best.iter().any(|it| it.form == Form::Shards) {
        true => "Move the one that you want to a folder of its own",
        false => "Name the one that you want",
    };
    refuse(error!(InvalidArgument, "it has several checkpoints: {names}. {advice}"))
}

/// The file that the configuration tells transformers to open instead of its default.
fn name_in_config(folder: &Path) -> Result<Option<PathBuf>> {
    let Ok(config) = index::read_json(&folder.join(CONFIG)) else { return Ok(None) };
    let mut name = None;
    // Errors are ignored, because Python writes `Infinity`, which is not valid JSON.
    _ = json::for_each_entry(&config, &mut Budget::new(), |key, value, _| {
        if key == "transformers_weights" && value.len() as u64 <= MAX_FIELD_SIZE {
            name = json::parse::<PathBuf>(value).ok();
        }
        Ok(())
    });
    name.map(|name| index::check_inside(&name).map(|()| name)).transpose()
}

fn is_pipeline(folder: &Path) -> bool {
    folder.join("model_index.json").exists()
}

fn explain_no_checkpoint(folder: &Path) -> Error {
    let none = "it has no .safetensors, .gguf or .irpa file";
    let entries = visible_entries(folder).unwrap_or_default();
    let others = entries.iter().filter(|it| has_extension(it, foreign::EXTENSIONS));
    // The largest is the model. Beside it may be `training_args.bin`.
    let largest = others.max_by_key(|it| it.metadata().map_or(0, |it| it.len()));
    match largest.and_then(|path| super::list_file(path, Access::Read).err()) {
        Some(cause) => cause.context(none).with_kind(ErrorKind::NotFound),
        None => error!(NotFound, "{none}"),
    }
    .context(folder.display())
}

fn subfolders_with_checkpoints(folder: &Path, depth: usize) -> Vec<PathBuf> {
    let entries =
        if depth > 0 { visible_entries(folder).unwrap_or_default() } else { BTreeSet::new() };
    let subfolders = entries.into_iter().filter(|it| it.is_dir()).take(4 * MAX_SUGGESTIONS);
    let search = |subfolder: PathBuf| match find_candidates(&subfolder) {
        Ok(found) if !found.is_empty() && !is_pipeline(&subfolder) => vec![subfolder],
        _ => subfolders_with_checkpoints(&subfolder, depth - 1),
    };
    subfolders.flat_map(search).collect()
}

/// Adds to `error` those of `paths` that do open.
fn suggest(error: Error, folder: &Path, paths: &[PathBuf]) -> Error {
    let mut loadable = Vec::new();
    for path in paths.iter().take(MAX_SUGGESTIONS) {
        let inside =
            if path.is_dir() { find_candidates(path).unwrap_or_default() } else { Vec::new() };
        if path.is_dir() && open(path, &inside, Access::Read).is_ok() {
            loadable.push(path.clone());
            continue;
        }
        let files =
            inside.into_iter().map(|it| it.path).chain(path.is_file().then(|| path.clone()));
        // A safetensors shard opens too, but as only a part of its checkpoint.
        let is_whole = |it: &PathBuf| Shard::parse(it).is_none() || has_extension(it, &["gguf"]);
        let opens = |it: &PathBuf| super::list_file(it, Access::Read).is_ok();
        loadable.extend(files.take(MAX_SUGGESTIONS).filter(is_whole).filter(opens));
    }
    let advice = match loadable.len() {
        0 => return error,
        1 => "This opens",
        _ => "These open",
    };
    Error::new(error.kind(), format!("{error}. {advice}: {}", list_names(folder, &loadable)))
}

fn list_names<'a>(folder: &Path, paths: impl IntoIterator<Item = &'a PathBuf>) -> String {
    let mut names =
        paths.into_iter().map(|it| format!("{:?}", it.strip_prefix(folder).unwrap_or(it)));
    let shown: Vec<_> = names.by_ref().take(MAX_SUGGESTIONS).collect();
    shown.join(", ") + if names.next().is_some() { " and more" } else { "" }
}
