//! The choice between a graph and streams for a command list.

use hal_core::backend::{Command, CommandList, Work};
use hal_core::{Result, ensure, error};

use crate::driver::Context;
use crate::exec::graph::Graphs;
use crate::exec::native::NativeOp;
use crate::exec::stream::Plan;
use crate::module::builtins::Builtins;

/// How one command list runs.
pub(crate) enum Prepared {
    Graph(Graphs),
    Stream(Plan),
}

/// The device option `mode`.
#[derive(Clone, Copy)]
pub(crate) enum Mode {
    Auto,
    Graph,
    Stream,
}

/// What a list has, its bodies included.
#[derive(Default)]
struct Survey {
    has_bodies: bool,
    has_timestamps: bool,
    has_captured: bool,
    has_uncaptured: bool,
}

impl Prepared {
    pub(crate) fn new(
        commands: &CommandList,
        mode: Mode,
        lanes: usize,
        context: &Context,
        builtins: &Builtins,
    ) -> Result<Self> {
        let mut survey = Survey::default();
        survey.add(commands)?;
        if survey.has_timestamps
            || survey.has_bodies
            || survey.has_captured
            || survey.has_uncaptured
        {
            builtins.load_all()?;
        }
        let wants_graph = match mode {
            Mode::Graph => true,
            Mode::Stream => false,
            Mode::Auto => {
                let can_capture = context.api().cuStreamBeginCaptureToGraph.is_some();
                let pays = survey.has_bodies || (commands.is_reusable() && commands.len() > 1);
                pays && (can_capture || !survey.has_captured)
            }
        };
        if wants_graph && !survey.has_uncaptured {
            return Graphs::new(commands, builtins).map(Self::Graph);
        }
        ensure!(!survey.has_bodies, Unsupported, "only a graph decides anything on the GPU");
        Ok(Self::Stream(Plan::new(commands, lanes)))
    }

    pub(crate) fn of<'a>(work: &Work<'a>) -> Result<&'a Self> {
        let foreign = || error!(Internal, "the commands were prepared by another backend");
        work.prepared.downcast_ref().ok_or_else(foreign)
    }
}

impl Survey {
    fn add(&mut self, commands: &CommandList) -> Result<()> {
        for (index, command) in commands.iter().enumerate() {
            match command {
                Command::Native(op) if NativeOp::of(&op)?.is_captured() => self.has_captured = true,
                Command::Native(_) => self.has_uncaptured = true,
                Command::Timestamp { .. } => self.has_timestamps = true,
                Command::Loop(_) | Command::Branch(_) => {
                    self.has_bodies = true;
                    commands.bodies(index).iter().try_for_each(|body| self.add(body))?;
                }
                _ => {}
            }
        }
        Ok(())
    }
}
