//! Saying in words what unfinished work is doing, for timeouts, snapshots and faults.
//!
//! Nothing here calls the driver or takes a lock that is held across such a call.

use std::fmt::Write;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::about::{About, Listed, Whereabouts};
use super::timeline::Status;
use super::{DeviceState, Job, Scheduler, Timepoint};
use crate::ir::CommandList;
use crate::{Error, QueueSnapshot, SubmissionSnapshot};

/// How many links of "waits for" are followed.
const MAX_DEPTH: usize = 8;
/// How many commands are named where any of several may be running.
const MAX_NAMED: usize = 3;
const MAX_LISTED: usize = 8;

/// The oldest job on a queue's stream.
struct Front {
    submission: Timepoint,
    serial: u64,
    /// Another queue's work that the stream is still waiting for.
    blocker: Option<Timepoint>,
    commands: Option<Arc<CommandList>>,
    progress: crate::ir::Progress,
    /// How long ago the stream was last seen to get any further.
    still_for: Duration,
}

impl Scheduler {
    fn front(&self) -> Option<Front> {
        let flight = self.flight.lock();
        let entry = flight.jobs.front()?;
        let progress = entry.promise.event.progress();
        Some(Front {
            submission: entry.job.submission().clone(),
            serial: entry.promise.serial,
            blocker: entry.job.blocker(),
            commands: entry.job.action.commands(),
            progress,
            still_for: flight.monitor.still_for(entry.promise.serial, progress),
        })
    }

    /// Up to `limit` of the unfinished submissions on the stream, and as many of the others.
    pub(crate) fn unfinished(&self, limit: usize) -> Vec<Timepoint> {
        let in_flight = |flight: &super::flight::Flight| {
            flight.jobs.iter().take(limit).map(|it| it.job.submission().clone()).collect()
        };
        let mut points: Vec<_> =
            self.listed.lock().values().take(limit).map(|it| it.done.clone()).collect();
        points.append(&mut in_flight(&self.flight.lock()));
        let number = |point: &Timepoint| point.timeline.about.get().map(|it| it.number);
        points.sort_by_key(number);
        points.dedup_by_key(|point| number(point));
        points
    }

    pub(crate) fn snapshot(&self) -> QueueSnapshot {
        let submission = |point: &Timepoint| {
            let About { number, sent, title, .. } = point.timeline.about.get()?;
            let (label, command_buffer) = (title.label.to_owned(), title.commands.to_owned());
            Some(SubmissionSnapshot {
                number: *number,
                label,
                command_buffer,
                age: sent.elapsed(),
                state: point.explain(),
            })
        };
        let oldest =
            self.unfinished(MAX_LISTED).iter().take(MAX_LISTED).filter_map(submission).collect();
        let pending = self.pending();
        let in_flight = pending.min(self.flight.lock().jobs.len() as u64);
        QueueSnapshot {
            index: self.index,
            label: self
                .label
                .get()
                .to_owned()
                .or(self.is_for_transfers().then(|| "transfers".into())),
            sent: self.sent.load(Relaxed),
            failed: self.failed.load(Relaxed),
            added_waits: self.added_waits(),
            in_flight,
            held: pending - in_flight,
            oldest,
        }
    }
}

impl Job {
    /// The first thing that it still waits for, preferring what its sender named.
    pub(super) fn blocker(&self) -> Option<Timepoint> {
        self.needs.points().find(|point| !point.is_settled()).cloned()
    }
}

impl Front {
    /// The commands that may be running, in words and by name.
    fn running(&self) -> (Option<String>, Vec<String>) {
        let sites =
            self.commands.iter().flat_map(|list| list.running(self.progress)).collect::<Vec<_>>();
        let mut named: Vec<_> = sites.iter().take(MAX_NAMED).map(|site| site.describe()).collect();
        named.extend(
            (sites.len() > MAX_NAMED).then(|| format!("one of {} more", sites.len() - MAX_NAMED)),
        );
        (
            (!named.is_empty()).then(|| named.join(" or ")),
            sites.iter().map(|it| it.name().into()).collect(),
        )
    }
}

impl Timepoint {
    /// What keeps it from being reached: a chain of what waits for what, down to the cause.
    pub(crate) fn explain(&self) -> String {
        let mut text = String::new();
        let mut next = Some(self.clone());
        for depth in 0..MAX_DEPTH {
            let Some(point) = next else { break };
            let (subject, state, blocker) = point.describe();
            _ = write!(text, "{subject}{} {state}", if depth == 0 { "" } else { ", which" });
            text.extend(
                blocker.as_ref().map(|_| if depth + 1 < MAX_DEPTH { " " } else { " more work" }),
            );
            next = blocker;
        }
        text
    }

    /// What it is, what that is doing, and the timepoint with which the sentence goes on.
    fn describe(&self) -> (String, String, Option<Self>) {
        let status = self.status(None);
        let Some(about) = self.timeline.about.get() else { return self.describe_other(status) };
        let (state, next) = match (status, about.scheduler.upgrade()) {
            (Status::Promised(promise), Some(queue)) => queue.describe_in_flight(promise.serial),
            (Status::Pending, Some(queue)) => queue.describe_on_host(about),
            _ => ("has just ended".into(), None),
        };
        (about.to_string(), state, next)
    }

    /// For a timepoint that is not the end of a submission.
    fn describe_other(&self, status: Status) -> (String, String, Option<Self>) {
        let signaller = match &status {
            Status::Promised(promise) => promise.scheduler.submission_with(promise.serial),
            _ => None,
        };
        let timeline = &self.timeline;
        if timeline.signallers.load(Relaxed) == 0 {
            return match signaller {
                Some(whole) => ("an earlier step".into(), "is part of".into(), Some(whole)),
                None => ("the host's use of a buffer".into(), "has not ended".into(), None),
            };
        }
        let now = timeline.value();
        let state = match &signaller {
            Some(_) => format!("is at {now}, and is to be signalled by"),
            None if self.is_expected() => {
                format!("is at {now}, and is to be signalled by work on the host")
            }
            None => format!("is at {now}, and nothing that could run has been sent to signal it"),
        };
        (format!("value {} of semaphore{}", self.value, timeline.label()), state, signaller)
    }
}

impl Scheduler {
    fn submission_with(&self, serial: u64) -> Option<Timepoint> {
        let flight = self.flight.lock();
        let place = serial.checked_sub(flight.jobs.front()?.promise.serial)?;
        Some(flight.jobs.get(place as usize)?.job.submission().clone())
    }

    fn describe_in_flight(&self, serial: u64) -> (String, Option<Timepoint>) {
        match self.front() {
            Some(front) if front.serial < serial => ("is behind".into(), Some(front.submission)),
            Some(front) if front.serial == serial => front.describe(),
            _ => ("is ending".into(), None),
        }
    }

    fn describe_on_host(&self, about: &About) -> (String, Option<Timepoint>) {
        let is_it = |point: &Timepoint| {
            point.timeline.about.get().is_some_and(|it| std::ptr::eq(it, about))
        };
        // One that runs in steps waits on the host for each.
        if let Some(front) = self.front().filter(|front| is_it(&front.submission)) {
            return front.describe();
        }
        let listed = self.listed.lock().get(&about.number).cloned();
        let blocker = match listed.as_ref().map(|it| &it.place) {
            Some(Whereabouts::Parked(parked)) => parked.upgrade().and_then(|it| it.blocker()),
            Some(Whereabouts::Held(held)) => held.upgrade().and_then(|it| it.blocker()),
            _ => None,
        };
        let Some(blocker) = blocker else {
            return (
                if about.has_started() { "is running on the host" } else { "is about to start" }
                    .into(),
                None,
            );
        };
        // In a long line, only the head matters.
        let is_ours = |it: &About| std::ptr::eq(it.scheduler.as_ptr(), self);
        if blocker.timeline.about.get().is_some_and(is_ours)
            && listed.is_some_and(|it| it.is_ordered)
        {
            let is_head = |it: &&Listed| it.is_ordered;
            let head =
                self.listed.lock().values().take(1024).find(is_head).map(|it| it.done.clone());
            return ("is behind".into(), head.filter(|it| !is_it(it)).or(Some(blocker)));
        }
        ("waits for".into(), Some(blocker))
    }
}

impl Front {
    fn describe(self) -> (String, Option<Timepoint>) {
        if self.blocker.is_some() {
            return ("waits for".into(), self.blocker);
        }
        // A caller that polls with short timeouts does not pay for the search.
        let running = (!self.still_for.is_zero()).then(|| self.running().0).flatten();
        let running = running.map(|it| format!(" {it}")).unwrap_or_default();
        (format!("has been running{running} for {:.1?}", self.still_for), None)
    }
}

/// The error for all the work of a device that has faulted, with what was running on every open of
/// the device at `uri`. `error` is the driver's, and `hint` may tell why a kernel is likely to fault.
///
/// A backend calls this when it first sees the fault, and returns the same error from then on.
pub fn explain_fault(uri: &str, error: Error, hint: impl Fn(&str) -> Option<String>) -> Error {
    let queues = DeviceState::all_with(uri).into_iter().flat_map(|device| device.queues());
    let mut fronts: Vec<_> =
        queues.filter_map(|queue| queue.front()).filter(|it| it.blocker.is_none()).collect();
    fronts.sort_by_key(|front| front.still_for);
    let mut kernels = Vec::new();
    let mut describe = |front: &Front| {
        let (running, names) = front.running();
        kernels.extend(names);
        let about = front.submission.timeline.about.get()?;
        Some((format!("{}, of {about}", running?), front.still_for))
    };
    let places: Vec<_> = fronts.iter().filter_map(&mut describe).collect();
    let mut story = match &places[..] {
        [] => "none of this library's kernels was running".into(),
        [(place, _)] => format!("it was in {place}"),
        _ => {
            let timed = places.iter().map(|(place, time)| format!("{place}, for {time:.1?}"));
            format!(
                "the driver does not tell which of these it was in: {}",
                timed.collect::<Vec<_>>().join("; ")
            )
        }
    };
    kernels.sort();
    kernels.dedup();
    story.extend(kernels.iter().filter_map(|name| hint(name)).map(|hint| format!("; {hint}")));
    error.into_fault(story + "; the device is unusable until the process restarts")
}
