//! Tracing on cpu-hal.

mod checks;

use std::time::Duration;
use std::{fs, thread};

use checks::{Rig, checks};
use hal_core::{KernelInfo, Result, SourceLocation};
use hal_trace::Options;

fn main() {
    checks::main(
        Some(rig),
        checks![
            a_dispatch_carries_its_grid_and_source,
            #[cfg(feature = "tracy")]
            what_tracy_has_no_contexts_for_is_counted,
            #[cfg(not(feature = "tracy"))]
            asking_for_tracy_names_the_missing_feature,
            #[cfg(not(feature = "nvtx"))]
            asking_for_nvtx_names_the_missing_feature,
        ],
    )
}

fn rig() -> Result<Rig> {
    let (device, mut info) = (cpu_hal::open("cpu")?, KernelInfo::new("spin"));
    info.location = Some(SourceLocation { file: "model.mlir".into(), line: 12 });
    let spin = cpu_hal::kernel(&device, info, |group| {
        group.value(0).map(Duration::from_nanos).map(thread::sleep)
    })?;
    Ok(Rig { device, spin })
}

fn spin_once(rig: &Rig) -> Result<()> {
    let mut rec = rig.device.record();
    rig.spin(&mut rec, Duration::ZERO)?;
    rig.run(&rec.finish()?)
}

fn a_dispatch_carries_its_grid_and_source(rig: &Rig) -> Result<()> {
    let file = tempfile::NamedTempFile::new()?;
    let trace = Options::new().file(file.path()).start()?;
    spin_once(rig)?;
    trace.finish()?;
    let events: Vec<serde_json::Value> = serde_json::from_slice(&fs::read(&file)?).unwrap();
    let args = &events.iter().find(|event| event["name"] == "spin").unwrap()["args"];
    assert_eq!([&args["grid"], &args["source"]], ["1x1x1", "model.mlir:12"]);
    Ok(())
}

#[cfg(feature = "tracy")]
fn what_tracy_has_no_contexts_for_is_counted(_: &Rig) -> Result<()> {
    let trace = Options::new().tracy().profile().start()?;
    (0..300).try_for_each(|_| spin_once(&rig()?))?;
    let report = trace.finish()?;
    assert_eq!(report.rows[0].calls, 300);
    // Each device's queue wants a context for two zones. The host takes 2 or 3 of the 255.
    assert!((2 * (300 - 253)..=2 * (300 - 252)).contains(&report.lost), "{report}");
    Ok(())
}

#[cfg(not(feature = "tracy"))]
fn asking_for_tracy_names_the_missing_feature(_: &Rig) -> Result<()> {
    let error = Options::new().tracy().start().unwrap_err();
    assert!(error.to_string().contains("`tracy` feature"), "{error}");
    Ok(())
}

#[cfg(not(feature = "nvtx"))]
fn asking_for_nvtx_names_the_missing_feature(_: &Rig) -> Result<()> {
    let error = Options::new().nvtx().start().unwrap_err();
    assert!(error.to_string().contains("`nvtx` feature"), "{error}");
    Ok(())
}
