//! Recording dispatches, with their arguments checked against the kernel's parameters.

use super::operand::ArgKind;
use super::steps::COUNTS;
use super::{Arg, Operand, Recorder};
use crate::ir::{Access, Grid, Region};
use crate::{Dimensions, Kernel, Param, Result, ensure, error};

/// CUDA's limit on a kernel's parameters, which is far above any use on other devices too.
const MAX_ARGUMENT_BYTES: usize = 32764;

impl Recorder {
    /// Runs `kernel` once for each workgroup of `grid`.
    ///
    /// ```
    /// # fn main() -> hal_core::Result<()> {
    /// # let device = cpu_hal::open("cpu")?;
    /// # let saxpy = cpu_hal::kernel(&device, "saxpy", |group| {
    /// #     let (a, x, y) = (group.value::<f32>(0)?, group.buffer::<f32>(1)?, group.buffer::<f32>(2)?);
    /// #     Ok(y[group.index()].update(|y| a * x[group.index()].get() + y))
    /// # })?;
    /// let (x, y) = (device.upload(&[1.0f32, 2.0])?, device.upload(&[10.0f32, 20.0])?);
    /// let mut rec = device.record();
    /// // SAFETY: `saxpy` reads `x` and updates `y`, one item per workgroup.
    /// unsafe { rec.dispatch(&saxpy, 2, hal_core::args![3.0f32, x.read(), y.write()])? };
    /// device.queue(0).submit(&rec.finish()?).send()?.wait()?;
    /// assert_eq!(y.download::<f32>()?, [13.0, 26.0]);
    /// # Ok(()) }
    /// ```
    ///
    /// # Safety
    ///
    /// With these arguments the kernel is sound, touches only the bytes they name, and writes none
    /// that is declared [`read`](crate::Buffer::read). Nothing that may overlap with it (work on
    /// another queue, or its neighbours under [`Order::Explicit`](crate::Order::Explicit)) races
    /// with it.
    pub unsafe fn dispatch(
        &mut self,
        kernel: &Kernel,
        grid: impl Dimensions,
        args: &[Arg<'_>],
    ) -> Result<()> {
        let grid = grid.xyz();
        self.record("dispatch", |rec| {
            rec.check_dispatch(kernel, Grid::Fixed(grid), args)?;
            if !grid.contains(&0) {
                rec.push_dispatch(kernel, Grid::Fixed(grid), args);
            }
            Ok(())
        })
    }

    /// Like [`dispatch`](Self::dispatch), over the grid that the device finds in the first three
    /// `u32`s of `counts` when it gets there.
    ///
    /// The counts pass through the host, which does not hold up the submitter but leaves the queue
    /// idle for a moment. Counts that `dispatch` would refuse fail the submission at that point.
    ///
    /// # Safety
    ///
    /// As for [`dispatch`](Self::dispatch), with whatever grid `counts` will hold.
    pub unsafe fn dispatch_indirect<'a>(
        &mut self,
        kernel: &Kernel,
        counts: impl Into<Operand<'a>>,
        args: &[Arg<'_>],
    ) -> Result<()> {
        let counts = counts.into().with_access(Access::Read);
        self.record("dispatch_indirect", |rec| {
            let (wanted, len) = (COUNTS.len, counts.len());
            ensure!(len >= wanted, OutOfRange, "the counts need {wanted} bytes, but have {len}");
            rec.table
                .check(&rec.device, &counts, 4)
                .map_err(|error| error.context("the counts"))?;
            rec.check_dispatch(kernel, Grid::Indirect, args)?;

            rec.list.operand(Region { len: wanted, ..rec.table.region(&counts, 4) });
            rec.push_dispatch(kernel, Grid::Indirect, args);
            rec.reports_len = COUNTS.len;
            Ok(())
        })
    }

    fn check_dispatch(&self, kernel: &Kernel, grid: Grid, args: &[Arg<'_>]) -> Result<()> {
        let info = kernel.info();
        let check = || {
            self.device.check_owns("it", &kernel.device)?;
            kernel.check_workgroup_size()?;
            if let Grid::Fixed(grid) = grid {
                kernel.configured.check_grid(grid)?;
            }
            if let Some(params) = &info.params {
                let (wanted, given) = (params.len(), args.len());
                ensure!(
                    wanted == given,
                    InvalidArgument,
                    "it takes {wanted} arguments, but was given {given}"
                );
            }
            let (mut bytes, params) = (0, info.params.as_deref());
            for (index, arg) in args.iter().enumerate() {
                let checked = self.check_argument(arg, params.map(|params| params[index]));
                bytes +=
                    checked.map_err(|error| error.context(format_args!("argument {index}")))?;
            }
            ensure!(
                bytes <= MAX_ARGUMENT_BYTES,
                OutOfRange,
                "{bytes} bytes of arguments is past the limit of {MAX_ARGUMENT_BYTES}"
            );
            Ok(())
        };
        check().map_err(|error| error.context(format_args!("kernel {:?}", info.name)))
    }

    /// Returns the argument's size.
    fn check_argument(&self, arg: &Arg<'_>, param: Option<Param>) -> Result<usize> {
        let given = match arg.0 {
            ArgKind::Buffer(_) => 8,
            ArgKind::Value(bytes) => bytes.len(),
        };
        let problem = match (&arg.0, param) {
            (ArgKind::Buffer(_), Some(Param::Value { size })) => {
                format!("a {size}-byte value is wanted, but a buffer was given")
            }
            (ArgKind::Buffer(operand), _) => {
                return self.table.check(&self.device, operand, alignment(param)).map(|()| given);
            }
            (ArgKind::Value(_), Some(Param::Buffer { .. })) => {
                format!("a buffer is wanted, but a {given}-byte value was given")
            }
            (ArgKind::Value(_), Some(Param::Value { size })) if size as usize != given => {
                format!("{size} bytes are wanted, but a {given}-byte value was given")
            }
            (ArgKind::Value(_), Some(Param::Word)) if given != 8 => {
                format!("a buffer or 8 bytes are wanted, but a {given}-byte value was given")
            }
            (ArgKind::Value(_), _) => return Ok(given),
        };
        Err(error!(InvalidArgument, "{problem}"))
    }

    fn push_dispatch(&mut self, kernel: &Kernel, grid: Grid, args: &[Arg<'_>]) {
        let params = kernel.info().params.as_deref();
        for (index, arg) in args.iter().enumerate() {
            match &arg.0 {
                ArgKind::Buffer(operand) => {
                    let alignment = alignment(params.map(|params| params[index]));
                    self.list.buffer_argument(self.table.kernel_region(operand, alignment));
                }
                ArgKind::Value(bytes) => self.list.value_argument(bytes),
            }
        }
        self.list.dispatch(&kernel.configured, grid);
    }
}

fn alignment(param: Option<Param>) -> u32 {
    match param {
        Some(Param::Buffer { alignment }) => alignment.max(1),
        _ => 1,
    }
}
