//! The conformance suite, with its kernels as closures. `HAL_TEST_DEVICE` may give another URI.

use std::process::ExitCode;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use cpu_hal::{Function, Workgroup};
use hal_core::{Device, Executable, KernelInfo, Param, Result};
use hal_cts::{CountingAllocator, Suite};

#[global_allocator]
static ALLOCATOR: CountingAllocator = CountingAllocator;

fn main() -> ExitCode {
    let uri = std::env::var("HAL_TEST_DEVICE").unwrap_or_else(|_| "cpu".into());
    Suite::new(cpu_hal::driver(), &uri)
        .with_kernels(kernels)
        .with_channels(cpu_hal::channels)
        .main()
}

/// All but `bump`, since closures have no globals.
fn kernels(device: &Device) -> Result<Executable> {
    let function = |name, params: &[Param], body: fn(&Workgroup<'_>) -> Result<()>| {
        let mut info = KernelInfo::new(name);
        info.params = Some(params.to_vec());
        Function::new(info, body)
    };
    let (buffer, value) = (|alignment| Param::Buffer { alignment }, |size| Param::Value { size });
    let (words, word) = (buffer(4), value(4));
    let functions = [
        function("mix", &[words, words, word, word], mix),
        function("mix_packed", &[value(24)], mix_packed),
        function("ids", &[words], ids),
        function("delay", &[words, words, word], delay),
        function("widen", &[value(1), buffer(8), value(2), value(8), value(12), value(8)], widen),
        function("reverse", &[words, word], reverse),
        function("meet", &[words, words], meet),
    ];
    cpu_hal::executable(device, functions)
}

fn mix(group: &Workgroup<'_>) -> Result<()> {
    let (a, b) = (group.buffer::<u32>(0)?, group.buffer::<u32>(1)?);
    let (n, k) = (group.value::<u32>(2)? as usize, group.value(3)?);
    for i in (64 * group.index()..n).take(64) {
        b[i].update(|b| b.wrapping_mul(k).wrapping_add(a[i].get()));
    }
    Ok(())
}

fn mix_packed(group: &Workgroup<'_>) -> Result<()> {
    let packed = group.value::<[u64; 3]>(0)?;
    let [a, b] = [0, 1].map(|at| std::ptr::with_exposed_provenance_mut::<u32>(packed[at] as usize));
    let [.., n, k] = group.value::<[u32; 6]>(0)?;
    for i in (64 * group.index()..n as usize).take(64) {
        // SAFETY: whoever dispatches it declares `n` words at each address.
        unsafe { *b.add(i) = (*b.add(i)).wrapping_mul(k).wrapping_add(*a.add(i)) };
    }
    Ok(())
}

fn ids(group: &Workgroup<'_>) -> Result<()> {
    let [x, y, z] = group.id();
    let id = (1 + x + 1000 * y).wrapping_add(z.wrapping_mul(1_000_000));
    group.buffer::<u32>(0)?[group.index()].update(|word| word.wrapping_add(id));
    Ok(())
}

fn delay(group: &Workgroup<'_>) -> Result<()> {
    std::thread::sleep(Duration::from_micros(group.value::<u32>(2)?.into()));
    group.buffer::<u32>(1)?[0].set(group.buffer(0)?[0].get());
    Ok(())
}

fn widen(group: &Workgroup<'_>) -> Result<()> {
    let (a, b) = (group.value::<u8>(0)?.into(), group.value::<u16>(2)?.into());
    let [d, e, f] = group.value::<[u32; 3]>(4)?.map(u64::from);
    let values = [a, b, group.value(3)?, d, e, f, group.value::<f64>(5)?.to_bits()];
    group.buffer(1)?.iter().zip(values).for_each(|(out, value)| out.set(value));
    Ok(())
}

fn reverse(group: &Workgroup<'_>) -> Result<()> {
    let n = group.value::<u32>(1)? as usize;
    let (data, shared) = (&group.buffer::<u32>(0)?[..n], &group.shared::<u32>()?[..n]);
    shared.iter().zip(data).for_each(|(to, from)| to.set(from.get()));
    data.iter().zip(shared.iter().rev()).for_each(|(to, from)| to.set(from.get()));
    Ok(())
}

fn meet(group: &Workgroup<'_>) -> Result<()> {
    let (data, arrived) = (group.buffer::<u32>(0)?, &group.atomics(1)?[0]);
    let count = group.grid()[0];
    let next = data[(group.index() + 1) % count as usize].get();
    arrived.fetch_add(1, SeqCst);
    while arrived.load(SeqCst) < count {
        std::thread::yield_now();
    }
    data[group.index()].set(next);
    Ok(())
}
