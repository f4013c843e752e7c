//! The file and the report that come of those events.

use std::collections::{HashMap, HashSet};
use std::fs;
use std::time::Duration;

use hal_core::{ErrorKind, MemoryKind, Result, Semaphore};
use hal_trace::{Options, Report};
use serde_json::Value;

use super::Rig;

#[derive(Default)]
struct Written {
    slices: Vec<Slice>,
    /// Each sample's counter and value.
    samples: Vec<(String, u64)>,
    /// The names of instant events.
    notes: Vec<String>,
    /// The arguments of all events.
    text: String,
    report: Report,
}

struct Slice {
    name: String,
    lane: u64,
    nanoseconds: u64,
}

impl Written {
    /// Traces `program`, and reads the file back as a viewer does: each lane must be a stack.
    fn by(program: impl FnOnce() -> Result<()>) -> Result<Self> {
        let file = tempfile::NamedTempFile::new()?;
        let trace = Options::new().file(file.path()).profile().start()?;
        program()?;
        let mut written = Self { report: trace.finish()?, ..Self::default() };

        let events: Vec<Value> = serde_json::from_slice(&fs::read(&file)?).unwrap();
        written.text = events.iter().map(|event| event["args"].to_string()).collect();
        let mut lanes = HashMap::<_, (u64, Vec<_>)>::new();
        for event in events {
            let name = || event["name"].as_str().unwrap().to_owned();
            let phase = event["ph"].as_str().unwrap();
            if phase == "C" {
                written.samples.push((name(), event["args"]["bytes"].as_u64().unwrap()));
            } else if phase == "i" {
                written.notes.push(name());
            } else if phase != "M" {
                let lane = event["tid"].as_u64().unwrap();
                let time = (event["ts"].as_f64().unwrap() * 1000.0).round() as u64;
                let (latest, stack) = lanes.entry(lane).or_default();
                assert!(std::mem::replace(latest, time) <= time, "{event} goes back in time");
                if phase == "B" {
                    stack.push((name(), time));
                } else {
                    let (name, start) = stack.pop().unwrap();
                    written.slices.push(Slice { name, lane, nanoseconds: time - start });
                }
            }
        }
        assert!(lanes.values().all(|(_, stack)| stack.is_empty()));
        Ok(written)
    }

    fn named(&self, name: &str) -> impl Iterator<Item = &Slice> {
        self.slices.iter().filter(move |slice| slice.name == name)
    }
}

pub(super) fn odd_characters_stay_text(rig: &Rig) -> Result<()> {
    let names = [r#""},{"ph":"E"}]"#, "back\\slash\\", "\0\n\r\t\x1b", "</script>🚀\u{2028}", ""];
    let written = Written::by(|| {
        let mut rec = rig.device.record();
        names.iter().try_for_each(|name| rec.push_group(name))?;
        rig.spin(&mut rec, Duration::ZERO)?;
        names.iter().try_for_each(|_| rec.pop_group())?;
        rig.run(&rec.finish()?)
    })?;
    assert_eq!(names.map(|name| written.named(name).count()), [1; 5]);
    Ok(())
}

pub(super) fn two_hundred_thousand_zones_lose_nothing(rig: &Rig) -> Result<()> {
    let written = Written::by(|| {
        let (buffer, queue) = (rig.device.allocate_uninit(4)?, rig.device.queue(0));
        let mut rec = rig.device.record_reusable();
        (0..1000u32).try_for_each(|value| rec.fill(&buffer, value))?;
        let commands = rec.finish()?;
        (0..200).try_for_each(|_| queue.submit(&commands).send().map(drop))?;
        queue.barrier().send()?.wait()
    })?;
    assert_eq!(written.named("fill").count(), 200_000);
    assert_eq!(written.named("command buffer").count(), 200);
    assert_eq!((written.report.rows[0].calls, written.report.lost), (200_000, 0));
    Ok(())
}

pub(super) fn the_profile_agrees_with_the_file(rig: &Rig) -> Result<()> {
    let written = Written::by(|| {
        let mut rec = rig.device.record();
        rec.push_group("not a row")?;
        rec.fill(&rig.device.allocate_uninit(64)?, 0u8)?;
        [1, 5, 2].into_iter().try_for_each(|ms| rig.spin(&mut rec, Duration::from_millis(ms)))?;
        rec.pop_group()?;
        rig.run(&rec.finish()?)
    })?;
    let rows = &written.report.rows;
    assert!(rows.len() == 2 && rows[0].total >= rows[1].total);
    let total = |name| written.named(name).map(|slice| slice.nanoseconds).sum::<u64>();
    for row in rows {
        let mut times: Vec<_> = written.named(&row.name).map(|slice| slice.nanoseconds).collect();
        times.sort_unstable();
        let (sum, median) = (total(&row.name), times[times.len() / 2]);
        assert_eq!((row.calls, row.total), (times.len() as u64, Duration::from_nanos(sum)));
        assert!(median.abs_diff(row.median.as_nanos() as u64) <= median / 100);
        assert_eq!(row.share, sum as f64 / (total("spin") + total("fill")) as f64);
    }
    Ok(())
}

pub(super) fn overlapping_zones_get_lanes_of_their_own(rig: &Rig) -> Result<()> {
    let written = Written::by(|| {
        let (gate, queue) = (Semaphore::new(), rig.device.queue(0));
        let hold = |_| queue.barrier().unordered().after(&gate.at(1)).send();
        let held = (0..3).map(hold).collect::<Result<Vec<_>>>()?;
        gate.signal(1)?;
        held.iter().try_for_each(|done| done.wait())
    })?;
    assert_eq!(written.named("held").map(|slice| slice.lane).collect::<HashSet<_>>().len(), 3);
    Ok(())
}

pub(super) fn counters_follow_the_pool(rig: &Rig) -> Result<()> {
    let earlier = rig.device.allocate_uninit(1 << 20)?;
    let written = Written::by(|| {
        let (a, b) = (rig.device.allocate_uninit(4 << 20)?, rig.device.allocate_uninit(2 << 20)?);
        let pinned = rig.device.allocate_uninit_in(MemoryKind::Pinned, 1 << 20)?;
        drop((earlier, a, b, pinned));
        Ok(())
    })?;
    let expected =
        [("device", 4), ("device", 6), ("pinned", 1), ("device", 2), ("device", 0), ("pinned", 0)];
    assert_eq!(written.samples, expected.map(|(kind, mib)| (format!("{kind} memory"), mib << 20)));
    Ok(())
}

pub(super) fn a_file_that_cannot_be_written_is_an_error(rig: &Rig) -> Result<()> {
    let missing = tempfile::tempdir()?.path().join("missing/run.json");
    let error = Options::new().file(missing).start().unwrap_err();
    assert!(error.to_string().contains("missing/run.json"), "{error}");

    if cfg!(target_os = "linux") {
        let trace = Options::new().file("/dev/full").start()?;
        assert_eq!(rig.device.upload(&[5u8])?.download::<u8>()?, [5]);
        assert_eq!(trace.finish().unwrap_err().kind(), ErrorKind::Io);
    }
    Ok(())
}

pub(super) fn a_second_trace_is_refused_and_harms_no_file(_: &Rig) -> Result<()> {
    let file = tempfile::NamedTempFile::new()?;
    fs::write(&file, "precious")?;
    let _first = Options::new().profile().start()?;
    let error = Options::new().file(file.path()).start().unwrap_err();
    assert_eq!(error.kind(), ErrorKind::FailedPrecondition);
    assert_eq!(fs::read(&file)?, b"precious");
    Ok(())
}

pub(super) fn labels_and_failures_are_shown(rig: &Rig) -> Result<()> {
    let queue = rig.device.queue(2).with_label("decoding");
    let written = Written::by(|| {
        let mut rec = rig.device.record().with_label("step \"1\"");
        rec.fill(&rig.device.allocate_uninit(4)?.with_label("logits"), 0u32)?;
        queue.submit(&rec.finish()?).with_label("request 7").send()?.wait()?;
        let failed = queue.call(|| Err(hal_core::error!(Aborted, "the client left"))).send()?;
        assert!(failed.wait().is_err());
        Ok(())
    })?;
    assert_eq!(written.named("step \"1\"").count(), 1);
    let ended =
        r#"ended: submission 1 "request 7" (command buffer "step \"1\"") on queue 2 "decoding""#;
    assert_eq!(written.notes, [ended, r#"failed: submission 2 (host call) on queue 2 "decoding""#]);
    for part in [r#""buffers":["logits"]"#, r#"queue 2 \"decoding\""#, "the client left"] {
        assert!(written.text.contains(part), "{part} is not in {}", written.text);
    }
    Ok(())
}
