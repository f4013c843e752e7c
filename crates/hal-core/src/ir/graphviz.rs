//! A list's dependency graph as Graphviz text.

use std::fmt::{self, Write};

use super::{CommandList, DispatchOp, Grid, Op, Patched};

/// Displays a list as a `digraph`.
pub(crate) struct Graphviz<'a>(pub(crate) &'a CommandList);

impl fmt::Display for Graphviz<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "digraph commands {{\nnode [shape=box];")?;
        write_list(f, self.0, "c")?;
        writeln!(f, "}}")
    }
}

/// A command's id is `prefix` and its index.
fn write_list(f: &mut fmt::Formatter<'_>, list: &CommandList, prefix: &str) -> fmt::Result {
    for index in 0..list.len() {
        let id = format!("{prefix}{index}");
        writeln!(f, "{id} [label={}];", Quoted(&label(list, index)))?;
        for earlier in list.dependencies(index) {
            writeln!(f, "{prefix}{earlier} -> {id};")?;
        }
        let names: &[_] = match list.op(index) {
            Op::Loop { .. } => &["body"],
            _ => &["then", "otherwise"],
        };
        for (name, body) in names.iter().zip(list.bodies(index)) {
            let inner = format!("{id}_{name}");
            writeln!(f, "subgraph cluster_{inner} {{\nlabel={};", Quoted(name))?;
            write_list(f, body, &inner)?;
            writeln!(f, "}}")?;
            for first in (0..body.len()).filter(|&index| body.dependencies(index).is_empty()) {
                writeln!(f, "{id} -> {inner}{first} [style=dashed];")?;
            }
        }
    }
    Ok(())
}

fn label(list: &CommandList, index: usize) -> String {
    let regions = list.regions(index);
    let what = match list.op(index) {
        Op::Fill { .. } => format!("fill {} bytes", regions[0].len),
        Op::Copy => format!("copy {} bytes", regions[0].len),
        Op::Dispatch(op) => format!("{} over {}", list.kernel(op.kernel).info.name, grid(list, op)),
        Op::Native { native, .. } => list.natives[native as usize].name.to_string(),
        Op::Collective { collective } => list.collectives[collective as usize].name.into(),
        Op::Loop { .. } => "loop".into(),
        Op::Branch { .. } => "branch".into(),
        Op::Barrier => "barrier".into(),
        Op::Join => "join".into(),
        Op::Timestamp => "timestamp".into(),
    };
    match list.group_of(index) {
        Some(group) => format!("{}: {what}", list.groups[group as usize].name),
        None => what,
    }
}

/// An axis that is a variable shows as `n`.
fn grid(list: &CommandList, op: DispatchOp) -> String {
    let Grid::Direct(grid) = op.grid else { return "indirect counts".into() };
    let mut axes = grid.map(|count| count.to_string());
    for patch in &list.patches[op.patches.range()] {
        if let Patched::Grid { axis, .. } = patch.into {
            axes[axis] = "n".into();
        }
    }
    axes.join("x")
}

/// Text as a string that Graphviz shows as it is.
struct Quoted<'a>(&'a str);

impl fmt::Display for Quoted<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_char('"')?;
        for character in self.0.chars() {
            match character {
                '"' | '\\' => write!(f, "\\{character}"),
                '&' => f.write_str("&amp;"),
                _ if character.is_control() => write!(f, "\\{}", character.escape_default()),
                _ => f.write_char(character),
            }?;
        }
        f.write_char('"')
    }
}
