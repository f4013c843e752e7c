//! Loaded modules, and the functions and globals in them.

use std::ffi::{CStr, CString, c_void};
use std::ptr;
use std::sync::{Arc, Mutex};

use cuda_driver_sys::{CUfunction, CUjit_option, CUmodule, CUresult};
use hal_core::{Error, ErrorKind, KernelInfo, Param, Result, backend};

use crate::driver::{Context, Gpu, Owned, get, lock};
use crate::image::{self, Code, Export, Format, Image, Symbols};
use crate::memory::Memory;
use crate::module::kernel::Kernel;

pub(crate) struct Executable {
    modules: Vec<Arc<Module>>,
    kernels: Vec<KernelInfo>,
    /// Where each of `kernels` is.
    exports: Vec<Export>,
    /// The symbols of each of `modules`.
    symbols: Vec<Symbols>,
    gpu: Arc<Gpu>,
}

impl Executable {
    pub(crate) fn load(context: &Context, gpu: &Arc<Gpu>, mut image: Image) -> Result<Self> {
        let unmarked: Vec<_> =
            image.modules.iter_mut().map(|module| module.unmarked.take()).collect();
        let modules = image.modules.iter().zip(unmarked).map(|(module, unmarked)| {
            // SAFETY: the parser terminates PTX, and checks that a binary lies within its bytes.
            let loaded = unsafe { Module::load(context, module.code.as_ptr()) };
            loaded
                .map(|it| Arc::new(Module { unmarked, ..it }))
                .map_err(|error| explain(error, &image, gpu))
        });
        let modules: Vec<_> = modules.collect::<Result<_>>()?;
        let kernels = image.exports.iter().map(|export| {
            let mut info = export.info.clone();
            // Its architectures disagree on the signature, and only the driver knows which it took.
            if info.params.is_none() && image.format() == Format::Fatbin {
                info.params =
                    modules[export.module].function(&export.symbol).ok().and_then(|it| it.params());
            }
            info
        });
        Ok(Self {
            kernels: kernels.collect(),
            modules,
            exports: image.exports,
            symbols: image.modules.into_iter().map(|module| module.symbols).collect(),
            gpu: gpu.clone(),
        })
    }
}

/// Adds what the image was built for and what is here, since a mismatch is the usual cause.
fn explain(mut error: Error, image: &Image, gpu: &Gpu) -> Error {
    let Gpu { architecture, driver_version: driver, .. } = *gpu;
    // The driver calls PTX for a later GPU invalid.
    let is_later = |name: &str| {
        let number = name.trim_matches(|it: char| !it.is_ascii_digit()).parse::<u32>();
        number.is_ok_and(|number| number > architecture)
    };
    if error.kind() == ErrorKind::InvalidArgument && image.architectures().all(is_later) {
        error = error.with_kind(ErrorKind::Incompatible);
    }
    // A file for another GPU or driver is that first, whatever it calls.
    let is_unlinked = image.modules.iter().any(|module| module.calls_device_runtime)
        && !matches!(error.kind(), ErrorKind::Incompatible | ErrorKind::DeviceLost);
    if is_unlinked {
        return error.context(
            "it calls CUDA's device runtime, which must be linked in first: \
             `nvcc -arch=native -rdc=true -dlink -cubin SOURCE -lcudadevrt`",
        );
    }
    let architectures = image.architectures().collect::<Vec<_>>().join(", ");
    let ptx = image.ptx_version().map(|(major, minor)| format!(", PTX {major}.{minor}"));
    error.context(format_args!(
        "cannot load code for {architectures}{} on an sm_{architecture} GPU with a CUDA {}.{} driver",
        ptx.unwrap_or_default(),
        driver / 1000,
        driver % 1000 / 10,
    ))
}

// SAFETY: the driver gives each global its own memory, which its module keeps.
unsafe impl backend::Executable for Executable {
    fn kernels(&self) -> &[KernelInfo] {
        &self.kernels
    }

    fn kernel(&self, index: usize) -> Result<Box<dyn backend::Kernel>> {
        let Export { module, symbol, twin, needs, info } = &self.exports[index];
        let load =
            |symbol| Kernel::new(self.modules[*module].function(symbol)?, *needs, self.gpu.clone());
        let mut kernel = load(symbol)?;
        kernel.globals = self.symbols[*module].globals_of(symbol.as_bytes());
        Ok(Box::new(match twin {
            Some(twin) => kernel.with_twin(load(twin)?, info),
            None => kernel,
        }))
    }

    fn global(&self, name: &str) -> Result<Option<(Box<dyn backend::Memory>, usize)>> {
        let Ok(symbol) = CString::new(name) else { return Ok(None) };
        for module in &self.modules {
            let context = module.handle.context();
            let mut len = 0;
            // SAFETY: the module is live, and the call only writes its results.
            match context.with(|| unsafe {
                get!(
                    context.api(),
                    cuModuleGetGlobal(&raw mut len, module.handle.raw(), symbol.as_ptr())
                )
            }) {
                Err(error) if error.kind() == ErrorKind::NotFound => {}
                found => {
                    let extent = backend::Extent { address: found?, len };
                    return Ok(Some((Memory::boxed(context, extent, None, module.clone()), len)));
                }
            }
        }
        Ok(None)
    }
}

pub(crate) struct Module {
    handle: Owned<CUmodule>,
    /// Its code before its kernels got marks, and that code once something has needed it loaded.
    unmarked: Option<Code>,
    loaded_unmarked: Mutex<Option<Arc<Module>>>,
}

impl Module {
    /// Loads `code`, and puts the compiler's log in any error.
    ///
    /// # Safety
    ///
    /// `code` is NUL-terminated PTX, or a whole cubin or fatbin.
    pub(crate) unsafe fn load(context: &Context, code: *const c_void) -> Result<Self> {
        let mut log = vec![0u8; 8192];
        let mut keys = [
            CUjit_option::CU_JIT_ERROR_LOG_BUFFER,
            CUjit_option::CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES,
        ];
        let mut values = [log.as_mut_ptr().cast(), ptr::without_provenance_mut(log.len() - 1)];
        // SAFETY: the caller vouches for `code`; the log has the length given; the handle is new.
        let loaded = context.with(|| unsafe {
            let raw = get!(
                context.api(),
                cuModuleLoadDataEx(code, 2, keys.as_mut_ptr(), values.as_mut_ptr())
            )?;
            let handle = Owned::new(context, raw, context.api().cuModuleUnload);
            Ok(Self { handle, unmarked: None, loaded_unmarked: Mutex::default() })
        });
        loaded.map_err(|error| {
            match CStr::from_bytes_until_nul(&log).unwrap_or_default().to_string_lossy().trim() {
                "" => error,
                log => error.context(log),
            }
        })
    }

    pub(crate) fn function(self: &Arc<Self>, symbol: &CStr) -> Result<Function> {
        let context = self.handle.context();
        // SAFETY: the module is live, and the call only writes its result.
        let raw = context.with(|| unsafe {
            get!(context.api(), cuModuleGetFunction(self.handle.raw(), symbol.as_ptr()))
        });
        let raw = raw.map_err(|error| error.context(format_args!("kernel {symbol:?}")))?;
        Ok(Function { raw, symbol: symbol.into(), module: self.clone() })
    }
}

/// An entry point, which keeps its module loaded.
pub(crate) struct Function {
    pub(crate) raw: CUfunction,
    symbol: CString,
    module: Arc<Module>,
}

impl Function {
    pub(crate) fn context(&self) -> &Context {
        self.module.handle.context()
    }

    /// The same function without its mark, which lives as long as this one.
    pub(crate) fn unmarked(&self) -> Result<CUfunction> {
        let Some(code) = &self.module.unmarked else { return Ok(self.raw) };
        let mut loaded = lock(&self.module.loaded_unmarked);
        let module = match &*loaded {
            Some(module) => module,
            None => {
                // SAFETY: it is NUL-terminated PTX.

                loaded.insert(Arc::new(unsafe { Module::load(self.context(), code.as_ptr()) }?))
            }
        };
        module.function(&self.symbol).map(|function| function.raw)
    }

    /// The parameters, if the driver can tell, as it can from CUDA 12.4 on.
    fn params(&self) -> Option<Vec<Param>> {
        let ask = self.context().api().cuFuncGetParamInfo?;
        let mut params = Vec::new();
        let mut offset = 0;
        let mut size = 0;
        loop {
            // SAFETY: the function is live, and the call only writes its results.
            match unsafe { ask(self.raw, params.len(), &raw mut offset, &raw mut size) } {
                CUresult::CUDA_SUCCESS => params.push(image::plain_param(size as u32)),
                code => return (code == CUresult::CUDA_ERROR_INVALID_VALUE).then_some(params),
            }
        }
    }
}

// SAFETY: a function may be launched from any number of threads at once.
unsafe impl Send for Function {}
// SAFETY: as above.
unsafe impl Sync for Function {}
