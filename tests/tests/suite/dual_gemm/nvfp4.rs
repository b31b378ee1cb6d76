//! NVFP4 operands: decoding, scales, and the accuracy that GPU MODE's dual GEMM contest asks for.

use anyhow::ensure;
use ferrofuse::DType::{Bf16, F16, Nvfp4};
use ferrofuse::reference::nvfp4::dequantize;
use ferrofuse_tests::dual_gemm::{Factor, GemmCase, Types};
use ferrofuse_tests::{Case, Loaded, Outcome, Random, Suite, Target};
use ferrofuse_tests::{check_all, check_cases, every, name, passes, register};
use itertools::iproduct;

use super::{ONE, SILU_OF_ONE, first_elements, gives};

const TYPES: [Types; 4] = [(F16, Nvfp4, F16), (Bf16, Nvfp4, Bf16), (Nvfp4, Nvfp4, F16), (Nvfp4, Nvfp4, Bf16)];

/// M, N and K.
const CONTEST_SIZES: [[usize; 3]; 9] = [
    [1536, 512, 7168],
    [256, 512, 256],
    [3072, 1024, 1536],
    [7168, 1024, 256],
    [7168, 2304, 2048],
    [4608, 384, 7168],
    [7168, 384, 2304],
    [512, 768, 7168],
    [4096, 768, 512],
];

pub fn register(suite: &mut Suite) {
    register!(suite.each_path:
        every_code_with_every_scale, k_is_not_a_multiple_of_the_tile, scale_padding, both_scale_layouts,
        global_scales_come_before_narrowing, small_codes, separate_global_scales, nan_scale);
    for sizes @ [m, n, k] in CONTEST_SIZES {
        suite.each_path(&format!("{}::{m}x{n}x{k}", name!(contest)), move |target| contest(target, sizes));
    }
}

/// One operand holds all 16 codes in each of 256 rows, each row with its own scale byte. The other side is
/// the identity, so each product is one decoded value.
fn every_code_with_every_scale(target: &Target) -> Outcome {
    let cases = iproduct!(TYPES, 0..3).filter(|&(types, operand)| operand > 0 || types.0 == Nvfp4);
    check_all(cases, |((a, weights, _), operand)| {
        let sizes = if operand == 0 { [256, 16, 16] } else { [16, 256, 16] };
        // A bf16 result has the range for every product. The small alpha keeps SiLU from hiding negative
        // gates.
        let case = GemmCase { alphas: Factor::Host, ..GemmCase::new((a, weights, Bf16), sizes) };
        let mut inputs = case.inputs();
        inputs.alphas = [vec![1.0 / 1024.0], vec![1.0]];
        for (index, matrix) in inputs.operands.iter_mut().enumerate() {
            matrix.clear();
            if index == operand {
                matrix.codes = [0x10, 0x32, 0x54, 0x76, 0x98, 0xBA, 0xDC, 0xFE].repeat(256);
                matrix.scales = (0..=255).collect();
            } else {
                matrix.set_every(if index == 0 || operand == 0 { 17 } else { 1 }, ONE);
            }
        }
        case.watched(target, || {
            let c = Loaded::new(&case, target, &inputs)?.run()?;
            passes(
                &format!("decoding operand {operand}"),
                &case.expected(&inputs, usize::MAX)?.compare(c.values())?,
            )
        })
    })
}

fn k_is_not_a_multiple_of_the_tile(target: &Target) -> Outcome {
    check_all(
        iproduct!([Bf16, Nvfp4], [16, 48, 272, 2880])
            .map(|(a, k)| GemmCase::new((a, Nvfp4, Bf16), [2, 3, k])),
        |case| {
            let (mut inputs, k) = (first_elements(&case, [ONE; 3]), case.sizes[2] as f32);
            inputs.operands.iter_mut().for_each(|operand| operand.set_every(1, ONE));
            gives(target, &case, &inputs, k * k)
        },
    )
}

fn scale_padding(target: &Target) -> Outcome {
    let cases = iproduct!(TYPES, [[1, 1, 16], [3, 129, 80]])
        .map(|(types, sizes)| GemmCase { blocked: true, ..GemmCase::new(types, sizes) });
    check_all(cases, |case| gives(target, &case, &first_elements(&case, [ONE; 3]), SILU_OF_ONE))
}

fn both_scale_layouts(target: &Target) -> Outcome {
    let sizes = target.scaled(
        [[5, 300, 2880], [300, 129, 1024], [130, 520, 336]],
        [[5, 130, 336], [130, 8, 256], [1, 8, 2880]],
    );
    let cases = iproduct!([TYPES[1], TYPES[2]], sizes, [false, true]).map(|(types, sizes, blocked)| {
        GemmCase { blocked, globals: Factor::Host, divides: blocked, ..GemmCase::new(types, sizes) }
    });
    check_cases(target, cases)
}

/// Each operand is 6 * 448 before its global scale, so the accumulators are far beyond f16.
fn global_scales_come_before_narrowing(target: &Target) -> Outcome {
    let cases = iproduct!(TYPES, [(Factor::Host, false), (Factor::Device, true)])
        .map(|(types, (globals, divides))| GemmCase { globals, divides, ..GemmCase::new(types, [1, 1, 16]) });
    check_all(cases, |case| {
        let mut inputs = first_elements(&case, [if case.types.0 == Nvfp4 { 7 } else { ONE }, 7, 7]);
        for operand in &mut inputs.operands {
            operand.scales.fill(0x7E);
            operand.globals.fill(if case.divides { 2688.0 } else { 1.0 / 2688.0 });
        }
        gives(target, &case, &inputs, SILU_OF_ONE)
    })
}

fn small_codes(target: &Target) -> Outcome {
    check_all(iproduct!(TYPES, [(1, 0.3655), (0, 0.0)]), |(types, (code, value))| {
        let case = GemmCase::new(types, [1, 1, 16]);
        gives(target, &case, &first_elements(&case, [ONE, ONE, code]), value)
    })
}

fn separate_global_scales(target: &Target) -> Outcome {
    let cases = iproduct!(TYPES, [Factor::Host, Factor::Device])
        .map(|(types, globals)| GemmCase { globals, ..GemmCase::new(types, [1, 1, 16]) });
    check_all(cases, |case| {
        let mut inputs = first_elements(&case, [ONE; 3]);
        inputs
            .operands
            .iter_mut()
            .zip([1.0, 1.0, 4.0])
            .for_each(|(operand, global)| operand.globals.fill(global));
        gives(target, &case, &inputs, 2.9242)
    })
}

fn nan_scale(target: &Target) -> Outcome {
    check_all(
        iproduct!(TYPES, [false, true])
            .map(|(types, blocked)| GemmCase { blocked, ..GemmCase::new(types, [3, 20, 48]) }),
        |case| {
            let mut inputs = case.inputs();
            inputs.operands[1].scales[5 * 3] = 0x7F;
            case.watched(target, || {
                let c = Loaded::new(&case, target, &inputs)?.run()?;
                every(3 * 20, "elements are NaN outside column 5, or not inside it", |i| {
                    c.get(i).is_nan() == (i % 20 == 5)
                })?;
                passes("c", &case.expected(&inputs, usize::MAX)?.compare(c.values())?)
            })
        },
    )
}

/// The contest's tolerance is `1e-3 + 1e-3 |ref|`. Where a sum nearly cancels, no order of f32 additions is
/// sure to meet it; so an element that misses it, but is within the bound on f32 summation, is counted and
/// printed.
fn contest(target: &Target, sizes: [usize; 3]) -> Outcome {
    if sizes != [256, 512, 256] {
        target.require_gpu()?;
    }
    let case = GemmCase { blocked: true, ..GemmCase::new((Nvfp4, Nvfp4, F16), sizes) };
    let (mut inputs, mut random) = (case.inputs(), Random::new(7));
    let unit_scales: Vec<f32> =
        (0..=0x38).map(|byte| Ok(dequantize(&[ONE; 8], &[byte], 1.0)?[0])).collect::<anyhow::Result<_>>()?;
    let nearest =
        |x: f32| unit_scales.windows(2).take_while(|pair| pair[0] + pair[1] < 2.0 * x).count() as u8;
    for operand in &mut inputs.operands {
        operand.codes.iter_mut().for_each(|pair| *pair &= 0xBB);
        operand.scales.fill_with(|| nearest(random.unit()));
    }
    let c = case.check_with(target, &inputs)?;
    let expected = case.expected(&inputs, 400_000_000)?;
    passes("c, by the bound on f32 summation", &expected.compare(c.values())?)?;
    let strict = expected.with_tolerance(1e-3, 1e-3).compare(c.values())?;
    if !strict.passed() {
        eprintln!("contest {sizes:?} on {:?}, misses that summation order explains: {strict}", target.arch);
    }
    ensure!(strict.wrong() * 100 <= strict.checked(), "too many misses for cancellation alone: {strict}");
    Ok(())
}
