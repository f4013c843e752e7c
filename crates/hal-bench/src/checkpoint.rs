//! Loading a sharded checkpoint that is in the system's file cache.

use std::fs::File;
use std::io::Write;
use std::path::Path;
use std::thread;

use anyhow::{Result, ensure};
use hal_weights::Weights;
use serde_json::json;

use crate::measure::{compare, take_turns, time};
use crate::python;
use crate::report::{Report, Target};
use crate::transfers::{AT_THE_BUS_SPEED, PINNED, PinnedCopy, random_bytes};
use crate::workload::Bench;

const WORK: &str = "load 8 GiB of safetensors";
const MIB: usize = 1 << 20;
const SHARDS: usize = 4;
const LAYERS_PER_SHARD: usize = 16;
/// The bytes of a layer's tensors: 128 MiB in all.
const LAYER: [usize; 9] = [
    8 << 10,
    8 << 10,
    12 * MIB,
    4 * MIB,
    4 * MIB,
    12 * MIB,
    32 * MIB,
    32 * MIB,
    32 * MIB - (16 << 10),
];
const TOTAL: usize = 8 << 30;

pub(crate) fn safetensors(bench: &Bench, report: &mut Report) -> Result<()> {
    let folder = tempfile::tempdir()?;
    let random = random_bytes(33 * MIB);
    let write = |shard| write_shard(folder.path(), shard, &random);
    thread::scope(|scope| {
        let writers: Vec<_> = (0..SHARDS).map(|shard| scope.spawn(move || write(shard))).collect();
        writers.into_iter().try_for_each(|writer| writer.join().expect("a writer does not panic"))
    })?;

    let load = || Weights::open(&folder)?.load(&bench.device);
    let buffers = load()?;
    for (name, contents) in (0..SHARDS).flat_map(|shard| tensors(shard, &random)).step_by(7) {
        ensure!(buffers[&name].download::<u8>()? == contents, "tensor {name} is wrong");
    }
    drop(buffers);

    let mut ours = || time(|| Ok(load().map(drop)?));
    let pinned = PinnedCopy::new(bench)?;
    let [our_time, pinned] = compare(3, [&mut ours, &mut || pinned.time(TOTAL)])?;
    report.row(WORK, our_time, PINNED, pinned, AT_THE_BUS_SPEED);
    if python::has(&["torch", "safetensors"], WORK) {
        let mut theirs = || python::ask(&format!("checkpoint {}", folder.path().display()));
        let [ours, theirs] = take_turns(3, &mut [&mut ours, &mut theirs])?;
        report.row(WORK, ours, "Python's safetensors", theirs, Target::None);
    }
    Ok(bench.device.trim()?)
}

/// The names and contents of a shard's tensors, each of which starts elsewhere in `random`.
fn tensors(shard: usize, random: &[u8]) -> impl Iterator<Item = (String, &[u8])> {
    let count = LAYERS_PER_SHARD * LAYER.len();
    (shard * count..(shard + 1) * count)
        .map(|index| (format!("tensor.{index}"), &random[index..][..LAYER[index % LAYER.len()]]))
}

fn write_shard(folder: &Path, shard: usize, random: &[u8]) -> Result<()> {
    let mut end = 0;
    let index = serde_json::Value::from_iter(tensors(shard, random).map(|(name, contents)| {
        let offsets = [end, end + contents.len()];
        end += contents.len();
        (name, json!({ "dtype": "BF16", "shape": [contents.len() / 2], "data_offsets": offsets }))
    }));
    let mut index = index.to_string().into_bytes();
    index.resize(index.len().next_multiple_of(8), b' ');

    let name = format!("model-{:05}-of-{SHARDS:05}.safetensors", shard + 1);
    let mut file = File::create(folder.join(name))?;
    file.write_all(&(index.len() as u64).to_le_bytes())?;
    file.write_all(&index)?;
    Ok(tensors(shard, random).try_for_each(|(_, contents)| file.write_all(contents))?)
}
