//! Modules that were compiled for several devices.

use hal_core::ErrorKind::Incompatible;
use hal_core::{Device, Result};
use hal_vm::Module;

use super::{assert_fails, load, tensor};

super::tests![work_passes_between_devices, too_few_devices_are_refused];

const CPUS: &[u8] = include_bytes!("../fixtures/devices-cpus.vmfb");
const GPUS: &[u8] = include_bytes!("../fixtures/devices-gpus.vmfb");
const MIXED: &[u8] = include_bytes!("../fixtures/devices-mixed.vmfb");

fn work_passes_between_devices(device: &Device) -> Result<()> {
    let cpu = cpu_hal::open("cpu")?;
    let cases = match device.info().is_host {
        true => vec![(CPUS, device.clone()), (CPUS, cpu)],
        false => vec![(GPUS, device.clone()), (GPUS, cuda_hal::open("cuda")?), (MIXED, cpu)],
    };
    for (fixture, second) in cases {
        let module = Module::new(fixture)?;
        // SAFETY: the fixture is our own.
        let model = unsafe { module.loader(device).add_device(&second.queue(1)).load() }?;
        for mut model in [model.fork(&device.queue(2))?, model] {
            // The input may be on either device.
            let inputs = (0..20u8)
                .map(|x| tensor([device, &second][usize::from(x % 2)], &[4], &[f32::from(x); 4]));
            let outputs: Vec<_> = inputs.map(|x| model.call("main", &[x])).collect();
            for (x, y) in (0u8..).map(f32::from).zip(outputs) {
                let expected = [3.0, 21.0, 201.0, 2001.0].map(|factor| x * factor);
                assert_eq!(y?.tensor(0)?.to_vec::<f32>()?, expected);
            }
        }
    }
    Ok(())
}

fn too_few_devices_are_refused(device: &Device) -> Result<()> {
    let fixture = if device.info().is_host { CPUS } else { GPUS };
    assert_fails(load(device, fixture), Incompatible, "device `b` not found");
    Ok(())
}
