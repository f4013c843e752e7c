//! Tracing on a GPU, which `HAL_TEST_DEVICE` names.

mod checks;

use std::env;
use std::ops::Range;
use std::time::{Duration, Instant};

use checks::events::log;
use checks::{Check, Rig, checks};
use hal_core::{Buffer, MemoryKind, Result, args};
use hal_trace::Level;

const PTX: &[u8] = include_bytes!("fixtures/spin.ptx");
const SPIN: Duration = Duration::from_millis(20);
const REPLAYS: usize = 16;

fn main() {
    let has_gpu = cuda_hal::driver().devices().is_ok_and(|devices| !devices.is_empty());
    let extra: &[Check] =
        checks![a_known_duration_is_measured_within_1_percent, independent_kernels_overlap];
    checks::main(has_gpu.then_some(rig), extra)
}

fn rig() -> Result<Rig> {
    let device = cuda_hal::open(&env::var("HAL_TEST_DEVICE").unwrap_or("cuda://0".into()))?;
    let spin = device.load(PTX)?.kernel("spin")?;
    Ok(Rig { spin: spin.with_workgroup_size([1, 1, 1])?, device })
}

/// One spin, as the trace saw it and as it saw itself.
struct Spin {
    zone: Range<Instant>,
    /// On the GPU's clock.
    own: Range<Duration>,
}

/// Replays `N` independent spins several times.
///
/// Other processes take the GPU for milliseconds at a time. Where that falls inside a spin, the
/// spin sees it too. Where it falls in the microseconds between a spin and its timestamps, only the
/// zone does. So a check of how tight the zones are asks that of a quarter of the replays, not of all.
fn replays<const N: usize>(rig: &Rig) -> Result<Vec<[Spin; N]>> {
    let kernel = rig.device.load(PTX)?.kernel("timed_spin")?.with_workgroup_size(1)?;
    let times = (0..N)
        .map(|_| rig.device.allocate_uninit_in(MemoryKind::Pinned, 16))
        .collect::<Result<Vec<_>>>()?;
    let mut own = Vec::new();
    let log = log(Level::Commands, || {
        let mut rec = rig.device.record_reusable();
        for times in &times {
            // SAFETY: the kernel writes two words.
            unsafe { rec.dispatch(&kernel, 1, args![SPIN.as_nanos() as u64, times.write()]) }?;
        }
        let commands = rec.finish()?;
        for _ in 0..REPLAYS {
            rig.run(&commands)?;
            let read = |times: &Buffer| Ok(times.map::<u64>()?.to_vec());
            own.push(times.iter().map(read).collect::<Result<Vec<_>>>()?);
        }
        Ok(())
    })?;
    assert_eq!(log.submissions.len(), REPLAYS);
    // The first zone is the command buffer's.
    let spins = log.submissions.iter().zip(own).map(|(zones, own)| {
        std::array::from_fn(|n| Spin {
            zone: zones[n + 1].start..zones[n + 1].end,
            own: Duration::from_nanos(own[n][0])..Duration::from_nanos(own[n][1]),
        })
    });
    Ok(spins.collect())
}

fn a_known_duration_is_measured_within_1_percent(rig: &Rig) -> Result<()> {
    let mut errors = Vec::new();
    for [Spin { zone, own }] in replays(rig)? {
        let traced = zone.end - zone.start;
        let real = own.end - own.start;
        assert!(real >= SPIN && traced + SPIN / 100 > real, "{traced:?} for {real:?}");
        errors.push(traced.abs_diff(real));
    }
    errors.sort();
    assert!(errors[REPLAYS / 4] < SPIN / 100, "{errors:?}");
    Ok(())
}

fn independent_kernels_overlap(rig: &Rig) -> Result<()> {
    fn overlap<T: Ord>(a: &Range<T>, b: &Range<T>) -> bool {
        a.start < b.end && b.start < a.end
    }
    let replays = replays(rig)?;
    let overlapped: Vec<_> = replays.iter().filter(|[a, b]| overlap(&a.own, &b.own)).collect();
    assert!(overlapped.len() > REPLAYS / 4, "only {} replays overlapped", overlapped.len());
    assert!(overlapped.iter().all(|[a, b]| overlap(&a.zone, &b.zone)));
    Ok(())
}
