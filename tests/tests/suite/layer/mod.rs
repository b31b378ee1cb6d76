//! The small operations of a decoder layer.

mod caches;
mod heads;
mod lookup;
mod norm;
mod qkv;
mod references;
mod refusals;
mod sample;
mod step;

use anyhow::ensure;
use ferrofuse::Fault;
use ferrofuse_tests::{Case, Loaded, Outcome, Suite, Target};

pub fn register(suite: &mut Suite) {
    references::register(suite);
    refusals::register(suite);
    norm::register(suite);
    heads::register(suite);
    caches::register(suite);
    qkv::register(suite);
    lookup::register(suite);
    sample::register(suite);
    step::register(suite);
}

/// Indices that are outside a table of `count` entries, and are not padding.
pub fn bad_indices(count: usize) -> [i32; 4] {
    [count as i32, -2, i32::MAX, i32::MIN]
}

/// The bad indices in `inputs` are reported as `faults` and as nothing else. Their tokens touch nothing and all others
/// get their results, with or without a status word.
pub fn skips_and_reports<C: Case>(
    target: &Target,
    case: &C,
    inputs: &C::Inputs,
    faults: &[Fault],
) -> Outcome {
    case.watched(target, || {
        let mut loaded = Loaded::new(case, target, inputs)?;
        loaded.launch()?;
        let (outputs, found) = loaded.finish_with_faults()?;
        ensure!(found.iter().eq(faults.iter().copied()), "the status word holds {found:?}, not {faults:?}");
        case.verify(inputs, &outputs)?;
        loaded.upload(inputs)?;
        loaded.launch_bare()?;
        C::same_bits(&loaded.finish()?, &outputs)
    })
}
