//! Attention, and the merge of its partial results: the public calls.

mod check;
mod choose;
mod extensions;
mod launch;
mod lists;
mod merge;
mod mma_tiles;
mod params;
mod plan;
mod prefetch;
mod problem;
mod tma_tiles;
mod work_list;

pub(crate) use check::MAX_LATENT_HEAD_DIM;
pub use merge::Merge;
pub use work_list::WorkList;

use crate::ops::operation::operation_methods;
use crate::runtime::memory::Region;
use crate::{ArgumentKind, DType, Device, Float16, KvScales, Result, Status, View, ViewMut};

/// `O = softmax(scale * Q Kᵀ) V`, for prefill and for decode. Layouts and masks follow FlashAttention-3.
///
/// | | Dense | Ragged | Paged |
/// |---|---|---|---|
/// | `q`, `out` | `[B, Sq, Hq, D]` | `[total, Hq, D]` with [`q_offsets`](Self::q_offsets) | |
/// | `k`, `v` | `[B, Sk, Hkv, D]` | `[total, Hkv, D]` with [`kv_offsets`](Self::kv_offsets) | `[pages, page, Hkv, D]` with a [`page_table`](Self::page_table) |
///
/// Query head `h` uses key head `h / (Hq / Hkv)`. D is a multiple of 8, up to 512. `v` and `out` may have a smaller
/// head size, which is also a multiple of 8. Each last stride is 1, and addresses and all other strides are multiples of
/// 16 bytes; heads-first tensors are [permuted](View::permute) views. A row with no visible key gives 0. A slot of a cache
/// that no query sees may hold anything, NaN included. All options combine. Indices that are `u32` are given through
/// [`View::cast`].
///
/// For MLA decode, give the first 512 columns of `k` as `v`: `k.view().slice(3, ..512)?`. The cache is then read once, and
/// D may be up to 576.
///
/// ```
/// use ferrofuse::{Attention, Buffer, Device, SimulatorOptions, f16};
///
/// let stream = Device::simulator(SimulatorOptions::new()).stream()?;
/// let (tokens, head_dim) = (16, 64);
/// let q = Buffer::<f16>::zeros(&stream, &[1, tokens, 4, head_dim])?;
/// let k = Buffer::<f16>::zeros(&stream, &[1, tokens, 2, head_dim])?;
/// let v = Buffer::from_slice(&stream, &vec![f16::ONE; k.len()], k.shape())?;
/// let mut out = Buffer::zeros(&stream, q.shape())?;
///
/// Attention::new(&q, &k, &v, &mut out).causal(true).run(&stream)?;
/// assert!(out.to_vec(&stream)?.iter().all(|&x| x == f16::ONE));
/// # Ok::<(), ferrofuse::Error>(())
/// ```
#[derive(Debug)]
#[must_use = "an operation does nothing until it is run"]
pub struct Attention<'a> {
    q: Region<'a>,
    k: Region<'a>,
    v: Region<'a>,
    out: Region<'a>,
    options: Options<'a>,
}

#[derive(Debug, Default)]
struct Options<'a> {
    scale: Option<f32>,
    causal: bool,
    window: [Option<usize>; 2],
    chunk: Option<usize>,
    softcap: Option<f32>,
    splits: Option<usize>,
    batch_invariant: bool,
    max_q_len: Option<usize>,
    max_kv_len: Option<usize>,
    sinks: Option<Region<'a>>,
    kv_scales: Option<KvScales<'a>>,
    alibi: Option<Region<'a>>,
    tree_mask: Option<Region<'a>>,
    spans: Option<Region<'a>>,
    lse: Option<Region<'a>>,
    q_offsets: Option<Region<'a>>,
    kv_offsets: Option<Region<'a>>,
    kv_lens: Option<Region<'a>>,
    page_table: Option<Region<'a>>,
    status: Option<Region<'a>>,
    work_list: Option<work_list::Lent<'a>>,
}

impl<'a> Attention<'a> {
    /// Describes unmasked attention. Nothing is checked until it is planned or run.
    pub fn new<T: Float16>(
        q: impl Into<View<'a, T>>,
        k: impl Into<View<'a, T>>,
        v: impl Into<View<'a, T>>,
        out: impl Into<ViewMut<'a, T>>,
    ) -> Self {
        let (q, k, v, out) = (q.into().region, k.into().region, v.into().region, out.into().region);
        Self { q, k, v, out, options: Options::default() }
    }

    /// Multiplies the scores by `scale`, any finite number, instead of by `1 / sqrt(D)`.
    pub fn scale(mut self, scale: f32) -> Self {
        self.options.scale = Some(scale);
        self
    }

    /// Shows query `i` only the keys up to `c = i + Sk - Sq`, by its own sequence's lengths.
    pub fn causal(mut self, causal: bool) -> Self {
        self.options.causal = causal;
        self
    }

    /// Shows a query only keys `c - left ..= c + right`, with `c` as in [`causal`](Self::causal). `None` leaves
    /// that side unbounded. The cost follows the window, not the sequence.
    pub fn window(mut self, left: Option<usize>, right: Option<usize>) -> Self {
        self.options.window = [left, right];
        self
    }

    /// Cuts each sequence into chunks of `keys` keys, and shows a query only the keys of its own, as Llama 4 does: those with
    /// `j / keys == c / keys`, with `c` as in [`causal`](Self::causal). The cost follows the chunk, not the sequence.
    pub fn chunk(mut self, keys: usize) -> Self {
        self.options.chunk = Some(keys);
        self
    }

    /// Replaces each scaled score by `cap * tanh(score / cap)`, before the mask. `cap` is positive, or 0 to
    /// leave the scores as they are. With [ALiBi](Self::alibi), a cap lies within 1e-30 to 1e30.
    pub fn softcap(mut self, cap: f32) -> Self {
        self.options.softcap = Some(cap);
        self
    }

    /// Adds one logit for each query head, `[Hq]`, to the softmax's denominator. It is not scaled.
    pub fn sinks(mut self, sinks: impl Into<View<'a, f32>>) -> Self {
        self.options.sinks = Some(sinks.into().region);
        self
    }

    /// As [`sinks`](Self::sinks), in a 16-bit type. It need not be that of `q`.
    pub fn half_sinks<T: Float16>(mut self, sinks: impl Into<View<'a, T>>) -> Self {
        self.options.sinks = Some(sinks.into().region);
        self
    }

    /// Also writes the natural log of each row's denominator, sink included: `[B, Hq, Sq]`, or `[Hq, total]` for
    /// ragged queries. A row with no visible key gets its sink, or else -inf.
    pub fn lse(mut self, lse: impl Into<ViewMut<'a, f32>>) -> Self {
        self.options.lse = Some(lse.into().region);
        self
    }

    /// Makes the queries ragged: sequence `b` has rows `offsets[b]..offsets[b + 1]` of `q` and `out`.
    pub fn q_offsets(mut self, offsets: impl Into<View<'a, i32>>) -> Self {
        self.options.q_offsets = Some(offsets.into().region);
        self
    }

    /// Makes the keys ragged: sequence `b` has rows `offsets[b]..offsets[b + 1]` of `k` and `v`. With
    /// [`kv_lens`](Self::kv_lens) it uses only the first of those. With a [`page_table`](Self::page_table) the offsets are
    /// cumulative lengths, and only their differences count.
    pub fn kv_offsets(mut self, offsets: impl Into<View<'a, i32>>) -> Self {
        self.options.kv_offsets = Some(offsets.into().region);
        self
    }

    /// Says how many keys of each sequence's cache are in use, `[B]`. Without it, all are.
    pub fn kv_lens(mut self, lens: impl Into<View<'a, i32>>) -> Self {
        self.options.kv_lens = Some(lens.into().region);
        self
    }

    /// Makes the cache paged, at any page size: key `j` of sequence `b` is slot `j % page` of page
    /// `table[b][j / page]`. The table is `[B, max_pages]`; the entry of a page that no query sees
    /// may be anything.
    pub fn page_table(mut self, table: impl Into<View<'a, i32>>) -> Self {
        self.options.page_table = Some(table.into().region);
        self
    }

    /// Promises that no sequence has more queries than this. Ragged lengths are on the device, so the kernel is
    /// chosen by this bound, which is otherwise all of `q`: give it for decode. A longer sequence is a
    /// [`Fault`](crate::Fault).
    pub fn max_q_len(mut self, len: usize) -> Self {
        self.options.max_q_len = Some(len);
        self
    }

    /// Promises that no sequence has more keys than this. The split count is chosen by this bound, which is
    /// otherwise the cache's capacity. A longer sequence is a [`Fault`](crate::Fault).
    pub fn max_kv_len(mut self, len: usize) -> Self {
        self.options.max_kv_len = Some(len);
        self
    }

    /// Forces the algorithm, which is otherwise chosen for speed. 1 is the single pass. More is split-K: that
    /// many ranges of keys, up to 4,096, whose partial results are then added up. On Hopper a
    /// few of them may need neither a second launch nor a workspace.
    pub fn splits(mut self, splits: usize) -> Self {
        self.options.splits = Some(splits);
        self
    }

    /// Makes each sequence's bits independent of the other sequences in its batch, at some cost in speed.
    pub fn batch_invariant(mut self, invariant: bool) -> Self {
        self.options.batch_invariant = invariant;
        self
    }

    /// Reports bad lengths, offsets and page ids in `status`.
    pub fn status(mut self, status: &'a Status) -> Self {
        self.options.status = Some(status.region());
        self
    }

    /// Takes the division of the work from `list`, which spares the launch that would compute it. The list must have
    /// been [made](WorkList::new) for calls like this one, and [updated](WorkList::update) from its lengths and offsets.
    pub fn work_list(mut self, list: &'a mut WorkList) -> Self {
        self.options.work_list = Some(list.lend());
        self
    }

    /// Loads every kernel that attention and [`Merge`] can need for this type and head size of Q, so that no later
    /// call waits for the driver's compiler. It leaves out those of [`warm_up_extended`](Self::warm_up_extended).
    pub fn warm_up(device: &Device, dtype: DType, head_dim: usize) -> Result<()> {
        Self::load_kernels(device, dtype, head_dim, false)
    }

    /// Does the same for calls with an [FP8 cache](Self::with_fp8_cache), [ALiBi](Self::alibi), a
    /// [tree mask](Self::tree_mask) or [two-way spans](Self::two_way_spans), which have kernels of their own.
    pub fn warm_up_extended(device: &Device, dtype: DType, head_dim: usize) -> Result<()> {
        Self::load_kernels(device, dtype, head_dim, true)
    }

    fn load_kernels(device: &Device, dtype: DType, head_dim: usize, is_extended: bool) -> Result<()> {
        if !matches!(dtype, DType::F16 | DType::Bf16) {
            return Err(ArgumentKind::Type.error(
                "dtype",
                format!("is {dtype}"),
                "attention takes f16 or bf16",
            ));
        }
        if !check::is_head_dim(head_dim, MAX_LATENT_HEAD_DIM) {
            return Err(ArgumentKind::Shape.error(
                "head_dim",
                format!("is {head_dim}"),
                check::HEAD_DIM_RULE,
            ));
        }
        device.load_all(&plan::kernels_for(dtype, head_dim as u32, is_extended, &device.facts)?)
    }
}

operation_methods!(Attention);
