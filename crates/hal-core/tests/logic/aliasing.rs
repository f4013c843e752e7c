//! Binding tables that make separate slots share bytes.

use std::sync::atomic::Ordering::SeqCst;

use fastrand::Rng;
use hal_core::{ErrorKind, Order, Result};

use crate::support::program::{BUFFERS, Use, touch};
use crate::support::spy::Spy;

#[test]
fn work_is_serial_exactly_when_its_bindings_hide_a_conflict() -> Result<()> {
    const LEN: usize = 24;
    let (device, spy) = Spy::open("");
    let buffers = [(); BUFFERS].map(|()| device.allocate_uninit(LEN).unwrap());
    let mut seen = [0; 2];
    for seed in 0..2000 {
        let mut random = Rng::with_seed(seed);
        let (mut rec, mut uses, mut bound) = (device.record_reusable(), Vec::new(), Vec::new());
        // One buffer is named directly, and the rest through slots that start at or before the use.
        let direct = Use::random(&mut random, LEN);
        let bytes = buffers[direct.buffer].slice(direct.bytes.clone())?;
        touch(&mut rec, &[if direct.writes { bytes.write() } else { bytes.read() }]);
        uses.push(direct);
        for _ in 0..random.usize(..24) >> random.u32(..3) {
            let it = Use::random(&mut random, LEN);
            let start = random.usize(..=it.bytes.start);
            let slot = rec.slot(LEN - start).slice(it.bytes.start - start..it.bytes.end - start)?;
            touch(&mut rec, &[if it.writes { slot.write() } else { slot.read() }]);
            bound.push(buffers[it.buffer].slice(start..)?);
            uses.push(it);
        }
        device.queue(0).submit(&rec.finish()?).bind(&bound).send()?.wait()?;

        let hidden = (0..uses.len()).any(|b| uses[..b].iter().any(|a| a.conflicts(&uses[b])));
        assert_eq!(spy.serial.load(SeqCst), hidden, "seed {seed}: {uses:?}");
        seen[usize::from(hidden)] += 1;
    }
    assert!(seen.iter().all(|count| *count > 400), "{seen:?}");
    Ok(())
}

#[test]
fn aliasing_is_seen_among_many_buffers_and_only_for_the_submission_that_has_it() -> Result<()> {
    let (device, spy) = Spy::open("");
    let buffers: Vec<_> = (0..41).map(|_| device.allocate_uninit(4).unwrap()).collect();
    for order in [Order::Inferred, Order::Explicit] {
        let mut rec = device.record_reusable().with_order(order);
        buffers[1..].iter().for_each(|buffer| touch(&mut rec, &[buffer.read()]));
        let slot = rec.slot(4);
        rec.fill(slot, 1u8)?;
        let commands = rec.finish()?;
        for (index, buffer) in buffers.iter().enumerate().rev() {
            device.queue(0).submit(&commands).bind([buffer]).send()?.wait()?;
            assert_eq!(spy.serial.load(SeqCst), index > 0 && order == Order::Inferred);
        }
    }
    Ok(())
}

#[test]
fn a_copy_is_refused_exactly_when_its_bindings_make_it_overlap_itself() -> Result<()> {
    let (device, _) = Spy::open("");
    let (buffer, mut rec) = (device.allocate_uninit(20)?, device.record_reusable());
    let (source, target) = (rec.slot(4), rec.slot(4));
    rec.copy(source, target)?;
    let commands = rec.finish()?;
    for start in 0..=16usize {
        let table = [buffer.slice(8..)?, buffer.slice(start..)?];
        let refusal = device.queue(0).submit(&commands).bind(&table).send().err();
        let expected = (start.abs_diff(8) < 4).then_some(ErrorKind::InvalidArgument);
        assert_eq!(refusal.map(|error| error.kind()), expected, "target at {start}");
    }
    Ok(())
}
