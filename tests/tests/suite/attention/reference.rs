//! The index checks of attention's reference.

use anyhow::ensure;
use ferrofuse::reference::{Attention, Pick};
use ferrofuse_tests::{Outcome, Suite, register};

pub fn register(suite: &mut Suite) {
    register!(suite.once: only_pages_that_are_seen_must_exist, checks_follow_the_size_of_the_data);
}

fn only_pages_that_are_seen_must_exist() -> Outcome {
    let (q, v) = (vec![0.0; 2], vec![f32::NAN, 1.0, 4.0, 16.0]);
    let mut problem = Attention::new(&q, &v, &v, [1, 2, 1, 1], [2, 2, 1, 1]);
    // The second sequence has no queries, and the first one's window starts at its fourth key.
    (problem.q_offsets, problem.page_table) = (Some(&[0, 2, 2][..]), Some(&[-1, 0, 1, 7, 7, 7][..]));
    (problem.causal, problem.window_left) = (true, Some(1));
    let out = problem.evaluate(Pick::All, Pick::All)?.out.to_vec();
    ensure!(out == [2.5, 10.0], "{out:?}");

    problem.window_left = Some(3);
    let error = problem.evaluate(Pick::Only(&[]), Pick::All).err();
    ensure!(
        error.as_ref().is_some_and(|error| error.to_string().contains("page_table[0, 0] is -1")),
        "{error:?}"
    );
    Ok(())
}

/// Listing the keys, the sequences, the tokens or the heads of these problems would take terabytes.
fn checks_follow_the_size_of_the_data() -> Outcome {
    let (q, page, table) = (vec![0.0], vec![1.0; 1 << 20], vec![0; 1 << 20]);
    let mut paged = Attention::new(&q, &page, &page, [1, 1, 1, 1], [1, 1 << 20, 1, 1]);
    paged.page_table = Some(&table);
    ensure!(paged.evaluate(Pick::Only(&[]), Pick::All)?.out.values().count() == 0);
    paged.window_left = Some(3);
    ensure!(paged.evaluate(Pick::All, Pick::All)?.out.to_vec() == [1.0]);

    let (none, huge) = (Vec::<f32>::new(), 1 << 40);
    for shape in [[huge, 0, 8, 128], [0, huge, 8, 128], [1, huge, 0, 128], [1, 0, huge, 128]] {
        let expected = Attention::new(&none, &none, &none, shape, shape).evaluate(Pick::All, Pick::All)?;
        ensure!(expected.out.values().count() == 0, "{shape:?}");
    }
    Ok(())
}
