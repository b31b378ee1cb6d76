//! `ferrofuse bench`.

mod attention;
mod cases;
mod data;
mod driver;
mod experts;
mod gemm;
mod model;
mod operand;
mod problem;
mod protocol;
mod server;
mod sweep;
mod timer;

use cases::Case;
use ferrofuse::Arch;
use protocol::Entrant;
use timer::Method;

use crate::backend::ArchName;
use crate::failure::{Result, refuse};

#[derive(clap::Args)]
pub struct Arguments {
    /// Only the cases whose "SET SHAPE" holds one of these comma-separated parts
    filter: Option<String>,
    /// Time model shapes drawn from this seed, in place of the fixed sets
    #[arg(long, value_name = "SEED")]
    sweep: Option<u64>,
    /// Time each case after a second of steady load, as a server meets it, and not after a rest
    #[arg(long)]
    steady: bool,
    /// Print JSON lines: set, shape, kernel, micros
    #[arg(long)]
    json: bool,
    /// Use these kernels; give it twice to time both side by side
    #[arg(long)]
    arch: Vec<ArchName>,
    /// Plan with FERROFUSE_TUNE set to this; repeat it to time several side by side
    #[cfg_attr(feature = "tuning", arg(long, value_name = "STRING"))]
    #[cfg_attr(not(feature = "tuning"), arg(skip))]
    tune: Vec<String>,
    /// Answer a driver's requests on standard input; not a stable interface
    #[arg(long, hide = true)]
    serve: bool,
}

/// One way to run every case.
struct Variant {
    arch: Option<ArchName>,
    tune: Option<String>,
}

impl Variant {
    fn label(&self) -> String {
        let tune = self.tune.as_deref().map(|tune| if tune.is_empty() { "untuned" } else { tune });
        let arch = self.arch.map(|arch| Arch::from(arch).to_string());
        Vec::from_iter(arch.as_deref().into_iter().chain(tune)).join(" ")
    }
}

/// All that a run times.
struct Lineup {
    cases: Vec<Case>,
    variants: Vec<Variant>,
    method: Method,
}

impl Lineup {
    fn new(arguments: &Arguments) -> Result<Self> {
        let mut cases = arguments.sweep.map_or_else(cases::fixed, sweep::cases);
        let mut sets: Vec<&str> = cases.iter().map(|case| case.set).collect();
        sets.dedup();
        let filter = arguments.filter.as_deref().unwrap_or_default();
        cases.retain(|case| case.matches(filter));
        if cases.is_empty() {
            refuse!("no case matches `{filter}`; the sets are {}", sets.join(", "));
        }
        let tunes = or_default(&arguments.tune);
        let variants = or_default(&arguments.arch)
            .into_iter()
            .flat_map(|arch| tunes.iter().map(move |tune| Variant { arch, tune: tune.clone() }));
        Ok(Self { cases, variants: variants.collect(), method: Method::new(arguments.steady) })
    }

    /// For each variant, the case's problem and then its baseline, if it has one.
    fn entrants(&self, case: usize) -> impl Iterator<Item = Entrant> + use<> {
        let sides = 1 + usize::from(self.cases[case].baseline.is_some());
        (0..self.variants.len()).flat_map(move |variant| {
            (0..sides).map(move |side| Entrant { case, variant, baseline: side == 1 })
        })
    }
}

/// Each of `choices`, or one `None` if there are none.
fn or_default<T: Clone>(choices: &[T]) -> Vec<Option<T>> {
    if choices.is_empty() { vec![None] } else { choices.iter().cloned().map(Some).collect() }
}

pub fn run(arguments: &Arguments) -> Result<()> {
    let lineup = Lineup::new(arguments)?;
    if arguments.serve { server::serve(&lineup) } else { driver::run(&lineup, arguments.json) }
}
