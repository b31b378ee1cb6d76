//! Attention's reference and its accuracy rule.

use std::ops::Range;

use rayon::prelude::*;

use super::compare::Element;
use super::pick::within;
use super::sequences::{Sequence, sequences};
use super::{Expected, Invalid, Pick, Values, dot, require, require_len};

/// `O = softmax(scale * Q K^T) V`. Start from [`Attention::new`], then set the options.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Attention<'a> {
    q: Values<'a>,
    k: Values<'a>,
    v: Values<'a>,
    pub(super) q_shape: [usize; 4],
    pub(super) kv_shape: [usize; 4],
    /// Multiplies the scores; `1 / sqrt(D)` if absent.
    pub scale: Option<f32>,
    /// Query `i` sees no key after its own place, `i + Sk - Sq`.
    pub causal: bool,
    /// How many keys before its own place a query sees; all if absent.
    pub window_left: Option<usize>,
    /// How many keys after its own place a query sees; all if absent.
    pub window_right: Option<usize>,
    /// Scores become `cap * tanh(score / cap)`.
    pub softcap: Option<f32>,
    /// One logit per query head, which joins the softmax's denominator.
    pub sinks: Option<&'a [f32]>,
    /// `B + 1` offsets into the tokens of a ragged Q.
    pub q_offsets: Option<&'a [i32]>,
    /// `B + 1` offsets into the tokens of ragged K and V.
    pub kv_offsets: Option<&'a [i32]>,
    /// How many keys of each sequence are in use.
    pub kv_lens: Option<&'a [i32]>,
    /// `[B, max_pages]` page ids.
    pub page_table: Option<&'a [i32]>,
}

/// What attention, or a merge, should give.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ExpectedAttention {
    /// The output, `[B, Sq, Hq, D]`.
    pub out: Expected,
    /// The natural logarithm of each softmax's denominator, `[B, Hq, Sq]`.
    pub lse: Expected,
}

/// The result for one query token and head.
pub(super) struct Row {
    pub token: usize,
    pub head: usize,
    pub out: Vec<f64>,
    /// The error allowed in each element of `out`.
    pub slack: Vec<f64>,
    pub lse: f64,
}

impl ExpectedAttention {
    /// Lays `rows` out as the two tensors. The LSE may be off by `lse_slack + 1e-5 * |lse|`.
    pub(super) fn from_rows(shape: [usize; 4], rows: &[Row], out_ulps: f64, lse_slack: f64) -> Self {
        let [batch, sq, heads, d] = shape;
        let out = rows.iter().flat_map(|row| {
            let first = (row.token * heads + row.head) * d;
            (0..d).map(move |i| Element { offset: first + i, value: row.out[i], slack: row.slack[i] })
        });
        let lse = rows.iter().map(|row| Element {
            offset: (row.token / sq * heads + row.head) * sq + row.token % sq,
            value: row.lse,
            slack: lse_slack + 1e-5 * row.lse.abs(),
        });
        let [batch, sq, heads, d] = [("batches", batch), ("queries", sq), ("heads", heads), ("columns", d)];
        Self {
            out: Expected::new(&[batch, sq, heads, d], out.collect(), out_ulps),
            lse: Expected::new(&[batch, heads, sq], lse.collect(), 0.0),
        }
    }
}

impl<'a> Attention<'a> {
    /// Unmasked attention. `q_shape` is `[B, Sq, Hq, D]`, and `kv_shape` is `[B, Sk, Hkv, D]` or, with a page
    /// table, `[pages, page size, Hkv, D]`. A ragged tensor's shape is `[1, total, H, D]`.
    pub fn new(
        q: impl Into<Values<'a>>,
        k: impl Into<Values<'a>>,
        v: impl Into<Values<'a>>,
        q_shape: [usize; 4],
        kv_shape: [usize; 4],
    ) -> Self {
        Self {
            q: q.into(),
            k: k.into(),
            v: v.into(),
            q_shape,
            kv_shape,
            scale: None,
            causal: false,
            window_left: None,
            window_right: None,
            softcap: None,
            sinks: None,
            q_offsets: None,
            kv_offsets: None,
            kv_lens: None,
            page_table: None,
        }
    }

    /// Evaluates the picked query tokens, counted through the whole batch, at the picked query heads.
    /// Tokens in no sequence are not evaluated.
    ///
    /// The output may be off by twice the largest error of a plain implementation (three times with a
    /// softcap), plus one rounding of the largest output. That implementation rounds its scores, its
    /// probabilities and its output to Q's type. A row that sees no key must be exactly zero. The LSE may be
    /// off by `2e-3 + 1e-5 * |lse|`, with `2e-2` under a softcap.
    ///
    /// # Errors
    /// If a slice does not fit its shape, or a length, offset, page id or picked index is out of range.
    pub fn evaluate(&self, tokens: Pick<'_>, heads: Pick<'_>) -> Result<ExpectedAttention, Invalid> {
        self.check()?;
        let ([batch, sq, hq, _], [_, _, hkv, _]) = (self.q_shape, self.kv_shape);
        let (tokens, heads) = (tokens.indices("token", batch * sq)?, heads.indices("head", hq)?);
        let sequences = sequences(self)?;
        let (mut rows, plain_errors): (Vec<Row>, Vec<Option<f64>>) = (sequences.par_iter())
            .flat_map(|sequence| (0..hkv).into_par_iter().map(move |kv_head| (sequence, kv_head)))
            .flat_map_iter(|(sequence, kv_head)| {
                let heads = within(&heads, &(kv_head * (hq / hkv)..(kv_head + 1) * (hq / hkv)));
                self.key_head(sequence, kv_head, within(&tokens, &sequence.queries), heads)
            })
            .unzip();

        let (factor, lse_slack) = if self.softcap.is_some() { (3.0, 2e-2) } else { (2.0, 2e-3) };
        let plain_error = largest(plain_errors.iter().flatten().copied());
        let rounding = self.q.precision().ulp(largest(rows.iter().flat_map(|row| &row.out).copied())) / 2.0;
        for (row, _) in rows.iter_mut().zip(&plain_errors).filter(|(_, error)| error.is_some()) {
            row.slack.fill(factor * plain_error + rounding);
        }
        Ok(ExpectedAttention::from_rows(self.q_shape, &rows, 0.0, lse_slack))
    }

    fn check(&self) -> Result<(), Invalid> {
        let ([_, _, hq, d], [_, _, hkv, kv_d]) = (self.q_shape, self.kv_shape);
        self.q.require_shape("q", &self.q_shape)?;
        self.k.require_shape("k", &self.kv_shape)?;
        self.v.require_shape("v", &self.kv_shape)?;
        require!(d == kv_d, "q has a head size of {d}, but k and v have {kv_d}");
        require!(hq.is_multiple_of(hkv), "q has {hq} heads, which is not a multiple of the {hkv} of k and v");
        if let Some(scale) = self.scale {
            require!(scale.is_finite(), "the scale is {scale}, but must be finite");
        }
        if let Some(cap) = self.softcap {
            require!(cap > 0.0 && cap.is_finite(), "the softcap is {cap}, but must be positive and finite");
        }
        self.sinks.map_or(Ok(()), |sinks| require_len("sinks", sinks.len(), &[hq]))
    }

    /// The rows of `tokens` and `heads`, which all use one key head of one sequence. With each comes the
    /// plain implementation's largest error, unless the row sees no key.
    fn key_head(
        &self,
        sequence: &Sequence,
        kv_head: usize,
        tokens: &[usize],
        heads: &[usize],
    ) -> Vec<(Row, Option<f64>)> {
        if tokens.is_empty() || heads.is_empty() {
            return Vec::new();
        }
        let ([_, _, hq, d], [_, _, hkv, _]) = (self.q_shape, self.kv_shape);
        let gather = |values: Values<'_>| -> Vec<Vec<f32>> {
            sequence.keys.iter().map(|token| values.row(token * hkv + kv_head, d)).collect()
        };
        let (k, v) = (gather(self.k), gather(self.v));
        let precision = self.q.precision();
        let row = |token: usize, head: usize| {
            let visible = self.visible(token - sequence.queries.start, sequence.queries.len(), k.len());
            let (q, k, v) = (self.q.row(token * hq + head, d), &k[visible.clone()], &v[visible]);
            let products: Vec<f64> = k.iter().map(|k| dot(&q, k)).collect();
            let (out, lse) = self.attend(&products, v, head, |x| x);
            let (plain, _) = self.attend(&products, v, head, |x| precision.round(x));
            let plain_error = largest(plain.iter().zip(&out).map(|(plain, exact)| plain - exact));
            (Row { token, head, out, slack: vec![0.0; d], lse }, (!k.is_empty()).then_some(plain_error))
        };
        tokens.par_iter().flat_map(|&token| heads.par_iter().map(move |&head| row(token, head))).collect()
    }

    /// The keys that query `i` of `sq` sees among `sk`.
    fn visible(&self, i: usize, sq: usize, sk: usize) -> Range<usize> {
        let place = i as i128 + sk as i128 - sq as i128;
        let right = if self.causal { Some(0) } else { self.window_right };
        let start = self.window_left.map_or(0, |left| place - left as i128);
        let end = right.map_or(sk as i128, |right| place + right as i128 + 1);
        start.clamp(0, sk as i128) as usize..end.clamp(0, sk as i128) as usize
    }

    /// One row's output and LSE from its products with the visible keys. `store` is applied to each
    /// intermediate tensor of a plain implementation.
    fn attend(
        &self,
        products: &[f64],
        v: &[Vec<f32>],
        head: usize,
        store: impl Fn(f64) -> f64,
    ) -> (Vec<f64>, f64) {
        let d = self.q_shape[3];
        let scale = self.scale.map_or(1.0 / (d as f64).sqrt(), f64::from);
        let score = |product: &f64| match (store(scale * product), self.softcap.map(f64::from)) {
            (score, Some(cap)) => store(cap * (score / cap).tanh()),
            (score, None) => score,
        };
        let mut logits: Vec<f64> = products.iter().map(score).collect();
        logits.extend(self.sinks.map(|sinks| f64::from(sinks[head])));
        let (weights, lse) = softmax(&logits);
        let mut out = vec![0.0; d];
        for (weight, v) in weights.into_iter().map(&store).zip(v) {
            for (sum, &v) in out.iter_mut().zip(v) {
                *sum += weight * f64::from(v);
            }
        }
        (out.into_iter().map(store).collect(), lse)
    }
}

/// The softmax of `logits`, and the logarithm of its denominator. If all are -inf, the weights are zero.
pub(super) fn softmax(logits: &[f64]) -> (Vec<f64>, f64) {
    if logits.iter().all(|&logit| logit == f64::NEG_INFINITY) {
        return (vec![0.0; logits.len()], f64::NEG_INFINITY);
    }
    let max = logits.iter().copied().fold(f64::NEG_INFINITY, f64::max);
    let terms: Vec<f64> = logits.iter().map(|logit| (logit - max).exp()).collect();
    let sum: f64 = terms.iter().sum();
    (terms.into_iter().map(|term| term / sum).collect(), max + sum.ln())
}

/// The largest finite magnitude, or zero.
fn largest(values: impl Iterator<Item = f64>) -> f64 {
    values.filter(|value| value.is_finite()).fold(0.0, |largest, value| value.abs().max(largest))
}
