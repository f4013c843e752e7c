//! Drivers that are missing or old, and GPUs that look alike.

use std::process::Command;

use cuda_driver_sys::LoadError;
use cuda_hal::{NativeOp, RecordNative};
use hal_core::{ErrorKind, Result, args};

use super::fake::state;
use super::profile::{HOPPER, Profile};
use super::table::api;
use crate::{open, step, with_fake};

/// Runs an early launch and then a native operation, on a driver of CUDA 12.0.
fn on_an_old_driver(uri: &'static str) -> [Result<()>; 2] {
    let test = move || {
        state().profile = Profile { driver: 12000, ..HOPPER };
        let device = open(uri, &[]).unwrap();
        let (kernel, buffer) = (step(&device).unwrap(), device.allocate(4).unwrap());
        [None, Some(NativeOp::replayed((), |(), _| Ok(())))].map(|op| {
            let mut rec = device.record_reusable();
            // SAFETY: the fake runs nothing.
            unsafe {
                rec.dispatch(&kernel, [1, 1, 1], args![buffer, 0u32])?;
                rec.dispatch(&kernel.with_early_launch()?, [1, 1, 1], args![buffer, 0u32])?;
                op.map_or(Ok(()), |op| rec.native("idle", &[], op))?;
            }
            device.queue(0).submit(&rec.finish()?).send()?.wait()
        })
    };
    with_fake(None, test).0
}

#[test]
fn a_driver_without_the_optional_symbols_works() {
    assert_eq!(on_an_old_driver("cuda"), [Ok(()), Ok(())]);
}

#[test]
fn forcing_a_graph_that_an_old_driver_cannot_build_names_the_symbol() {
    let [early, native] = on_an_old_driver("cuda?mode=graph");
    early.unwrap();
    let error = native.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Unsupported);
    assert!(error.to_string().contains("cuStreamBeginCaptureToGraph"), "{error}");
}

#[test]
fn a_missing_required_symbol_is_an_error() {
    assert_eq!(api(&["cuGraphLaunch"]).unwrap_err(), LoadError::MissingSymbol("cuGraphLaunch"));
}

#[test]
fn a_missing_library_is_an_error() {
    const LIBRARY: &str = "/nonexistent/libcuda.so.1";
    // A test may not set a variable in its own process, so this one starts itself again.
    if std::env::var("CUDA_HAL_DRIVER").as_deref() != Ok(LIBRARY) {
        let mut child = Command::new(std::env::current_exe().unwrap());
        child.args(["a_missing_library_is_an_error"]).env("CUDA_HAL_DRIVER", LIBRARY);
        let report = String::from_utf8(child.output().unwrap().stdout).unwrap();
        assert!(report.contains("ok. 1 passed"), "{report}");
        return;
    }
    let error = cuda_hal::open("cuda").unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Unavailable);
    assert!(error.to_string().contains(LIBRARY), "{error}");
}

#[test]
fn uuids_that_differ_only_in_their_last_byte_are_told_apart() {
    let ordinal = |last: u8| {
        let uri = format!("cuda://GPU-00000000-0000-0000-0000-{last:012x}");
        with_fake(None, move || open(&uri, &[]).map(|device| device.info().ordinal)).0
    };
    assert_eq!((ordinal(0), ordinal(1)), (Ok(0), Ok(1)));
    assert_eq!(ordinal(2).unwrap_err().kind(), ErrorKind::NotFound);
}

#[test]
fn a_mig_instance_is_found_by_the_name_that_nvidia_smi_gives_it() {
    let uri = "cuda://MIG-00000000-0000-0000-0000-000000000001";
    assert_eq!(with_fake(None, || open(uri, &[]).map(|device| device.info().ordinal)).0, Ok(1));
}

#[test]
fn a_kernel_past_the_devices_limits_leaves_the_others_usable() {
    let test = || {
        let ptx = b".version 8.0 .target sm_90 .address_size 64
                    .entry plain {} .entry vast .reqnctapercluster 32 {}";
        let executable = open("cuda", &[])?.load(ptx)?;
        executable.kernel("plain")?;
        executable.kernel("vast").map(drop)
    };
    let error = with_fake(None, test).0.unwrap_err();
    assert!(error.kind() == ErrorKind::OutOfRange && error.to_string().contains("vast"), "{error}");
}
