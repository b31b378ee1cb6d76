//! `bench` as users see it: asks a server for the bursts of each case, and prints the medians.

use std::ffi::OsString;
use std::io::{self, BufRead, BufReader, Write};
use std::process::{Child, ChildStdout, Command, Stdio};

use serde_json::json;

use super::cases::Case;
use super::protocol::{Entrant, Memory, Reply, Request};
use super::{Lineup, Variant};
use crate::failure::{Failure, Result};
use crate::text::{print_row, say};

const WIDTHS: [usize; 5] = [19, 34, 8, 8, 6];

/// This executable with the same arguments, and `--serve`.
struct Server {
    process: Child,
    replies: io::Lines<BufReader<ChildStdout>>,
}

impl Server {
    fn start() -> Result<Self> {
        let mut arguments: Vec<OsString> = std::env::args_os().skip(1).collect();
        arguments.insert(1, "--serve".into());
        let mut command = Command::new(std::env::current_exe()?);
        let mut process = command.args(arguments).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
        let mut replies = BufReader::new(process.stdout.take().expect("it is piped")).lines();
        // The list of cases, which this side knows already.
        replies.next();
        Ok(Self { process, replies })
    }

    fn ask(&mut self, request: &Request) -> Reply {
        let requests = self.process.stdin.as_mut().expect("it is piped");
        let line = writeln!(requests, "{}", json!(request)).ok().and_then(|()| self.replies.next()?.ok());
        line.and_then(|line| serde_json::from_str(&line).ok())
            .unwrap_or_else(|| Reply::Failed { message: "the timing process ended".to_owned(), fatal: true })
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        // Waiting closes its input first, which ends it. Its status adds nothing to its replies.
        let _ = self.process.wait();
    }
}

/// What an entrant's bursts have given so far.
#[derive(Default)]
struct Tally {
    kernel: String,
    micros: Vec<f64>,
    memory: Option<Memory>,
    error: Option<String>,
    /// Why the case was not run on this GPU.
    skipped: Option<String>,
}

impl Tally {
    fn is_running(&self) -> bool {
        self.error.is_none() && self.skipped.is_none()
    }

    fn median(&self) -> Option<f64> {
        let mut sorted = self.micros.clone();
        sorted.sort_by(f64::total_cmp);
        let count = sorted.len();
        self.is_running().then(|| (sorted[(count - 1) / 2] + sorted[count / 2]) / 2.0)
    }
}

pub fn run(lineup: &Lineup, as_json: bool) -> Result<()> {
    let mut server = Server::start()?;
    match server.ask(&Request::Precompile) {
        Reply::Failed { message, .. } => return Err(Failure::Other(message)),
        Reply::Ready { device } => say!("backend: cuda ({device})"),
        Reply::Timed { .. } | Reply::Skipped { .. } => unreachable!("nothing was timed"),
    }
    if !as_json {
        print_row(&["set", "shape", "us", "TFLOP/s", "TB/s", "kernel"], &WIDTHS)?;
    }
    let mut failures = 0;
    for (index, case) in lineup.cases.iter().enumerate() {
        let mut tallies: Vec<(Entrant, Tally)> =
            lineup.entrants(index).map(|it| (it, Tally::default())).collect();
        for round in 0..lineup.method.rounds {
            let mut order: Vec<_> = tallies.iter_mut().filter(|(_, tally)| tally.is_running()).collect();
            if round % 2 == 1 {
                order.reverse();
            }
            order.into_iter().try_for_each(|(entrant, tally)| run_burst(&mut server, *entrant, tally))?;
        }
        failures += tallies.iter().filter(|(_, tally)| tally.error.is_some()).count();
        for (variant, tallies) in
            lineup.variants.iter().zip(tallies.chunk_by(|a, b| a.0.variant == b.0.variant))
        {
            let print = if as_json { print_json } else { print_text };
            print(case, variant, &tallies[0].1, tallies.get(1).map(|(_, baseline)| baseline))?;
        }
    }
    if failures > 0 { Err(Failure::Other(format!("{failures} of the measurements failed"))) } else { Ok(()) }
}

fn run_burst(server: &mut Server, entrant: Entrant, tally: &mut Tally) -> Result<()> {
    match server.ask(&Request::Burst(entrant)) {
        Reply::Timed { kernel, micros, memory } => {
            (tally.kernel, tally.memory) = (kernel, tally.memory.or(memory));
            tally.micros.extend(micros);
        }
        Reply::Skipped { message } => tally.skipped = Some(message),
        Reply::Failed { message, fatal } => {
            tally.error = Some(message);
            if fatal {
                server.process.wait()?;
                *server = Server::start()?;
            }
        }
        Reply::Ready { .. } => unreachable!("a burst was asked for"),
    }
    Ok(())
}

fn print_text(case: &Case, variant: &Variant, ours: &Tally, baseline: Option<&Tally>) -> io::Result<()> {
    let mut notes =
        Vec::from_iter(Some(variant.label()).filter(|it| !it.is_empty()).map(|it| format!("[{it}]")));
    notes.push(match (&ours.error, &ours.skipped) {
        (Some(why), _) => format!("FAILED: {why}"),
        (None, Some(why)) => format!("skipped: {why}"),
        (None, None) => ours.kernel.clone(),
    });
    notes.extend(ours.memory.map(|Memory { in_use, needed }| {
        let (gb, percent) = (in_use as f64 / 1e9, 100.0 * in_use as f64 / needed as f64);
        format!("({gb:.2} GB in use, {percent:.1}% of weights, cache and activations)")
    }));
    if let Some(((name, _), baseline)) = case.baseline.as_ref().zip(baseline) {
        notes.extend(baseline.error.as_ref().map(|why| format!("({name} FAILED: {why})")));
        let both = ours.median().zip(baseline.median());
        notes.extend(both.map(|(ours, theirs)| format!("({:.2}x the time of {name})", ours / theirs)));
    }
    let [micros, tflops, tbps] = ours.median().map_or(["-"; 3].map(str::to_owned), |micros| {
        let (tflops, tbps) = (case.problem.flops() / micros / 1e6, case.problem.bytes() / micros / 1e6);
        [format!("{micros:.1}"), format!("{tflops:.1}"), format!("{tbps:.2}")]
    });
    print_row(&[case.set, &case.shape, &micros, &tflops, &tbps, &notes.join(" ")], &WIDTHS)
}

fn print_json(case: &Case, variant: &Variant, ours: &Tally, baseline: Option<&Tally>) -> io::Result<()> {
    let mut line =
        json!({"set": case.set, "shape": case.shape, "kernel": ours.kernel, "micros": ours.median()});
    if !variant.label().is_empty() {
        line["variant"] = json!(variant.label());
    }
    if let Some(((name, _), baseline)) = case.baseline.as_ref().zip(baseline) {
        line["baseline"] = json!(name);
        line["baseline_micros"] = json!(baseline.median());
    }
    if let Some(memory) = ours.memory {
        line["memory"] = json!(memory);
    }
    if let Some(why) = &ours.skipped {
        line["skipped"] = json!(why);
    }
    if let Some(why) = ours.error.as_ref().or(baseline.and_then(|baseline| baseline.error.as_ref())) {
        line["error"] = json!(why);
    }
    writeln!(io::stdout(), "{line}")
}
