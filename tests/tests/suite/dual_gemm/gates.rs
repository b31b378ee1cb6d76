//! The dual GEMM's activations, limit and biases, and gate and up in one tensor.

use ferrofuse::Activation::{self, GeluTanh, GptOss, Silu};
use ferrofuse::DType::{Bf16, F32, Nvfp4};
use ferrofuse_tests::dual_gemm::{ACTIVATIONS, Bias, Epilogue, Factor, GemmCase, KINDS, Packing};
use ferrofuse_tests::{Case, FLOAT_TYPES, Loaded, Outcome, Suite, Target};
use ferrofuse_tests::{check_all, check_cases, every, passes, register};
use itertools::iproduct;

use super::{ONE, first_elements, gives, in_every_form, varied};

pub fn register(suite: &mut Suite) {
    register!(suite.each_path:
        known_values, activations_and_limits, biases, one_tensor, one_tensor_of_blocked_scales, split_k,
        a_limit_keeps_nan);
}

/// The gate is 1 and up is 4, before the biases of 1 and -1.
fn known_values(target: &Target) -> Outcome {
    let results: [(Activation, Option<f32>, f32); 5] = [
        (Silu, None, 5.2848),
        (GeluTanh, None, 5.8638),
        (GptOss, None, 7.7426),
        (Silu, Some(1.0), 0.7311),
        (GptOss, Some(1.0), 1.6916),
    ];
    check_all(iproduct!(KINDS, results), |(types, (activation, limit, value))| {
        let biases = [Some(Bias::Shared(F32)); 2];
        let case = GemmCase { activation, limit, biases, ..GemmCase::new(types, [1, 1, 16]) };
        let mut inputs = first_elements(&case, [ONE, ONE, 6]);
        inputs.biases = [vec![1.0], vec![-1.0]];
        gives(target, &case, &inputs, value)
    })
}

fn activations_and_limits(target: &Target) -> Outcome {
    let [n, k] = target.scaled([264, 272], [40, 48]);
    let cases =
        iproduct!(KINDS, [3, 130], ACTIVATIONS, [None, Some(1.5)]).map(|(types, m, activation, limit)| {
            GemmCase { activation, limit, ..GemmCase::new(types, [m, n, k]) }
        });
    check_cases(target, varied(cases))
}

/// Either bias alone, and two that differ in type and in whether they are shared.
fn biases(target: &Target) -> Outcome {
    let pairs = (0..3).flat_map(|index| {
        let (dtype, other) = (FLOAT_TYPES[index], FLOAT_TYPES[(index + 1) % 3]);
        let (shared, each) = (Some(Bias::Shared(dtype)), Some(Bias::Each(other)));
        [[shared, None], [None, each], [each, shared]]
    });
    let cases = iproduct!(KINDS, pairs.enumerate()).flat_map(|(types, (index, biases))| {
        let sizes = target.scaled([[5, 263, 80], [150, 136, 80]], [[5, 23, 16], [40, 24, 16]])[index % 2];
        in_every_form(types, sizes).map(|case| GemmCase { biases, ..case })
    });
    check_cases(target, varied(cases))
}

fn one_tensor(target: &Target) -> Outcome {
    let sizes = target.scaled([[5, 263, 272], [150, 136, 80]], [[5, 23, 48], [40, 72, 16]]);
    let cases = iproduct!(KINDS, [Packing::Halves, Packing::Interleaved], sizes).flat_map(
        |(types, packing, sizes)| {
            let biases = [Some(if sizes[0] == 5 { Bias::Each(F32) } else { Bias::Each(Bf16) }); 2];
            in_every_form(types, sizes).map(|case| GemmCase { packing, biases, packed_bias: true, ..case })
        },
    );
    check_cases(target, varied(cases))
}

/// Blocked scales come in tiles of 128 rows, so up's begin inside a tile unless N is a multiple of that.
fn one_tensor_of_blocked_scales(target: &Target) -> Outcome {
    let widths: &[usize] =
        target.scaled(&[1, 8, 31, 64, 100, 128, 129, 200, 256, 1000], &[1, 31, 100, 128, 130]);
    let cases = iproduct!([Bf16, Nvfp4], [Packing::Halves, Packing::Interleaved], widths).flat_map(
        |(a, packing, &n)| {
            let [plain, _, _, grouped] = in_every_form((a, Nvfp4, Bf16), [target.scaled(70, 3), n, 80]);
            [plain, grouped].map(|case| GemmCase { packing, blocked: true, ..case })
        },
    );
    check_cases(target, varied(cases))
}

/// A bias is added once, and the limit holds the whole sum, however many splits there are.
fn split_k(target: &Target) -> Outcome {
    let sizes = target.scaled(
        [[1, 128, 8192], [40, 263, 7184], [200, 72, 4096]],
        [[1, 16, 2048], [40, 7, 1040], [70, 8, 528]],
    );
    let cases = iproduct!(KINDS, sizes).flat_map(|(types, sizes)| {
        let [plain, _, batched, grouped] = in_every_form(types, sizes);
        [plain, if sizes[0] == 1 { batched } else { grouped }]
    });
    check_cases(target, varied(cases).map(|case| case.with_epilogue(Epilogue::Gated)))
}

/// The GPU's plain `min` and `max` return their other operand for a NaN, which would hide it in a finite result.
fn a_limit_keeps_nan(target: &Target) -> Outcome {
    check_all(iproduct!(KINDS, [[2, 8, 16], [70, 8, 16], [2, 8, 2048]]), |(types, sizes)| {
        let case = GemmCase { limit: Some(7.0), alphas: Factor::Host, ..GemmCase::new(types, sizes) };
        let (mut inputs, [m, n, k]) = (case.inputs(), sizes);
        for (operand, column) in inputs.operands[1..].iter_mut().zip([3, 6]) {
            match types.1 {
                Nvfp4 => operand.scales[column * k / 16] = 0x7F,
                _ => operand.values[column * k] = f32::NAN,
            }
        }
        case.watched(target, || {
            let c = Loaded::new(&case, target, &inputs)?.run()?;
            every(m * n, "elements are NaN outside columns 3 and 6, or not inside them", |index| {
                c.get(index).is_nan() == [3, 6].contains(&(index % n))
            })?;
            passes("c", &case.expected(&inputs, usize::MAX)?.compare(c.values())?)
        })
    })
}
