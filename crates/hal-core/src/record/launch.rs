//! Kernels whose contract is declared once, and their safe launches.

use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;

use smallvec::SmallVec;

use super::Recorder;
use super::arg::ArgKind;
use super::dispatch::{self, MAX_ARGUMENT_BYTES, Shape};
use super::signature::private::{Declared, Passed};
use super::signature::{Arguments, Signature};
use crate::ir::kernel::check_apart;
use crate::ir::{Access, Given, Grid, Word};
use crate::{Kernel, Result, ensure, error};

/// A kernel with the signature `S`, which is safe to [launch](Recorder::launch). It comes from
/// [`Kernel::declare`].
pub struct TypedKernel<S> {
    declaration: Arc<Declaration>,
    signature: PhantomData<fn() -> S>,
}

struct Declaration {
    /// It has a contract, which trusts its arguments to match `S`. So users never get this handle.
    kernel: Kernel,
    /// For each parameter that the kernel has, what an array there must be aligned to.
    alignments: Vec<u32>,
}

impl Kernel {
    /// States this kernel's parameters, bounds and grid, after which every launch of it is safe.
    ///
    /// `S` is a tuple of [parameters](crate::signature). `grid` is given each launch's values and the
    /// [`Bounds`](crate::signature::Bounds) of its arrays. It refuses those that the kernel cannot
    /// run with, and returns the grid. With variables among the arguments, it runs as each submission is sent.
    ///
    /// ```
    /// # fn main() -> hal_core::Result<()> {
    /// # let device = cpu_hal::open("cpu")?;
    /// # let kernel = cpu_hal::kernel(&device, "saxpy", |group| {
    /// #     let (a, x, y) = (group.value::<f32>(0)?, group.buffer::<f32>(1)?, group.buffer::<f32>(2)?);
    /// #     let items = (256 * group.index()..group.value::<u32>(3)? as usize).take(256);
    /// #     Ok(items.for_each(|i| y[i].update(|y| a * x[i].get() + y)))
    /// # })?;
    /// use hal_core::{In, InOut};
    ///
    /// // SAFETY: saxpy(a, x, y, n) touches the first `n` elements, 256 in each workgroup.
    /// let saxpy = unsafe {
    ///     kernel.declare::<(f32, In<f32>, InOut<f32>, u32)>(|(_, x, y, n)| {
    ///         x.require([n])?;
    ///         y.require([n])?;
    ///         Ok([n.div_ceil(256), 1, 1])
    ///     })
    /// }?;
    ///
    /// let (x, y) = (device.array(&[1.0, 2.0])?, device.array(&[10.0, 20.0])?);
    /// device.queue(0).launch(&saxpy, (3.0, &x, &y, 2)).send()?;
    /// assert_eq!(y.download()?, [13.0, 26.0]);
    /// assert!(device.queue(0).launch(&saxpy, (3.0, &x, &y, 3)).send().is_err());
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// `InvalidArgument` if the kernel has no workgroup size, or its code contradicts `S`: in the
    /// number of parameters, their sizes, an integer for a float, or a store through an `In`.
    ///
    /// # Safety
    ///
    /// - `grid` depends on nothing but its argument.
    /// - Whenever it succeeds, the kernel is sound over that grid, whatever its arrays contain. It
    ///   touches only those and its executable's globals, writes no `In`, and reads no element of an
    ///   `Out` before writing it.
    ///
    /// The kernel may assume that a written array overlaps no other, and that each is aligned as declared.
    pub unsafe fn declare<S: Signature>(
        &self,
        grid: impl Fn(S::Seen) -> Result<[u32; 3]> + Send + Sync + 'static,
    ) -> Result<TypedKernel<S>> {
        let alignments = self.check_signature(&S::declared());
        let alignments =
            alignments.map_err(|it| self.configured.blame(it).with_operation("declare"))?;
        let kernel = self
            .with(|it| it.contract = Some(Arc::new(move |mut given| grid(S::see(&mut given)))))?;
        Ok(TypedKernel {
            declaration: Arc::new(Declaration { kernel, alignments }),
            signature: PhantomData,
        })
    }

    /// Returns the alignment of each parameter.
    fn check_signature(&self, signature: &[Declared]) -> Result<Vec<u32>> {
        self.check_workgroup_size()?;
        let info = self.info();
        let count = signature.iter().filter(|it| !matches!(it, Declared::GridOnly)).count();
        let wanted = info.params.as_ref().map_or(count, Vec::len);
        ensure!(
            wanted == count,
            InvalidArgument,
            "it has {wanted} parameters, but {count} are declared"
        );
        let mut bytes = 0;
        let mut check = |index: usize| {
            let (param, usage) =
                (info.params.as_ref().map(|it| it[index]), info.param_uses.get(index));
            match signature[index] {
                Declared::Value { size, kind } => {
                    bytes += size;
                    ensure!(
                        bytes <= MAX_ARGUMENT_BYTES,
                        OutOfRange,
                        "it ends past {MAX_ARGUMENT_BYTES} bytes"
                    );
                    dispatch::check_fits(Shape::Value { size, kind }, param, usage).map(|()| 1)
                }
                Declared::GridOnly => {
                    Err(error!(InvalidArgument, "`GridOnly` goes after the kernel's own"))
                }
                Declared::Array { access, alignment } => {
                    dispatch::check_fits(Shape::Pointer, param, usage)?;
                    ensure!(
                        access != Access::Read
                            || usage.is_none_or(|it| it.stores_through.is_empty()),
                        InvalidArgument,
                        "it is declared `In`, but the kernel stores through it"
                    );
                    Ok(alignment.max(dispatch::alignment(param)))
                }
            }
        };
        (0..count)
            .map(|index| check(index).map_err(|it| it.context(format_args!("parameter {index}"))))
            .collect()
    }
}

impl Recorder {
    /// Runs a [declared](Kernel::declare) kernel with a tuple of `arguments`.
    ///
    /// The order of all this command buffer's commands is then inferred, whatever its [`Order`](crate::Order).
    ///
    /// # Errors
    ///
    /// Those of the kernel's grid function, and `InvalidArgument` for an array that is misaligned, or
    /// is written and overlaps another. What depends on variables or on the buffers in slots is
    /// refused as each submission is sent.
    #[doc(alias = "cuLaunchKernel")]
    pub fn launch<S>(
        &mut self,
        kernel: &TypedKernel<S>,
        arguments: impl Arguments<S>,
    ) -> Result<()> {
        self.launch_passed(&kernel.declaration, arguments.pass().as_ref())
    }

    fn launch_passed(&mut self, declaration: &Declaration, args: &[Passed<'_>]) -> Result<()> {
        let Declaration { kernel, alignments } = declaration;
        self.record("launch", |rec| {
            let known =
                rec.check_launch(declaration, args).map_err(|it| kernel.configured.blame(it))?;
            let largest =
                dispatch::largest_grid(kernel, || rec.grid_at_upper_bounds(kernel, args))?;
            if known.is_some_and(|grid| grid.contains(&0)) {
                return Ok(());
            }
            for (index, Passed(arg)) in args.iter().enumerate() {
                rec.push_argument(arg, alignments.get(index).map_or(1, |it| *it), None);
                if index >= alignments.len() {
                    rec.list.withhold_argument();
                }
            }
            rec.push_dispatch(kernel, Grid::Direct(known.unwrap_or([1; 3])), largest);
            rec.needs_inference = true;
            Ok(())
        })
    }

    /// Returns the grid, unless variables decide it.
    fn check_launch(
        &self,
        declaration: &Declaration,
        args: &[Passed<'_>],
    ) -> Result<Option<[u32; 3]>> {
        let Declaration { kernel, alignments } = declaration;
        self.device.check_owns("it", kernel.device())?;
        let mut has_variables = false;
        for (index, Passed(arg)) in args.iter().enumerate() {
            has_variables |= matches!(arg.0, ArgKind::Variable(_));
            let checked = match &arg.0 {
                ArgKind::Buffer(array) => self.table.check(&self.device, array, alignments[index]),
                ArgKind::Variable(variable) => self.table.check_variable(*variable),
                _ => continue,
            };
            checked.map_err(|error| error.context(format_args!("parameter {index}")))?;
        }
        let arrays = args.iter().enumerate().filter_map(|(index, Passed(arg))| match &arg.0 {
            ArgKind::Buffer(array) => Some((index, array, array.access)),
            _ => None,
        });
        check_apart(arrays, |first, second| first.overlaps(second))?;
        (!has_variables).then(|| self.grid_at_upper_bounds(kernel, args)).transpose()
    }

    /// Asks the contract for the grid, with any variables at their upper bounds.
    fn grid_at_upper_bounds(&self, kernel: &Kernel, args: &[Passed<'_>]) -> Result<[u32; 3]> {
        let (mut values, mut arrays) =
            (SmallVec::<[u8; 128]>::new(), SmallVec::<[usize; 16]>::new());
        for Passed(arg) in args {
            match &arg.0 {
                ArgKind::Buffer(array) => arrays.push(array.len()),
                ArgKind::Value(bytes, _) => values.extend_from_slice(bytes),
                &ArgKind::Variable(variable) => {
                    let bound = Word::of(&self.table.upper_bound(variable).to_ne_bytes());
                    values.extend_from_slice(&bound.bytes()[..arg.size()]);
                }
                _ => unreachable!("no `Argument` is of another kind"),
            }
        }
        let kernel = &*kernel.configured;
        let contract = kernel.contract.as_ref().expect("the kernel is declared");
        let grid = contract(Given { values: &values, arrays: &arrays })?;
        kernel.check_grid(kernel.in_workgroups(grid)).map(|()| grid)
    }
}

impl<S> Clone for TypedKernel<S> {
    fn clone(&self) -> Self {
        Self { declaration: self.declaration.clone(), signature: PhantomData }
    }
}

impl<S> fmt::Debug for TypedKernel<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?} as {}", self.declaration.kernel, std::any::type_name::<S>())
    }
}
