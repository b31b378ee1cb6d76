//! The jobs of `check`, and attention's among them. They are ragged in every size, and small enough to simulate.

use ferrofuse::reference::e4m3;
use ferrofuse::{bf16, f16};

use super::gemm;
use crate::failure::Result;
use crate::job::{Attention, Half, Input, Job, Tensor};
use crate::random::Random;

pub type Case = (&'static str, Box<dyn Job>);

pub fn normal<T: Half>(random: &mut Random, shape: &[usize], deviation: f32) -> Tensor<T> {
    Tensor::from_fn(shape, || T::round(deviation * random.normal()))
}

pub fn list<T: Copy>(values: &[T]) -> Input
where
    Tensor<T>: Into<Input>,
{
    Tensor::list(values.to_vec()).into()
}

fn attention<T: Half>(q: &[usize], kv: &[usize], options: impl FnOnce(&mut Attention)) -> Box<dyn Job> {
    let random = &mut Random::new(0);
    let [q, k, v] = [q, kv, kv].map(|shape| normal::<T>(random, shape, 1.0).into());
    let mut job = Attention { q, k, v: Some(v), ..Attention::default() };
    options(&mut job);
    Box::new(job)
}

/// Deals all the pages out, shuffled, to sequences of these lengths.
fn in_pages(job: &mut Attention, lengths: &[i32]) {
    let pages = job.k.shape[0];
    let shape = vec![lengths.len(), pages / lengths.len()];
    job.page_table = Some(Tensor { shape, data: Random::new(0).permutation(pages) }.into());
    job.kv_lens = Some(list(lengths));
}

/// Replaces K and V by FP8 codes, with a scale for each of K's two heads and one for V.
fn in_fp8(job: &mut Attention) {
    let random = &mut Random::new(1);
    let [k, v] =
        [(); 2].map(|()| Tensor::from_fn(&job.k.shape, || e4m3::code(20.0 * random.normal())).into());
    (job.k, job.v, job.k_scale, job.v_scale) =
        (k, Some(v), Some(list(&[0.05f32, 0.03])), Some(list(&[0.07f32])));
}

pub fn jobs() -> Result<Vec<Case>> {
    Ok([gemm::dual_gemms()?, gemm::linears()?, attentions()].into_iter().flatten().collect())
}

fn attentions() -> Vec<Case> {
    vec![
        ("attention, f16, D 64", attention::<f16>(&[2, 200, 2, 64], &[2, 230, 2, 64], |_| {})),
        (
            "attention, bf16, D 128, causal, grouped heads",
            attention::<bf16>(&[1, 260, 4, 128], &[1, 300, 2, 128], |job| job.causal = true),
        ),
        (
            "attention, bf16, D 256, window, softcap, sinks",
            attention::<bf16>(&[1, 170, 2, 256], &[1, 170, 1, 256], |job| {
                (job.window, job.softcap) = (Some([Some(70), Some(9)]), Some(5.0));
                job.sinks = Some(list(&[2.5f32, -1.0]));
            }),
        ),
        (
            "attention, f16, D 96, split-K",
            attention::<f16>(&[1, 90, 2, 96], &[1, 600, 2, 96], |job| job.splits = Some(3)),
        ),
        ("attention, bf16, decode", attention::<bf16>(&[1, 1, 7, 128], &[1, 1500, 1, 128], |_| {})),
        (
            "attention, bf16, paged decode",
            attention::<bf16>(&[3, 1, 8, 128], &[90, 16, 2, 128], |job| in_pages(job, &[473, 0, 17])),
        ),
        (
            "attention, f16, ragged and paged, causal",
            attention::<f16>(&[151, 2, 64], &[80, 5, 1, 64], |job| {
                in_pages(job, &[198, 61]);
                (job.causal, job.q_offsets) = (true, Some(list(&[0, 150, 151])));
            }),
        ),
        (
            "attention, bf16, D 192 and 128, chunks",
            attention::<bf16>(&[1, 140, 1, 192], &[1, 200, 1, 192], |job| {
                (job.causal, job.chunk) = (true, Some(96));
                job.v = Some(normal::<bf16>(&mut Random::new(1), &[1, 200, 1, 128], 1.0).into());
            }),
        ),
        (
            "attention, f16, D 512, two-way spans",
            attention::<f16>(&[1, 40, 1, 512], &[1, 70, 1, 512], |job| {
                job.causal = true;
                job.two_way_spans = Some(Tensor { shape: vec![1, 2, 2], data: vec![25, 41, 50, 66] }.into());
            }),
        ),
        (
            "attention, bf16, MLA decode",
            attention::<bf16>(&[2, 2, 16, 576], &[6, 64, 1, 576], |job| {
                in_pages(job, &[150, 17]);
                (job.v, job.v_dim, job.causal) = (None, Some(512), true);
            }),
        ),
        (
            "attention, bf16, FP8 cache, paged decode",
            attention::<bf16>(&[2, 1, 8, 128], &[60, 16, 2, 128], |job| {
                in_pages(job, &[473, 17]);
                in_fp8(job);
            }),
        ),
        (
            "attention, f16, FP8 cache, tree mask, ALiBi",
            attention::<f16>(&[1, 30, 8, 128], &[1, 130, 2, 128], |job| {
                in_fp8(job);
                let tree =
                    (0..900).map(|index| u8::from(index % 30 <= index / 30 && index % 7 < 4)).collect();
                job.tree_mask = Some(Tensor { shape: vec![1, 30, 30], data: tree }.into());
                job.alibi = Some(list(&[1, 2, 3, 4, 5, 6, 7, 8].map(|head| 0.5f32.powi(head))));
            }),
        ),
    ]
}
