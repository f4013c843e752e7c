//! The Trace Event format, which Perfetto and `chrome://tracing` open.
//!
//! The host and each device are a "process", and each lane is a "thread". The file is one JSON
//! array with an event on each line. Readers accept it without its closing bracket, so the trace of
//! a program that died still opens.

use std::collections::{HashMap, HashSet};
use std::fmt;
use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use hal_core::trace::Label;
use hal_core::{Error, Result};
use serde_json::{Map, Value, json};

use crate::collector::{Block, Note, lowercase};
use crate::writer::{Lane, Timeline};

const HOST_PID: u64 = 1;

pub(crate) struct TraceFile {
    path: PathBuf,
    /// After a failure, nothing more is written.
    out: io::Result<BufWriter<File>>,
    devices: HashSet<u64>,
    /// The `pid` and `tid` fields of each lane.
    lanes: HashMap<Lane, (u64, usize)>,
}

impl TraceFile {
    pub(crate) fn create(path: &Path) -> Result<Self> {
        let out = Ok(BufWriter::new(File::create(path).map_err(|error| failure(path, error))?));
        let mut file =
            Self { path: path.into(), out, devices: HashSet::new(), lanes: HashMap::new() };
        file.attempt(|out| write!(out, "[{}", metadata("process_name", HOST_PID, 0, "host")));
        Ok(file)
    }

    fn pid(&mut self, device: Option<u64>) -> u64 {
        let Some(device) = device else { return HOST_PID };
        let pid = HOST_PID + 1 + device;
        if self.devices.insert(device) {
            self.event(metadata("process_name", pid, 0, &format!("device #{device}")));
        }
        pid
    }

    fn ids(&mut self, lane: &Lane) -> (u64, usize) {
        if let Some(&ids) = self.lanes.get(lane) {
            return ids;
        }
        let pid = self.pid(lane.track.device());
        let tid = 100 + self.lanes.len();
        self.event(metadata("thread_name", pid, tid, &lane.name()));
        self.lanes.insert(lane.clone(), (pid, tid));
        (pid, tid)
    }

    fn event(&mut self, event: impl fmt::Display) {
        // One write, so that the buffer is emptied only between events.
        self.attempt(|out| out.write_all(format!(",\n{event}").as_bytes()));
    }

    fn attempt(&mut self, write: impl FnOnce(&mut BufWriter<File>) -> io::Result<()>) {
        if let Ok(Err(error)) = self.out.as_mut().map(write) {
            self.out = Err(error);
        }
    }
}

impl Timeline for TraceFile {
    fn begin(&mut self, lane: &Lane, time: u64, label: Option<&Arc<Label>>) {
        let (pid, tid) = self.ids(lane);
        let ts = Microseconds(time);
        let (name, category, args) = match label {
            Some(label) => (json!(label.name), json!(lowercase(label.kind)), arguments(label)),
            None => (json!(lane.track.name()), json!("host"), json!({})),
        };
        self.event(format_args!(
            r#"{{"ph":"B","pid":{pid},"tid":{tid},"ts":{ts},"name":{name},"cat":{category},"args":{args}}}"#
        ));
    }

    fn end(&mut self, lane: &Lane, time: u64) {
        let (pid, tid) = self.ids(lane);
        let ts = Microseconds(time);
        self.event(format_args!(r#"{{"ph":"E","pid":{pid},"tid":{tid},"ts":{ts}}}"#));
    }

    fn memory(&mut self, block: &Block, used: usize) {
        let pid = self.pid(Some(block.pool.device));
        let ts = Microseconds(block.time);
        let name = json!(block.pool.name());
        self.event(format_args!(
            r#"{{"ph":"C","pid":{pid},"ts":{ts},"name":{name},"args":{{"bytes":{used}}}}}"#
        ));
    }

    fn note(&mut self, Note { device, time, submission, error }: &Note) {
        let (pid, ts) = (self.pid(Some(*device)), Microseconds(*time));
        let (name, args) = match error {
            Some(error) => (json!(format!("failed: {submission}")), json!({ "error": error })),
            None => (json!(format!("ended: {submission}")), json!({})),
        };
        self.event(format_args!(
            r#"{{"ph":"i","s":"p","pid":{pid},"ts":{ts},"name":{name},"args":{args}}}"#
        ));
    }

    fn flush(&mut self) {
        self.attempt(Write::flush);
    }

    fn finish(mut self: Box<Self>) -> Result<u64> {
        self.attempt(|out| out.write_all(b"]\n"));
        self.flush();
        self.out.map(|_| 0).map_err(|error| failure(&self.path, error))
    }
}

fn metadata(what: &str, pid: u64, tid: usize, name: &str) -> Value {
    json!({ "ph": "M", "pid": pid, "tid": tid, "name": what, "args": { "name": name } })
}

fn arguments(label: &Label) -> Value {
    let arguments = [
        label.grid.map(|[x, y, z]| ("grid", json!(format!("{x}x{y}x{z}")))),
        label.bytes.map(|bytes| ("bytes", json!(bytes))),
        (!label.buffers.is_empty()).then(|| ("buffers", json!(label.buffers))),
        label.location.as_ref().map(|at| ("source", json!(format!("{}:{}", at.file, at.line)))),
    ];
    Map::from_iter(arguments.into_iter().flatten().map(|(key, value)| (key.into(), value))).into()
}

fn failure(path: &Path, error: io::Error) -> Error {
    Error::from(error).context(format_args!("cannot write the trace to {}", path.display()))
}

/// Nanoseconds, written in the format's unit with no rounding.
struct Microseconds(u64);

impl fmt::Display for Microseconds {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{:03}", self.0 / 1000, self.0 % 1000)
    }
}

#[cfg(test)]
mod tests {
    use hal_core::trace::Activity;

    use super::*;
    use crate::collector::Track;

    #[test]
    fn a_file_that_is_never_finished_ends_between_events() {
        let path = tempfile::NamedTempFile::new().unwrap().into_temp_path();
        let mut file = TraceFile::create(&path).unwrap();
        let lane = &Lane { track: Track::Host(Activity::Wait), index: 0 };
        for time in 0..1000 {
            file.begin(lane, time, None);
            file.end(lane, time);
        }
        let written = std::fs::read_to_string(&path).unwrap() + "]";
        assert!(serde_json::from_str::<Vec<Value>>(&written).unwrap().len() > 1000);
    }
}
