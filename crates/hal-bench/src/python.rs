//! The peers in `peers.py`. They share one process, since importing PyTorch takes seconds.

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, Command, Stdio};
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use anyhow::{Context, Result};

/// It ends when its input does, with this process.
static PEERS: Mutex<Option<Child>> = Mutex::new(None);

/// Whether Python has `packages`. If not, it says that `work` is skipped.
pub(crate) fn has(packages: &[&str], work: &str) -> bool {
    let find = format!("import importlib.util as it; assert all(map(it.find_spec, {packages:?}))");
    let found = Command::new("python3").args(["-c", &find]).output();
    let has_all = found.is_ok_and(|output| output.status.success());
    if !has_all {
        println!("{work}: not compared with Python, for want of {packages:?}");
    }
    has_all
}

/// Has a function of `peers.py` time itself. `request` is its name and its arguments.
pub(crate) fn ask(request: &str) -> Result<Duration> {
    let mut peers = PEERS.lock().unwrap_or_else(PoisonError::into_inner);
    let peers = match &mut *peers {
        Some(peers) => peers,
        none => {
            let mut python = Command::new("python3");
            python.args(["-c", include_str!("peers.py")]);
            none.insert(python.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?)
        }
    };
    writeln!(peers.stdin.as_mut().context("Python has no input")?, "{request}")?;
    let mut answer = String::new();
    BufReader::new(peers.stdout.as_mut().context("Python has no output")?)
        .read_line(&mut answer)?;
    let seconds = answer.trim().parse().with_context(|| format!("Python failed at `{request}`"))?;
    Ok(Duration::try_from_secs_f64(seconds)?)
}
