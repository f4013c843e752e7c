//! A module on a device: calling it, and adding callers.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use hal_core::backend::report_drop_error;
use hal_core::{Error, ErrorKind, Queue, Result, ensure, error};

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
    /// The linked modules, and then its own.
    instances: Vec<Instance>,
    stack: Stack,
    runtime: Runtime,
    /// The error that the last call returned, if any.
    last_failure: Option<Error>,
    /// How many of `instances` have run `__init`. The last fork that holds this runs their `__deinit`.
    initialized: Option<Arc<usize>>,
}

impl Model {
    /// Runs each module's `__init`, and waits for the weights. The last module is the model's own.
    pub(crate) fn initialize(
        modules: &[Module],
        instances: Vec<Instance>,
        runtime: Runtime,
        progress: &mut dyn FnMut(u64, u64),
    ) -> Result<Self> {
        let mut model = Self::new(&modules[modules.len() - 1], instances, runtime, None);
        model.runtime.schedule.watch.start();
        for (instance, module) in modules.iter().enumerate() {
            let ran = model.run_hook(instance, "__init");
            ran.map_err(|cause| model.runtime.wrong_device(&module.targets()).unwrap_or(cause))?;
            model.initialized = Some(Arc::new(instance + 1));
        }
        model.runtime.finish_loading(progress)?;
        model.commit_state();
        Ok(model)
    }

    fn new(
        module: &Module,
        instances: Vec<Instance>,
        runtime: Runtime,
        initialized: Option<Arc<usize>>,
    ) -> Self {
        let (module, stack) = (module.clone(), Stack::default());
        Self { module, instances, stack, runtime, last_failure: None, initialized }
    }

    /// Runs a module's `__init` or `__deinit`, if it has one.
    fn run_hook(&mut self, instance: usize, name: &str) -> Result<()> {
        let Some(hook) = self.instances[instance].program.export(name) else { return Ok(()) };
        ensure!(hook.inputs.is_empty(), InvalidArgument, "the module's `{name}` takes inputs");
        let entry = Entry { instance, function: hook.function };
        Stack::default().run(&mut self.instances, entry, &mut self.runtime)
    }

    /// Whether a call has stored to a global and has not returned successfully.
    fn has_uncommitted_state(&self) -> bool {
        self.instances.iter().any(|instance| instance.globals.written)
    }

    fn commit_state(&mut self) {
        self.instances.iter_mut().for_each(|instance| instance.globals.written = false);
    }

    fn check_state(&self) -> Result<()> {
        if !self.has_uncommitted_state() {
            return Ok(());
        }
        let cause = self.last_failure.clone().unwrap_or_else(|| error!(Aborted, "it panicked"));
        let error = cause.context("an earlier call left the model's state half written");
        Err(error.with_kind(ErrorKind::FailedPrecondition))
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
    /// A failure on the device comes from the [`Outputs`]. If a call fails after it has stored to the
    /// model's state, on the host or on the device, all later calls fail too.
    pub fn call(&mut self, function: &str, inputs: &[Value]) -> Result<Outputs> {
        self.check_state().map_err(|cause| cause.context(function))?;
        self.last_failure = None;
        let Self { module, instances, stack, runtime, .. } = self;
        let function = module.function(function)?;
        let outputs = call(function, inputs, instances, stack, runtime);
        let outputs = outputs.map_err(|cause| cause.context(function.name()));
        self.last_failure = outputs.as_ref().err().cloned();
        if outputs.is_ok() && self.has_uncommitted_state() {
            self.runtime.schedule.note_state_written()?;
            self.commit_state();
        }
        outputs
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
    /// `queue` is of another device; there is no room for the copy; or a failed call left the
    /// state half written.
    pub fn fork(&self, queue: &Queue) -> Result<Self> {
        self.check_state()?;
        let mut instances = self.instances.clone();
        let globals = instances.iter_mut().flat_map(|instance| &mut instance.globals.refs);
        let runtime = self.runtime.fork(queue, globals)?;
        Ok(Self::new(&self.module, instances, runtime, self.initialized.clone()))
    }

    /// The parameters that seem not to fit the module, but were not refused: with
    /// [`allow_mismatched_parameters`](crate::Loader::allow_mismatched_parameters), or because a call
    /// has read only the start of one.
    pub fn warnings(&self) -> Vec<String> {
        self.runtime.warnings()
    }

    /// How many of a test module's `check` assertions have run. A false one fails its call.
    pub fn checks(&self) -> u64 {
        self.runtime.checks
    }
}

impl Drop for Model {
    fn drop(&mut self) {
        let Some(count) = self.initialized.take().and_then(Arc::into_inner) else { return };
        // A closure that panicked again during unwinding would abort the process.
        if std::thread::panicking() {
            return;
        }
        self.runtime.schedule.watch.start();
        for instance in (0..count).rev() {
            if let Err(cause) = self.run_hook(instance, "__deinit") {
                report_drop_error(cause.context("__deinit"));
            }
        }
    }
}

fn call(
    function: &Function,
    inputs: &[Value],
    instances: &mut [Instance],
    stack: &mut Stack,
    runtime: &mut Runtime,
) -> Result<Outputs> {
    let signal = push_inputs(function, inputs, stack, runtime)?;
    let entry = Entry { instance: instances.len() - 1, function: function.export.function };
    let ran = stack.run(instances, entry, runtime);
    let schedule = &mut runtime.schedule;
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
fn push_inputs(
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
