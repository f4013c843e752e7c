//! Continuous batching: between short runs of the decoder, requests join and leave the batch.

use std::collections::VecDeque;

use anyhow::{Result, ensure};
use bytemuck::Zeroable;
use hal_core::{Array, Device, Priority, Queue, QueueOptions, Timepoint, Variable};

use super::engine::{Engine, MAX_BATCH, MAX_ROWS, MAX_TOKENS, PAGE_BYTES, PAGE_TOKENS, Pass, Row};
use super::model::{END, VOCABULARY};

/// The most tokens between two chances to join or leave the batch.
const TURNS: usize = 4;

pub(crate) struct Request {
    pub(crate) id: usize,
    pub(crate) prompt: Vec<u32>,
    pub(crate) max_tokens: usize,
}

/// A request that has its pages.
struct Sequence {
    id: usize,
    pages: Vec<u64>,
    /// Its last token, which is not in the cache yet.
    next: Row,
    tokens_left: usize,
    prefilled: Timepoint,
}

pub(crate) struct Server {
    engine: Engine,
    prefill: Pass,
    prefill_queue: Queue,
    decode: Pass,
    turns: Variable<u32>,
    decode_queue: Queue,
    /// What each queue's commands are bound to.
    prefill_rows: Array<Row>,
    decode_rows: Array<Row>,
    free_pages: Vec<u64>,
    waiting: VecDeque<Request>,
    admitted: Vec<Sequence>,
}

impl Server {
    pub(crate) fn new(device: &Device, engine: Engine) -> Result<Self> {
        let layers = engine.layers()?;
        let (decode, turns) = engine.decode(&engine.step(&layers)?)?;
        let decode_rows = device.zeros(MAX_ROWS)?;
        let decode_queue = device.new_queue(QueueOptions::new().with_priority(Priority::High))?;
        for batch in 1..=MAX_BATCH as u32 {
            decode_queue
                .prepare(&decode.commands)
                .bind([&decode_rows])
                .set(decode.count, batch)
                .send()?;
        }
        let start = engine.cache.address()?;
        Ok(Self {
            prefill: engine.prefill(&layers)?,
            prefill_queue: device.queue(0),
            decode,
            turns,
            decode_queue,
            prefill_rows: device.zeros(MAX_ROWS)?,
            decode_rows,
            free_pages: (start..start + engine.cache.len() as u64).step_by(PAGE_BYTES).collect(),
            waiting: VecDeque::new(),
            admitted: Vec::new(),
            engine,
        })
    }

    pub(crate) fn add(&mut self, request: Request) -> Result<()> {
        let Request { prompt, max_tokens, .. } = &request;
        ensure!((1..=MAX_ROWS).contains(&prompt.len()), "a prompt has 1 to {MAX_ROWS} tokens");
        ensure!(prompt.iter().all(|&token| (token as usize) < VOCABULARY), "a token is unknown");
        ensure!((1..=MAX_TOKENS).contains(max_tokens), "an answer has 1 to {MAX_TOKENS} tokens");
        ensure!(request.pages() * PAGE_BYTES <= self.engine.cache.len(), "the cache is too small");
        self.waiting.push_back(request);
        Ok(())
    }

    pub(crate) fn cancel(&mut self, id: usize) {
        self.waiting.retain(|request| request.id != id);
        self.retire(|sequence| sequence.id == id);
    }

    pub(crate) fn is_idle(&self) -> bool {
        self.waiting.is_empty() && self.admitted.is_empty()
    }

    /// Admits what there is room for, and generates a few tokens. It returns each with its request's id.
    pub(crate) fn step(&mut self) -> Result<Vec<(usize, u32)>> {
        while self.admitted.len() < MAX_BATCH
            && let Some(request) =
                self.waiting.pop_front_if(|it| it.pages() <= self.free_pages.len())
        {
            self.admit(&request)?;
        }
        // Prefills end in order. Decoding waits for one only if it has nothing else to do.
        let Some(first) = self.admitted.first() else { return Ok(Vec::new()) };
        first.prefilled.wait()?;
        let count = self.admitted.iter().take_while(|it| it.prefilled.query().is_ready()).count();
        let tokens = self.generate(count)?;
        self.retire(|sequence| sequence.tokens_left == 0);
        Ok(tokens)
    }

    /// Sends all but the last token of the prompt through the layers.
    fn admit(&mut self, request: &Request) -> Result<()> {
        let pages = self.free_pages.split_off(self.free_pages.len() - request.pages());
        let mut first = Row { is_running: 1, ..Row::zeroed() };
        first.pages[..pages.len()].copy_from_slice(&pages);
        let mut rows = Vec::new();
        for (&token, position) in request.prompt.iter().zip(0..) {
            rows.push(Row { token, position, ..first });
        }
        let next = rows.pop().expect("a prompt is not empty");

        let (queue, Pass { commands, count }) = (&self.prefill_queue, &self.prefill);
        queue.update(&self.prefill_rows.slice(..rows.len())?, &rows).send()?;
        let prefilled = queue
            .submit(commands)
            .bind([&self.prefill_rows])
            .set(*count, rows.len() as u32)
            .with_label(&format!("request {}", request.id))
            .send()?;
        self.admitted.push(Sequence {
            id: request.id,
            pages,
            next,
            tokens_left: request.max_tokens,
            prefilled,
        });
        Ok(())
    }

    /// Runs the decoder over the first `count` sequences.
    fn generate(&mut self, count: usize) -> Result<Vec<(usize, u32)>> {
        let batch = &mut self.admitted[..count];
        let rows: Vec<_> = batch.iter().map(|sequence| sequence.next).collect();
        // No sequence may outgrow its pages.
        let turns = batch.iter().map(|sequence| sequence.tokens_left).fold(TURNS, usize::min);
        self.engine.tokens.map()?.fill(0);
        self.engine.running.map()?.fill(1);
        self.decode_queue.update(&self.decode_rows.slice(..count)?, &rows).send()?;
        let decode = self.decode_queue.submit(&self.decode.commands).bind([&self.decode_rows]);
        let decode = decode.set(self.decode.count, count as u32).set(self.turns, turns as u32);
        batch
            .iter()
            .fold(decode, |decode, sequence| decode.after(&sequence.prefilled))
            .send()?
            .wait()?;

        let mut generated = Vec::new();
        for (sequence, line) in batch.iter_mut().zip(self.engine.tokens.map()?.chunks(MAX_TOKENS)) {
            for token in line.iter().map_while(|word| word.checked_sub(1)) {
                generated.push((sequence.id, token));
                sequence.next =
                    Row { token, position: sequence.next.position + 1, ..sequence.next };
                sequence.tokens_left = if token == END { 0 } else { sequence.tokens_left - 1 };
            }
        }
        Ok(generated)
    }

    /// A page can be reused at once, even while its prefill runs: its next user is a later prefill on
    /// the same queue.
    fn retire(&mut self, has_ended: impl FnMut(&mut Sequence) -> bool) {
        self.free_pages.extend(self.admitted.extract_if(.., has_ended).flat_map(|it| it.pages));
    }
}

impl Request {
    fn pages(&self) -> usize {
        (self.prompt.len() + self.max_tokens).div_ceil(PAGE_TOKENS)
    }
}
