//! Two layers split over any number of devices. Rank `r` works on `streams[r]`, and every rank ends with the whole
//! result, which is checked against the reference for the layer in one piece.

use std::ops::Range;

use ferrofuse::reference::{self, Pick};
use ferrofuse::{Attention, Buffer, DualGemm, Element, Linear, Merge, Stream, bf16};

use crate::common::{Result, check, random};

/// How ranks exchange data. Each slice has one buffer for each rank, and each call is ordered on the ranks' streams.
pub trait Collectives {
    /// Replaces each buffer by the sum of all.
    fn all_reduce(&self, buffers: &mut [Buffer<f32>]) -> Result;

    /// Gives each rank all the buffers, stacked along a new first dimension.
    fn all_gather<T: Element>(&self, buffers: &[Buffer<T>]) -> Result<Vec<Buffer<T>>>;
}

/// Rank `rank`'s share of `total`, in whole multiples of `unit`. Shares need not be equal.
fn share(total: usize, unit: usize, rank: usize, ranks: usize) -> Range<usize> {
    let start = |rank| total / unit * rank / ranks * unit;
    start(rank)..start(rank + 1)
}

/// The columns `range` of a row-major matrix.
fn columns(matrix: &[bf16], width: usize, range: Range<usize>) -> Vec<bf16> {
    matrix.chunks(width).flat_map(|row| &row[range.clone()]).copied().collect()
}

/// A gated MLP in tensor parallel. Each rank computes some columns of the hidden activations, which need no
/// exchange, and multiplies them by its slice of the down projection. One all-reduce adds the partial results.
pub fn mlp(streams: &[Stream], collectives: &impl Collectives) -> Result {
    let (tokens, width, intermediate) = (8, 128, 64 * (streams.len() + 2));
    let x = random(1, tokens * width, 1.0);
    let [gate, up, down] = [2, 3, 4].map(|seed| random(seed, intermediate * width, 0.2));

    let (mut hiddens, mut outputs) = (Vec::new(), Vec::new());
    for (rank, stream) in streams.iter().enumerate() {
        let mine = share(intermediate, 64, rank, streams.len());
        let rows = |weights: &[bf16]| {
            Buffer::from_slice(stream, &weights[mine.start * width..mine.end * width], &[mine.len(), width])
        };
        let (gate, up) = (rows(&gate)?, rows(&up)?);
        let down = columns(&down, intermediate, mine.clone());
        let down = Buffer::from_slice(stream, &down, &[width, mine.len()])?;
        let x = Buffer::from_slice(stream, &x, &[tokens, width])?;

        let mut hidden = Buffer::<bf16>::uninit(stream.device(), &[tokens, mine.len()])?;
        // In f32, the partial results are not rounded to 16 bits once for each rank.
        let mut output = Buffer::<f32>::uninit(stream.device(), &[tokens, width])?;
        DualGemm::new(&x, &gate, &up, &mut hidden).run(stream)?;
        Linear::new(&hidden, &down, &mut output).run(stream)?;
        hiddens.push(hidden);
        outputs.push(output);
    }
    collectives.all_reduce(&mut outputs)?;

    // Only the check puts the hidden activations together.
    let mut hidden = vec![Vec::new(); tokens];
    for (buffer, stream) in hiddens.iter().zip(streams) {
        let slice = buffer.to_vec(stream)?;
        hidden.iter_mut().zip(slice.chunks(buffer.shape()[1])).for_each(|(row, piece)| row.extend(piece));
    }
    let hidden: Vec<bf16> = hidden.concat();
    let gated = reference::DualGemm::new(&x, &gate, &up, [tokens, intermediate, width]);
    check("hidden activations", &gated.evaluate(Pick::All, Pick::All)?, &hidden)?;
    let projected = reference::Linear::new(&hidden, &down, [tokens, width, intermediate]);
    let expected = projected.evaluate(Pick::All, Pick::All)?;
    for (rank, (output, stream)) in outputs.iter().zip(streams).enumerate() {
        check(&format!("MLP on rank {rank}"), &expected, &output.to_vec(stream)?)?;
    }
    Ok(())
}

/// A decode step in context parallel. Each rank holds some of every sequence's keys and values, and attends to those
/// alone. The ranks then gather their outputs and LSEs, and each merges them all.
pub fn attention(streams: &[Stream], collectives: &impl Collectives) -> Result {
    let (batch, keys, heads, kv_heads, head_dim) = (2, 50 * streams.len() + 11, 4, 2, 64);
    let (q_shape, key_width) = ([batch, 1, heads, head_dim], kv_heads * head_dim);
    let q = random(5, batch * heads * head_dim, 3.0);
    let [k, v] = [6, 7].map(|seed| random(seed, batch * keys * key_width, 1.0));

    let (mut outputs, mut lses) = (Vec::new(), Vec::new());
    for (rank, stream) in streams.iter().enumerate() {
        let mine = share(keys, 1, rank, streams.len());
        let cache = |all: &[bf16]| {
            let slice = columns(all, keys * key_width, mine.start * key_width..mine.end * key_width);
            Buffer::from_slice(stream, &slice, &[batch, mine.len(), kv_heads, head_dim])
        };
        let (q, k, v) = (Buffer::from_slice(stream, &q, &q_shape)?, cache(&k)?, cache(&v)?);
        let mut output = Buffer::<bf16>::uninit(stream.device(), &q_shape)?;
        let mut lse = Buffer::<f32>::uninit(stream.device(), &[batch, heads, 1])?;
        // The newest token sees every key, so no rank needs a mask.
        Attention::new(&q, &k, &v, &mut output).lse(&mut lse).run(stream)?;
        outputs.push(output);
        lses.push(lse);
    }
    let gathered = collectives.all_gather(&outputs)?.into_iter().zip(collectives.all_gather(&lses)?);

    let whole = reference::Attention::new(&q, &k, &v, q_shape, [batch, keys, kv_heads, head_dim]);
    let expected = whole.evaluate(Pick::All, Pick::All)?.out;
    for (rank, ((mut outputs, mut lses), stream)) in gathered.zip(streams).enumerate() {
        let (output, outputs) = outputs.view_mut().split_at(0, 1)?;
        let (lse, lses) = lses.view_mut().split_at(0, 1)?;
        let (mut output, mut lse) = (output.index(0, 0)?, lse.index(0, 0)?);
        // Every rank merges in the same order, and so gets the same bits.
        for other in 0..streams.len() - 1 {
            let other = (outputs.as_view().index(0, other)?, lses.as_view().index(0, other)?);
            Merge::in_place((output.reborrow(), lse.reborrow()), other).run(stream)?;
        }
        check(&format!("attention on rank {rank}"), &expected, &output.as_view().to_vec(stream)?)?;
    }
    Ok(())
}
