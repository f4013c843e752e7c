//! The builder of command buffers, and its transfer commands.

use std::any::Any;
use std::fmt;

use super::table::Table;
use super::{CommandBuffer, Operand, Slot};
use crate::ir::{Access, Builder, Order, Region, UPDATES};
use crate::trace::{self, Activity};
use crate::{Device, Error, Pod, Result, ensure};

/// Records commands into a [`CommandBuffer`], from [`Device::record`] or
/// [`Device::record_reusable`].
///
/// Each command is validated as it is recorded; one that is refused leaves the recorder as it was.
/// A command over no bytes or no workgroups does nothing. A command buffer holds up to 2²⁶ each of
/// commands, operands and bytes of arguments.
pub struct Recorder {
    pub(super) device: Device,
    pub(super) list: Builder,
    pub(super) table: Table,
    pub(super) order: Order,
    /// The data of every update, which [`finish`](Self::finish) moves to pinned memory.
    pub(super) updates: Vec<u8>,
    /// The bytes that each submission needs for the device to report to the host.
    pub(super) reports_len: usize,
    _span: Option<trace::Span>,
}

impl Recorder {
    pub(crate) fn new(device: &Device) -> Self {
        Self {
            device: device.clone(),
            list: Builder::default(),
            table: Table::new(),
            order: Order::default(),
            updates: Vec::new(),
            reports_len: 0,
            _span: trace::span(Activity::Record),
        }
    }

    pub(crate) fn reusable(mut self) -> Self {
        self.list.make_reusable();
        self
    }

    /// Chooses how all of this command buffer's commands are ordered.
    #[must_use]
    pub fn with_order(mut self, order: Order) -> Self {
        self.order = order;
        self
    }

    /// Adds a slot, to which each submission binds a buffer of at least `len` bytes.
    pub fn slot(&mut self, len: usize) -> Slot {
        self.table.slot(len)
    }

    /// Fills `target`, which must be aligned like `value`, with copies of it.
    ///
    /// `value` has 1, 2 or 4 bytes, or is a wider value that repeats its first four, such as zero.
    pub fn fill<'a, T: Pod>(&mut self, target: impl Into<Operand<'a>>, value: T) -> Result<()> {
        let target = target.into().with_access(Access::Write);
        self.record("fill", |rec| rec.fill_bytes(&target, bytemuck::bytes_of(&value)))
    }

    fn fill_bytes(&mut self, target: &Operand<'_>, value: &[u8]) -> Result<()> {
        let (len, size, width) = (target.len(), value.len(), value.len().min(4));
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
    pub fn update<'a, T: Pod>(&mut self, target: impl Into<Operand<'a>>, data: &[T]) -> Result<()> {
        let (target, data) = (target.into().with_access(Access::Write), bytemuck::cast_slice(data));
        self.record("update", |rec| {
            check_equal_lengths(data.len(), target.len())?;
            rec.table.check(&rec.device, &target, 1)?;
            if !data.is_empty() {
                let (offset, len) = (rec.updates.len(), data.len());
                rec.updates.extend_from_slice(data);
                let source = Region { entry: UPDATES, access: Access::Read, offset, len };
                rec.list.copy(source, rec.table.region(&target, 1));
            }
            Ok(())
        })
    }

    /// Copies `source` to `target`, which must be as long and must not overlap it.
    pub fn copy<'a>(
        &mut self,
        source: impl Into<Operand<'a>>,
        target: impl Into<Operand<'a>>,
    ) -> Result<()> {
        let source = source.into().with_access(Access::Read);
        let target = target.into().with_access(Access::Write);
        self.record("copy", |rec| {
            rec.check_operands(&[source, target])?;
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
    pub fn push_group(&mut self, label: &str) -> Result<()> {
        self.record("push_group", |rec| rec.list.open_group(label))
    }

    /// Closes the innermost open group.
    pub fn pop_group(&mut self) -> Result<()> {
        self.record("pop_group", |rec| rec.list.close_group())
    }

    /// Ends recording.
    pub fn finish(self) -> Result<CommandBuffer> {
        CommandBuffer::new(self).map_err(|error| error.with_operation("finish"))
    }

    /// Runs `command`, which must make all its checks before it changes anything.
    pub(super) fn record(
        &mut self,
        operation: &'static str,
        command: impl FnOnce(&mut Self) -> Result<()>,
    ) -> Result<()> {
        let result = if !self.list.is_full() && self.table.entries.len() < Builder::CAPACITY {
            command(self)
        } else {
            Err(crate::error!(
                OutOfRange,
                "the command buffer is full: it holds {} of each part",
                Builder::CAPACITY
            ))
        };
        result.map_err(|error: Error| error.with_operation(operation))
    }

    pub(super) fn check_operands(&self, operands: &[Operand<'_>]) -> Result<()> {
        operands.iter().try_for_each(|operand| self.table.check(&self.device, operand, 1))
    }
}

/// Records a [`Native`](crate::backend::Native) operation over `operands`. Backends wrap this in a typed function.
///
/// # Safety
///
/// Run by the backend, `payload` touches only its operands, and writes only those declared so.
pub unsafe fn record_native(
    recorder: &mut Recorder,
    name: &str,
    operands: &[Operand<'_>],
    payload: Box<dyn Any + Send + Sync>,
) -> Result<()> {
    recorder.record("native", |rec| {
        rec.check_operands(operands).map_err(|error| error.context(format_args!("{name:?}")))?;
        for operand in operands {
            rec.list.operand(rec.table.kernel_region(operand, 1));
        }
        rec.list.native(name, payload.into());
        Ok(())
    })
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
        f.debug_struct("Recorder").field("commands", &self.list.len()).finish()
    }
}
