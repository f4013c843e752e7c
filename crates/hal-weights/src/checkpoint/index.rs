//! Hugging Face's `model.safetensors.index.json`, which says which shard holds each tensor.

use std::collections::{BTreeMap, BTreeSet};
use std::io::Read;
use std::path::{Component, Path, PathBuf};

use hal_core::{Result, ensure, error};

use super::{Opener, join};
use crate::format::Listing;
use crate::limits::{Budget, MAX_FIELD_SIZE, MAX_JSON_SIZE, shorten};
use crate::metadata::{self, Metadata};
use crate::tensor::in_tensor;
use crate::{file, json};

pub(super) struct Index {
    /// From each tensor's name to its shard.
    pub(super) weight_map: BTreeMap<String, String>,
    metadata: Metadata,
}

impl Index {
    pub(super) fn read(path: &Path, budget: &mut Budget) -> Result<Self> {
        let (mut weight_map, mut metadata) = (None, Metadata::new());
        json::for_each_entry(&read_json(path)?, budget, |key, value, budget| {
            match &*key {
                "weight_map" => weight_map = Some(read_weight_map(value, budget)?),
                "metadata" => metadata = metadata::from_json(value, budget)?,
                _ => {}
            }
            Ok(())
        })?;
        let weight_map = weight_map.ok_or_else(|| {
            error!(InvalidArgument, "it has no weight_map, so it is not an index: open its folder")
        })?;
        Ok(Self { weight_map, metadata })
    }
}

/// The text of a JSON file, in UTF-8 or with a byte order mark.
pub(super) fn read_json(path: &Path) -> Result<String> {
    let mut file = file::open_regular(path)?;
    let size = file.metadata()?.len();
    ensure!(size <= MAX_JSON_SIZE, OutOfRange, "it has {size} bytes, over {MAX_JSON_SIZE}");
    let mut bytes = Vec::new();
    file.read_to_end(&mut bytes)?;
    let (text, encoding, is_malformed) = encoding_rs::UTF_8.decode(&bytes);
    let encoding = encoding.name();
    ensure!(!is_malformed && !text.contains('\0'), InvalidArgument, "it is not {encoding} text");
    Ok(text.into_owned())
}

fn read_weight_map(object: &str, budget: &mut Budget) -> Result<BTreeMap<String, String>> {
    let mut weight_map = BTreeMap::new();
    let read = json::for_each_entry(object, budget, |name, shard, budget| {
        let mut read_shard = || {
            let size = shard.len() as u64;
            ensure!(size <= MAX_FIELD_SIZE, OutOfRange, "its shard's name has {size} bytes");
            json::string(shard, budget)
        };
        let shard = read_shard().map_err(in_tensor(&name))?;
        weight_map.insert(name, shard);
        Ok(())
    });
    read.map(|()| weight_map).map_err(|cause| cause.context("weight_map"))
}

/// Opens every shard that the index at `path` names.
pub(super) fn list(path: &Path, opener: &mut Opener) -> Result<Listing> {
    let Index { weight_map, metadata } = Index::read(path, &mut opener.budget)?;
    let mut names_by_shard = BTreeMap::<&Path, Vec<&str>>::new();
    for (name, shard) in &weight_map {
        names_by_shard.entry(shard.as_ref()).or_default().push(name);
    }
    let mut listing = join(names_by_shard.iter().map(|(&shard, names)| {
        let mut listing = opener.file(&find_shard(path, shard).map_err(in_tensor(names[0]))?)?;
        // A shard may hold more than the index says. Where two have a tensor, the index decides.
        let is_here = |home: &String| Path::new(home) == shard;
        listing.tensors.retain(|tensor| weight_map.get(tensor.name()).is_none_or(is_here));
        Ok(listing)
    }))?;
    listing.metadata.extend(metadata);

    let tied = listing.tied_tensors();
    let present: BTreeSet<_> = listing.tensors.iter().chain(&tied).map(|it| it.name()).collect();
    match weight_map.iter().find(|(name, _)| !present.contains(name.as_str())) {
        Some((name, shard)) => {
            Err(in_tensor(name)(error!(NotFound, "it is not in its shard {shard:?}")))
        }
        None => Ok(listing),
    }
}

fn find_shard(index: &Path, shard: &Path) -> Result<PathBuf> {
    check_inside(shard)?;
    let path = index.parent().unwrap_or(index).join(shard);
    ensure!(
        path.exists(),
        NotFound,
        "its shard {:?} is missing",
        shorten(&shard.to_string_lossy())
    );
    Ok(path)
}

/// Fails if `path`, which a file in a folder names, leads out of that folder.
pub(super) fn check_inside(path: &Path) -> Result<()> {
    let is_inside =
        path.components().all(|it| matches!(it, Component::Normal(_) | Component::CurDir));
    ensure!(
        is_inside,
        InvalidArgument,
        "{:?} is outside the folder",
        shorten(&path.to_string_lossy())
    );
    Ok(())
}
