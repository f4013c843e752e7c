//! Occupancy, and dispatches whose workgroups wait for each other.

use hal_core::ErrorKind::{OutOfRange, Unsupported};
use hal_core::{Kernel, args};

use crate::context::{Cx, Outcome, Stop, assert_holds, assert_refused};

tests! {
    once: [
        occupancy_is_within_the_device_or_unsupported,
        cooperative_launch_is_there_if_declared,
        indirect_counts_that_cannot_be_resident_fail,
    ],
    each_style: [every_workgroup_of_the_largest_grid_meets_the_others],
}

fn cooperative(cx: &Cx) -> Outcome<Kernel> {
    if !cx.device.info().features.cooperative_launch {
        return Err(Stop::Skipped("the device has no cooperative launch".into()));
    }
    Ok(cx.kernel("meet")?.with_cooperative_launch()?)
}

fn occupancy_is_within_the_device_or_unsupported(cx: &Cx) -> Outcome {
    let (kernel, info) = (cx.kernel("mix")?, cx.device.info());
    match kernel.occupancy() {
        Ok(occupancy) => {
            assert!(occupancy.workgroups_per_unit > 0);
            assert_eq!(occupancy.workgroups, occupancy.workgroups_per_unit * info.compute_units);
        }
        refused => assert_refused(refused, Unsupported, &["mix", "occupancy"]),
    }
    match kernel.best_workgroup_threads() {
        Ok(threads) => assert!((1..=info.limits.workgroup_threads).contains(&threads)),
        refused => assert_refused(refused, Unsupported, &["occupancy"]),
    }
    Ok(())
}

fn cooperative_launch_is_there_if_declared(cx: &Cx) -> Outcome {
    let kernel = cx.kernel("mix")?.with_cooperative_launch();
    if cx.device.info().features.cooperative_launch {
        assert!(kernel?.occupancy()?.workgroups > 0);
    } else {
        assert_refused(kernel, Unsupported, &["mix", "cooperative"]);
    }
    Ok(())
}

fn every_workgroup_of_the_largest_grid_meets_the_others(cx: &Cx) -> Outcome {
    let meet = cooperative(cx)?;
    let grid = meet.occupancy()?.workgroups;
    let (data, mut words) = cx.random(grid as usize)?;
    let arrived = cx.device.allocate(4)?;
    let mut rec = cx.record();
    let (data_place, arrived_place) = (rec.place(&data), rec.place(&arrived));
    let arguments = args![data_place, arrived_place];
    // SAFETY: there is one workgroup for each word, or the dispatch is refused.
    unsafe {
        for too_many in [[grid + 1, 1, 1], [1, grid, 2]] {
            let refused = rec.dispatch(&meet, too_many, arguments);
            assert_refused(refused, OutOfRange, &["meet", "cooperative", &grid.to_string()]);
        }
        rec.fill(&arrived_place, 0u32)?;
        rec.dispatch(&meet, [grid, 1, 1], arguments)?;
    }
    rec.run()?;
    words.rotate_left(1);
    assert_holds(&data, &words);
    Ok(())
}

fn indirect_counts_that_cannot_be_resident_fail(cx: &Cx) -> Outcome {
    let meet = cooperative(cx)?;
    let grid = meet.occupancy()?.workgroups;
    let (data, mut words) = cx.random(grid as usize)?;
    let run = |count: u32| {
        let (counts, arrived) = (cx.device.upload(&[count, 1, 1])?, cx.device.upload(&[0u32])?);
        let mut rec = cx.device.record();
        // SAFETY: there is one workgroup for each word, or the counts are refused.
        unsafe { rec.dispatch_indirect(&meet, &counts, args![data, arrived]) }?;
        cx.queue(0).submit(&rec.finish()?).send()?.wait()
    };
    assert_refused(run(grid + 1), OutOfRange, &["cooperative"]);
    data.upload(&words)?;
    run(grid)?;
    words.rotate_left(1);
    assert_holds(&data, &words);
    Ok(())
}
