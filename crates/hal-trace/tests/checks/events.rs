//! The events that hal-core gives a sink.

use std::sync::{Arc, Mutex};
use std::thread;
use std::time::{Duration, Instant};

use hal_core::trace::{self, Activity, Event, Label, Level, Sink, ZoneKind};
use hal_core::{CommandBuffer, Result, Semaphore, args};

use super::Rig;

const MILLISECOND: Duration = Duration::from_millis(1);

#[derive(Default)]
pub(crate) struct Log {
    pub(crate) submissions: Vec<Vec<Zone>>,
    host: Vec<(Activity, Duration)>,
    /// The groups that were issued, as in `outer(inner())`.
    issued: String,
}

pub(crate) struct Zone {
    label: Label,
    parent: Option<usize>,
    pub(crate) start: Instant,
    pub(crate) end: Instant,
}

#[derive(Default)]
struct Logger(Mutex<Log>);

impl Sink for Logger {
    fn event(&self, event: &Event<'_>) {
        let mut log = self.0.lock().unwrap();
        match *event {
            Event::Host { activity, start, end, .. } => log.host.push((activity, end - start)),
            Event::Executed { zones, .. } => {
                let own = |&trace::Zone { label, parent, start, end, .. }: &trace::Zone<'_>| Zone {
                    label: Label::clone(label),
                    parent,
                    start,
                    end,
                };
                log.submissions.push(zones.iter().map(own).collect());
            }
            Event::GroupBegin { name, .. } => log.issued += &format!("{name}("),
            Event::GroupEnd => log.issued.push(')'),
            _ => {}
        }
    }
}

/// The events of `program`.
pub(crate) fn log(level: Level, program: impl FnOnce() -> Result<()>) -> Result<Log> {
    let logger = Arc::new(Logger::default());
    let _installed = trace::install(logger.clone(), level)?;
    program()?;
    Ok(std::mem::take(&mut logger.0.lock().unwrap()))
}

fn grouped(rig: &Rig) -> Result<CommandBuffer> {
    let (a, b) = (rig.device.allocate_uninit(256)?, rig.device.allocate_uninit(256)?);
    let mut rec = rig.device.record_reusable();
    rec.push_group("outer")?;
    rec.fill(&a, 1u8)?;
    rec.push_group("inner")?;
    rig.spin(&mut rec, MILLISECOND)?;
    rec.pop_group()?;
    rec.pop_group()?;
    rec.copy(&a.slice(..64)?, &b.slice(..64)?)?;
    rec.finish()
}

fn outline(zones: &[Zone]) -> Vec<(&str, ZoneKind, Option<usize>)> {
    zones.iter().map(|zone| (&*zone.label.name, zone.label.kind, zone.parent)).collect()
}

pub(super) fn groups_begin_and_end_as_they_are_issued(rig: &Rig) -> Result<()> {
    let buffer = rig.device.allocate_uninit(4)?;
    let log = log(Level::Host, || {
        let mut rec = rig.device.record_reusable();
        rec.push_group("step")?;
        for layer in ["a", "b"] {
            rec.push_group(layer)?;
            rec.push_group("part")?;
            rec.fill(&buffer, 1u32)?;
            rec.fill(&buffer, 2u32)?;
            rec.pop_group()?;
            rec.pop_group()?;
        }
        rec.pop_group()?;
        let commands = rec.finish()?;
        (0..2).try_for_each(|_| rig.run(&commands))
    })?;
    let whole = "step(a(part())b(part()))";
    let is_graph = log.host.iter().any(|(activity, _)| *activity == Activity::Instantiate);
    let expected = if is_graph { format!("{whole}step()step()") } else { whole.repeat(2) };
    assert_eq!(log.issued, expected);
    assert!(log.submissions.is_empty());
    Ok(())
}

pub(super) fn zones_nest_and_are_named_on_every_replay(rig: &Rig) -> Result<()> {
    let log = log(Level::Commands, || {
        let commands = grouped(rig)?;
        (0..5).try_for_each(|_| rig.run(&commands))
    })?;
    assert_eq!(log.submissions.len(), 5);
    for zones in &log.submissions {
        let expected = [
            ("command buffer", ZoneKind::CommandBuffer, None),
            ("outer", ZoneKind::Group, Some(0)),
            ("fill", ZoneKind::Transfer, Some(1)),
            ("inner", ZoneKind::Group, Some(1)),
            ("spin", ZoneKind::Dispatch, Some(3)),
            ("copy", ZoneKind::Transfer, Some(0)),
        ];
        assert_eq!(outline(zones), expected);
        assert_eq!([zones[2].label.bytes, zones[5].label.bytes], [Some(256), Some(64)]);
        assert_eq!(zones[4].label.grid, Some([1, 1, 1]));
        assert!(zones[2].end <= zones[5].start, "the copy depends on the fill");
        assert!(zones[4].end - zones[4].start >= MILLISECOND);
        for zone in &zones[1..] {
            let parent = &zones[zone.parent.unwrap()];
            assert!(parent.start <= zone.start && zone.end <= parent.end, "{:?}", zone.label);
        }
    }
    Ok(())
}

pub(super) fn a_loop_shows_the_bodies_that_its_last_turn_ran(rig: &Rig) -> Result<()> {
    let words = rig.device.upload(&[1u32; 2])?;
    let flag = words.slice(4..)?;
    let log = log(Level::Commands, || {
        let mut rec = rig.device.record_reusable();
        rec.repeat_while(&words, 3, |turn| {
            rig.spin(turn, MILLISECOND)?;
            turn.branch(&flag, |then| then.fill(&flag, 0u32), |it| it.update(&flag, &[0u32]))
        })?;
        rec.when(&flag, |never| never.fill(&flag, 0u32))?;
        let commands = rec.finish()?;
        rig.device.queue(0).prepare(&commands).send()?;
        rig.run(&commands)
    })?;
    let [zones] = &log.submissions[..] else { panic!("one submission ran") };
    let expected = [
        ("command buffer", ZoneKind::CommandBuffer, None),
        ("loop", ZoneKind::Group, Some(0)),
        ("spin", ZoneKind::Dispatch, Some(1)),
        ("branch", ZoneKind::Group, Some(1)),
        ("copy", ZoneKind::Transfer, Some(3)),
        ("branch", ZoneKind::Group, Some(0)),
    ];
    assert_eq!(outline(zones), expected);
    assert!(zones[2].start - zones[1].start >= 2 * MILLISECOND, "two turns came before");
    Ok(())
}

pub(super) fn the_coarse_level_has_only_command_buffers_and_groups(rig: &Rig) -> Result<()> {
    let log = log(Level::CommandBuffers, || rig.run(&grouped(rig)?))?;
    let [zones] = &log.submissions[..] else { panic!("one submission was sent") };
    let expected = [
        ("command buffer", ZoneKind::CommandBuffer, None),
        ("outer", ZoneKind::Group, Some(0)),
        ("inner", ZoneKind::Group, Some(1)),
    ];
    assert_eq!(outline(zones), expected);
    assert!(zones.iter().all(|zone| zone.end - zone.start >= MILLISECOND));
    Ok(())
}

pub(super) fn zones_span_an_indirect_dispatch(rig: &Rig) -> Result<()> {
    let log = log(Level::Commands, || {
        let (counts, mut rec) = (rig.device.allocate_uninit(12)?, rig.device.record_reusable());
        rec.fill(&counts, 1u32)?;
        // SAFETY: the kernel touches no memory.
        unsafe { rec.dispatch_indirect(&rig.spin, &counts, args![1_000_000u64]) }?;
        rig.run(&rec.finish()?)
    })?;
    let [all, fill, spin] = &log.submissions[0][..] else { panic!("there are three zones") };
    assert_eq!((&*spin.label.name, spin.label.grid), ("spin", None));
    assert!([all.start, fill.end, spin.start, spin.end - MILLISECOND, all.end].is_sorted());
    Ok(())
}

pub(super) fn zones_lie_between_their_send_and_their_wait(rig: &Rig) -> Result<()> {
    let mut bounds = Vec::new();
    let log = log(Level::Commands, || {
        let commands = grouped(rig)?;
        (0..20).try_for_each(|_| {
            let before = Instant::now();
            rig.run(&commands).map(|()| bounds.push((before, Instant::now())))
        })
    })?;
    assert_eq!(log.submissions.len(), bounds.len());
    for (zones, (before, after)) in log.submissions.iter().zip(bounds) {
        assert!(before <= zones[0].start && zones[0].end <= after);
    }
    Ok(())
}

pub(super) fn submissions_that_nobody_waits_for_keep_their_order(rig: &Rig) -> Result<()> {
    let log = log(Level::Commands, || {
        let (commands, queue) = (grouped(rig)?, rig.device.queue(0));
        (0..30).try_for_each(|_| queue.submit(&commands).send().map(drop))?;
        queue.barrier().send()?.wait()
    })?;
    assert_eq!(log.submissions.len(), 30);
    assert!(log.submissions.is_sorted_by(|earlier, later| earlier[0].end <= later[0].start));
    Ok(())
}

pub(super) fn host_activities_and_held_time_are_reported(rig: &Rig) -> Result<()> {
    let log = log(Level::Commands, || {
        rig.device.load(b"no executable").unwrap_err();
        let (commands, gate) = (grouped(rig)?, Semaphore::new());
        let done = rig.device.queue(0).submit(&commands).after(&gate.at(1)).send()?;
        done.wait_timeout(MILLISECOND).unwrap_err();
        thread::sleep(20 * MILLISECOND);
        gate.signal(1)?;
        done.wait()
    })?;
    let total = |wanted| {
        let times = log.host.iter().filter(|(activity, _)| *activity == wanted);
        times.map(|(_, time)| *time).reduce(|sum, time| sum + time)
    };
    for activity in [Activity::Load, Activity::Record, Activity::Submit] {
        assert!(total(activity).is_some(), "{activity:?}");
    }
    assert!(total(Activity::Wait) >= Some(MILLISECOND));
    assert!(total(Activity::Held) >= Some(21 * MILLISECOND));
    Ok(())
}
