//! Stock models of many families, with small random weights, over many steps.

use anyhow::Result;
use candle_core::{DType, Device, Module, Tensor, Var};
use candle_nn::{AdamW, Optimizer, loss, ops};
use candle_transformers::models::bert::BertModel;
use candle_transformers::models::stable_diffusion::unet_2d::{
    BlockConfig, UNet2DConditionModel, UNet2DConditionModelConfig,
};
use candle_transformers::models::whisper::model::Whisper;
use candle_transformers::models::{mamba, resnet, t5, vit};
use models::language::{Model, Sizes};
use models::{Runner, bert, random_ids, random_weights, whisper};

use crate::suite::{assert_same_as_eager, list, random, values};

list! {
    llama, qwen2, qwen3, gemma2, gemma3, mistral, mixtral, olmo, phi, phi3, starcoder2,
    quantized_llama, mamba, t5, whisper, bert, vit, resnet, diffusion, training,
}

const STEPS: usize = 64;

macro_rules! language_models {
    ($($test:ident: $family:literal in $dtype:ident,)*) => {$(
        fn $test(device: &Device) -> Result<()> {
            // Stock Gemma 3 takes a prompt only if it has one head of keys.
            let key_heads = if $family == "gemma3_text" { 1 } else { 2 };
            let mut config = Sizes { key_heads, ..Sizes::TINY }.config($family);
            // So that windows move, in layers of both kinds.
            (config["sliding_window"], config["sliding_window_pattern"]) = (40.into(), 2.into());
            let dtype = DType::$dtype;
            generate(device, || Model::load(&config, random_weights(dtype, device)))
        }
    )*};
}

language_models! {
    llama: "llama" in BF16,
    qwen2: "qwen2" in F16,
    qwen3: "qwen3" in BF16,
    gemma2: "gemma2" in F32,
    gemma3: "gemma3_text" in BF16,
    mistral: "mistral" in F16,
    mixtral: "mixtral" in F32,
    olmo: "olmo" in BF16,
    phi: "phi" in F32,
    phi3: "phi3" in BF16,
    starcoder2: "starcoder2" in BF16,
}

fn quantized_llama(device: &Device) -> Result<()> {
    generate(device, || Ok(Model::random_quantized(Sizes::TINY, device)?))
}

/// The host reads nothing in between, so graphs are patched while they run.
fn generate(device: &Device, load: impl Fn() -> Result<Model>) -> Result<()> {
    steps(device, || {
        let (mut model, mut position) = (load()?, 0);
        Ok(move |step| {
            let len = if step == 0 { 27 } else { 1 };
            position += len;
            model.logits(&random_ids(step as u64, (1, len), device)?, position - len)
        })
    })
}

/// Compares the results of the steps of what `start` makes. They must be finite and must vary.
fn steps<F>(device: &Device, start: impl Fn() -> Result<F>) -> Result<()>
where
    F: FnMut(usize) -> candle_core::Result<Tensor>,
{
    let program = |runner: &mut Runner| {
        let mut step = start()?;
        let results = (0..=STEPS).map(|n| runner.run(|| step(n))).collect::<Result<Vec<_>, _>>()?;
        let [before, last] = [STEPS - 1, STEPS].map(|n| results[n].to_dtype(DType::F32));
        let last = values(&last?)?;
        assert!(last.iter().all(|it| it.is_finite()) && last != values(&before?)?);
        Ok(results)
    };
    let counters = assert_same_as_eager(device, program)?;
    assert!(counters.built * 2 <= counters.launches && counters.caught == 0, "{counters}");
    Ok(())
}

fn mamba(device: &Device) -> Result<()> {
    let config =
        mamba::Config { d_model: 64, n_layer: 2, vocab_size: 256, pad_vocab_size_multiple: 8 };
    let model = &mamba::Model::new(&config, random_weights(DType::F32, device))?;
    steps(device, || {
        let mut state = mamba::State::new(1, &config, DType::F32, device)?;
        Ok(move |step| model.forward(&random_ids(step as u64, 1, device)?, &mut state))
    })
}

fn t5(device: &Device) -> Result<()> {
    let sizes = t5::Config { vocab_size: 256, d_model: 64, d_ff: 128, ..Default::default() };
    let config = t5::Config { num_layers: 2, num_heads: 2, ..sizes };
    steps(device, || {
        let weights = random_weights(DType::F32, device);
        let (mut model, mut read) = (t5::T5ForConditionalGeneration::load(weights, &config)?, None);
        Ok(move |step| {
            if step % 20 == 0 {
                read = Some(model.encode(&random_ids(1, (1, 40 + step), device)?)?);
            }
            model.decode(&random_ids(step as u64, (1, 1), device)?, read.as_ref().unwrap())
        })
    })
}

fn whisper(device: &Device) -> Result<()> {
    steps(device, || {
        let config = serde_json::from_value(whisper::tiny_config())?;
        let mut model = Whisper::load(&random_weights(DType::F32, device), config)?;
        let mut heard = None;
        Ok(move |step| {
            if step == 0 {
                heard = Some(model.encoder.forward(&random(1, (1, 80, 200), device)?, true)?);
            }
            let tokens: Vec<_> = (0..=step as u32).collect();
            whisper::logits(&mut model, &tokens, heard.as_ref().unwrap(), step == 0)
        })
    })
}

fn bert(device: &Device) -> Result<()> {
    let config = serde_json::from_value(bert::tiny_config())?;
    let model = &BertModel::load(random_weights(DType::F32, device), &config)?;
    steps(device, || {
        Ok(|step| {
            let ids = random_ids(step as u64, (1 + step % 3, 1 + step * 37 % 200), device)?;
            model.forward(&ids, &ids.zeros_like()?, None)
        })
    })
}

fn vit(device: &Device) -> Result<()> {
    let sizes = vit::Config {
        hidden_size: 96,
        intermediate_size: 128,
        ..vit::Config::vit_base_patch16_224()
    };
    let config = vit::Config { num_hidden_layers: 2, image_size: 64, ..sizes };
    let model = &vit::Model::new(&config, 10, random_weights(DType::F32, device))?;
    steps(device, || Ok(|step| model.forward(&random(step, (1 + step % 2, 3, 64, 64), device)?)))
}

fn resnet(device: &Device) -> Result<()> {
    let model = &resnet::resnet18(10, random_weights(DType::F32, device))?;
    steps(device, || Ok(|step| model.forward(&random(step, (1, 3, 32 + step % 3, 32), device)?)))
}

/// The timestep changes, noise is drawn in every step, and the seed is set in the middle of some.
fn diffusion(device: &Device) -> Result<()> {
    let block = |out_channels, use_cross_attn| BlockConfig {
        out_channels,
        use_cross_attn,
        attention_head_dim: 2,
    };
    let blocks = vec![block(32, Some(1)), block(64, None)];
    let sizes = UNet2DConditionModelConfig { blocks, layers_per_block: 1, ..Default::default() };
    let config = UNet2DConditionModelConfig { cross_attention_dim: 16, ..sizes };
    let model =
        &UNet2DConditionModel::new(random_weights(DType::F32, device), 4, 4, false, config)?;
    let text = &random(1, (1, 5, 16), device)?;
    steps(device, || {
        let mut image = random(2, (1, 4, 8, 8), device)?;
        Ok(move |step| {
            let denoised = (&image - model.forward(&image, 999. - 15. * step as f64, text)?)?;
            if step % 16 == 0 {
                device.set_seed(step as u64)?;
            }
            image = (denoised.tanh()? + image.randn_like(0., 0.1)?)?;
            Ok(image.clone())
        })
    })
}

/// AdamW's corrections are host values that change with every step.
fn training(device: &Device) -> Result<()> {
    steps(device, || {
        device.set_seed(7)?;
        let new = |seed, shape: (usize, usize)| Var::from_tensor(&random(seed, shape, device)?);
        let [up, down] = [new(1, (16, 64))?, new(2, (64, 4))?];
        let mut optimizer = AdamW::new_lr(vec![up.clone(), down.clone()], 0.01)?;
        Ok(move |step| {
            let x = random(step, (32, 16), device)?;
            let logits = ops::dropout(&x.matmul(&up)?.gelu()?, 0.1)?.matmul(&down)?;
            optimizer
                .backward_step(&loss::cross_entropy(&logits, &x.narrow(1, 0, 4)?.argmax(1)?)?)?;
            Tensor::cat(&[up.as_tensor(), &down.t()?], 0).map(|it| it.detach())
        })
    })
}
