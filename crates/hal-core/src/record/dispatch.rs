//! Recording dispatches, with their arguments checked against the kernel's parameters.

use super::arg::{ArgKind, Field};
use super::steps::REPORT;
use super::{Arg, AsGrid, Count, Operand, Recorder, Struct};
use crate::ir::{Access, Grid, Patched, Region};
use crate::{Error, Kernel, Param, ParamUse, Result, ScalarKind, ensure, error};

/// CUDA's limit on a kernel's parameters, which is far above any use on other devices too.
pub(super) const MAX_ARGUMENT_BYTES: usize = 32764;

impl Recorder {
    /// Runs `kernel` once for each workgroup of `grid`, which may have
    /// [variables](crate::Variable).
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
    /// # Errors
    ///
    /// `InvalidArgument` or `OutOfRange` if the arguments do not match the kernel's parameters, or
    /// the grid is past a limit. A grid with variables is checked as each submission is sent.
    ///
    /// # Safety
    ///
    /// These hold for every submission: with any buffers in the slots, and any values that the
    /// variables admit.
    ///
    /// - The kernel is sound with this grid and these arguments.
    /// - It touches only the bytes that the arguments name, in [structs](Struct) and by
    ///   [`uses`](crate::uses) included, and its executable's globals.
    /// - It writes none that is declared [`read`](crate::Buffer::read). Where its PTX shows that it
    ///   does, the dispatch is ordered as a write all the same.
    /// - Under [`Order::Explicit`](crate::Order::Explicit), no command between the same two barriers
    ///   races with it.
    /// - It touches only the backed bytes of a [growable](crate::Device::reserve) buffer.
    #[doc(alias = "cuLaunchKernel")]
    pub unsafe fn dispatch(
        &mut self,
        kernel: &Kernel,
        grid: impl AsGrid,
        args: &[Arg<'_>],
    ) -> Result<()> {
        let grid = grid.counts();
        self.record("dispatch", |rec| rec.dispatch_over(kernel, grid, args))
    }

    fn dispatch_over(&mut self, kernel: &Kernel, grid: [Count; 3], args: &[Arg<'_>]) -> Result<()> {
        let fixed = grid.map(Count::fixed);
        let known = if let [Some(x), Some(y), Some(z)] = fixed { Some([x, y, z]) } else { None };
        self.check_dispatch(kernel, known, args)?;
        grid.iter().try_for_each(|count| self.table.check_count(count))?;
        let largest = largest_grid(kernel, || {
            let [x, y, z] = grid.map(|count| self.table.largest(&count));
            Ok([x?, y?, z?])
        })?;
        if !fixed.contains(&Some(0)) {
            for (axis, count) in grid.iter().enumerate().filter(|(_, it)| it.fixed().is_none()) {
                let (region, divisor) = self.table.count(count);
                self.list.patch(region, Patched::Grid { axis, divisor });
            }
            self.push_arguments(kernel, args);
            self.push_dispatch(
                kernel,
                Grid::Direct(fixed.map(|count| count.unwrap_or(1))),
                largest,
            );
        }
        Ok(())
    }

    /// Like [`dispatch`](Self::dispatch), over the grid that the device finds in the first three
    /// `u32`s of `counts` when it gets there.
    ///
    /// The counts pass through the host, which does not hold up the submitter but leaves the queue
    /// idle for a moment. Counts that `dispatch` would refuse fail the submission at that point.
    ///
    /// ```
    /// # fn main() -> hal_core::Result<()> {
    /// # let device = cpu_hal::open("cpu")?;
    /// let mark = cpu_hal::kernel(&device, "mark", |group| {
    ///     Ok(group.buffer::<u32>(0)?[group.index()].set(1))
    /// })?;
    /// let (counts, marks) = (device.upload(&[2u32, 1, 1])?, device.upload(&[0u32; 3])?);
    /// let mut rec = device.record();
    /// // SAFETY: each of the two workgroups writes a word of its own.
    /// unsafe { rec.dispatch_indirect(&mark, &counts, hal_core::args![marks])? };
    /// device.queue(0).submit(&rec.finish()?).send()?;
    /// assert_eq!(marks.download::<u32>()?, [1, 1, 0]);
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// Those of `dispatch`, and `OutOfRange` or `InvalidArgument` unless `counts` has three aligned
    /// `u32`s.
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
            let wanted = REPORT.len;
            let len = counts.len();
            ensure!(len >= wanted, OutOfRange, "the counts need {wanted} bytes, but have {len}");
            rec.table
                .check(&rec.device, &counts, 4)
                .map_err(|error| error.context("the counts"))?;
            rec.check_dispatch(kernel, None, args)?;
            let largest =
                largest_grid(kernel, || Err(error!(Unsupported, "an indirect grid has no bound")))?;

            rec.list.operand(Region { len: wanted, ..rec.table.region(&counts, 4) });
            rec.push_arguments(kernel, args);
            rec.push_dispatch(kernel, Grid::Indirect, largest);
            Ok(())
        })
    }

    /// `grid` is given if it is known yet.
    fn check_dispatch(
        &self,
        kernel: &Kernel,
        grid: Option<[u32; 3]>,
        args: &[Arg<'_>],
    ) -> Result<()> {
        let configured = &*kernel.configured;
        let check = || {
            self.device.check_owns("it", kernel.device())?;
            kernel.check_workgroup_size()?;
            grid.map_or(Ok(()), |grid| configured.check_grid(configured.in_workgroups(grid)))?;
            if let Some(params) = &configured.info.params {
                let wanted = params.len();
                let given = args.iter().filter(|it| is_passed(it)).count();
                ensure!(
                    wanted == given,
                    InvalidArgument,
                    "it takes {wanted} arguments, but was given {given}"
                );
            }
            let mut bytes = 0usize;
            for (index, (arg, param, usage)) in with_params(kernel, args).enumerate() {
                check_fits(Shape::of(arg), param, usage)
                    .and_then(|()| self.check_argument(arg, param))
                    .map_err(|error| error.context(format_args!("argument {index}")))?;
                bytes = bytes.saturating_add(arg.size());
            }
            ensure!(
                bytes <= MAX_ARGUMENT_BYTES,
                OutOfRange,
                "{bytes} bytes of arguments is past the limit of {MAX_ARGUMENT_BYTES}"
            );
            Ok(())
        };
        check().map_err(|error| configured.blame(error))
    }

    fn check_argument(&self, arg: &Arg<'_>, param: Option<Param>) -> Result<()> {
        match &arg.0 {
            ArgKind::Buffer(operand) | ArgKind::Uses(operand) => {
                self.table.check(&self.device, operand, alignment(param))
            }
            ArgKind::Value(..) => Ok(()),
            ArgKind::Variable(variable) => self.table.check_variable(*variable),
            ArgKind::Struct(it) => self.check_fields(it),
            ArgKind::Described(descriptor, operand) => {
                descriptor.check(&self.device, operand.len())?;
                self.table.check(&self.device, operand, descriptor.alignment())
            }
        }
    }

    fn check_fields(&self, Struct { bytes, fields }: &Struct<'_>) -> Result<()> {
        let mut free_from = 0;
        fields.iter().try_for_each(|Field { offset, value }| {
            let mut check = || {
                let is_field = !matches!(value.0, ArgKind::Struct(_) | ArgKind::Uses(_));
                ensure!(is_field, InvalidArgument, "neither a struct nor `uses` can be a field");
                ensure!(*offset >= free_from, InvalidArgument, "it overlaps the field before");
                let size = value.size();
                let len = bytes.len();
                free_from = offset.saturating_add(size);
                ensure!(free_from <= len, OutOfRange, "its {size} bytes end past the {len} of all");
                self.check_argument(value, None)
            };
            check().map_err(|error| error.context(format_args!("the field at byte {offset}")))
        })
    }

    fn push_arguments(&mut self, kernel: &Kernel, args: &[Arg<'_>]) {
        for (arg, param, usage) in with_params(kernel, args) {
            self.push_argument(&as_used(*arg, usage, 0), alignment(param), usage);
        }
    }

    #[inline]
    pub(super) fn push_argument(
        &mut self,
        arg: &Arg<'_>,
        alignment: u32,
        usage: Option<&ParamUse>,
    ) {
        match &arg.0 {
            ArgKind::Buffer(operand) => {
                self.list.buffer_argument(self.table.region(operand, alignment))
            }
            ArgKind::Uses(operand) => _ = self.list.operand(self.table.region(operand, 1)),
            &ArgKind::Value(bytes, kind) => _ = self.list.value_argument(bytes, kind),
            ArgKind::Struct(Struct { bytes, fields }) => {
                let at = self.list.value_argument(bytes, None);
                for &Field { offset, value } in fields {
                    self.put(at + offset, &as_used(value, usage, offset));
                }
            }
            ArgKind::Variable(_) | ArgKind::Described(..) => {
                let at = self.list.value_argument(&vec![0; arg.size()], arg.scalar_kind());
                self.put(at, arg);
            }
        }
    }

    /// Adds what the kernel uses beside its arguments, and the dispatch. `largest` is from
    /// [`largest_grid`].
    pub(super) fn push_dispatch(&mut self, kernel: &Kernel, grid: Grid, largest: [u32; 3]) {
        for len in kernel.configured.scratch_lens(largest) {
            if len == 0 {
                self.list.value_argument(&0u64.to_ne_bytes(), None);
            } else {
                let scratch = self.scratch(len).overwrite();
                self.list.buffer_argument(self.table.region(&scratch, 1));
            }
        }
        for (global, access) in &*kernel.globals {
            // The user cannot reach a token, and so could not clear an error in it.
            let access =
                if global.allocation.is_token { Access::MayWrite.min(*access) } else { *access };
            self.list.operand(self.table.region(&global.write().with_access(access), 1));
        }
        self.list.dispatch(&kernel.configured, grid);
    }

    /// Has `arg` written over the next dispatch's values, from byte `at` on.
    fn put(&mut self, at: usize, arg: &Arg<'_>) {
        let word = Patched::Value { at, len: arg.size() };
        match &arg.0 {
            ArgKind::Value(bytes, _) => self.list.overwrite_value(at, bytes),
            ArgKind::Buffer(operand) => self.list.patch(self.table.region(operand, 1), word),
            ArgKind::Variable(variable) => {
                self.list.patch(self.table.variable_region(*variable), word)
            }
            &ArgKind::Described(descriptor, ref operand) => {
                let region = self.table.region(operand, descriptor.alignment());
                self.list.patch(region, Patched::Descriptor { at, descriptor: descriptor.clone() });
            }
            ArgKind::Struct(_) | ArgKind::Uses(_) => unreachable!("these are refused as fields"),
        }
    }
}

/// The workgroups that the hidden scratch memory of `kernel` is for. Only if it has some is `largest`
/// asked for its largest grid.
pub(super) fn largest_grid(
    kernel: &Kernel,
    largest: impl FnOnce() -> Result<[u32; 3]>,
) -> Result<[u32; 3]> {
    let kernel = &*kernel.configured;
    if kernel.scratch.iter().all(|&bytes| bytes == 0) {
        return Ok([0; 3]);
    }
    let explain = |error: Error| {
        kernel.blame(error.context("sizing its scratch memory for its largest grid"))
    };
    largest().map(|grid| kernel.in_workgroups(grid)).map_err(explain)
}

fn is_passed(arg: &Arg<'_>) -> bool {
    !matches!(arg.0, ArgKind::Uses(_))
}

/// Each argument with its parameter, if it is passed and the kernel's parameters are known.
fn with_params<'a, 'b>(
    kernel: &'a Kernel,
    args: &'a [Arg<'b>],
) -> impl Iterator<Item = (&'a Arg<'b>, Option<Param>, Option<&'a ParamUse>)> {
    let mut params = kernel.info().params.as_deref().unwrap_or_default().iter().copied();
    let mut uses = kernel.info().param_uses.iter();
    args.iter().map(move |arg| match is_passed(arg) {
        true => (arg, params.next(), uses.next()),
        false => (arg, None, None),
    })
}

/// `arg`, which is at `offset` of its parameter, as a write if the kernel may store through it.
fn as_used<'a>(mut arg: Arg<'a>, usage: Option<&ParamUse>, offset: usize) -> Arg<'a> {
    if let ArgKind::Buffer(operand) | ArgKind::Described(_, operand) = &mut arg.0
        && usage.is_some_and(|it| it.stores_through.contains(&(offset as u32)))
    {
        operand.access = operand.access.max(Access::MayWrite);
    }
    arg
}

/// What must fit a parameter, of an argument or of a declaration.
#[derive(Clone, Copy)]
pub(super) enum Shape {
    Pointer,
    Value { size: usize, kind: Option<ScalarKind> },
}

impl Shape {
    fn of(arg: &Arg<'_>) -> Self {
        match arg.0 {
            ArgKind::Buffer(_) => Self::Pointer,
            _ => Self::Value { size: arg.size(), kind: arg.scalar_kind() },
        }
    }
}

pub(super) fn check_fits(
    given: Shape,
    param: Option<Param>,
    usage: Option<&ParamUse>,
) -> Result<()> {
    let wanted = usage.and_then(|usage| usage.kind);
    let problem = match (given, param) {
        (Shape::Pointer, Some(Param::Value { size })) => {
            format!("a {size}-byte value is wanted, but a buffer")
        }
        (Shape::Pointer, _) if wanted == Some(ScalarKind::Float) => {
            "a float is wanted, but a buffer".into()
        }
        (Shape::Pointer, _) => return Ok(()),
        (Shape::Value { size, .. }, Some(Param::Buffer { .. })) => {
            format!("a buffer is wanted, but a {size}-byte value")
        }
        (Shape::Value { size: given, .. }, Some(Param::Value { size }))
            if size as usize != given =>
        {
            format!("{size} bytes are wanted, but a {given}-byte value")
        }
        (Shape::Value { size, .. }, Some(Param::Word)) if size != 8 => {
            format!("a buffer or 8 bytes are wanted, but a {size}-byte value")
        }
        (Shape::Value { kind, .. }, _) => return ScalarKind::check(wanted, kind),
    };
    Err(error!(InvalidArgument, "{problem} was given"))
}

pub(super) fn alignment(param: Option<Param>) -> u32 {
    match param {
        Some(Param::Buffer { alignment }) => alignment.max(1),
        _ => 1,
    }
}
