//! Attention.

use ferrofuse::reference::Pick;
use ferrofuse::{Attention as Call, KvScales, Plan, Scalar, View, bf16, f16, reference};
use safetensors::Dtype;

use super::input::Readable;
use super::{Elements, Half, HalfName, Input, Job, Product, Reference, Target};
use super::{padded, parse_number, steps, with};
use crate::failure::{Result, refuse};
use crate::files::Role;
use crate::text::say;

/// On the CPU, a page table that names the same pages again and again may give a sequence this many keys.
const MOST_REPEATED_KEYS: usize = 1 << 24;

#[derive(clap::Args, Default)]
#[group(skip)]
pub struct Attention {
    /// Queries: [B, Sq, Hq, D], or [total, Hq, D] with --q-offsets
    #[arg(long, value_name = "TENSOR")]
    pub q: Input,
    /// Keys: [B, Sk, Hkv, D], [total, Hkv, D] with --kv-offsets, or [pages, page, Hkv, D] with --page-table
    #[arg(long, value_name = "TENSOR")]
    pub k: Input,
    /// Values, shaped as the keys but for a head size that may be smaller
    #[arg(long, value_name = "TENSOR", required_unless_present = "v_dim")]
    pub v: Option<Input>,
    /// In place of --v: the values are the first N columns of the keys, as in MLA
    #[arg(long, value_name = "N", conflicts_with = "v")]
    pub v_dim: Option<usize>,
    /// The scale of FP8 keys: one number, or [Hkv] [default: 1]
    #[arg(long, value_name = "TENSOR")]
    pub k_scale: Option<Input>,
    /// The scale of FP8 values [default: 1, or with --v-dim that of the keys]
    #[arg(long, value_name = "TENSOR")]
    pub v_scale: Option<Input>,
    /// Q, K, V and the output have their heads before their tokens, as in PyTorch: [B, H, S, D]
    #[arg(long)]
    pub heads_first: bool,
    /// Hide the keys after each query's place; the last query's place is the last key
    #[arg(long)]
    pub causal: bool,
    /// Multiply the scores by this [default: 1/sqrt(D)]
    #[arg(long, value_name = "X", allow_hyphen_values = true, value_parser = parse_number)]
    pub scale: Option<f32>,
    /// Show only LEFT keys before a query's place and RIGHT after it; -1 is unbounded
    #[arg(long, value_name = "LEFT,RIGHT", allow_hyphen_values = true, value_parser = parse_window)]
    pub window: Option<[Option<usize>; 2]>,
    /// Show a query only the keys of its own chunk of N
    #[arg(long, value_name = "N")]
    pub chunk: Option<usize>,
    /// Which of the last Sq keys each query sees: BOOL or U8 [B, Sq, Sq]
    #[arg(long, value_name = "TENSOR")]
    pub tree_mask: Option<Input>,
    /// Ranges of tokens that see each other whatever --causal, --window and --chunk say: [B, n, 2] starts and ends
    #[arg(long, value_name = "TENSOR")]
    pub two_way_spans: Option<Input>,
    /// Subtract slope * distance from each score, with a slope for each query head
    #[arg(long, value_name = "TENSOR")]
    pub alibi: Option<Input>,
    /// Turn each score into X * tanh(score / X); 0 is off
    #[arg(long, value_name = "X", allow_hyphen_values = true, value_parser = parse_number)]
    pub softcap: Option<f32>,
    /// One logit for each query head, which joins the softmax's denominator
    #[arg(long, value_name = "TENSOR")]
    pub sinks: Option<Input>,
    /// Cut the keys into N splits; 1 is a single pass [default: chosen for the problem]
    #[arg(long, value_name = "N")]
    pub splits: Option<usize>,
    /// How many keys of each sequence are in use: [B]
    #[arg(long, value_name = "TENSOR")]
    pub kv_lens: Option<Input>,
    /// Each sequence's pages: [B, max_pages]
    #[arg(long, value_name = "TENSOR")]
    pub page_table: Option<Input>,
    /// Where each sequence's queries start: [B + 1]
    #[arg(long, value_name = "TENSOR")]
    pub q_offsets: Option<Input>,
    /// Where each sequence's keys start, or with --page-table their cumulative lengths: [B + 1]
    #[arg(long, value_name = "TENSOR")]
    pub kv_offsets: Option<Input>,
    /// Make each sequence's bits independent of the others in the batch
    #[arg(long)]
    pub batch_invariant: bool,
    #[arg(skip)]
    pub half: HalfName,
}

fn parse_window(text: &str) -> std::result::Result<[Option<usize>; 2], String> {
    let side = |text: &str| match text.trim() {
        "-1" => Ok(None),
        side => side.parse().map(Some).map_err(|_| format!("`{side}` is neither a count of keys nor -1")),
    };
    let (left, right) = text.split_once(',').ok_or("it takes two numbers, such as 4095,0 or -1,16")?;
    Ok([side(left)?, side(right)?])
}

impl Attention {
    /// Bytes hold FP8 codes only if a scale says so.
    fn is_fp8(&self) -> bool {
        self.k.dtype == Dtype::F8_E4M3 || (self.k.dtype == Dtype::U8 && self.k_scale.is_some())
    }

    /// K and V are both FP8, or neither is.
    fn check_cache_types(&self) -> Result<()> {
        let (k, v) = (&self.k, self.v.as_ref().unwrap_or(&self.k));
        match (self.is_fp8(), k.dtype, v.dtype) {
            (true, _, Dtype::F8_E4M3 | Dtype::U8) => Ok(()),
            (true, ..) => refuse!("{v} must be F8_E4M3 or U8, because the keys {k} are FP8"),
            (false, Dtype::U8, _) => refuse!("{k} is taken as FP8 codes only with --k-scale"),
            (false, _, Dtype::F8_E4M3) => refuse!("{v} is FP8, so the keys {k} must be too"),
            (false, ..) => Ok(()),
        }
    }

    /// The tensors that hold K's scale and V's.
    fn scales(&self) -> [Option<&Input>; 2] {
        let k_scale = self.k_scale.as_ref();
        [k_scale, self.v_scale.as_ref().or(k_scale.filter(|_| self.v.is_none()))]
    }

    fn v_head_dim(&self) -> usize {
        self.v_dim.unwrap_or(self.v.as_ref().unwrap_or(&self.k).back(0))
    }

    fn out_shape(&self) -> Vec<usize> {
        let mut shape = self.q.shape.clone();
        shape.last_mut().into_iter().for_each(|size| *size = self.v_head_dim());
        shape
    }

    fn keys_and_values<'t, T: Readable>(&self, target: &'t Target<'_>) -> Result<[View<'t, T>; 2]> {
        let k = target.view(&self.k)?;
        let first_columns = || k.slice(k.shape().len().saturating_sub(1), ..self.v_head_dim());
        Ok([k, target.optional(&self.v)?.map_or_else(first_columns, Ok)?])
    }

    fn call_as<T: Half>(&self, target: &Target<'_>) -> Result<(Plan, Vec<Elements>)>
    where
        Vec<T>: Into<Elements>,
    {
        let q = target.view::<T>(&self.q)?;
        let (mut out, mut lse) =
            (target.zeros::<T>(&self.out_shape())?, target.zeros::<f32>(&self.lse_shape())?);
        let [left, right] = self.window.unwrap_or_default();
        let call = if self.is_fp8() {
            let [k, v] = self.keys_and_values(target)?;
            let scale = |input: Option<&Input>| {
                input.map_or(Ok(Scalar::from(1.0)), |it| target.view::<f32>(it).map(Scalar::from))
            };
            let [k_scale, v_scale] = self.scales().map(scale);
            Call::with_fp8_cache::<T>(q, k, v, KvScales::new(k_scale?, v_scale?), out.reborrow())
        } else {
            let [k, v] = self.keys_and_values(target)?;
            Call::new::<T>(q, k, v, out.reborrow())
        };
        let mut call = call
            .lse(lse.reborrow())
            .causal(self.causal)
            .window(left, right)
            .batch_invariant(self.batch_invariant);
        call = with(call, self.scale, Call::scale);
        call = with(call, self.softcap, Call::softcap);
        call = with(call, self.chunk, Call::chunk);
        call = with(call, target.optional::<u8>(&self.tree_mask)?, Call::tree_mask);
        call = with(call, target.optional::<i32>(&self.two_way_spans)?, Call::two_way_spans);
        call = with(call, target.optional::<f32>(&self.alibi)?, Call::alibi);
        call = with(call, self.splits, Call::splits);
        call = with(call, target.optional::<f32>(&self.sinks)?, Call::sinks);
        call = with(call, target.optional::<i32>(&self.kv_lens)?, Call::kv_lens);
        call = with(call, target.optional::<i32>(&self.page_table)?, Call::page_table);
        call = with(call, target.optional::<i32>(&self.q_offsets)?, Call::q_offsets);
        call = with(call, target.optional::<i32>(&self.kv_offsets)?, Call::kv_offsets);
        call = with(call, self.q_lengths().map(longest), Call::max_q_len);
        call = with(call, self.kv_lengths().map(longest), Call::max_kv_len);

        let plan = call.plan(target.device)?;
        target.launch(|stream, status| call.status(status).run(stream))?;
        Ok((plan, vec![target.fetch::<T>(&out)?, target.fetch::<f32>(&lse)?]))
    }

    /// `[B, Hq, Sq]`, or `[Hq, total]` for a ragged Q.
    fn lse_shape(&self) -> Vec<usize> {
        [self.q.back(3), self.q.back(1), self.q.back(2)][usize::from(self.q_offsets.is_some())..].to_vec()
    }

    fn batch(&self) -> usize {
        self.q_offsets.as_ref().map_or(self.q.back(3), |offsets| offsets.back(0).saturating_sub(1))
    }

    /// Each sequence's queries, where they differ. The list is empty until the offsets have been read.
    fn q_lengths(&self) -> Option<Vec<usize>> {
        self.q_offsets.as_ref().map(|offsets| steps(offsets).collect())
    }

    /// Each sequence's keys, where they do not simply fill its room in K.
    fn kv_lengths(&self) -> Option<Vec<usize>> {
        let given = |lens: &Input| lens.elements::<i32>().iter().map(|&len| len.max(0) as usize).collect();
        self.kv_lens.as_ref().map(given).or_else(|| Some(steps(self.kv_offsets.as_ref()?).collect()))
    }

    /// The keys that one sequence has room for.
    fn room(&self) -> usize {
        self.page_table.as_ref().map_or(1, |table| table.back(0)).saturating_mul(self.k.back(2))
    }

    /// The queries and keys of each sequence or, if all are alike, of one.
    fn lengths(&self) -> Vec<(usize, usize)> {
        let (queries, room) = (self.q.back(2), self.room());
        match (self.q_lengths(), self.kv_lengths()) {
            (Some(queries), Some(keys)) => queries.into_iter().zip(keys).collect(),
            (Some(queries), None) => queries.into_iter().map(|queries| (queries, room)).collect(),
            (None, Some(keys)) => keys.into_iter().map(|keys| (queries, keys)).collect(),
            (None, None) => vec![(queries, room)],
        }
    }

    /// The most keys that the queries of one sequence see between them.
    fn most_keys_seen(&self) -> usize {
        let left = self.window.unwrap_or_default()[0].into_iter().chain(self.chunk).min();
        let left = left.filter(|_| self.two_way_spans.is_none()).unwrap_or(usize::MAX);
        let lengths = self.lengths().into_iter().filter(|&(queries, _)| queries > 0 && self.q.leading(0) > 0);
        lengths
            .map(|(queries, keys)| keys.min(self.room()).min(left.saturating_add(queries)))
            .max()
            .unwrap_or(0)
    }
}

fn longest(lengths: Vec<usize>) -> usize {
    lengths.into_iter().max().unwrap_or(0)
}

impl Job for Attention {
    fn settle(&mut self, dtype: Option<HalfName>) -> Result<()> {
        self.half = HalfName::choose(dtype, &[&self.q, &self.k, self.v.as_ref().unwrap_or(&self.k)])?;
        if let Some(scale) = self.k_scale.as_ref().or(self.v_scale.as_ref()).filter(|_| !self.is_fp8()) {
            refuse!("{} is the scale of an FP8 cache, but {} is not F8_E4M3", scale.label, self.k);
        }
        self.check_cache_types()?;
        if self.v_head_dim() > self.k.back(0) && self.v.is_none() {
            refuse!("--v-dim is {}, which is more than the head size of {}", self.v_head_dim(), self.k);
        }
        if let Some(mask) = &mut self.tree_mask {
            if !matches!(mask.dtype, Dtype::BOOL | Dtype::U8) {
                refuse!("{mask} must be BOOL or U8");
            }
            mask.dtype = Dtype::U8;
        }
        let cache = if self.is_fp8() { Role::Fp8Cache } else { Role::Activations };
        let caches = std::iter::once(&mut self.k).chain(&mut self.v).map(|input| (input, cache));
        for (input, role) in std::iter::once((&mut self.q, Role::Activations)).chain(caches) {
            input.role = Some(role);
            if self.heads_first {
                input.take_heads_first();
            }
        }
        Ok(())
    }

    fn products(&self) -> Vec<Product> {
        let out = Product::new("out", self.half.stored(), self.out_shape());
        vec![
            Product { heads_first: self.heads_first, ..out },
            Product::new("lse", Dtype::F32, self.lse_shape()),
        ]
    }

    fn call(&self, target: &Target<'_>) -> Result<(Plan, Vec<Elements>)> {
        match self.half {
            HalfName::F16 => self.call_as::<f16>(target),
            HalfName::Bf16 => self.call_as::<bf16>(target),
        }
    }

    fn announce(&self) {
        let count = |lengths: Option<Vec<usize>>, all: usize| {
            lengths.map_or(all.to_string(), |lengths| format!("up to {}", longest(lengths)))
        };
        let (queries, keys) =
            (count(self.q_lengths(), self.q.back(2)), count(self.kv_lengths(), self.room()));
        let (batch, q_heads, kv_heads, size) = (self.batch(), self.q.back(1), self.k.back(1), self.q.back(0));
        let v_size =
            if self.v_head_dim() == size { String::new() } else { format!(", {} for V", self.v_head_dim()) };
        let layout = if self.heads_first { "heads first" } else { "tokens before heads; see --heads-first" };
        say!(
            "sizes: batch {batch}, {queries} queries, {keys} keys, {q_heads} query heads, {kv_heads} KV heads, \
             head size {size}{v_size} ({layout})"
        );
        let caches = std::iter::once(&self.k).chain(&self.v).filter(|_| self.is_fp8());
        for (cache, _) in caches.zip(self.scales()).filter(|(_, scale)| scale.is_none()) {
            say!("note: {cache} is FP8, and without {}-scale its scale is 1", cache.label);
        }
    }

    fn check_values(&self, on_cpu: bool) -> Result<()> {
        self.reference()?(Pick::Only(&[]), Pick::Only(&[]))?;
        let (seen, slots) = (self.most_keys_seen(), self.k.leading(2));
        if on_cpu && seen > slots.max(MOST_REPEATED_KEYS) {
            refuse!(
                "the page table repeats the cache's {slots} slots until one sequence has {seen} keys, and the \
                 simulator and the reference take {MOST_REPEATED_KEYS} of those at most; see --kv-lens"
            );
        }
        Ok(())
    }

    fn rows(&self) -> usize {
        self.q.leading(2)
    }

    fn flops(&self, tile: [usize; 2]) -> f64 {
        let (ratio, [left, right]) =
            (self.q.back(1) / self.k.back(1).max(1), self.window.unwrap_or_default());
        let right = if self.causal { Some(0) } else { right };
        let [left, right] = [left, right].map(|side| side.into_iter().chain(self.chunk).min());
        let pairs = |&(queries, keys): &(usize, usize)| {
            // The query in the middle sees about the mean.
            let (before, after) = (keys.saturating_sub(queries / 2), keys.min(queries / 2));
            let visible = before.min(left.unwrap_or(before)) + after.min(right.unwrap_or(after));
            padded(queries * ratio, tile[0]) * padded(visible + 1, tile[1])
        };
        let lengths = self.lengths();
        let mean = lengths.iter().map(pairs).sum::<f64>() / lengths.len().max(1) as f64;
        2.0 * mean * self.batch() as f64 * (self.k.back(1) * (self.k.back(0) + self.v_head_dim())) as f64
    }

    fn reference_bytes(&self) -> f64 {
        // Each thread lists the pages that one head sees, and holds their K and V in f32.
        let threads = rayon::current_num_threads().min(self.batch() * self.k.back(1));
        let (seen, page) = (self.most_keys_seen(), self.k.back(2).max(1));
        let converted = seen.min(self.k.leading(2)) as f64 * (8 * self.k.back(0) + 80) as f64;
        threads as f64 * (converted + 24.0 * (seen / page) as f64)
    }

    fn reference(&self) -> Result<Reference<'_>> {
        let (q, caches) = (self.half.values(&self.q), [&self.k, self.v.as_ref().unwrap_or(&self.k)]);
        let [q_shape, kv_shape] = [&self.q, &self.k].map(|input| [3, 2, 1, 0].map(|index| input.back(index)));
        let mut problem = if self.is_fp8() {
            let [k, v] = [0, 1]
                .map(|it| (caches[it].elements(), self.scales()[it].map_or(&[1.0][..], Input::elements)));
            reference::Attention::with_fp8_cache(q, k, v, q_shape, kv_shape)
        } else {
            let [k, v] = caches.map(|input| self.half.values(input));
            reference::Attention::new(q, k, v, q_shape, kv_shape)
        };
        (problem.v_head_dim, problem.v_in_k) = (Some(self.v_head_dim()), self.v.is_none());
        problem.chunk = self.chunk;
        problem.tree_mask = self.tree_mask.as_ref().map(Input::elements);
        problem.two_way_spans = self.two_way_spans.as_ref().map(Input::elements);
        problem.alibi = self.alibi.as_ref().map(Input::elements);
        problem.causal = self.causal;
        problem.scale = self.scale;
        problem.softcap = self.softcap;
        [problem.window_left, problem.window_right] = self.window.unwrap_or_default();
        problem.sinks = self.sinks.as_ref().map(Input::elements);
        problem.kv_lens = self.kv_lens.as_ref().map(Input::elements);
        problem.page_table = self.page_table.as_ref().map(Input::elements);
        problem.q_offsets = self.q_offsets.as_ref().map(Input::elements);
        problem.kv_offsets = self.kv_offsets.as_ref().map(Input::elements);
        Ok(Box::new(move |tokens, heads| {
            let expected = problem.evaluate(tokens, heads)?;
            Ok(vec![expected.out, expected.lse])
        }))
    }
}
