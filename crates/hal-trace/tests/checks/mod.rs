//! What must hold on every backend. Tracing is process-wide, so these run one at a time.

pub(crate) mod events;
mod outputs;

use std::time::Duration;

use hal_core::{CommandBuffer, Device, Kernel, Recorder, Result, args};
use libtest_mimic::{Arguments, Failed, Trial};

pub(crate) type Check = (&'static str, fn(&Rig) -> Result<()>);

macro_rules! checks {
    ($($(#[$cfg:meta])? $check:path),* $(,)?) => {
        &[$($(#[$cfg])? (stringify!($check), $check)),*]
    };
}
pub(crate) use checks;

const EVERYWHERE: &[Check] = checks![
    events::zones_nest_and_are_named_on_every_replay,
    events::a_loop_shows_the_bodies_that_its_last_turn_ran,
    events::the_coarse_level_has_only_command_buffers_and_groups,
    events::groups_begin_and_end_as_they_are_issued,
    events::zones_span_an_indirect_dispatch,
    events::zones_lie_between_their_send_and_their_wait,
    events::submissions_that_nobody_waits_for_keep_their_order,
    events::host_activities_and_held_time_are_reported,
    outputs::odd_characters_stay_text,
    outputs::labels_and_failures_are_shown,
    outputs::two_hundred_thousand_zones_lose_nothing,
    outputs::the_profile_agrees_with_the_file,
    outputs::overlapping_zones_get_lanes_of_their_own,
    outputs::counters_follow_the_pool,
    outputs::a_file_that_cannot_be_written_is_an_error,
    outputs::a_second_trace_is_refused_and_harms_no_file,
];

/// A device, and a kernel that runs for as many nanoseconds as its `u64` argument says.
pub(crate) struct Rig {
    pub(crate) device: Device,
    pub(crate) spin: Kernel,
}

impl Rig {
    pub(crate) fn spin(&self, rec: &mut Recorder, time: Duration) -> Result<()> {
        // SAFETY: the kernel touches no memory.
        unsafe { rec.dispatch(&self.spin, [1, 1, 1], args![time.as_nanos() as u64]) }
    }

    pub(crate) fn run(&self, commands: &CommandBuffer) -> Result<()> {
        self.device.queue(0).submit(commands).send()?.wait()
    }
}

/// Runs the common checks and `extra`, or with no `rig` reports them as ignored.
pub(crate) fn main(rig: Option<fn() -> Result<Rig>>, extra: &[Check]) -> ! {
    let trials = [EVERYWHERE, extra].concat().into_iter().map(|(name, check)| {
        let run = move || Ok(check(&rig.ok_or(Failed::from("there is no device"))?()?)?);
        Trial::test(name, run).with_ignored_flag(rig.is_none())
    });
    let arguments = Arguments { test_threads: Some(1), ..Arguments::from_args() };
    libtest_mimic::run(&arguments, trials.collect()).exit()
}
