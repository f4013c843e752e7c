//! Running some tests of one libtest-mimic binary, past any that crash or hang.
//!
//! A CUDA context takes up to a second to create, so tests share a process for as long as it lives.

use std::ffi::OsString;
use std::fs::{self, File};
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};

/// After this many crashes, the rest of a job's tests fail without being run.
const MAX_RESTARTS: usize = 8;

pub(super) struct Job {
    pub(super) binary: String,
    pub(super) device: String,
    pub(super) command: Vec<OsString>,
    pub(super) env: Vec<(&'static str, OsString)>,
    /// All that the binary has.
    pub(super) listed: Vec<String>,
    /// Those to run.
    pub(super) tests: Vec<String>,
    /// A reason to run none of them.
    pub(super) skip: Option<&'static str>,
}

pub(super) struct Limits {
    pub(super) test: Duration,
    pub(super) deadline: Option<Instant>,
}

#[derive(Default)]
pub(super) struct Run {
    pub(super) results: Vec<(String, Outcome, Duration)>,
    /// What the processes printed.
    pub(super) output: String,
    /// What their failed tests said.
    pub(super) failures: String,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Outcome {
    Passed,
    Failed(String),
    Skipped(String),
}

impl Limits {
    fn is_past_deadline(&self) -> bool {
        self.deadline.is_some_and(|deadline| Instant::now() > deadline)
    }
}

impl Job {
    pub(super) fn run(&self, limits: &Limits) -> Result<Run> {
        let mut run = Run::default();
        for restarts in 0.. {
            let is_left = |test: &&String| run.results.iter().all(|(name, ..)| name != *test);
            let left: Vec<_> = self.tests.iter().filter(is_left).collect();
            let outcome = match self.skip {
                _ if left.is_empty() => break,
                Some(reason) => Outcome::Skipped(reason.into()),
                None if limits.is_past_deadline() => {
                    Outcome::Failed("not run by the deadline".into())
                }
                None if restarts > MAX_RESTARTS => {
                    Outcome::Failed("not run: too many crashes".into())
                }
                None => {
                    self.attempt(&left, limits, &mut run)?;
                    continue;
                }
            };
            let result = |test: &String| (test.clone(), outcome.clone(), Duration::ZERO);
            run.results.extend(left.into_iter().map(result));
        }
        Ok(run)
    }

    /// Runs `tests` until the process ends or has to be ended.
    fn attempt(&self, tests: &[&String], limits: &Limits, run: &mut Run) -> Result<()> {
        let dir = tempfile::tempdir()?;
        let (log, output) = (dir.path().join("log"), dir.path().join("output"));
        let mut child = self.spawn(tests, &log, &output)?;
        let (mut finished, mut since) = (0, Instant::now());
        let (log, problem) = loop {
            thread::sleep(Duration::from_millis(10));
            let status = child.try_wait()?;
            let log = fs::read_to_string(&log).unwrap_or_default();
            for (name, outcome) in log.split_inclusive('\n').filter_map(parse).skip(finished) {
                run.results.push((name.to_owned(), outcome, since.elapsed()));
                (finished, since) = (finished + 1, Instant::now());
            }
            let problem = match status {
                // libtest exits with 101 after a failure that it has reported.
                Some(status) if finished == tests.len() && status.success() => None,
                Some(status) if status.code() == Some(101) && log.contains("result: FAILED") => {
                    None
                }
                Some(status) => Some(format!("the process ended with {status}")),
                None if limits.is_past_deadline() => Some("still running at the deadline".into()),
                None if since.elapsed() > limits.test => {
                    Some(format!("hung for {:?}", limits.test))
                }
                None => continue,
            };
            if status.is_none() {
                kill(&mut child)?;
            }
            break (log, problem);
        };
        if let Some(problem) = problem {
            // With every test finished, this is a crash at exit or a report by the sanitizer.
            let name = tests.get(finished).map_or("(after the last test)", |name| name);
            run.results.push((name.to_owned(), Outcome::Failed(problem), since.elapsed()));
        }
        run.output += &String::from_utf8_lossy(&fs::read(output)?);
        run.failures += log.split("\nfailures:\n").nth(1).unwrap_or_default();
        Ok(())
    }

    /// Starts the binary with its results going to `log`, apart from whatever the tests print.
    fn spawn(&self, tests: &[&String], log: &Path, output: &Path) -> Result<Child> {
        let mut command = Command::new(&self.command[0]);
        command.args(&self.command[1..]).envs(self.env.iter().cloned());
        command.args(["--test-threads=1", "--color=never", "--exact", "--logfile"]).arg(log);
        for other in self.listed.iter().filter(|name| !tests.contains(name)) {
            command.args(["--skip", other]);
        }
        let output = File::create(output)?;
        command.stdin(Stdio::null()).stdout(output.try_clone()?).stderr(output);
        #[cfg(unix)]
        std::os::unix::process::CommandExt::process_group(&mut command, 0);
        command.spawn().with_context(|| format!("cannot start {:?}", self.command[0]))
    }
}

/// Ends `child` and whatever it started, which share its process group.
fn kill(child: &mut Child) -> Result<()> {
    #[cfg(unix)]
    Command::new("sh").arg("-c").arg(format!("kill -s KILL -- -{}", child.id())).status()?;
    child.kill()?;
    child.wait()?;
    Ok(())
}

/// A whole line of libtest's, such as `test NAME ... ignored (REASON)`.
fn parse(line: &str) -> Option<(&str, Outcome)> {
    let (name, result) = line.strip_suffix('\n')?.strip_prefix("test ")?.split_once(" ... ")?;
    let outcome = match result.strip_prefix("ignored") {
        Some("") => Outcome::Skipped("no reason given".into()),
        Some(reason) => Outcome::Skipped(reason.trim_matches([' ', '(', ')']).into()),
        None if result == "ok" => Outcome::Passed,
        None => Outcome::Failed("see its output above".into()),
    };
    Some((name.trim_end(), outcome))
}

#[cfg(all(test, unix))]
mod tests {
    use super::Outcome::*;
    use super::*;

    /// Stands in for a test binary, whose tests do what their names say.
    const SCRIPT: &str = r#"
        log=$5
        for test in $TESTS; do
            case " $* " in *" --skip $test "*) continue ;; esac
            printf 'test %s   ... ' "$test" >> "$log"
            case $test in
                crashes) exit 7 ;;
                hangs) sleep 60 ;;
                skips) echo 'ignored (it needs two GPUs)' >> "$log" ;;
                *) echo 'test impostor ... ok'; echo ok >> "$log" ;;
            esac
        done
        exit "$STATUS""#;

    fn run(listed: &str, wanted: &str, status: &str) -> Vec<(String, Outcome)> {
        let names = |text: &str| text.split(' ').map(Into::into).collect();
        let job = Job {
            binary: "fake".into(),
            device: "none".into(),
            command: ["sh", "-c", SCRIPT, "fake"].map(Into::into).into(),
            env: vec![("TESTS", listed.into()), ("STATUS", status.into())],
            listed: names(listed),
            tests: names(wanted),
            skip: None,
        };
        let run = job.run(&Limits { test: Duration::from_secs(2), deadline: None }).unwrap();
        run.results.into_iter().map(|(name, outcome, _)| (name, outcome)).collect()
    }

    #[test]
    fn tests_after_a_crash_or_a_hang_still_run() {
        let expected = [
            ("first", Passed),
            ("crashes", Failed("the process ended with exit status: 7".into())),
            ("skips", Skipped("it needs two GPUs".into())),
            ("hangs", Failed("hung for 2s".into())),
            ("last", Passed),
        ];
        let results =
            run("first crashes unwanted skips hangs last", "first crashes skips hangs last", "0");
        assert_eq!(results, expected.map(|(name, outcome)| (name.to_owned(), outcome)));
    }

    #[test]
    fn a_bad_exit_after_passing_tests_is_a_failure() {
        let failure = Failed("the process ended with exit status: 86".into());
        assert_eq!(run("only", "only", "86")[1], ("(after the last test)".into(), failure));
    }
}
