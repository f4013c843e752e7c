//! The thread that retires a queue's jobs when no caller does.

use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use super::timeline::Promise;
use super::{Scheduler, wait};
use crate::Result;
use crate::ir::Progress;

/// How often work that nobody is waiting for is looked at.
const TICK: Duration = Duration::from_millis(1);
/// After how many ticks with no work it sleeps until it is woken, which costs a sender a system call.
const QUIET_TICKS: u32 = 50;

/// How much a late wake-up costs the one who asks the monitor for it.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Urgency {
    /// A held job or a blocked thread, beside which the device may stand idle. The monitor polls as
    /// a waiting thread does.
    Eager,
    /// A future, whose owner chose not to spend a core on waiting. The monitor sleeps between polls.
    Relaxed,
}

/// What the monitor is told, under the lock of the flight.
#[derive(Default)]
pub(super) struct Monitor {
    /// Someone who will not poll waits for this many jobs to retire.
    pub(super) wanted: u64,
    /// The same for those who are [eager](Urgency::Eager).
    wanted_eagerly: u64,
    /// Someone has begun to wait since the monitor last looked.
    has_new_request: bool,
    /// It sleeps with no timeout.
    pub(super) is_asleep: bool,
    pub(super) is_closed: bool,
    /// The serial of the oldest job and its stream's progress, and when they were first seen so.
    seen: Option<((u64, Progress), Instant)>,
}

impl Monitor {
    /// For how long the stream is known to have been at `progress` of the job with `serial`.
    pub(super) fn still_for(&self, serial: u64, progress: Progress) -> Duration {
        let seen = self.seen.filter(|(state, _)| *state == (serial, progress));
        seen.map_or(Duration::ZERO, |(_, since)| since.elapsed())
    }
}

impl Promise {
    /// Says that someone who will not poll depends on this promise.
    pub(super) fn ask_monitor(&self, urgency: Urgency) {
        let monitor = &mut self.scheduler.flight.lock().monitor;
        monitor.wanted = monitor.wanted.max(self.serial);
        if urgency == Urgency::Eager {
            monitor.wanted_eagerly = monitor.wanted_eagerly.max(self.serial);
        }
        if !std::mem::replace(&mut monitor.has_new_request, true) {
            self.scheduler.wake_monitor.notify_one();
        }
    }
}

impl Scheduler {
    pub(super) fn start_monitor(self: &Arc<Self>) -> Result<()> {
        let scheduler = self.clone();
        self.workers.start(move || scheduler.monitor())
    }

    fn monitor(self: &Arc<Self>) {
        let mut issued_at_last_tick = 0;
        let mut last_request = Instant::now();
        let mut quiet_ticks = QUIET_TICKS;
        loop {
            let mut flight = self.flight.lock();
            if std::mem::take(&mut flight.monitor.has_new_request) {
                last_request = Instant::now();
            }
            let state =
                flight.jobs.front().map(|it| (it.promise.serial, it.promise.event.progress()));
            if state != flight.monitor.seen.map(|(state, _)| state) {
                flight.monitor.seen = state.map(|state| (state, Instant::now()));
            }
            if flight.monitor.is_closed {
                return;
            } else if flight.monitor.wanted > flight.retired {
                let is_eager = flight.monitor.wanted_eagerly > flight.retired;
                let urgency = if is_eager { Urgency::Eager } else { Urgency::Relaxed };
                let oldest = flight.jobs.front().map(|entry| entry.promise.clone());
                let waited = last_request.elapsed();
                drop(flight);
                if !oldest.is_some_and(|oldest| oldest.block(waited, Duration::MAX)) {
                    match wait::nap(waited, urgency) {
                        None => thread::yield_now(),
                        Some(nap) => self.sleep_unless_asked(nap),
                    }
                }
            } else if flight.retired < flight.issued || flight.issued != issued_at_last_tick {
                (issued_at_last_tick, quiet_ticks) = (flight.issued, 0);
                let retired = flight.retired;
                if self.wake_monitor.wait_timeout(flight, TICK).retired != retired {
                    continue; // Other threads are retiring jobs, and we would only get in their way.
                }
            } else if quiet_ticks == QUIET_TICKS {
                flight.monitor.is_asleep = true;
                drop(self.wake_monitor.wait(flight));
            } else {
                drop(flight);
                self.tidy();
                self.sleep_unless_asked(TICK);
                quiet_ticks += 1;
            }
            self.retire_all();
        }
    }

    fn sleep_unless_asked(&self, duration: Duration) {
        let flight = self.flight.lock();
        if !flight.monitor.has_new_request && !flight.monitor.is_closed {
            drop(self.wake_monitor.wait_timeout(flight, duration));
        }
    }
}
