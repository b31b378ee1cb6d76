//! The paths of Hopper's kernels that only some shapes take: swapped operands, a residual that comes through the ring,
//! and the FP8 tensor cores. Each test asks the planner which of many cases take the path, and runs the smallest.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use ferrofuse::DType::{Bf16, F16, Fp8};
use ferrofuse::{Arch, Plan};
use ferrofuse_tests::dual_gemm::{Epilogue, Form, GemmCase, Packing, Residual, Scaling, Scheme};
use ferrofuse_tests::{
    Case, FLOAT_TYPES, Layout, Outcome, Random, Suite, Target, check_all, check_cases, register, same, skip,
};
use itertools::iproduct;

use super::in_every_form;

pub fn register(suite: &mut Suite) {
    register!(suite.each_path:
        swapped_tiles_of_two_heights, fp8_last_wave_in_halves,
        staged_residual_in_every_tile, fp8_scalings_in_every_tile, fp8_blocks_across_gate_and_up,
        fp8_a_at_any_alignment);
}

/// For each tile of the kernels whose names hold `part`, the smallest of the cases that get it. They are made by `case`
/// from sizes of up to a few waves of tiles.
fn smallest_for_each_tile(
    target: &Target,
    part: &str,
    k: usize,
    case: impl Fn([usize; 3]) -> GemmCase,
    suits: impl Fn(&GemmCase, &Plan) -> bool,
) -> Result<BTreeMap<[usize; 2], GemmCase>> {
    if target.arch != Arch::Sm90a {
        return Err(skip("only Hopper has these kernels"));
    }
    let (mut found, step) = (BTreeMap::<_, GemmCase>::new(), target.scaled(256, 16));
    for (m, n) in iproduct!((5..400).step_by(13), (1..72).map(|steps| steps * step - 8)) {
        let case = case([m, n, k]);
        let plan = case.plan(&target.device)?;
        let is_smallest = found.get(&plan.tile()).is_none_or(|known| case.work() < known.work());
        if plan.kernel().is_some_and(|kernel| kernel.name().contains(part))
            && suits(&case, &plan)
            && is_smallest
        {
            found.insert(plan.tile(), case);
        }
    }
    ensure!(!found.is_empty(), "no case gets a kernel named {part}");
    Ok(found)
}

/// The tiles of a plain dual GEMM.
fn tile_count(case: &GemmCase, plan: &Plan) -> usize {
    case.sizes[0].div_ceil(plan.tile()[0]) * case.sizes[1].div_ceil(plan.tile()[1])
}

/// Some row tiles are a fragment shorter than the others, and CTAs take them in rotation over several waves.
/// The last is shifted up over the one before it, and the last columns are cut short.
fn swapped_tiles_of_two_heights(target: &Target) -> Outcome {
    let plain = |sizes| GemmCase::new((Bf16, Bf16, Bf16), sizes);
    let found = smallest_for_each_tile(target, "swapped", target.scaled(4104, 1032), plain, |case, plan| {
        let (m, rows) = (case.sizes[0], plan.tile()[0]);
        m.next_multiple_of(rows) - m >= 16 && tile_count(case, plan) > target.device.sm_count()
    })?;
    ensure!(found.len() >= 4, "only the tiles {:?} are reached", found.keys());
    let cases = found.into_values().zip(0..).map(|(case, seed)| match seed % 2 {
        0 => case,
        _ => GemmCase { seed, types: (F16, F16, F16), layout: Layout::Strided, ..case }
            .with_epilogue(Epilogue::Gated),
    });
    check_cases(target, cases)
}

/// At most half of the SMs have a tile in the last wave, so its tiles are cut in two. A half may have no columns.
fn fp8_last_wave_in_halves(target: &Target) -> Outcome {
    let (plain, sms) = (|sizes| GemmCase::new((Fp8, Fp8, Bf16), sizes), target.device.sm_count());
    let mut cases = Vec::new();
    for last_columns in [1..=64, 65..=127] {
        // On a GPU the widths go in steps of whole tiles.
        let narrowed =
            |[m, n, k]: [usize; 3]| plain([m, n - target.scaled(120 - last_columns.end() / 8 * 8, 0), k]);
        let found = smallest_for_each_tile(target, "gemm_fp8_128x128", 528, narrowed, |case, plan| {
            let tiles = tile_count(case, plan);
            last_columns.contains(&(case.sizes[1] % 128))
                && tiles > sms
                && (1..=sms / 2).contains(&(tiles % sms))
        })?;
        for gated in found.into_values() {
            // A linear layer that is twice as wide has the same tiles.
            let [m, n, k] = gated.sizes;
            let scheme = Scheme { scalings: [Scaling::Row; 2], ..gated.scheme };
            let linear = GemmCase { scheme, residual: Residual::InPlace, ..plain([m, 2 * n, k]).linear() };
            cases.extend([gated, linear]);
        }
    }
    check_cases(target, cases)
}

/// Whole tiles take their residual from the ring, and the partial ones beside them from memory.
fn staged_residual_in_every_tile(target: &Target) -> Outcome {
    let linear = |sizes| GemmCase::new((Bf16, Bf16, Bf16), sizes).linear();
    let found =
        smallest_for_each_tile(target, "wgmma", 136, linear, |case, plan| case.sizes[0] > plan.tile()[0])?;
    let forms = in_every_form((F16, F16, F16), [200, target.scaled(9000, 136), 72]).map(GemmCase::linear);
    let cases = iproduct!(found.into_values().chain(forms), [true, false]).zip(0..).map(
        |((case, in_place), seed)| {
            let (residual, layout) = if in_place {
                (Residual::InPlace, Layout::Dense)
            } else {
                (Residual::Of(case.types.2), Layout::Strided)
            };
            GemmCase { seed, residual, layout, ..case }
        },
    );
    check_cases(target, cases)
}

/// K has more tiles than a batch of scales, and than the ring of the large tiles has stages. Its last one is partial.
fn fp8_scalings_in_every_tile(target: &Target) -> Outcome {
    let plain = |sizes| GemmCase::new((Fp8, Fp8, Bf16), sizes);
    let found = smallest_for_each_tile(target, "gemm_fp8_", 128 * 6 + 48, plain, |_, _| true)?;
    let scalings = [
        [Scaling::RowBlock, Scaling::Block],
        [Scaling::Row, Scaling::Row],
        [Scaling::Tensor, Scaling::Block],
    ];
    let cases = iproduct!(found.into_values(), scalings).zip(0..).map(|((case, scalings), seed)| {
        let mut random = Random::new(seed);
        let scheme =
            Scheme { scalings, scale_types: [(); 2].map(|()| random.pick(&FLOAT_TYPES)), ..case.scheme };
        GemmCase { seed, scheme, ..case }
    });
    check_cases(target, cases)
}

/// In one tensor, up may start within a block of scales. The FP8 tensor cores serve it if that is at a multiple of 16.
fn fp8_blocks_across_gate_and_up(target: &Target) -> Outcome {
    let cases = iproduct!(
        [Packing::Halves, Packing::Interleaved],
        [136, 144, 160, 192],
        [Form::Plain, Form::Batched(2)]
    );
    check_all(cases, |(packing, n, form)| {
        let case =
            GemmCase { packing, form, ..GemmCase::new((Fp8, Fp8, F16), [target.scaled(300, 70), n, 256]) };
        let plan = case.plan(&target.device)?;
        let is_native = plan.kernel().is_some_and(|kernel| kernel.name().starts_with("gemm_fp8"));
        let suits = target.arch == Arch::Sm90a && (packing == Packing::Interleaved || n % 16 == 0);
        ensure!(is_native == suits, "{case:?} has the plan {plan:?}");
        case.check(target).map(drop)
    })
}

/// An FP8 A whose rows TMA cannot load is copied first, so it reaches the same tensor cores and gives the same bits.
fn fp8_a_at_any_alignment(target: &Target) -> Outcome {
    if target.arch != Arch::Sm90a {
        return Err(skip("only Hopper has FP8 tensor cores"));
    }
    // Without the mode, the long K is split, and the partial results share the workspace with the copy.
    let shapes = [([70, 24, 272], true), ([5, 40, 201], true), ([3, 8, 2056], false)];
    let cases = shapes.into_iter().flat_map(|(sizes, batch_invariant)| {
        in_every_form((Fp8, Fp8, Bf16), sizes).map(|case| GemmCase {
            batch_invariant,
            layout: Layout::Strided,
            ..case
        })
    });
    check_all(cases.zip(0..), |(aligned, seed)| {
        let aligned = GemmCase { seed, ..aligned };
        let inputs = aligned.inputs();
        let expected = aligned.check_with(target, &inputs)?.bits();
        for rows in [Layout::Dense, Layout::Unaligned] {
            let case = GemmCase { row_layout: Some(rows), ..aligned.clone() };
            let plan = case.plan(&target.device)?;
            let is_native = plan.kernel().is_some_and(|kernel| kernel.name().starts_with("gemm_fp8"));
            let is_copied = plan.kernels().any(|kernel| kernel.name() == "fp8_align_rows");
            // An unaligned layout is drawn at random, and may happen to suit TMA.
            let is_as_expected = rows == Layout::Unaligned || is_copied != case.sizes[2].is_multiple_of(16);
            ensure!(is_native && is_as_expected, "{case:?} has the plan {plan:?}");
            let bits = case.check_with(target, &inputs)?.bits();
            if case.batch_invariant {
                same("C", &bits, &expected)?;
            }
        }
        Ok(())
    })
}
