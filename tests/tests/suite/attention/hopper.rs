//! What only Hopper's kernels do: MLA on wgmma, packed query heads, clusters over caches, and long ranges of keys.

use anyhow::ensure;
use ferrofuse::{Arch, DType, Fault};
use ferrofuse_tests::attention::{AttentionCase, Keys, Scales};
use ferrofuse_tests::{Case, Layout, Outcome, Suite, Target, check_all, register, skip};
use itertools::iproduct;

use crate::bad_index::is_reported;

pub fn register(suite: &mut Suite) {
    register!(suite.each_path: latent_decode, latent_options, packed_heads, shared_caches, long_ranges, extensions);
    register!(suite.each_path: warps_with_their_own_keys);
}

/// Checks cases that must be planned with a kernel whose name holds `part`.
fn check_on(target: &Target, part: &str, cases: impl IntoIterator<Item = AttentionCase>) -> Outcome {
    if target.arch != Arch::Sm90a {
        return Err(skip("these are Hopper's kernels"));
    }
    check_all(cases, |case| {
        let plan = case.plan(&target.device)?;
        ensure!(
            plan.kernels().any(|kernel| kernel.name().contains(part)),
            "{case:?} has no {part} in {plan:?}"
        );
        case.check(target).map(drop)
    })
}

fn latent(heads: usize, lengths: &[(usize, usize)], keys: Keys) -> AttentionCase {
    AttentionCase {
        d: 576,
        dv: Some(512),
        v_in_k: true,
        heads: (heads, 1),
        causal: true,
        spare: (0, 30),
        ..AttentionCase::new(lengths).with_keys(keys)
    }
}

/// One CTA for a tile and two, with lengths that end within a key tile, whose other slots hold NaN.
fn latent_decode(target: &Target) -> Outcome {
    let keys = target.scaled(4000, 270);
    let cases = [
        AttentionCase { splits: Some(1), ..latent(64, &[(1, keys)], Keys::Dense) },
        AttentionCase { splits: Some(1), ..latent(128, &[(1, keys), (1, 0)], Keys::Paged(64)) },
        AttentionCase { splits: Some(3), dtype: DType::F16, ..latent(40, &[(3, 100)], Keys::Cache) },
        latent(64, &[(2, keys), (1, 65), (0, 9)], Keys::Paged(16)),
    ];
    check_on(target, "mla", cases)
}

fn latent_options(target: &Target) -> Outcome {
    let base = latent(32, &[(4, target.scaled(1500, 150))], Keys::Paged(24));
    let cases = [
        AttentionCase { window: (Some(70), None), sinks: true, layout: Layout::Strided, ..base.clone() },
        AttentionCase { d: 328, dv: Some(264), heads: (32, 2), softcap: Some(1.5), ..base.clone() },
        AttentionCase { invariant: true, heads: (48, 1), ..latent(0, &[(18, 70), (1, 70)], Keys::Ragged) },
    ];
    check_on(target, "mla", cases)
}

/// A few queries for each of several heads fill the rows of a tile, whether or not the heads divide it.
fn packed_heads(target: &Target) -> Outcome {
    let keys = target.scaled(9000, 700);
    let cases = [(4, 32, 128, Keys::Dense), (7, 35, 72, Keys::Paged(16)), (6, 19, 256, Keys::Cache)].map(
        |(group, sq, d, kind)| AttentionCase {
            d,
            heads: (2 * group, 2),
            causal: true,
            spare: (0, 9),
            splits: Some(1),
            ..AttentionCase::new(&vec![(sq, keys); target.scaled(64, 2)]).with_keys(kind)
        },
    );
    check_on(target, "wgmma", cases)
}

/// Enough tasks for CTAs to pair up, over caches whose unused slots, at both ends, hold NaN.
fn shared_caches(target: &Target) -> Outcome {
    let cases = [Keys::Cache, Keys::Paged(16)].map(|kind| AttentionCase {
        d: 128,
        heads: (target.scaled(160, 6), target.scaled(80, 3)),
        window: (Some(330), None),
        spare: (0, 100),
        splits: Some(1),
        ..AttentionCase::new(&[(128, 500)]).with_keys(kind)
    });
    check_on(target, "wgmma", cases)
}

/// Long queries with an FP8 cache, ALiBi and spans. Spans reach before the window, where other slots hold NaN.
fn extensions(target: &Target) -> Outcome {
    let lengths = [(target.scaled(1500, 130), target.scaled(2000, 520))];
    let base =
        AttentionCase { d: 128, heads: (4, 2), causal: true, spare: (0, 20), ..AttentionCase::new(&lengths) };
    let (window, fp8) = ((Some(100), None), Some(Scales::PerHead));
    let cases = [
        AttentionCase { fp8, ..base.clone().with_keys(Keys::Paged(16)) },
        AttentionCase {
            fp8,
            d: 256,
            dv: Some(144),
            dtype: DType::F16,
            invariant: true,
            ..base.clone().with_keys(Keys::Cache)
        },
        AttentionCase { alibi: true, d: 80, splits: Some(2), ..base.clone() },
        AttentionCase { spans: 3, window, invariant: true, ..base.with_keys(Keys::Paged(16)) },
    ];
    check_on(target, "wgmma_extended", cases)
}

/// Beyond 8,192 keys, part of the output waits in memory. The running maximum goes on rising meanwhile.
fn long_ranges(target: &Target) -> Outcome {
    if target.arch != Arch::Sm90a {
        return Err(skip("these are Hopper's kernels"));
    }
    let narrow = AttentionCase { d: 24, invariant: true, ..AttentionCase::new(&[(40, 17_000)]) };
    let mut cases = [1, 2].map(|splits| AttentionCase { splits: Some(splits), ..narrow.clone() }).to_vec();
    let wide = latent(64, &[(1, target.scaled(40_000, 8300))], Keys::Dense);
    cases.extend(
        (1..=target.scaled(2, 1)).map(|splits| AttentionCase { splits: Some(splits), ..wide.clone() }),
    );
    check_all(cases, |case| {
        let (mut inputs, keys) = (case.inputs(), case.longest().1);
        inputs.q.iter_mut().step_by(case.d).enumerate().for_each(|(row, q)| *q = [8.0, -8.0, 0.0][row % 3]);
        for (key, k) in inputs.k.iter_mut().step_by(case.d).enumerate() {
            *k = 2.0 * (case.d as f32).sqrt() * key as f32 / keys as f32;
        }
        case.check_with(target, &inputs).map(drop)
    })
}

/// A warp of the widest decoding tile has 16 keys. They lie in one page, unless the page size or the start of the window
/// is no multiple of that.
fn warps_with_their_own_keys(target: &Target) -> Outcome {
    let case = |(page, left)| AttentionCase {
        d: 128,
        heads: (4, 1),
        window: (left, None),
        splits: Some(1),
        ..AttentionCase::new(&[(1, 2003), (1, 23)]).with_keys(Keys::Paged(page))
    };
    let cases = iproduct!([8, 16, 48], [None, Some(1970), Some(1975)]).map(case);
    check_on(target, "mma_d128_16x128", cases.clone())?;
    check_all(iproduct!(cases, [4, 40]), |(case, entry)| {
        let mut inputs = case.inputs();
        inputs.page_table.iter_mut().for_each(|table| table[entry] = -1);
        is_reported(target, &case, &inputs, Fault::PageId)
    })
}
