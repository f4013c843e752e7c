//! Random programs on a backend that reorders all it may: they pass, and catch one that does more.

mod backend;

use std::thread;

use hal_core::{Features, Result};

use self::backend::Defect;

/// Those with which loops and branches reach the backend as they were recorded.
fn all_features() -> Features {
    let mut features = Features::default();

    features.control_flow = true;
    features
}

fn check_programs(defect: Defect, features: Features) -> Result<()> {
    let count = std::env::var("HAL_CTS_PROGRAMS").map_or(150, |text| text.parse().unwrap());
    let check = |first| {
        let device = backend::open(defect, features);
        let kernels = device.load(&[])?;
        (first..count)
            .step_by(3)
            .try_for_each(|seed| hal_cts::check_program(&device, &kernels, seed))
    };
    thread::scope(|scope| {
        let threads = [0, 1, 2].map(|first| scope.spawn(move || check(first)));
        threads.into_iter().try_for_each(|thread| thread.join().unwrap())
    })
}

#[track_caller]
fn assert_caught(defect: Defect) {
    let error = check_programs(defect, all_features()).unwrap_err().to_string();
    // Wrong bytes may also turn up as an indirect dispatch's counts.
    let symptoms = ["differs from the model", "past the limit"];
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
