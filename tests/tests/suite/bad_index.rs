//! What every operation owes a caller whose indices on the device are bad.

use anyhow::ensure;
use ferrofuse::Fault;
use ferrofuse_tests::{Case, Loaded, Outcome, Target};

/// The call returns with its guards whole, with or without a status word, and the word names `fault`.
pub fn is_reported<C: Case>(target: &Target, case: &C, inputs: &C::Inputs, fault: Fault) -> Outcome {
    case.watched(target, || {
        let mut loaded = Loaded::new(case, target, inputs)?;
        loaded.launch()?;
        let (_, faults) = loaded.finish_with_faults()?;
        ensure!(faults.contains(fault), "the status word holds {faults:?}, without {fault:?}");
        loaded.launch_bare()?;
        loaded.finish().map(drop)
    })
}
