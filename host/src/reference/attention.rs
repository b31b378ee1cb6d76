//! Attention's reference and its accuracy rule.

use std::collections::HashMap;

use rayon::prelude::*;

use super::compare::Element;
use super::pick::within;
use super::sequences::Batch;
use super::{Expected, Invalid, Pick, Values, dot, e4m3, require, require_len};

/// `O = softmax(scale * Q K^T) V`. Start from [`Attention::new`], then set the options.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Attention<'a> {
    q: Values<'a>,
    k: Cache<'a>,
    v: Cache<'a>,
    pub(super) q_shape: [usize; 4],
    pub(super) kv_shape: [usize; 4],
    /// The head size of V and of the output; D if absent.
    pub v_head_dim: Option<usize>,
    /// V is given with rows of D, as K is, and only their first `v_head_dim` columns count. For MLA, give K twice.
    pub v_in_k: bool,
    /// Multiplies the scores; `1 / sqrt(D)` if absent.
    pub scale: Option<f32>,
    /// Query `i` sees no key after its own place, `i + Sk - Sq`.
    pub causal: bool,
    /// How many keys before its own place a query sees; all if absent.
    pub window_left: Option<usize>,
    /// How many keys after its own place a query sees; all if absent.
    pub window_right: Option<usize>,
    /// A query at place `c` sees key `j` only if `j / chunk == c / chunk`.
    pub chunk: Option<usize>,
    /// `[B, n, 2]` starts and ends. A query whose place is in a span sees all of it, whatever the masks above say.
    pub two_way_spans: Option<&'a [i32]>,
    /// `[B, S, S]`, where S is at least Sq. Query `i` sees key `Sk - Sq + j` only if element `[b, i, j]` is not 0.
    pub tree_mask: Option<&'a [u8]>,
    /// One slope per query head. `slope * |c - j|` is subtracted from each score, after any softcap.
    pub alibi: Option<&'a [f32]>,
    /// Scores become `cap * tanh(score / cap)`. A cap of 0 leaves them as they are.
    pub softcap: Option<f32>,
    /// One logit per query head, which joins the softmax's denominator.
    pub sinks: Option<&'a [f32]>,
    /// `B + 1` offsets into the tokens of a ragged Q.
    pub q_offsets: Option<&'a [i32]>,
    /// `B + 1` offsets into the tokens of ragged K and V, or with a page table the cumulative lengths.
    pub kv_offsets: Option<&'a [i32]>,
    /// How many keys of each sequence are in use.
    pub kv_lens: Option<&'a [i32]>,
    /// `[B, max_pages]` page ids. Those of pages that no query sees may be anything.
    pub page_table: Option<&'a [i32]>,
}

/// The keys, or the values.
#[derive(Clone, Copy, Debug)]
enum Cache<'a> {
    Plain(Values<'a>),
    /// With one scale, or one for each head.
    Fp8 {
        codes: &'a [u8],
        scales: &'a [f32],
    },
}

impl Cache<'_> {
    fn require_shape(self, name: &str, shape: [usize; 4]) -> Result<(), Invalid> {
        match self {
            Self::Plain(values) => values.require_shape(name, &shape),
            Self::Fp8 { codes, scales } => {
                let (count, heads) = (scales.len(), shape[2]);
                require!(count == 1 || count == heads, "{name} has {count} scales, but needs 1 or {heads}");
                require_len(name, codes.len(), &shape)
            }
        }
    }

    /// Row `index`, where rows are `width` wide and count heads fastest.
    fn row(self, index: usize, width: usize) -> Vec<f32> {
        match self {
            Self::Plain(values) => values.row(index, width),
            Self::Fp8 { codes, scales } => {
                let scale = scales[index % scales.len()];
                codes[index * width..][..width].iter().map(|&code| e4m3::value(code) * scale).collect()
            }
        }
    }
}

/// What attention, or a merge, should give.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ExpectedAttention {
    /// The output, `[B, Sq, Hq, Dv]`.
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
        Self::over(q.into(), [k.into(), v.into()].map(Cache::Plain), q_shape, kv_shape)
    }

    /// The same on a dequantised FP8 cache. `k` and `v` are each the codes, and one scale or one for each KV head.
    pub fn with_fp8_cache(
        q: impl Into<Values<'a>>,
        k: (&'a [u8], &'a [f32]),
        v: (&'a [u8], &'a [f32]),
        q_shape: [usize; 4],
        kv_shape: [usize; 4],
    ) -> Self {
        Self::over(q.into(), [k, v].map(|(codes, scales)| Cache::Fp8 { codes, scales }), q_shape, kv_shape)
    }

    fn over(q: Values<'a>, [k, v]: [Cache<'a>; 2], q_shape: [usize; 4], kv_shape: [usize; 4]) -> Self {
        Self {
            q,
            k,
            v,
            q_shape,
            kv_shape,
            v_head_dim: None,
            v_in_k: false,
            scale: None,
            causal: false,
            window_left: None,
            window_right: None,
            chunk: None,
            two_way_spans: None,
            tree_mask: None,
            alibi: None,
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
    /// Memory follows the size of the slices and of the picked rows. With nothing picked, this only checks the
    /// arguments.
    ///
    /// # Errors
    /// If a slice does not fit its shape, or a length, offset, page id or picked index is out of range.
    pub fn evaluate(&self, tokens: Pick<'_>, heads: Pick<'_>) -> Result<ExpectedAttention, Invalid> {
        self.check()?;
        let ([sequences, sq, hq, _], [_, _, hkv, _]) = (self.q_shape, self.kv_shape);
        // One axis of an empty Q may still be huge.
        let is_empty = sequences * sq * hq == 0;
        let indices = |pick: Pick<'_>, axis: &str, size: usize| match pick {
            Pick::All | Pick::Sample(_) if is_empty => Ok(Vec::new()),
            _ => pick.indices(axis, size),
        };
        let (tokens, heads) = (indices(tokens, "token", sequences * sq)?, indices(heads, "head", hq)?);
        let batch = Batch::new(self)?;
        let mut picked: Vec<usize> = tokens.iter().filter_map(|&token| batch.sequence_of(token)).collect();
        picked.dedup();
        let groups: Vec<&[usize]> = heads.chunk_by(|a, b| a / (hq / hkv) == b / (hq / hkv)).collect();
        let (mut rows, plain_errors): (Vec<Row>, Vec<Option<f64>>) = (picked.par_iter())
            .flat_map(|&sequence| groups.par_iter().map(move |&heads| (sequence, heads)))
            .flat_map_iter(|(sequence, heads)| {
                self.key_head(&batch, sequence, within(&tokens, &batch.queries(sequence)), heads)
            })
            .unzip();

        let (factor, lse_slack) = if self.cap().is_some() { (3.0, 2e-2) } else { (2.0, 2e-3) };
        let plain_error = largest(plain_errors.iter().flatten().copied());
        let rounding = self.q.precision().ulp(largest(rows.iter().flat_map(|row| &row.out).copied())) / 2.0;
        for (row, _) in rows.iter_mut().zip(&plain_errors).filter(|(_, error)| error.is_some()) {
            row.slack.fill(factor * plain_error + rounding);
        }
        Ok(ExpectedAttention::from_rows([sequences, sq, hq, self.v_columns()], &rows, 0.0, lse_slack))
    }

    fn check(&self) -> Result<(), Invalid> {
        let ([_, _, hq, d], [outer, inner, hkv, kv_d]) = (self.q_shape, self.kv_shape);
        self.q.require_shape("q", &self.q_shape)?;
        self.k.require_shape("k", self.kv_shape)?;
        self.v.require_shape("v", [outer, inner, hkv, self.v_width()])?;
        require!(
            self.v_columns() <= kv_d,
            "v has a head size of {}, but k has only {kv_d}",
            self.v_columns()
        );
        require!(self.chunk != Some(0), "the chunk is 0, but must be at least 1");
        self.alibi.map_or(Ok(()), |slopes| require_len("alibi", slopes.len(), &[hq]))?;
        require!(d == kv_d, "q has a head size of {d}, but k and v have {kv_d}");
        require!(hq.is_multiple_of(hkv), "q has {hq} heads, which is not a multiple of the {hkv} of k and v");
        if let Some(scale) = self.scale {
            require!(scale.is_finite(), "the scale is {scale}, but must be finite");
        }
        if let Some(cap) = self.softcap {
            require!(
                cap >= 0.0 && cap.is_finite(),
                "the softcap is {cap}, but must be positive and finite, or 0"
            );
        }
        self.sinks.map_or(Ok(()), |sinks| require_len("sinks", sinks.len(), &[hq]))
    }

    fn v_columns(&self) -> usize {
        self.v_head_dim.unwrap_or(self.kv_shape[3])
    }

    /// The elements from one row of V to the next.
    fn v_width(&self) -> usize {
        if self.v_in_k { self.kv_shape[3] } else { self.v_columns() }
    }

    fn cap(&self) -> Option<f64> {
        self.softcap.filter(|&cap| cap != 0.0).map(f64::from)
    }

    /// The rows of `tokens` and `heads`, which all use one key head of one sequence. Neither is empty. With each
    /// row comes the plain implementation's largest error, unless the row sees no key.
    fn key_head(
        &self,
        batch: &Batch<'_>,
        sequence: usize,
        tokens: &[usize],
        heads: &[usize],
    ) -> Vec<(Row, Option<f64>)> {
        let ([_, _, hq, d], [_, _, hkv, _]) = (self.q_shape, self.kv_shape);
        let kv_head = heads[0] / (hq / hkv);
        let keys = batch.visible(sequence, tokens[0]..tokens[tokens.len() - 1] + 1);
        // A page is converted once, however often the table names it.
        let (slots, mut converted) = (batch.slots(sequence, &keys), HashMap::new());
        for page in &slots {
            let key_and_value = |slot: usize| {
                [(self.k, d), (self.v, self.v_width())]
                    .map(|(cache, width)| cache.row(slot * hkv + kv_head, width))
            };
            converted.entry(page).or_insert_with(|| Vec::from_iter(page.clone().map(key_and_value)));
        }
        let pages: Vec<_> = slots.iter().map(|page| &converted[page]).collect();
        let row = |token: usize, head: usize| {
            let visible = batch.visible(sequence, token..token + 1);
            let in_range = pages.iter().copied().flatten().skip(visible.start - keys.start).zip(visible);
            let (place, slope) =
                (batch.place(sequence, token), self.alibi.map_or(0.0, |slopes| slopes[head]));
            let seen = (in_range.filter(|&(_, key)| batch.tree_shows(sequence, token, key))).map(
                |(key_and_value, key)| {
                    (key_and_value, -f64::from(slope) * (place - key as i128).abs() as f64)
                },
            );
            let sees_any = seen.clone().next().is_some();
            let (out, lse, plain_error) = self.attend(&self.q.row(token * hq + head, d), head, seen);
            (Row { token, head, slack: vec![0.0; out.len()], out, lse }, sees_any.then_some(plain_error))
        };
        tokens.par_iter().flat_map(|&token| heads.par_iter().map(move |&head| row(token, head))).collect()
    }

    /// One row's output and LSE from the keys and values that it sees, each with its bias, and the plain implementation's
    /// largest error. It passes over the keys twice, so that it need not store a score for each.
    fn attend<'k>(
        &self,
        q: &[f32],
        head: usize,
        seen: impl Iterator<Item = (&'k [Vec<f32>; 2], f64)> + Clone,
    ) -> (Vec<f64>, f64, f64) {
        let scale = self.scale.map_or(1.0 / (q.len() as f64).sqrt(), f64::from);
        let precision = self.q.precision();
        let round = |x: f64| precision.round(x);
        // A key's exact logit, and the plain implementation's.
        let logits = |k: &[f32], bias: f64| match (scale * dot(q, k), self.cap()) {
            (score, Some(cap)) => {
                (cap * (score / cap).tanh() + bias, round(cap * (round(score) / cap).tanh() + bias))
            }
            (score, None) => (score + bias, round(score + bias)),
        };
        let sink: Softmax = self.sinks.map(|sinks| f64::from(sinks[head])).into_iter().collect();
        let (exact, plain) = (seen.clone().map(|([k, _], bias)| logits(k, bias)))
            .fold((sink, sink), |(exact, plain), logits| (exact.with(logits.0), plain.with(logits.1)));

        let (mut out, mut plain_out) = (vec![0.0; self.v_columns()], vec![0.0; self.v_columns()]);
        for ([k, v], bias) in seen {
            let (logit, plain_logit) = logits(k, bias);
            let (p, plain_p) = (exact.probability(logit), round(plain.probability(plain_logit)));
            for ((out, plain_out), &v) in out.iter_mut().zip(&mut plain_out).zip(v) {
                *out += p * f64::from(v);
                *plain_out += plain_p * f64::from(v);
            }
        }
        let plain_error = largest(plain_out.iter().zip(&out).map(|(&plain, exact)| round(plain) - exact));
        (out, exact.lse(), plain_error)
    }
}

/// The softmax of some logits: the largest, and the sum of `exp(logit - largest)` over all.
#[derive(Clone, Copy)]
pub(super) struct Softmax {
    max: f64,
    sum: f64,
}

impl Softmax {
    /// The softmax with one more logit.
    fn with(self, logit: f64) -> Self {
        if logit == f64::NEG_INFINITY {
            self
        } else if logit > self.max {
            // An infinite logit leaves the softmax undefined.
            let own = if logit.is_finite() { 1.0 } else { f64::NAN };
            Self { max: logit, sum: self.sum * (self.max - logit).exp() + own }
        } else {
            Self { sum: self.sum + (logit - self.max).exp(), ..self }
        }
    }

    /// The probability of one of its logits; zero if all are -inf.
    pub fn probability(self, logit: f64) -> f64 {
        if self.sum == 0.0 { 0.0 } else { (logit - self.max).exp() / self.sum }
    }

    /// The logarithm of the denominator.
    pub fn lse(self) -> f64 {
        self.max + self.sum.ln()
    }
}

impl FromIterator<f64> for Softmax {
    fn from_iter<I: IntoIterator<Item = f64>>(logits: I) -> Self {
        logits.into_iter().fold(Self { max: f64::NEG_INFINITY, sum: 0.0 }, Self::with)
    }
}

/// The largest finite magnitude, or zero.
fn largest(values: impl Iterator<Item = f64>) -> f64 {
    values.filter(|value| value.is_finite()).fold(0.0, |largest, value| value.abs().max(largest))
}
