//! Buffers whose addresses stay while the memory behind them comes and goes.
//!
//! The memory is a row of *pieces*, each made and released whole. Every change follows one order:
//! refuse the uses that it would break, wait for those already sent, and only then release.

use std::ops::Range;
use std::sync::Arc;

use crate::backend::{Memory, Reservation};
use crate::ir::Access;
use crate::memory::{Allocation, Backing, CountedBytes, Unpooled};
use crate::queue::staging::{self, Copies};
use crate::schedule::HostTask;
use crate::util::deferred::DeferredDrop;
use crate::util::sync::Mutex;
use crate::{Buffer, Device, Error, MemoryKind, Result, Timepoint, ensure, error};

/// Shrinking can give back only whole pieces, and each costs some 60 µs to make.
const MAX_PIECE: usize = 64 << 20;
/// A sleeping piece is kept in parts, since pinning one blocks other threads for as long as it takes.
const MAX_PART: usize = 8 << 20;

/// What becomes of a buffer's bytes while it [sleeps](Buffer::sleep).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Contents {
    /// They wait in pinned host memory.
    Keep,
    /// They are zeros when it wakes.
    Discard,
}

/// The fields drop in order: the memory, then its addresses.
struct Growable {
    /// The end of the latest change. Waiting for that, unlike for a lock, can be refused.
    changed: Mutex<Option<Timepoint>>,
    /// Locked only by the change whose turn it is.
    pieces: Mutex<Vec<Piece>>,
    addresses: Box<dyn Reservation>,
}

struct Piece {
    range: Range<usize>,
    state: State,
}

enum State {
    Awake {
        memory: Box<dyn Memory>,
        _charge: CountedBytes,
    },
    /// It has a buffer for each of its parts, or none if its contents were discarded.
    Asleep {
        saved: Vec<Buffer>,
    },
}

impl Device {
    /// Reserves addresses for a buffer of `len` bytes, with no memory behind them yet.
    ///
    /// [`Buffer::resize`] backs its first bytes, and [`Buffer::sleep`] gives them up for a while.
    /// The addresses never change, so command buffers that name it go on working as they are.
    ///
    /// A kernel may be given all of it, but must touch only what is backed. Any other command, and
    /// the host, is refused past that.
    ///
    /// ```
    /// # fn main() -> hal_core::Result<()> {
    /// # let device = cpu_hal::open("cpu")?;
    /// let cache = device.reserve(8 << 30)?;
    /// cache.resize(8)?;
    /// cache.slice(..8)?.upload(&[1u32, 2])?;
    /// cache.resize(1 << 20)?;
    ///
    /// cache.sleep(hal_core::Contents::Keep)?;
    /// cache.wake()?;
    /// assert_eq!(cache.slice(..8)?.download::<u32>()?, [1, 2]);
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// - [`Unsupported`](crate::ErrorKind::Unsupported) without the feature
    ///   [`growable_memory`](crate::Features::growable_memory).
    /// - [`ResourceExhausted`](crate::ErrorKind::ResourceExhausted) if there are not that many
    ///   addresses.
    #[doc(alias = "cuMemAddressReserve")]
    pub fn reserve(&self, len: usize) -> Result<Buffer> {
        let unsupported = || error!(Unsupported, "{self:?} lacks the feature `growable_memory`");
        let virtual_memory = self.backend().virtual_memory().ok_or_else(unsupported)?;
        ensure!(
            isize::try_from(len).is_ok(),
            ResourceExhausted,
            "no address space has {len} bytes"
        );
        let addresses = virtual_memory.reserve(len.max(1));
        let addresses =
            addresses.map_err(|it| it.context(format!("cannot reserve {len} bytes")))?;
        let growable = Arc::new(DeferredDrop::new(Growable {
            changed: Mutex::default(),
            pieces: Mutex::default(),
            addresses,
        }));
        let allocation =
            Allocation::new(self, MemoryKind::Device, len, Some(Backing::Unpooled(growable)));
        allocation.with_usage(|usage| usage.change_rules().backed = Some(0));
        Ok(Buffer::new(Arc::new(allocation)))
    }
}

impl Buffer {
    /// How many of its bytes, from the first on, have memory behind them, or will when it wakes.
    /// That is all of them, unless it is from [`Device::reserve`].
    pub fn backed_len(&self) -> usize {
        let backed = self.allocation.usage.lock().rules().backed.unwrap_or(usize::MAX);
        backed.saturating_sub(self.range.start).min(self.len())
    }

    /// Backs the first `len` bytes of a buffer from [`Device::reserve`], and no others. Bytes that
    /// stay backed keep their contents, and new ones hold zeros.
    ///
    /// Growing waits for no work, and holds up none. Shrinking first waits for the work, sent
    /// earlier, that names the bytes which go. It gives memory back in pieces of up to 64 MiB.
    /// Changes of one buffer take turns.
    ///
    /// # Errors
    ///
    /// The buffer stays as it was after any of them.
    ///
    /// - [`ResourceExhausted`](crate::ErrorKind::ResourceExhausted) if the device lacks the memory.
    /// - [`InvalidArgument`](crate::ErrorKind::InvalidArgument) unless it is all of such a buffer.
    /// - [`OutOfRange`](crate::ErrorKind::OutOfRange) past the buffer's [length](Self::len).
    /// - [`FailedPrecondition`](crate::ErrorKind::FailedPrecondition) while it sleeps, or if it
    ///   would shrink while it is lent through DLPack.
    #[doc(alias("grow", "shrink", "cuMemMap"))]
    pub fn resize(&self, len: usize) -> Result<()> {
        self.change("resize", |editor| editor.resize(len))
    }

    /// Gives back all the memory of a buffer from [`Device::reserve`], once the work that was sent
    /// earlier and names it has ended. Until it [wakes](Self::wake), all use of it is refused.
    /// `reserve` has an example.
    ///
    /// # Errors
    ///
    /// The buffer stays as it was after any of them.
    ///
    /// - [`InvalidArgument`](crate::ErrorKind::InvalidArgument) unless it is all of such a buffer.
    /// - [`ResourceExhausted`](crate::ErrorKind::ResourceExhausted) if the host cannot keep it.
    /// - [`FailedPrecondition`](crate::ErrorKind::FailedPrecondition) if it sleeps already, or is
    ///   lent through DLPack.
    pub fn sleep(&self, contents: Contents) -> Result<()> {
        self.change("sleep", |editor| editor.sleep(contents))
    }

    /// Backs a [sleeping](Self::sleep) buffer again, at the same addresses, and returns when every
    /// queue can see its contents. If it is awake, this does nothing.
    ///
    /// # Errors
    ///
    /// [`ResourceExhausted`](crate::ErrorKind::ResourceExhausted) if the device lacks the memory.
    /// The buffer then sleeps on, with nothing lost. `InvalidArgument` as for [`sleep`](Self::sleep).
    pub fn wake(&self) -> Result<()> {
        self.change("wake", |editor| editor.wake())
    }

    fn change(
        &self,
        name: &'static str,
        apply: impl FnOnce(Editor<'_>) -> Result<()>,
    ) -> Result<()> {
        let allocation = &*self.allocation;
        let growable = allocation
            .unpooled::<DeferredDrop<Growable>>()
            .filter(|_| self.len() == allocation.len);
        let growable = growable.ok_or_else(|| {
            error!(InvalidArgument, "that takes the whole of a buffer from `reserve`")
        });
        let result = growable.and_then(|growable| {
            let task = &growable.take_turn()?;
            let pieces = &mut *growable.pieces.lock();
            apply(Editor { allocation, addresses: &*growable.addresses, pieces, task })
        });
        result.map_err(|error| allocation.blame(error).with_operation(name))
    }
}

impl State {
    fn starts_zeroed(&self) -> bool {
        matches!(self, Self::Awake { memory, .. } if memory.starts_zeroed())
    }
}

impl Unpooled for DeferredDrop<Growable> {
    fn memory(&self) -> &dyn Memory {
        &*self.addresses
    }
}

impl Growable {
    fn take_turn(&self) -> Result<HostTask> {
        let task = HostTask::new();
        loop {
            let mut changed = self.changed.lock();
            let Some(other) = changed.clone().filter(|end| !end.is_settled()) else {
                *changed = Some(task.end().clone());
                return Ok(task);
            };
            drop(changed);
            other.wait_for_end()?;
        }
    }
}

/// The sole right to change an allocation's pieces.
struct Editor<'a> {
    allocation: &'a Allocation,
    addresses: &'a dyn Reservation,
    pieces: &'a mut Vec<Piece>,
    task: &'a HostTask,
}

impl Editor<'_> {
    fn resize(self, len: usize) -> Result<()> {
        let reserved = self.allocation.len;
        ensure!(len <= reserved, OutOfRange, "{len} bytes are more than the {reserved} reserved");
        let rules = self.allocation.usage.lock().rules();
        rules.check_awake()?;
        match rules.backed.unwrap_or(0) {
            backed if len < backed => self.shrink(len, backed),
            backed => self.grow(len, backed),
        }
    }

    fn grow(self, len: usize, backed: usize) -> Result<()> {
        let page = self.addresses.page_len();
        let (step, end) = (MAX_PIECE.next_multiple_of(page), len.next_multiple_of(page));
        let start = self.pieces.last().map_or(0, |piece| piece.range.end);
        let device = &self.allocation.device;
        let most = device.info().memory;
        ensure!(len as u64 <= most, ResourceExhausted, "the device has only {most} bytes");
        let new = (start..end).step_by(step).map(|start| {
            let range = start..end.min(start + step);
            Ok(Piece { state: self.back(&range)?, range })
        });
        let new = new.collect::<Result<Vec<_>>>()?;
        // The last piece may hold what was there before the buffer shrank.
        let dirty = new.iter().filter(|piece| !piece.state.starts_zeroed());
        for Piece { range, .. } in self.pieces.last().into_iter().chain(dirty) {
            let added = range.start.max(backed)..range.end.min(len);
            if !added.is_empty() {
                staging::clear(&self.bytes(&added))?;
            }
        }
        self.pieces.extend(new);
        self.allocation.usage.lock().back_more(len);
        Ok(())
    }

    fn shrink(self, len: usize, backed: usize) -> Result<()> {
        let users = self.allocation.with_usage(|usage| {
            usage.check_not_lent()?;
            usage.change_rules().backed = Some(len);
            Ok::<_, Error>(usage.users_of(&(len..backed)))
        })?;
        if let Err(error) = self.allocation.wait_for(&users, self.task) {
            self.allocation.usage.lock().back_more(backed);
            return Err(error);
        }
        self.allocation.note_outcome(&(len..backed), Access::Overwrite, &Ok(()));
        self.pieces.truncate(self.pieces.partition_point(|piece| piece.range.start < len));
        Ok(())
    }

    fn sleep(self, contents: Contents) -> Result<()> {
        let users = self.allocation.with_usage(|usage| {
            ensure!(!usage.rules().is_asleep, FailedPrecondition, "the buffer is asleep already");
            usage.check_not_lent()?;
            usage.change_rules().is_asleep = true;
            Ok(usage.users())
        })?;
        let device = &self.allocation.device;
        let mut copies = Copies::default();
        let mut save = |part: Buffer| {
            let saved = device.allocate_uninit_in(MemoryKind::Pinned, part.len())?;
            copies.start(&part, &saved).map(|()| saved)
        };
        let saved = self.allocation.wait_for(&users, self.task).and_then(|()| {
            let kept = |piece| self.parts(piece).filter(|_| contents == Contents::Keep);
            self.pieces.iter().map(|piece| kept(piece).map(&mut save).collect()).collect()
        });
        let saved: Vec<_> = copies.finish().and(saved).inspect_err(|_| self.set_awake())?;
        for (piece, saved) in self.pieces.iter_mut().zip(saved) {
            piece.state = State::Asleep { saved };
        }
        if contents == Contents::Discard {
            self.allocation.note_outcome(&(0..self.allocation.len), Access::Overwrite, &Ok(()));
        }
        Ok(())
    }

    fn wake(self) -> Result<()> {
        if !self.allocation.usage.lock().rules().is_asleep {
            return Ok(());
        }
        // Each piece is made while the one before it is being filled.
        let mut copies = Copies::default();
        let mut states = Vec::new();
        let started = self.pieces.iter().try_for_each(|piece| {
            let state = self.back(&piece.range)?;
            let is_clear = state.starts_zeroed();
            states.push(state);
            match &piece.state {
                State::Asleep { saved } if !saved.is_empty() => saved
                    .iter()
                    .zip(self.parts(piece))
                    .try_for_each(|(saved, part)| copies.start(saved, &part)),
                _ if is_clear => Ok(()),
                _ => staging::clear(&self.bytes(&piece.range)),
            }
        });
        copies.finish().and(started)?;
        for (piece, state) in self.pieces.iter_mut().zip(states) {
            piece.state = state;
        }
        self.set_awake();
        Ok(())
    }

    fn set_awake(&self) {
        self.allocation.with_usage(|usage| usage.change_rules().is_asleep = false);
    }

    fn back(&self, range: &Range<usize>) -> Result<State> {
        // SAFETY: pieces are whole pages within the reservation, and none is awake over this range.
        let back = || unsafe { self.addresses.back(range.clone()) };
        let (memory, _charge) = CountedBytes::new(&self.allocation.device, range.len(), back)?;
        Ok(State::Awake { memory, _charge })
    }

    fn parts(&self, Piece { range, .. }: &Piece) -> impl Iterator<Item = Buffer> {
        let part = |start| self.bytes(&(start..range.end.min(start + MAX_PART)));
        range.clone().step_by(MAX_PART).map(part)
    }

    /// Some bytes, with no claims and no rules. The last piece may reach past the allocation's end.
    fn bytes(&self, range: &Range<usize>) -> Buffer {
        Buffer { allocation: self.allocation.alias(), range: range.clone() }
    }
}
