//! When memory is reused, and when it goes back to the backend.

use std::collections::HashSet;
use std::sync::atomic::Ordering::SeqCst;

use fastrand::Rng;
use hal_core::{Buffer, Device, ErrorKind, MemoryKind, Result, Timepoint, error};

use crate::support::spy::Spy;

/// Leaves a block of 4 KiB in the pool behind paused work on queue 0. Returns its address and the
/// dealloca.
fn dealloca_in_flight(device: &Device, spy: &Spy) -> Result<(u64, Timepoint)> {
    let queue = device.queue(0);
    let (buffer, _) = queue.alloca(4096).send()?;
    let address = buffer.address()?;
    spy.pause();
    queue.fill(&buffer, 0u8).send()?;
    Ok((address, queue.dealloca(&buffer).send()?))
}

#[test]
fn random_use_never_shares_a_block_and_keeps_the_books() -> Result<()> {
    for (seed, options) in (0..20).zip(["pools=on", "pools=off"].into_iter().cycle()) {
        let ((device, spy), mut random) = (Spy::open(options), Rng::with_seed(seed));
        let (mut live, mut peak) = (Vec::<(Buffer, bool)>::new(), 0);
        for _ in 0..300 {
            // Sizes this small are rounded to 256 and reused only exactly.
            let (len, queue) = (random.usize(1..=1024), device.queue(random.usize(..2)));
            match random.u8(..20) {
                0..5 => live.push((device.allocate_uninit(len)?, false)),
                5..10 => live.push((queue.alloca(len).send()?.0, true)),
                10 => device.trim()?,
                _ if live.is_empty() => {}
                _ => match live.swap_remove(random.usize(..live.len())) {
                    (buffer, true) if random.bool() => queue.dealloca(&buffer).send()?.wait()?,
                    dropped => drop(dropped),
                },
            }
            let addresses: Result<HashSet<_>> = live.iter().map(|it| it.0.address()).collect();
            assert_eq!(addresses?.len(), live.len(), "seed {seed}");
            let used = live.iter().map(|it| it.0.len().next_multiple_of(256)).sum();
            peak = peak.max(used);
            let stats = device.memory_stats(MemoryKind::Device);
            assert_eq!((stats.used, stats.peak, stats.allocations), (used, peak, live.len()));
            assert_eq!(stats.pooled == 0, spy.live_blocks() == live.len(), "seed {seed}");
            assert!(options == "pools=on" || stats.pooled == 0, "seed {seed}");
        }
        drop(live);
        device.trim()?;
        assert_eq!(spy.live_blocks(), 0, "seed {seed}");
    }
    Ok(())
}

#[test]
fn a_loop_gets_the_same_addresses_without_asking_the_backend() -> Result<()> {
    let (device, spy) = Spy::open("");
    let turn = || {
        let buffers = [1, 5000, 70_000].map(|len| device.allocate_uninit(len).unwrap());
        buffers.each_ref().map(|buffer| buffer.address().unwrap())
    };
    let first = turn();
    (0..10).for_each(|_| assert_eq!(turn(), first));
    assert_eq!(spy.allocated.load(SeqCst), 3);
    Ok(())
}

#[test]
fn a_dropped_buffer_is_not_reused_while_work_uses_it() -> Result<()> {
    let (device, spy) = Spy::open("");
    let buffer = device.allocate_uninit(256)?;
    let address = buffer.address()?;
    spy.pause();
    let done = device.queue(0).fill(&buffer, 0u8).send()?;
    drop(buffer);
    let meanwhile = device.allocate_uninit(256)?;
    assert_ne!(meanwhile.address()?, address);
    spy.resume();
    done.wait()?;
    assert_eq!(device.allocate_uninit(256)?.address()?, address);
    Ok(())
}

#[test]
fn only_its_own_queue_reuses_a_block_before_the_dealloca_has_run() -> Result<()> {
    let (device, spy) = Spy::open("");
    let (address, _) = dealloca_in_flight(&device, &spy)?;
    device.trim()?;
    let host = device.allocate_uninit(4096)?;
    let (other, _) = device.queue(1).alloca(4096).send()?;
    let (own, ready) = device.queue(0).alloca(4096).send()?;
    assert!(ready.query().is_pending());
    spy.resume();
    ready.wait()?;
    let reused = [host, other, own].map(|buffer| buffer.address().unwrap() == address);
    assert_eq!(reused, [false, false, true]);
    Ok(())
}

#[test]
fn an_alloca_that_does_not_fit_waits_for_a_dealloca_in_flight() -> Result<()> {
    for pools in ["on", "off"] {
        let (device, spy) = Spy::open(&format!("memory_limit=6000&pools={pools}"));
        dealloca_in_flight(&device, &spy)?;
        let (_kept, ready) = device.queue(1).alloca(5000).send()?;
        assert!(ready.query().is_pending());
        spy.resume();
        ready.wait()?;
        let (_, refused) = device.queue(1).alloca(5000).send()?;
        assert_eq!(refused.wait().unwrap_err().kind(), ErrorKind::ResourceExhausted);
    }
    Ok(())
}

#[test]
fn an_alloca_succeeds_when_the_dealloca_ends_just_as_the_backend_refuses_it() -> Result<()> {
    for (pools, refusals) in [("on", 1), ("on", 2), ("off", 1), ("off", 2)] {
        let (device, spy) = Spy::open(&format!("pools={pools}"));
        let (_, dealloca) = dealloca_in_flight(&device, &spy)?;
        let (inner, mut left) = (spy.clone(), refusals);
        *spy.on_allocate.lock().unwrap() = Some(Box::new(move || {
            if inner.live_blocks() == 0 {
                return Ok(());
            }
            left -= 1;
            if left == 0 {
                inner.resume();
                dealloca.wait()?;
            }
            Err(error!(ResourceExhausted, "there is room for one block"))
        }));
        device.queue(1).alloca(8192).send()?.1.wait()?;
        spy.on_allocate.lock().unwrap().take();
    }
    Ok(())
}

#[test]
fn a_dealloca_behind_many_uses_does_not_look_at_all_of_them_as_each_ends() -> Result<()> {
    const USES: u64 = 500;
    let (device, spy) = Spy::open("");
    let (buffer, _) = device.queue(0).alloca(4).send()?;
    spy.pause();
    let uses: Vec<_> = (0..USES).map(|_| device.queue(0).fill(&buffer, 0u8).send()).collect();
    let freed = device.queue(1).dealloca(&buffer).send()?;
    for done in uses {
        assert!(freed.query().is_pending());
        spy.step();
        done?.wait()?;
    }
    freed.wait()?;
    assert!(spy.asked.load(SeqCst) < 4 * USES, "{} looks", spy.asked.load(SeqCst));
    Ok(())
}
