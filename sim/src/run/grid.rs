//! Shares a grid's clusters among the CPU's threads, and gathers what they find.

use std::io::Write;
use std::panic::resume_unwind;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{LazyLock, Mutex};
use std::thread;
use std::time::{Duration, Instant};

use super::cluster::{Cluster, Tally};
use super::log::Log;
use super::{banks, limits};
use crate::global::Memory;
use crate::program::Program;
use crate::races::{Access, Signals, Waits};
use crate::{Error, Launch, Options, Outcome, Progress, Report, lock};

const PROGRESS_INTERVAL: Duration = Duration::from_millis(100);

/// What all the clusters of a launch share.
pub struct Grid<'a> {
    pub program: &'a Program,
    pub launch: Launch<'a>,
    pub options: &'a Options,
    pub memory: &'a Memory,
    pub signals: Mutex<Signals>,
    /// Clusters start in order, so one that waits for a lower one waits for something that is running.
    next: AtomicU64,
    /// The number of clusters, or the lowest with a fault. Those from here on need not run.
    end: AtomicU64,
    blocks_done: AtomicU64,
    flops: AtomicU64,
    began: Instant,
    last_progress: Mutex<Instant>,
}

/// What a launch did in global memory, if races are looked for.
pub struct Trace {
    /// By block, and within one in the order of their first repetitions.
    pub accesses: Vec<Access>,
    pub signals: Signals,
    pub waits: Waits,
    /// Blocks in a cluster.
    pub cluster: u32,
}

pub fn launch(
    program: &Program,
    launch: &Launch<'_>,
    options: &Options,
    memory: &Memory,
) -> Result<(Outcome, Trace), Error> {
    let mut launch = *launch;
    if let (1, Some([required, ..])) = (launch.cluster, program.header.required_cluster) {
        launch.cluster = required;
    }
    limits::check(&program.header, &launch, options)?;
    let ([next, end, blocks_done, flops], began) = (Default::default(), Instant::now());
    let grid = Grid {
        program,
        launch,
        options,
        memory,
        signals: Mutex::default(),
        next,
        end,
        blocks_done,
        flops,
        began,
        last_progress: began.into(),
    };
    let clusters = grid.blocks() / u64::from(launch.cluster);
    grid.end.store(clusters, Relaxed);

    let (tallies, logs, faults): (Vec<_>, Vec<_>, Vec<_>) =
        on_cores(clusters, || grid.work()).into_iter().collect();
    grid.report_progress();

    let fault = faults.into_iter().flatten().min_by_key(|&(index, _)| index);
    let trace = grid.trace(logs);
    let outcome = outcome(program, tallies, grid.end.into_inner());
    // A closed standard output is no reason to fail a launch.
    if !outcome.printed.is_empty() {
        _ = std::io::stdout().write_all(outcome.printed.as_bytes());
    }
    fault.map_or(Ok((outcome, trace)), |(_, report)| Err(Error::Fault(report)))
}

/// Runs `work` here and on further threads, up to `most` in all and one for each core.
///
/// The threads are the launch's own. A caller in a work-stealing pool would take up other jobs while it waited for
/// that pool, and deadlock on any lock that it holds around the launch.
fn on_cores<T: Send>(most: u64, work: impl Fn() -> T + Sync) -> Vec<T> {
    static CORES: LazyLock<usize> = LazyLock::new(|| thread::available_parallelism().map_or(1, usize::from));
    thread::scope(|scope| {
        let start = |_| thread::Builder::new().spawn_scoped(scope, &work).ok();
        let others: Vec<_> = (1..most.min(*CORES as u64)).map_while(start).collect();
        let mut results = vec![work()];
        results.extend(
            others.into_iter().map(|other| other.join().unwrap_or_else(|panic| resume_unwind(panic))),
        );
        results
    })
}

/// Sums the workers' tallies, with what clusters up to `last` printed.
fn outcome(program: &Program, tallies: Vec<Tally>, last: u64) -> Outcome {
    let sum = tallies.into_iter().reduce(|mut sum, tally| {
        sum.instructions += tally.instructions;
        sum.printed.extend(tally.printed);
        sum.passes.iter_mut().zip(tally.passes).for_each(|(sum, passes)| sum.add(passes));
        sum
    });
    let Tally { instructions, mut printed, passes, .. } = sum.unwrap_or_default();
    printed.sort_by_key(|&(cluster, _)| cluster);
    let printed = printed.into_iter().filter(|&(cluster, _)| cluster <= last).map(|(_, text)| text).collect();
    Outcome { instructions, printed, bank_conflicts: banks::by_line(program, &passes) }
}

impl Grid<'_> {
    fn blocks(&self) -> u64 {
        self.launch.grid.into_iter().map(u64::from).product()
    }

    pub fn threads_per_block(&self) -> usize {
        self.launch.block.into_iter().product::<u32>() as usize
    }

    pub fn warps_per_block(&self) -> usize {
        self.threads_per_block().div_ceil(32)
    }

    /// What ptxas gives each thread of a kernel that uses `setmaxnreg`: all that its launch bounds allow.
    pub fn registers_per_thread(&self) -> u32 {
        let header = &self.program.header;
        let threads =
            header.max_threads.unwrap_or(self.threads_per_block() as u32).min(1024).next_multiple_of(128);
        (65_536 / threads / header.min_blocks_per_sm.unwrap_or(1).max(1)).min(256) & !7
    }

    /// Runs clusters until none is left, or one has a fault.
    fn work(&self) -> (Tally, Log, Option<(u64, Box<Report>)>) {
        let mut cluster = Cluster::new(self);
        loop {
            let index = self.next.fetch_add(1, Relaxed);
            if !self.keep_going(index, &mut cluster.tally) {
                return (cluster.tally, cluster.log, None);
            }
            if let Err(report) = cluster.run(index) {
                self.end.fetch_min(index, Relaxed);
                return (cluster.tally, cluster.log, Some((index, report)));
            }
            self.blocks_done.fetch_add(self.launch.cluster.into(), Relaxed);
        }
    }

    /// Joins the workers' logs, in an order that does not depend on which worker ran which cluster.
    fn trace(&self, logs: Vec<Log>) -> Trace {
        let waits = Waits {
            before_end: logs.iter().any(|log| log.waits.before_end),
            before_trigger: logs.iter().any(|log| log.waits.before_trigger),
        };
        let mut accesses: Vec<_> = logs.into_iter().flat_map(|log| log.accesses).collect();
        accesses.sort_by_key(|access| access.origin.block);
        Trace {
            accesses,
            signals: std::mem::take(&mut lock(&self.signals)),
            waits,
            cluster: self.launch.cluster,
        }
    }

    /// Takes note of a cluster's progress, and says whether it is still wanted.
    pub fn keep_going(&self, index: u64, tally: &mut Tally) -> bool {
        self.flops.fetch_add(std::mem::take(&mut tally.flops), Relaxed);
        if self.options.progress.is_some()
            && let Ok(mut last) = self.last_progress.try_lock()
            && last.elapsed() >= PROGRESS_INTERVAL
        {
            *last = Instant::now();
            self.report_progress();
        }
        index < self.end.load(Relaxed)
    }

    fn report_progress(&self) {
        if let Some(callback) = &self.options.progress {
            (callback.0)(Progress {
                kernel: &self.program.header.name,
                blocks_done: self.blocks_done.load(Relaxed),
                blocks: self.blocks(),
                tensor_flops: self.flops.load(Relaxed),
                elapsed: self.began.elapsed(),
            });
        }
    }
}
