//! Reading a process's place in its job from the variables that the launcher set.

use std::net::IpAddr;
use std::num::NonZero;
use std::str::FromStr;

use hal_core::{Result, ensure, error};

/// This process's place among those that one launcher started.
///
/// ```
/// let job = nccl_channel::Job::from_env()?;
/// println!("rank {} of {}", job.rank(), job.count());
/// # Ok::<(), hal_core::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Job {
    rank: u32,
    count: u32,
    local_rank: u32,
    pub(crate) root: Root,
    pub(crate) port: u16,
    /// The same on every rank, and different in another job.
    pub(crate) token: u64,
}

/// Where rank 0 runs.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Root {
    /// Here, like every other rank.
    Local,
    Host(String),
    Unknown,
}

/// The names of one launcher's variables.
struct Launcher {
    /// Set by this launcher alone.
    marker: &'static str,
    rank: &'static str,
    count: &'static str,
    local_rank: &'static str,
    hosts: Hosts,
    /// Together, these tell one job from another.
    identity: &'static [&'static str],
}

/// What a launcher says about the hosts of its job.
enum Hosts {
    /// How many ranks are on this one.
    LocalCount(&'static str),
    /// All of them, in Slurm's notation.
    List(&'static str),
}

/// Innermost first: `srun` may start `mpirun`, and either may start `torchrun`.
const LAUNCHERS: &[Launcher] = &[
    // torchrun
    Launcher {
        marker: "WORLD_SIZE",
        rank: "RANK",
        count: "WORLD_SIZE",
        local_rank: "LOCAL_RANK",
        hosts: Hosts::LocalCount("LOCAL_WORLD_SIZE"),
        identity: &["MASTER_PORT", "TORCHELASTIC_RUN_ID"],
    },
    // Open MPI
    Launcher {
        marker: "OMPI_COMM_WORLD_SIZE",
        rank: "OMPI_COMM_WORLD_RANK",
        count: "OMPI_COMM_WORLD_SIZE",
        local_rank: "OMPI_COMM_WORLD_LOCAL_RANK",
        hosts: Hosts::LocalCount("OMPI_COMM_WORLD_LOCAL_SIZE"),
        identity: &["PMIX_NAMESPACE"],
    },
    // MPICH
    Launcher {
        marker: "MPI_LOCALNRANKS",
        rank: "PMI_RANK",
        count: "PMI_SIZE",
        local_rank: "MPI_LOCALRANKID",
        hosts: Hosts::LocalCount("MPI_LOCALNRANKS"),
        identity: &[],
    },
    // srun. A batch script has SLURM_PROCID and SLURM_NTASKS too, but is a lone process.
    Launcher {
        marker: "SLURM_STEP_NUM_TASKS",
        rank: "SLURM_PROCID",
        count: "SLURM_STEP_NUM_TASKS",
        local_rank: "SLURM_LOCALID",
        hosts: Hosts::List("SLURM_STEP_NODELIST"),
        identity: &["SLURM_JOB_ID", "SLURM_STEP_ID"],
    },
];

/// Far above any real job, and small enough to keep a flag for each rank.
const MAX_RANKS: u32 = 1 << 20;

type Variables<'a> = &'a dyn Fn(&str) -> Option<String>;

impl Job {
    /// Reads what `torchrun`, `mpirun` or `srun` set. Without a launcher, this is rank 0 of 1.
    ///
    /// # Errors
    ///
    /// `InvalidArgument` if a variable is no number or lacks its companions, and `OutOfRange` if the
    /// rank is not below the count. The message names the variable.
    pub fn from_env() -> Result<Self> {
        Self::from_variables(&|name| std::env::var(name).ok().filter(|value| !value.is_empty()))
    }

    /// This process's number, below [`count`](Self::count).
    pub fn rank(&self) -> u32 {
        self.rank
    }

    /// The number of processes.
    pub fn count(&self) -> u32 {
        self.count
    }

    /// This process's number among those on its host. Where no variable says, it is the rank.
    pub fn local_rank(&self) -> u32 {
        self.local_rank
    }

    /// The URI of this process's GPU: the local rank, modulo the GPUs that the process can see.
    ///
    /// # Errors
    ///
    /// `Unavailable` if there is no CUDA driver or no GPU.
    pub fn device_uri(&self) -> Result<String> {
        let visible = cuda_hal::driver().devices()?.len().max(1);
        Ok(format!("cuda://{}", self.local_rank as usize % visible))
    }

    pub(crate) fn from_variables(get: Variables) -> Result<Self> {
        let present: Vec<_> = LAUNCHERS.iter().filter(|it| get(it.marker).is_some()).collect();
        // A batch script often exports WORLD_SIZE alone, and leaves the ranks to srun.
        let complete = present.iter().find(|launcher| get(launcher.rank).is_some());
        let Some(launcher) = complete.or(present.first()) else {
            return Ok(Self {
                rank: 0,
                count: 1,
                local_rank: 0,
                root: Root::Local,
                port: 0,
                token: 0,
            });
        };
        let required = |name| {
            let missing =
                || error!(InvalidArgument, "{} is set but {name} is not", launcher.marker);
            number::<u32>(get, name)?.ok_or_else(missing)
        };
        let rank = required(launcher.rank)?;
        let count = required(launcher.count)?;
        ensure!(count <= MAX_RANKS, OutOfRange, "{}={count} is over {MAX_RANKS}", launcher.count);
        ensure!(
            rank < count,
            OutOfRange,
            "{}={rank} is not below {}={count}",
            launcher.rank,
            launcher.count
        );

        // Ranks that were numbered by hand fill the hosts in order, unless a launcher knows better.
        let names = present.iter().skip_while(|it| it.marker != launcher.marker);
        let name = names.map(|it| it.local_rank).find(|name| get(name).is_some());
        let local_rank = match (name, &launcher.hosts) {
            (Some(name), _) => required(name)?,
            (None, Hosts::LocalCount(name)) => {
                number::<NonZero<u32>>(get, name)?.map_or(rank, |here| rank % here)
            }
            (None, Hosts::List(_)) => rank,
        };

        let token = fnv1a(launcher.identity.iter().filter_map(|name| get(name)));
        // Below the ports that Linux and Kubernetes hand out. MASTER_PORT itself is torchrun's.
        let own_port = 20_000 + (token % 10_000) as u16;
        Ok(Self {
            rank,
            count,
            local_rank,
            root: launcher.root(get, count)?,
            port: number(get, "HAL_CHANNEL_PORT")?.map_or(own_port, NonZero::get),
            token,
        })
    }
}

impl Launcher {
    fn root(&self, get: Variables, count: u32) -> Result<Root> {
        let (is_local, first_host) = match self.hosts {
            Hosts::LocalCount(name) => (number(get, name)?.map(|here: u32| here == count), None),
            Hosts::List(name) => {
                get(name).map(|list| (!list.contains([',', '[']), first_host(&list))).unzip()
            }
        };
        let host = get("MASTER_ADDR").or(first_host);
        // The launcher's word comes first: on several hosts, rank 0's may call itself localhost.
        if count == 1 || is_local.unwrap_or_else(|| host.as_deref().is_some_and(is_loopback)) {
            return Ok(Root::Local);
        }
        Ok(host.map_or(Root::Unknown, Root::Host))
    }
}

fn is_loopback(host: &str) -> bool {
    host == "localhost" || host.parse().is_ok_and(|address: IpAddr| address.is_loopback())
}

fn number<T: FromStr<Err: std::fmt::Display>>(get: Variables, name: &str) -> Result<Option<T>> {
    let parse = |text: String| {
        text.trim().parse().map_err(|cause| error!(InvalidArgument, "{name}={text:?}: {cause}"))
    };
    get(name).map(parse).transpose()
}

/// The first name of a Slurm host list: `rack2-gpu07` for `rack[2-3]-gpu[07,11],login`.
fn first_host(list: &str) -> String {
    let mut host = String::new();
    let (mut in_brackets, mut past_first_number) = (false, false);
    for c in list.chars() {
        match c {
            '[' | ']' => (in_brackets, past_first_number) = (c == '[', false),
            ',' | '-' if in_brackets => past_first_number = true,
            ',' => break,
            _ if past_first_number => {}
            _ => host.push(c),
        }
    }
    host
}

/// Unlike the standard library's hashers, this gives the same value in every build.
fn fnv1a(parts: impl Iterator<Item = String>) -> u64 {
    let bytes = parts.flat_map(|part| part.into_bytes().into_iter().chain([0]));
    bytes.fold(0xcbf2_9ce4_8422_2325, |hash, byte| {
        (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3)
    })
}

#[cfg(test)]
pub(crate) mod tests {
    use super::*;

    /// The job that `variables`, written as in a shell, describe. The last of a name counts.
    pub(crate) fn job(variables: &str) -> Result<Job> {
        Job::from_variables(&|name| {
            let mut pairs = variables.split_whitespace().filter_map(|pair| pair.split_once('='));
            pairs.rfind(|(key, _)| *key == name).map(|(_, value)| value.to_owned())
        })
    }

    fn place(variables: &str) -> (u32, u32, u32, Root) {
        let job = job(variables).unwrap();
        (job.rank, job.count, job.local_rank, job.root)
    }

    const TORCHRUN: &str =
        "RANK=5 WORLD_SIZE=8 LOCAL_RANK=1 LOCAL_WORLD_SIZE=4 MASTER_ADDR=a MASTER_PORT=29500";
    const OPEN_MPI: &str = "OMPI_COMM_WORLD_RANK=3 OMPI_COMM_WORLD_SIZE=4 \
        OMPI_COMM_WORLD_LOCAL_RANK=1 OMPI_COMM_WORLD_LOCAL_SIZE=2";
    const SRUN: &str = "SLURM_PROCID=9 SLURM_STEP_NUM_TASKS=16 SLURM_LOCALID=1 SLURM_JOB_ID=7 \
        SLURM_STEP_ID=0 SLURM_STEP_NODELIST=gpu[03-04]";

    #[test]
    fn each_launcher_is_understood() {
        assert_eq!(place(TORCHRUN), (5, 8, 1, Root::Host("a".into())));
        assert_eq!(place(OPEN_MPI), (3, 4, 1, Root::Unknown));
        assert_eq!(place(&format!("{OPEN_MPI} MASTER_ADDR=b")), (3, 4, 1, Root::Host("b".into())));
        assert_eq!(place(SRUN), (9, 16, 1, Root::Host("gpu03".into())));
        let mpich = "PMI_RANK=1 PMI_SIZE=2 MPI_LOCALRANKID=1 MPI_LOCALNRANKS=2";
        assert_eq!(place(mpich), (1, 2, 1, Root::Local));
    }

    #[test]
    fn a_job_on_one_host_stays_off_the_network() {
        assert_eq!(place(&format!("{TORCHRUN} LOCAL_WORLD_SIZE=8")).3, Root::Local);
        assert_eq!(place(&format!("{SRUN} SLURM_STEP_NODELIST=gpu03")).3, Root::Local);
        for host in ["localhost", "127.0.0.1", "::1"] {
            let by_hand = format!("RANK=0 WORLD_SIZE=2 LOCAL_RANK=0 MASTER_ADDR={host}");
            assert_eq!(place(&by_hand).3, Root::Local);
            assert_eq!(place(&format!("{by_hand} LOCAL_WORLD_SIZE=1")).3, Root::Host(host.into()));
        }
    }

    #[test]
    fn the_innermost_launcher_counts() {
        assert_eq!(place(&format!("{SRUN} {OPEN_MPI} {TORCHRUN}")), place(TORCHRUN));
        assert_eq!(place(&format!("{SRUN} {OPEN_MPI}")), place(OPEN_MPI));
    }

    #[test]
    fn variables_exported_by_hand_fit_in_with_a_launchers() {
        assert_eq!(place(&format!("{SRUN} WORLD_SIZE=16")), place(SRUN));
        assert_eq!(place(&format!("{SRUN} WORLD_SIZE=16 RANK=9 MASTER_ADDR=gpu03")), place(SRUN));
        assert_eq!(place("RANK=5 WORLD_SIZE=8 MASTER_ADDR=a"), (5, 8, 5, Root::Host("a".into())));
        assert_eq!(place("RANK=5 WORLD_SIZE=8 LOCAL_WORLD_SIZE=4").2, 1);
    }

    #[test]
    fn a_plain_process_or_a_batch_script_is_alone() {
        assert_eq!(place(""), (0, 1, 0, Root::Local));
        assert_eq!(place("SLURM_PROCID=0 SLURM_NTASKS=16 SLURM_LOCALID=0"), (0, 1, 0, Root::Local));
    }

    #[test]
    fn the_port_follows_the_job_unless_it_is_set() {
        let port = |extra| job(&format!("{SRUN} {extra}")).unwrap().port;
        assert_eq!(port("SLURM_PROCID=0"), port("SLURM_PROCID=1"));
        assert_ne!(port("SLURM_STEP_ID=0"), port("SLURM_STEP_ID=1"));
        assert_eq!(port("HAL_CHANNEL_PORT=4242"), 4242);
    }

    #[test]
    fn a_bad_variable_is_named() {
        for (variables, expected) in [
            ("WORLD_SIZE=2", "WORLD_SIZE is set but RANK is not"),
            ("WORLD_SIZE=2 RANK=-1", "RANK=\"-1\""),
            ("WORLD_SIZE=2 RANK=2", "RANK=2 is not below WORLD_SIZE=2"),
            ("WORLD_SIZE=4000000000 RANK=0", "WORLD_SIZE=4000000000 is over"),
            ("WORLD_SIZE=2 RANK=0 LOCAL_RANK=0 HAL_CHANNEL_PORT=0", "HAL_CHANNEL_PORT=\"0\""),
        ] {
            let message = job(variables).unwrap_err().to_string();
            assert!(message.contains(expected), "{message}");
        }
    }

    #[test]
    fn slurm_host_lists_give_their_first_name() {
        for (list, first) in [
            ("node", "node"),
            ("a-1,b-2", "a-1"),
            ("gpu[007-010,012]", "gpu007"),
            ("rack[2-3]-gpu[07,11],login", "rack2-gpu07"),
            ("login,gpu[1-2]", "login"),
        ] {
            assert_eq!(first_host(list), first);
        }
    }
}
