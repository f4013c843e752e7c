//! How much a caller does for others, and how much a pool holds.

use std::collections::VecDeque;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Barrier};
use std::thread;
use std::time::{Duration, Instant};

use fastrand::Rng;
use hal_core::{Collective, Device, ElementType, MemoryKind, Reduction, Result, Semaphore, error};

use crate::support::spy::Spy;

const MIB: usize = 1 << 20;

fn held(device: &Device) -> usize {
    let stats = device.memory_stats(MemoryKind::Device);
    stats.used + stats.pooled
}

fn eventually(mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < Duration::from_secs(20), "gave up waiting");
        thread::sleep(Duration::from_millis(1));
    }
}

#[test]
fn a_signal_issues_only_a_little_of_a_backlog_itself() -> Result<()> {
    let (device, spy) = Spy::open("");
    let (queue, buffer, gate) = (device.queue(0), device.allocate_uninit(4)?, Semaphore::new());
    queue.barrier().after(&gate.at(1)).send()?;
    let sent = (0..5000).map(|_| queue.fill(&buffer, 0u8).send()).collect::<Result<Vec<_>>>()?;
    let (signaller, own) = (thread::current().id(), Arc::new(std::sync::atomic::AtomicU64::new(0)));
    let count = own.clone();
    *spy.on_submit.write().unwrap() = Some(Box::new(move || {
        count.fetch_add((thread::current().id() == signaller).into(), SeqCst);
    }));
    gate.signal(1)?;
    assert!((1..100).contains(&own.load(SeqCst)), "it issued {own:?}");
    sent[4999].wait()
}

#[test]
fn held_collectives_of_two_ranks_are_issued_at_once() -> Result<()> {
    let (gate, meeting) = (Semaphore::new(), Arc::new(Barrier::new(2)));
    let send = |()| {
        let (device, spy) = Spy::open("");
        let meeting = meeting.clone();
        *spy.on_submit.write().unwrap() = Some(Box::new(move || _ = meeting.wait()));
        let (data, mut rec) = (device.allocate_uninit(4)?, device.record());
        let sum = Collective::all_reduce(Reduction::Sum, ElementType::F32, &data, &data);
        rec.collective(&spy.channel(&device), sum)?;
        device.queue(0).submit(&rec.finish()?).after(&gate.at(1)).send()
    };
    let ranks = [(); 2].map(send);
    thread::spawn(move || gate.signal(1));
    ranks.into_iter().try_for_each(|rank| rank?.wait_timeout(Duration::from_secs(20)))
}

#[test]
fn changing_sizes_hold_at_most_twice_the_peak() -> Result<()> {
    for seed in 0..8 {
        let ((device, _spy), mut random) = (Spy::open(""), Rng::with_seed(seed));
        let (mut live, mut peak) = (VecDeque::new(), 0);
        for step in 1..1500 {
            let pages = if seed % 2 == 0 { step } else { random.usize(1..40).pow(2) };
            live.push_back(device.allocate_uninit(pages << 16)?);
            peak = peak.max(live.iter().map(|buffer| buffer.len()).sum());
            assert!(held(&device) <= (2 * peak).max(16 * MIB), "seed {seed}, step {step}");
            if live.len() > 8 {
                live.swap_remove_back(random.usize(..8));
            }
        }
    }
    Ok(())
}

#[test]
fn rising_allocas_that_are_queued_far_ahead_hold_at_most_twice_the_peak() -> Result<()> {
    let (device, spy) = Spy::open("");
    let queue = device.queue(0);
    spy.pause();
    for step in 256..656 {
        let (buffer, _) = queue.alloca(step << 18).send()?;
        queue.fill(&buffer, 0u8).send()?;
        queue.dealloca(&buffer).send()?;
    }
    let end = queue.barrier().send()?;
    while end.query().is_pending() {
        let peak = device.memory_stats(MemoryKind::Device).peak;
        assert!(held(&device) <= 2 * peak && peak < 200 * MIB, "{} for {peak}", held(&device));
        spy.step();
    }
    assert!(spy.allocated.load(SeqCst) < 20, "most steps reuse a block");
    end.wait()
}

#[test]
fn a_loop_gets_the_same_addresses_whatever_order_it_frees_them_in() -> Result<()> {
    let ((device, _spy), mut random) = (Spy::open(""), Rng::with_seed(1));
    let mut turn = || {
        let mut buffers: Vec<_> = (0..8).map(|_| device.allocate_uninit(4096).unwrap()).collect();
        let addresses: Vec<_> = buffers.iter().map(|buffer| buffer.address().unwrap()).collect();
        random.shuffle(&mut buffers);
        addresses
    };
    let first = turn();
    (0..10).for_each(|_| assert_eq!(turn(), first));
    Ok(())
}

#[test]
fn a_request_that_fails_does_not_count_towards_the_peak() -> Result<()> {
    let (device, spy) = Spy::open("");
    let _kept = device.allocate_uninit(256)?;
    *spy.on_allocate.lock().unwrap() = Some(Box::new(|| Err(error!(ResourceExhausted, "full"))));
    assert!(device.allocate_uninit(MIB).is_err());
    assert_eq!(device.memory_stats(MemoryKind::Device).peak, 256);
    Ok(())
}

#[test]
fn idle_memory_goes_to_another_open_of_the_device_that_runs_out() -> Result<()> {
    let spy = Spy::named("spy://crowded");
    let [first, second] = [(); 2].map(|()| spy.driver().open("spy").unwrap());
    let (unrelated, _) = Spy::open("");
    drop((first.allocate_uninit(MIB)?, unrelated.allocate_uninit(MIB)?));
    let inner = spy.clone();
    *spy.on_allocate.lock().unwrap() = Some(Box::new(move || match inner.live_blocks() {
        0 => Ok(()),
        _ => Err(error!(ResourceExhausted, "there is room for one block")),
    }));
    second.allocate_uninit(MIB)?;
    spy.on_allocate.lock().unwrap().take();
    assert_eq!([held(&first), held(&unrelated)], [0, MIB]);
    Ok(())
}

#[test]
fn idle_memory_is_released_unasked_when_little_else_is_free() -> Result<()> {
    let spy = Spy::named("spy://full");
    let device = spy.driver().open("spy")?;
    spy.available.store(400 << 20, SeqCst);
    drop((0..10).map(|_| device.allocate_uninit(50 * MIB)).collect::<Result<Vec<_>>>()?);
    eventually(|| spy.live_blocks() == 2);
    assert_eq!(held(&device), 100 * MIB, "a quarter as much as is free stays");
    spy.available.store(0, SeqCst);
    eventually(|| spy.live_blocks() == 0);
    Ok(())
}

#[test]
fn pinned_blocks_of_changing_sizes_are_released_only_past_256_mib() -> Result<()> {
    let (device, spy) = Spy::open("");
    let use_once = |mebibytes| device.allocate_in(MemoryKind::Pinned, mebibytes * MIB).map(drop);
    [10, 12, 14, 16, 18, 20].into_iter().try_for_each(use_once)?;
    thread::sleep(Duration::from_millis(200)); // Several turns of a sweeper, if one has started.
    assert_eq!(spy.live_blocks() as u64, spy.allocated.load(SeqCst));

    [30, 40, 50, 70].into_iter().try_for_each(use_once)?;
    let pooled = || device.memory_stats(MemoryKind::Pinned).pooled;
    eventually(|| pooled() <= 256 * MIB);
    assert!(pooled() > 200 * MIB, "only the excess goes, but {} bytes are left", pooled());
    Ok(())
}

#[test]
fn copies_in_opposite_directions_between_two_devices_do_not_wait_for_each_other() -> Result<()> {
    let open = || cpu_hal::open("cpu?after_conflicts=on&threads=1")?.allocate_uninit(4);
    let [x, y] = [open()?, open()?];
    let copy_often = |source: &hal_core::Buffer, target: &hal_core::Buffer| {
        (0..2000).try_for_each(|_| {
            let copy = target.device().queue(0).copy_between_devices(source, target);
            copy.send()?.wait_timeout(Duration::from_secs(20))
        })
    };
    thread::scope(|scope| {
        let other = scope.spawn(|| copy_often(&x, &y));
        copy_often(&y, &x).and(other.join().unwrap())
    })
}

#[test]
fn many_slow_destructors_of_failed_work_share_one_thread() -> Result<()> {
    struct Slow(std::sync::mpsc::Sender<thread::ThreadId>);
    impl Drop for Slow {
        fn drop(&mut self) {
            thread::sleep(Duration::from_millis(2));
            self.0.send(thread::current().id()).unwrap();
        }
    }
    let (device, gate) = (cpu_hal::open("cpu")?, Semaphore::new());
    let (sender, threads) = std::sync::mpsc::channel();
    for _ in 0..50 {
        let slow = Slow(sender.clone());
        let call = device.queue(0).call(move || {
            drop(slow);
            Ok(())
        });
        call.after(&gate.at(1)).unordered().send()?;
    }
    gate.fail(error!(Aborted, "on purpose"));
    let threads: std::collections::HashSet<_> = threads.iter().take(50).collect();
    assert!(threads.len() < 8 && !threads.contains(&thread::current().id()), "{threads:?}");
    Ok(())
}
