//! Timelines, and the scheduling of submissions against them. Nothing here knows what work does.
//!
//! # How it works
//!
//! ```text
//!  send ──▶ admitted ──ready──▶ issued ──────▶ in flight ──its event──▶ released ──▶ settled
//!              │                 ▲  │  on a stream                        ▲
//!          not ready       ready │  └─ a host call, or nothing to run ────┤
//!              ▼                 │                                        │
//!             held ──────────────┴─ an input fails ──▶ failed ──its turn──┘
//! ```
//!
//! | word | meaning | where |
//! |---|---|---|
//! | job | one submission; its *action* is what it does | `job` |
//! | need | what a job asks of a timepoint; an *input* is one that must succeed | `needs` |
//! | admit | give a job its claims and its place in the queue. Only this can be refused | `scheduler` |
//! | expected | a value that will be settled with no further signal or submission | `timeline` |
//! | park | keep a job out of the order of conflicting work until all that it waits for is expected | `parked` |
//! | issue | put a job on its stream, in one *turn* or several | `issue` |
//! | hold | keep a job on the host, because its stream cannot wait for what it needs | `held` |
//! | backlog | the held jobs that a worker is to look at | `held` |
//! | promise | a note on a timeline that a job in flight will settle a value | `timeline` |
//! | watch | ask a timeline for a wake-up when a value is promised or settled | `timeline` |
//! | retire | take a finished job out of flight, release what it holds, and settle it | `flight` |
//! | settle | raise a timeline to a value, or fail it | `timeline` |
//! | monitor | the thread that retires a queue's jobs when no caller does | `monitor` |
//!
//! Promises let dependent jobs be issued at once, and tell waiters which event to poll. A thread
//! that calls in does the work that it comes across (retiring jobs, issuing those that this wakes),
//! since a hand-over would cost more. But it has a [budget](wakeups), and it leaves to a
//! [worker](crate::util::workers) whatever is past that, or [may be slow](crate::util::deferred).
//!
//! Locks nest in one order: a queue's admission, then either its device's claims or its issuer, then
//! flight, then timeline. Only senders (in `send` or `room`) and workers wait for admission and the
//! issuer, which are held across driver calls. Wakers and destructors run outside them all.

mod about;
mod admission;
mod deadlock;
mod device_state;
mod explain;
mod flight;
mod held;
mod host;
mod issue;
mod job;
mod join;
#[cfg(all(test, loom))]
mod models;
mod monitor;
mod needs;
mod parked;
mod scheduler;
mod semaphore;
mod task;
mod timeline;
mod timepoint;
mod wait;
mod wakeups;
mod work_list;

pub(crate) use about::Title;
pub(crate) use admission::{Admission, Place, QueueId, Stage};
pub(crate) use device_state::DeviceState;
pub use explain::explain_fault;
pub use host::Completion;
pub(crate) use host::{HostCall, is_host_thread};
pub(crate) use job::{Action, Barrier, Enqueuer, HEAVY, Issued, Job};
pub(crate) use needs::Need;
pub(crate) use scheduler::{Role, Scheduler};
pub use semaphore::Semaphore;
pub(crate) use task::HostTask;
pub use timepoint::Timepoint;
pub use wait::Wait;
