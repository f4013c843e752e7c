//! The scheduler's races, in every interleaving with up to four preemptions. Run `cargo xtask loom`.
//!
//! There are no monitors or workers. [`Rig::monitor`] stands in for them, and does only what someone
//! has asked it to, so a request that gets lost leaves a job unfinished.

use std::pin::Pin;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Wake, Waker};

use loom::thread;

use super::join::Join;
use super::monitor::Urgency;
use super::{
    Action, Admission, DeviceState, Enqueuer, HEAVY, Issued, Job, Need, Place, Scheduler,
    Semaphore, Stage, Timepoint,
};
use crate::backend::{Event, Stream, Work};
use crate::memory::claims::{Claims, Until};
use crate::util::deferred::DeferredDrop;
use crate::util::workers::Workers;
use crate::{Error, Result, error};

#[test]
fn a_signal_that_races_with_a_submit_issues_the_job_once() {
    model(|rig| {
        let gate = Semaphore::new();
        let point = gate.at(1);
        let signaller = thread::spawn(move || gate.signal(1).unwrap());
        let done = rig.submit(0, "job", &[&point], None);
        signaller.join().unwrap();
        rig.work();
        assert_eq!(rig.log(), ["issue job"]);
        assert_eq!(done.query(), Poll::Ready(Ok(())));
    });
}

#[test]
fn a_cancel_that_races_with_a_signal_tells_whether_the_job_runs() {
    model(|rig| {
        let gate = Semaphore::new();
        let done = rig.submit(0, "job", &[&gate.at(1)], None);
        let signaller = thread::spawn(move || gate.signal(1).unwrap());
        let is_cancelled = done.cancel();
        signaller.join().unwrap();
        rig.work();
        assert_eq!(rig.log().contains(&"issue job".into()), !is_cancelled);
        assert_eq!(done.query().map(|outcome| outcome.is_err()), Poll::Ready(is_cancelled));
    });
}

#[test]
fn a_wait_may_come_before_or_after_its_signal_on_another_queue() {
    model(|rig| {
        let semaphore = Semaphore::new();
        let point = semaphore.at(1);
        let consumer = rig.spawn(move |rig| rig.submit(1, "consumer", &[&point], None));
        rig.submit(0, "producer", &[], Some(&semaphore));
        let done = consumer.join().unwrap();
        rig.monitor();
        assert_eq!(done.query(), Poll::Ready(Ok(())));

        let log = rig.log();
        let on_host = ["issue producer", "finish producer", "issue consumer", "finish consumer"];
        let on_device = ["issue producer", "wait", "issue consumer", "finish producer"];
        assert!(log == on_host || rig.can_wait && log[..4] == on_device, "{log:?}");
    });
}

#[test]
fn a_failure_that_races_with_a_promise_gives_everyone_one_outcome() {
    model(|rig| {
        let semaphore = Semaphore::new();
        let consumer = rig.submit(1, "consumer", &[&semaphore.at(1)], None);
        let failing = semaphore.clone();
        let failer = thread::spawn(move || failing.fail(failure()));
        // It may go behind the consumer, which the other thread is just unparking.
        let producer = rig.submit(0, "producer", &[], Some(&semaphore));
        let seen = producer.query().map(|_| semaphore.at(1).outcome().expect("it is signalled"));
        failer.join().unwrap();
        rig.monitor();
        assert_eq!(producer.query(), Poll::Ready(Ok(())));
        rig.monitor();
        let outcome = semaphore.at(1).query();
        assert!(seen.is_pending() || seen == outcome);
        assert!(outcome.is_ready() && consumer.query() == outcome);
        assert_eq!(semaphore.value(), Err(failure()));
    });
}

#[test]
fn work_that_fails_on_the_device_fails_whatever_was_issued_behind_it() {
    model(|rig| {
        *rig.next_outcome.lock().unwrap() = Err(failure());
        let producer = rig.submit(0, "producer", &[], None);
        let point = producer.clone();
        let retirer = thread::spawn(move || drop(point.query()));
        let consumer = rig.submit(1, "consumer", &[&producer], None);
        assert_ne!(consumer.query(), Poll::Ready(Ok(())));
        retirer.join().unwrap();
        rig.monitor();
        assert_eq!(consumer.query(), Poll::Ready(Err(failure())));
        assert!(rig.can_wait || !rig.log().contains(&"issue consumer".into()));
    });
}

#[test]
fn two_retirers_finish_each_job_once_and_in_order() {
    model(|rig| {
        let [first, second] = ["first", "second"].map(|name| rig.submit(0, name, &[], None));
        let retire = move |_: &Rig| {
            assert!(second.query().is_pending() || first.outcome().is_some());
        };
        let other = rig.spawn(retire.clone());
        retire(rig);
        other.join().unwrap();
        assert_eq!(rig.log(), ["issue first", "issue second", "finish first", "finish second"]);
    });
}

#[test]
fn held_jobs_keep_their_queues_order_whichever_signal_comes_first() {
    model(|rig| {
        let [early, late] = [Semaphore::new(), Semaphore::new()];
        rig.submit(0, "first", &[&early.at(1)], None);
        let done = rig.submit(0, "second", &[&late.at(1)], None);
        let signaller = thread::spawn(move || late.signal(1).unwrap());
        early.signal(1).unwrap();
        signaller.join().unwrap();
        rig.work();
        assert_eq!(rig.log(), ["issue first", "issue second"]);
        assert_eq!(done.query(), Poll::Ready(Ok(())));
    });
}

#[test]
fn a_future_is_woken_however_its_poll_meets_the_submit() {
    model(|rig| {
        let semaphore = Semaphore::new();
        let (mut future, woken) = (semaphore.at(1).into_future(), Arc::new(Flag::default()));
        let waker = Waker::from(woken.clone());
        let mut poll = || Pin::new(&mut future).poll(&mut Context::from_waker(&waker));

        rig.finished.store(false, SeqCst);
        let submitter = rig.spawn(move |rig| {
            rig.submit(0, "job", &[], Some(&semaphore));
            rig.finished.store(true, SeqCst);
        });
        let mut outcome = poll();
        submitter.join().unwrap();
        while outcome.is_pending() {
            rig.monitor();
            assert!(woken.0.swap(false, SeqCst), "the task would sleep for ever");
            outcome = poll();
        }
        assert_eq!(outcome, Poll::Ready(Ok(())));
    });
}

#[test]
fn losing_the_device_fails_a_job_that_is_just_being_held() {
    model(|rig| {
        let (lost, never) = (error!(DeviceLost, "a kernel faulted"), Semaphore::new());
        *rig.next_outcome.lock().unwrap() = Err(lost.clone());
        let faulting = rig.submit(0, "faulting", &[], None);
        let retirer = thread::spawn(move || drop(faulting.query()));
        let held = rig.submit(1, "held", &[&never.at(1)], None);
        retirer.join().unwrap();
        rig.work();
        assert_eq!(held.outcome(), Some(Err(lost)));
    });
}

#[test]
fn a_join_counts_a_point_once_when_its_promise_and_its_signal_race() {
    model(|rig| {
        let [raced, last] = [Semaphore::new(), Semaphore::new()];
        let join = Join::new([raced.at(1), last.at(1)].into_iter(), Urgency::Eager);
        let all = join.done();
        let host = raced.clone();
        let signaller = thread::spawn(move || host.signal(1).unwrap());
        rig.submit(0, "job", &[], Some(&raced));
        signaller.join().unwrap();
        rig.monitor();
        assert_eq!(all.outcome(), None);
        last.signal(1).unwrap();
        assert_eq!(all.outcome(), Some(Ok(())));
    });
}

#[test]
fn no_job_comes_between_the_parts_of_the_one_before_it() {
    model(|rig| {
        let sender = rig.spawn(|rig| rig.submit(0, "parts", &[], None));
        rig.queues[0].retire_all();
        let parts = sender.join().unwrap();
        let next = rig.submit(0, "next", &[], None);
        rig.monitor();
        assert_eq!([next.query(), parts.query()], [Poll::Ready(Ok(())), Poll::Ready(Ok(()))]);
        assert_eq!(rig.log()[..4], ["issue parts", "issue parts", "issue parts", "issue next"]);
    });
}

#[test]
fn a_job_whose_input_fails_does_not_finish_while_a_part_of_it_runs() {
    model(|rig| {
        let semaphore = Semaphore::new();
        rig.finished.store(false, SeqCst);
        rig.submit(1, "producer", &[], Some(&semaphore));
        let point = semaphore.at(1);
        let failer = thread::spawn(move || semaphore.fail(failure()));
        let parts = rig.submit(0, "parts", &[&point], None);
        failer.join().unwrap();
        rig.work();
        let issued = || rig.log().iter().filter(|entry| *entry == "issue parts").count();
        assert_eq!(parts.query().is_pending(), issued() == 1);
        rig.finished.store(true, SeqCst);
        rig.monitor();
        assert_eq!(parts.query(), Poll::Ready(Err(failure())));
        assert!(issued() <= 1);
    });
}

#[test]
fn a_job_that_is_sent_while_a_worker_issues_the_backlog_follows_it() {
    model(|rig| {
        let gate = Semaphore::new();
        rig.submit(0, "heavy", &[&gate.at(1)], None);
        gate.signal(1).unwrap();
        assert!(rig.log().is_empty(), "the signaller leaves it to a worker");
        let worker = rig.spawn(Rig::work);
        let next = rig.submit(0, "next", &[], None);
        worker.join().unwrap();
        rig.work();
        assert_eq!(rig.log(), ["issue heavy", "issue next"]);
        assert_eq!(next.query(), Poll::Ready(Ok(())));
    });
}

#[test]
fn a_job_that_is_slow_to_drop_settles_before_the_one_behind_it() {
    model(|rig| {
        let [slow, next] = ["slow", "next"].map(|name| rig.submit(0, name, &[], None));
        assert!(next.query().is_pending(), "the caller leaves it to a worker");
        let worker = rig.spawn(Rig::work);
        assert!(next.query().is_pending() || slow.outcome().is_some());
        worker.join().unwrap();
        assert_eq!(next.query(), Poll::Ready(Ok(())));
    });
}

#[test]
fn two_senders_of_conflicting_jobs_agree_on_one_order() {
    model(|rig| {
        let other = rig.spawn(|rig| rig.submit(1, "write b", &[], None));
        let ends = [rig.submit(0, "write a", &[], None), other.join().unwrap()];
        rig.finish(&ends);
        let first =
            if rig.position("finish write a") < rig.position("finish write b") { "a" } else { "b" };
        assert_eq!(rig.log()[0], format!("issue write {first}"));
    });
}

#[test]
fn a_parked_job_lets_its_signaller_go_first_however_they_are_sent() {
    model(|rig| {
        let semaphore = Semaphore::new();
        let point = semaphore.at(1);
        let waiter = rig.spawn(move |rig| rig.submit(1, "write b", &[&point], None));
        let ends = [rig.submit(0, "write a", &[], Some(&semaphore)), waiter.join().unwrap()];
        rig.finish(&ends);
        assert!(rig.position("finish write a") < rig.position("finish write b"));
    });
}

#[test]
fn a_job_does_not_overtake_a_parked_one_whose_signal_it_has_seen() {
    model(|rig| {
        let gate = Semaphore::new();
        let point = gate.at(1);
        let parked = rig.submit(0, "write a", &[&point], None);
        let signaller = thread::spawn(move || gate.signal(1).unwrap());
        let later = rig.submit(1, "write b", &[&point], None);
        signaller.join().unwrap();
        rig.finish(&[parked, later]);
        assert!(rig.position("finish write a") < rig.position("finish write b"));
    });
}

/// Explores `test` with streams that can wait for each other's events, and with ones that cannot.
fn model(test: fn(&Rig)) {
    let mut explorer = loom::model::Builder::new();
    // Each one more takes several times as long. `LOOM_MAX_PREEMPTIONS` sets another bound.
    explorer.preemption_bound.get_or_insert(4);
    for can_wait in [false, true] {
        explorer.check(move || {
            let device = Arc::new(Device {
                can_wait,
                finished: AtomicBool::new(true),
                next_outcome: Mutex::new(Ok(())),
                log: Mutex::default(),
                claims: Default::default(),
            });
            let state = DeviceState::new("model");
            let workers = Arc::<Workers>::default();
            let queue = |()| {
                Scheduler::new(Box::new(device.clone()), 0, super::Role::Ordinary, &state, &workers)
            };
            let rig = Rig { queues: [(); 2].map(queue), workers, device };
            test(&rig);
            rig.work();
            for queue in &rig.queues {
                queue.retire_all();
                assert!(queue.flight.lock().jobs.is_empty());
            }
        });
    }
}

fn failure() -> Error {
    error!(Aborted, "on purpose")
}

/// Two queues of one [`Device`].
#[derive(Clone)]
struct Rig {
    queues: [Arc<Scheduler>; 2],
    workers: Arc<Workers>,
    device: Arc<Device>,
}

impl std::ops::Deref for Rig {
    type Target = Device;

    fn deref(&self) -> &Device {
        &self.device
    }
}

impl Rig {
    /// Sends an ordered job, which raises `signal` to 1. One named "parts" takes three turns, one
    /// named "heavy" is left to a worker once it is held, and one named "slow" is slow to drop.
    fn submit(
        &self,
        queue: usize,
        name: &'static str,
        after: &[&Timepoint],
        signal: Option<&Semaphore>,
    ) -> Timepoint {
        let done = Timepoint::new();
        let parts = if name == "parts" { vec![Need::Order, Need::Settled] } else { Vec::new() };
        let _slow = DeferredDrop::when((), |()| name == "slow");
        let action = Logged { name, parts, device: self.device.clone(), _slow };
        let mut job = Job::new(action, done.clone(), Arc::new(()));
        after.iter().for_each(|&point| job.needs.push(point.clone(), Need::Success));
        signal.inspect(|semaphore| job.signal(semaphore, 1));
        let place = Place { is_ordered: true, follows_parked: false };
        self.queues[queue].submit(job, place, super::Title::default()).unwrap();
        done
    }

    fn spawn<T: 'static>(&self, body: impl FnOnce(&Rig) -> T + 'static) -> thread::JoinHandle<T> {
        let rig = self.clone();
        thread::spawn(move || body(&rig))
    }

    fn work(&self) {
        while self.workers.run_waiting() {}
    }

    fn monitor(&self) {
        let is_wanted = |queue: &&Arc<Scheduler>| {
            let flight = queue.flight.lock();
            flight.monitor.wanted > flight.retired
        };
        self.work();
        while let Some(queue) = self.queues.iter().find(is_wanted) {
            queue.retire_all();
            self.work();
        }
    }

    /// Runs until all of `ends` are reached, which takes few rounds unless jobs wait for each other.
    fn finish(&self, ends: &[Timepoint]) {
        for _ in 0..ends.len() {
            self.monitor();
            ends.iter().for_each(|end| _ = end.query());
        }
        assert!(ends.iter().all(|end| end.outcome() == Some(Ok(()))), "{:?}", self.log());
    }

    fn position(&self, entry: &str) -> usize {
        self.log().iter().position(|it| it == entry).unwrap()
    }

    fn log(&self) -> Vec<String> {
        self.log.lock().unwrap().clone()
    }
}

/// Its locks and flags are the standard library's, so that they hide no race from loom.
struct Device {
    can_wait: bool,
    /// Whether its events are ready.
    finished: AtomicBool,
    /// What the next event to be recorded reports.
    next_outcome: Mutex<Result<()>>,
    log: Mutex<Vec<String>>,
    /// Those of two buffers, which every job named "write…" writes.
    claims: [crate::util::sync::Mutex<Claims>; 2],
}

impl Device {
    fn note(&self, entry: String) {
        self.log.lock().unwrap().push(entry);
    }
}

impl Stream for Arc<Device> {
    fn can_wait(&self, _: &dyn Event) -> bool {
        self.can_wait
    }

    unsafe fn submit(
        &mut self,
        after: &[Arc<dyn Event>],
        _: Option<&Work<'_>>,
    ) -> Result<Arc<dyn Event>> {
        after.iter().for_each(|_| self.note("wait".into()));
        let outcome = std::mem::replace(&mut *self.next_outcome.lock().unwrap(), Ok(()));
        Ok(Arc::new(Recorded { device: self.clone(), outcome }))
    }
}

struct Recorded {
    device: Arc<Device>,
    outcome: Result<()>,
}

impl Event for Recorded {
    fn query(&self) -> Poll<Result<()>> {
        let finished = self.device.finished.load(SeqCst);
        if finished { Poll::Ready(self.outcome.clone()) } else { Poll::Pending }
    }
}

struct Logged {
    name: &'static str,
    /// What the rest needs of each part that comes before the last.
    parts: Vec<Need>,
    device: Arc<Device>,
    _slow: DeferredDrop<()>,
}

impl Action for Logged {
    fn title(&self) -> (&'static str, crate::util::name::Name) {
        (self.name, Default::default())
    }

    fn claim(&mut self, stage: Stage, job: &mut Admission<'_>) {
        if self.name.starts_with("write") && stage == Stage::Placed {
            // The two senders take the buffers in opposite orders.
            let first = usize::from(self.name.ends_with('b'));
            for buffer in [first, 1 - first] {
                let mut claims = self.device.claims[buffer].lock();
                claims.follow(&(0..1), true, job);
                claims.add(job.queue, 0..1, true, Until::Settled(job.done.clone()));
            }
        }
    }

    fn weight(&self) -> usize {
        if self.name == "heavy" { HEAVY } else { 1 }
    }

    fn issue(&mut self, stream: &mut Enqueuer<'_>, _: &Timepoint) -> Result<Issued> {
        // SAFETY: there is no work.
        unsafe { stream.execute(None) }?;
        self.device.note(format!("issue {}", self.name));
        Ok(self.parts.pop().map_or(Issued::All, Issued::Part))
    }

    fn finish(&mut self, outcome: Result<()>) -> Result<()> {
        self.device.note(format!("finish {}", self.name));
        outcome
    }
}

#[derive(Default)]
struct Flag(AtomicBool);

impl Wake for Flag {
    fn wake(self: Arc<Self>) {
        self.0.store(true, SeqCst);
    }
}
