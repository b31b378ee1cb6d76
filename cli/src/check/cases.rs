//! The dual GEMMs and attentions of `check`. They are ragged in every size, and small enough to simulate.

use ferrofuse::reference::nvfp4::scales_to_blocked;
use ferrofuse::{ScaleLayout, bf16, f16};

use crate::failure::Result;
use crate::job::{AttentionJob, DualGemmJob, GlobalScale, Half, Job, Operand, Tensor};
use crate::random::Random;

pub fn normal<T: Half>(random: &mut Random, shape: &[usize], deviation: f32) -> Tensor<T> {
    Tensor::from_fn(shape, || T::round(deviation * random.normal()))
}

/// How an operand of a dual GEMM is stored.
#[derive(Clone, Copy)]
enum Form {
    Dense,
    Nvfp4(ScaleLayout),
}

fn operand<T: Half>(
    random: &mut Random,
    form: Form,
    rows: &[usize],
    k: usize,
    size: f32,
) -> Result<Operand<T>> {
    let shape = |per_byte: usize| [rows, &[k / per_byte]].concat();
    let Form::Nvfp4(layout) = form else { return Ok(Operand::Dense(normal(random, &shape(1), size))) };
    let codes = Tensor::from_fn(&shape(2), || random.codes());
    let mut scales = Tensor::from_fn(&shape(16), || random.scale());
    if layout == ScaleLayout::Blocked {
        scales = Tensor::list(scales_to_blocked(&scales.data, [1, codes.leading(1), k], 0x7F)?);
    }
    let global = GlobalScale { values: vec![size * (0.1 * random.normal()).exp()], divides: false };
    Ok(Operand::Nvfp4 { codes, scales, layout, global: Some(global) })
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
    let mut weights = || operand(random, forms[1], b_rows, k, (k as f32).sqrt().recip());
    let offsets = (!offsets.is_empty()).then(|| Tensor::list(offsets.to_vec()));
    Ok(Box::new(DualGemmJob::<T, T>::new([a, weights()?, weights()?], offsets)))
}

fn attention<T: Half>(q: &[usize], kv: &[usize], options: impl FnOnce(&mut AttentionJob<T>)) -> Box<dyn Job> {
    let random = &mut Random::new(0);
    let mut job = AttentionJob::new(normal(random, q, 1.0), normal(random, kv, 1.0), normal(random, kv, 1.0));
    options(&mut job);
    Box::new(job)
}

/// Deals all the pages out, shuffled, to sequences of these lengths.
fn in_pages<T>(job: &mut AttentionJob<T>, lengths: &[i32]) {
    let pages = job.k.shape[0];
    job.page_table = Some(Tensor {
        shape: vec![lengths.len(), pages / lengths.len()],
        data: Random::new(0).permutation(pages),
    });
    job.kv_lens = Some(Tensor::list(lengths.to_vec()));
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
                (job.window, job.softcap) = ([Some(70), Some(9)], Some(5.0));
                job.sinks = Some(Tensor::list(vec![2.5, -1.0]));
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
                (job.causal, job.q_offsets) = (true, Some(Tensor::list(vec![0, 150, 151])));
            }),
        ),
    ])
}
