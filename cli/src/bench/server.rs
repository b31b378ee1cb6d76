//! `bench --serve`: the process that holds the GPU, and times one burst for each request.

use std::collections::hash_map::Entry;
use std::collections::{HashMap, HashSet};
use std::io::{self, Write};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use ferrofuse::{Buffer, Device, Graph, Kernel, Plan, Stream};
use serde_json::{Value, json};

use super::cases::Case;
use super::data::{Action, Data, Kind, Prepared, Probe, Timed};
use super::problem::{Pass, Problem};
use super::protocol::{Entrant, Reply, Request};
use super::timer::{self, Timer};
use super::{Lineup, Variant};
use crate::failure::{Failure, Result, refuse};
use crate::{backend, precompile};

pub fn serve(lineup: &Lineup) -> Result<()> {
    let labels: Vec<String> = lineup.variants.iter().map(|variant| variant.label()).collect();
    let cases: Vec<Value> = lineup.cases.iter().map(describe).collect();
    writeln!(io::stdout(), "{}", json!({"method": lineup.method, "variants": labels, "cases": cases}))?;

    let mut server = Server::new(lineup);
    for line in io::stdin().lines() {
        let request =
            serde_json::from_str(&line?).map_err(|why| Failure::BadInput(format!("bad request: {why}")))?;
        let reply = match &mut server {
            Ok(server) => server.answer(request),
            Err(why) => Reply::Failed { message: why.to_string(), fatal: true },
        };
        send(&reply)?;
    }
    Ok(())
}

fn describe(Case { set, shape, problem, baseline }: &Case) -> Value {
    json!({
        "set": set,
        "shape": shape,
        "problem": problem,
        "flops": problem.flops(),
        "bytes": problem.bytes(),
        "launches": timer::launches(problem),
        "baseline": baseline.as_ref().map(|(name, _)| name),
    })
}

fn send(reply: &Reply) -> io::Result<()> {
    let sent = writeln!(io::stdout(), "{}", json!(reply));
    if matches!(reply, Reply::Failed { fatal: true, .. }) {
        // SAFETY: `_exit` has no preconditions. The driver's exit handlers would wait for a hung kernel.
        unsafe { libc::_exit(1) };
    }
    sent
}

/// A model's burst may take this many times as long as a call's, since it also makes the weights and compiles the
/// kernels.
const MODEL_PATIENCE: u64 = 24;

/// Runs `work`, and ends the process with a fatal reply if it takes more than `patience` times the timeout.
fn watched<T>(kernel: &str, patience: u64, work: impl FnOnce() -> T) -> T {
    let seconds = std::env::var("FERROFUSE_TIMEOUT").ok().and_then(|text| text.parse().ok()).unwrap_or(5);
    let seconds = patience.saturating_mul(seconds);
    let (working, finished) = mpsc::channel::<()>();
    std::thread::scope(|scope| {
        scope.spawn(move || {
            if finished.recv_timeout(Duration::from_secs(seconds)) == Err(RecvTimeoutError::Timeout) {
                let message = format!("{kernel}: no result after {seconds} s (see FERROFUSE_TIMEOUT)");
                let _ = send(&Reply::Failed { message, fatal: true });
            }
        });
        let _working = working;
        work()
    })
}

/// The kernels that a plan launches, and the numbers that they do not show.
fn summary(plan: &Plan) -> String {
    let names: Vec<&str> = plan.kernels().map(Kernel::name).collect();
    let splits = if plan.splits() > 1 { format!(" ({} splits)", plan.splits()) } else { String::new() };
    names.join("+") + &splits
}

struct Server<'a> {
    lineup: &'a Lineup,
    /// One for each variant.
    streams: Vec<Stream>,
    data: Data,
    timer: Timer,
    /// The latest case's graphs, with their kernels' names.
    graphs: HashMap<Entrant, (Graph, String)>,
    /// The latest case's expected samples: its problem's, and its baseline's.
    probes: HashMap<bool, Vec<Probe>>,
    /// The whole models whose results have been checked.
    cross_checked: HashSet<Entrant>,
}

impl Lineup {
    fn problem(&self, entrant: Entrant) -> Result<&Problem> {
        let case = self.cases.get(entrant.case).filter(|_| entrant.variant < self.variants.len());
        match case.map(|case| (&case.problem, &case.baseline, entrant.baseline)) {
            Some((problem, _, false) | (_, Some((_, problem)), true)) => Ok(problem),
            _ => refuse!("there is no {entrant:?}"),
        }
    }
}

impl<'a> Server<'a> {
    fn new(lineup: &'a Lineup) -> Result<Self> {
        let device = Device::cuda(0)?;
        let stream_for = |variant: &Variant| Ok(backend::with_arch(&device, variant.arch)?.stream()?);
        let streams = lineup.variants.iter().map(stream_for).collect::<Result<Vec<Stream>>>()?;
        let problems = lineup.cases.iter().flat_map(|case| {
            std::iter::once(&case.problem).chain(case.baseline.iter().map(|(_, problem)| problem))
        });
        let (data, timer) = (Data::new(&streams[0], problems)?, Timer::new(&streams[0], lineup.method)?);
        let (graphs, probes, cross_checked) = Default::default();
        Ok(Self { lineup, streams, data, timer, graphs, probes, cross_checked })
    }

    fn answer(&mut self, request: Request) -> Reply {
        let reply = match request {
            Request::Precompile => self.precompile(),
            Request::Burst(entrant) => self.burst(entrant),
        };
        // A fault in a kernel spoils the context for good.
        reply.unwrap_or_else(|why| Reply::Failed {
            message: why.to_string(),
            fatal: self.streams[0].synchronize().is_err(),
        })
    }

    fn precompile(&mut self) -> Result<Reply> {
        let lineup = self.lineup;
        let entrants = (0..lineup.cases.len()).flat_map(|case| lineup.entrants(case));
        // An entrant that cannot be planned or loaded says so at its first burst. A model loads its own kernels.
        let plan = |entrant| match lineup.problem(entrant).ok()?.kind() {
            Kind::Call(problem) => Some(self.plan(entrant, problem).ok()?.0),
            Kind::Model(_) => None,
        };
        let plans: Vec<Plan> = entrants.filter_map(plan).collect();
        let device = self.streams[0].device();
        precompile::fill_cache(device, plans.iter().flat_map(Plan::kernels))?;
        Ok(Reply::Ready { device: device.name().to_owned() })
    }

    /// Puts the entrant's tuning in force.
    fn tune(&self, entrant: Entrant) {
        if let Some(tune) = &self.lineup.variants[entrant.variant].tune {
            // SAFETY: Rust's own readers take a lock, and the driver reads its settings when it starts or
            // compiles, which it does only on this thread.
            unsafe { std::env::set_var("FERROFUSE_TUNE", tune) };
        }
    }

    /// Also leaves the entrant's tuning in force.
    fn plan(&mut self, entrant: Entrant, problem: &dyn Timed) -> Result<(Plan, Prepared)> {
        self.tune(entrant);
        let stream = &self.streams[entrant.variant];
        let prepared = problem.prepare(stream, &self.data.inputs)?;
        Ok((problem.call(stream, &mut self.data, &prepared, Action::Plan)?, prepared))
    }

    fn prepare(&mut self, entrant: Entrant, problem: &dyn Timed) -> Result<(Graph, String)> {
        let (plan, prepared) = self.plan(entrant, problem)?;
        let stream = &self.streams[entrant.variant];
        plan.kernels().try_for_each(|kernel| ferrofuse::testing::load(stream.device(), kernel))?;
        let mut workspace = Buffer::uninit(stream.device(), &[plan.workspace_bytes()])?;
        let run =
            || problem.call(stream, &mut self.data, &prepared, Action::Run(workspace.view_mut())).map(drop);
        let kernel = summary(&plan);
        let graph = watched(&kernel, 1, || timer::capture(stream, run));
        Ok((graph.map_err(|why| Failure::Other(format!("{kernel}: {why}")))?, kernel))
    }

    fn burst(&mut self, entrant: Entrant) -> Result<Reply> {
        let problem = self.lineup.problem(entrant)?;
        if !self.graphs.keys().any(|earlier| earlier.case == entrant.case) {
            self.graphs.clear();
            self.probes.clear();
        }
        // A baseline is launched as often as the problem that it stands beside.
        let launches = timer::launches(&self.lineup.cases[entrant.case].problem);
        match problem.kind() {
            Kind::Call(problem) => self.burst_of_calls(entrant, problem, launches),
            Kind::Model(pass) => self.burst_of_passes(entrant, pass, launches),
        }
    }

    fn burst_of_passes(&mut self, entrant: Entrant, pass: &Pass, launches: usize) -> Result<Reply> {
        let stream = &self.streams[entrant.variant];
        let (needed, total) = (pass.bytes_needed()?, stream.device().memory()?.total);
        // The tenth that is left is for the context, the benchmark's own data and the workspaces.
        if needed > total / 10 * 9 {
            let [needed, total] = [needed, total].map(|bytes| bytes as f64 / 1e9);
            return Ok(Reply::Skipped {
                message: format!("it needs {needed:.1} of the GPU's {total:.1} GB"),
            });
        }
        self.tune(entrant);
        let (kernel, is_first) = ("the decoder", self.cross_checked.insert(entrant));
        let time = |graph: &Graph| self.timer.burst(stream, graph, launches);
        let (micros, memory) =
            watched(kernel, MODEL_PATIENCE, || pass.measure(stream, &self.data.inputs, is_first, time))?;
        Ok(Reply::Timed { kernel: kernel.to_owned(), micros, memory: Some(memory) })
    }

    fn burst_of_calls(&mut self, entrant: Entrant, problem: &dyn Timed, launches: usize) -> Result<Reply> {
        if let Entry::Vacant(slot) = self.probes.entry(entrant.baseline) {
            slot.insert(self.data.probes(problem)?);
        }
        if !self.graphs.contains_key(&entrant) {
            let prepared = self.prepare(entrant, problem)?;
            self.graphs.insert(entrant, prepared);
        }
        let ((graph, kernel), stream) = (&self.graphs[&entrant], &self.streams[entrant.variant]);
        let checked_burst = || -> Result<Vec<f64>> {
            self.data.poison(stream, problem)?;
            let micros = self.timer.burst(stream, graph, launches)?;
            self.data.check(stream, &self.probes[&entrant.baseline])?;
            Ok(micros)
        };
        let micros =
            watched(kernel, 1, checked_burst).map_err(|why| Failure::Other(format!("{kernel}: {why}")))?;
        Ok(Reply::Timed { kernel: kernel.clone(), micros, memory: None })
    }
}
