//! The QKV projection's reference and its accuracy rule.

use super::rope::expected_heads;
use super::{NormWeights, RopeTable};
use crate::reference::compare::Element;
use crate::reference::{Expected, Invalid, Linear, Pick, Values, require};

/// A linear layer whose result is cut into Q, K and V heads, with an optional norm and rotation of those of Q and K.
#[derive(Clone, Copy, Debug)]
pub struct QkvProjection<'a> {
    x: Values<'a>,
    linear: Linear<'a>,
    tokens: usize,
    heads: [usize; 3],
    qk_norm: Option<[NormWeights<'a>; 2]>,
    rope: Option<(RopeTable<'a>, &'a [i32])>,
}

/// What a QKV projection should write for each token.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ExpectedQkv {
    /// `[T, Hq, D]`.
    pub q: Expected,
    /// `[T, Hkv, D]`: the rows of the K cache at the tokens' slots.
    pub k: Expected,
    /// Likewise for the V cache.
    pub v: Expected,
}

impl<'a> QkvProjection<'a> {
    /// `shape` is `x`'s `[T, K]`, `heads` is `[Hq, Hkv, D]`, and `weights` is `[(Hq + 2 Hkv) D, K]`.
    pub fn new(
        x: impl Into<Values<'a>>,
        weights: impl Into<Values<'a>>,
        shape: [usize; 2],
        heads: [usize; 3],
    ) -> Self {
        let (x, [tokens, k], [q_heads, kv_heads, head_dim]) = (x.into(), shape, heads);
        let n = q_heads.saturating_add(kv_heads.saturating_mul(2)).saturating_mul(head_dim);
        Self { x, linear: Linear::new(x, weights, [tokens, n, k]), tokens, heads, qk_norm: None, rope: None }
    }

    /// Scales the product by one number, such as the global scale of NVFP4 weights.
    #[must_use]
    pub fn alpha(self, alpha: &'a [f32]) -> Self {
        Self { linear: self.linear.alpha(alpha), ..self }
    }

    /// Adds a bias of `[(Hq + 2 Hkv) D]` to the product.
    #[must_use]
    pub fn bias(self, bias: &'a [f32]) -> Self {
        Self { linear: self.linear.bias(bias), ..self }
    }

    /// First normalises `x`, as [`Linear::rms_norm`] does.
    #[must_use]
    pub fn rms_norm(self, weights: NormWeights<'a>) -> Self {
        Self { linear: self.linear.rms_norm(weights.weight, weights.eps, weights.offset), ..self }
    }

    /// Normalises each head of Q and of K, before any rotation.
    #[must_use]
    pub fn qk_norm(self, q: NormWeights<'a>, k: NormWeights<'a>) -> Self {
        Self { qk_norm: Some([q, k]), ..self }
    }

    /// Rotates each head of Q and of K by its token's row of the table.
    #[must_use]
    pub fn rope(self, table: RopeTable<'a>, positions: &'a [i32]) -> Self {
        Self { rope: Some((table, positions)), ..self }
    }

    /// Evaluates the picked tokens.
    ///
    /// The projection may be off by what [`Linear`] allows for its f32 value, and may then be rounded once to `x`'s
    /// type. That error is carried through the norm and the rotation, each of which adds its own for f32 arithmetic.
    /// An element may be off by the result, plus one unit in the last place.
    ///
    /// # Errors
    /// If a slice does not fit the sizes, or a position or a picked token is out of range.
    pub fn evaluate(&self, tokens: Pick<'_>) -> Result<ExpectedQkv, Invalid> {
        let [q_heads, kv_heads, head_dim] = self.heads;
        require!(head_dim > 0, "the head size is 0, but must be at least 1");
        self.qk_norm.iter().flatten().try_for_each(|norm| norm.check(head_dim))?;
        self.rope.iter().try_for_each(|(table, positions)| table.check(positions, self.tokens, head_dim))?;

        let mut projection = self.linear.evaluate(tokens, Pick::All)?.into_elements();
        projection.sort_unstable_by_key(|element| element.offset);
        for element in &mut projection {
            element.slack += self.x.precision().ulp(element.value.abs() + element.slack) / 2.0;
        }

        // Q, K and V, as their first head in a row of the projection and their number of heads.
        let sections = [(0, q_heads), (q_heads, kv_heads), (q_heads + kv_heads, kv_heads)];
        let mut results = [const { Vec::new() }; 3];
        for head in projection.chunks_mut(head_dim) {
            let (index, all_heads) = (head[0].offset / head_dim, q_heads + 2 * kv_heads);
            let (token, place) = (index / all_heads, index % all_heads);
            let section = sections.partition_point(|&(first, _)| first <= place) - 1;
            if section < 2 {
                self.qk_norm.iter().for_each(|norms| norms[section].apply(head));
                self.rope.iter().for_each(|(table, positions)| table.apply(head, positions[token]));
            }
            let (first, heads) = sections[section];
            let offsets = (token * heads + place - first) * head_dim..;
            results[section].extend(head.iter().zip(offsets).map(|(&it, offset)| Element { offset, ..it }));
        }
        let [q, k, v] = results;
        let expected = |heads: usize, elements| expected_heads([self.tokens, heads, head_dim], elements);
        Ok(ExpectedQkv { q: expected(q_heads, q), k: expected(kv_heads, k), v: expected(kv_heads, v) })
    }
}
