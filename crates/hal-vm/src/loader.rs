//! Loading a module on a device.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use hal_core::{Channel, Device, Queue, Result, ensure};

use crate::host::{Options, Runtime};
use crate::{Model, Module, Parameters, Value};

/// The options for loading a [`Module`], from [`Module::loader`].
///
/// ```
/// # use std::time::Duration;
/// # fn main() -> hal_core::Result<()> {
/// # let device = cpu_hal::open("cpu")?;
/// # let path = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/model.vmfb");
/// let module = hal_vm::Module::open(path)?;
/// let loader = module.loader(&device).max_in_flight(4);
/// // SAFETY: we compiled this module, and trust its kernels.
/// let model = unsafe { loader.timeout(Duration::from_secs(60)).load()? };
/// # Ok(()) }
/// ```
#[must_use = "nothing happens until `load` is called"]
pub struct Loader<'a> {
    module: &'a Module,
    libraries: Vec<Module>,
    device: Device,
    options: Options,
    progress: Box<dyn FnMut(u64, u64) + 'a>,
}

impl<'a> Loader<'a> {
    pub(crate) fn new(module: &'a Module, device: &Device) -> Self {
        Self {
            module,
            libraries: Vec::new(),
            device: device.clone(),
            options: Options { queues: vec![device.queue(0)], ..Options::default() },
            progress: Box::new(|_, _| {}),
        }
    }

    /// Supplies the weights that the module keeps outside itself.
    pub fn parameters(mut self, parameters: &Parameters) -> Self {
        self.options.parameters = parameters.clone();
        self
    }

    /// Turns the errors for a parameter that is too long, or that a kernel reads as another type,
    /// into [warnings](Model::warnings). Use it if the module reinterprets a weight on purpose.
    pub fn allow_mismatched_parameters(mut self) -> Self {
        self.options.allow_mismatched_parameters = true;
        self
    }

    /// Supplies the group of ranks that the module's collectives run over.
    pub fn channel(mut self, channel: &Channel) -> Self {
        self.options.channel = Some(channel.clone());
        self
    }

    /// Runs the model on `queue` rather than the device's first.
    pub fn queue(mut self, queue: &Queue) -> Self {
        self.options.queues[0] = queue.clone();
        self
    }

    /// Supplies the next device of a module that was compiled for several, as a queue of it.
    ///
    /// The module chooses among them by their kind and order. Inputs may be on any of them.
    pub fn add_device(mut self, queue: &Queue) -> Self {
        self.options.queues.push(queue.clone());
        self
    }

    /// Supplies a module whose functions this one imports as `library_name.function`.
    ///
    /// It may itself import from those that were linked before it. All share the model's devices
    /// and parameters.
    pub fn link(mut self, library: &Module) -> Self {
        self.libraries.push(library.clone());
        self
    }

    /// Supplies the function that the modules import as `name`.
    ///
    /// It runs on the caller's thread, and must return values of the types that were imported. Its
    /// tensors may still be being computed: reading one waits for that, and passing one on does
    /// not. Its error [fails the call](Model::call).
    ///
    /// ```
    /// use hal_vm::{Module, Tensor, Value};
    ///
    /// # fn main() -> hal_core::Result<()> {
    /// # let path = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/application.vmfb");
    /// let device = cpu_hal::open("cpu")?;
    /// let module = Module::open(path)?; // `main` calls `library.step` twice
    /// let loader = module.loader(&device).function("library.step", |inputs| {
    ///     let [Value::Tensor(x)] = inputs else { unreachable!() };
    ///     let tripled: Vec<_> = x.to_vec::<f32>()?.iter().map(|it| it * 3.0).collect();
    ///     Ok(vec![Tensor::from_slice(x.buffer().device(), x.shape(), &tripled)?.into()])
    /// });
    /// // SAFETY: we compiled this module, and trust its kernels.
    /// let mut model = unsafe { loader.load()? };
    ///
    /// let x = Tensor::from_slice(&device, &[4], &[1f32, 2.0, 3.0, 4.0])?;
    /// let y = model.call("main", &[x.into()])?;
    /// assert_eq!(y.tensor(0)?.to_vec::<f32>()?, [9.0, 18.0, 27.0, 36.0]);
    /// # Ok(()) }
    /// ```
    #[doc(alias("host function", "custom module"))]
    pub fn function(
        mut self,
        name: &str,
        function: impl Fn(&[Value]) -> Result<Vec<Value>> + Send + Sync + 'static,
    ) -> Self {
        self.options.closures.insert(name.to_owned(), Arc::new(function));
        self
    }

    /// Lets each kernel start while the one before it ends, on GPUs that can. This is the default.
    ///
    /// It changes no result. See [`Device::load_for_early_launch`].
    #[doc(alias = "programmatic dependent launch")]
    pub fn early_launch(mut self) -> Self {
        self.options.loads_plainly = false;
        self
    }

    /// Loads the kernels with no [early launch](Self::early_launch), to measure what that gains.
    pub fn without_early_launch(mut self) -> Self {
        self.options.loads_plainly = true;
        self
    }

    /// Limits how long loading may take, and then [each call](Model::set_timeout).
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.options.timeout = Some(timeout);
        self
    }

    /// Makes a call first wait until fewer than `calls` of the model's earlier ones are unfinished.
    ///
    /// That bounds the memory which a caller that never waits can hold. Each fork counts its own.
    /// Without it, a call is refused while 16,384 are unfinished.
    pub fn max_in_flight(mut self, calls: usize) -> Self {
        self.options.max_in_flight = Some(calls);
        self
    }

    /// Makes [`load`](Self::load) call `report` as each weight arrives on the device, with the bytes
    /// so far and their total. Weights that another model has there already do not count.
    pub fn progress(self, report: impl FnMut(u64, u64) + 'a) -> Self {
        Self { progress: Box::new(report), ..self }
    }

    /// Loads the kernels and weights and records the static command buffers, and waits for that.
    ///
    /// # Errors
    ///
    /// - `Incompatible` if the module is for other devices, or more of them, or a later version of
    ///   the runtime or of a linked module.
    /// - `Unsupported` if nothing provides one of its imports.
    /// - `NotFound` or `OutOfRange` if a parameter is missing or too short.
    /// - `InvalidArgument` if a parameter is too long, or a kernel reads it as another type.
    /// - `DeadlineExceeded` past the [`timeout`](Self::timeout).
    ///
    /// # Safety
    ///
    /// A module's kernels can access all memory of the device and, on a CPU, of this process. Its
    /// bytecode is verified, but its kernels cannot be.
    ///
    /// - The kernels of this module, and of those linked to it, are sound as they are dispatched.
    /// - They are sound for all the inputs and parameters that this model and its forks are given.
    ///   They do not check indices, such as a token's id.
    pub unsafe fn load(self) -> Result<Model> {
        let Self { module, libraries: mut modules, device, options, mut progress } = self;
        let queue = &options.queues[0];
        ensure!(*queue.device() == device, InvalidArgument, "{queue:?} is not one of {device:?}");
        ensure!(options.max_in_flight != Some(0), InvalidArgument, "no call may be in flight");
        modules.push(module.clone());
        // SAFETY: the caller vouches for the modules' kernels.
        let (runtime, instances) = unsafe { Runtime::link(&modules, options) }?;
        Model::initialize(&modules, instances, runtime, &mut progress)
    }
}

impl fmt::Debug for Loader<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Loader").field(&self.module.name()).field(&self.options.queues).finish()
    }
}
