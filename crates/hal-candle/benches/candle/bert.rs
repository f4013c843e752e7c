//! Stock BERT with MiniLM's shapes, in `f32`, on 128 tokens.

use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use candle_core::cuda::cudarc::driver::{CudaGraph, CudaStream, DevicePtr, result, sys};
use candle_core::{DType, Device, Storage, Tensor};
use candle_transformers::models::bert::BertModel;
use hal_candle::Recording;
use models::{bert, random_ids, random_weights};

use crate::measure::compare;
use crate::report::{Report, Target};
use crate::tuned::{Tuned, time_on};

const TOKENS: usize = 128;

/// The model, and an input for it.
struct Bert {
    model: Arc<BertModel>,
    types: Tensor,
    ids: Tensor,
    mask: Tensor,
}

impl Bert {
    fn new(device: &Device, batch: usize) -> Result<Self> {
        let config = serde_json::from_value(bert::minilm_config())?;
        let ids = random_ids(1, (batch, TOKENS), device)?;
        Ok(Self {
            model: Arc::new(BertModel::load(random_weights(DType::F32, device), &config)?),
            types: ids.zeros_like()?,
            mask: ids.ones_like()?,
            ids,
        })
    }

    fn inputs(&self) -> [&Tensor; 2] {
        [&self.ids, &self.mask]
    }

    fn forward(&self) -> Result<Tensor> {
        Ok(self.model.forward(&self.ids, &self.types, Some(&self.mask))?)
    }

    fn record(&self) -> Result<Recording<2, Tensor>> {
        let model = self.model.clone();
        let types = self.types.clone();
        let forward = move |[ids, mask]: [&Tensor; 2]| model.forward(ids, &types, Some(mask));
        let mut recording = hal_candle::record(self.ids.device(), self.inputs(), forward)?;
        recording.check(self.inputs())?;
        Ok(recording)
    }
}

pub(crate) fn one_sentence(device: &Device, report: &mut Report) -> Result<()> {
    let work = "BERT, 1x128";
    let bert = Bert::new(device, 1)?;
    let mut recording = bert.record()?;
    let mut call = || time_on(device, || Ok(recording.call(bert.inputs())?));
    let [ours, eager] = compare(100, [&mut call, &mut || time_on(device, || bert.forward())])?;
    report.row(work, ours, "eager candle", eager, Target::None);

    let tuned = Tuned::new()?;
    let tuned_bert = Bert::new(&tuned.device, 1)?;
    let raw = RawCapture::new(&tuned_bert)?;
    let [ours, eager, raw_times] = compare(
        300,
        [&mut call, &mut || tuned.time(|| tuned_bert.forward()), &mut || {
            time_on(&tuned.device, || raw.launch(bert.inputs()))
        }],
    )?;
    let values = |tensor: &Tensor| tensor.flatten_all()?.to_vec1::<f32>();
    ensure!(values(&raw.output)? == values(&bert.forward()?)?, "the raw capture is wrong");
    report.row(work, ours, "tuned eager candle", eager, Target::Faster(2.));
    report.row(work, ours, "a raw capture", raw_times, Target::Within(1.03));
    Ok(())
}

/// One recording makes the same calls with no wait between them.
pub(crate) fn at_once(device: &Device, report: &mut Report) -> Result<()> {
    const RECORDINGS: usize = 4;
    const ROUNDS: usize = 4;
    let bert = Bert::new(device, 1)?;
    let mut several = (0..RECORDINGS).map(|_| bert.record()).collect::<Result<Vec<_>>>()?;
    let mut one = bert.record()?;
    let mut together = || {
        for _ in 0..ROUNDS {
            let calls = several.iter_mut().map(|it| it.send(bert.inputs()));
            for call in calls.collect::<Result<Vec<_>, _>>()? {
                call.outputs()?;
            }
        }
        Ok(())
    };
    let mut in_turn =
        || (0..ROUNDS * RECORDINGS).try_for_each(|_| one.call(bert.inputs()).map(drop));
    let times = compare(
        30,
        [&mut || time_on(device, &mut together), &mut || time_on(device, || Ok(in_turn()?))],
    )?;
    let [together, in_turn] = times.map(|times| times.per(ROUNDS * RECORDINGS));
    let work = "BERT, 1x128, 4 recordings at once, a call";
    report.row(work, together, "one recording", in_turn, Target::Faster(1.8));
    Ok(())
}

pub(crate) fn batch(device: &Device, report: &mut Report) -> Result<()> {
    let bert = Bert::new(device, 32)?;
    let mut recording = bert.record()?;
    let tuned = Tuned::new()?;
    let tuned_bert = Bert::new(&tuned.device, 32)?;
    let mut call = || time_on(device, || Ok(recording.call(bert.inputs())?));
    let [ours, eager] = compare(30, [&mut call, &mut || tuned.time(|| tuned_bert.forward())])?;
    report.row("BERT, 32x128", ours, "tuned eager candle", eager, Target::None);
    Ok(())
}

/// A graph captured by hand, and launched on candle's own stream. It leaves its result in place.
struct RawCapture<'a> {
    graph: CudaGraph,
    stream: Arc<CudaStream>,
    bert: &'a Bert,
    output: Tensor,
}

impl<'a> RawCapture<'a> {
    fn new(bert: &'a Bert) -> Result<Self> {
        let device = bert.ids.device().as_cuda_device()?;
        let stream = device.cuda_stream();
        let _upload_cache = device.enable_cuda_graph_htod_cache();
        let output = bert.forward()?.zeros_like()?;
        output.slice_set(&output.zeros_like()?, 0, 0)?;
        stream.begin_capture(sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)?;
        output.slice_set(&bert.forward()?, 0, 0)?;
        let graph = stream.end_capture(sys::CUgraphInstantiate_flags(0))?;
        Ok(Self { graph: graph.context("nothing was captured")?, stream, bert, output })
    }

    fn launch(&self, inputs: [&Tensor; 2]) -> Result<()> {
        for (target, source) in self.bert.inputs().into_iter().zip(inputs) {
            let target = self.address(target)?;
            let source = self.address(source)?;
            // SAFETY: both tensors have that many words.
            unsafe {
                result::memcpy_dtod_async(target, source, 4 * TOKENS, self.stream.cu_stream())
            }?;
        }
        Ok(self.graph.launch()?)
    }

    fn address(&self, words: &Tensor) -> Result<u64> {
        let Storage::Cuda(storage) = &*words.storage_and_layout().0 else {
            bail!("{words:?} is not on the GPU");
        };
        Ok(storage.as_cuda_slice::<u32>()?.device_ptr(&self.stream).0)
    }
}
