//! The embedding lookup, and the step to the next token.

use ferrofuse::DType::{Bf16, F16};
use ferrofuse::Fault;
use ferrofuse_tests::layer::{AdvanceCase, EmbeddingCase};
use ferrofuse_tests::{Case, Layout, Outcome, Suite, Target, check_all, check_cases, name, register};

use super::{bad_indices, skips_and_reports};
use crate::determinism::replays;

pub fn register(suite: &mut Suite) {
    suite.seeded(&name!(random_embedding), 200, 24, |target, seed| {
        EmbeddingCase::draw(seed).check(target).map(drop)
    });
    suite.seeded(&name!(random_advance), 100, 24, |target, seed| {
        AdvanceCase::draw(seed).check(target).map(drop)
    });
    register!(suite.each_path: bad_token_ids, no_next_position, bad_pages, empty, graph);
    register!(suite.alone: far_strides);
}

fn bad_token_ids(target: &Target) -> Outcome {
    let case = EmbeddingCase::new(Bf16, [11, 2100], 4);
    check_all(bad_indices(11).into_iter().chain([-1]), |id| {
        let mut inputs = case.inputs();
        inputs.1[2] = id;
        skips_and_reports(target, &case, &inputs, &[Fault::TokenId])
    })?;
    let no_table = EmbeddingCase::new(F16, [0, 8], 2);
    skips_and_reports(target, &no_table, &no_table.inputs(), &[Fault::TokenId])
}

/// The table's last slot is taken, or the next position or its key length is not an `i32` from 0 up.
fn no_next_position(target: &Target) -> Outcome {
    let cases =
        [(true, 47), (true, -2), (true, i32::MAX), (false, -2), (false, i32::MAX - 1), (false, i32::MAX)];
    check_all(cases, |(slots, position)| {
        let case = AdvanceCase { slots, ..AdvanceCase::new(5) };
        let mut inputs = case.inputs();
        inputs.0[0][0] = position;
        skips_and_reports(target, &case, &inputs, &[Fault::Position])
    })
}

/// A page is negative, or so large that its slots are not `i32`s.
fn bad_pages(target: &Target) -> Outcome {
    let case = AdvanceCase::new(5);
    check_all([-1, i32::MIN, 1 << 27, 1 << 28], |page| {
        let mut inputs = case.inputs();
        inputs.1[..case.pages].fill(page);
        skips_and_reports(target, &case, &inputs, &[Fault::PageId])
    })
}

fn empty(target: &Target) -> Outcome {
    check_cases(target, [EmbeddingCase::new(F16, [3, 8], 0), EmbeddingCase::new(F16, [3, 0], 2)])?;
    check_cases(target, [AdvanceCase::new(0)])
}

fn graph(target: &Target) -> Outcome {
    replays(target, &[0, 1].map(|seed| EmbeddingCase { seed, ..EmbeddingCase::new(Bf16, [50, 64], 4) }))?;
    replays(target, &[0, 1].map(|seed| AdvanceCase { seed, ..AdvanceCase::new(4) }))
}

fn far_strides(target: &Target) -> Outcome {
    target.require_memory(17)?;
    check_cases(target, [EmbeddingCase { layout: Layout::Far(0), ..EmbeddingCase::new(F16, [3, 64], 3) }])
}
