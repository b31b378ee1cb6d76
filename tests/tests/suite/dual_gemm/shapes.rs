//! Every form, type and layout at the edges of tiles, then all of them at random.

use anyhow::ensure;
use ferrofuse::Arch;
use ferrofuse::DType::{Bf16, F16, Nvfp4};
use ferrofuse_tests::dual_gemm::{
    ACTIVATIONS, ALL_TYPES, Epilogue, Factor, Form, GemmCase, KINDS, Packing, Residual,
};
use ferrofuse_tests::{Case, Layout, Outcome, Suite, Target, check_all, check_cases, name, register, skip};
use itertools::iproduct;

pub fn register(suite: &mut Suite) {
    suite.seeded(&name!(random), 640, 240, random);
    register!(suite.each_path:
        every_type, every_form, token_counts, tall_tiles, ping_pong_tiles, split_k, any_k_and_n,
        unaligned_pointers, extreme_gates, empty_tensors);
    register!(suite.gpu_only: model_sizes);
    register!(suite.alone: far_strides);
}

fn random(target: &Target, seed: u64) -> Outcome {
    GemmCase::draw(seed, target.scaled(8_000_000_000, 40_000_000)).check(target).map(drop)
}

fn every_type(target: &Target) -> Outcome {
    check_cases(target, iproduct!(ALL_TYPES, [3, 130]).map(|(types, m)| GemmCase::new(types, [m, 40, 96])))
}

fn every_form(target: &Target) -> Outcome {
    let options =
        [(Factor::Host, Layout::Dense, Packing::Sliced), (Factor::Device, Layout::Strided, Packing::Apart)];
    let cases = iproduct!(KINDS, [Form::Plain, Form::Folded(3), Form::Batched(3)], options).map(
        |(types, form, (factor, layout, packing))| GemmCase {
            form,
            alphas: factor,
            globals: factor,
            layout,
            packing,
            ..GemmCase::new(types, [21, 72, 80])
        },
    );
    check_cases(target, cases)
}

fn token_counts(target: &Target) -> Outcome {
    let counts: &[usize] = target.scaled(
        &[1, 2, 7, 8, 9, 16, 17, 32, 33, 63, 64, 65, 127, 128, 129, 255, 256, 257, 513],
        &[1, 9, 64, 65, 257],
    );
    let [n, k] = target.scaled([1032, 1088], [72, 272]);
    check_cases(target, iproduct!(KINDS, counts).map(|(types, &m)| GemmCase::new(types, [m, n, k])))
}

/// Checks those of the sizes, plain and batched, for which `kernel` is chosen. Some must be.
fn with_kernel(target: &Target, kernel: &str, sizes: impl Iterator<Item = [usize; 3]> + Clone) -> Outcome {
    let mut cases = Vec::new();
    for (sizes, (form, layout)) in
        iproduct!(sizes, [(Form::Plain, Layout::Dense), (Form::Batched(2), Layout::Strided)])
    {
        let case = GemmCase { form, layout, ..GemmCase::new((Bf16, Bf16, Bf16), sizes) };
        if case.plan(&target.device)?.kernel().is_some_and(|it| it.name().contains(kernel)) {
            cases.push(case);
        }
    }
    if cases.is_empty() && (target.arch != Arch::Sm90a || target.card.is_none()) {
        return Err(skip(format!("`{kernel}` is not chosen here")));
    }
    ensure!(!cases.is_empty(), "`{kernel}` is never chosen");
    check_cases(target, cases)
}

/// Their rows come in two boxes, which may reach past the end of A.
fn tall_tiles(target: &Target) -> Outcome {
    let widths = target.scaled([3160, 6331], [96, 187]);
    with_kernel(target, "320x48", iproduct!([257, 270, 311, 320, 601], widths).map(|(m, n)| [m, n, 520]))
}

/// With odd and even numbers of tiles for each CTA, and fewer K tiles than stages or more.
fn ping_pong_tiles(target: &Target) -> Outcome {
    let widths = target.scaled([12_672, 19_001], [384, 571]);
    with_kernel(target, "turns", iproduct!([256, 371], widths, [72, 456]).map(|(m, n, k)| [m, n, k]))
}

/// Few tiles and a long K, where K is split. The activation must come after the partial results are added.
fn split_k(target: &Target) -> Outcome {
    let sizes = target.scaled(
        [[1, 128, 8192], [16, 264, 28_672], [200, 72, 7184]],
        [[1, 16, 8192], [9, 24, 2064], [70, 8, 1040]],
    );
    check_cases(
        target,
        iproduct!(KINDS, sizes)
            .map(|(types, sizes)| GemmCase { alphas: Factor::Device, ..GemmCase::new(types, sizes) }),
    )
}

fn any_k_and_n(target: &Target) -> Outcome {
    let cases = iproduct!([1, 2, 7, 9, 63, 65, 100, 333], [(1, 1), (5, 67), (70, 30)])
        .map(|(k, (m, n))| GemmCase::new([(F16, F16, F16), (Bf16, Bf16, Bf16)][k % 2], [m, n, k]));
    check_cases(target, cases)
}

fn unaligned_pointers(target: &Target) -> Outcome {
    let cases = iproduct!(KINDS, [2, 70], 0..12).map(|(types, m, seed)| GemmCase {
        seed,
        layout: Layout::Unaligned,
        blocked: seed == 2,
        ..GemmCase::new(types, [m, 40, 128])
    });
    check_cases(target, cases)
}

/// Gates far to both sides, where a careless activation loses its relative accuracy or overflows.
fn extreme_gates(target: &Target) -> Outcome {
    check_all(
        iproduct!([1, 70], [F16, Bf16], ACTIVATIONS).map(|(m, dtype, activation)| GemmCase {
            activation,
            ..GemmCase::new((dtype, dtype, Bf16), [m, 256, 8])
        }),
        |case| {
            let mut inputs = super::first_elements(&case, [super::ONE; 3]);
            for (column, gate) in inputs.operands[1].values.iter_mut().step_by(8).enumerate() {
                *gate = if column < 250 {
                    (column as f32 - 200.0) * 0.37
                } else {
                    [-6e4, -1e3, -200.0, 200.0, 1e3, 6e4][column - 250]
                };
            }
            case.check_with(target, &inputs).map(drop)
        },
    )
}

fn empty_tensors(target: &Target) -> Outcome {
    let mut cases = iproduct!(KINDS, [[0, 8, 16], [8, 0, 16], [8, 8, 0], [130, 70, 0], [0, 0, 0]])
        .map(|(types, sizes)| GemmCase::new(types, sizes))
        .collect::<Vec<_>>();
    cases.extend(KINDS.map(|types| GemmCase { form: Form::Batched(0), ..GemmCase::new(types, [8, 8, 16]) }));
    cases.extend(
        iproduct!(KINDS, [(&[][..], 16), (&[0, 0], 16), (&[3, 4], 0)])
            .map(|(types, (groups, k))| GemmCase::grouped(types, groups, 8, k)),
    );
    // With K = 0 the biases and the residual are the whole result.
    let cases = iproduct!(cases, Epilogue::ALL).zip(0..);
    check_cases(
        target,
        cases.map(|((case, epilogue), seed)| GemmCase { seed, ..case }.with_epilogue(epilogue)),
    )
}

fn model_sizes(target: &Target) -> Outcome {
    let cases = [
        GemmCase::new((Bf16, Bf16, Bf16), [256, 3072, 4096]),
        GemmCase::new((Bf16, Bf16, Bf16), [8192, 3072, 1024]),
        GemmCase::new((F16, F16, F16), [1999, 11_008, 896]),
        GemmCase::new((Bf16, Bf16, Bf16), [16, 14_336, 2048]),
        GemmCase::new((Bf16, Nvfp4, Bf16), [1, 14_336, 4096]),
        GemmCase::new((Nvfp4, Nvfp4, F16), [512, 4096, 7168]),
        GemmCase::new((Bf16, Bf16, Bf16), [1, 8192, 2048]).with_epilogue(Epilogue::Normalised),
        GemmCase::new((Bf16, Bf16, Bf16), [1, 4096, 14_336]).with_epilogue(Epilogue::Linear),
        GemmCase::new((Bf16, Bf16, Bf16), [32, 6144, 4096]).with_epilogue(Epilogue::Linear),
        GemmCase::new((Bf16, Bf16, Bf16), [2048, 4096, 4096]).with_epilogue(Epilogue::Linear),
        GemmCase::new((Bf16, Bf16, Bf16), [3, 50_257, 768]).with_epilogue(Epilogue::LinearF32),
        GemmCase::grouped((Bf16, Nvfp4, Bf16), &[40, 0, 300, 7], 2880, 2880).with_epilogue(Epilogue::Gated),
    ];
    check_cases(target, cases)
}

/// Each outer dimension in turn spans 2^32 elements, in A, the weights, the residual and C.
fn far_strides(target: &Target) -> Outcome {
    target.require_memory(33)?;
    let forms = [(0, Form::Batched(5)), (0, Form::Grouped(vec![0, 3, 3, 9])), (1, Form::Plain)];
    let cases = iproduct!(KINDS, forms).flat_map(|(types, (dim, form))| {
        let case = GemmCase { layout: Layout::Far(dim), form, ..GemmCase::new(types, [9, 24, 64]) };
        [GemmCase { residual: Residual::Of(Bf16), ..case.clone().linear() }, case]
    });
    check_cases(target, cases)
}
