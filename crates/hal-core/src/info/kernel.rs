//! What an executable says about its kernels.

use std::any::TypeId;

use crate::{Result, error};

/// A kernel's name, parameters and launch shape, as its executable declares them.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct KernelInfo {
    /// The name that [`Executable::kernel`](crate::Executable::kernel) finds it by.
    pub name: String,
    /// The parameters in order, or `None` where the executable does not tell.
    pub params: Option<Vec<Param>>,
    /// What the code shows of each parameter. It is empty where there is no PTX to show it.
    pub param_uses: Vec<ParamUse>,
    /// Threads per workgroup, if the executable declares them.
    pub workgroup_size: Option<[u32; 3]>,
    /// Workgroups per cluster, if the executable declares them.
    pub cluster_size: Option<[u32; 3]>,
    /// Bytes of dynamic shared memory per workgroup.
    pub shared_memory: u32,
    /// Where the kernel came from, if the executable has debug information.
    pub location: Option<SourceLocation>,
}

impl KernelInfo {
    /// A kernel of which only the name is known.
    pub fn new(name: impl Into<String>) -> Self {
        Self {
            name: name.into(),
            params: None,
            param_uses: Vec::new(),
            workgroup_size: None,
            cluster_size: None,
            shared_memory: 0,
            location: None,
        }
    }
}

impl From<&str> for KernelInfo {
    fn from(name: &str) -> Self {
        Self::new(name)
    }
}

/// One parameter of a kernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Param {
    /// A pointer into a buffer.
    Buffer {
        /// The address must be a multiple of this power of two.
        alignment: u32,
    },
    /// A scalar or a struct, passed by value.
    Value {
        /// Its size in bytes.
        size: u32,
    },
    /// Eight bytes that may be a pointer or a value: C signatures lose the difference.
    Word,
}

/// What a kernel's code shows of one of its parameters.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct ParamUse {
    /// The kind of number that it is declared as. A pointer counts as an integer.
    pub kind: Option<ScalarKind>,
    /// The byte offsets of the pointers in it that the kernel may store through. A parameter that is
    /// itself a pointer has only offset 0.
    pub stores_through: Vec<u32>,
    /// Whether some of it goes where the code cannot be followed: to memory, or to a function with
    /// no body. The kernel may then store through it unseen.
    pub escapes: bool,
}

impl ParamUse {
    /// Whether the code shows that the kernel never stores through it.
    pub fn is_read_only(&self) -> bool {
        self.stores_through.is_empty() && !self.escapes
    }
}

/// The two kinds of number, whose bits mean different things.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ScalarKind {
    /// Signed or unsigned.
    Integer,
    /// `f32` or `f64`.
    Float,
}

impl ScalarKind {
    /// The kind of `T`, if that is one of Rust's own numbers.
    pub fn of<T: 'static>() -> Option<Self> {
        macro_rules! is_any {
            ($($number:ty),*) => { $(TypeId::of::<T>() == TypeId::of::<$number>())||* };
        }
        if is_any!(f32, f64) {
            Some(Self::Float)
        } else {
            is_any!(u8, i8, u16, i16, u32, i32, u64, i64, usize, isize).then_some(Self::Integer)
        }
    }

    /// Refuses a value of the `given` kind for a parameter of the `wanted` one, if both are known.
    ///
    /// # Errors
    ///
    /// `InvalidArgument` if they differ.
    pub fn check(wanted: Option<Self>, given: Option<Self>) -> Result<()> {
        let problem = match (wanted, given) {
            (Some(Self::Float), Some(Self::Integer)) => "a float is wanted, but an integer",
            (Some(Self::Integer), Some(Self::Float)) => "an integer is wanted, but a float",
            _ => return Ok(()),
        };
        Err(error!(InvalidArgument, "{problem} was given"))
    }
}

/// A line of a source file.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct SourceLocation {
    /// The path as the compiler saw it.
    pub file: String,
    /// The line, counted from 1.
    pub line: u32,
}

/// How many of a kernel's workgroups the device runs at once, from [`Kernel::occupancy`](crate::Kernel::occupancy).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Occupancy {
    /// On one of its [compute units](crate::DeviceInfo::compute_units).
    pub workgroups_per_unit: u32,
    /// On all of them, in whole clusters. This is the largest cooperative grid.
    pub workgroups: u32,
}
