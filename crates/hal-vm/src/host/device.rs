//! `hal.device*` and `hal.executable.*`: how a module finds its device and loads its kernels.

use std::collections::HashMap;
use std::sync::Arc;

use hal_core::{Error, Kernel, Queue, Result, ensure, error};

use super::Runtime;
use super::kernel_types::Operation;
use crate::vm::{Args, Bytes, Ref, Slot, downcast, objects};

/// One of the runtime's devices, by its index.
#[derive(Debug)]
struct Device(usize);

/// The allocator of the device with this index.
#[derive(Debug)]
struct Allocator(usize);

/// What a program gets for a device, and for its allocator.
pub(super) struct Handles {
    device: Ref,
    allocator: Ref,
}

impl Handles {
    pub(super) fn new(index: usize) -> Self {
        Self { device: Some(Arc::new(Device(index))), allocator: Some(Arc::new(Allocator(index))) }
    }
}

/// The index of the device or allocator that is an import's first argument. Null is the first.
pub(super) fn index(args: Args<'_>) -> Result<usize> {
    match args.reference(0).as_ref().and_then(downcast) {
        Some(Allocator(index)) => Ok(*index),
        None => Ok(args.nullable(0)?.map_or(0, |Device(index)| *index)),
    }
}

#[derive(Debug)]
pub(super) struct Executable {
    kernels: Vec<Arc<NamedKernel>>,
    by_name: HashMap<String, u64>,
}

/// A kernel, and what its name says that it computes.
#[derive(Debug)]
pub(super) struct NamedKernel {
    pub(super) kernel: Kernel,
    pub(super) operation: Option<Operation>,
}

objects!(Device => "hal.device", Allocator => "hal.allocator", Executable => "hal.executable");

impl Executable {
    pub(super) fn kernel(&self, index: u64) -> Result<&Arc<NamedKernel>> {
        let kernel = self.kernels.get(index as usize);
        kernel.ok_or_else(|| error!(OutOfRange, "an executable has no kernel {index}"))
    }
}

impl Runtime {
    /// The queue of the device that an import's first argument names.
    pub(super) fn queue(&self, args: Args<'_>) -> Result<&Queue> {
        Ok(&self.schedule.queues[index(args)?])
    }

    /// The reason why loading failed, if it is that the device has none of the module's formats.
    pub(crate) fn wrong_device(&self, targets: &[&str]) -> Option<Error> {
        let asked = &self.loading.as_ref()?.formats;
        let info = self.schedule.queue().device().info();
        let formats: Vec<_> = asked.iter().map(|(format, _)| format).collect();
        (!asked.is_empty() && asked.iter().all(|(_, supported)| !supported)).then(|| {
            error!(
                Incompatible,
                "the module was compiled for {targets:?} with executables {formats:?}, but a {} \
                 device loads {:?}",
                info.driver,
                info.formats
            )
        })
    }
}

pub(super) fn count(runtime: &mut Runtime, _: Args<'_>) -> Result<Slot> {
    Ok(Slot::Bits(runtime.shared.handles.len() as u64))
}

pub(super) fn get(runtime: &mut Runtime, args: Args<'_>) -> Result<Slot> {
    let handles = runtime.shared.handles.get(args.scalar::<u32>(0) as usize);
    Ok(Slot::Ref(handles.and_then(|handles| handles.device.clone())))
}

pub(super) fn allocator(runtime: &mut Runtime, args: Args<'_>) -> Result<Slot> {
    Ok(Slot::Ref(runtime.shared.handles[index(args)?].allocator.clone()))
}

/// Returns whether the key is known, and its value.
pub(super) fn query(runtime: &mut Runtime, args: Args<'_>) -> Result<[Slot; 2]> {
    let info = runtime.schedule.queues[index(args)?].device().info();
    let value = match (&*args.text(1)?, &*args.text(2)?) {
        // A module asks for its executable format next, which decides without naming a backend.
        ("hal.device.id", _) => Some(1),
        ("hal.executable.format", format) => {
            let supported = info.formats.iter().any(|known| known == format);
            if let Some(loading) = &mut runtime.loading {
                loading.formats.push((format.to_owned(), supported));
            }
            Some(supported.into())
        }
        ("hal.device", "concurrency") => Some(1),
        ("hal.dispatch", "concurrency") => Some(info.compute_units.into()),
        (_, key) => info.properties.get(key).copied(),
    };
    Ok([Slot::scalar(value.is_some()), Slot::scalar(value.unwrap_or(0))])
}

pub(super) fn create_executable(runtime: &mut Runtime, args: Args<'_>) -> Result<Slot> {
    let has_constants = args.nullable::<Bytes>(4)?.is_some_and(|constants| constants.len() > 0);
    ensure!(!has_constants, Unsupported, "an executable has specialization constants");
    let image = args.object::<Bytes>(3)?.contents();
    let device = runtime.queue(args)?.device();
    let executable = if runtime.shared.early_launch && device.info().features.early_launch {
        device.load_for_early_launch(&image)?
    } else {
        // SAFETY: whoever linked the runtime vouched for the module's kernels.
        unsafe { device.load_trusted(&image) }?
    };
    let infos = executable.kernels();
    let kernels = infos.iter().enumerate().map(|(index, info)| {
        let operation = Operation::parse(&info.name);
        Ok(Arc::new(NamedKernel { kernel: executable.kernel_at(index)?, operation }))
    });
    let by_name = infos.iter().map(|info| info.name.clone()).zip(0..).collect();
    Ok(Slot::object(Executable { kernels: kernels.collect::<Result<_>>()?, by_name }))
}

pub(super) fn find_kernel(_: &mut Runtime, args: Args<'_>) -> Result<Slot> {
    let name = args.text(1)?;
    let index = args.object::<Executable>(0)?.by_name.get(&*name);
    Ok(Slot::Bits(*index.ok_or_else(|| error!(NotFound, "no kernel is named {name:?}"))?))
}
