//! The machines that the fake can pose as.
//!
//! Versions are those of `cudaTypedefs.h`, and limits those of CCCL's architecture traits.

use cuda_driver_sys::CUdevice_attribute as Attribute;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Profile {
    /// As in `sm_86`.
    pub(crate) architecture: i32,
    /// As `cuDriverGetVersion` gives it.
    pub(crate) driver: i32,
    pub(crate) multiprocessors: i32,
    pub(crate) shared_memory_kib: i32,
    pub(crate) has_concurrent_managed_access: bool,
    /// Whether its two GPUs can reach each other's memory.
    pub(crate) are_peers: bool,
}

/// An H200, which is what tests get unless they choose.
pub(crate) const HOPPER: Profile = Profile {
    architecture: 90,
    driver: 13000,
    multiprocessors: 132,
    shared_memory_kib: 227,
    has_concurrent_managed_access: true,
    are_peers: false,
};

/// A T4 on CUDA 12.0.
pub(crate) const TURING: Profile = Profile {
    architecture: 75,
    driver: 12000,
    multiprocessors: 40,
    shared_memory_kib: 64,
    ..HOPPER
};

/// An A100 on CUDA 12.4, with NVLink.
pub(crate) const AMPERE: Profile = Profile {
    architecture: 80,
    driver: 12040,
    multiprocessors: 108,
    shared_memory_kib: 163,
    are_peers: true,
    ..HOPPER
};

/// An RTX 5090 on CUDA 12.8.
pub(crate) const BLACKWELL: Profile = Profile {
    architecture: 120,
    driver: 12080,
    multiprocessors: 170,
    shared_memory_kib: 99,
    ..HOPPER
};

/// An RTX 4090 under WSL, on CUDA 12.6.
pub(crate) const WSL: Profile = Profile {
    architecture: 89,
    driver: 12060,
    multiprocessors: 128,
    shared_memory_kib: 99,
    has_concurrent_managed_access: false,
    ..HOPPER
};

/// The drivers that first export the symbols which CUDA 12.0 lacks.
const SINCE: &[(i32, &[&str])] = &[
    (
        12030,
        &[
            "cuFuncGetName",
            "cuGraphAddDependencies_v2",
            "cuGraphAddNode_v2",
            "cuGraphConditionalHandleCreate",
            "cuKernelGetName",
            "cuStreamBeginCaptureToGraph",
            "cuStreamGetCaptureInfo_v3",
            "cuStreamUpdateCaptureDependencies_v2",
        ],
    ),
    (
        12040,
        &[
            "cuCtxFromGreenCtx",
            "cuDevResourceGenerateDesc",
            "cuDevSmResourceSplitByCount",
            "cuDeviceGetDevResource",
            "cuFuncGetParamInfo",
            "cuGreenCtxCreate",
            "cuGreenCtxDestroy",
        ],
    ),
    (12050, &["cuGreenCtxStreamCreate"]),
];

impl Profile {
    pub(crate) fn exports(&self, symbol: &str) -> bool {
        SINCE.iter().all(|(since, symbols)| *since <= self.driver || !symbols.contains(&symbol))
    }

    /// `None` for one that is not listed here. List only those that CUDA 12.0 has, or check `driver`.
    pub(crate) fn attribute(&self, which: Attribute) -> Option<i32> {
        Some(match which {
            Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR => self.architecture / 10,
            Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR => self.architecture % 10,
            Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT => self.multiprocessors,
            Attribute::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN => {
                self.shared_memory_kib << 10
            }
            Attribute::CU_DEVICE_ATTRIBUTE_CLUSTER_LAUNCH
            | Attribute::CU_DEVICE_ATTRIBUTE_TENSOR_MAP_ACCESS_SUPPORTED => {
                (self.architecture >= 90).into()
            }
            Attribute::CU_DEVICE_ATTRIBUTE_CONCURRENT_MANAGED_ACCESS => {
                self.has_concurrent_managed_access.into()
            }
            Attribute::CU_DEVICE_ATTRIBUTE_COOPERATIVE_LAUNCH
            | Attribute::CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED
            | Attribute::CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED
            | Attribute::CU_DEVICE_ATTRIBUTE_STREAM_PRIORITIES_SUPPORTED
            | Attribute::CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED => 1,
            Attribute::CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK
            | Attribute::CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_X
            | Attribute::CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Y => 1024,
            Attribute::CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Z => 64,
            Attribute::CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X => i32::MAX,
            Attribute::CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Y
            | Attribute::CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Z => 65535,
            Attribute::CU_DEVICE_ATTRIBUTE_WARP_SIZE => 32,
            Attribute::CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE => 4 << 20,
            _ => return None,
        })
    }

    /// Whether the driver can compile `ptx` for the GPU. CUDA 12.n reads PTX 8.n, more or less.
    pub(crate) fn compiles(&self, ptx: &str) -> bool {
        let word_after =
            |directive| ptx.split_whitespace().skip_while(|it| *it != directive).nth(1);
        let digits = |word: &str| word.replace(|c: char| !c.is_ascii_digit(), "").parse::<i32>();
        let [version, target] =
            [".version", ".target"].map(|it| digits(word_after(it).unwrap()).unwrap());
        let newest = (self.driver / 1000 - 4) * 10 + self.driver % 1000 / 10;
        version <= newest && target <= self.architecture
    }
}
