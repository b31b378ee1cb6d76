//! candle-flash-attn's functions. Each fills in the options of a more general one.

#![allow(clippy::too_many_arguments, reason = "the signatures are candle-flash-attn's")]

use candle_core::{Result, Tensor, bail};

use crate::attention::{FlashAttn, Ragged};

/// `softmax(softmax_scale * q kᵀ) v`, for f16 or bf16 tensors of `[batch, tokens, heads, head size]`.
///
/// K and V may have fewer heads than Q, by a whole factor. With `causal`, the last query lines up with the last key.
pub fn flash_attn(q: &Tensor, k: &Tensor, v: &Tensor, softmax_scale: f32, causal: bool) -> Result<Tensor> {
    flash_attn_windowed(q, k, v, softmax_scale, None, causal.then_some(0))
}

/// [`flash_attn`] in which a query sees only so many keys before and after its own position. `None` is no limit.
pub fn flash_attn_windowed(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    softmax_scale: f32,
    window_size_left: Option<usize>,
    window_size_right: Option<usize>,
) -> Result<Tensor> {
    flash_attn_alibi_windowed_softcap(q, k, v, None, softmax_scale, window_size_left, window_size_right, 0.0)
}

/// [`flash_attn`] with ALiBi. `alibi_slopes` is f32, with one slope for each query head.
pub fn flash_attn_alibi(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    alibi_slopes: &Tensor,
    softmax_scale: f32,
    causal: bool,
) -> Result<Tensor> {
    flash_attn_alibi_windowed(q, k, v, alibi_slopes, softmax_scale, None, causal.then_some(0))
}

/// [`flash_attn_windowed`] with [ALiBi](flash_attn_alibi).
pub fn flash_attn_alibi_windowed(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    alibi_slopes: &Tensor,
    softmax_scale: f32,
    window_size_left: Option<usize>,
    window_size_right: Option<usize>,
) -> Result<Tensor> {
    let (left, right) = (window_size_left, window_size_right);
    flash_attn_alibi_windowed_softcap(q, k, v, Some(alibi_slopes), softmax_scale, left, right, 0.0)
}

/// [`flash_attn_windowed`] with optional [ALiBi](flash_attn_alibi), and scores capped as `softcap * tanh(score / softcap)`
/// unless `softcap` is 0.
pub fn flash_attn_alibi_windowed_softcap(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    alibi_slopes: Option<&Tensor>,
    softmax_scale: f32,
    window_size_left: Option<usize>,
    window_size_right: Option<usize>,
    softcap: f32,
) -> Result<Tensor> {
    let (alibi_slopes, softcap) = (alibi_slopes.cloned(), Some(softcap));
    q.apply_op3(k, v, FlashAttn { softmax_scale, alibi_slopes, window_size_left, window_size_right, softcap })
}

/// [`flash_attn`] for sequences of different lengths, which lie end to end in `[tokens, heads, head size]`.
///
/// `seqlens_q` and `seqlens_k` are u32 or i32, and hold `batch + 1` cumulative lengths. No sequence may have more
/// queries than `max_seqlen_q`: the rows of one that does hold no meaningful result. `max_seqlen_k` is not used.
pub fn flash_attn_varlen(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    seqlens_q: &Tensor,
    seqlens_k: &Tensor,
    max_seqlen_q: usize,
    max_seqlen_k: usize,
    softmax_scale: f32,
    causal: bool,
) -> Result<Tensor> {
    let (max_q, max_k, right) = (max_seqlen_q, max_seqlen_k, causal.then_some(0));
    flash_attn_varlen_windowed(q, k, v, seqlens_q, seqlens_k, max_q, max_k, softmax_scale, None, right)
}

/// [`flash_attn_varlen`] with a [window](flash_attn_windowed).
pub fn flash_attn_varlen_windowed(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    seqlens_q: &Tensor,
    seqlens_k: &Tensor,
    max_seqlen_q: usize,
    max_seqlen_k: usize,
    softmax_scale: f32,
    window_size_left: Option<usize>,
    window_size_right: Option<usize>,
) -> Result<Tensor> {
    flash_attn_varlen_alibi_windowed_softcap(
        q,
        k,
        v,
        None,
        seqlens_q,
        seqlens_k,
        max_seqlen_q,
        max_seqlen_k,
        softmax_scale,
        window_size_left,
        window_size_right,
        0.0,
    )
}

/// [`flash_attn_varlen`] with [ALiBi](flash_attn_alibi).
pub fn flash_attn_varlen_alibi(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    alibi_slopes: &Tensor,
    seqlens_q: &Tensor,
    seqlens_k: &Tensor,
    max_seqlen_q: usize,
    max_seqlen_k: usize,
    softmax_scale: f32,
    causal: bool,
) -> Result<Tensor> {
    flash_attn_varlen_alibi_windowed(
        q,
        k,
        v,
        alibi_slopes,
        seqlens_q,
        seqlens_k,
        max_seqlen_q,
        max_seqlen_k,
        softmax_scale,
        None,
        causal.then_some(0),
    )
}

/// [`flash_attn_varlen_windowed`] with [ALiBi](flash_attn_alibi).
pub fn flash_attn_varlen_alibi_windowed(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    alibi_slopes: &Tensor,
    seqlens_q: &Tensor,
    seqlens_k: &Tensor,
    max_seqlen_q: usize,
    max_seqlen_k: usize,
    softmax_scale: f32,
    window_size_left: Option<usize>,
    window_size_right: Option<usize>,
) -> Result<Tensor> {
    flash_attn_varlen_alibi_windowed_softcap(
        q,
        k,
        v,
        Some(alibi_slopes),
        seqlens_q,
        seqlens_k,
        max_seqlen_q,
        max_seqlen_k,
        softmax_scale,
        window_size_left,
        window_size_right,
        0.0,
    )
}

/// [`flash_attn_varlen`] with the options of [`flash_attn_alibi_windowed_softcap`].
pub fn flash_attn_varlen_alibi_windowed_softcap(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    alibi_slopes: Option<&Tensor>,
    seqlens_q: &Tensor,
    seqlens_k: &Tensor,
    max_seqlen_q: usize,
    max_seqlen_k: usize,
    softmax_scale: f32,
    window_size_left: Option<usize>,
    window_size_right: Option<usize>,
    softcap: f32,
) -> Result<Tensor> {
    let (alibi_slopes, softcap) = (alibi_slopes.cloned(), Some(softcap));
    let _ = max_seqlen_k;
    let op = Ragged {
        options: FlashAttn { softmax_scale, alibi_slopes, window_size_left, window_size_right, softcap },
        offsets: [seqlens_q.clone(), seqlens_k.clone()],
        max_q_len: max_seqlen_q,
        block_table: None,
        spans: None,
    };
    q.apply_op3(k, v, op)
}

/// [`flash_attn_varlen_windowed`] on paged caches, `[pages, page_block_size, heads, head size]`. A page may have any size.
///
/// `block_table` is `[batch, pages of a sequence]`, and `seqlens_k` still holds cumulative lengths. `mm_prefix_ranges`
/// is `[batch, ranges, 2]`: the tokens of each half-open range see each other whatever the window is, as those of an
/// image do.
pub fn flash_attn_varlen_paged_windowed(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    seqlens_q: &Tensor,
    seqlens_k: &Tensor,
    block_table: &Tensor,
    mm_prefix_ranges: Option<&Tensor>,
    max_seqlen_q: usize,
    max_seqlen_k: usize,
    softmax_scale: f32,
    window_size_left: Option<usize>,
    window_size_right: Option<usize>,
    page_block_size: usize,
    softcap: Option<f32>,
) -> Result<Tensor> {
    if k.dims4()?.1 != page_block_size {
        bail!("`page_block_size` is {page_block_size}, but `k` has shape {:?}", k.dims())
    }
    let _ = max_seqlen_k;
    let op = Ragged {
        options: FlashAttn {
            softmax_scale,
            alibi_slopes: None,
            window_size_left,
            window_size_right,
            softcap,
        },
        offsets: [seqlens_q.clone(), seqlens_k.clone()],
        max_q_len: max_seqlen_q,
        block_table: Some(block_table.clone()),
        spans: mm_prefix_ranges.cloned(),
    };
    q.apply_op3(k, v, op)
}
