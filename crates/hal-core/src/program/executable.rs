//! Loaded code, and the cache that keeps it.

use std::collections::HashMap;
use std::fmt;
use std::sync::{Arc, Weak};

use crate::backend::LoadMode;
use crate::memory::Allocation;
use crate::util::deferred::DeferredDrop;
use crate::util::sync::Mutex;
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
    pub(crate) loaded: Arc<Loaded>,
    /// The globals that have been asked for. It keeps their errors and claims between uses.
    globals: Arc<Globals>,
    pub(crate) device: Device,
}

/// An executable without its device, which the device can therefore cache.
pub(crate) struct Loaded {
    pub(crate) backend: DeferredDrop<Box<dyn backend::Executable>>,
    by_name: HashMap<String, usize>,
    /// Weak, since an allocation keeps its device open.
    globals: Mutex<Weak<Globals>>,
}

/// One allocation for each global, so that conflicts between its users are seen.
type Globals = Mutex<HashMap<String, Arc<Allocation>>>;

impl Executable {
    pub(crate) fn uncached(device: &Device, backend: Box<dyn backend::Executable>) -> Result<Self> {
        let mut by_name = HashMap::new();
        for (index, KernelInfo { name, .. }) in backend.kernels().iter().enumerate() {
            let is_new = by_name.insert(name.clone(), index).is_none();
            ensure!(is_new, InvalidArgument, "two kernels are named {name:?}");
        }
        let loaded =
            Loaded { backend: DeferredDrop::new(backend), by_name, globals: Mutex::default() };
        Ok(Self::new(device, &Arc::new(loaded)))
    }

    fn new(device: &Device, loaded: &Arc<Loaded>) -> Self {
        let mut known = loaded.globals.lock();
        let globals = known.upgrade().unwrap_or_default();
        *known = Arc::downgrade(&globals);
        Self { loaded: loaded.clone(), globals, device: device.clone() }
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
        Kernel::new(self, index)
    }

    /// The global variable `name`, as a buffer.
    ///
    /// A dispatch is ordered by the globals that its kernel names, as by its arguments. PTX shows
    /// which it writes; a cubin's kernels count as writing all that are not constant.
    ///
    /// # Errors
    ///
    /// `NotFound` if there is none.
    #[doc(alias = "cuModuleGetGlobal")]
    pub fn global(&self, name: &str) -> Result<Buffer> {
        match self.allocation_of(name)? {
            token if token.is_token => {
                Err(error!(NotFound, "the executable has no global named {name:?}"))
            }
            allocation => Ok(Buffer::new(allocation)),
        }
    }

    /// The memory of a global, or a token for one that kernels name but the driver does not show.
    pub(crate) fn allocation_of(&self, name: &str) -> Result<Arc<Allocation>> {
        let mut globals = self.globals.lock();
        if let Some(allocation) = globals.get(name) {
            return Ok(allocation.clone());
        }
        let allocation = match self.loaded.backend.global(name)? {
            Some((memory, len)) => {
                let owner = self.loaded.clone();
                Allocation::borrowed(&self.device, MemoryKind::Device, memory, len, owner)
            }
            None => Allocation::token(&self.device),
        };
        Ok(globals.entry(name.to_owned()).or_insert(allocation).clone())
    }
}

impl fmt::Debug for Executable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.kernels().iter().map(|kernel| &kernel.name)).finish()
    }
}

/// Executables by their bytes and their mode, so that what a load accepts never depends on earlier ones.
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
        let handle = |loaded: &Arc<Loaded>| Executable::new(device, loaded);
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
