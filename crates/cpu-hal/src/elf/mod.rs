//! The kernel libraries that iree-compile's `llvm-cpu` backend makes.

mod abi;
#[cfg_attr(target_arch = "x86_64", path = "x86_64.rs")]
#[cfg_attr(target_arch = "aarch64", path = "aarch64.rs")]
mod arch;
mod image;

use std::ffi::CStr;
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{AsRawFd, FromRawFd};
use std::sync::Arc;
use std::{iter, slice};

use hal_core::{KernelInfo, Param, Result, SourceLocation, backend, ensure, error};
pub(crate) use image::check;
use smallvec::SmallVec;

use crate::launch::{Argument, Code, Entry, Executable, Launch};
use crate::memory::pointer;

/// The compiler assumes this of every binding, and uses aligned vector loads.
const BINDING_ALIGNMENT: u32 = 64;

pub(crate) fn formats() -> Vec<String> {
    ["embedded", "system"].map(|linkage| format!("{linkage}-elf-{}", arch::NAME)).into()
}

/// # Safety
///
/// The image's code is sound, and its tables are as the ABI says.
pub(crate) unsafe fn load(image: &[u8]) -> Result<Box<dyn backend::Executable>> {
    check(image)?;
    // SAFETY: the caller vouches for the initializers, the query function and what it returns.
    unsafe {
        let library = Arc::new(Library::open(image)?);
        let exports = &library.tables()?.exports;
        let kernels = (0..exports.count as usize).map(|index| {
            let function = *exports.functions.add(index);
            let export = Export { function, library: library.clone() };
            Ok((describe(exports, index)?, Entry(Arc::new(export))))
        });
        Ok(Box::new(kernels.collect::<Result<Executable>>()?))
    }
}

/// The fields drop in order. The dynamic loader knows a library by its path, so the descriptor in
/// that path must not be reused while the library is loaded.
struct Library {
    code: libloading::Library,
    _file: File,
    environment: abi::Environment,
}

impl Library {
    /// The contract is that of [`load`].
    unsafe fn open(image: &[u8]) -> Result<Self> {
        // SAFETY: the name ends in a NUL.
        let descriptor = unsafe { libc::memfd_create(c"cpu-hal".as_ptr(), libc::MFD_CLOEXEC) };
        if descriptor < 0 {
            return Err(io::Error::last_os_error().into());
        }
        // SAFETY: the descriptor is new, so it is ours alone.
        let mut file = unsafe { File::from_raw_fd(descriptor) };
        file.write_all(image)?;
        let path = format!("/proc/self/fd/{}", file.as_raw_fd());
        // SAFETY: the caller vouches for the initializers.
        let code = unsafe { libloading::Library::new(path) }.map_err(|error| {
            let cause = std::error::Error::source(&error).unwrap_or(&error);
            error!(InvalidArgument, "the system cannot load the library: {cause}")
        })?;
        Ok(Self { code, _file: file, environment: abi::Environment::new(arch::features()) })
    }

    /// The contract is that of [`load`].
    unsafe fn tables(&self) -> Result<&abi::Library> {
        // SAFETY: the ABI gives the symbol this type.
        let query = unsafe { self.code.get::<abi::Query>(abi::QUERY) }.map_err(|_| {
            error!(Incompatible, "the library is not iree-compile's: it has no {}", abi::QUERY)
        })?;
        // SAFETY: the result is null, or points into the library.
        let tables = unsafe { query(abi::VERSION, &self.environment).as_ref() };
        // SAFETY: every version of the tables starts with a pointer to the same header.
        let tables = tables.filter(|it| unsafe { (*it.header).version } == abi::VERSION);
        let tables = tables.ok_or_else(|| {
            let version = abi::VERSION;
            error!(Incompatible, "the library's ABI is not version {version}: compile it again")
        })?;
        // SAFETY: as above.
        let sanitizer = unsafe { (*tables.header).sanitizer };
        ensure!(sanitizer == 0, Unsupported, "the library was compiled with a sanitizer");
        let imports = tables.imports.count;
        let constants = tables.constant_count;
        ensure!(imports == 0, Unsupported, "the library imports {imports} plugin function(s)");
        ensure!(constants == 0, Unsupported, "the library needs {constants} load-time constant(s)");
        Ok(tables)
    }
}

/// # Safety
///
/// Each table of `exports` is null or has an item `index`.
unsafe fn describe(exports: &abi::Exports, index: usize) -> Result<KernelInfo> {
    /// # Safety
    ///
    /// As for `describe`.
    unsafe fn item<'a, T>(table: *const T, index: usize) -> Option<&'a T> {
        // SAFETY: a table that is there has the item.
        (!table.is_null()).then(|| unsafe { &*table.add(index) })
    }

    // SAFETY: the caller's contract; names end in a NUL, and paths have their stated length.
    let (name, attributes, location) = unsafe {
        let name = item(exports.names, index).filter(|name| !name.is_null());
        let location = item(exports.locations, index).filter(|it| it.path_len > 0);
        (
            name.map(|name| CStr::from_ptr(*name).to_string_lossy().into_owned()),
            item(exports.attributes, index),
            location.map(|it| (slice::from_raw_parts(it.path, it.path_len as usize), it.line)),
        )
    };
    // A library compiled with no debug information has no names.
    let mut info = KernelInfo::new(name.unwrap_or_else(|| index.to_string()));
    let attributes = attributes
        .ok_or_else(|| error!(InvalidArgument, "kernel {:?} declares no layout", info.name))?;
    let binding = Param::Buffer { alignment: BINDING_ALIGNMENT };
    let bindings = iter::repeat_n(binding, attributes.binding_count.into());
    let constants = iter::repeat_n(Param::Value { size: 4 }, attributes.constant_count.into());
    info.params = Some(bindings.chain(constants).collect());
    let [x, y] = attributes.workgroup_size_xy;
    let z = attributes.workgroup_size_z;
    info.workgroup_size = Some([x, y, z.into()].map(|size| size.max(1)));
    info.shared_memory = u32::from(attributes.local_memory_pages) * abi::PAGE;
    info.location = location
        .map(|(path, line)| SourceLocation { file: String::from_utf8_lossy(path).into(), line });
    Ok(info)
}

struct Export {
    function: abi::Function,
    library: Arc<Library>,
}

impl Code for Export {
    unsafe fn launch(&self, launch: &Launch<'_>) -> Result<()> {
        let mut constants = SmallVec::<[u32; 64]>::new();
        let (mut bindings, mut lengths) = <(SmallVec<[_; 16]>, SmallVec<[_; 16]>)>::default();
        for argument in &launch.arguments {
            match *argument {
                Argument::Value(bytes, _) => constants.push(bytemuck::pod_read_unaligned(bytes)),
                Argument::Buffer(extent) => {
                    bindings.push(pointer(extent));
                    lengths.push(extent.len);
                }
            }
        }
        // The device's limits and the declared parameters keep each number within its field.
        let [size_x, size_y, size_z] = launch.workgroup_size;
        let [x, y, z] = launch.grid;
        let dispatch = abi::Dispatch {
            workgroup_size_xy: [size_x, size_y],
            workgroup_size_z: size_z as u16,
            constant_count: constants.len() as u16,
            grid_xy: [x, y],
            grid_z: z as u16,
            max_concurrency: launch.workers.threads().try_into().unwrap_or(u8::MAX),
            binding_count: bindings.len() as u8,
            constants: constants.as_ptr(),
            bindings: bindings.as_ptr(),
            binding_lengths: lengths.as_ptr(),
        };
        launch.for_each(|place| {
            let [x, y, z] = place.id;
            let workgroup = abi::Workgroup {
                id_xy: [x, y],
                id_z: z as u16,
                reserved: 0,
                processor: place.thread as u32,
                local_memory: place.shared,
                local_memory_len: launch.shared_memory,
            };
            let environment = &self.library.environment;
            // SAFETY: the structures are complete, and the caller vouches for the kernel.
            let code = unsafe { arch::call(self.function, environment, &dispatch, &workgroup) };
            ensure!(code == 0, Aborted, "workgroup {:?} returned {code}", place.id);
            Ok(())
        })
    }
}
