//! The options that only the extended kernels serve: an FP8 cache, ALiBi, tree masks and two-way spans.

use bytemuck::Zeroable;
use ferrofuse_gpu::abi::Matrix;
use ferrofuse_gpu::abi::attention::{Extensions, MOST_TREE_QUERIES};

use super::check::{check_vector, input};
use super::{Attention, Options};
use crate::runtime::memory::{Argument, Arguments};
use crate::{Float16, KvScales, Result, View, ViewMut};

impl<'a> Attention<'a> {
    /// As [`new`](Self::new), where K and V hold FP8 (e4m3fn) codes. The codes are widened exactly, and their
    /// [scales](KvScales) are applied in `f32`. Both head sizes are multiples of 16.
    pub fn with_fp8_cache<T: Float16>(
        q: impl Into<View<'a, T>>,
        k: impl Into<View<'a, u8>>,
        v: impl Into<View<'a, u8>>,
        scales: KvScales<'a>,
        out: impl Into<ViewMut<'a, T>>,
    ) -> Self {
        let (q, k, v, out) = (q.into().region, k.into().region, v.into().region, out.into().region);
        Self { q, k, v, out, options: Options { kv_scales: Some(scales), ..Options::default() } }
    }

    /// ALiBi: adds `-slopes[h] * |c - j|` to the score of key `j` at query head `h`, after any softcap. `c` is as in
    /// [`causal`](Self::causal), and `slopes` is `[Hq]`.
    pub fn alibi(mut self, slopes: impl Into<View<'a, f32>>) -> Self {
        self.options.alibi = Some(slopes.into().region);
        self
    }

    /// Says which of the last Sq keys each query sees, for speculative decoding: query `i` of sequence `b` sees key
    /// `Sk - Sq + j` only if `mask[b][i][j]` is not 0. It hides no earlier key, and a key must pass the other masks too.
    ///
    /// The mask is `[B, Sq, Sq]`, with Sq up to 64. For ragged queries it is `[B, S, S]`: each sequence uses its top
    /// left corner, and S is a [bound](Self::max_q_len) on their lengths.
    pub fn tree_mask(mut self, mask: impl Into<View<'a, u8>>) -> Self {
        self.options.tree_mask = Some(mask.into().region);
        self
    }

    /// Lets the tokens of a span see each other, whatever the causal mask, the window and the chunks say. Gemma 3
    /// treats images in this way.
    ///
    /// `spans` is `[B, n, 2]`, and holds the `start` and the `end` of ranges `start..end` of each sequence's keys. A query
    /// belongs to those that hold its place `c`. Spans may overlap or reach past the sequence, and empty ones are padding.
    pub fn two_way_spans(mut self, spans: impl Into<View<'a, i32>>) -> Self {
        self.options.spans = Some(spans.into().region);
        self
    }
}

impl Options<'_> {
    fn masks(&self) -> [Option<Argument<'_>>; 3] {
        [
            input(&self.alibi, "alibi"),
            input(&self.tree_mask, "tree_mask"),
            input(&self.spans, "two_way_spans"),
        ]
    }

    pub(super) fn add_extensions<'a>(&'a self, all: &mut Arguments<'a>) {
        all.add(&self.masks());
        self.kv_scales.iter().for_each(|scales| all.add(&scales.arguments()));
    }

    /// Checks the tree mask, if there is one, and gives the most queries that it has rows for. Dense sequences have
    /// `q_len` queries each.
    pub(super) fn check_tree_size(&self, batch: u32, q_len: Option<u32>) -> Result<Option<u32>> {
        let [_, Some(mask), _] = self.masks() else { return Ok(None) };
        let side = q_len.map_or(mask.shape().last().map_or(1, |&side| side.max(1)), |len| len as usize);
        mask.expect_shape(&[batch as usize, side, side], "B, Sq, Sq")?;
        if side > MOST_TREE_QUERIES as usize {
            return Err(mask.bad_shape(format!("a tree has at most {MOST_TREE_QUERIES} queries")));
        }
        mask.expect_rows().map(|()| Some(side as u32))
    }

    /// The extensions, if any is used. The tree mask has passed [`Self::check_tree_size`].
    pub(super) fn check_extensions(
        &self,
        batch: u32,
        q_heads: u32,
        kv_heads: u32,
    ) -> Result<Option<Extensions>> {
        let [alibi, tree, spans] = self.masks();
        let span_count = match spans.as_ref().map(|spans| (spans, spans.shape())) {
            None => 0,
            Some((spans, &[rows, count, 2])) if rows == batch as usize => {
                spans.expect_rows().map(|()| count as u32)?
            }
            Some((spans, _)) => {
                return Err(
                    spans.bad_shape(format!("it must be [{batch}, n, 2]: starts and ends for each sequence"))
                );
            }
        };
        let matrices = |tensor: Option<Argument<'_>>| {
            tensor.map_or(Matrix::zeroed(), |tensor| {
                let [batch_stride, row_stride] =
                    [0, 1].map(|dim| tensor.stride(dim) * tensor.dtype.bytes() as u64);
                Matrix { address: tensor.address, row_stride, batch_stride }
            })
        };
        let [k_scales, v_scales] =
            self.kv_scales.map_or(Ok(Zeroable::zeroed()), |scales| scales.check(kv_heads))?;
        let extensions = Extensions {
            k_scales,
            v_scales,
            slopes: check_vector(alibi, q_heads as usize, "one for each query head")?.unwrap_or(0),
            tree: matrices(tree),
            spans: matrices(spans),
            span_count,
            is_fp8: self.kv_scales.is_some().into(),
        };
        let is_used = self.kv_scales.is_some() || alibi.is_some() || tree.is_some() || span_count > 0;
        Ok(is_used.then_some(extensions))
    }
}
