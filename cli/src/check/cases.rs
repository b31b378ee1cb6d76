//! The jobs of `check`, and attention's among them. They are ragged in every size, and small enough to simulate.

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
    let mut job = Attention { q, k, v, ..Attention::default() };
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
    ]
}
