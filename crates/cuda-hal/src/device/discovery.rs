//! Loading the driver, and listing and finding GPUs.

use std::ffi::{CStr, c_char};
use std::sync::Arc;

use cuda_driver_sys::{Api, CUdevice, CUdevice_attribute as Attribute, CUuuid};
use hal_core::backend::{self, Uri};
use hal_core::{DeviceInfo, Result, error};

use crate::device::{Device, Options};
use crate::driver::Gpu;
use crate::driver::limits;
use crate::driver::{Context, call, get};
use crate::module::kernel::PORTABLE_CLUSTER;

/// With no table of the caller's, it loads the installed library.
pub(crate) struct Driver(pub(crate) Option<Arc<Api>>);

impl Driver {
    fn initialize(&self) -> Result<Arc<Api>> {
        let load = || {
            Api::load().map(Arc::new).map_err(|error| {
                error!(
                    Unavailable,
                    "{error}; install NVIDIA's driver, or name its library in CUDA_HAL_DRIVER"
                )
            })
        };
        let api = self.0.clone().map_or_else(load, Ok)?;
        // SAFETY: this may be called any number of times, from any thread.
        unsafe { call!(&api, cuInit(0)) }.map_err(|error| {
            error.context("no GPU can be used; check `nvidia-smi` and CUDA_VISIBLE_DEVICES")
        })?;
        Ok(api)
    }
}

impl backend::Driver for Driver {
    fn name(&self) -> &str {
        "cuda"
    }

    fn options(&self) -> &[&str] {
        Options::KEYS
    }

    fn devices(&self) -> Result<Vec<DeviceInfo>> {
        Ok(list(&*self.initialize()?)?.into_iter().map(|gpu| gpu.info).collect())
    }

    fn open(&self, uri: &Uri<'_>) -> Result<Box<dyn backend::Device>> {
        let (options, api) = (Options::parse(uri)?, self.initialize()?);
        let mut devices = list(&api)?;
        let path = if uri.path().is_empty() { "0" } else { uri.path() };
        // `nvidia-smi -L` gives a MIG instance's UUID another prefix. The driver gives it none.
        let by_uuid = format!("cuda://{}", path.to_ascii_uppercase().replacen("MIG-", "GPU-", 1));
        let is_wanted = |info: &DeviceInfo| {
            path.parse() == Ok(info.ordinal) || info.uri.eq_ignore_ascii_case(&by_uuid)
        };
        let Some(index) = devices.iter().position(|gpu| is_wanted(&gpu.info)) else {
            let known: Vec<_> =
                devices.iter().map(|it| format!("{} ({})", it.info.ordinal, it.info.uri)).collect();
            return Err(error!(
                NotFound,
                "there is no GPU {path:?}; there are: {}",
                known.join(", ")
            ));
        };
        let gpu = devices.swap_remove(index);
        let context = Context::retain(api, gpu.handle, &gpu.info.uri)?;
        limits::raise(&context, uri)?;
        Ok(Box::new(Device::new(context, gpu, options)?))
    }
}

fn list(api: &Api) -> Result<Vec<Gpu>> {
    // SAFETY: these only write their result.
    unsafe {
        let ordinals = 0..get!(api, cuDeviceGetCount())?;
        ordinals.map(|ordinal| describe(api, ordinal, get!(api, cuDeviceGet(ordinal))?)).collect()
    }
}

fn describe(api: &Api, ordinal: i32, device: CUdevice) -> Result<Gpu> {
    // SAFETY: this only writes its result.
    let attribute =
        |which| unsafe { get!(api, cuDeviceGetAttribute(which, device)) }.map(i32::cast_unsigned);
    let axes = |x, y, z| Ok::<_, hal_core::Error>([attribute(x)?, attribute(y)?, attribute(z)?]);
    let mut name = [0u8; 256];
    // SAFETY: these only write their result, and the name within the length given.
    let (uuid, memory, version) = unsafe {
        call!(api, cuDeviceGetName(name.as_mut_ptr().cast::<c_char>(), 255, device))?;
        (
            get!(api, cuDeviceGetUuid(device))?,
            get!(api, cuDeviceTotalMem(device))?,
            get!(api, cuDriverGetVersion())?,
        )
    };

    let mut info = DeviceInfo::default();
    info.driver = "cuda".into();
    info.ordinal = ordinal as usize;
    info.uri = format!("cuda://{}", format_uuid(&uuid));
    info.name = CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into();
    info.memory = memory as u64;
    info.compute_units = attribute(Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?;
    info.formats = ["cuda-nvptx-fb", "PTXE", "ptx", "cubin", "fatbin"].map(String::from).into();

    let major = attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?;
    info.features.early_launch = major >= 9;
    info.features.cooperative_launch =
        attribute(Attribute::CU_DEVICE_ATTRIBUTE_COOPERATIVE_LAUNCH)? != 0;

    info.features.control_flow = version >= 12040 && api.cuGraphConditionalHandleCreate.is_some();
    info.features.queue_priorities =
        attribute(Attribute::CU_DEVICE_ATTRIBUTE_STREAM_PRIORITIES_SUPPORTED)? != 0;
    info.features.queue_partitions = major >= 6 && api.cuGreenCtxStreamCreate.is_some();
    info.features.growable_memory =
        attribute(Attribute::CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED)? != 0;
    info.features.shareable_memory = info.features.growable_memory
        && cfg!(unix)
        && attribute(Attribute::CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED)?
            != 0;

    let limits = &mut info.limits;
    limits.grid = axes(
        Attribute::CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X,
        Attribute::CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Y,
        Attribute::CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Z,
    )?;
    limits.workgroup_size = axes(
        Attribute::CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_X,
        Attribute::CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Y,
        Attribute::CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Z,
    )?;
    limits.workgroup_threads = attribute(Attribute::CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK)?;
    limits.shared_memory =
        attribute(Attribute::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)?;
    // No attribute gives the largest cluster. Whether one kernel's fits is asked when it has one.
    let has_clusters = attribute(Attribute::CU_DEVICE_ATTRIBUTE_CLUSTER_LAUNCH)? != 0;
    limits.cluster_workgroups = match major {
        _ if !has_clusters => 1,
        9 | 10 => 2 * PORTABLE_CLUSTER,
        _ => PORTABLE_CLUSTER,
    };

    let minor = attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?;
    let pools = attribute(Attribute::CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED)?;
    let managed = attribute(Attribute::CU_DEVICE_ATTRIBUTE_CONCURRENT_MANAGED_ACCESS)?;
    let properties = [
        ("driver_version", version.cast_unsigned()),
        ("compute_capability_major", major),
        ("compute_capability_minor", minor),
        ("warp_size", attribute(Attribute::CU_DEVICE_ATTRIBUTE_WARP_SIZE)?),
        ("l2_cache_bytes", attribute(Attribute::CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE)?),
        ("memory_pools", pools),
        ("concurrent_managed_access", managed),
    ];
    info.properties = properties.map(|(key, value)| (key.into(), value.into())).into();
    Ok(Gpu {
        handle: device,
        info,
        architecture: 10 * major + minor,
        driver_version: version,
        has_memory_pools: pools != 0,
        has_concurrent_managed_access: managed != 0,
    })
}

/// As `nvidia-smi -L` prints it.
fn format_uuid(uuid: &CUuuid) -> String {
    let hex = format!("{:032x}", u128::from_be_bytes(bytemuck::cast(uuid.bytes)));
    format!("GPU-{}-{}-{}-{}-{}", &hex[..8], &hex[8..12], &hex[12..16], &hex[16..20], &hex[20..])
}
