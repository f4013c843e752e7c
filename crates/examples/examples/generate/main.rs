//! A small inference server: `generate [URI [model.safetensors]]`. docs/serving.md goes through it.
//!
//! The model has SmolLM2-135M's shapes, and random weights unless a file is given. Every token is
//! checked against a reference on the host, which wants `--release`.

mod engine;
mod kernels;
mod model;
mod reference;
mod server;

use anyhow::{Result, ensure};
use hal_weights::Weights;

use crate::engine::Engine;
use crate::server::{Request, Server};

/// In SmolLM2's chat format: "What is the capital of France?", "Name a color.", "Count to five." and
/// "Say hello."
const PROMPTS: [&[u32]; 4] = [
    &[1, 4093, 198, 1780, 314, 260, 3575, 282, 4649, 47, 2, 198, 1, 520, 9531, 198],
    &[1, 4093, 198, 5820, 253, 2380, 30, 2, 198, 1, 520, 9531, 198],
    &[1, 4093, 198, 9825, 288, 2531, 30, 2, 198, 1, 520, 9531, 198],
    &[1, 4093, 198, 36218, 33662, 30, 2, 198, 1, 520, 9531, 198],
];
const REQUESTS: usize = 10;
/// Fewer than the requests need together, so that later ones wait for the pages of earlier ones.
const PAGES: usize = 14;
/// Which request is cancelled before which step: one while it decodes, and one while it waits.
const CANCELLED: [(usize, usize); 2] = [(1, 3), (8, 5)];
const MAX_STEPS: usize = 1000;

fn main() -> Result<()> {
    let _trace = hal_trace::Trace::from_env()?;
    let mut arguments = std::env::args().skip(1);
    let device = cuda_hal::open(&arguments.next().unwrap_or("cuda".into()))?;
    let weights =
        arguments.next().map_or_else(model::synthetic, |path| Ok(Weights::open(path)?))?;
    let mut server = Server::new(&device, Engine::new(&device, &weights, PAGES)?)?;

    let request = |id: usize| Request {
        id,
        prompt: PROMPTS[id % PROMPTS.len()].into(),
        max_tokens: 30 - id * 7 % 25,
    };
    let mut arrivals = (0..REQUESTS).map(request);
    let mut answers = vec![Vec::new(); REQUESTS];
    for step in 0..MAX_STEPS {
        arrivals.by_ref().take(2).try_for_each(|request| server.add(request))?;
        CANCELLED.iter().filter(|(_, at)| *at == step).for_each(|&(id, _)| server.cancel(id));
        if server.is_idle() && arrivals.len() == 0 {
            break;
        }
        for (id, token) in server.step()? {
            answers[id].push(token);
        }
    }

    for (Request { id, prompt, max_tokens }, answer) in (0..REQUESTS).map(request).zip(answers) {
        let is_cancelled = CANCELLED.iter().any(|(cancelled, _)| *cancelled == id);
        println!("request {id}{}: {answer:?}", if is_cancelled { ", cancelled" } else { "" });
        let end =
            answer.iter().position(|&token| token == model::END).map_or(max_tokens, |at| at + 1);
        ensure!(answer.len() == end || is_cancelled && answer.len() < end, "it ends wrongly");
        reference::check(&weights, &prompt, &answer)?;
    }
    println!("every token is the reference's");
    Ok(())
}
