//! A 64-bit counter that only rises, with those who will raise it and those who wait for it.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::sync::atomic::Ordering;

use super::about::About;
use super::wakeups::{Dependent, Wakeups, Watcher};
use super::{Scheduler, Timepoint};
use crate::backend::Event;
use crate::util::name::Name;
use crate::util::sync::{AtomicU64, Mutex, OnceLock};
use crate::{Error, Result};

#[derive(Default)]
pub(super) struct Timeline {
    // Both are written under `lists` and read without it. `value` is final once `failure` is set.
    value: AtomicU64,
    failure: OnceLock<Error>,
    /// The highest value that work which is not parked will signal. Also written under `lists`.
    expected: AtomicU64,
    /// For a semaphore's, how many handles and jobs could still raise it.
    pub(super) signallers: AtomicU64,
    /// For a submission's, what that is.
    pub(super) about: std::sync::OnceLock<About>,
    lists: Mutex<Lists>,
}

#[derive(Default)]
struct Lists {
    /// The promise of the highest value. Most timelines never have another, nor a watcher.
    last: Option<Promised>,
    rest: Option<Box<Rest>>,
}

#[derive(Default)]
struct Rest {
    /// The other promises, sorted by value. All are above the timeline's.
    earlier: VecDeque<Promised>,
    watchers: BTreeMap<(u64, WatchId), Watcher>,
    /// Jobs that will not count among the `signallers` until it reaches a value.
    blocked: BTreeSet<(u64, WatchId)>,
    /// For a held job's own timeline, values of semaphores that the job is behind.
    gates: Vec<Timepoint>,
    /// For a semaphore's.
    label: Name,
}

struct Promised {
    value: u64,
    promise: Arc<Promise>,
}

/// How far one value of a timeline has got.
pub(super) enum Status {
    Pending,
    Promised(Arc<Promise>),
    Settled(Result<()>),
}

/// Work already on a stream, whose retirement will settle a value.
pub(super) struct Promise {
    pub(super) scheduler: Arc<Scheduler>,
    /// How many of that scheduler's jobs must retire first, this one included.
    pub(super) serial: u64,
    pub(super) event: Arc<dyn Event>,
}

/// A watcher, and the name under which it watches.
pub(super) type Watch<'a> = Option<(WatchId, &'a Watcher)>;

impl Timeline {
    /// A timeline on which `value` is [expected](Self::expect).
    pub(super) fn expecting(value: u64) -> Self {
        Self { expected: AtomicU64::new(value), ..Self::default() }
    }

    pub(super) fn value(&self) -> u64 {
        self.value.load(Ordering::Acquire)
    }

    pub(super) fn failure(&self) -> Option<&Error> {
        self.failure.get()
    }

    /// A value that was reached stays reached, even if the timeline fails afterwards.
    #[inline]
    pub(super) fn outcome(&self, value: u64) -> Option<Result<()>> {
        let failure = self.failure();
        if self.value() >= value { Some(Ok(())) } else { failure.cloned().map(Err) }
    }

    #[inline]
    pub(super) fn is_settled(&self, value: u64) -> bool {
        self.value() >= value || self.failure().is_some()
    }

    /// Whether `value` is settled, or will be with no further signal or submission.
    pub(super) fn is_expected(&self, value: u64) -> bool {
        self.expected.load(Ordering::Acquire) >= value || self.is_settled(value)
    }

    /// Notes that a job which is not parked will signal `value`.
    pub(super) fn expect(&self, value: u64, wakeups: &mut Wakeups) {
        let mut lists = self.lists.lock();
        if !self.is_expected(value) {
            lists.wake_through(value, wakeups);
            self.expected.store(value, Ordering::Release);
        }
    }

    /// Marks the end of a job that is being parked, before any other thread has seen it.
    pub(super) fn expect_nothing(&self) {
        self.expected.store(0, Ordering::Relaxed);
    }

    /// The status of `value`. Unless it is settled, `watch` is woken when that next changes.
    pub(super) fn status(&self, value: u64, watch: Watch<'_>) -> Status {
        if let Some(outcome) = self.outcome(value) {
            return Status::Settled(outcome);
        }
        // Cloning and dropping a waker run the user's code, so both happen outside the lock.
        let mut spare = watch.map(|(_, watcher)| watcher.clone());
        let mut lists = self.lists.lock();
        let status = match self.outcome(value) {
            Some(outcome) => Status::Settled(outcome),
            None => {
                if let Some(((id, _), watcher)) = watch.zip(spare.take()) {
                    spare = lists.rest().watchers.insert((value, id), watcher);
                }
                lists.first_to_reach(value).cloned().map_or(Status::Pending, Status::Promised)
            }
        };
        drop(lists);
        drop(spare);
        status
    }

    pub(super) fn unwatch(&self, value: u64, id: WatchId) {
        let mut lists = self.lists.lock();
        let removed = lists.rest.as_mut().and_then(|rest| rest.watchers.remove(&(value, id)));
        drop(lists);
        drop(removed);
    }

    /// The held jobs and joins that raising the timeline to `value` would wake.
    pub(super) fn dependents(&self, value: u64) -> Vec<Arc<dyn Dependent>> {
        let lists = self.lists.lock();
        let watchers = lists.rest.iter().flat_map(|rest| rest.watchers.range(..=(value, LAST_ID)));
        let dependent = |(_, watcher): (_, &Watcher)| match watcher {
            Watcher::Dependent(dependent) => Some(dependent.clone()),
            Watcher::Parked(parked) => Some(parked.clone() as Arc<dyn Dependent>),
            Watcher::Task(_) => None,
        };
        watchers.filter_map(dependent).collect()
    }

    pub(super) fn promise(&self, value: u64, promise: &Arc<Promise>, wakeups: &mut Wakeups) {
        let mut lists = self.lists.lock();
        if !self.is_settled(value) {
            lists.insert(Promised { value, promise: promise.clone() });
            lists.wake_through(value, wakeups);
        }
    }

    /// Raises the timeline to `value`, unless it is past that or has failed.
    pub(super) fn signal(&self, value: u64, wakeups: &mut Wakeups) {
        let mut lists = self.lists.lock();
        if !self.is_settled(value) {
            self.settle_through(&mut lists, value, wakeups);
            self.value.store(value, Ordering::Release);
        }
    }

    /// Fails every value not yet reached. The first failure wins.
    pub(super) fn fail(&self, error: Error, wakeups: &mut Wakeups) {
        let mut lists = self.lists.lock();
        self.settle_through(&mut lists, u64::MAX, wakeups);
        self.failure.get_or_init(|| error);
    }

    pub(super) fn settle(&self, value: u64, outcome: &Result<()>, wakeups: &mut Wakeups) {
        match outcome {
            Ok(()) => self.signal(value, wakeups),
            Err(error) => self.fail(error.clone(), wakeups),
        }
    }

    fn settle_through(&self, lists: &mut Lists, value: u64, wakeups: &mut Wakeups) {
        lists.last.take_if(|last| last.value <= value);
        if let Some(rest) = &mut lists.rest {
            while rest.earlier.pop_front_if(|first| first.value <= value).is_some() {}
            let unblocked = rest.blocked.extract_if(..=(value, LAST_ID), |_| true).count();
            if unblocked > 0 {
                self.signallers.fetch_add(unblocked as u64, Ordering::Relaxed);
            }
            rest.gates = Vec::new();
            lists.wake_through(value, wakeups);
        }
    }

    /// Notes a signaller that cannot run before `value` is reached, unless that is settled. It is
    /// added to the `signallers` then.
    pub(super) fn block(&self, value: u64, id: WatchId) -> bool {
        let mut lists = self.lists.lock();
        !self.is_settled(value) && lists.rest().blocked.insert((value, id))
    }

    /// Forgets a signaller, and says whether it was still [blocked](Self::block).
    pub(super) fn forget_blocked(&self, value: u64, id: WatchId) -> bool {
        self.lists.lock().rest().blocked.remove(&(value, id))
    }

    pub(super) fn label(&self) -> Name {
        self.lists.lock().rest.as_ref().map(|rest| rest.label.clone()).unwrap_or_default()
    }

    pub(super) fn set_label(&self, label: Name) {
        self.lists.lock().rest().label = label;
    }

    pub(super) fn gates(&self) -> Vec<Timepoint> {
        self.lists.lock().rest.as_ref().map(|rest| rest.gates.clone()).unwrap_or_default()
    }

    pub(super) fn set_gates(&self, gates: Vec<Timepoint>) {
        self.lists.lock().rest().gates = gates;
    }
}

impl Lists {
    fn rest(&mut self) -> &mut Rest {
        self.rest.get_or_insert_default()
    }

    fn first_to_reach(&self, value: u64) -> Option<&Arc<Promise>> {
        let last = self.last.as_ref().filter(|last| last.value >= value)?;
        let earlier = self.rest.as_ref().map(|rest| &rest.earlier);
        let earlier = earlier.filter(|earlier| earlier.back().is_some_and(|it| it.value >= value));
        let first = earlier.map(|earlier| &earlier[earlier.partition_point(|it| it.value < value)]);
        Some(&first.unwrap_or(last).promise)
    }

    fn insert(&mut self, new: Promised) {
        if self.last.as_ref().is_some_and(|last| last.value > new.value) {
            let earlier = &mut self.rest().earlier;
            earlier.insert(earlier.partition_point(|it| it.value <= new.value), new);
        } else if let Some(previous) = self.last.replace(new) {
            self.rest().earlier.push_back(previous);
        }
    }

    /// Call this before publishing the change, so that whoever sees the change also sees that the
    /// jobs parked behind it are [due](super::parked).
    fn wake_through(&mut self, value: u64, wakeups: &mut Wakeups) {
        if let Some(rest) = self.rest.as_mut().filter(|rest| !rest.watchers.is_empty()) {
            let due = rest.watchers.extract_if(..=(value, LAST_ID), |_, _| true);
            due.for_each(|(_, watcher)| wakeups.push(watcher));
        }
    }
}

/// Names one watcher, so that watching twice leaves one entry and giving up leaves none.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct WatchId(u64);

const LAST_ID: WatchId = WatchId(u64::MAX);

impl WatchId {
    pub(super) fn new() -> Self {
        static NEXT: std::sync::atomic::AtomicU64 = std::sync::atomic::AtomicU64::new(0);
        Self(NEXT.fetch_add(1, Ordering::Relaxed))
    }
}
