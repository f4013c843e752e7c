//! The driver calls behind pools, peers and virtual memory.

use hal_core::{Contents, Device, ErrorKind, Result};

use super::fake::{Fault, Kind, Severity, state};
use crate::{open, with_fake};

fn count(calls: &[&str], name: &str) -> usize {
    calls.iter().filter(|call| **call == name).count()
}

#[test]
fn small_and_large_blocks_come_from_different_pools() {
    let (outcome, _) = with_fake(None, || -> Result<()> {
        let device = open("cuda", &[])?;
        let pools = || state().live.values().filter(|object| object.kind == Kind::Pool).count();
        let _small = [device.allocate(256)?, device.allocate(1 << 19)?];
        assert_eq!(pools(), 1);
        let _large = device.allocate(1 << 23)?;
        assert_eq!(pools(), 2);
        Ok(())
    });
    outcome.unwrap();
}

fn copy_between(first: &Device, second: &Device) -> Result<()> {
    let (source, target) = (first.allocate(1024)?, second.allocate(1024)?);
    (0..2).try_for_each(|_| second.queue(0).copy_between_devices(&source, &target).send()?.wait())
}

#[test]
fn two_gpus_copy_peer_to_peer_if_they_can_and_else_through_the_host() {
    // The first peer copy is a trial, which takes three ordinary ones too.
    for (are_peers, are_lost, expected) in
        [(true, false, [3, 1, 3]), (true, true, [1, 1, 7]), (false, false, [0, 0, 4])]
    {
        let (outcome, fake) = with_fake(None, move || {
            state().profile.are_peers = are_peers;
            state().loses_peer_copies = are_lost;
            copy_between(&open("cuda://0", &[])?, &open("cuda://1", &[])?)
        });
        outcome.unwrap();
        let names = ["cuMemcpyPeerAsync", "cuMemPoolSetAccess", "cuMemcpyAsync"];

        assert_eq!(names.map(|name| count(&fake.calls, name)), expected);
    }
}

#[test]
fn peers_and_virtual_memory_survive_any_one_failure() {
    fn scenario(devices: &[Device; 2]) -> Result<()> {
        let buffer = devices[0].reserve(1 << 23)?;
        buffer.resize(1)?;
        buffer.resize(1 << 13)?;
        buffer.sleep(Contents::Keep)?;
        buffer.wake()?;
        buffer.resize(1)?;
        copy_between(&devices[0], &devices[1])
    }
    for call in 0.. {
        let (outcome, fake) = with_fake(Some(Fault { call, severity: Severity::Once }), || {
            state().profile.are_peers = true;
            let devices = [open("cuda://0?queues=1", &[])?, open("cuda://1?queues=1", &[])?];
            let outcome = scenario(&devices);
            let is_usable = state().failed.is_some() && !state().is_dead;
            if is_usable {
                scenario(&devices).expect("the devices should still work");
            }
            outcome
        });
        if fake.failed.is_none() {
            outcome.unwrap();
            assert_eq!(count(&fake.calls, "cuMemCreate"), 4);
            return;
        }
        assert!(outcome.err().is_none_or(|error| error.native().is_some()), "{:?}", fake.failed);
    }
}

#[test]
fn a_query_that_fails_loses_the_device_only_if_the_context_is_dead() {
    for is_dead in [false, true] {
        let (outcome, _) = with_fake(None, move || {
            let device = open("cuda", &[])?;
            let buffer = device.allocate(4)?;
            let severity = if is_dead { Severity::Fatal } else { Severity::Once };
            state().fails_next = Some(("cuEventQuery", severity));
            device.queue(0).fill(&buffer, 0u8).send()?.wait()
        });
        assert_eq!(
            outcome.err().map(|error| error.kind()),
            is_dead.then_some(ErrorKind::DeviceLost)
        );
    }
}

#[test]
fn an_error_in_a_drop_can_be_seen() {
    let (outcome, _) = with_fake(None, || -> Result<_> {
        let buffer = open("cuda?pools=off", &[])?.allocate(4)?;
        hal_core::take_drop_errors();
        state().fails_next = Some(("cuMemFree", Severity::Once));
        drop(buffer);
        Ok(hal_core::take_drop_errors())
    });
    let errors = outcome.unwrap();
    assert!(matches!(&errors[..], [error] if error.native().is_some()), "{errors:?}");
}
