//! A queue's CUDA streams, and launching commands on them one by one.

mod lanes;

use std::any::Any;
use std::ptr;
use std::sync::Arc;

use cuda_driver_sys::{CUevent, CUlaunchAttributeID, CUlaunchConfig, CUstream};
use hal_core::backend::{self, Command, Work, retry_after_trim};
use hal_core::{Error, ErrorKind, Result, trace};

pub(crate) use self::lanes::{LONG_TRANSFER, MAX_LANES, Plan};
use crate::driver::{Context, Owned, call};
use crate::exec::event::{Event, Events};
use crate::exec::lower::{self, Launch, Lowering};
use crate::exec::native;
use crate::exec::prepared::Prepared;
use crate::module::builtins::Builtins;

pub(crate) struct Stream {
    context: Context,
    lanes: Lanes,
    events: Events,
    lowering: Lowering,
    /// The device's, for [`retry_after_trim`].
    uri: String,
}

/// The first is the queue's own stream. The others are made when first needed, and are idle between
/// submissions.
struct Lanes(Vec<Lane>);

struct Lane {
    stream: Owned<CUstream>,
    /// Its latest point that another lane waits for.
    signal: Owned<CUevent>,
}

impl Stream {
    /// The context must be current.
    pub(crate) fn new(context: &Context, builtins: Arc<Builtins>) -> Result<Self> {
        let events = Events::new(context, builtins.marks_all)?;
        Ok(Self {
            context: context.clone(),
            lanes: Lanes(vec![Lane::new(context)?]),
            uri: builtins.info.uri.clone(),
            lowering: Lowering::new(builtins, context.multiprocessors(), events.progress_address()),
            events,
        })
    }
}

impl backend::Stream for Stream {
    fn compute_units(&self) -> Option<u32> {
        self.context.multiprocessors()
    }

    fn can_wait(&self, event: &dyn backend::Event) -> bool {
        (event as &dyn Any).is::<Event>()
    }

    unsafe fn submit(
        &mut self,
        after: &[Arc<dyn backend::Event>],
        work: Option<&Work<'_>>,
    ) -> Result<Arc<dyn backend::Event>> {
        let Self { context, lanes, events, lowering, uri } = self;
        // Whether some of the work may be running, and so must end before an error is reported.
        let mut has_started = false;
        context.graveyard().work_begins();
        let event = context.with(|| {
            for event in after.iter().filter_map(|event| (&**event as &dyn Any).downcast_ref()) {
                events.wait(lanes.main(), event)?;
            }
            if let Some(work) = work {
                match Prepared::of(work)? {
                    Prepared::Stream(plan) => {
                        has_started = true;
                        // SAFETY: the caller's contract is passed on.
                        unsafe { lanes.launch_all(work, plan, lowering, uri) }?;
                    }
                    Prepared::Graph(graphs) => {
                        // SAFETY: as above.
                        retry_after_trim(uri, || unsafe {
                            graphs.launch(work, lanes.main(), lowering)
                        })?;
                        has_started = true;
                    }
                }
            }
            events.record(lanes.main())
        });
        let event = event.map_err(|error| {
            if has_started {
                lanes.drain();
            }
            context.graveyard().work_ends();
            // Another library reports a fault as an error of its own.
            lanes.fault().unwrap_or(error)
        });
        Ok(Arc::new(event?))
    }

    unsafe fn warm_up(&mut self, work: &Work<'_>) -> Result<()> {
        let Self { context, lanes, lowering, uri, .. } = self;
        context.with(|| match Prepared::of(work)? {
            Prepared::Stream(plan) => lanes.grow_to(plan.lanes(), uri),
            Prepared::Graph(graphs) => {
                retry_after_trim(uri, || graphs.upload(work, lanes.main(), lowering))
            }
        })
    }
}

impl Lanes {
    fn main(&self) -> &Owned<CUstream> {
        &self.0[0].stream
    }

    fn grow_to(&mut self, count: usize, uri: &str) -> Result<()> {
        while self.0.len() < count {
            self.0.push(retry_after_trim(uri, || Lane::new(self.main().context()))?);
        }
        Ok(())
    }

    /// The context's fault, if it has had one.
    fn fault(&self) -> Option<Error> {
        let (context, event) = (self.main().context(), self.0[0].signal.raw());
        // SAFETY: the handle is live.
        let code = context.beside_captures(|| unsafe { (context.api().cuEventQuery)(event) });
        context
            .check("cuEventQuery", code)
            .err()
            .filter(|error| error.kind() == ErrorKind::DeviceLost)
    }

    /// Lets whatever is running finish.
    fn drain(&self) {
        for Lane { stream, .. } in &self.0 {
            let context = stream.context();
            // SAFETY: the handle is live.
            context.clean_up(|| unsafe { (context.api().cuStreamSynchronize)(stream.raw()) });
        }
    }

    /// # Safety
    ///
    /// As for [`backend::Stream::submit`].
    unsafe fn launch_all(
        &mut self,
        work: &Work<'_>,
        plan: &Plan,
        lowering: &mut Lowering,
        uri: &str,
    ) -> Result<()> {
        let plan = if work.serial { &Plan::SERIAL } else { plan };
        self.grow_to(plan.lanes(), uri)?;
        let (main, sides) = self.0[..plan.lanes()].split_first().expect("a plan has a lane");
        if !sides.is_empty() {
            main.signal()?;
            sides.iter().try_for_each(|side| side.wait(main))?;
        }
        for (index, command) in trace::issuing(work.commands).enumerate() {
            let assignment = plan.assignment(index);
            let lane = &self.0[assignment.lane()];
            assignment.waits().try_for_each(|other| lane.wait(&self.0[other]))?;
            if let Some(mark) = lowering.mark(work.commands, index)? {
                // SAFETY: it touches only the queue's own word.
                unsafe { launch_kernel(&mark, &lane.stream) }?;
            }
            // SAFETY: the caller keeps the commands and their memory valid.
            unsafe { launch(&command, work.table, &lane.stream, lowering, uri) }
                .map_err(|error| lower::blame(&command, error))?;
            if assignment.signals {
                lane.signal()?;
            }
        }
        sides.iter().try_for_each(|side| side.signal().and_then(|()| main.wait(side)))
    }
}

impl Lane {
    fn new(context: &Context) -> Result<Self> {
        Ok(Self { stream: Owned::stream(context)?, signal: Owned::event(context)? })
    }

    fn signal(&self) -> Result<()> {
        self.stream.record(&self.signal)
    }

    fn wait(&self, other: &Self) -> Result<()> {
        self.stream.wait(&other.signal)
    }
}

/// # Safety
///
/// The command's kernel and memory stay valid until it has run.
unsafe fn launch(
    command: &Command<'_>,
    table: &[u64],
    stream: &Owned<CUstream>,
    lowering: &mut Lowering,
    uri: &str,
) -> Result<()> {
    let context = stream.context();
    let raw = stream.raw();
    let api = context.api();
    // SAFETY: hal-core has checked each command's ranges, alignment and arguments.
    unsafe {
        match command {
            Command::Dispatch(_) | Command::Timestamp { .. } => {
                let launch = lowering.kernel(command, table)?;
                // A first launch may need memory, for its code or its threads' stacks.
                if launch.is_empty {
                    Ok(())
                } else {
                    retry_after_trim(uri, || launch_kernel(&launch, stream))
                }
            }
            Command::Copy { source, target } => {
                let (source, target) = (source.resolve(table), target.resolve(table));
                call!(api, cuMemcpyAsync(target.address, source.address, target.len, raw))
            }
            &Command::Fill { target, pattern, width } => {
                let backend::Extent { address, len } = target.resolve(table);
                match width {
                    1 => call!(api, cuMemsetD8Async(address, pattern as u8, len, raw)),
                    2 => call!(api, cuMemsetD16Async(address, pattern as u16, len / 2, raw)),
                    _ => call!(api, cuMemsetD32Async(address, pattern, len / 4, raw)),
                }
            }
            Command::Native(op) => native::enqueue(op, table, context, raw),
            Command::Barrier => Ok(()),
            _ => Err(lower::unsupported(command)),
        }
    }
}

/// # Safety
///
/// The kernel is sound with these arguments.
unsafe fn launch_kernel(launch: &Launch<'_>, stream: &Owned<CUstream>) -> Result<()> {
    let mut attributes = smallvec::SmallVec::<[_; 3]>::new();
    launch.attributes().for_each(|attribute| attributes.push(attribute));
    if launch.early {
        let mut attribute = lower::attribute(
            CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
        );
        attribute.value.programmaticStreamSerializationAllowed = 1;
        attributes.push(attribute);
    }
    let params = &launch.params;
    let config = CUlaunchConfig {
        gridDimX: params.gridDimX,
        gridDimY: params.gridDimY,
        gridDimZ: params.gridDimZ,
        blockDimX: params.blockDimX,
        blockDimY: params.blockDimY,
        blockDimZ: params.blockDimZ,
        sharedMemBytes: params.sharedMemBytes,
        hStream: stream.raw(),
        attrs: attributes.as_mut_ptr(),
        numAttrs: attributes.len() as u32,
    };
    // SAFETY: the caller vouches for the kernel, and the pointers outlive the call.
    unsafe {
        call!(
            stream.context().api(),
            cuLaunchKernelEx(&config, params.func, params.kernelParams, ptr::null_mut())
        )
    }
}
