//! The dual GEMM and the linear layer.

mod chains;
mod faults;
mod formats;
mod gates;
mod grouped;
mod hopper;
mod invariance;
mod linear;
mod norm;
mod nvfp4;
mod references;
mod refusals;
mod shapes;
mod streaming;

use ferrofuse_tests::dual_gemm::{Factor, Form, GemmCase, Inputs, Types};
use ferrofuse_tests::{Case, Layout, Outcome, Random, Suite, Target, every};

pub fn register(suite: &mut Suite) {
    references::register(suite);
    shapes::register(suite);
    faults::register(suite);
    nvfp4::register(suite);
    formats::register(suite);
    grouped::register(suite);
    gates::register(suite);
    hopper::register(suite);
    linear::register(suite);
    norm::register(suite);
    streaming::register(suite);
    invariance::register(suite);
    chains::register(suite);
    refusals::register(suite);
}

/// The e2m1 code of 1.
const ONE: u8 = 2;
const SILU_OF_ONE: f32 = 0.7311;

/// A case in each form, with about `m` rows to a matrix or a group.
fn in_every_form(types: Types, [m, n, k]: [usize; 3]) -> [GemmCase; 4] {
    let with = |form| GemmCase { form, ..GemmCase::new(types, [m, n, k]) };
    let grouped = GemmCase::grouped(types, &[m, 0, m / 2 + 1], n, k);
    [with(Form::Plain), with(Form::Folded(2)), with(Form::Batched(2)), grouped]
}

/// Gives each case a seed of its own, and by that seed a layout and its kinds of scales and alphas.
fn varied(cases: impl IntoIterator<Item = GemmCase>) -> impl Iterator<Item = GemmCase> {
    cases.into_iter().zip(0..).map(|(case, seed)| {
        let mut random = Random::new(seed);
        let [alphas, globals] =
            [(); 2].map(|()| random.pick(&[Factor::Absent, Factor::Host, Factor::Device]));
        let layout = random.pick(&[Layout::Dense, Layout::Dense, Layout::Strided, Layout::Unaligned]);
        GemmCase { seed, alphas, globals, layout, divides: random.one_in(2), ..case }
    })
}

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
