//! Gathering neighbouring collectives into native operations.

use std::sync::Arc;

use super::{Builder, Channel, CollectiveGroup, CollectiveOp, CommandList, NativeOp, Op};
use crate::Result;

/// Neighbouring collectives past this many start a new native operation.
const MAX_GATHERED: usize = 2048;

/// A collective as it was recorded.
#[derive(Clone)]
pub(crate) struct Recorded {
    pub(crate) channel: Arc<dyn Channel>,
    pub(crate) op: CollectiveOp,
    pub(crate) name: &'static str,
}

/// Has each channel lower its collectives, and adds it to `channels`.
pub(crate) fn lower(list: &mut CommandList, channels: &mut Vec<Arc<dyn Channel>>) -> Result<()> {
    list.bodies.iter_mut().try_for_each(|body| lower(body, channels))?;
    if list.collectives.is_empty() {
        return Ok(());
    }
    let mut lowered = Builder::rewriting(list);
    let mut index = 0;
    while index < list.len() {
        lowered.enter_group(list.group_of(index));
        let Some(first) = collective_at(list, index) else {
            lowered.append(list, index);
            index += 1;
            continue;
        };
        let is_ours = |channel: &Arc<dyn Channel>| Arc::ptr_eq(channel, &first.channel);
        let mut ops = Vec::new();
        while let Some(next) = collective_at(list, index)
            && is_ours(&next.channel)
            && ops.len() < MAX_GATHERED
        {
            ops.push(next.op);
            list.regions(index).iter().for_each(|&region| _ = lowered.operand(region));
            index += 1;
        }
        let name = if ops.len() == 1 { first.name } else { "collectives" };
        let payload = first.channel.clone().lower(CollectiveGroup::new(ops))?;
        lowered.lowered_collectives(NativeOp {
            name: name.into(),
            payload: payload.into(),
            variables: Box::default(),
        });
        add_once(channels, &first.channel);
    }
    *list = lowered.finish();
    Ok(())
}

fn add_once(channels: &mut Vec<Arc<dyn Channel>>, channel: &Arc<dyn Channel>) {
    if !channels.iter().any(|known| Arc::ptr_eq(known, channel)) {
        channels.push(channel.clone());
    }
}

fn collective_at(list: &CommandList, index: usize) -> Option<&Recorded> {
    match list.nodes.get(index)?.op {
        Op::Collective { collective } => Some(&list.collectives[collective as usize]),
        _ => None,
    }
}
