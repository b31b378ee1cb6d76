//! Head sizes of V that differ from K's, wide heads, and MLA.

use ferrofuse_tests::attention::{AttentionCase, Keys};
use ferrofuse_tests::{HALF_TYPES, Layout, Outcome, Suite, Target, check_cases, register};
use itertools::iproduct;

use super::BOTH_ALGORITHMS;

pub fn register(suite: &mut Suite) {
    register!(suite.each_path: narrower_values);
}

/// Each pair of head sizes for decode and prefill, with both algorithms, on contiguous and paged keys.
fn sized(sizes: &[(usize, usize)], v_in_k: bool) -> impl Iterator<Item = AttentionCase> {
    iproduct!(sizes, [1, 70], BOTH_ALGORITHMS).enumerate().map(move |(index, (&(d, dv), sq, splits))| {
        let turn = index + index / 2 + index / 4;
        AttentionCase {
            d,
            dv: Some(dv),
            v_in_k,
            splits,
            heads: (2, 1),
            causal: true,
            sinks: index % 3 == 0,
            dtype: HALF_TYPES[index / 4 % 2],
            layout: [Layout::Dense, Layout::Strided][index / 2 % 2],
            ..AttentionCase::new(&[(sq, 100)]).with_keys([Keys::Dense, Keys::Paged(16)][turn % 2])
        }
    })
}

fn narrower_values(target: &Target) -> Outcome {
    check_cases(target, sized(&[(192, 128), (64, 8), (128, 72)], false).chain(sized(&[(96, 64)], true)))
}
