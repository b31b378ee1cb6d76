//! Inputs that have broken other dual GEMM kernels. Those that need NVFP4 are in `nvfp4`.

use anyhow::ensure;
use ferrofuse::{Buffer, DualGemm, bf16};
use ferrofuse_tests::dual_gemm::{GemmCase, KINDS};
use ferrofuse_tests::{Case, Loaded, Outcome, Suite, Target, check_all, poison, register, same};
use itertools::iproduct;

use super::{ONE, SILU_OF_ONE, first_elements, gives};

pub fn register(suite: &mut Suite) {
    register!(suite.each_path: gate_and_up_differ, unaligned_rows, ragged_tiles, two_streams_at_once);
    register!(suite.gpu_only: more_than_2_to_the_31_outputs);
}

fn gate_and_up_differ(target: &Target) -> Outcome {
    check_all(
        iproduct!(KINDS, [(ONE, SILU_OF_ONE), (4, 1.4621)]).map(|(types, (up, value))| (types, up, value)),
        |(types, up, value)| {
            let case = GemmCase::new(types, [1, 1, 16]);
            gives(target, &case, &first_elements(&case, [ONE, ONE, up]), value)
        },
    )
}

fn base_case_everywhere(target: &Target, shapes: &[[usize; 2]]) -> Outcome {
    let cases = iproduct!(KINDS, shapes).map(|(types, &[m, n])| GemmCase::new(types, [m, n, 16]));
    check_all(cases, |case| gives(target, &case, &first_elements(&case, [ONE; 3]), SILU_OF_ONE))
}

fn unaligned_rows(target: &Target) -> Outcome {
    base_case_everywhere(target, &[[2, 4], [2, 3420], [300, 129]])
}

fn ragged_tiles(target: &Target) -> Outcome {
    base_case_everywhere(target, &[[8, 1], [17, 1], [1752, 1], [17, 136], [1752, 136]])
}

fn two_streams_at_once(target: &Target) -> Outcome {
    check_all(KINDS, |types| {
        let load = |seed| {
            let case = GemmCase { seed, ..GemmCase::new(types, [1, 128, 8192]) };
            anyhow::Ok((case.check(target)?, Loaded::new(&case, target, &case.inputs())?))
        };
        let mut both = [load(0)?, load(1)?];
        for _ in 0..target.scaled(20, 1) {
            // With no workspace of the caller's, so that any state that the streams share is the library's.
            (0..target.scaled(20, 2)).try_for_each(|call| both[call % 2].1.launch_bare())?;
            both.iter_mut().try_for_each(|(alone, loaded)| {
                same("c, as when run alone", &loaded.finish()?.bits(), &alone.bits())
            })?;
        }
        Ok(())
    })
}

fn more_than_2_to_the_31_outputs(target: &Target) -> Outcome {
    target.require_memory(5)?;
    let (stream, m, n) = (target.stream()?, 65_537, 32_768);
    let rows = |count: usize| {
        let data: Vec<bf16> = (0..count * 16).map(|index| bf16::from(u8::from(index % 16 == 0))).collect();
        Buffer::from_slice(&stream, &data, &[count, 16])
    };
    let (a, weights) = (rows(m)?, rows(n)?);
    let mut c = Buffer::<bf16>::uninit(&target.device, &[m + 1, n])?;
    c.view_mut().fill(&stream, poison())?;
    DualGemm::new(&a, &weights, &weights, c.view_mut().slice(0, ..m)?).run(&stream)?;
    // Some rows of every band of tiles, and the guard row after the last.
    for row in (0..m).step_by(61).chain(m - 130..=m) {
        let wanted = if row < m { bf16::from_f32(SILU_OF_ONE) } else { poison() };
        let found = c.view().index(0, row)?.to_vec(&stream)?;
        let wrong = found.iter().position(|element| element.to_bits() != wanted.to_bits());
        ensure!(wrong.is_none(), "row {row} is not {wanted} at column {wrong:?}");
    }
    Ok(())
}
