//! The dual GEMM.

mod faults;
mod grouped;
mod nvfp4;
mod references;
mod shapes;

use ferrofuse_tests::dual_gemm::{GemmCase, Inputs};
use ferrofuse_tests::{Case, Outcome, Suite, Target, every};

pub fn register(suite: &mut Suite) {
    references::register(suite);
    shapes::register(suite);
    faults::register(suite);
    nvfp4::register(suite);
    grouped::register(suite);
}

/// The e2m1 code of 1.
const ONE: u8 = 2;
const SILU_OF_ONE: f32 = 0.7311;

/// Inputs in which only the first element of each row is not zero, and has the value of these e2m1 codes.
fn first_elements(case: &GemmCase, codes: [u8; 3]) -> Inputs {
    let mut inputs = case.inputs();
    for (operand, code) in inputs.operands.iter_mut().zip(codes) {
        operand.clear();
        operand.set_every(case.sizes[2], code);
    }
    inputs
}

/// Checks the case against its reference, and that every element of C is `value` to bf16's precision.
fn gives(target: &Target, case: &GemmCase, inputs: &Inputs, value: f32) -> Outcome {
    let c = case.check_with(target, inputs)?.to_f32();
    every(c.len(), &format!("elements of {case:?} are not {value}"), |i| {
        (c[i] - value).abs() <= value / 256.0
    })
}
