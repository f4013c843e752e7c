//! Handing rank 0's id to the rest of a job, over TCP.
//!
//! NCCL can do this itself, but only when `NCCL_COMM_ID` is set. A library cannot set it: changing
//! the environment is unsound once there are threads, and would redirect every other communicator.

use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, TcpStream, ToSocketAddrs};
use std::thread;
use std::time::{Duration, Instant};

use hal_core::{Result, ensure, error};

use crate::job::Root;
use crate::{Job, UniqueId};

const RETRY_INTERVAL: Duration = Duration::from_millis(20);
/// How long a connection may take to open, or to send its request, before the next is tried.
const PATIENCE: Duration = Duration::from_secs(2);

/// Starts every message in both directions, so that strangers and other jobs are told apart.
type Greeting = [[u8; 8]; 3];

fn greeting(job: &Job) -> Greeting {
    [*b"hal-nccl", job.token.to_le_bytes(), u64::from(job.count()).to_le_bytes()]
}

/// On rank 0: gives `id` to each other rank.
pub(crate) fn serve(job: &Job, id: &UniqueId, timeout: Duration) -> Result<()> {
    let listener = listen(job)?;
    let started = Instant::now();
    let mut missing: std::collections::BTreeSet<u32> = (1..job.count()).collect();
    while let Some(first) = missing.first() {
        ensure!(
            started.elapsed() < timeout,
            DeadlineExceeded,
            "{} of {} ranks never arrived within {timeout:?}, the first being rank {first}",
            missing.len(),
            job.count()
        );
        // A connection that fails was a stranger's, or that of a rank which will try again.
        match listener.accept().and_then(|(stream, _)| answer(stream, job, id)) {
            Ok(rank) => drop(missing.remove(&rank)),
            Err(_) => thread::sleep(RETRY_INTERVAL),
        }
    }
    Ok(())
}

/// On any other rank: asks rank 0 for the id until it answers.
pub(crate) fn fetch(job: &Job, timeout: Duration) -> Result<UniqueId> {
    let host = root_host(job)?;
    let port = job.port;
    let started = Instant::now();
    loop {
        // Rank 0 may be held up by strangers, and counts a request even if we have left by then.
        let patience = timeout.saturating_sub(started.elapsed()).max(RETRY_INTERVAL);
        match connect(host, port).and_then(|stream| ask(stream, job, patience)) {
            Ok(id) => return Ok(id),
            Err(cause) => ensure!(
                started.elapsed() < timeout,
                DeadlineExceeded,
                "rank 0 never arrived at {host}:{port} within {timeout:?} ({cause})"
            ),
        }
        thread::sleep(RETRY_INTERVAL);
    }
}

fn root_host(job: &Job) -> Result<&str> {
    match &job.root {
        Root::Local => Ok("127.0.0.1"),
        Root::Host(host) => Ok(host),
        Root::Unknown => Err(error!(
            InvalidArgument,
            "the job spans hosts, and its launcher does not say which runs rank 0: set \
             MASTER_ADDR to that host (with Open MPI, `mpirun -x MASTER_ADDR=host`)"
        )),
    }
}

fn listen(job: &Job) -> Result<TcpListener> {
    // Fail now for the reason that the other ranks will.
    root_host(job)?;
    let port = job.port;
    let listener = match job.root {
        Root::Local => TcpListener::bind((Ipv4Addr::LOCALHOST, port)),
        // Not the host's name, which often resolves to loopback on the host itself.
        _ => TcpListener::bind(
            &[
                SocketAddr::from((Ipv6Addr::UNSPECIFIED, port)),
                (Ipv4Addr::UNSPECIFIED, port).into(),
            ][..],
        ),
    };
    let listener = listener.map_err(|cause| {
        error!(
            Unavailable,
            "cannot listen on port {port} ({cause}): set HAL_CHANNEL_PORT to a free one"
        )
    })?;
    listener.set_nonblocking(true)?;
    Ok(listener)
}

fn connect(host: &str, port: u16) -> io::Result<TcpStream> {
    let mut result = Err(io::Error::other("the host has no address"));
    for address in (host, port).to_socket_addrs()? {
        result = result.or_else(|_| TcpStream::connect_timeout(&address, PATIENCE));
    }
    result
}

/// Answers one request, and returns the rank that made it.
fn answer(mut stream: TcpStream, job: &Job, id: &UniqueId) -> io::Result<u32> {
    stream.set_nonblocking(false)?;
    stream.set_read_timeout(Some(PATIENCE))?;
    let rank = u32::from_le_bytes(receive(&mut stream, job)?);
    send(&mut stream, job, id.as_bytes())?;
    Ok(rank)
}

fn ask(mut stream: TcpStream, job: &Job, patience: Duration) -> io::Result<UniqueId> {
    stream.set_read_timeout(Some(patience))?;
    send(&mut stream, job, &job.rank().to_le_bytes())?;
    receive(&mut stream, job).map(UniqueId::from_bytes)
}

fn send(stream: &mut TcpStream, job: &Job, payload: &[u8]) -> io::Result<()> {
    stream.write_all(&[greeting(job).as_flattened(), payload].concat())
}

fn receive<const N: usize>(stream: &mut TcpStream, job: &Job) -> io::Result<[u8; N]> {
    let mut theirs = Greeting::default();
    let mut payload = [0; N];
    stream.read_exact(theirs.as_flattened_mut())?;
    if theirs != greeting(job) {
        return Err(io::Error::other("something else answers on that port"));
    }
    stream.read_exact(&mut payload)?;
    Ok(payload)
}

#[cfg(test)]
mod tests {
    use hal_core::ErrorKind;

    use super::*;
    use crate::job::tests::job;

    const LONG: Duration = Duration::from_secs(30);
    const SHORT: Duration = Duration::from_millis(100);

    /// The ranks of a job on this host, at a port that was free just now.
    fn ranks(count: u32) -> Vec<Job> {
        let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
        let shared = format!("WORLD_SIZE={count} LOCAL_WORLD_SIZE={count} HAL_CHANNEL_PORT={port}");
        (0..count).map(|r| job(&format!("{shared} RANK={r} LOCAL_RANK={r}")).unwrap()).collect()
    }

    fn id(seed: u8) -> UniqueId {
        UniqueId::from_bytes(std::array::from_fn(|i| seed ^ i as u8))
    }

    #[test]
    fn every_rank_gets_the_id_even_if_it_starts_first() {
        let ranks = ranks(4);
        for round in [1, 2] {
            thread::scope(|scope| {
                for rank in &ranks[1..] {
                    scope.spawn(move || assert_eq!(fetch(rank, LONG).unwrap(), id(round)));
                }
                thread::sleep(3 * RETRY_INTERVAL);
                serve(&ranks[0], &id(round), LONG).unwrap();
            });
        }
    }

    #[test]
    fn a_rank_that_never_arrives_is_named() {
        let ranks = ranks(2);
        let errors =
            [serve(&ranks[0], &id(1), SHORT).unwrap_err(), fetch(&ranks[1], SHORT).unwrap_err()];
        assert!(errors.iter().all(|error| error.kind() == ErrorKind::DeadlineExceeded));
        assert!(errors[0].to_string().contains("first being rank 1"), "{}", errors[0]);
        assert!(errors[1].to_string().contains("rank 0 never arrived"), "{}", errors[1]);
    }

    #[test]
    fn another_job_on_the_same_port_gets_nothing_and_takes_no_place() {
        let ranks = ranks(2);
        let mut stranger = ranks[1].clone();
        stranger.token += 1;
        thread::scope(|scope| {
            scope.spawn(|| serve(&ranks[0], &id(1), LONG).unwrap());
            assert!(fetch(&stranger, SHORT).is_err());
            assert_eq!(fetch(&ranks[1], LONG).unwrap(), id(1));
        });
    }

    #[test]
    fn a_rank_waits_out_silent_connections_that_came_before_it() {
        let ranks = ranks(2);
        thread::scope(|scope| {
            scope.spawn(|| serve(&ranks[0], &id(1), LONG).unwrap());
            let attempt = |_| {
                thread::sleep(RETRY_INTERVAL);
                connect("127.0.0.1", ranks[0].port).ok()
            };
            let _silent: Vec<_> = (0..1000).filter_map(attempt).take(2).collect();
            assert_eq!(fetch(&ranks[1], LONG).unwrap(), id(1));
        });
    }

    #[test]
    fn errors_say_which_variable_to_set() {
        let mut rank = ranks(2).remove(0);
        let _occupant = TcpListener::bind(("127.0.0.1", rank.port)).unwrap();
        assert!(serve(&rank, &id(1), LONG).unwrap_err().to_string().contains("HAL_CHANNEL_PORT"));
        rank.root = Root::Unknown;
        assert!(serve(&rank, &id(1), LONG).unwrap_err().to_string().contains("MASTER_ADDR"));
        assert!(fetch(&rank, LONG).unwrap_err().to_string().contains("MASTER_ADDR"));
    }
}
