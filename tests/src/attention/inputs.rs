//! An attention case's data, with NaN in every slot that no query sees, and a bad id for every such page.

use std::collections::HashMap;
use std::ops::Range;

use super::{AttentionCase, Keys, starts};
use crate::Random;

/// The arguments' contents, dense and not yet rounded. Those that the case does not use are `None`.
#[derive(Clone)]
pub struct Inputs {
    pub q: Vec<f32>,
    pub k: Vec<f32>,
    pub v: Vec<f32>,
    pub sinks: Option<Vec<f32>>,
    pub q_offsets: Option<Vec<i32>>,
    pub kv_offsets: Option<Vec<i32>>,
    pub kv_lens: Option<Vec<i32>>,
    pub page_table: Option<Vec<i32>>,
    /// For each sequence, the slot of K and V that holds each of its keys.
    pub slots: Vec<Vec<usize>>,
}

impl Inputs {
    /// A sequence's data depends on the seed and on its own lengths, but not on its place in the batch or on
    /// where keys are kept. So cases that differ only in those can be compared.
    pub(super) fn new(case: &AttentionCase) -> Self {
        let mut random = Random::new(case.seed);
        let sinks = case.sinks.then(|| random.normals(case.heads.0).iter().map(|x| 3.0 * x + 2.0).collect());
        let (q_starts, kv_starts) = (case.q_starts(), starts(case.lengths.0.iter().map(|length| length.1)));
        let (q_shape, kv_shape) = (case.q_shape(), case.kv_shape());
        let mut page_table = matches!(case.keys, Keys::Paged(_)).then(|| shuffled_pages(case, &mut random));
        let slot = |sequence: usize, key: usize| match (case.keys, &page_table) {
            (Keys::Paged(size), Some(table)) => {
                table[sequence * case.table_width() + key / size] as usize * size + key % size
            }
            (Keys::Ragged, _) => kv_starts[sequence] + key,
            _ => sequence * kv_shape[1] + key,
        };
        let slots: Vec<Vec<usize>> = (case.lengths.0.iter().enumerate())
            .map(|(sequence, length)| (0..length.1).map(|key| slot(sequence, key)).collect())
            .collect();

        let [mut q, mut k, mut v] =
            [q_shape, kv_shape, kv_shape].map(|shape| vec![f32::NAN; shape.iter().product()]);
        let (q_width, kv_width) = (case.heads.0 * case.d, case.heads.1 * case.d);
        let mut repeats = HashMap::new();
        for (sequence, &(sq, sk)) in case.lengths.0.iter().enumerate() {
            let repeat = repeats.entry((sq, sk)).and_modify(|count| *count += 1).or_insert(0);
            let mix = |seed: u64, part: usize| Random::new(seed).seed() << 32 | part as u64;
            let mut random = Random::new([sq, sk, *repeat].into_iter().fold(case.seed, mix));
            q[q_starts[sequence] * q_width..][..sq * q_width].copy_from_slice(&random.normals(sq * q_width));
            for slot in &slots[sequence][case.seen_keys(sequence)] {
                k[slot * kv_width..][..kv_width].copy_from_slice(&random.normals(kv_width));
                v[slot * kv_width..][..kv_width].copy_from_slice(&random.normals(kv_width));
            }
        }
        page_table.iter_mut().for_each(|table| free_unseen_pages(case, table, &mut random));
        let narrow = |values: &[usize]| values.iter().map(|&value| value as i32).collect();
        Self {
            q,
            k,
            v,
            sinks,
            q_offsets: case.ragged.then(|| narrow(&q_starts)),
            kv_offsets: (case.keys == Keys::Ragged).then(|| narrow(&kv_starts)),
            kv_lens: case.has_lens().then(|| slots.iter().map(|slots| slots.len() as i32).collect()),
            page_table,
            slots,
        }
    }
}

fn shuffled_pages(case: &AttentionCase, random: &mut Random) -> Vec<i32> {
    let mut ids: Vec<i32> = (0..case.kv_shape()[0] as i32).collect();
    random.shuffle(&mut ids);
    ids.truncate(case.batch() * case.table_width());
    ids
}

/// Replaces the id of each page that no query sees by one that does not exist.
fn free_unseen_pages(case: &AttentionCase, table: &mut [i32], random: &mut Random) {
    let ([pages, size, ..], width) = (case.kv_shape(), case.table_width());
    for (index, id) in table.iter_mut().enumerate() {
        let (seen, first_key) = (case.seen_keys(index / width), index % width * size);
        if seen.start.max(first_key) >= seen.end.min(first_key + size) {
            *id = random.pick(&[-1, i32::MIN, i32::MAX, pages as i32]);
        }
    }
}

impl AttentionCase {
    /// The keys of a sequence that any of its queries sees: all from the start of the first query's window.
    fn seen_keys(&self, sequence: usize) -> Range<usize> {
        let (sq, sk) = self.lengths.0[sequence];
        let start = self.window.0.map_or(0, |left| sk.saturating_sub(sq).saturating_sub(left));
        if sq == 0 { 0..0 } else { start..sk }
    }

    pub(super) fn has_lens(&self) -> bool {
        self.lens && matches!(self.keys, Keys::Cache | Keys::Paged(_))
    }
}
