//! An attention case's data, with NaN in every slot that no query sees, and a bad id for every such page.

use std::collections::HashMap;
use std::ops::Range;

use ferrofuse::reference::e4m3;

use super::masks::Masks;
use super::{AttentionCase, Keys, Scales};
use crate::{Halves, Random};

/// The arguments' contents, dense and not yet rounded. Those that the case does not use are `None`.
#[derive(Clone)]
pub struct Inputs {
    pub q: Vec<f32>,
    pub k: Vec<f32>,
    /// Empty if V is a view of K.
    pub v: Vec<f32>,
    /// K's and V's, if they are to be divided by these and rounded to FP8.
    pub scales: Option<[Vec<f32>; 2]>,
    pub slopes: Option<Vec<f32>>,
    pub tree: Option<Vec<u8>>,
    pub spans: Option<Vec<i32>>,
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
        let sinks = case.sinks.then(|| {
            let sinks = Vec::from_iter(random.normals(case.heads.0).iter().map(|x| 3.0 * x + 2.0));
            case.sink_type.map_or(sinks.clone(), |dtype| Halves::new(dtype, &sinks).to_f32())
        });
        let slopes = case.alibi.then(|| (0..case.heads.0).map(|_| (-8.0 * random.unit()).exp2()).collect());
        // The least of these scales saturate some values, and the largest make many codes subnormal.
        let scales = case.fp8.map(|scales| {
            let count = if scales == Scales::PerHead { case.heads.1 } else { 1 };
            [(); 2].map(|()| (0..count).map(|_| (12.0 * random.unit() - 8.0).exp2()).collect())
        });
        let (q_starts, kv_starts) = (case.q_starts(), case.kv_starts());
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

        let v_shape = if case.v_in_k { [0; 4] } else { case.with_v_head_dim(kv_shape) };
        let [mut q, mut k, mut v] =
            [q_shape, kv_shape, v_shape].map(|shape| vec![f32::NAN; shape.iter().product()]);
        let [q_width, k_width, v_width] = [q_shape, kv_shape, v_shape].map(|shape| shape[2] * shape[3]);
        let (mut repeats, mut reaches) = (HashMap::new(), Vec::new());
        let (mut tree, mut spans) = (Vec::new(), Vec::new());
        for (sequence, &(sq, sk)) in case.lengths.0.iter().enumerate() {
            let repeat = repeats.entry((sq, sk)).and_modify(|count| *count += 1).or_insert(0);
            let mix = |seed: u64, part: usize| Random::new(seed).seed() << 32 | part as u64;
            let mut random = Random::new([sq, sk, *repeat].into_iter().fold(case.seed, mix));
            q[q_starts[sequence] * q_width..][..sq * q_width].copy_from_slice(&random.normals(sq * q_width));
            let masks = Masks::draw(case, (sq, sk), &mut random);
            reaches.push(masks.reach(case, (sq, sk)));
            for key in reaches[sequence].clone().filter(|&key| masks.shows(case, (sq, sk), key)) {
                let slot = slots[sequence][key];
                k[slot * k_width..][..k_width].copy_from_slice(&random.normals(k_width));
                v[slot * v_width..][..v_width].copy_from_slice(&random.normals(v_width));
            }
            tree.extend(masks.tree);
            spans.extend(masks.spans.into_flattened());
        }
        page_table.iter_mut().for_each(|table| free_unseen_pages(case, &reaches, table, &mut random));
        let narrow = |values: &[usize]| values.iter().map(|&value| value as i32).collect();
        Self {
            q,
            k,
            v,
            scales,
            slopes,
            tree: case.tree.then_some(tree),
            spans: (case.spans > 0).then_some(spans),
            sinks,
            q_offsets: case.ragged.then(|| narrow(&q_starts)),
            kv_offsets: case.has_kv_offsets().then(|| narrow(&kv_starts)),
            kv_lens: case.has_lens().then(|| slots.iter().map(|slots| slots.len() as i32).collect()),
            page_table,
            slots,
        }
    }

    /// The codes of K and V, if the case has an FP8 cache.
    pub(super) fn codes(&self, case: &AttentionCase) -> Option<[Vec<u8>; 2]> {
        let [k_scales, v_scales] = self.scales.as_ref()?;
        Some([(&self.k, k_scales, case.d), (&self.v, v_scales, case.v_head_dim())].map(
            |(values, scales, width)| {
                let heads = values.chunks(width).zip(scales.iter().cycle());
                heads.flat_map(|(head, scale)| head.iter().map(move |x| e4m3::code(x / scale))).collect()
            },
        ))
    }
}

fn shuffled_pages(case: &AttentionCase, random: &mut Random) -> Vec<i32> {
    let mut ids: Vec<i32> = (0..case.kv_shape()[0] as i32).collect();
    random.shuffle(&mut ids);
    ids.truncate(case.batch() * case.table_width());
    ids
}

/// Replaces the id of each page outside its sequence's reach by one that does not exist.
fn free_unseen_pages(case: &AttentionCase, reaches: &[Range<usize>], table: &mut [i32], random: &mut Random) {
    let ([pages, size, ..], width) = (case.kv_shape(), case.table_width());
    for (index, id) in table.iter_mut().enumerate() {
        let (seen, first_key) = (&reaches[index / width], index % width * size);
        if seen.start.max(first_key) >= seen.end.min(first_key + size) {
            *id = random.pick(&[-1, i32::MIN, i32::MAX, pages as i32]);
        }
    }
}
