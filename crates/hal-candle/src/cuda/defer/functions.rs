//! Kernel functions: finding them, and what is known of each.
//!
//! candle looks its function up for every launch. The driver would make that wait for the launcher.

use std::ffi::{CStr, CString, c_int, c_void};
use std::ptr::null_mut;
use std::sync::atomic::Ordering::SeqCst;

use cuda_hal::Context;
use cuda_hal::sys::{CUfunction, CUfunction_attribute as Attribute, CUmodule};

use super::driver::{self, SUCCESS, call};
use super::stand_ins::next;
use super::{UNLOADS, ptx};
use crate::plan::{Access, Map};

/// The arguments of a kernel's launch.
#[derive(Clone, Copy)]
pub(super) struct Launch {
    pub(super) target: Target,
    pub(super) grid: [u32; 3],
    pub(super) block: [u32; 3],
    pub(super) shared_bytes: usize,
    pub(super) args: *const *mut c_void,
}

/// How a launch names its kernel.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Target {
    /// A `CUfunction`.
    Function(usize),
    /// A `CUkernel`, as code from nvcc has since CUDA 13.
    Kernel(usize),
    /// The address of its stub on the host, as older code has.
    Symbol(usize),
}

#[derive(Default)]
pub(super) struct Functions {
    /// By their module, and then by name.
    handles: Map<usize, Map<CString, usize>>,
    /// `None` stands for a target that has no function.
    known: Map<Target, Option<Function>>,
    unloads: u64,
}

impl Functions {
    /// # Safety
    ///
    /// `module` is loaded.
    pub(super) unsafe fn find(
        &mut self,
        context: &Context,
        module: CUmodule,
        name: &CStr,
    ) -> Option<usize> {
        self.forget_unloaded();
        let handles = self.handles.entry(module as usize).or_default();
        handles.get(name).copied().or_else(|| {
            let mut found = null_mut();
            // SAFETY: the caller vouches for the module.
            unsafe { call!(context, cuModuleGetFunction(&mut found, module, name.as_ptr())) }
                .ok()?;
            handles.insert(name.into(), found as usize);
            Some(found as usize)
        })
    }

    /// The function of `launch`, unless the driver would refuse that: then it must fail at once.
    ///
    /// # Safety
    ///
    /// Its target is loaded, and the context is current.
    pub(super) unsafe fn accept(
        &mut self,
        context: &Context,
        launch: &Launch,
    ) -> Option<&Function> {
        self.forget_unloaded();
        // SAFETY: the caller's contract is the same.
        unsafe {
            let new = || Some(Function::new(context, launch.target.function()?));
            let function = self.known.entry(launch.target).or_insert_with(new).as_mut()?;
            function.accepts(context, launch).then_some(function)
        }
    }

    fn forget_unloaded(&mut self) {
        let unloads = UNLOADS.load(SeqCst);
        if self.unloads != unloads {
            *self = Self { unloads, ..Self::default() };
        }
    }
}

impl Target {
    /// # Safety
    ///
    /// It is loaded.
    unsafe fn function(self) -> Option<CUfunction> {
        let (find, handle) = match self {
            Self::Function(function) => return Some(function as CUfunction),
            Self::Kernel(it) => (next!(cuKernelGetFunction(&mut CUfunction, usize) -> c_int), it),
            Self::Symbol(it) => (next!(cudaGetFuncBySymbol(&mut CUfunction, usize) -> c_int), it),
        };
        let clear_error = next!(cudaGetLastError() -> c_int);
        let mut function = null_mut();
        // SAFETY: the caller vouches for the handle.
        unsafe {
            if find?(&mut function, handle) == SUCCESS {
                return Some(function);
            }
            // The runtime would report this failure as the launch's.
            clear_error?();
        }
        None
    }
}

/// The offset of a word that may be an address, and what a kernel does to the memory there.
type Pointer = (usize, fn(u64) -> Access);

pub(super) struct Function {
    pub(super) handle: usize,
    /// The offset and the size of each.
    pub(super) params: Vec<(usize, usize)>,
    pub(super) args_len: usize,
    pub(super) pointers: Vec<Pointer>,
    /// Whether it touches nothing else. If not, `pointers` has every word.
    pub(super) is_known: bool,
    max_threads: u32,
    /// When it was last asked for. A program may raise it.
    max_shared_bytes: u32,
}

impl Function {
    /// # Safety
    ///
    /// `function` is loaded.
    unsafe fn new(context: &Context, function: CUfunction) -> Self {
        // SAFETY: the caller's contract is the same.
        unsafe {
            let most = Attribute::CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK;
            let name = driver::name(context, function);
            let params = driver::params(context, function);
            let stores = name.and_then(|name| ptx::stores(&name, function));
            let stores = stores.filter(|stores| stores.len() == params.len());
            let args_len = driver::packed_len(&params);
            let pointer = |offset, stores| -> Pointer {
                (offset, if stores { Access::Write } else { Access::Read })
            };
            let pointers = match stores {
                Some(stores) => {
                    let words = params.iter().zip(stores).filter(|((_, size), _)| *size == 8);
                    words.map(|(&(offset, _), &stores)| pointer(offset, stores)).collect()
                }
                None => (0..args_len / 8).map(|word| pointer(word * 8, true)).collect(),
            };
            let max_threads = attribute(context, function, most);
            let (handle, is_known) = (function as usize, stores.is_some());
            Self { handle, params, args_len, pointers, is_known, max_threads, max_shared_bytes: 0 }
        }
    }

    /// # Safety
    ///
    /// It is loaded.
    unsafe fn accepts(&mut self, context: &Context, launch: &Launch) -> bool {
        let within = |sizes: [u32; 3], limits: [u32; 3]| {
            sizes.into_iter().zip(limits).all(|(size, limit)| (1..=limit).contains(&size))
        };
        if launch.shared_bytes > self.max_shared_bytes as usize {
            let most = Attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
            // SAFETY: the caller's contract is the same.
            self.max_shared_bytes = unsafe { attribute(context, self.handle as CUfunction, most) };
        }
        (self.params.is_empty() || !launch.args.is_null())
            && within(launch.grid, [i32::MAX as u32, 65535, 65535])
            && within(launch.block, [1024, 1024, 64])
            && launch.block.iter().product::<u32>() <= self.max_threads
            && launch.shared_bytes <= self.max_shared_bytes as usize
    }
}

/// It is zero for a handle that is not a function's.
///
/// # Safety
///
/// `function` is loaded.
unsafe fn attribute(context: &Context, function: CUfunction, which: Attribute) -> u32 {
    let mut value = 0;
    // SAFETY: the caller vouches for the function.
    _ = unsafe { call!(context, cuFuncGetAttribute(&mut value, which, function)) };
    value as u32
}
