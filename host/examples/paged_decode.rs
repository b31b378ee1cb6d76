//! A server's two phases on one paged cache: a ragged prefill, then decode steps that replay one CUDA graph.

mod common;

use ferrofuse::reference::{self, Pick};
use ferrofuse::{Attention, Buffer, DType, Status, bf16};

const Q_HEADS: usize = 8;
const KV_HEADS: usize = 2;
const HEAD_DIM: usize = 64;
const PAGE: usize = 16;
const CACHE: [usize; 4] = [6, PAGE, KV_HEADS, HEAD_DIM];
/// Two sequences, with three pages each.
const TABLE: [i32; 6] = [4, 0, 3, 1, 5, 2];

fn main() -> common::Result {
    let device = common::device()?;
    let stream = device.stream()?;
    Attention::warm_up(&device, DType::Bf16, HEAD_DIM)?;

    // A model would append to the cache as it goes. Here it is full from the start, and only the lengths grow.
    let [k, v] = [1, 2].map(|seed| common::random(seed, CACHE.iter().product(), 1.0));
    let (k_gpu, v_gpu) = (Buffer::from_slice(&stream, &k, &CACHE)?, Buffer::from_slice(&stream, &v, &CACHE)?);
    let table = Buffer::from_slice(&stream, &TABLE, &[2, 3])?;
    let mut lens = [31, 9];
    let mut lens_gpu = Buffer::from_slice(&stream, &lens, &[2])?;
    let mut status = Status::new(&stream)?;

    let expect = |q: &[bf16], q_shape, offsets: Option<&[i32]>, lens: &[i32]| {
        let mut attention = reference::Attention::new(q, &k, &v, q_shape, CACHE);
        (attention.causal, attention.q_offsets) = (true, offsets);
        (attention.page_table, attention.kv_lens) = (Some(&TABLE[..]), Some(lens));
        attention.evaluate(Pick::All, Pick::All).map(|expected| expected.out)
    };

    // Prefill: both prompts in one call, packed end to end.
    let offsets = [0, 31, 40];
    let q = common::random(3, 40 * Q_HEADS * HEAD_DIM, 1.0);
    let q_gpu = Buffer::from_slice(&stream, &q, &[40, Q_HEADS, HEAD_DIM])?;
    let offsets_gpu = Buffer::from_slice(&stream, &offsets, &[3])?;
    let mut out = Buffer::uninit(&device, q_gpu.shape())?;
    Attention::new(&q_gpu, &k_gpu, &v_gpu, &mut out)
        .causal(true)
        .q_offsets(&offsets_gpu)
        .max_q_len(31)
        .page_table(&table)
        .kv_lens(&lens_gpu)
        .status(&status)
        .run(&stream)?;
    let expected = expect(&q, [1, 40, Q_HEADS, HEAD_DIM], Some(&offsets), &lens)?;
    common::check("prefill", &expected, &out.to_vec(&stream)?)?;

    // Decode: captured once. Each replay reads the queries and the lengths that are on the device by then.
    let q_shape = [2, 1, Q_HEADS, HEAD_DIM];
    let mut q_gpu = Buffer::uninit(&device, &q_shape)?;
    let mut out = Buffer::uninit(&device, &q_shape)?;
    let graph = {
        let mut decode = Attention::new(&q_gpu, &k_gpu, &v_gpu, &mut out)
            .page_table(&table)
            .kv_lens(&lens_gpu)
            .status(&status);
        let mut workspace = Buffer::uninit(&device, &[decode.plan(&device)?.workspace_bytes()])?;
        // SAFETY: no other thread uses the stream.
        unsafe { stream.capture(|| decode.run_with(&stream, &mut workspace)) }?
    };
    for step in 0..3 {
        let q = common::random(4 + step, q_gpu.len(), 1.0);
        lens = lens.map(|len| len + 1);
        q_gpu.copy_from_slice(&stream, &q)?;
        lens_gpu.copy_from_slice(&stream, &lens)?;
        // SAFETY: the graph uses only buffers, and no other thread uses those.
        unsafe { graph.replay(&stream) }?;
        common::check(
            &format!("decode at {lens:?}"),
            &expect(&q, q_shape, None, &lens)?,
            &out.to_vec(&stream)?,
        )?;
    }
    // Had a length or a page id been out of range, this would say so.
    Ok(status.check(&stream)?)
}
