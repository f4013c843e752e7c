//! `hal bench`: each caller has a thread and a queue, and waits for one call before the next.

mod report;

use std::str::FromStr;
use std::time::{Duration, Instant};
use std::{panic, thread};

use anyhow::{Result, ensure};
use clap::builder::RangedU64ValueParser;
use hal_vm::{Model, Outputs, Tensor, Value};

use self::report::{Repetition, Report};
use crate::advice::Advisor;
use crate::call::{self, Call};
use crate::program::seconds;
use crate::tracing::Tracing;

#[derive(Debug, clap::Args)]
#[group(skip)]
pub(crate) struct Args {
    /// How many callers run at once, sharing one copy of the weights.
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = RangedU64ValueParser::<usize>::new().range(1..=64))]
    concurrency: usize,
    /// How long to keep calling.
    #[arg(long, value_name = "SECONDS", default_value = "1", value_parser = seconds)]
    duration: Duration,
    /// Make this many calls from each caller, however long that takes.
    #[arg(long, value_name = "N", overrides_with = "duration", value_parser = RangedU64ValueParser::<usize>::new().range(1..))]
    iterations: Option<usize>,
    /// Measure this many times over, and report the spread.
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = RangedU64ValueParser::<usize>::new().range(1..))]
    repetitions: usize,
    /// Each caller's untimed calls, which build graphs and fill pools: a count, or a time like 0.5s.
    #[arg(long, value_name = "N|SECONDSs", default_value = "3")]
    warm_up: Length,
    /// Time uploading the inputs and downloading the results too, on every call.
    #[arg(long)]
    transfers: bool,
    /// Print JSON.
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    call: call::Args,
    #[command(flatten)]
    pub(crate) tracing: Tracing,
}

/// How long a caller goes on.
#[derive(Clone, Copy, Debug)]
enum Length {
    Calls(usize),
    Time(Duration),
}

impl FromStr for Length {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        match text.strip_suffix('s') {
            Some(time) => seconds(time).map(Self::Time),
            None => Ok(Self::Calls(text.parse()?)),
        }
    }
}

struct Caller<'a> {
    args: &'a Args,
    function: &'a str,
    model: Model,
    inputs: Vec<Value>,
    /// With `--transfers`, the contents of each input that is a tensor.
    host_copies: Vec<Option<Vec<u8>>>,
}

pub(crate) fn run(args: &Args) -> Result<()> {
    let mut call = Call::new(&args.call)?;
    let length = args.iterations.map_or(Length::Time(args.duration), Length::Calls);
    let is_counted = matches!([length, args.warm_up], [Length::Calls(_), Length::Calls(_)]);
    ensure!(
        !call.modules.use_collectives() || (is_counted && args.concurrency == 1),
        "all ranks must make the same calls: give --iterations, and no --concurrency or timed \
         --warm-up"
    );
    let model = args.call.program.load(&call.modules, args.concurrency)?;
    let device = model.queue().device();

    let mut all_inputs = vec![call.upload(device)?];
    while all_inputs.len() < args.concurrency {
        all_inputs.push(all_inputs[0].iter().map(call::duplicate).collect::<Result<_>>()?);
    }
    let function = call.function.name();
    let caller =
        |(index, inputs)| Caller::new(args, function, model.fork(&device.queue(index))?, inputs);
    let mut callers = all_inputs.into_iter().enumerate().map(caller).collect::<Result<Vec<_>>>()?;
    args.tracing.begin_calls(|| Advisor::new(device, &call.modules));

    for (index, caller) in callers.iter_mut().enumerate() {
        let mut warm_up = args.warm_up;
        if index == 0 && call.uses_results() {
            call.deliver(&caller.call()?)?;
            if let Length::Calls(calls) = &mut warm_up {
                *calls = calls.saturating_sub(1);
            }
        }
        caller.measure(warm_up, Instant::now())?;
    }
    let repetitions = (0..args.repetitions).map(|_| measure(&mut callers, length));
    let report = Report {
        function,
        device: &device.info().name,
        concurrency: args.concurrency,
        repetitions: repetitions.collect::<Result<_>>()?,
    };
    if args.json {
        report.print_json()?
    } else {
        report.print()?
    }
    args.call.program.print_statistics(device);
    Ok(())
}

/// Runs all of `callers` at once.
fn measure(callers: &mut [Caller<'_>], length: Length) -> Result<Repetition> {
    let start = Instant::now();
    let latencies: Result<Vec<_>> = thread::scope(|scope| {
        let threads: Vec<_> =
            callers.iter_mut().map(|it| scope.spawn(move || it.measure(length, start))).collect();
        threads
            .into_iter()
            .map(|it| it.join().unwrap_or_else(|it| panic::resume_unwind(it)))
            .collect()
    });
    Ok(Repetition { elapsed: start.elapsed(), latencies: latencies?.concat() })
}

impl<'a> Caller<'a> {
    fn new(args: &'a Args, function: &'a str, model: Model, inputs: Vec<Value>) -> Result<Self> {
        let host_copy = |input: &Value| match input {
            Value::Tensor(tensor) if args.transfers => tensor.to_bytes().map(Some),
            _ => Ok(None),
        };
        let host_copies = inputs.iter().map(host_copy).collect::<Result<_, _>>()?;
        Ok(Self { args, function, model, inputs, host_copies })
    }

    /// Times each call. With a time to fill, it makes at least one.
    fn measure(&mut self, length: Length, start: Instant) -> Result<Vec<Duration>> {
        let mut latencies = Vec::new();
        loop {
            let before = Instant::now();
            let is_done = match length {
                Length::Calls(calls) => latencies.len() == calls,
                Length::Time(time) => before - start >= time && !latencies.is_empty(),
            };
            if is_done {
                return Ok(latencies);
            }
            self.call()?;
            latencies.push(before.elapsed());
        }
    }

    /// Returns when the results are ready on the device or, with `--transfers`, on the host.
    fn call(&mut self) -> Result<Outputs> {
        let device = self.model.queue().device();
        for (input, bytes) in self.inputs.iter_mut().zip(&self.host_copies) {
            if let (Value::Tensor(tensor), Some(bytes)) = (input, bytes) {
                *tensor = Tensor::from_bytes(device, tensor.element_type(), tensor.shape(), bytes)?;
            }
        }
        let outputs = self.model.call(self.function, &self.inputs)?;
        self.args.call.program.wait(&outputs)?;
        if self.args.transfers {
            download(&outputs)?;
        }
        Ok(outputs)
    }
}

fn download(values: &[Value]) -> Result<()> {
    values.iter().try_for_each(|value| match value {
        Value::Tensor(tensor) => Ok(tensor.to_bytes().map(drop)?),
        Value::List(items) => download(items),
        _ => Ok(()),
    })
}
