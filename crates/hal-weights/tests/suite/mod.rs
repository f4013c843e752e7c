//! The tests of loading, which run on every kind of device.

use std::fs::{self, File};
use std::path::PathBuf;
use std::process::ExitCode;

use hal_core::{Buffer, Device, ErrorKind, MemoryKind, Result, Semaphore};
use hal_weights::{Load, Weights};
use half::{bf16, f16};
use libtest_mimic::{Arguments, Trial};
use serde_json::json;
use tempfile::TempDir;

type Test = fn(&Device) -> Result<()>;

macro_rules! named {
    ($($test:ident),* $(,)?) => { [$((stringify!($test), $test as Test)),*] };
}

/// Runs each test on a device of its own, or ignores them all if none can be opened.
pub(crate) fn run(open: Option<impl Fn() -> Result<Device> + Copy + Send + 'static>) -> ExitCode {
    let tests = named![
        tensors_of_every_size_arrive_whole,
        parts_go_into_slices_of_one_buffer,
        splats_keep_their_phase,
        progress_rises_to_the_total,
        a_load_takes_its_place_in_order,
        a_wrong_target_is_refused_before_anything_is_written,
        a_file_cut_after_opening_is_an_error,
        a_file_rewritten_after_opening_is_an_error,
        a_file_that_is_renamed_or_removed_still_loads,
        overlapping_targets_are_refused,
        a_loaded_buffer_takes_no_other_type_or_shape,
        an_array_takes_only_tensors_of_its_type,
        tied_weights_share_a_buffer_and_reload_into_it,
        only_the_host_maps_and_writes_stay_private,
    ];
    let trials = tests.map(|(name, test)| {
        Trial::test(name, move || Ok(test(&open.ok_or("there is no device")?()?)?))
            .with_ignored_flag(open.is_none())
    });
    libtest_mimic::run(&Arguments::from_args(), trials.into()).exit_code()
}

/// A file of random tensors called `t0`, `t1` and so on, whose data starts at a multiple of 64.
struct Sample {
    path: PathBuf,
    tensors: Vec<Vec<u8>>,
    _folder: TempDir,
}

impl Sample {
    fn new(sizes: &[usize]) -> Result<Self> {
        let mut random = fastrand::Rng::with_seed(1);
        let mut index = serde_json::Map::new();
        let mut tensors = Vec::new();
        let mut end = 0;
        for (number, &size) in sizes.iter().enumerate() {
            let entry = json!({"dtype": "U8", "shape": [size], "data_offsets": [end, end + size]});
            index.insert(format!("t{number}"), entry);
            let mut bytes = vec![0; size];
            random.fill(&mut bytes);
            tensors.push(bytes);
            end += size;
        }
        let mut index = serde_json::to_vec(&index).unwrap();
        index.resize((index.len() + 8).next_multiple_of(64) - 8, b' ');
        let folder = TempDir::new()?;
        let path = folder.path().join("w.safetensors");
        fs::write(&path, [&index.len().to_le_bytes()[..], &index, &tensors.concat()].concat())?;
        Ok(Self { path, tensors, _folder: folder })
    }
}

fn poisoned(device: &Device, len: usize) -> Result<Buffer> {
    device.upload(&vec![0xeeu8; len])
}

fn is_poisoned(buffer: &Buffer) -> Result<bool> {
    Ok(buffer.download::<u8>()?.iter().all(|&byte| byte == 0xee))
}

fn tensors_of_every_size_arrive_whole(device: &Device) -> Result<()> {
    let mut sizes = vec![0, 1, (4 << 20) - 1, 4 << 20, 0, (9 << 20) + 3];
    sizes.extend((0..300).map(|number| number * 97));
    let sample = Sample::new(&sizes)?;
    let buffers = Weights::open(&sample.path)?.load(device)?;
    assert_eq!(buffers.len(), sizes.len());
    for (number, bytes) in sample.tensors.iter().enumerate() {
        assert!(buffers[&format!("t{number}")].download::<u8>()? == *bytes, "t{number}");
    }
    Ok(())
}

fn parts_go_into_slices_of_one_buffer(device: &Device) -> Result<()> {
    let sample = Sample::new(&[100, 7])?;
    let weights = Weights::open(&sample.path)?;
    let arena = poisoned(device, 20)?;
    let mut load = Load::new(&device.queue(1));
    load.add_into(weights.tensor("t1")?, &arena.slice(1..8)?)?;
    load.add_into(&weights.tensor("t0")?.part(90..100)?, &arena.slice(9..19)?)?;
    load.run(|_, _| {})?;
    let gap = &[0xee][..];
    let expected = [gap, &sample.tensors[1], gap, &sample.tensors[0][90..], gap].concat();
    assert_eq!(arena.download::<u8>()?, expected);
    Ok(())
}

fn splats_keep_their_phase(device: &Device) -> Result<()> {
    let weights = Weights::from_bytes(include_bytes!("../fixtures/model.irpa"))?;
    let mut load = Load::new(&device.queue(0));
    let buffer = load.add(&weights.tensor("splat")?.part(1..6)?)?;
    load.run(|_, _| {})?;
    assert_eq!(buffer.download::<u8>()?, [2, 1, 2, 1, 2]);
    Ok(())
}

fn progress_rises_to_the_total(device: &Device) -> Result<()> {
    let sample = Sample::new(&[5 << 20, 3])?;
    let mut load = Load::new(&device.queue(0));
    for tensor in Weights::open(&sample.path)?.tensors() {
        load.add(tensor)?;
    }
    let total = (5 << 20) + 3;
    let progress = load.progress();
    assert_eq!([progress.done(), progress.total()], [0, total]);
    let mut reports = Vec::new();
    load.run(|done, total| reports.push([done, total]))?;
    assert!(reports.is_sorted() && reports.last() == Some(&[total; 2]), "{reports:?}");
    Ok(())
}

fn a_load_takes_its_place_in_order(device: &Device) -> Result<()> {
    let sample = Sample::new(&[64])?;
    let [target, before, after] = [(); 3].map(|()| poisoned(device, 64).unwrap());
    let queue = device.queue(0);
    let gate = Semaphore::new();
    queue.copy(&target, &before).after(&gate.at(1)).send()?;
    let mut load = Load::new(&queue);
    load.add_into(Weights::open(&sample.path)?.tensor("t0")?, &target)?;
    load.submit().send()?;
    queue.copy(&target, &after).send()?;
    gate.signal(1)?;
    assert_eq!(after.download::<u8>()?, sample.tensors[0]);
    assert!(is_poisoned(&before)?);
    Ok(())
}

fn a_wrong_target_is_refused_before_anything_is_written(device: &Device) -> Result<()> {
    let sample = Sample::new(&[8, 8])?;
    let weights = Weights::open(&sample.path)?;
    let good = poisoned(device, 8)?;
    let mut load = Load::new(&device.queue(0));
    load.add_into(weights.tensor("t0")?, &good)?;
    for (target, cause) in [
        (device.allocate(9)?, "it has 8 bytes, but its target has 9"),
        (cpu_hal::open("cpu")?.allocate(8)?, "its target is on"),
    ] {
        let error = load.add_into(weights.tensor("t1")?, &target).unwrap_err().to_string();
        assert!(error.contains(&format!(r#"w.safetensors: tensor "t1": {cause}"#)), "{error}");
    }
    assert!(is_poisoned(&good)?);
    Ok(())
}

fn a_file_cut_after_opening_is_an_error(device: &Device) -> Result<()> {
    let sample = Sample::new(&[8, 9 << 20])?;
    let weights = Weights::open(&sample.path)?;
    let mut load = Load::new(&device.queue(0));
    load.add(weights.tensor("t1")?)?;
    File::options().write(true).open(&sample.path)?.set_len(5 << 20)?;
    for error in [load.run(|_, _| {}).unwrap_err(), weights.load(device).unwrap_err()] {
        assert_eq!(error.kind(), ErrorKind::OutOfRange);
        assert!(error.to_string().contains("the file is truncated"), "{error}");
    }
    assert_eq!(device.upload(&[7u8])?.download::<u8>()?, [7]);
    Ok(())
}

fn a_file_rewritten_after_opening_is_an_error(device: &Device) -> Result<()> {
    for keeps_its_time in [false, cfg!(unix)] {
        let sample = Sample::new(&[8, 8])?;
        let weights = Weights::open(&sample.path)?;
        let mut load = Load::new(&device.queue(0));
        load.add(weights.tensor("t1")?)?;

        let time = fs::metadata(&sample.path)?.modified()?;
        let mut contents = fs::read(&sample.path)?;
        *contents.last_mut().unwrap() ^= 1;
        fs::write(&sample.path, contents)?;
        if keeps_its_time {
            File::options().write(true).open(&sample.path)?.set_modified(time)?;
        }
        let read = weights.tensor("t0")?.read_into(&mut [0; 8]);
        for outcome in [load.run(|_, _| {}), weights.load(device).map(drop), read] {
            let error = outcome.unwrap_err().to_string();
            assert!(error.contains("w.safetensors") && error.contains("has changed"), "{error}");
        }
    }
    Ok(())
}

fn a_file_that_is_renamed_or_removed_still_loads(device: &Device) -> Result<()> {
    let sample = Sample::new(&[8])?;
    let weights = Weights::open(&sample.path)?;
    let renamed = sample.path.with_extension("old");
    fs::rename(&sample.path, &renamed)?;
    fs::write(&sample.path, "its successor")?;
    assert_eq!(weights.load(device)?["t0"].download::<u8>()?, sample.tensors[0]);
    fs::remove_file(renamed)?;
    assert_eq!(weights.load(device)?["t0"].download::<u8>()?, sample.tensors[0]);
    Ok(())
}

fn a_loaded_buffer_takes_no_other_type_or_shape(device: &Device) -> Result<()> {
    let open = |data_type: &str, shape: [usize; 2]| {
        let entry = json!({"dtype": data_type, "shape": shape, "data_offsets": [0, 4]});
        let header = json!({"w": entry}).to_string();
        Weights::from_bytes([&header.len().to_le_bytes(), header.as_bytes(), &[1; 4]].concat())
    };
    let buffers = open("BF16", [1, 2])?.load(device)?;
    let add = |tensor: &_| Load::new(&device.queue(0)).add_into(tensor, &buffers["w"]);
    add(open("BF16", [1, 2])?.tensor("w")?)?;
    for wrong in [open("F16", [1, 2])?, open("BF16", [2, 1])?] {
        let error = add(wrong.tensor("w")?).unwrap_err().to_string();
        assert!(error.contains("its target holds BF16 [1, 2]"), "{error}");
        add(&wrong.tensor("w")?.part(0..4)?)?;
    }
    Ok(())
}

fn an_array_takes_only_tensors_of_its_type(device: &Device) -> Result<()> {
    let entry = |dtype, start: usize| json!({"dtype": dtype, "shape": [2], "data_offsets": [start, start + 4]});
    let header = json!({"brain": entry("BF16", 0), "half": entry("F16", 4)}).to_string();
    let data = [0x80, 0x3f, 0, 0x40, 0, 0x3c, 0, 0x40];
    let weights =
        Weights::from_bytes([&header.len().to_le_bytes(), header.as_bytes(), &data].concat())?;
    let (brain, half) = (weights.tensor("brain")?, weights.tensor("half")?);
    let (mut load, target) = (Load::new(&device.queue(0)), device.zeros::<f16>(2)?);
    for refused in [
        load.add_into(brain, &target),
        load.add_array::<f16>(brain).map(drop),
        load.add_array::<u16>(brain).map(drop),
        load.add_array::<[u8; 2]>(brain).map(drop),
    ] {
        let error = refused.unwrap_err().to_string();
        assert!(
            error.contains("\"brain\"") && error.contains("it is BF16, but its array"),
            "{error}"
        );
    }
    let loaded = load.add_array::<bf16>(brain)?;
    load.add_into(half, &target)?;
    load.submit().send()?;
    assert_eq!(loaded.download()?, [1.0, 2.0].map(bf16::from_f32));
    assert_eq!(target.download()?, [1.0, 2.0].map(f16::from_f32));
    Ok(())
}

fn overlapping_targets_are_refused(device: &Device) -> Result<()> {
    let sample = Sample::new(&[8, 8])?;
    let weights = Weights::open(&sample.path)?;
    let arena = poisoned(device, 24)?;
    let mut load = Load::new(&device.queue(0));
    load.add_into(weights.tensor("t0")?, &arena.slice(8..16)?)?;
    for (name, start) in [("t1", 1), ("t1", 8), ("t1", 15), ("t0", 9)] {
        let error = load.add_into(weights.tensor(name)?, &arena.slice(start..start + 8)?);
        assert!(error.unwrap_err().to_string().contains(r#"overlaps that of "t0""#));
    }
    load.add_into(weights.tensor("t1")?, &arena.slice(..8)?)?;
    load.add_into(weights.tensor("t1")?, &arena.slice(16..)?)?;
    load.run(|_, _| {})?;
    assert_eq!(arena.download::<u8>()?, [1, 0, 1].map(|it| &sample.tensors[it][..]).concat());
    Ok(())
}

fn tied_weights_share_a_buffer_and_reload_into_it(device: &Device) -> Result<()> {
    let entry = json!({"dtype": "U8", "shape": [2], "data_offsets": [0, 2]});
    let header = json!({"__metadata__": {"head": "table"}, "table": entry}).to_string();
    let open = |data: &[u8]| {
        Weights::from_bytes([&header.len().to_le_bytes(), header.as_bytes(), data].concat())
    };
    let buffers = open(&[1, 2])?.load(device)?;
    assert_eq!(buffers["head"].download::<u8>()?, [1, 2]);
    assert_eq!(buffers["head"].address()?, buffers["table"].address()?);

    let mut load = Load::new(&device.queue(0));
    for tensor in open(&[3, 4])?.tensors() {
        load.add_into(tensor, &buffers[tensor.name()])?;
    }
    load.run(|_, _| {})?;
    assert_eq!(buffers["head"].download::<u8>()?, [3, 4]);
    Ok(())
}

fn only_the_host_maps_and_writes_stay_private(device: &Device) -> Result<()> {
    const SIZE: usize = 1 << 20;
    let sample = Sample::new(&[SIZE, 4, SIZE])?;
    // SAFETY: nothing else knows of the file.
    let weights = unsafe { Weights::map(&sample.path) }?;
    let allocated = || device.memory_stats(MemoryKind::Device).used / SIZE;
    let mut load = Load::new(&device.queue(0)).with_alignment(64);
    let [first, again] = [load.add(weights.tensor("t0")?)?, load.add(weights.tensor("t0")?)?];
    assert_eq!(allocated(), if device.info().is_host { 0 } else { 2 });
    let unaligned = load.add(weights.tensor("t2")?)?;
    load.run(|_, _| {})?;
    assert!(unaligned.address()? % 64 == 0 && unaligned.download::<u8>()? == sample.tensors[2]);

    device.queue(0).fill(&first, 0xeeu8).send()?.wait()?;
    assert!(is_poisoned(&first)? && again.download::<u8>()? == sample.tensors[0]);
    assert!(fs::read(&sample.path)?.ends_with(&sample.tensors.concat()));
    Ok(())
}
