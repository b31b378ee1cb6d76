//! The dual GEMMs and attentions of `check`. They are ragged in every size, and small enough to simulate.

use ferrofuse::reference::nvfp4::scales_to_blocked;
use ferrofuse::{ScaleLayout, bf16, f16};

use crate::failure::Result;
use crate::job::{Attention, DualGemm, Gemm, Half, Input, Job, Operand, Tensor};
use crate::random::Random;

pub fn normal<T: Half>(random: &mut Random, shape: &[usize], deviation: f32) -> Tensor<T> {
    Tensor::from_fn(shape, || T::round(deviation * random.normal()))
}

fn list<T: Copy>(values: &[T]) -> Input
where
    Tensor<T>: Into<Input>,
{
    Tensor::list(values.to_vec()).into()
}

/// How an operand of a dual GEMM is stored.
#[derive(Clone, Copy)]
enum Form {
    Dense,
    Nvfp4(ScaleLayout),
}

fn operand<T: Half>(random: &mut Random, form: Form, rows: &[usize], k: usize, size: f32) -> Result<Operand> {
    let shape = |per_byte: usize| [rows, &[k / per_byte]].concat();
    let Form::Nvfp4(layout) = form else {
        return Ok(Input::from(normal::<T>(random, &shape(1), size)).into());
    };
    let codes = Tensor::from_fn(&shape(2), || random.codes());
    let mut scales = Tensor::from_fn(&shape(16), || random.scale());
    if layout == ScaleLayout::Blocked {
        scales = Tensor::list(scales_to_blocked(&scales.data, [1, rows.iter().product(), k], 0x7F)?);
    }
    let global_scale = list(&[size * (0.1 * random.normal()).exp()]);
    Ok(Operand::nvfp4(codes.into(), scales.into(), layout, global_scale))
}

/// `a_rows` and `b_rows` are the shapes of A and of the weights, without K.
fn gemm<T: Half>(
    forms: [Form; 2],
    a_rows: &[usize],
    b_rows: &[usize],
    k: usize,
    offsets: &[i32],
) -> Result<Box<dyn Job>> {
    let random = &mut Random::new(k as u64);
    let a = operand::<T>(random, forms[0], a_rows, k, 1.0)?;
    let mut weights = || operand::<T>(random, forms[1], b_rows, k, (k as f32).sqrt().recip());
    let gemm = Gemm { a, group_offsets: (!offsets.is_empty()).then(|| list(offsets)), ..Gemm::default() };
    Ok(Box::new(DualGemm { gemm, b1: weights()?, b2: weights()?, ..DualGemm::default() }))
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

pub fn jobs() -> Result<Vec<(&'static str, Box<dyn Job>)>> {
    let (rows, blocked) = (Form::Nvfp4(ScaleLayout::Rows), Form::Nvfp4(ScaleLayout::Blocked));
    let (dense, weights) = ([Form::Dense; 2], [Form::Dense, rows]);
    Ok(vec![
        ("dual GEMM, f16", gemm::<f16>(dense, &[200], &[264], 328, &[])?),
        ("dual GEMM, bf16, batched", gemm::<bf16>(dense, &[2, 130], &[2, 136], 192, &[])?),
        ("dual GEMM, bf16, 3 rows", gemm::<bf16>(dense, &[3], &[200], 2048, &[])?),
        ("dual GEMM, f16, unaligned rows", gemm::<f16>(dense, &[70], &[75], 101, &[])?),
        ("dual GEMM, bf16, grouped", gemm::<bf16>(dense, &[180], &[4, 72], 128, &[0, 140, 140, 141, 180])?),
        ("dual GEMM, bf16 x NVFP4, 5 rows", gemm::<bf16>(weights, &[5], &[200], 1024, &[])?),
        ("dual GEMM, f16 x NVFP4", gemm::<f16>(weights, &[150], &[136], 272, &[])?),
        ("dual GEMM, bf16 x NVFP4, grouped", gemm::<bf16>(weights, &[40], &[3, 72], 256, &[0, 31, 31, 40])?),
        ("dual GEMM, NVFP4 x NVFP4, blocked scales", gemm::<f16>([blocked; 2], &[136], &[200], 512, &[])?),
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
    ])
}
