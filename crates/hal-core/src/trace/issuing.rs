//! Telling a sink which groups a backend is issuing, as it does so.

use std::sync::atomic::Ordering;

use super::{Event, ON, emit};
use crate::ir::{Command, CommandList};

/// The commands in program order, with [`Event::GroupBegin`] and [`Event::GroupEnd`] sent to the
/// sink as the iterator enters and leaves each group. This is for backends, which issue each command
/// before they take the next.
pub fn issuing(commands: &CommandList) -> impl Iterator<Item = Command<'_>> {
    let mut open = OpenGroups::if_tracing(commands);
    (0..commands.len()).map(move |index| {
        if let Some(open) = &mut open {
            open.move_to(commands.group_of(index));
        }
        commands.command(index)
    })
}

/// Keeps open, until the result is dropped, the groups that hold all of `commands`. This is for
/// backends that issue them in one call, such as the launch of a graph.
#[must_use]
pub fn replaying(commands: &CommandList) -> impl Sized + use<'_> {
    let mut open = OpenGroups::if_tracing(commands)?;
    let (first, last) = (commands.group_of(0), commands.group_of(commands.len() - 1));
    open.move_to(open.common_ancestor(first, last));
    Some(open)
}

/// The groups that the sink has been told are open: `innermost` and those around it.
struct OpenGroups<'a> {
    commands: &'a CommandList,
    innermost: Option<u32>,
}

impl<'a> OpenGroups<'a> {
    fn if_tracing(commands: &'a CommandList) -> Option<Self> {
        let is_wanted = ON.load(Ordering::Relaxed) && !commands.is_empty();
        is_wanted.then(|| Self { commands, innermost: None })
    }

    fn move_to(&mut self, group: Option<u32>) {
        let kept = self.common_ancestor(self.innermost, group);
        self.between(self.innermost, kept).for_each(|_| emit(&Event::GroupEnd));
        for entered in self.between(group, kept).collect::<Vec<_>>().into_iter().rev() {
            emit(&Event::GroupBegin { name: &self.commands.groups()[entered as usize].name });
        }
        self.innermost = group;
    }

    /// From `inner` outwards, up to but without `outer`.
    fn between(&self, inner: Option<u32>, outer: Option<u32>) -> impl Iterator<Item = u32> {
        let outwards = std::iter::successors(inner, |&group| self.parent(group));
        outwards.take_while(move |&group| Some(group) != outer)
    }

    /// A group's number is above its parent's, so the higher of two is never around the other.
    fn common_ancestor(&self, mut one: Option<u32>, mut other: Option<u32>) -> Option<u32> {
        while one != other {
            let higher = if one > other { &mut one } else { &mut other };
            *higher = higher.and_then(|group| self.parent(group));
        }
        one
    }

    fn parent(&self, group: u32) -> Option<u32> {
        self.commands.groups()[group as usize].parent
    }
}

impl Drop for OpenGroups<'_> {
    fn drop(&mut self) {
        self.move_to(None);
    }
}
