//! `ferrofuse check`: a small case of every kernel family, against its reference.

mod cases;
mod experts;
mod formats;
mod gemm;
mod helpers;
mod layer;

use ferrofuse::{Kernel, Plan, Stream};

use crate::backend::{self, ArchName, Backend};
use crate::failure::{Failure, Result};
use crate::job::{self, Job, Target, Verdict};
use crate::precompile;
use crate::text::{print_row, say};

const WIDTHS: [usize; 3] = [50, 6, 11];

#[derive(clap::Args)]
pub struct Arguments {
    /// Where to run
    #[arg(long, default_value = "auto")]
    backend: Backend,
    /// Use these kernels, rather than the best for the device
    #[arg(long)]
    arch: Option<ArchName>,
}

pub fn run(arguments: &Arguments) -> Result<()> {
    let device = backend::open(arguments.backend, arguments.arch, None)?;
    let (stream, mut jobs) = (device.stream()?, cases::jobs()?);
    jobs.iter_mut().try_for_each(|(_, job)| job.settle(None))?;
    if !device.is_simulator() {
        let plans = jobs.iter().filter_map(|(_, job)| job.call(&Target::plan(&device)).ok());
        precompile::fill_cache(&device, plans.flat_map(|(plan, _)| plan.kernels()))?;
    }

    print_row(&["case", "result", "error/limit", "kernels"], &WIDTHS)?;
    let checks = [&helpers::CHECKS[..], &layer::CHECKS, &experts::CHECKS].concat();
    let outcomes = (jobs.iter().map(|(name, job)| (*name, check_job(&**job, &stream))))
        .chain(checks.iter().map(|(name, check)| (*name, check(&stream))));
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

fn check_job(job: &dyn Job, stream: &Stream) -> Result<(Plan, Verdict)> {
    let (plan, results) = job.call(&Target::run(stream))?;
    Ok((plan, job::verify(job, &results)?))
}
