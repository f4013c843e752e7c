//! PyTorch as a peer, in a process of its own.

use std::cell::RefCell;
use std::io::{BufRead, BufReader, Write};
use std::ops::Range;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result};
use models::language::Sizes;

pub(crate) struct PyTorch(RefCell<Child>);

impl PyTorch {
    /// Prepares to generate the tokens at `positions`. `None` if PyTorch is not installed.
    pub(crate) fn start(sizes: Sizes, positions: Range<usize>) -> Result<Option<Self>> {
        let Sizes { layers, width, heads, key_heads, hidden_width, vocabulary, .. } = sizes;
        let Range { start, end } = positions;
        let numbers = [layers, width, heads, key_heads, hidden_width, vocabulary, start, end];
        let check = "import importlib.util as it; exit(not it.find_spec('torch'))";
        if !Command::new("python3").args(["-c", check]).status().is_ok_and(|it| it.success()) {
            println!("skipped: the rows beside PyTorch, which python3 lacks");
            return Ok(None);
        }
        let mut python = Command::new("python3");
        python.args(["-c", include_str!("pytorch.py")]).args(numbers.map(|it| it.to_string()));
        Ok(Some(Self(python.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?.into())))
    }

    /// The time of all those tokens, as a `graph` or `compiled`.
    pub(crate) fn time(&self, way: &str) -> Result<Duration> {
        let child = &mut *self.0.borrow_mut();
        writeln!(child.stdin.as_mut().context("no pipe")?, "{way}")?;
        let mut seconds = String::new();
        BufReader::new(child.stdout.as_mut().context("no pipe")?).read_line(&mut seconds)?;
        Ok(Duration::from_secs_f64(seconds.trim().parse().context("PyTorch failed")?))
    }
}

impl Drop for PyTorch {
    fn drop(&mut self) {
        _ = self.0.get_mut().wait(); // That closes its input, which ends it.
    }
}
