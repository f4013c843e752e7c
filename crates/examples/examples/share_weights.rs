//! One process loads weights and hands them to another over a Unix socket, with no copy. They
//! outlive the loader. Run it with a device's URI: `cargo run --example share_weights cuda`.

#[cfg(not(unix))]
fn main() {
    eprintln!("sharing memory needs a Unix system");
}

#[cfg(unix)]
fn main() -> anyhow::Result<()> {
    let mut arguments = std::env::args().skip(1);
    let uri = arguments.next().unwrap_or("cuda".into());
    let device = hal_core::Registry::new([cuda_hal::driver(), cpu_hal::driver()]).open(&uri)?;
    match arguments.next() {
        Some(_) => unix::load(&device),
        None => unix::serve(&device),
    }
}

#[cfg(unix)]
mod unix {
    use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd};
    use std::os::unix::net::UnixStream;
    use std::process::Command;

    use anyhow::{Result, ensure};
    use hal_core::{Device, Permission};
    use sendfd::{RecvWithFd, SendWithFd};

    fn weights() -> Vec<f32> {
        (0..1 << 20).map(|index| (index as f32).sin()).collect()
    }

    /// The loader, whose standard input is the socket.
    pub(super) fn load(device: &Device) -> Result<()> {
        let socket = UnixStream::from(std::io::stdin().as_fd().try_clone_to_owned()?);
        let weights = weights();
        let buffer = device.allocate_shareable(size_of_val(&weights[..]))?;
        // This returns once the bytes are there, so the message orders the two processes' work.
        buffer.upload(&weights)?;
        let descriptor = buffer.share()?;
        socket.send_with_fd(&buffer.len().to_ne_bytes(), &[descriptor.as_raw_fd()])?;
        Ok(())
    }

    pub(super) fn serve(device: &Device) -> Result<()> {
        let (socket, theirs) = UnixStream::pair()?;
        let loader = Command::new(std::env::current_exe()?)
            .args([&device.info().uri, "load"])
            .stdin(OwnedFd::from(theirs))
            .status()?;
        ensure!(loader.success(), "the loader failed");

        let (mut len, mut descriptors) = ([0; size_of::<usize>()], [-1]);
        let received = socket.recv_with_fd(&mut len, &mut descriptors)?;
        ensure!(received == (len.len(), 1), "the loader sent no weights");
        // SAFETY: the descriptor is new to this process. It is from `share` on this device, and
        // nothing writes the weights any more.
        let shared = unsafe {
            let descriptor = OwnedFd::from_raw_fd(descriptors[0]);
            device.import_shared(descriptor, usize::from_ne_bytes(len), Permission::ReadOnly)?
        };
        ensure!(shared.download::<f32>()? == weights(), "the weights differ");
        println!("read {} bytes that a process which has ended had loaded", shared.len());
        Ok(())
    }
}
