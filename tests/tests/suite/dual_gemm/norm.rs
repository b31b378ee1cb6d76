//! An RMSNorm ahead of either GEMM, which is folded into the kernel for few rows and launched first for many.

use ferrofuse::DType::{self, Bf16, F16, F32, Nvfp4};
use ferrofuse_tests::dual_gemm::{Epilogue, GemmCase, Norm, Types};
use ferrofuse_tests::{Case, FLOAT_TYPES, Loaded, Outcome, Suite, Target};
use ferrofuse_tests::{check_all, check_cases, every, passes, register};
use itertools::iproduct;

use super::{gives, in_every_form, varied};

pub fn register(suite: &mut Suite) {
    register!(suite.each_path: known_value, row_counts, every_form, any_k, extreme_rows, a_nan_stays_in_its_row);
}

const TYPES: [Types; 4] = [(Bf16, Bf16, Bf16), (F16, F16, F16), (Bf16, Nvfp4, Bf16), (F16, Nvfp4, F16)];

/// A norm as a checkpoint has it, with a weight of A's type.
fn usual(dtype: DType) -> Option<Norm> {
    Some(Norm { dtype, eps: 1e-6, offset: 0.0 })
}

/// Every element is 3, so with an eps of 7 a row becomes 3/4 times `offset + weight`, which is 2.
fn known_value(target: &Target) -> Outcome {
    check_all(iproduct!([F16, Bf16], [1, 70], FLOAT_TYPES, [0.0, 1.0, 1.5]), |(a, m, dtype, offset)| {
        let norm = Some(Norm { dtype, eps: 7.0, offset });
        let case = GemmCase { norm, ..GemmCase::new((a, a, F32), [m, 8, 64]).linear() };
        let mut inputs = case.inputs();
        inputs.operands[0].values.fill(3.0);
        inputs.operands[1].values.fill(1.0);
        inputs.norm_weight.fill(2.0 - offset);
        gives(target, &case, &inputs, 96.0)
    })
}

fn row_counts(target: &Target) -> Outcome {
    let counts: &[usize] = target.scaled(&[1, 2, 8, 9, 16, 17, 32, 33, 64, 200, 2048], &[1, 9, 32, 33, 130]);
    let [n, k] = target.scaled([1032, 2112], [24, 320]);
    let cases = iproduct!(TYPES, counts, 0..2).zip(0..).map(|((types, &m, _), seed)| {
        GemmCase { seed, ..GemmCase::new(types, [m, n, k]) }.with_epilogue(Epilogue::Normalised)
    });
    check_cases(target, cases)
}

fn every_form(target: &Target) -> Outcome {
    let cases = iproduct!(TYPES, [3, 40]).flat_map(|(types, m)| in_every_form(types, [m, 23, 64]));
    check_cases(target, varied(cases).map(|case| case.with_epilogue(Epilogue::Normalised)))
}

/// The mean is over K itself, not over K rounded up to a tile, and over all of it when K is split.
fn any_k(target: &Target) -> Outcome {
    let lengths = [1, 7, 8, 72, 192, 333, 1032, target.scaled(28_672, 4096)];
    let cases = iproduct!([F16, Bf16], [1, 20, 40], lengths).zip(0..).map(|((a, m, k), seed)| {
        GemmCase { seed, ..GemmCase::new((a, a, a), [m, 16, k]) }.with_epilogue(Epilogue::Normalised)
    });
    check_cases(target, cases)
}

/// A row of zeros, and rows whose squares are far outside f16's range on either side. The large ones pass it
/// when they are merely weighted.
fn extreme_rows(target: &Target) -> Outcome {
    check_all(iproduct!([F16, Bf16], [4, 70]), |(a, m)| {
        let case = GemmCase { norm: usual(a), ..GemmCase::new((a, a, F32), [m, 16, 256]).linear() };
        let mut inputs = case.inputs();
        for (row, size) in inputs.operands[0].values.chunks_mut(256).zip([0.0, 1e-3, 6e4]) {
            row.iter_mut().for_each(|x| *x = size * x.signum());
        }
        case.check_with(target, &inputs).map(drop)
    })
}

fn a_nan_stays_in_its_row(target: &Target) -> Outcome {
    check_all(iproduct!(TYPES, [5, 70]), |(types, m)| {
        let case = GemmCase { norm: usual(types.0), ..GemmCase::new(types, [m, 16, 128]) };
        let mut inputs = case.inputs();
        inputs.operands[0].values[3 * 128 + 127] = f32::NAN;
        case.watched(target, || {
            let c = Loaded::new(&case, target, &inputs)?.run()?;
            every(m * 16, "elements are NaN outside row 3, or not inside it", |index| {
                c.get(index).is_nan() == (index / 16 == 3)
            })?;
            passes("c", &case.expected(&inputs, usize::MAX)?.compare(c.values())?)
        })
    })
}
