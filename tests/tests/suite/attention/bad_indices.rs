//! Bad lengths, offsets and page ids on the device: no stray access, no hang, and a report.
//!
//! Outputs and workspace have guards, and inputs have none, so that the simulator and memcheck see any read
//! outside them.

use anyhow::ensure;
use ferrofuse::Fault;
use ferrofuse_tests::attention::{AttentionCase, Inputs, Keys, Scales};
use ferrofuse_tests::{Case, Loaded, Outcome, Suite, Target, check_all, register};
use itertools::iproduct;

use super::DECODE_AND_PREFILL;
use crate::bad_index::is_reported;

pub fn register(suite: &mut Suite) {
    register!(suite.each_path: lengths, page_ids, query_offsets, key_offsets, lengths_above_their_bounds);
    register!(suite.each_path: offsets_with_lengths_or_pages, with_extensions, rows_beside_a_bad_page);
}

/// Spoils one entry of an index tensor at a time, in calls with two sequences of 16 keys.
fn spoil(
    target: &Target,
    kinds: &[Keys],
    fault: Fault,
    tensor: fn(&mut Inputs) -> &mut Option<Vec<i32>>,
    edits: impl Fn(&AttentionCase) -> Vec<(usize, i32)>,
) -> Outcome {
    let cases = iproduct!(kinds, DECODE_AND_PREFILL).map(|(&keys, sq)| {
        let case = AttentionCase::new(&[(sq, 16); 2]).with_keys(keys);
        AttentionCase { ragged: case.ragged || fault == Fault::QOffsets, causal: sq == 1, ..case }
    });
    check_all(
        cases.flat_map(|case| iproduct!([case.clone()], edits(&case).into_iter().enumerate())),
        |(case, (count, (index, value)))| {
            let case = AttentionCase { splits: [None, Some(2)][count % 2], ..case };
            let mut inputs = case.inputs();
            tensor(&mut inputs).iter_mut().for_each(|tensor| tensor[index] = value);
            is_reported(target, &case, &inputs, fault)
                .map_err(|error| error.context(format!("entry {index} is {value}")))
        },
    )
}

fn lengths(target: &Target) -> Outcome {
    let edits = |_: &_| vec![(1, 17), (0, -1), (1, i32::MAX), (0, i32::MIN)];
    spoil(
        target,
        &[Keys::Cache, Keys::Paged(16), Keys::Paged(4)],
        Fault::KvLength,
        |inputs| &mut inputs.kv_lens,
        edits,
    )
}

fn page_ids(target: &Target) -> Outcome {
    let edits = |case: &AttentionCase| {
        let (pages, last) = (case.kv_shape()[0] as i32, 2 * case.table_width() - 1);
        vec![(0, pages), (last, pages), (last, -1), (0, i32::MAX), (0, i32::MIN)]
    };
    spoil(target, &[Keys::Paged(16), Keys::Paged(4)], Fault::PageId, |inputs| &mut inputs.page_table, edits)
}

/// Only the first query's window reaches the bad page, so the other queries' rows are right.
fn rows_beside_a_bad_page(target: &Target) -> Outcome {
    check_all(iproduct!([64, 128], [4, 16]), |(d, page)| {
        let case = AttentionCase::new(&[(4, 304)]).with_keys(Keys::Paged(page));
        let window = (Some(301 - page), Some(0));
        let case = AttentionCase { heads: (4, 1), d, window, splits: Some(1), ..case };
        let (good, mut bad) = (case.inputs(), case.inputs());
        bad.page_table.iter_mut().for_each(|table| table[0] = -1);
        case.watched(target, || {
            let mut loaded = Loaded::new(&case, target, &bad)?;
            loaded.launch()?;
            let (outputs, faults) = loaded.finish_with_faults()?;
            ensure!(faults.contains(Fault::PageId), "the status word holds {faults:?}");
            case.verify_tokens(&good, &outputs, &[1, 2, 3])
        })
    })
}

/// Edits to `[0, total / 2, total]` that leave the tensor or make the offsets fall.
fn bad_offsets(total: usize) -> Vec<(usize, i32)> {
    vec![(2, total as i32 + 1), (0, -1), (2, 0), (1, i32::MAX), (1, i32::MIN), (0, total as i32)]
}

fn query_offsets(target: &Target) -> Outcome {
    let edits = |case: &AttentionCase| bad_offsets(case.q_shape()[1]);
    spoil(target, &[Keys::Ragged, Keys::Paged(16)], Fault::QOffsets, |inputs| &mut inputs.q_offsets, edits)
}

fn key_offsets(target: &Target) -> Outcome {
    spoil(target, &[Keys::Ragged], Fault::KvOffsets, |inputs| &mut inputs.kv_offsets, |_| bad_offsets(32))
}

fn lengths_above_their_bounds(target: &Target) -> Outcome {
    let cases = [
        (Keys::Ragged, (1, 300), Fault::QOffsets),
        (Keys::Ragged, (149, 300), Fault::QOffsets),
        (Keys::Ragged, (150, 10), Fault::KvOffsets),
        (Keys::Cache, (150, 299), Fault::KvLength),
        (Keys::Paged(16), (150, 10), Fault::KvLength),
    ];
    check_all(iproduct!(cases, [None, Some(3)]), |((keys, bounds, fault), splits)| {
        let case = AttentionCase {
            bounds: Some(bounds),
            splits,
            ..AttentionCase::new(&[(1, 5), (150, 300)]).with_keys(keys)
        };
        is_reported(target, &case, &case.inputs(), fault)
    })
}

fn offsets_with_lengths_or_pages(target: &Target) -> Outcome {
    // The first sequence's length outgrows its room, its offsets fall, and cumulative lengths outgrow the table.
    let cases = [
        (Keys::Ragged, true, 15, Fault::KvLength),
        (Keys::Ragged, true, -1, Fault::KvOffsets),
        (Keys::Paged(16), true, 15, Fault::KvLength),
        (Keys::Paged(16), false, 17, Fault::KvOffsets),
        (Keys::Paged(4), false, i32::MAX, Fault::KvOffsets),
    ];
    check_all(iproduct!(cases, DECODE_AND_PREFILL), |((keys, lens, offset, fault), sq)| {
        let case =
            AttentionCase { lens, more_indices: true, ..AttentionCase::new(&[(sq, 16); 2]).with_keys(keys) };
        let mut inputs = case.inputs();
        inputs.kv_offsets.iter_mut().for_each(|offsets| offsets[1] = offset);
        is_reported(target, &case, &inputs, fault)
    })
}

/// Spans may hold anything, and a sequence with more queries than the tree has rows is bad.
fn with_extensions(target: &Target) -> Outcome {
    check_all([None, Some(Scales::PerHead)], |fp8| {
        let case = AttentionCase::new(&[(3, 40), (5, 20)]).with_keys(Keys::Paged(16));
        let case = AttentionCase { fp8, tree: true, spans: 1, causal: true, ..case };
        let inputs = Inputs { spans: Some(vec![i32::MIN, i32::MAX, i32::MAX, i32::MIN]), ..case.inputs() };
        is_reported(
            target,
            &case,
            &Inputs { q_offsets: Some(vec![0, 6, 8]), ..inputs.clone() },
            Fault::QOffsets,
        )?;
        is_reported(
            target,
            &case,
            &Inputs { kv_lens: Some(vec![40, 49]), ..inputs.clone() },
            Fault::KvLength,
        )?;
        is_reported(target, &case, &Inputs { page_table: Some(vec![7; 6]), ..inputs }, Fault::PageId)
    })
}
