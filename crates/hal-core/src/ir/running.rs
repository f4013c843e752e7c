//! Telling which commands may be running, from the last one that reported its start.
//!
//! A command's *mark* is a number that stands for it. A backend has commands store their marks as
//! they start, where the host can read them during a hang and after a fault. Not every command can.

use super::{CommandList, Op};

/// How far a stream has got, from [`Event::progress`](crate::backend::Event::progress).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Progress {
    /// The [mark](CommandList::mark) that was stored last, or zero.
    pub mark: u64,
    /// Whether every dispatch and native operation stores one. If not, only kernels that
    /// [say so](super::Kernel::stores_mark) do.
    pub marks_all: bool,
}

/// A dispatch or a native operation.
pub(crate) struct Site<'a> {
    /// It is in the last of these, each of which is a body of the command before.
    path: Vec<(&'a CommandList, usize)>,
    is_marked: bool,
}

impl CommandList {
    /// What command `index` stores as it starts. No other command of a live list has the same.
    pub fn mark(&self, index: usize) -> u64 {
        std::ptr::from_ref(&self.nodes[index]).addr() as u64
    }

    /// The code that may be running at `progress`, the likeliest first.
    pub(crate) fn running(&self, progress: Progress) -> Vec<Site<'_>> {
        let mut sites = Vec::new();
        self.add_sites(&[], progress.marks_all, &mut sites);
        let is_last =
            |site: &Site<'_>| site.is_marked && site.list().mark(site.index()) == progress.mark;
        let Some(last) = sites.iter().position(is_last) else {
            // With no mark yet, no marked command has started.
            sites.retain(|site| !site.is_marked);
            return sites;
        };
        // The last mark may be of an earlier submission or turn, so what follows it wraps around.
        sites.rotate_left(last);
        let path = sites[0].path.clone();
        let ordered: Vec<_> = path.iter().map(|&(list, index)| list.ordered_with(index)).collect();
        let mut is_followed = false;
        let mut may_be_running = |site: &Site<'_>| {
            let fork = path
                .iter()
                .zip(&site.path)
                .position(|(ours, theirs)| !std::ptr::eq(ours.0, theirs.0) || ours.1 != theirs.1);
            let Some(depth) = fork else { return true };
            let (list, index) = site.path[depth];
            // The two bodies of a branch exclude each other, but a command may well run beside another.
            let is_beside = std::ptr::eq(list, path[depth].0) && !ordered[depth][index];
            is_followed |= site.is_marked && !is_beside && site.path.len() == 1;
            // Within a body, the next turn may have begun.
            is_beside || !site.is_marked && (depth > 0 || !is_followed)
        };
        sites.retain(|site| may_be_running(site));
        sites
    }

    fn add_sites<'a>(
        &'a self,
        outer: &[(&'a Self, usize)],
        marks_all: bool,
        sites: &mut Vec<Site<'a>>,
    ) {
        for index in 0..self.len() {
            let path = || [outer, &[(self, index)]].concat();
            let stores_mark = match self.op(index) {
                Op::Dispatch(op) => self.kernel(op.kernel).backend.stores_mark(),
                Op::Native { .. } => false,
                _ => {
                    self.bodies(index)
                        .iter()
                        .for_each(|body| body.add_sites(&path(), marks_all, sites));
                    continue;
                }
            };
            sites.push(Site { path: path(), is_marked: marks_all || stores_mark });
        }
    }

    /// For each command, whether it must run before or after command `index`.
    fn ordered_with(&self, index: usize) -> Vec<bool> {
        let mut is_ordered = vec![false; self.len()];
        is_ordered[index] = true;
        for later in index + 1..self.len() {
            is_ordered[later] = self.dependencies(later).iter().any(|&it| is_ordered[it as usize]);
        }
        for earlier in (0..=index).rev() {
            if is_ordered[earlier] {
                self.dependencies(earlier).iter().for_each(|&it| is_ordered[it as usize] = true);
            }
        }
        is_ordered
    }
}

impl<'a> Site<'a> {
    fn list(&self) -> &'a CommandList {
        self.path[self.path.len() - 1].0
    }

    fn index(&self) -> usize {
        self.path[self.path.len() - 1].1
    }

    pub(crate) fn name(&self) -> &'a str {
        match self.list().op(self.index()) {
            Op::Dispatch(op) => &self.list().kernel(op.kernel).info.name,
            Op::Native { native, .. } => &self.list().natives[native as usize].name,
            _ => unreachable!("only code is a site"),
        }
    }

    /// Its name, and where it is in the source and in the command buffer.
    pub(crate) fn describe(&self) -> String {
        let (what, location) = match self.list().op(self.index()) {
            Op::Dispatch(op) => ("kernel", self.list().kernel(op.kernel).info.location.as_ref()),
            _ => ("operation", None),
        };
        let location = location.map(|at| format!(" at {}:{}", at.file.escape_debug(), at.line));
        let mut groups = Vec::new();
        for &(list, index) in self.path.iter().rev() {
            let parent = |&group: &u32| list.groups()[group as usize].parent;
            let enclosing = std::iter::successors(list.group_of(index), parent);
            groups
                .extend(enclosing.map(|group| format!("{:?}", list.groups()[group as usize].name)));
        }
        groups.reverse();
        let groups = (!groups.is_empty()).then(|| format!(" in group {}", groups.join(" > ")));
        format!(
            "{what} {:?}{}{}",
            self.name(),
            location.unwrap_or_default(),
            groups.unwrap_or_default()
        )
    }
}
