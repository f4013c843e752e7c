//! Faults that are hard to time with real ranks, injected through a fake library.

use std::cell::{Cell, RefCell};
use std::ffi::{c_char, c_void};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::sync::{Arc, LazyLock};
use std::thread;

use nccl_sys::{ncclResult_t, ncclUniqueId};

use super::*;

const OK: ncclResult_t = ncclResult_t::ncclSuccess;
const SHORT: Duration = Duration::from_millis(100);
const FOR_EVER: Duration = Duration::MAX;

/// What a fake communicator's pointer points to. It is leaked, so that tests can look afterwards.
#[derive(Default)]
struct Fake {
    async_error: AtomicU32,
    aborted: AtomicBool,
    freed: AtomicBool,
}

thread_local! {
    static OPEN_GROUPS: Cell<u32> = const { Cell::new(0) };
    static IS_IN_CONTEXT: Cell<bool> = const { Cell::new(false) };
    static AT_GROUP_END: RefCell<Option<Box<dyn FnOnce() -> ncclResult_t>>> = RefCell::default();
    static LAST_MADE: Cell<Option<&'static Fake>> = const { Cell::new(None) };
}

/// Makes this thread's group end as it does when a peer is absent: only when aborted.
fn block_until_aborted(fake: &'static Fake) {
    AT_GROUP_END.set(Some(Box::new(|| {
        wait_until(|| fake.aborted.load(SeqCst));
        thread::sleep(SHORT);
        assert!(!fake.freed.load(SeqCst), "freed while a call was still using it");
        ncclResult_t::ncclInternalError
    })));
}

fn wait_until(condition: impl Fn() -> bool) {
    let held = (0..3000).any(|_| {
        thread::sleep(Duration::from_millis(10));
        condition()
    });
    assert!(held, "waited in vain");
}

/// The peers of any rank but 0 never arrive.
extern "C" fn init(out: &mut &Fake, _: c_int, _: ncclUniqueId, rank: c_int) -> ncclResult_t {
    let fake: &Fake = Box::leak(Box::default());
    *out = fake;
    LAST_MADE.set(Some(fake));
    if rank != 0 {
        block_until_aborted(fake);
    }
    OK
}

extern "C" fn group_start() -> ncclResult_t {
    OPEN_GROUPS.set(OPEN_GROUPS.get() + 1);
    OK
}

extern "C" fn group_end() -> ncclResult_t {
    OPEN_GROUPS.set(OPEN_GROUPS.get() - 1);
    AT_GROUP_END.take().map_or(OK, |deferred| deferred())
}

extern "C" fn abort(fake: &'static Fake) -> ncclResult_t {
    assert_eq!(OPEN_GROUPS.get(), 1);
    fake.aborted.store(true, SeqCst);
    AT_GROUP_END.set(Some(Box::new(|| destroy(fake))));
    OK
}

extern "C" fn destroy(fake: &Fake) -> ncclResult_t {
    assert!(IS_IN_CONTEXT.get(), "this would make a context on GPU 0");
    assert!(!fake.freed.swap(true, SeqCst), "freed twice");
    OK
}

extern "C" fn async_error(fake: &Fake, out: &mut ncclResult_t) -> ncclResult_t {
    *out = ncclResult_t(fake.async_error.load(SeqCst));
    OK
}

extern "C" fn last_error(_: ncclComm_t) -> *const c_char {
    c"".as_ptr()
}

extern "C" fn never_called() {
    unreachable!()
}

static API: LazyLock<Api> = LazyLock::new(|| {
    let lookup = |name: &std::ffi::CStr| match name.to_bytes() {
        b"ncclCommInitRank" => init as *const c_void,
        b"ncclGroupStart" => group_start as _,
        b"ncclGroupEnd" => group_end as _,
        b"ncclCommAbort" => abort as _,
        b"ncclCommDestroy" => destroy as _,
        b"ncclCommGetAsyncError" => async_error as _,
        b"ncclGetLastError" => last_error as _,
        _ => never_called as _,
    };
    // SAFETY: the fakes have NCCL's signatures, with references for pointers that are never null.
    unsafe { Api::resolve(lookup) }.unwrap()
});

fn in_context() -> InContext {
    Arc::new(|work| {
        IS_IN_CONTEXT.set(true);
        work();
    })
}

fn join(rank: u32, timeout: Duration) -> (Result<Communicator>, &'static Fake) {
    let result =
        Communicator::join(&API, in_context(), &UniqueId::from_bytes([1; _]), rank, 2, timeout);
    (result, LAST_MADE.take().unwrap())
}

fn joined(timeout: Duration) -> (Communicator, &'static Fake) {
    let (result, fake) = join(0, timeout);
    (result.unwrap(), fake)
}

#[test]
fn an_idle_communicator_outlasts_its_timeout_and_is_destroyed_on_drop() {
    let (communicator, fake) = joined(SHORT);
    thread::sleep(4 * SHORT);
    communicator.group(|_| Ok(())).unwrap();
    drop(communicator);
    assert!(fake.freed.load(SeqCst) && !fake.aborted.load(SeqCst));
}

#[test]
fn joining_gives_up_on_a_rank_that_never_arrives() {
    let (result, fake) = join(1, SHORT);
    let error = result.err().unwrap();
    assert_eq!(error.kind(), ErrorKind::DeadlineExceeded);
    assert!(error.to_string().contains("rank 1 of 2 could not join"), "{error}");
    assert!(fake.freed.load(SeqCst));
}

#[test]
fn a_blocked_call_is_interrupted_and_the_communicator_is_freed_only_on_drop() {
    let (communicator, fake) = joined(SHORT);
    block_until_aborted(fake);
    let error = communicator.group(|_| Ok(())).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::DeadlineExceeded);
    assert_eq!(communicator.group(|_| unreachable!()), Err(error));
    assert!(!fake.freed.load(SeqCst));
    drop(communicator);
    assert!(fake.freed.load(SeqCst));
}

#[test]
fn device_work_that_never_ends_is_aborted_though_nccl_reports_nothing() {
    let (communicator, fake) = joined(SHORT);
    communicator.watchdog.begin().unwrap();
    wait_until(|| fake.aborted.load(SeqCst));
    assert_eq!(communicator.watchdog.end().unwrap_err().kind(), ErrorKind::DeadlineExceeded);
}

#[test]
fn an_asynchronous_error_aborts_without_waiting_for_the_timeout() {
    let (communicator, fake) = joined(FOR_EVER);
    communicator.watchdog.begin().unwrap();
    fake.async_error.store(ncclResult_t::ncclRemoteError.0, SeqCst);
    wait_until(|| fake.aborted.load(SeqCst));
    let error = communicator.watchdog.end().unwrap_err();
    assert_eq!(error.native(), Some((6, "ncclRemoteError")));
    assert!(error.to_string().contains("a peer died"), "{error}");
}

#[test]
fn a_refused_call_closes_its_group_and_leaves_the_communicator_usable() {
    let (communicator, _) = joined(FOR_EVER);
    let refusal = error!(InvalidArgument, "no");
    assert_eq!(communicator.group(|_| Err(refusal.clone())), Err(refusal));
    assert_eq!(OPEN_GROUPS.get(), 0);
    communicator.group(|_| Ok(())).unwrap();
}

#[test]
fn numbers_that_nccl_would_misread_are_refused() {
    let id = UniqueId::from_bytes([1; _]);
    for (rank, count) in [(0, 0), (2, 2), (0, u32::MAX)] {
        let error = Communicator::join(&API, in_context(), &id, rank, count, SHORT).err().unwrap();
        assert_eq!(error.kind(), ErrorKind::OutOfRange);
    }
    // As an `int`, this colour would mean none.
    let error = joined(FOR_EVER).0.split(Some(u32::MAX), 0).err().unwrap();
    assert_eq!(error.kind(), ErrorKind::OutOfRange);
}

#[test]
fn a_drop_straight_after_a_failure_leaves_no_teardown_to_race_with_exit() {
    let (communicator, fake) = joined(FOR_EVER);
    communicator.group(|_| Err(error!(Internal, "it broke"))).unwrap_err();
    drop(communicator);
    assert!(fake.aborted.load(SeqCst) && fake.freed.load(SeqCst));
}
