//! The shape of a test, and what several of them use.

use hal_core::{Buffer, Device, Error, ErrorKind, Kernel, Pod, Recorder, Result, args};

#[derive(Clone, Copy)]
pub(crate) struct Test {
    pub(crate) name: &'static str,
    pub(crate) need: Need,
    pub(crate) run: fn(&Device) -> Result<()>,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Need {
    AnyGpu,
    Hopper,
    TwoGpus,
    /// It kills the context, or counts what the whole process holds.
    OwnProcess,
}

/// Lists a module's tests as `TESTS`, each with its [`Need`].
macro_rules! tests {
    ($($need:ident: $function:ident,)*) => {
        pub(crate) const TESTS: &[super::support::Test] = &[$(super::support::Test {
            name: stringify!($function),
            need: super::support::Need::$need,
            run: $function,
        }),*];
    };
}

/// The bytes of a fixture. They are compiled in, so the binary runs on any machine.
macro_rules! fixture {
    ($name:literal) => {
        include_bytes!(concat!("../fixtures/", $name)).as_slice()
    };
}

pub(crate) use {fixture, tests};

pub(crate) fn open() -> Result<Device> {
    open_with("")
}

/// The device under test, with more URI `options`.
pub(crate) fn open_with(options: &str) -> Result<Device> {
    let uri = std::env::var("HAL_TEST_DEVICE").unwrap_or_else(|_| "cuda".into());
    let separator = if uri.contains('?') { '&' } else { '?' };
    cuda_hal::open(&format!("{uri}{separator}{options}"))
}

/// Seeded random values.
pub(crate) fn random<T>(seed: u64, count: usize, draw: impl Fn(&mut fastrand::Rng) -> T) -> Vec<T> {
    let mut rng = fastrand::Rng::with_seed(seed);
    (0..count).map(|_| draw(&mut rng)).collect()
}

pub(crate) fn words(seed: u64, count: usize) -> Vec<u32> {
    random(seed, count, |rng| rng.u32(1..))
}

/// Room for `count` values, holding none that a test expects.
pub(crate) fn poisoned<T: Pod>(device: &Device, count: usize) -> Result<Buffer> {
    device.upload(&vec![0xffu8; count * size_of::<T>()])
}

/// Runs what `record` records, in a reusable command buffer.
pub(crate) fn run(device: &Device, record: impl FnOnce(&mut Recorder) -> Result<()>) -> Result<()> {
    let mut rec = device.record_reusable();
    record(&mut rec)?;
    device.queue(0).submit(&rec.finish()?).send()?.wait()
}

/// The kernel `name` of `basics.cu`, with 32 threads.
pub(crate) fn basic(device: &Device, name: &str) -> Result<Kernel> {
    device.load(fixture!("basics.ptx"))?.kernel(name)?.with_workgroup_size([32, 1, 1])
}

/// What the `step` kernels make of `data`, run once for each addend.
pub(crate) fn stepped(data: &[u32], addends: impl IntoIterator<Item = u32> + Clone) -> Vec<u32> {
    let step = |value: u32, addend| value.wrapping_mul(3).wrapping_add(addend);
    data.iter().map(|&value| addends.clone().into_iter().fold(value, step)).collect()
}

/// Checks that `device` can load, upload, dispatch and download.
pub(crate) fn assert_works(device: &Device) -> Result<()> {
    let input = words(99, 64);
    let (step, data) = (basic(device, "step")?, device.upload(&input)?);
    // SAFETY: there is one thread for each word.
    run(device, |rec| unsafe { rec.dispatch(&step, [2, 1, 1], args![data, 5u32]) })?;
    assert_eq!(data.download::<u32>()?, stepped(&input, [5]));
    Ok(())
}

#[track_caller]
pub(crate) fn assert_error(error: Option<Error>, kind: ErrorKind, mentions: &[&str]) {
    let error = error.expect("it should have failed");
    let text = error.to_string();
    assert!(error.kind() == kind && mentions.iter().all(|word| text.contains(word)), "{error:?}");
}
