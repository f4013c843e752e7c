//! The ways to make a channel.

use std::sync::Arc;
use std::time::Duration;
use std::{env, panic, thread};

use cuda_hal::Context;
use hal_core::{Channel, Device, Result, backend, ensure};
use nccl_sys::Version;

use crate::channel::NcclChannel;
use crate::communicator::Communicator;
use crate::watchdog::InContext;
use crate::{Job, UniqueId, nccl, rendezvous};

/// Makes channels. Each method returns once every rank has arrived.
///
/// ```no_run
/// # use std::time::Duration;
/// let devices = [cuda_hal::open("cuda://0")?, cuda_hal::open("cuda://1")?];
/// let connector = nccl_channel::Connector::new().connect_timeout(Duration::from_secs(30));
/// let channels = connector.connect_all(&devices)?;
/// # Ok::<(), hal_core::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Connector {
    connect_timeout: Duration,
    progress_timeout: Duration,
}

impl Default for Connector {
    fn default() -> Self {
        Self {
            connect_timeout: Duration::from_secs(300),
            progress_timeout: Duration::from_secs(600),
        }
    }
}

impl Connector {
    /// A connector with the default timeouts.
    pub fn new() -> Self {
        Self::default()
    }

    /// How long to wait for the other ranks, first to get the id and then to join. The default is
    /// five minutes.
    #[must_use]
    pub fn connect_timeout(self, timeout: Duration) -> Self {
        Self { connect_timeout: timeout, ..self }
    }

    /// How long submissions that use the channel, or a split, may be under way with none ending.
    /// Past it the channel fails, which is the only sign of a dead peer over NVLink or shared
    /// memory. The default is ten minutes.
    #[must_use]
    pub fn progress_timeout(self, timeout: Duration) -> Self {
        Self { progress_timeout: timeout, ..self }
    }

    /// Connects the processes of this [`Job`], one rank each.
    ///
    /// # Errors
    ///
    /// Those of [`Job::from_env`] and [`join`](Self::join). `Unavailable` if rank 0 cannot listen on the
    /// job's port, and `InvalidArgument` if the job spans hosts and nothing says which has rank 0.
    pub fn connect(&self, device: &Device) -> Result<Channel> {
        let job = Job::from_env()?;
        // These fail the same way on every rank, so find out before waiting for the others.
        Context::of(device)?;
        nccl::api()?;
        // With NCCL_COMM_ID, every rank generates the same id: the address where rank 0 listens.
        let id = if job.count() == 1 || env::var_os("NCCL_COMM_ID").is_some() {
            UniqueId::generate()?
        } else if job.rank() == 0 {
            let id = UniqueId::generate()?;
            rendezvous::serve(&job, &id, self.connect_timeout)?;
            id
        } else {
            rendezvous::fetch(&job, self.connect_timeout)?
        };
        self.join(device, &id, job.rank(), job.count())
    }

    /// Joins as `rank` of `count`, with an `id` that the ranks exchanged themselves.
    ///
    /// ```no_run
    /// # fn broadcast(_: &mut [u8]) {}
    /// # let (rank, count) = (0, 2);
    /// use nccl_channel::{Connector, UniqueId};
    ///
    /// let mut id = if rank == 0 { *UniqueId::generate()?.as_bytes() } else { [0; UniqueId::LEN] };
    /// broadcast(&mut id); // by your own means
    /// let device = cuda_hal::open(&format!("cuda://{rank}"))?;
    /// let channel = Connector::new().join(&device, &UniqueId::from_bytes(id), rank, count)?;
    /// # Ok::<(), hal_core::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// - `InvalidArgument` if the device is not a CUDA one or the id is all zeros, and `OutOfRange`
    ///   unless `rank` is below `count`.
    /// - Those of [`UniqueId::generate`], if NCCL cannot be loaded.
    /// - `DeadlineExceeded` if a rank never arrives.
    /// - `FailedPrecondition` if NCCL refuses the set-up, as it does for two ranks on one GPU.
    pub fn join(&self, device: &Device, id: &UniqueId, rank: u32, count: u32) -> Result<Channel> {
        ensure!(*id.as_bytes() != [0; _], InvalidArgument, "the channel's id is all zeros");
        let context = Context::of(device)?.clone();
        let api = nccl::api()?;
        let communicator = context.with(|| {
            let in_context = in_context(context.clone());
            Communicator::join(api, in_context, id, rank, count, self.connect_timeout)
        })?;
        communicator.watchdog.set_timeout(self.progress_timeout);
        Ok(backend::new_channel(device, Arc::new(NcclChannel { communicator, context })))
    }

    /// Connects different GPUs within this process, `devices[i]` being rank `i`.
    ///
    /// Use each channel from a thread of its own: the first collective of each kind waits on the
    /// host for the other ranks.
    ///
    /// # Errors
    ///
    /// `Unsupported` for several GPUs with an NCCL before 2.23, and those of [`join`](Self::join).
    pub fn connect_all(&self, devices: &[Device]) -> Result<Vec<Channel>> {
        // One rank that failed at once would leave the others to wait out the timeout.
        devices.iter().try_for_each(|device| Context::of(device).map(drop))?;
        let count = devices.len().try_into().unwrap_or(u32::MAX);
        check_ranks_in_one_process(nccl::api()?.version(), count)?;
        let id = &UniqueId::generate()?;
        thread::scope(|scope| {
            let spawn = |(rank, device)| {
                thread::Builder::new()
                    .spawn_scoped(scope, move || self.join(device, id, rank, count))
            };
            let ranks: Vec<_> = (0..).zip(devices).map(spawn).collect();
            let join = |rank: thread::ScopedJoinHandle<'_, _>| {
                rank.join().unwrap_or_else(|payload| panic::resume_unwind(payload))
            };
            ranks.into_iter().map(|rank| join(rank?)).collect()
        })
    }
}

fn in_context(context: Context) -> InContext {
    Arc::new(move |work| {
        let entered = context.with(|| {
            work();
            Ok(())
        });
        // The communicator needs its watchdog even if the context is dead.
        entered.unwrap_or_else(|_| work());
    })
}

/// Within a process, an older NCCL writes straight into a peer's buffer, which pools do not allow.
fn check_ranks_in_one_process(version: Version, count: u32) -> Result<()> {
    const NEEDED: Version = Version::new(2, 23, 0);
    ensure!(
        count <= 1 || version >= NEEDED,
        Unsupported,
        "several ranks in one process need NCCL {NEEDED}, not {version}: give each a process"
    );
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn several_ranks_in_one_process_need_nccl_2_23() {
        check_ranks_in_one_process(Version::new(2, 22, 3), 1).unwrap();
        check_ranks_in_one_process(Version::new(2, 23, 4), 8).unwrap();
        let error = check_ranks_in_one_process(Version::new(2, 22, 3), 2).unwrap_err();
        assert!(error.to_string().contains("need NCCL 2.23"), "{error}");
    }
}
