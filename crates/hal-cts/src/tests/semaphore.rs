//! Timelines as the host signals and waits for them.

use std::task::Poll;
use std::time::{Duration, Instant};

use hal_core::ErrorKind::{Cancelled, DeadlineExceeded, InvalidArgument};
use hal_core::{Semaphore, Timepoint, error};
use pollster::block_on;

use crate::context::{
    Cx, Outcome, assert_holds, assert_pending, assert_refused, in_parallel, injected,
};

tests! {
    once: [
        values_only_rise,
        an_unmet_wait_times_out,
        all_needs_every_point_and_any_needs_one,
        the_first_failure_stays_with_its_cause,
        dropping_the_last_handle_cancels_waits,
        one_signal_wakes_every_waiter_at_or_below_it,
        a_failure_wakes_every_kind_of_wait,
        the_host_and_a_queue_play_ping_pong,
        timepoints_are_futures,
    ],
    each_style: [],
}

fn values_only_rise(_: &Cx) -> Outcome {
    let semaphore = Semaphore::new();
    for value in [0, 1, 1, 5, 1 << 40, u64::MAX] {
        semaphore.signal(value)?;
        assert_eq!(semaphore.value()?, value);
        semaphore.at(value).wait_timeout(Duration::ZERO)?;
        semaphore.at(value / 2).wait()?;
    }
    assert_refused(semaphore.signal(3), InvalidArgument, &["3"]);
    Ok(())
}

fn an_unmet_wait_times_out(_: &Cx) -> Outcome {
    let semaphore = Semaphore::new();
    semaphore.signal(2)?;
    for timeout in [Duration::ZERO, Duration::from_millis(10)] {
        let start = Instant::now();
        assert_refused(semaphore.at(3).wait_timeout(timeout), DeadlineExceeded, &[]);
        assert!(start.elapsed() >= timeout);
    }
    semaphore.signal(3)?;
    Ok(semaphore.at(3).wait()?)
}

fn all_needs_every_point_and_any_needs_one(cx: &Cx) -> Outcome {
    let (host, gate, buffer) = (Semaphore::new(), Semaphore::new(), cx.device.allocate(4)?);
    let points = [host.at(1), cx.queue(0).fill(&buffer, 1u8).after(&gate.at(1)).send()?];
    let briefly = Duration::from_millis(2);
    assert_refused(Timepoint::any(&points).wait_timeout(briefly), DeadlineExceeded, &[]);
    gate.signal(1)?;
    assert_eq!(Timepoint::any(&points).wait()?, 1);
    assert_refused(Timepoint::all(&points).wait_timeout(briefly), DeadlineExceeded, &[]);
    host.signal(1)?;
    Timepoint::all(&points).wait()?;

    Timepoint::all([]).wait()?;
    assert_refused(Timepoint::any([]).wait(), InvalidArgument, &[]);
    Ok(())
}

fn the_first_failure_stays_with_its_cause(_: &Cx) -> Outcome {
    let semaphore = Semaphore::new();
    semaphore.signal(1)?;
    semaphore.fail(injected());
    semaphore.fail(error!(Internal, "too late"));
    assert_eq!(semaphore.value(), Err(injected()));
    assert_eq!(semaphore.signal(2), Err(injected()));
    assert_eq!(semaphore.at(2).wait(), Err(injected()));
    assert_eq!(semaphore.at(2).query(), Poll::Ready(Err(injected())));
    assert_eq!(semaphore.at(1).wait(), Ok(()));
    Ok(())
}

fn dropping_the_last_handle_cancels_waits(cx: &Cx) -> Outcome {
    let semaphore = Semaphore::new();
    let (promised, never) = (semaphore.at(1), semaphore.at(2));
    let held = cx.queue(0).barrier().after(&never).send()?;
    let gate = Semaphore::new();
    cx.queue(1).barrier().after(&gate.at(1)).signal(&semaphore, 1).send()?;
    drop(semaphore);
    assert_pending(&held);
    gate.signal(1)?;
    promised.wait()?;
    assert_refused(never.wait(), Cancelled, &[]);
    assert_refused(held.wait(), Cancelled, &[]);
    Ok(())
}

fn one_signal_wakes_every_waiter_at_or_below_it(_: &Cx) -> Outcome {
    let semaphore = Semaphore::new();
    Ok(in_parallel(9, |index| {
        if index == 0 {
            assert_pending(&semaphore.at(1));
            return semaphore.signal(4);
        }
        (0..3).try_for_each(|_| semaphore.at(index.div_ceil(2) as u64).wait())
    })?)
}

fn a_failure_wakes_every_kind_of_wait(_: &Cx) -> Outcome {
    let (failing, idle) = (Semaphore::new(), Semaphore::new());
    let points = [idle.at(1), failing.at(1)];
    in_parallel(5, |index| {
        let outcome = match index {
            0 => points[1].wait(),
            1 => Timepoint::all(&points).wait(),
            2 => Timepoint::any(&points).wait().map(drop),
            3 => block_on(&points[1]),
            _ => {
                assert_pending(&points[1]);
                failing.fail(injected());
                return Ok(());
            }
        };
        assert_eq!(outcome, Err(injected()));
        Ok(())
    })
}

fn the_host_and_a_queue_play_ping_pong(cx: &Cx) -> Outcome {
    let (ping, pong, buffer) = (Semaphore::new(), Semaphore::new(), cx.device.allocate(8)?);
    in_parallel(2, |player| {
        (1..=50).try_for_each(|turn| {
            if player == 0 {
                let queue = cx.queue(0);
                let fill = queue.fill(&buffer, turn as u32);
                fill.after(&ping.at(turn)).signal(&pong, turn).send().map(drop)
            } else {
                assert_eq!(pong.value()?, turn - 1);
                ping.signal(turn)?;
                pong.at(turn).wait()
            }
        })
    })?;
    assert_holds(&buffer, &[50u32; 2]);
    Ok(())
}

fn timepoints_are_futures(cx: &Cx) -> Outcome {
    let (buffer, gate, idle) = (cx.device.allocate(8 << 20)?, Semaphore::new(), Semaphore::new());
    let queue = cx.queue(0);
    block_on(queue.fill(&buffer, 1u8).send()?)?;
    let held = queue.fill(&buffer, 2u8).after(&gate.at(1)).send()?;
    in_parallel(2, |index| {
        if index == 0 {
            assert_pending(&held);
            return gate.signal(1);
        }
        block_on(Timepoint::any([&idle.at(1), &held])).map(|first| assert_eq!(first, 1))
    })?;
    assert_holds(&buffer.slice(..4)?, &[2u8; 4]);
    Ok(())
}
