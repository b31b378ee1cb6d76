//! Registers tests for each path and runs them, with skips listed as such.

use std::fmt;
use std::process::ExitCode;
use std::sync::{Arc, PoisonError, RwLock};
use std::time::{Duration, Instant};

use anyhow::bail;
use libtest_mimic::{Arguments, Completion, Trial};

use crate::target::{Target, Targets};
use crate::watch;

/// How a test ends. An error made by [`skip`] is a skip; any other is a failure.
pub type Outcome = anyhow::Result<()>;

#[derive(Debug)]
struct Skipped(String);

impl fmt::Display for Skipped {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for Skipped {}

/// The error that lists a test as skipped, with the reason.
pub fn skip(reason: impl Into<String>) -> anyhow::Error {
    Skipped(reason.into()).into()
}

/// Runs `check` on every case, going on after a failure, and reports the first few failures.
pub fn check_all<C>(cases: impl IntoIterator<Item = C>, mut check: impl FnMut(C) -> Outcome) -> Outcome {
    const SHOWN: usize = 4;
    let outcomes: Vec<Outcome> =
        cases.into_iter().take_while(|_| !watch::gpu_faulted()).map(&mut check).collect();
    let total = outcomes.len();
    let failures: Vec<String> =
        outcomes.into_iter().filter_map(Result::err).map(|e| format!("{e:#}")).collect();
    match failures.len() {
        0 if watch::gpu_faulted() => bail!("cut short, since the GPU has faulted"),
        0 if total == 0 => bail!("there were no cases to check"),
        0 => Ok(()),
        failed => bail!("{failed} of {total} cases failed\n{}", failures[..failed.min(SHOWN)].join("\n")),
    }
}

/// Held for reading by every running test, and for writing by one that needs the device to itself.
static RUNNING: RwLock<()> = RwLock::new(());

/// A test that takes longer says so.
const SLOW: Duration = Duration::from_secs(10);

/// The list of tests.
pub struct Suite {
    targets: Targets,
    trials: Vec<Trial>,
    /// Tests that run alone. They come last, so that they hold nothing up.
    solitary: Vec<Trial>,
}

impl Suite {
    /// Opens the devices that the environment asks for, lets `register` add tests, and runs them.
    pub fn main(register: impl FnOnce(&mut Self)) -> ExitCode {
        let arguments = Arguments::from_args();
        let targets = match Targets::from_env() {
            Ok(targets) => targets,
            Err(error) => {
                eprintln!("error: {error:#}");
                return ExitCode::FAILURE;
            }
        };
        eprintln!("{}", targets.summary);
        let mut suite = Self { targets, trials: Vec::new(), solitary: Vec::new() };
        register(&mut suite);
        suite.trials.append(&mut suite.solitary);
        libtest_mimic::run(&arguments, suite.trials).exit_code()
    }

    /// A test that needs no device, or makes a simulated one of its own.
    pub fn once(&mut self, name: &str, test: impl FnOnce() -> Outcome + Send + 'static) {
        let is_left_out = self.targets.only_gpu;
        let test = move || if is_left_out { Err(skip("FERROFUSE_ONLY_GPU is set")) } else { test() };
        self.trials.push(trial(name.to_owned(), false, test));
    }

    /// A test for each path, named `name::PATH`.
    pub fn each_path(&mut self, name: &str, test: impl Fn(&Target) -> Outcome + Send + Sync + 'static) {
        self.trials.extend(self.for_paths(name, false, test));
    }

    /// Like [`Self::each_path`], for a test that the simulator skips.
    pub fn gpu_only(&mut self, name: &str, test: impl Fn(&Target) -> Outcome + Send + Sync + 'static) {
        self.each_path(name, move |target| target.require_gpu().and_then(|()| test(target)));
    }

    /// Like [`Self::each_path`], with no other test running, for one that measures the device's memory.
    pub fn alone(&mut self, name: &str, test: impl Fn(&Target) -> Outcome + Send + Sync + 'static) {
        self.solitary.extend(self.for_paths(name, true, test));
    }

    /// A property test: `check` gets each seed below `on_gpu` or `simulated`, which are split among several
    /// tests so that they run in parallel. `FERROFUSE_SEED` is added to every seed.
    pub fn seeded(&mut self, name: &str, on_gpu: u64, simulated: u64, check: fn(&Target, u64) -> Outcome) {
        const SHARDS: usize = 4;
        let first = self.targets.first_seed;
        for shard in 0..SHARDS {
            self.each_path(&format!("{name}::{shard}"), move |target| {
                let seeds = first..first + target.scaled(on_gpu, simulated);
                check_all(seeds.skip(shard).step_by(SHARDS), |seed| check(target, seed))
            });
        }
    }

    fn for_paths(
        &self,
        name: &str,
        alone: bool,
        test: impl Fn(&Target) -> Outcome + Send + Sync + 'static,
    ) -> Vec<Trial> {
        let test = Arc::new(test);
        let for_path = |(path, target): &(&str, Result<Arc<Target>, String>)| {
            let (test, target) = (test.clone(), target.clone());
            trial(format!("{name}::{path}"), alone, move || test(&*target.map_err(skip)?))
        };
        self.targets.paths.iter().map(for_path).collect()
    }
}

fn trial(name: String, alone: bool, test: impl FnOnce() -> Outcome + Send + 'static) -> Trial {
    Trial::ignorable_test(name.clone(), move || {
        let _shared = (!alone).then(|| RUNNING.read().unwrap_or_else(PoisonError::into_inner));
        let _exclusive = alone.then(|| RUNNING.write().unwrap_or_else(PoisonError::into_inner));
        if watch::gpu_faulted() {
            return Ok(Completion::ignored_with("the GPU faulted in an earlier test"));
        }
        let started = Instant::now();
        let outcome = watch::test(&name, test);
        if started.elapsed() > SLOW {
            eprintln!("{name} took {:.0?}", started.elapsed());
        }
        let Err(error) = outcome else { return Ok(Completion::Completed) };
        if let Some(skipped) = error.downcast_ref::<Skipped>() {
            return Ok(Completion::ignored_with(skipped));
        }
        // At once and in full, so that it survives a run that is later cut short.
        eprintln!("---- {name} failed ----\n{error:#}");
        Err(format!("{error:#}").lines().take(2).collect::<Vec<_>>().join("\n").into())
    })
}
