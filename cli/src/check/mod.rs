//! `ferrofuse check`: a small case of every kernel family, against its reference.

mod blackwell;
mod cases;
mod experts;
mod formats;
mod gemm;
mod helpers;
mod layer;
mod watchdog;

use std::time::Duration;

use ferrofuse::{Kernel, Plan, Stream};

use crate::backend::{self, ArchName, Backend};
use crate::failure::{Failure, Result};
use crate::job::{self, Job, Target, Verdict};
use crate::precompile;
use crate::text::{print_row, say};

const WIDTHS: [usize; 3] = [50, 6, 11];
/// A GPU runs each case in milliseconds, once its kernels are compiled.
const GPU_TIMEOUT: Duration = Duration::from_secs(60);

#[derive(clap::Args)]
pub struct Arguments {
    /// Where to run
    #[arg(long, default_value = "auto")]
    backend: Backend,
    /// Use these kernels, rather than the best for the device
    #[arg(long)]
    arch: Option<ArchName>,
    /// Give up on a case that runs this long, as one whose kernel hangs does [default: 60 on a GPU]
    #[arg(long, value_name = "SECONDS", value_parser = seconds)]
    timeout: Option<Duration>,
}

fn seconds(text: &str) -> std::result::Result<Duration, &'static str> {
    let duration = text.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    duration.filter(|duration| !duration.is_zero()).ok_or("it must be a positive number of seconds")
}

pub fn run(arguments: &Arguments) -> Result<()> {
    let device = backend::open(arguments.backend, arguments.arch, None)?;
    let (stream, mut jobs) = (device.stream()?, cases::jobs()?);
    jobs.extend(blackwell::jobs(&device)?);
    // The simulator finds a deadlock by itself.
    let limit = arguments.timeout.or((!device.is_simulator()).then_some(GPU_TIMEOUT));
    jobs.iter_mut().try_for_each(|(_, job)| job.settle(None))?;
    if !device.is_simulator() {
        let plans = jobs.iter().filter_map(|(_, job)| job.call(&Target::plan(&device)).ok());
        precompile::fill_cache(&device, plans.flat_map(|(plan, _)| plan.kernels()))?;
    }

    print_row(&["case", "result", "error/limit", "kernels"], &WIDTHS)?;
    let checks = [&helpers::CHECKS[..], &layer::CHECKS, &experts::CHECKS].concat();
    let outcomes = (jobs.iter().map(|(name, job)| (*name, check_job(name, &**job, &stream, limit))))
        .chain(checks.iter().map(|(name, check)| (*name, watchdog::within(limit, name, || check(&stream)))));
    let mut failed = 0;
    for (name, outcome) in outcomes {
        let (passed, share, kernels, reason) = match outcome {
            Ok((plan, verdict)) => {
                let kernels = Vec::from_iter(plan.kernels().map(Kernel::name)).join(" ");
                (
                    verdict.wrong == 0 && verdict.checked > 0,
                    format!("{:.2}", verdict.worst_share),
                    kernels,
                    verdict.worst,
                )
            }
            Err(why) => (false, "-".to_owned(), String::new(), why.to_string()),
        };
        print_row(&[name, if passed { "ok" } else { "FAILED" }, &share, &kernels], &WIDTHS)?;
        if !passed {
            say!("{name}: {reason}");
            failed += 1;
        }
    }
    let total = jobs.len() + checks.len();
    if failed > 0 {
        return Err(Failure::Other(format!("{failed} of {total} cases failed")));
    }
    Ok(print_row(&[format!("all {total} cases passed")], &[])?)
}

fn check_job(name: &str, job: &dyn Job, stream: &Stream, limit: Option<Duration>) -> Result<(Plan, Verdict)> {
    let (plan, results) = watchdog::within(limit, name, || job.call(&Target::run(stream)))?;
    Ok((plan, job::verify(job, &results)?))
}
