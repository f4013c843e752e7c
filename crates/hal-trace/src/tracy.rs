//! The live timeline for Tracy.
//!
//! Zones reach us after they have ended, and only Tracy's GPU zones take a time from the caller. So
//! every lane is a GPU context, the host's too. Each query is answered as soon as it is made: one
//! 16-bit id serves them all, and is never reused while it is pending.

use std::collections::{HashMap, HashSet};
use std::ffi::{CStr, CString, c_int};
use std::sync::{Arc, Mutex, MutexGuard, Once, PoisonError};
use std::time::{Duration, Instant};

use hal_core::Result;
use hal_core::trace::{Change, Label};
use tracy_client::{Client, GpuContext, GpuContextType, sys};

use crate::collector::{Block, Note, Pool, lowercase};
use crate::writer::{Lane, Timeline};

const QUERY: u16 = 0;
/// Of the process's 255 contexts, a host track gets only so many, to leave the rest to queues.
const HOST_LANES: usize = 8;
/// The profiler ends a capture at 32,768 source locations, of which each label is one.
const LABELS: usize = 30_000;
/// The bytes kept of a name or a path: a source location must fit in 64 KiB.
const TEXT: usize = 4096;
/// Tracy's client keeps everything until a profiler connects, so we send it only so much.
const UNWATCHED: u64 = 1 << 20;
/// Tracy's clock is a calibrated cycle counter, which drifts from ours.
const SYNC_PERIOD: Duration = Duration::from_secs(1);

/// One trace's use of the process's [`Connection`].
pub(crate) struct Tracy {
    /// The trace's time 0 on the connection's clock.
    offset: i64,
    /// For each open zone, the context that it went to, or `None` if it was lost.
    open: Vec<Option<GpuContext>>,
    /// The blocks that Tracy knows of. It ends a capture at a free that it cannot match.
    blocks: HashSet<(Pool, u64)>,
    lost: u64,
}

/// What Tracy keeps for the life of the process.
struct Connection {
    client: Client,
    epoch: Instant,
    synced: Instant,
    contexts: HashMap<Lane, GpuContext>,
    labels: HashSet<Arc<Label>>,
    pools: HashMap<Pool, &'static CStr>,
    unwatched: u64,
}

/// `None` before the first trace, and again once the process is exiting.
static CONNECTION: Mutex<Option<Connection>> = Mutex::new(None);

fn connection() -> MutexGuard<'static, Option<Connection>> {
    CONNECTION.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Tracy {
    pub(crate) fn start(epoch: Instant) -> Self {
        static START: Once = Once::new();
        START.call_once(|| *connection() = Some(Connection::open(epoch)));
        let offset = connection().as_ref().map_or(0, |connection| connection.ticks(epoch));
        Self { offset, open: Vec::new(), blocks: HashSet::new(), lost: 0 }
    }
}

impl Timeline for Tracy {
    fn begin(&mut self, lane: &Lane, time: u64, label: Option<&Arc<Label>>) {
        let time = self.offset + time as i64;
        let context = connection().as_mut().and_then(|it| it.begin(lane, time, label));
        self.lost += u64::from(context.is_none());
        self.open.push(context);
    }

    fn end(&mut self, _: &Lane, time: u64) {
        if let (Some(Some(context)), Some(_)) = (self.open.pop(), &*connection()) {
            context.end_span(QUERY);
            context.upload_gpu_timestamp(QUERY, self.offset + time as i64);
        }
    }

    fn memory(&mut self, block: &Block, _: usize) {
        let Some(connection) = &mut *connection() else { return };
        let key = (block.pool, block.address);
        match block.change {
            Change::Allocated if !connection.has_room() => self.lost += 1,
            Change::Allocated if self.blocks.insert(key) => connection.allocate(block),
            Change::Freed if self.blocks.remove(&key) => connection.free(key),
            _ => {}
        }
    }

    fn note(&mut self, Note { submission, error, .. }: &Note) {
        let Some(connection) = &mut *connection() else { return };
        let outcome = error.as_ref().map_or("ended".into(), |error| format!("failed: {error}"));
        match connection.has_room() {
            true => connection.client.message(&text(&format!("{submission} {outcome}")), 0),
            false => self.lost += 1,
        }
    }

    fn flush(&mut self) {
        connection().iter_mut().for_each(Connection::sync);
    }

    fn finish(self: Box<Self>) -> Result<u64> {
        // A later trace may be handed the same addresses.
        if let Some(connection) = &mut *connection() {
            self.blocks.into_iter().for_each(|block| connection.free(block));
        }
        Ok(self.lost)
    }
}

impl Connection {
    fn open(epoch: Instant) -> Self {
        unsafe extern "C" {
            safe fn atexit(function: extern "C" fn()) -> c_int;
        }
        extern "C" fn shut_down() {
            connection().take();
            // SAFETY: the profiler was started, and with the connection gone we no longer call it.
            // Exit is also when Tracy stops by default, so other users of it expect no more.
            unsafe { sys::___tracy_shutdown_profiler() };
        }
        // If the program started Tracy itself, stopping it is the program's business too.
        let is_ours = !Client::is_running();
        let client = Client::start();
        if is_ours {
            atexit(shut_down);
        }
        Self {
            client,
            epoch,
            synced: epoch,
            contexts: HashMap::new(),
            labels: HashSet::new(),
            pools: HashMap::new(),
            unwatched: 0,
        }
    }

    fn begin(&mut self, lane: &Lane, time: i64, label: Option<&Arc<Label>>) -> Option<GpuContext> {
        if !self.has_room() || label.is_some_and(|label| !self.admit(label)) {
            return None;
        }
        let context = self.context(lane)?;
        let name = label.map_or_else(|| lane.track.name(), |label| text(&label.name));
        let function = label.map_or_else(|| "host".into(), |label| details(label));
        let location = label.and_then(|label| label.location.as_ref());
        let (file, line) = location.map_or_else(Default::default, |at| (text(&at.file), at.line));
        context.begin_span_alloc(&name, &function, &file, line, QUERY);
        context.upload_gpu_timestamp(QUERY, time);
        Some(context)
    }

    fn has_room(&mut self) -> bool {
        self.unwatched = if Client::is_connected() { 0 } else { self.unwatched + 1 };
        self.unwatched <= UNWATCHED
    }

    fn admit(&mut self, label: &Arc<Label>) -> bool {
        self.labels.contains(label)
            || (self.labels.len() < LABELS && self.labels.insert(label.clone()))
    }

    fn context(&mut self, lane: &Lane) -> Option<GpuContext> {
        if let Some(context) = self.contexts.get(lane) {
            return Some(context.clone());
        }
        let name = match lane.track.device() {
            Some(device) => format!("device #{device}: {}", lane.name()),
            None if lane.index < HOST_LANES => format!("host: {}", lane.name()),
            None => return None,
        };
        // Of the types that this client can name, OpenCL's behaves like a compute queue.
        let kind = GpuContextType::OpenCL;
        let now = self.ticks(Instant::now());
        let context = self.client.clone().new_gpu_context(Some(&name), kind, now, 1.0).ok()?;
        self.contexts.insert(lane.clone(), context.clone());
        Some(context)
    }

    fn sync(&mut self) {
        if self.synced.elapsed() >= SYNC_PERIOD && Client::is_connected() {
            self.synced = Instant::now();
            for context in self.contexts.values() {
                context.sync_gpu_time(self.ticks(Instant::now()));
            }
        }
    }

    fn allocate(&mut self, &Block { pool, address, bytes, .. }: &Block) {
        let name = self.pool_name(pool).as_ptr();
        // SAFETY: the profiler runs, the name lives for ever, and the address is only a key.
        unsafe { sys::___tracy_emit_memory_alloc_named(address as _, bytes, 0, name) };
    }

    fn free(&mut self, (pool, address): (Pool, u64)) {
        let name = self.pool_name(pool).as_ptr();
        // SAFETY: as in `allocate`.
        unsafe { sys::___tracy_emit_memory_free_named(address as _, 0, name) };
    }

    /// Tracy tells pools apart by the address of their name, and reads it at any later time.
    fn pool_name(&mut self, pool: Pool) -> &'static CStr {
        self.pools.entry(pool).or_insert_with(|| {
            let name = CString::new(format!("device #{}: {}", pool.device, pool.name()));
            Box::leak(name.unwrap_or_default().into_boxed_c_str())
        })
    }

    fn ticks(&self, time: Instant) -> i64 {
        time.saturating_duration_since(self.epoch).as_nanos() as i64
    }
}

/// What Tracy shows as a zone's function: `dispatch, grid 4x1x1, 1024 bytes`.
fn details(label: &Label) -> String {
    let grid = label.grid.map(|[x, y, z]| format!(", grid {x}x{y}x{z}"));
    let bytes = label.bytes.map(|bytes| format!(", {bytes} bytes"));
    let buffers =
        (!label.buffers.is_empty()).then(|| text(&format!(", buffers {:?}", label.buffers)));
    [Some(lowercase(label.kind)), grid, bytes, buffers].into_iter().flatten().collect()
}

/// Tracy separates the parts of a source location with NULs.
fn text(text: &str) -> String {
    text[..text.floor_char_boundary(TEXT)].replace('\0', "\u{fffd}")
}
