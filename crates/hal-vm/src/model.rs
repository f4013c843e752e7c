//! A module on a device: calling it, and adding callers.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use hal_core::{ErrorKind, Queue, Result, ensure};

use crate::host::{Fence, Runtime};
use crate::vm::{Entry, Instance, Slot, Stack};
use crate::{Function, Module, Outputs, Stopper, Value, value};

/// A [`Module`] loaded on a device, with its weights and the state that it keeps between calls.
///
/// Its calls run in order on one queue. For calls that run at once, [`fork`](Self::fork) it.
///
/// ```
/// # use hal_vm::{Module, Tensor};
/// # fn main() -> hal_core::Result<()> {
/// # let device = cpu_hal::open("cpu")?;
/// # let path = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/model.vmfb");
/// // SAFETY: we compiled this module, and trust its kernels.
/// let model = unsafe { Module::open(path)?.load(&device)? };
///
/// let mut caller = model.fork(&device.queue(1))?;
/// let x = Tensor::from_slice(&device, &[1, 2], &[3, 4])?;
/// let thread = std::thread::spawn(move || caller.call("square", &[x.into()]));
/// assert_eq!(thread.join().unwrap()?.tensor(0)?.to_vec::<i32>()?, [9, 16]);
/// # Ok(()) }
/// ```
pub struct Model {
    module: Module,
    /// Those of the modules that were linked, and last its own.
    instances: Vec<Instance>,
    stack: Stack,
    runtime: Runtime,
}

impl Model {
    pub(crate) fn new(module: Module, instances: Vec<Instance>, runtime: Runtime) -> Self {
        Self { module, instances, stack: Stack::default(), runtime }
    }

    /// The module that it runs.
    pub fn module(&self) -> &Module {
        &self.module
    }

    /// The queue that its calls run on: with several devices, the first one's.
    pub fn queue(&self) -> &Queue {
        self.runtime.schedule.queue()
    }

    /// Calls `function`, and returns once its work is submitted.
    ///
    /// It blocks only where the program reads the device's results itself: to choose a branch or a
    /// shape, or to return a scalar. So `f` and `f$async` behave alike. Inputs may be the
    /// unfinished outputs of any model on this device.
    ///
    /// # Errors
    ///
    /// - `NotFound` if there is no such function.
    /// - `InvalidArgument` for a wrong input, which is named by its position.
    /// - `DeadlineExceeded` past the [timeout](Self::set_timeout), and `Cancelled` if it is
    ///   [stopped](Self::stopper).
    /// - Whatever the program fails with.
    ///
    /// A failure on the device comes from the [`Outputs`]. If a call that was to change the model's
    /// state fails there, or is cut off after it has begun to, all later calls fail with it too.
    pub fn call(&mut self, function: &str, inputs: &[Value]) -> Result<Outputs> {
        let Self { module, instances, stack, runtime } = self;
        let function = module.function(function)?;
        let outputs = call(function, inputs, instances, stack, runtime);
        outputs.map_err(|cause| cause.context(function.name()))
    }

    /// Limits how long each later [`call`](Self::call) may compute or wait on the host.
    ///
    /// A call returns before its work has run: [`Outputs::wait_timeout`] limits the wait for that.
    pub fn set_timeout(&mut self, timeout: Option<Duration>) {
        self.runtime.schedule.watch.timeout = timeout;
    }

    /// A handle by which another thread can stop its calls, but not its forks'.
    pub fn stopper(&self) -> Stopper {
        self.runtime.schedule.watch.stopper()
    }

    /// Makes another caller, whose calls run on `queue` of the same device.
    ///
    /// The two share their weights, kernels and recorded commands. The new one starts with a copy
    /// of this one's state, which is made once the calls so far have finished. They also share any
    /// channel, so calls that use collectives must not overlap, and the queues of further devices.
    ///
    /// # Errors
    ///
    /// `queue` is of another device; there is no room for the copy; or a failed call has spoilt the
    /// state.
    pub fn fork(&self, queue: &Queue) -> Result<Self> {
        let mut instances = self.instances.clone();
        let globals = instances.iter_mut().flat_map(|instance| &mut instance.globals.refs);
        let runtime = self.runtime.fork(queue, globals)?;
        Ok(Self::new(self.module.clone(), instances, runtime))
    }

    /// What is allowed but probably a mistake, for its user to read: each parameter that is longer
    /// than the module has read, as one of a wider type would be.
    pub fn warnings(&self) -> Vec<String> {
        self.runtime.warnings()
    }

    /// How many of a test module's `check` assertions have run. A false one fails its call.
    pub fn checks(&self) -> u64 {
        self.runtime.checks
    }
}

fn call(
    function: &Function,
    inputs: &[Value],
    instances: &mut [Instance],
    stack: &mut Stack,
    runtime: &mut Runtime,
) -> Result<Outputs> {
    let signal = pass(function, inputs, stack, runtime)?;
    instances.iter_mut().for_each(|instance| instance.globals.written = false);
    let entry = Entry { instance: instances.len() - 1, function: function.export.function };
    let ran = stack.run(instances, entry, runtime);

    let schedule = &mut runtime.schedule;
    let interruption = ran.as_ref().err().filter(|_| schedule.watch.check().is_err());
    if instances.iter().any(|instance| instance.globals.written) {
        match interruption {
            Some(cause) => schedule.note_state_torn(cause),
            None => schedule.note_state_written()?,
        }
    }
    ran.map_err(|cause| match cause.kind() {
        ErrorKind::InvalidArgument => function.wrong_input(inputs).unwrap_or(cause),
        _ => cause,
    })?;
    if let Some(signal) = signal {
        schedule.follow_fence(&signal)?;
    }
    Outputs::new(stack.values.drain(..), function.outputs(), schedule.reached()?)
}

/// Starts a call with its inputs. Returns the fence that an asynchronous function will signal.
fn pass(
    function: &Function,
    inputs: &[Value],
    stack: &mut Stack,
    runtime: &mut Runtime,
) -> Result<Option<Arc<Fence>>> {
    let wanted = function.inputs().len();
    let given = inputs.len();
    ensure!(wanted == given, InvalidArgument, "{given} inputs were given, but it takes {wanted}");
    runtime.schedule.begin_call()?;
    stack.values.clear();
    for (index, (input, &ty)) in inputs.iter().zip(function.inputs()).enumerate() {
        let slot = value::to_slot(input, ty, &mut runtime.schedule);
        stack.values.push(slot.map_err(|cause| cause.context(format_args!("input {index}")))?);
    }
    let signal = function.takes_fences.then(Arc::<Fence>::default);
    if let Some(signal) = &signal {
        stack.values.extend([Slot::Ref(None), Slot::Ref(Some(signal.clone()))]);
    }
    Ok(signal)
}

impl fmt::Debug for Model {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Model").field(&self.module.name()).field(self.queue()).finish()
    }
}
