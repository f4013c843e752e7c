//! Running a command list.

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use hal_core::backend::{Command, CommandList, Dispatch, Native};
use hal_core::{Result, error};

use crate::launch::{Entry, Launch};
use crate::transfer;
use crate::workers::Workers;

/// The threads that some streams share.
pub(crate) struct Engine {
    workers: Workers,
}

impl Engine {
    pub(crate) fn new(threads: usize) -> Arc<Self> {
        Arc::new(Self { workers: Workers::new(threads) })
    }

    /// Runs `commands` in program order, up to the first that fails. Each stores its `mark`.
    ///
    /// # Safety
    ///
    /// They were recorded for this device, and `table` holds the addresses of their memory.
    pub(crate) unsafe fn run(
        &self,
        commands: &CommandList,
        table: &[u64],
        mark: &AtomicU64,
    ) -> Result<()> {
        hal_core::trace::issuing(commands).enumerate().try_for_each(|(index, command)| {
            mark.store(commands.mark(index), Relaxed);
            // SAFETY: the contract is the same.
            unsafe { self.command(&command, table, mark) }
        })
    }

    /// The contract is that of [`run`](Self::run).
    unsafe fn command(&self, command: &Command<'_>, table: &[u64], mark: &AtomicU64) -> Result<()> {
        // SAFETY: hal-core has checked every region's bounds and alignment against that memory, and
        // whoever recorded a dispatch or a native operation vouched for it.
        unsafe {
            match command {
                &Command::Fill { target, pattern, width } => {
                    transfer::fill(target.resolve(table), pattern, width);
                }
                Command::Copy { source, target } => {
                    transfer::copy(source.resolve(table), target.resolve(table));
                }
                Command::Timestamp { target } => {
                    transfer::write(target.resolve(table), &now().to_ne_bytes());
                }
                Command::Dispatch(dispatch) => self
                    .dispatch(dispatch, table)
                    .map_err(|it| it.context(format_args!("kernel {:?}", dispatch.name)))?,
                Command::Native(native) => {
                    self.native(native, table).map_err(|it| it.context(native.name))?;
                }
                Command::Loop(it) => {
                    for _ in 0..it.max_turns(table) {
                        if transfer::load(it.condition.resolve(table)) == 0 {
                            break;
                        }
                        self.run(it.body, table, mark)?;
                    }
                }
                Command::Branch(it) => match transfer::load(it.condition.resolve(table)) {
                    0 => self.run(it.otherwise, table, mark)?,
                    _ => self.run(it.then, table, mark)?,
                },
                Command::Barrier => {}
                other => return Err(error!(Unsupported, "the CPU cannot run {other:?}")),
            }
        }
        Ok(())
    }

    /// The contract is that of [`run`](Self::run).
    unsafe fn dispatch(&self, dispatch: &Dispatch<'_>, table: &[u64]) -> Result<()> {
        let entry = (dispatch.kernel as &dyn Any).downcast_ref::<Entry>();
        let entry = entry.ok_or_else(|| error!(InvalidArgument, "it is not a CPU kernel"))?;
        let mut values = Vec::new();
        let dispatch = &dispatch.resolve(table, &mut values)?;
        let workgroups: u64 = dispatch.grid.iter().map(|&count| u64::from(count)).product();
        if workgroups == 0 {
            return Ok(());
        }
        let threads = self.workers.threads();
        hal_core::ensure!(
            !dispatch.launch.cooperative || workgroups <= threads as u64,
            OutOfRange,
            "{workgroups} cooperative workgroups do not fit the queue's {threads} compute units"
        );
        // SAFETY: the arguments are valid, and the dispatch's recorder vouched for the kernel.
        unsafe { entry.0.launch(&Launch::new(dispatch, table, &self.workers)) }
    }

    /// The contract is that of [`run`](Self::run).
    unsafe fn native(&self, native: &Native<'_>, table: &[u64]) -> Result<()> {
        let operation = NativeOp::of(native)?;
        // SAFETY: the operands are valid.
        catch(|| unsafe { operation.0.run(native, table) })
    }
}

/// A call on the queue's thread in the place of a command, for [`native`](crate::RecordNative::native).
pub struct NativeOp(pub(crate) Box<dyn Run>);

impl hal_core::backend::NativeOperation for NativeOp {}

impl std::fmt::Debug for NativeOp {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("NativeOp")
    }
}

pub(crate) trait Run: Send + Sync {
    /// # Safety
    ///
    /// `native` is its command, whose operands the submission with `table` has claimed.
    unsafe fn run(&self, native: &Native<'_>, table: &[u64]) -> Result<()>;
}

impl NativeOp {
    pub(crate) fn of<'a>(native: &Native<'a>) -> Result<&'a Self> {
        native.payload.downcast_ref().ok_or_else(|| {
            error!(InvalidArgument, "native operation {:?} is not for the CPU", native.name)
        })
    }
}

/// Runs users' code, turning a panic into an error.
pub(crate) fn catch(function: impl FnOnce() -> Result<()>) -> Result<()> {
    catch_unwind(AssertUnwindSafe(function)).unwrap_or_else(|panic| {
        let formatted = panic.downcast_ref::<String>().map(String::as_str);
        let message = formatted.or(panic.downcast_ref::<&str>().copied());
        Err(error!(Aborted, "it panicked: {}", message.unwrap_or("no message")))
    })
}

/// Nanoseconds since the first call.
fn now() -> u64 {
    static START: OnceLock<Instant> = OnceLock::new();
    START.get_or_init(Instant::now).elapsed().as_nanos() as u64
}
