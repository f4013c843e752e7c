//! Values whose destructors may be slow: users' code, and memory whose release waits for a device.
//!
//! They drop like any others, except inside [`postpone`], which collects them for a worker. So a
//! submission that holds the last reference to one never makes a `query` slow, and a submission
//! that does not hold the last pays nothing.

use std::cell::RefCell;
use std::ops::Deref;

thread_local!(static POSTPONED: RefCell<Option<Postponed>> = const { RefCell::new(None) });

/// Values that are still to be dropped, in the order that they would have been.
pub(crate) type Postponed = Vec<Box<dyn Send>>;

/// Runs `function`, which must not unwind, and returns the slow values that it would have dropped.
pub(crate) fn postpone<T>(function: impl FnOnce() -> T) -> (T, Postponed) {
    let swap = |with| POSTPONED.try_with(|list| list.replace(with)).ok().flatten();
    let outer = swap(Some(Postponed::new()));
    (function(), swap(outer).unwrap_or_default())
}

/// Drops `value`, or has that [postponed](postpone).
pub(crate) fn drop_or_defer(value: impl Send + 'static) {
    let mut value = Some(value);
    _ = POSTPONED.try_with(|list| {
        if let Some(list) = &mut *list.borrow_mut() {
            list.push(Box::new(value.take()));
        }
    });
}

/// A value that is [dropped slowly](drop_or_defer).
pub(crate) struct DeferredDrop<T: Send + 'static> {
    /// `None` only once it has been moved out.
    value: Option<T>,
    is_slow: bool,
}

impl<T: Send + 'static> DeferredDrop<T> {
    pub(crate) fn new(value: T) -> Self {
        Self { value: Some(value), is_slow: true }
    }

    /// A value that is slow to drop only if `is_slow` finds it so.
    pub(crate) fn when(value: T, is_slow: impl FnOnce(&T) -> bool) -> Self {
        Self { is_slow: is_slow(&value), value: Some(value) }
    }

    pub(crate) fn into_inner(mut self) -> T {
        self.value.take().expect("only this and `drop` take the value")
    }
}

impl<T: Send + 'static> Deref for DeferredDrop<T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.value.as_ref().expect("only `into_inner` and `drop` take the value")
    }
}

impl<T: Send + 'static> Drop for DeferredDrop<T> {
    fn drop(&mut self) {
        if self.is_slow && self.value.is_some() {
            drop_or_defer(self.value.take());
        }
    }
}
