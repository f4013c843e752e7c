//! What the name of a file says about it.

use std::path::{Path, PathBuf};

pub(super) fn has_extension(path: &Path, extensions: &[&str]) -> bool {
    path.extension().is_some_and(|it| extensions.iter().any(|known| it.eq_ignore_ascii_case(known)))
}

/// If `name` is that of an index, the name that the same checkpoint has as a single file.
///
/// The index of the variant `model.fp16.safetensors` is `model.safetensors.index.fp16.json`. Older
/// versions of diffusers called it `model.safetensors.fp16.index.json`.
pub(super) fn unsharded_name_of_index(name: &str) -> Option<String> {
    let (stem, rest) = name.strip_suffix(".json")?.rsplit_once(".safetensors")?;
    let variant = rest.strip_prefix(".index").or_else(|| rest.strip_suffix(".index"))?;
    (variant.is_empty() || variant.starts_with('.')).then(|| format!("{stem}{variant}.safetensors"))
}

/// A file that is named like `model-00002-of-00004.safetensors`.
pub(super) struct Shard {
    path: PathBuf,
    prefix: String,
    pub(super) number: u64,
    pub(super) count: u64,
    /// How many digits the number is padded to.
    width: usize,
    /// The count, as it is written.
    count_text: String,
    /// Such as `.safetensors`, or `.fp16.safetensors`.
    suffix: String,
}

impl Shard {
    pub(super) fn parse(path: &Path) -> Option<Self> {
        let (before, after) = path.file_name()?.to_str()?.rsplit_once("-of-")?;
        let (prefix, number) = before.rsplit_once('-')?;
        let (count, suffix) = after.split_at(after.find('.')?);
        let shard = Self {
            path: path.to_owned(),
            prefix: prefix.to_owned(),
            number: number.parse().ok()?,
            count: count.parse().ok()?,
            width: number.len(),
            count_text: count.to_owned(),
            suffix: suffix.to_owned(),
        };
        (shard.number <= shard.count).then_some(shard)
    }

    /// The name that the same checkpoint has as a single file.
    pub(super) fn unsharded_name(&self) -> String {
        format!("{}{}", self.prefix.trim_end_matches(&self.suffix), self.suffix)
    }

    /// The paths of all the shards, in order.
    pub(super) fn all(&self) -> impl Iterator<Item = PathBuf> {
        let Self { path, prefix, count_text, suffix, .. } = self;
        let sibling = move |number: u64, width: usize| {
            path.with_file_name(format!("{prefix}-{number:0width$}-of-{count_text}{suffix}"))
        };
        // A number such as 10 does not show whether the lower ones are padded.
        let is_unpadded = sibling(self.number, 0) == *path && sibling(1, 0).exists();
        let width = if is_unpadded { 0 } else { self.width };
        // Some publishers count from 0, up to either the count or the number before it.
        let first = u64::from(!sibling(0, width).exists());
        let ends_early = first == 0 && !sibling(self.count, width).exists();
        (first..=self.count.saturating_sub(ends_early.into())).map(move |it| sibling(it, width))
    }
}
