//! Copies a model's state for another caller, sharing all that no call can change.

use std::collections::hash_map::{Entry, HashMap};
use std::sync::Arc;

use hal_core::{Queue, Result, ensure};

use super::command_buffer::CommandBuffer;
use super::commands::Place;
use super::{Memory, Runtime, Schedule, View, Watch};
use crate::vm::{Bytes, Item, List, Object, Ref, downcast, lock};

impl Runtime {
    /// A runtime on `queue`, for which `globals` are replaced with copies.
    pub(crate) fn fork<'a>(
        &self,
        queue: &Queue,
        globals: impl Iterator<Item = &'a mut Ref>,
    ) -> Result<Self> {
        let Schedule { queues, watch, max_in_flight, .. } = &self.schedule;
        let device = queues[0].device();
        ensure!(queue.device() == device, InvalidArgument, "{queue:?} is not one of {device:?}");
        self.schedule.drain()?;

        let mut copier = Copier { runtime: self, objects: HashMap::new(), buffers: HashMap::new() };
        for object in globals.flatten() {
            *object = copier.object(object, 0)?;
        }
        let queues = [queue].into_iter().chain(&queues[1..]).cloned().collect();
        Ok(Self {
            schedule: Schedule::new(queues, Watch::new(watch.timeout), *max_in_flight),
            checks: 0,
            shared: self.shared.clone(),
            loading: None,
            splits: self.splits.clone(),
            weight_check: self.weight_check.clone(),
        })
    }
}

/// Remembers its copies by the original's address, so that what was aliased stays so.
struct Copier<'a> {
    runtime: &'a Runtime,
    objects: HashMap<usize, Arc<dyn Object>>,
    buffers: HashMap<(u64, usize), Arc<Memory>>,
}

impl Copier<'_> {
    fn object(&mut self, object: &Arc<dyn Object>, depth: usize) -> Result<Arc<dyn Object>> {
        let address = Arc::as_ptr(object).addr();
        if let Some(copy) = self.objects.get(&address) {
            return Ok(copy.clone());
        }
        let copy = self.copy(object, depth)?.unwrap_or_else(|| object.clone());
        self.objects.insert(address, copy.clone());
        Ok(copy)
    }

    /// Copies `object`, unless it can be shared.
    fn copy(&mut self, object: &Arc<dyn Object>, depth: usize) -> Result<Ref> {
        Ok(if let Some(memory) = downcast::<Memory>(object) {
            self.memory(memory)?.map(|memory| memory as _)
        } else if let Some(View { memory, element, shape }) = downcast(object) {
            let view = |memory| View { memory, element: *element, shape: shape.clone() };
            self.memory(memory)?.map(|memory| Arc::new(view(memory)) as _)
        } else if let Some(commands) = downcast(object) {
            self.command_buffer(commands)?.map(|commands| Arc::new(commands) as _)
        } else if let Some(list) = downcast(object) {
            Some(Arc::new(self.list(list, depth)?))
        } else if let Some(bytes @ Bytes::Mutable(_)) = downcast(object) {
            Some(Arc::new(Bytes::mutable(bytes.contents().into_owned())))
        } else {
            None
        })
    }

    fn memory(&mut self, memory: &Memory) -> Result<Option<Arc<Memory>>> {
        if memory.allocation.constant {
            return Ok(None);
        }
        let original = &memory.allocation.whole;
        let queue = self.runtime.schedule.queue_on(original.device())?;
        let copy = match self.buffers.entry((original.address()?, original.len())) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(new) => {
                let copy = queue.device().allocate_uninit_in(original.kind(), original.len())?;
                queue.copy(original, &copy).send()?.wait()?;
                new.insert(Arc::new(Memory::external(copy)))
            }
        };
        copy.clone().subspan(memory.offset as u64, memory.buffer.len() as u64).map(Some)
    }

    fn command_buffer(&mut self, original: &CommandBuffer) -> Result<Option<CommandBuffer>> {
        let mut commands = lock(&original.commands).clone();
        let mut has_state = false;
        for region in &mut commands.regions {
            if let Place::Memory(memory) = &mut region.place
                && let Some(copy) = self.memory(memory)?
            {
                *memory = copy;
                has_state = true;
            }
        }
        has_state.then(|| original.with_commands(commands)).transpose()
    }

    fn list(&mut self, list: &List, depth: usize) -> Result<List> {
        List::check_nesting(depth)?;
        let mut items = list.items().clone();
        for item in &mut items {
            if let Item::Ref(Some(object)) = item {
                *object = self.object(object, depth + 1)?;
            }
        }
        Ok(List::with_storage(list.storage, items))
    }
}
