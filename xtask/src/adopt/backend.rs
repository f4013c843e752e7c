//! The program of a fresh project, in which `backend` is cpu-hal or cuda-hal.

fn main() -> hal_core::Result<()> {
    let driver = backend::driver();
    if let Err(why) = driver.devices() {
        println!("skipped: {why}");
        return Ok(());
    }
    let device = driver.open(driver.name())?;
    let buffer = device.upload(&[1u32, 2, 3, 4])?;
    device.queue(0).fill(&buffer.slice(8..)?, 9u32).send()?.wait()?;
    assert_eq!(buffer.download::<u32>()?, [1, 2, 9, 9]);
    println!("ran on {}", device.info().name);
    Ok(())
}
