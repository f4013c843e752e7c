//! The builder of command buffers, and its transfer commands.

use std::fmt;

use super::table::Table;
use super::{CommandBuffer, Operand, Slot};
use crate::ir::{Access, Builder, Order, Region};
use crate::trace::{self, Activity};
use crate::util::name::Name;
use crate::{ArraySlot, Device, ElementInfo, Error, Holds, Pod, Result, ensure};

/// Records commands into a [`CommandBuffer`], from [`Device::record`] or
/// [`Device::record_reusable`].
///
/// Each command is validated as it is recorded; one that is refused leaves the recorder as it was.
/// A command over no bytes or no workgroups does nothing. A command buffer holds up to 2²⁶ each of
/// commands, operands and bytes of arguments.
///
/// ```
/// # fn main() -> hal_core::Result<()> {
/// # let device = cpu_hal::open("cpu")?;
/// let (a, b) = (device.allocate(8)?, device.allocate(8)?);
/// let mut rec = device.record();
/// rec.fill(&a, 1u32)?;
/// rec.update(&a.slice(4..)?, &[2u32])?;
/// rec.copy(&a, &b)?; // after both, with no barrier
/// device.queue(0).submit(&rec.finish()?).send()?;
/// assert_eq!(b.download::<u32>()?, [1, 2]);
/// # Ok(()) }
/// ```
pub struct Recorder {
    pub(super) device: Device,
    /// The list that commands go to: the command buffer's own, or else the innermost open body.
    pub(super) list: Builder,
    /// The lists around that one, outermost first.
    pub(super) enclosing: Vec<Builder>,
    pub(super) table: Table,
    order: Order,
    pub(super) label: Name,
    /// The data of every update, which [`finish`](Self::finish) moves to pinned memory.
    pub(super) updates: Vec<u8>,
    /// Whether it has what cannot be ordered by hand: children, whose scratch memory their parent
    /// cannot see, or safe launches, whose callers promise nothing.
    pub(super) needs_inference: bool,
    _span: Option<trace::Span>,
}

impl Recorder {
    pub(crate) fn new(device: &Device) -> Self {
        Self {
            device: device.clone(),
            list: Builder::default(),
            enclosing: Vec::new(),
            table: Table::new(),
            order: Order::default(),
            label: Name::default(),
            updates: Vec::new(),
            needs_inference: false,
            _span: trace::span(Activity::Record),
        }
    }

    pub(crate) fn reusable(self) -> Self {
        Self { list: Builder::reusable(), ..self }
    }

    /// Chooses how all of this command buffer's commands are ordered.
    #[must_use]
    pub fn with_order(mut self, order: Order) -> Self {
        self.order = order;
        self
    }

    /// Names the command buffer in errors, traces and snapshots.
    #[must_use]
    pub fn with_label(mut self, label: &str) -> Self {
        self.label = Name::new(label);
        self
    }

    /// Adds a slot, to which each submission binds a buffer of at least `len` bytes.
    pub fn slot(&mut self, len: usize) -> Slot {
        self.table.slot(len, None)
    }

    /// Adds a slot, to which each submission binds an array of at least `len` elements.
    pub fn array_slot<T: Pod>(&mut self, len: usize) -> ArraySlot<T> {
        ArraySlot::new(len, |bytes| self.table.slot(bytes, Some(ElementInfo::of::<T>())))
    }

    /// Sets aside `len` bytes of device memory that each submission has to itself while it runs.
    /// They are aligned like a new buffer, and start with unspecified contents.
    ///
    /// All the command buffers that are sent to one queue share one block, as large as the largest
    /// needs. It is allocated when one is first sent or [prepared](crate::Queue::prepare), and kept
    /// while any of them lives.
    ///
    /// ```
    /// # fn main() -> hal_core::Result<()> {
    /// # let device = cpu_hal::open("cpu")?;
    /// let (a, b) = (device.upload(&[1u32])?, device.upload(&[2u32])?);
    /// let mut rec = device.record_reusable();
    /// let spare = rec.scratch(4);
    /// rec.copy(&a, spare)?;
    /// rec.copy(&b, &a)?;
    /// rec.copy(spare, &b)?;
    /// device.queue(0).submit(&rec.finish()?).send()?;
    /// assert_eq!(b.download::<u32>()?, [1]);
    /// # Ok(()) }
    /// ```
    pub fn scratch(&mut self, len: usize) -> Slot {
        self.table.scratch(len)
    }

    /// Sets aside `len` elements of [`scratch`](Self::scratch) memory.
    pub fn array_scratch<T: Pod>(&mut self, len: usize) -> ArraySlot<T> {
        ArraySlot::new(len, |bytes| self.scratch(bytes))
    }

    /// Fills `target`, which must be aligned like `value`, with copies of it.
    ///
    /// `value` has 1, 2 or 4 bytes, or is a wider value that repeats its first four, such as zero.
    ///
    /// # Errors
    ///
    /// `InvalidArgument` for any other value, or unless `target` is a whole number of them, aligned
    /// and of this device.
    #[doc(alias = "cuMemset")]
    pub fn fill<'a, T: Pod>(
        &mut self,
        target: impl Into<Operand<'a>> + Holds<T>,
        value: T,
    ) -> Result<()> {
        let target = target.into().with_access(Access::Overwrite);
        self.record("fill", |rec| rec.fill_bytes(&target, bytemuck::bytes_of(&value)))
    }

    fn fill_bytes(&mut self, target: &Operand<'_>, value: &[u8]) -> Result<()> {
        let len = target.len();
        let size = value.len();
        let width = size.min(4);
        ensure!(
            width.is_power_of_two() && value.chunks(width).all(|part| part == &value[..width]),
            InvalidArgument,
            "the {size}-byte value does not repeat every 1, 2 or 4 bytes: use `update`"
        );
        ensure!(
            len.is_multiple_of(size),
            InvalidArgument,
            "{len} bytes are not a whole number of {size}-byte values"
        );
        self.table.check(&self.device, target, width as u32)?;
        if len > 0 {
            let pattern = u32::from_ne_bytes(std::array::from_fn(|index| value[index % width]));
            self.list.fill(self.table.region(target, width as u32), pattern, width as u8);
        }
        Ok(())
    }

    /// Overwrites all of `target` with `data`, which is copied now.
    ///
    /// # Errors
    ///
    /// `InvalidArgument` if the lengths differ, or `target` is another device's.
    #[doc(alias = "cuMemcpyHtoD")]
    pub fn update<'a, T: Pod>(
        &mut self,
        target: impl Into<Operand<'a>> + Holds<T>,
        data: &[T],
    ) -> Result<()> {
        let target = target.into().with_access(Access::Overwrite);
        let data = bytemuck::cast_slice(data);
        self.record("update", |rec| {
            check_equal_lengths(data.len(), target.len())?;
            rec.table.check(&rec.device, &target, 1)?;
            if !data.is_empty() {
                let source = Region::update(rec.updates.len(), data.len());
                rec.updates.extend_from_slice(data);
                rec.list.copy(source, rec.table.region(&target, 1));
            }
            Ok(())
        })
    }

    /// Copies `source` to `target`, which must be as long and must not overlap it.
    ///
    /// # Errors
    ///
    /// `InvalidArgument` if they differ in length or type, or overlap, or either is another device's. An
    /// overlap that only a binding table makes is refused when that is sent.
    #[doc(alias = "cuMemcpy")]
    pub fn copy<'a>(
        &mut self,
        source: impl Into<Operand<'a>>,
        target: impl Into<Operand<'a>>,
    ) -> Result<()> {
        let source = source.into().with_access(Access::Read);
        let target = target.into().with_access(Access::Overwrite);
        self.record("copy", |rec| {
            [source, target].iter().try_for_each(|it| rec.table.check(&rec.device, it, 1))?;
            ElementInfo::check(target.element, source.element)?;
            check_equal_lengths(source.len(), target.len())?;
            let (from, to) = (source.range(), target.range());
            ensure!(
                !source.overlaps(&target),
                InvalidArgument,
                "source {from:?} overlaps target {to:?}"
            );
            if target.len() > 0 {
                rec.list.copy(rec.table.region(&source, 1), rec.table.region(&target, 1));
            }
            Ok(())
        })
    }

    /// Writes the device's clock to the 8 aligned bytes of `target`.
    pub(crate) fn timestamp(&mut self, target: &crate::Buffer) {
        self.list.timestamp(self.table.region(&target.write(), 8));
    }

    /// Makes every later command start after every earlier one has finished.
    pub fn barrier(&mut self) {
        self.list.barrier();
    }

    /// Opens a named group of commands, which [traces](crate::trace) show as one zone. Groups nest
    /// up to 64 deep, and have no effect on order.
    ///
    /// # Errors
    ///
    /// `OutOfRange` past that depth.
    pub fn push_group(&mut self, label: &str) -> Result<()> {
        self.record("push_group", |rec| rec.list.open_group(label))
    }

    /// Closes the innermost open group.
    ///
    /// # Errors
    ///
    /// `FailedPrecondition` if there is none, or none within this body.
    pub fn pop_group(&mut self) -> Result<()> {
        self.record("pop_group", |rec| rec.list.close_group())
    }

    /// Ends recording.
    ///
    /// # Errors
    ///
    /// `FailedPrecondition` if a group is open, `InvalidArgument` for another backend's native
    /// operation, and `OutOfRange` for a child's grid that its arguments put past a limit.
    pub fn finish(self) -> Result<CommandBuffer> {
        CommandBuffer::new(self).map_err(|error| error.with_operation("finish"))
    }

    pub(super) fn check_complete(&self) -> Result<()> {
        ensure!(self.enclosing.is_empty(), FailedPrecondition, "a loop's or branch's body is open");
        let fits = isize::try_from(self.table.scratch_len()).is_ok();
        ensure!(fits, OutOfRange, "no memory is as large as its scratch memory");
        self.list.check_groups_closed()
    }

    pub(super) fn order(&self) -> Order {
        if self.needs_inference { Order::Inferred } else { self.order }
    }

    /// Runs `command`, which must make all its checks before it changes anything.
    pub(super) fn record(
        &mut self,
        operation: &'static str,
        command: impl FnOnce(&mut Self) -> Result<()>,
    ) -> Result<()> {
        let result = if self.list.size().max(self.table.entries.len()) < Builder::CAPACITY {
            command(self)
        } else {
            Err(crate::error!(
                OutOfRange,
                "the command buffer is full: it holds {} commands, operands or bytes of arguments",
                Builder::CAPACITY
            ))
        };
        result.map_err(|error: Error| {
            self.label.blame("command buffer", error).with_operation(operation)
        })
    }
}

fn check_equal_lengths(source: usize, target: usize) -> Result<()> {
    ensure!(
        source == target,
        InvalidArgument,
        "the source has {source} bytes and the target {target}: slice one to match the other"
    );
    Ok(())
}

impl fmt::Debug for Recorder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct(&format!("Recorder{}", self.label))
            .field("commands", &self.list.len())
            .finish()
    }
}
