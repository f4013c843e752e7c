//! Alone in its process, so that it can count the threads.
#![cfg(target_os = "linux")]

fn threads() -> usize {
    std::fs::read_dir("/proc/self/task").unwrap().count()
}

#[test]
fn threads_start_when_first_needed() -> hal_core::Result<()> {
    let before = threads();
    let device = cpu_hal::open("cpu?queues=64&threads=8")?;
    let buffer = device.allocate(4)?;
    assert_eq!(threads(), before);
    device.queue(7).fill(&buffer, 0u8).send()?.wait()?;
    assert!((before + 1..before + 16).contains(&threads()), "{} from {before}", threads());
    Ok(())
}
