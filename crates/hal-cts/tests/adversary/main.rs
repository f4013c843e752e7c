//! Random programs on a backend that reorders all it may: they pass, and catch one that does more.

mod backend;

use std::thread;

use hal_core::{ErrorKind, Features, Result, args};

use self::backend::Defect;

/// Those with which every command reaches the backend as it was recorded.
fn all_features() -> Features {
    let mut features = Features::default();
    features.variables = true;
    features.control_flow = true;
    features.indirect_dispatch = true;
    features
}

fn check_programs(defect: Defect, features: Features) -> Result<()> {
    let count = std::env::var("HAL_CTS_PROGRAMS").map_or(150, |text| text.parse().unwrap());
    let device = backend::open(defect, features);
    let kernels = device.load(&[])?;
    let check = |seed| hal_cts::check_program(&device, &kernels, seed);
    // Threads share the queues, so their submissions are held behind and woken by each other.
    thread::scope(|scope| {
        let threads = [0, 1, 2]
            .map(|first| scope.spawn(move || (first..count).step_by(3).try_for_each(check)));
        threads.into_iter().try_for_each(|thread| thread.join().unwrap())
    })
}

#[track_caller]
fn assert_caught(defect: Defect) {
    let error = check_programs(defect, all_features()).unwrap_err().to_string();
    // Wrong bytes may also turn up as an indirect dispatch's counts.
    let symptoms = ["memory differs from the model", "past the limit"];
    assert!(symptoms.iter().any(|symptom| error.contains(symptom)), "{error}");
    println!("{error}");
}

#[test]
fn the_inferred_edges_are_enough_in_any_order() -> Result<()> {
    check_programs(Defect::None, all_features())
}

#[test]
fn a_backend_with_no_features_gives_the_same_results() -> Result<()> {
    check_programs(Defect::None, Features::default())
}

#[test]
fn one_lost_edge_is_caught() {
    assert_caught(Defect::LosesAnEdge);
}

#[test]
fn ignoring_aliased_slots_is_caught() {
    assert_caught(Defect::IgnoresAliasing);
}

#[test]
fn a_skipped_wait_between_queues_is_caught() {
    assert_caught(Defect::SkipsWaits);
}

#[test]
fn counts_that_the_device_refuses_fail_the_submission() -> Result<()> {
    let device = backend::open(Defect::None, all_features());
    let kernels = device.load(&[])?;
    let counts = device.upload(&[1u32, 1, 1, 65, 1])?;
    let (a, b) = (device.allocate(4)?, device.allocate(4)?);
    let mut rec = device.record();
    for (name, offset) in [("mix", 0), ("delay", 8), ("mix", 0)] {
        let kernel = kernels.kernel(name)?.with_workgroup_size(1)?;
        // SAFETY: each touches at most one word of each buffer.
        unsafe {
            rec.dispatch_indirect(&kernel, &counts.slice(offset..)?, args![a, b, 1u32, 1u32])
        }?;
    }
    let child = rec.finish()?;
    let mut rec = device.record();
    rec.run(&child)?;
    let commands = rec.finish()?;
    let error = device.queue(0).submit(&commands).send()?.wait().unwrap_err();
    assert_eq!(error.kind(), ErrorKind::OutOfRange);
    assert!(error.to_string().contains("kernel \"delay\": grid y = 65"), "{error}");
    counts.upload(&[1u32; 5])?;
    device.queue(0).submit(&commands).send()?.wait()?;
    assert_eq!(commands.stats().host_steps, 0);
    Ok(())
}
