//! The checkpoints in a folder, and which of them the tools that write such folders prefer.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use hal_core::Result;

use super::Opener;
use super::index::{Index, check_inside};
use super::name::{Shard, has_extension, unsharded_name_of_index};
use crate::format::Listing;
use crate::limits::Budget;
use crate::source::Access;

/// What transformers and diffusers call their weights.
const DEFAULT_STEMS: [&str; 2] = ["model", "diffusion_pytorch_model"];

/// One checkpoint in a folder.
pub(super) struct Candidate {
    /// Its index, its only file or its first shard.
    pub(super) path: PathBuf,
    /// The name that it has or would have as a single file, in lower case.
    pub(super) name: String,
    pub(super) form: Form,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Form {
    Single,
    Index,
    /// An index with none of its shards. transformers leaves one when it saves again as one file.
    StaleIndex,
    /// Numbered shards with no index.
    Shards,
}

/// Which checkpoint a folder means, best first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Rank {
    /// What transformers and diffusers open.
    Default,
    /// What Mistral's tools open.
    Consolidated,
    /// A variant such as `model.fp16.safetensors`, or an index of any other name.
    Variant,
    Other,
    /// What llama.cpp keeps beside a model: a vision projector or an importance matrix.
    Accessory,
}

/// The candidates of the best rank, and any that could be meant instead of them.
pub(super) fn best(candidates: &[Candidate]) -> Vec<&Candidate> {
    // A lone file of an unknown name may be an adapter or an optimizer's state, not the model.
    let may_be_side_file = |it: &Candidate| {
        it.form == Form::Single && it.rank() == Rank::Other && it.name.ends_with(".safetensors")
    };
    let has_model =
        candidates.iter().any(|it| it.form != Form::StaleIndex && !may_be_side_file(it));
    let current = || candidates.iter().filter(|it| !(has_model && it.form == Form::StaleIndex));
    let top = current().map(Candidate::rank).min();
    let names: BTreeSet<_> =
        current().filter(|it| Some(it.rank()) == top).map(|it| &it.name).collect();
    // The default precision without its index is no worse than a variant.
    let rivals_variant = |it: &Candidate| {
        top == Some(Rank::Variant)
            && it
                .name
                .strip_suffix(".safetensors")
                .is_some_and(|stem| DEFAULT_STEMS.contains(&stem))
    };
    current().filter(|it| names.contains(&it.name) || rivals_variant(it)).collect()
}

impl Candidate {
    fn rank(&self) -> Rank {
        let stem = self.name.strip_suffix(".safetensors").filter(|_| self.form != Form::Shards);
        match stem.map(|stem| stem.split_once('.').unwrap_or((stem, ""))) {
            Some((stem, "")) if DEFAULT_STEMS.contains(&stem) => Rank::Default,
            Some(("consolidated", "")) => Rank::Consolidated,
            Some((stem, _)) if DEFAULT_STEMS.contains(&stem) => Rank::Variant,
            _ if matches!(self.form, Form::Index | Form::StaleIndex) => Rank::Variant,
            _ if self.name.contains("mmproj") || self.name == "imatrix.gguf" => Rank::Accessory,
            _ => Rank::Other,
        }
    }

    pub(super) fn open(&self, access: Access) -> Result<Listing> {
        match Shard::parse(&self.path) {
            Some(shard) if self.form == Form::Shards && !has_extension(&self.path, &["gguf"]) => {
                Opener::new(access).shards(&shard)
            }
            _ => super::list_file(&self.path, access),
        }
    }
}

/// The checkpoints in `folder`, judged by the names of its files and what its indexes list.
pub(super) fn find_candidates(folder: &Path) -> Result<Vec<Candidate>> {
    let files: Vec<_> = visible_entries(folder)?.into_iter().filter(|it| !it.is_dir()).collect();
    let mut candidates = Vec::new();
    let mut indexed = BTreeSet::new();
    for path in &files {
        let Some(name) = unsharded_name_of_index(&lowercase_name(path)) else { continue };
        // If a damaged index is chosen, opening it says what is wrong.
        let weight_map = Index::read(path, &mut Budget::new()).map(|it| it.weight_map);
        let shards: BTreeSet<_> = weight_map.unwrap_or_default().into_values().collect();
        // Some tools write an index for a single file. transformers reads only the file.
        if shards.iter().eq([&name]) && folder.join(&name).exists() {
            continue;
        }
        let present: Vec<_> =
            shards.iter().map(|it| folder.join(it)).filter(|it| it.exists()).collect();
        let is_valid =
            !shards.is_empty() && shards.iter().all(|it| check_inside(it.as_ref()).is_ok());
        let form = if is_valid && present.is_empty() { Form::StaleIndex } else { Form::Index };
        indexed.extend(present);
        candidates.push(Candidate { path: path.clone(), name, form });
    }

    let mut shard_sets = BTreeSet::new();
    for path in files.into_iter().filter(|it| has_extension(it, &["safetensors", "gguf", "irpa"])) {
        let (name, form) = match Shard::parse(&path) {
            _ if indexed.contains(&path) => continue,
            None => (lowercase_name(&path), Form::Single),
            Some(shard) => {
                let name = shard.unsharded_name().to_lowercase();
                // An index is written at every save, so shards that it leaves out are older.
                let has_index =
                    || candidates.iter().any(|it| it.form == Form::Index && it.name == name);
                if !shard_sets.insert((name.clone(), shard.count)) || has_index() {
                    continue;
                }
                (name, Form::Shards)
            }
        };
        candidates.push(Candidate { path, name, form });
    }
    Ok(candidates)
}

/// In order, and without hidden ones: archives from macOS have a `._name` beside each file.
pub(super) fn visible_entries(folder: &Path) -> Result<BTreeSet<PathBuf>> {
    let mut paths =
        fs::read_dir(folder)?.map(|it| Ok(it?.path())).collect::<Result<BTreeSet<_>>>()?;
    paths.retain(|path| !lowercase_name(path).starts_with('.'));
    Ok(paths)
}

fn lowercase_name(path: &Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().to_lowercase()
}
