//! Loaded code, and the cache that keeps it.

use std::collections::HashMap;
use std::fmt;
use std::sync::{Arc, Weak};

use crate::memory::Allocation;
use crate::slow::Slow;
use crate::sync::Mutex;
use crate::{Buffer, Device, Kernel, KernelInfo, MemoryKind, Result, backend, ensure, error};

/// Kernels loaded on a device, from [`Device::load`].
///
/// ```
/// # fn main() -> hal_core::Result<()> {
/// # let device = cpu_hal::open("cpu")?;
/// let nothing = cpu_hal::Function::new("nothing", |_| Ok(()));
/// let executable = cpu_hal::executable(&device, [nothing])?; // or `device.load(ptx)?`
/// assert_eq!(executable.kernels().len(), 1);
/// let kernel = executable.kernel("nothing")?;
/// # Ok(()) }
/// ```
#[doc(alias("module", "CUmodule"))]
#[derive(Clone)]
pub struct Executable {
    loaded: Arc<Loaded>,
    device: Device,
}

/// An executable without its device, which the device can therefore cache.
pub(crate) struct Loaded {
    pub(crate) backend: Slow<Box<dyn backend::Executable>>,
    /// Whether someone has vouched for the addresses that it gives.
    is_trusted: bool,
    by_name: HashMap<String, usize>,
    /// One allocation per global, so that hazards between its buffers are seen.
    globals: Mutex<HashMap<String, Weak<Allocation>>>,
}

impl Executable {
    /// An executable that keeps the contracts of its traits.
    pub(crate) fn uncached(device: &Device, backend: Box<dyn backend::Executable>) -> Result<Self> {
        Self::new(device, backend, true)
    }

    /// An executable that safe code has made.
    pub(crate) fn untrusted(
        device: &Device,
        backend: Box<dyn backend::Executable>,
    ) -> Result<Self> {
        Self::new(device, backend, false)
    }

    fn new(
        device: &Device,
        backend: Box<dyn backend::Executable>,
        is_trusted: bool,
    ) -> Result<Self> {
        let mut by_name = HashMap::new();
        for (index, KernelInfo { name, .. }) in backend.kernels().iter().enumerate() {
            let is_new = by_name.insert(name.clone(), index).is_none();
            ensure!(is_new, InvalidArgument, "two kernels are named {name:?}");
        }
        let loaded = Arc::new(Loaded {
            backend: Slow::new(backend),
            is_trusted,
            by_name,
            globals: Mutex::default(),
        });
        Ok(Self { loaded, device: device.clone() })
    }

    /// The kernels, in the image's order.
    pub fn kernels(&self) -> &[KernelInfo] {
        self.loaded.backend.kernels()
    }

    /// The kernel called `name`.
    ///
    /// # Errors
    ///
    /// `NotFound` if there is none, and `OutOfRange` if the shape that it declares is past the
    /// device's limits. The executable's other kernels are usable all the same.
    pub fn kernel(&self, name: &str) -> Result<Kernel> {
        const SHOWN: usize = 16;
        let index = self.loaded.by_name.get(name).ok_or_else(|| {
            let names: Vec<_> = self.kernels().iter().take(SHOWN).map(|it| &it.name).collect();
            let more = if self.kernels().len() > SHOWN { " and more" } else { "" };
            error!(NotFound, "no kernel is named {name:?}; the executable has {names:?}{more}")
        })?;
        self.kernel_at(*index)
    }

    /// The kernel at `index` of [`kernels`](Self::kernels).
    ///
    /// # Errors
    ///
    /// `OutOfRange` if there is none, or if the shape that it declares is past the device's limits.
    pub fn kernel_at(&self, index: usize) -> Result<Kernel> {
        let count = self.kernels().len();
        ensure!(
            index < count,
            OutOfRange,
            "there is no kernel {index}: the executable has {count}"
        );
        Kernel::new(&self.device, &self.loaded, index)
    }

    /// The global variable `name`, as a buffer.
    ///
    /// Kernels reach a global without declaring it, so nothing is inferred from their use of it:
    /// order them with a [barrier](crate::Recorder::barrier), and wait before a download.
    ///
    /// # Errors
    ///
    /// `NotFound` if there is none.
    #[doc(alias = "cuModuleGetGlobal")]
    pub fn global(&self, name: &str) -> Result<Buffer> {
        let mut globals = self.loaded.globals.lock();
        if let Some(allocation) = globals.get(name).and_then(Weak::upgrade) {
            return Ok(Buffer::new(allocation));
        }
        let (memory, len) = self.loaded.backend.global(name)?;
        ensure!(
            self.loaded.is_trusted,
            FailedPrecondition,
            "nothing vouches for the address of {name:?}: use `new_executable_with_globals`"
        );
        let owner = self.loaded.clone();
        let allocation = Allocation::borrowed(&self.device, MemoryKind::Device, memory, len, owner);
        globals.insert(name.to_owned(), Arc::downgrade(&allocation));
        Ok(Buffer::new(allocation))
    }
}

impl fmt::Debug for Executable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.kernels().iter().map(|kernel| &kernel.name)).finish()
    }
}

/// Part of the cache's key, so that what `load` accepts never depends on earlier loads.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum LoadMode {
    Plain,
    EarlyLaunch,
    HostCode,
}

/// Executables by the bytes they were loaded from.
#[derive(Default)]
pub(crate) struct Cache(Mutex<HashMap<Key, Arc<Loaded>>>);

type Key = (LoadMode, Box<[u8]>);

impl Cache {
    /// From this many entries on, unused ones are dropped before the map grows.
    const KEPT: usize = 64;

    pub(crate) fn get(
        &self,
        device: &Device,
        mode: LoadMode,
        image: &[u8],
        load: impl FnOnce() -> Result<Box<dyn backend::Executable>>,
    ) -> Result<Executable> {
        let key = (mode, image.into());
        let handle =
            |loaded: &Arc<Loaded>| Executable { loaded: loaded.clone(), device: device.clone() };
        let full = {
            let entries = self.0.lock();
            if let Some(loaded) = entries.get(&key) {
                return Ok(handle(loaded));
            }
            entries.len() >= entries.capacity().max(Self::KEPT)
        };
        if full {
            self.trim();
        }
        // Compiling can take seconds, so it happens unlocked; of two racing loads the first stays.
        let fresh = Executable::uncached(device, load().map_err(|it| it.with_operation("load"))?)?;
        Ok(handle(self.0.lock().entry(key).or_insert_with(|| fresh.loaded.clone())))
    }

    pub(crate) fn trim(&self) {
        let unused: Vec<_> = self.0.lock().extract_if(|_, it| Arc::strong_count(it) == 1).collect();
        drop(unused); // Unloading may wait for the device, so it happens unlocked.
    }
}
