//! Scores, offsets and grids at the limits of their types.

use anyhow::ensure;
use ferrofuse::{Arch, Attention, Buffer, DType, bf16};
use ferrofuse_tests::attention::{AttentionCase, Keys};
use ferrofuse_tests::{Case, HALF_TYPES, Layout, Loaded, Outcome, Random, Suite, Target};
use ferrofuse_tests::{check_all, check_cases, every, register, same};
use itertools::iproduct;

use super::{BOTH_ALGORITHMS, DECODE_AND_PREFILL};

pub fn register(suite: &mut Suite) {
    register!(suite.each_path:
        hugely_negative_scores, huge_scores, drifting_scores, faint_probabilities,
        largest_probabilities, each_query_finds_its_key);
    register!(suite.gpu_only: grid_limits);
    register!(suite.alone: far_page, far_strides);
}

/// Every score is -65,536, below the stand-ins that some kernels use for -inf.
fn hugely_negative_scores(target: &Target) -> Outcome {
    let cases = iproduct!([(1, 2), (100, 150)], HALF_TYPES, BOTH_ALGORITHMS)
        .map(|(length, dtype, splits)| AttentionCase { dtype, splits, ..AttentionCase::new(&[length]) });
    check_all(cases, |case| {
        let mut inputs = case.inputs();
        inputs.q.fill(32.0);
        inputs.k.fill(-256.0);
        case.check_with(target, &inputs).map(drop)
    })
}

/// Each score is one exact product, so that f32 holds it; the keys that share a row's largest one are
/// averaged.
fn huge_scores(target: &Target) -> Outcome {
    let sizes = [
        (DType::F16, 3e3),
        (DType::F16, 6e4),
        (DType::Bf16, 1e6),
        (DType::Bf16, 1e12),
        (DType::Bf16, 1.7e19),
    ];
    let cases = iproduct!(sizes, DECODE_AND_PREFILL, [(1, 0.3), (3, -1.0)]).map(
        |((dtype, size), sq, (splits, scale))| {
            (
                AttentionCase {
                    dtype,
                    splits: Some(splits),
                    scale: Some(scale),
                    causal: true,
                    ..AttentionCase::new(&[(sq, 260)])
                },
                size,
            )
        },
    );
    check_all(cases, |(case, size): (AttentionCase, f32)| {
        let (mut inputs, mut random) = (case.inputs(), Random::new(1));
        for row in inputs.q.chunks_mut(case.d).chain(inputs.k.chunks_mut(case.d)) {
            row.fill(0.0);
            row[0] = size * random.pick(&[-1.0, -0.7, -0.3, 0.3, 0.7, 1.0]);
        }
        case.check_with(target, &inputs)
            .map(drop)
            .map_err(|error| error.context(format!("elements up to {size:e}")))
    })
}

/// The running maximum rises or falls steadily, slowly or fast, so a rescale that is skipped or late shows.
fn drifting_scores(target: &Target) -> Outcome {
    let keys = target.scaled(3000, 600);
    check_all(iproduct!(DECODE_AND_PREFILL, [-90.0, -12.0, 12.0, 90.0]), |(sq, rise)| {
        let case = AttentionCase { dtype: DType::F16, splits: Some(1), ..AttentionCase::new(&[(sq, keys)]) };
        let mut inputs = case.inputs();
        inputs.q.iter_mut().step_by(case.d).for_each(|q| *q = 8.0);
        for (key, k) in inputs.k.iter_mut().step_by(case.d).enumerate() {
            *k = rise * (key as f32 / keys as f32 - f32::from(rise > 0.0));
        }
        case.check_with(target, &inputs)
            .map(drop)
            .map_err(|error| error.context(format!("scores rise by {rise}")))
    })
}

/// One key scores 17.5 above all the others, whose probabilities are then too small for f16. Together they still count.
fn faint_probabilities(target: &Target) -> Outcome {
    let (keys, long_queries, heads) = target.scaled((131_072, 128, 4), (10_240, 64, 1));
    let faint_sum = (keys - 1) as f32 * f32::exp(-17.5);
    let faint_share = faint_sum / (1.0 + faint_sum);
    check_all(iproduct!([1, long_queries], [0, keys - 1]), |(sq, strong_key)| {
        // Batch invariance gives long queries the kernel of a large prefill, however few they are.
        let case = AttentionCase {
            dtype: DType::F16,
            heads: (heads, 1),
            scale: Some(1.0),
            splits: Some(1),
            invariant: sq > 1,
            ..AttentionCase::new(&[(sq, keys)])
        };
        let is_wgmma = case.plan(&target.device)?.kernel().is_some_and(|it| it.name().contains("wgmma"));
        ensure!(is_wgmma == (sq > 1 && target.arch == Arch::Sm90a), "{case:?} has the wrong kernel");
        let mut inputs = case.inputs();
        inputs.q.fill(1.0);
        inputs.k.fill(0.0);
        inputs.k[strong_key * case.d] = 17.5;
        // Column 0 of V shows the faint keys alone, and all other columns are 1.
        inputs.v.fill(1.0);
        inputs.v[strong_key * case.d] = 0.0;

        // Tensor cores drop a product that is below about 2^-25 of its accumulator, as a faint one is once the strong
        // key has been added. The kernels differ in which end of the keys they start from.
        case.watched(target, || {
            for row in Loaded::new(&case, target, &inputs)?.run()?.out.to_f32().chunks(case.d) {
                let (faint, ones) = (row[0], &row[1..]);
                ensure!(
                    (faint / faint_share - 1.0).abs() < 0.02,
                    "the faint keys give {faint}, not {faint_share}"
                );
                ensure!(ones.iter().all(|x| *x == 1.0), "the mean of ones is {}", ones[0]);
            }
            Ok(())
        })
    })
}

/// A key in the middle scores above all others by about the slack of the running maximum. Its probability is then the
/// largest that there can be, and must fit f16. Near 2^26, scores are 8 apart, which is more than that slack.
fn largest_probabilities(target: &Target) -> Outcome {
    let steps = [(0.0, 5.5), (0.0, 5.6), (8192.0, 8.0)];
    check_all(iproduct!(DECODE_AND_PREFILL, steps), |(sq, (root, step))| {
        let case = AttentionCase {
            dtype: DType::F16,
            scale: Some(1.0),
            splits: Some(1),
            ..AttentionCase::new(&[(sq, 400)])
        };
        let mut inputs = case.inputs();
        for (tensor, second) in [(&mut inputs.q, 1.0), (&mut inputs.k, 0.0)] {
            tensor.fill(0.0);
            tensor.chunks_mut(case.d).for_each(|row| row[..2].copy_from_slice(&[root, second]));
        }
        inputs.k[200 * case.d + 1] = step;
        case.check_with(target, &inputs).map(drop).map_err(|error| error.context(format!("{root}² + {step}")))
    })
}

/// Each query is a large multiple of one key, so its output is that key's value. One key lost or misplaced
/// among thousands is then a gross error in some row, and every row is checked.
fn each_query_finds_its_key(target: &Target) -> Outcome {
    let (keys, group) = (target.scaled(4096, 256), 8);
    let cases = iproduct!([Keys::Dense, Keys::Paged(16), Keys::Paged(5)], [(keys, 1), (2, group)]).map(
        |(kind, (sq, heads))| {
            let batch = if sq == keys { 1 } else { target.scaled(16, 2) };
            AttentionCase {
                heads: (heads, 1),
                d: 128,
                ..AttentionCase::new(&vec![(sq, keys); batch]).with_keys(kind)
            }
        },
    );
    check_all(cases, |case| {
        let (mut inputs, d) = (case.inputs(), case.d);
        let rows_each = inputs.q.len() / d / case.batch();
        let mut wanted = Vec::<f32>::new();
        for (row, q) in inputs.q.chunks_mut(d).enumerate() {
            let slot = inputs.slots[row / rows_each][row * 37 % keys];
            q.iter_mut().zip(&inputs.k[slot * d..]).for_each(|(q, k)| *q = 16.0 * k);
            wanted.extend(&inputs.v[slot * d..][..d]);
        }
        let out = case.check_with(target, &inputs)?.out.to_f32();
        let found = |row: usize| (row * d..(row + 1) * d).all(|i| f32::abs(out[i] - wanted[i]) < 0.04);
        every(out.len() / d, &format!("rows of {case:?} missed their key"), found)
    })
}

/// More batches, and more heads, than a grid's y or z can count.
fn grid_limits(target: &Target) -> Outcome {
    let many_batches = AttentionCase::new(&vec![(1, 1); 65_536]);
    let cases = [
        many_batches.clone().with_keys(Keys::Ragged),
        AttentionCase { splits: Some(2), ..many_batches.clone() },
        many_batches,
        AttentionCase { heads: (65_536, 65_536), ..AttentionCase::new(&[(1, 1)]) },
        AttentionCase { heads: (65_536, 1), ..AttentionCase::new(&[(1, 1)]) },
    ];
    check_cases(target, cases)
}

/// One key in page 131,072, which starts 2^31 elements into the cache.
fn far_page(target: &Target) -> Outcome {
    target.require_memory(9)?;
    let (stream, page) = (target.stream()?, 131_072);
    let value: Vec<bf16> = Random::new(0).normals(8 * 128).into_iter().map(bf16::from_f32).collect();
    let cache = |key: &[bf16]| -> anyhow::Result<Buffer<bf16>> {
        let mut cache = Buffer::uninit(&target.device, &[page + 1, 16, 8, 128])?;
        cache.view_mut().index(0, page)?.fill(&stream, bf16::NAN)?;
        cache.view_mut().index(0, page)?.index(0, 0)?.copy_from_slice(&stream, key)?;
        Ok(cache)
    };
    let (k, v) = (cache(&[bf16::ONE; 8 * 128])?, cache(&value)?);
    let (table, lens) =
        (Buffer::from_slice(&stream, &[page as i32], &[1, 1])?, Buffer::from_slice(&stream, &[1], &[1])?);
    check_all(DECODE_AND_PREFILL, |sq| {
        let q = Buffer::<bf16>::zeros(&stream, &[1, sq, 8, 128])?;
        let mut out = Buffer::<bf16>::zeros(&stream, q.shape())?;
        Attention::new(&q, &k, &v, &mut out).page_table(&table).kv_lens(&lens).run(&stream)?;
        same(&format!("out for {sq} queries"), &out.to_vec(&stream)?, &value.repeat(sq))
    })
}

/// Each dimension in turn spans 2^32 elements, in every tensor. With five batches their stride is 2^30.
fn far_strides(target: &Target) -> Outcome {
    target.require_memory(33)?;
    let cases = iproduct!(0..3, [2, 70], [(Keys::Dense, 1), (Keys::Paged(16), 2)]).map(
        |(dim, sq, (keys, splits))| AttentionCase {
            layout: Layout::Far(dim),
            heads: if dim == 2 { (3, 3) } else { (1, 1) },
            splits: Some(splits),
            ..AttentionCase::new(&vec![(sq, 20); if dim == 0 { 5 } else { 1 }]).with_keys(keys)
        },
    );
    check_cases(target, cases)
}
