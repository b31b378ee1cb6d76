//! The real kernels give the same bits however warps interleave and whenever their copies complete.

use ferrofuse::{Device, SimulatorOptions};
use ferrofuse_tests::attention::AttentionCase;
use ferrofuse_tests::dual_gemm::GemmCase;
use ferrofuse_tests::{Case, Outcome, SIMULATED_PATHS, Suite, Target, check_all, name};

const CASES: u64 = 16;
const MOST_WORK: usize = 8_000_000;

pub fn register(suite: &mut Suite) {
    for (path, card, arch) in SIMULATED_PATHS {
        let test = move |check: fn(u64, &[Target; 2]) -> Outcome| {
            check_all(0..CASES, |seed| {
                let options = SimulatorOptions::new().card(card).sm_count(2 + seed as usize % 5);
                let target = |options| {
                    Device::simulator(options).with_arch(arch).map(|device| Target {
                        device,
                        arch,
                        card: Some(card),
                    })
                };
                check(seed, &[target(options.clone())?, target(options.seed(seed))?])
            })
        };
        suite.once(&format!("{}::{path}", name!(dual_gemm)), move || {
            test(|seed, targets| agree(&GemmCase::draw(seed, MOST_WORK), targets))
        });
        suite.once(&format!("{}::{path}", name!(attention)), move || {
            test(|seed, targets| agree(&AttentionCase::draw(seed, MOST_WORK), targets))
        });
    }
}

fn agree<C: Case>(case: &C, [latest, random]: &[Target; 2]) -> Outcome {
    C::same_bits(&case.check(latest)?, &case.check(random)?)
}
