//! From attention's views to its problem.

use super::problem::{Heads, Keys, Offsets, Pages, Problem};
use super::{Attention, Options};
use crate::ops::operation;
use crate::runtime::memory::{Argument, Arguments, Region};
use crate::{ArgumentKind, Error, Result};

pub(super) const HEAD_DIM_RULE: &str = "the head size D must be a multiple of 8, from 8 to 512, or to 576 where `v` is a view of the first columns of `k`";

const MAX_HEAD_DIM: u32 = 512;
/// The largest head size of a K whose first columns are V.
pub(crate) const MAX_LATENT_HEAD_DIM: u32 = 576;

/// The largest length or count that a kernel takes.
const MAX_LEN: usize = i32::MAX as usize;

pub(super) fn is_head_dim(size: usize, most: u32) -> bool {
    size.is_multiple_of(8) && (8..=most as usize).contains(&size)
}

/// The sizes of a `[B, S, H, D]` tensor. One without a B has a `batch` of 1.
#[derive(Clone, Copy)]
pub(super) struct Sizes {
    pub batch: u32,
    pub tokens: u32,
    pub heads: u32,
    pub head_dim: u32,
}

impl Argument<'_> {
    /// Requires the shape of `like`, but with a head size of `head_dim`.
    pub(crate) fn expect_heads_like(&self, like: Argument<'_>, head_dim: usize) -> Result<()> {
        let outer = like.shape().split_last().map_or(&[][..], |(_, outer)| outer);
        if self.shape().split_last() == Some((&head_dim, outer)) {
            return Ok(());
        }
        self.expect_shape(
            &[outer, &[head_dim]].concat(),
            &format!("as `{}`, with the head size of `v`", like.name),
        )
    }

    /// Requires the shape of the keys `k`, but for a head size that may be smaller, and gives that size.
    pub(crate) fn expect_values_of(&self, k: Argument<'_>) -> Result<u32> {
        let [own, most] = [self, &k].map(|tensor| tensor.shape().last().copied().unwrap_or(0));
        if own > most {
            return Err(self.bad_shape(format!("it must be as `k`, with a head size of at most {most}")));
        }
        self.expect_heads_like(k, own).map(|()| own as u32)
    }

    /// Whether this is a view of the first columns of `whole`, and not of all.
    fn is_first_columns_of(&self, whole: Argument<'_>) -> bool {
        let rank = whole.shape().len();
        (self.address, self.shape().len()) == (whole.address, rank)
            && self.shape().last() < whole.shape().last()
            && (0..rank - 1).all(|dim| self.stride(dim) == whole.stride(dim))
    }
}

/// Checks a tensor of rank 3 or 4.
pub(super) fn check_heads(tensor: Argument<'_>) -> Result<(Heads, Sizes)> {
    check_heads_up_to(tensor, MAX_HEAD_DIM)
}

fn check_heads_up_to(tensor: Argument<'_>, most_head_dim: u32) -> Result<(Heads, Sizes)> {
    let (batch, tokens, heads, head_dim) = match *tensor.shape() {
        [tokens, heads, head_dim] => (1, tokens, heads, head_dim),
        [batch, tokens, heads, head_dim] => (batch, tokens, heads, head_dim),
        _ => return Err(tensor.bad_shape("it must be [B, S, H, D], or [total, H, D] if ragged")),
    };
    if !is_head_dim(head_dim, most_head_dim) {
        return Err(tensor.bad_shape(HEAD_DIM_RULE));
    }
    // The elements in 16 bytes. That is more than 8 only in an FP8 cache.
    let unit = 16 / tensor.dtype.bytes();
    if !head_dim.is_multiple_of(unit) {
        let reason = format!(
            "`{}` has a head size of {head_dim}, and an FP8 cache needs a multiple of 16",
            tensor.name
        );
        return Err(Error::Unsupported { reason });
    }
    tensor.expect_rows()?;
    let token_dim = tensor.shape().len() - 3;
    let place = Heads {
        address: tensor.address,
        batch_stride: if token_dim == 1 { tensor.stride(0) } else { 0 },
        token_stride: tensor.stride(token_dim),
        head_stride: tensor.stride(token_dim + 1),
    };
    if !(place.batch_stride | place.token_stride | place.head_stride).is_multiple_of(unit as u64) {
        return Err(tensor.bad_strides(format!(
            "attention needs 16-byte rows: each stride but the last must be a multiple of {unit}"
        )));
    }
    if !tensor.address.is_multiple_of(16) && !tensor.is_empty() {
        let rule = "attention needs 16-byte rows: the address must be a multiple of 16";
        return Err(ArgumentKind::Layout.error(
            tensor.name,
            format!("starts at {:#x}", tensor.address),
            rule,
        ));
    }
    let [batch, tokens, heads, head_dim] = [batch, tokens, heads, head_dim].map(|size| size as u32);
    Ok((place, Sizes { batch, tokens, heads, head_dim }))
}

/// Checks the shape of the LSE that goes with `rows`, which has passed [`check_heads`].
pub(super) fn check_lse(lse: Argument<'_>, rows: Argument<'_>) -> Result<Heads> {
    let (batch_stride, head_dim) = match *rows.shape() {
        [batch, tokens, heads, _] => {
            lse.expect_shape(&[batch, heads, tokens], "B, Hq, Sq")?;
            (lse.stride(0), 1)
        }
        ref ragged => {
            lse.expect_shape(&[ragged[1], ragged[0]], "Hq, total")?;
            (0, 0)
        }
    };
    let (head_stride, token_stride) = (lse.stride(head_dim), lse.stride(head_dim + 1));
    Ok(Heads { address: lse.address, batch_stride, token_stride, head_stride })
}

pub(super) fn input<'a>(region: &'a Option<Region<'a>>, name: &'static str) -> Option<Argument<'a>> {
    region.as_ref().map(|region| region.input(name))
}

/// The arguments from which a work list is built, and the status word in which bad ones are reported.
pub(super) fn length_arguments<'a>(options: &'a Options<'a>) -> [Option<Argument<'a>>; 4] {
    [
        input(&options.q_offsets, "q_offsets"),
        input(&options.kv_offsets, "kv_offsets"),
        input(&options.kv_lens, "kv_lens"),
        input(&options.status, "status"),
    ]
}

/// Checks an optional dense vector of `len` elements, and gives its address.
pub(super) fn check_vector(vector: Option<Argument<'_>>, len: usize, meaning: &str) -> Result<Option<u64>> {
    let Some(vector) = vector else { return Ok(None) };
    vector.expect_shape(&[len], meaning)?;
    vector.expect_rows()?;
    Ok(Some(vector.address))
}

/// The longest sequence to plan for, given the caller's `bound` and the most that fits. If lengths do not
/// `vary`, every sequence has `capacity` tokens, and a lower bound is a mistake.
fn longest(name: &'static str, bound: Option<usize>, capacity: usize, vary: bool) -> Result<u32> {
    let refuse =
        |found: usize, rule: String| Err(ArgumentKind::Value.error(name, format!("is {found}"), rule));
    match bound.unwrap_or(capacity).min(capacity) {
        len if !vary && len < capacity => refuse(len, format!("every sequence has {capacity} tokens")),
        len if !vary && len > MAX_LEN => refuse(len, "a length must be below 2^31".into()),
        len => Ok(len.min(MAX_LEN) as u32),
    }
}

impl operation::Call for Attention<'_> {
    type Problem = Problem;

    fn arguments(&self) -> Arguments<'_> {
        let options = &self.options;
        let mut all =
            Arguments::of(&[self.q.input("q"), self.k.input("k"), self.v.input("v"), self.out.output("out")]);
        all.add(&[
            options.lse.as_ref().map(|lse| lse.output("lse")),
            input(&options.sinks, "sinks"),
            input(&options.page_table, "page_table"),
            options.work_list.as_ref().map(|list| list.items.input("work_list")),
            options.work_list.as_ref().map(|list| list.tickets.output("work_list")),
        ]);
        all.add(&length_arguments(options));
        options.add_extensions(&mut all);
        all
    }

    fn check(&self) -> Result<Option<Problem>> {
        let mut problem = self.check_without_list()?;
        if let (Some(problem), Some(list)) = (&mut problem, &self.options.work_list) {
            problem.work_list = Some(list.check(problem)?);
        }
        Ok(problem)
    }
}

impl Attention<'_> {
    /// Checks everything but the work list.
    pub(super) fn check_without_list(&self) -> Result<Option<Problem>> {
        let options = &self.options;
        let (q, k, v, out) =
            (self.q.input("q"), self.k.input("k"), self.v.input("v"), self.out.output("out"));
        self.check_ranks()?;
        let v_in_k = v.is_first_columns_of(k);
        let most = if v_in_k { MAX_LATENT_HEAD_DIM } else { MAX_HEAD_DIM };
        let ((q_place, q_sizes), (k_place, k_sizes)) =
            (check_heads_up_to(q, most)?, check_heads_up_to(k, most)?);
        if k_sizes.head_dim != q_sizes.head_dim {
            return Err(k.bad_shape(format!("its head size must be that of `q`, {}", q_sizes.head_dim)));
        }
        if !q_sizes.heads.is_multiple_of(k_sizes.heads) {
            let (q_heads, kv_heads) = (q_sizes.heads, k_sizes.heads);
            return Err(k.bad_shape(format!("its {kv_heads} heads must divide the {q_heads} heads of `q`")));
        }
        let v_head_dim = v.expect_values_of(k)?;
        let (v_place, _) = check_heads(v)?;
        out.expect_heads_like(q, v_head_dim as usize)?;
        q.count(q_sizes.batch as usize * q_sizes.tokens as usize)?;

        let (batch, q_offsets) = self.check_queries(q_sizes)?;
        let max_q_len =
            longest("max_q_len", options.max_q_len, q_sizes.tokens as usize, q_offsets.is_some())?;
        let tree_size = options.check_tree_size(batch, q_offsets.is_none().then_some(q_sizes.tokens))?;
        let (keys, max_kv_len) = self.check_keys(batch, k_sizes)?;
        let lse = options.lse.as_ref().map(|lse| lse.output("lse"));
        let lse = lse.map(|lse| check_lse(lse, q).and_then(|place| lse.expect_rows().map(|()| place)));
        options.check_numbers()?;
        // No sequence is long enough to meet the edge of a wider window. A chunk is a window too, which the planner
        // can then treat as any other.
        let chunk = options.chunk.map(|chunk| chunk.min(MAX_LEN) as u32);
        let [window_left, window_right] = options.window.map(|side| {
            let side = side.filter(|&side| side < MAX_LEN).map(|side| side as u32);
            side.into_iter().chain(chunk.map(|chunk| chunk - 1)).min()
        });
        let sinks = input(&options.sinks, "sinks");
        let sinks = check_vector(sinks, q_sizes.heads as usize, "one for each query head")?.zip(sinks);

        let problem = Problem {
            dtype: q.dtype,
            batch,
            q_heads: q_sizes.heads,
            kv_heads: k_sizes.heads,
            head_dim: q_sizes.head_dim,
            v_head_dim,
            v_in_k,
            q: q_place,
            k: k_place,
            v: v_place,
            out: check_heads(out)?.0,
            lse: lse.transpose()?,
            q_offsets,
            keys,
            max_q_len: max_q_len.min(tree_size.unwrap_or(u32::MAX)).max(1),
            max_kv_len,
            scale: options.scale.unwrap_or_else(|| f64::from(q_sizes.head_dim).sqrt().recip() as f32),
            softcap: options.softcap.filter(|&cap| cap != 0.0),
            window_left,
            window_right: if options.causal { Some(0) } else { window_right },
            chunk,
            sinks: sinks.map(|(address, sinks)| (address, sinks.dtype)),
            extensions: options.check_extensions(batch, q_sizes.heads, k_sizes.heads)?,
            splits: options.splits.map(|splits| splits as u32),
            batch_invariant: options.batch_invariant,
            status: options.status.map(|status| status.address),
            work_list: None,
        };
        Ok((!out.is_empty() && batch > 0).then_some(problem))
    }

    /// Checks that the tensors' ranks agree with the options that say how they are laid out.
    fn check_ranks(&self) -> Result<()> {
        let options = &self.options;
        let q_rule = match options.q_offsets {
            Some(_) => (3, "with `q_offsets` it must be [total, Hq, D]"),
            None => (4, "it must be [B, Sq, Hq, D], or [total, Hq, D] with `q_offsets`"),
        };
        let k_rule = match (options.kv_offsets, options.page_table) {
            (Some(_), None) => (3, "with `kv_offsets` it must be [total, Hkv, D]"),
            (_, Some(_)) => (4, "with a `page_table` it must be [pages, page, Hkv, D]"),
            (None, None) => (4, "it must be [B, Sk, Hkv, D], or [total, Hkv, D] with `kv_offsets`"),
        };
        for (tensor, (rank, rule)) in [(self.q.input("q"), q_rule), (self.k.input("k"), k_rule)] {
            if tensor.shape().len() != rank {
                return Err(tensor.bad_shape(rule));
            }
        }
        Ok(())
    }

    /// The number of sequences, and their offsets if they are ragged.
    fn check_queries(&self, q: Sizes) -> Result<(u32, Option<Offsets>)> {
        let Some(offsets) = input(&self.options.q_offsets, "q_offsets") else { return Ok((q.batch, None)) };
        let &[len @ (1..)] = offsets.shape() else { return Err(offsets.bad_shape("it must be [B + 1]")) };
        offsets.expect_rows()?;
        Ok((len as u32 - 1, Some(Offsets { address: offsets.address, total: q.tokens })))
    }

    /// Where the keys of `batch` sequences are, and the most that one has.
    fn check_keys(&self, batch: u32, sizes: Sizes) -> Result<(Keys, u32)> {
        let (options, k, sequences) = (&self.options, self.k.input("k"), batch as usize);
        let lens = check_vector(input(&options.kv_lens, "kv_lens"), sequences, "one for each sequence")?;
        let offsets = input(&options.kv_offsets, "kv_offsets");
        let offsets = check_vector(offsets, sequences + 1, "one more than the sequences")?;
        let tokens = sizes.tokens as usize;
        let (keys, capacity) = if let Some(table) = input(&options.page_table, "page_table") {
            let width = match *table.shape() {
                [rows, width] if rows == sequences => width,
                _ => {
                    return Err(
                        table.bad_shape(format!("it must be [{batch}, max_pages]: a row for each sequence"))
                    );
                }
            };
            table.expect_rows()?;
            if tokens == 0 {
                return Err(k.bad_shape("a page must hold at least one key"));
            }
            let pages = Pages {
                count: sizes.batch,
                size: sizes.tokens,
                table: table.address,
                table_stride: table.stride(0),
            };
            (Keys::Paged { pages, lens, offsets }, width * tokens)
        } else if let Some(address) = offsets {
            (Keys::Ragged { offsets: Offsets { address, total: sizes.tokens }, lens }, tokens)
        } else if sizes.batch == batch {
            (Keys::Dense { lens }, tokens)
        } else {
            return Err(k.bad_shape(format!("its first size must be the number of sequences, {batch}")));
        };
        Ok((keys, longest("max_kv_len", options.max_kv_len, capacity, lens.or(offsets).is_some())?))
    }
}

impl Options<'_> {
    fn check_numbers(&self) -> Result<()> {
        let refuse = |name, value: &dyn std::fmt::Display, rule| {
            Err(ArgumentKind::Value.error(name, format!("is {value}"), rule))
        };
        match *self {
            Self { scale: Some(scale), .. } if !scale.is_finite() => {
                refuse("scale", &scale, "it must be finite")
            }
            Self { softcap: Some(cap), .. } if !(cap.is_finite() && cap >= 0.0) => {
                refuse("softcap", &cap, "it must be positive and finite, or 0 for no cap")
            }
            // The kernels divide the slopes by the cap, and flush a cap or a reciprocal that is subnormal to zero.
            Self { softcap: Some(cap), alibi: Some(_), .. }
                if cap != 0.0 && !(1e-30..=1e30).contains(&cap) =>
            {
                refuse(
                    "softcap",
                    &format_args!("{cap:e}"),
                    "with `alibi` it must be from 1e-30 to 1e30, or 0 for no cap",
                )
            }
            Self { splits: Some(splits), .. } if !(1..=MAX_LEN).contains(&splits) => {
                refuse("splits", &splits, "it must be at least 1, and below 2^31")
            }
            Self { chunk: Some(0), .. } => refuse("chunk", &0, "it must be at least 1"),
            _ => Ok(()),
        }
    }
}
