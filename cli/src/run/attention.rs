//! `ferrofuse run attention`.

use std::ffi::OsString;

use ferrofuse::{bf16, f16};

use super::reader::{HalfName, Reader, indices};
use super::{Common, Inputs};
use crate::failure::Result;
use crate::files::{Stored, locate};
use crate::job::{AttentionJob, Half, Job, Tensor};

#[derive(clap::Args)]
#[group(skip)]
pub struct Arguments {
    /// Queries: [B, Sq, Hq, D], or [total, Hq, D] with --q-offsets
    #[arg(long, value_name = "TENSOR")]
    q: OsString,
    /// Keys: [B, Sk, Hkv, D], [total, Hkv, D] with --kv-offsets, or [pages, page, Hkv, D] with --page-table
    #[arg(long, value_name = "TENSOR")]
    k: OsString,
    /// Values, shaped as the keys
    #[arg(long, value_name = "TENSOR")]
    v: OsString,
    #[command(flatten)]
    pub(super) common: Common,
    /// Hide the keys after each query's place; the last query's place is the last key
    #[arg(long)]
    causal: bool,
    /// Multiply the scores by this [default: 1/sqrt(D)]
    #[arg(long, value_name = "X", allow_hyphen_values = true)]
    scale: Option<f32>,
    /// Show only LEFT keys before a query's place and RIGHT after it; -1 is unbounded
    #[arg(long, value_name = "LEFT,RIGHT", allow_hyphen_values = true, value_parser = parse_window)]
    window: Option<[Option<usize>; 2]>,
    /// Turn each score into X * tanh(score / X)
    #[arg(long, value_name = "X", allow_hyphen_values = true)]
    softcap: Option<f32>,
    /// One logit for each query head, which joins the softmax's denominator
    #[arg(long, value_name = "TENSOR")]
    sinks: Option<OsString>,
    /// Cut the keys into N parts; 1 is a single pass [default: chosen for the problem]
    #[arg(long, value_name = "N")]
    splits: Option<usize>,
    /// How many keys of each sequence are in use: [B]
    #[arg(long, value_name = "TENSOR")]
    kv_lens: Option<OsString>,
    /// Each sequence's pages: [B, max_pages]
    #[arg(long, value_name = "TENSOR")]
    page_table: Option<OsString>,
    /// Where each sequence's queries start: [B + 1]
    #[arg(long, value_name = "TENSOR")]
    q_offsets: Option<OsString>,
    /// Where each sequence's keys start: [B + 1]
    #[arg(long, value_name = "TENSOR")]
    kv_offsets: Option<OsString>,
    /// Make each sequence's bits independent of the others in the batch
    #[arg(long)]
    batch_invariant: bool,
}

fn parse_window(text: &str) -> std::result::Result<[Option<usize>; 2], String> {
    let side = |text: &str| match text.trim() {
        "-1" => Ok(None),
        side => side.parse().map(Some).map_err(|_| format!("`{side}` is neither a count of keys nor -1")),
    };
    let (left, right) = text.split_once(',').ok_or("it takes two numbers, such as 4095,0 or -1,16")?;
    Ok([side(left)?, side(right)?])
}

pub struct Located<'a> {
    arguments: &'a Arguments,
    qkv: [Stored; 3],
    sinks: Option<Stored>,
    kv_lens: Option<Stored>,
    page_table: Option<Stored>,
    q_offsets: Option<Stored>,
    kv_offsets: Option<Stored>,
}

impl Arguments {
    pub fn locate(&self) -> Result<Located<'_>> {
        let optional =
            |argument: &Option<OsString>| argument.as_deref().map(|it| locate(it).map(|it| it.1)).transpose();
        Ok(Located {
            arguments: self,
            qkv: [locate(&self.q)?.1, locate(&self.k)?.1, locate(&self.v)?.1],
            sinks: optional(&self.sinks)?,
            kv_lens: optional(&self.kv_lens)?,
            page_table: optional(&self.page_table)?,
            q_offsets: optional(&self.q_offsets)?,
            kv_offsets: optional(&self.kv_offsets)?,
        })
    }
}

impl Located<'_> {
    fn typed_job<T: Half>(&self, reader: Reader) -> Result<Box<dyn Job>> {
        let ([q, k, v], arguments) = (&self.qkv, self.arguments);
        let floats =
            |stored: &Stored| stored.floats().map(|data| Tensor { shape: stored.shape.clone(), data });
        Ok(Box::new(AttentionJob::<T> {
            q: reader.halves(q)?,
            k: reader.halves(k)?,
            v: reader.halves(v)?,
            causal: arguments.causal,
            scale: arguments.scale,
            window: arguments.window.unwrap_or_default(),
            softcap: arguments.softcap,
            sinks: self.sinks.as_ref().map(floats).transpose()?,
            splits: arguments.splits,
            kv_lens: indices(self.kv_lens.as_ref())?,
            page_table: indices(self.page_table.as_ref())?,
            q_offsets: indices(self.q_offsets.as_ref())?,
            kv_offsets: indices(self.kv_offsets.as_ref())?,
            batch_invariant: arguments.batch_invariant,
        }))
    }
}

impl Inputs for Located<'_> {
    fn tensors(&self) -> Vec<(&'static str, &Stored)> {
        let optional = [
            ("--sinks", &self.sinks),
            ("--kv-lens", &self.kv_lens),
            ("--page-table", &self.page_table),
            ("--q-offsets", &self.q_offsets),
            ("--kv-offsets", &self.kv_offsets),
        ];
        let given = optional.into_iter().filter_map(|(flag, stored)| Some((flag, stored.as_ref()?)));
        ["--q", "--k", "--v"].into_iter().zip(&self.qkv).chain(given).collect()
    }

    fn job(&self, reader: Reader) -> Result<Box<dyn Job>> {
        match HalfName::choose(self.arguments.common.dtype, self.qkv.iter())? {
            HalfName::F16 => self.typed_job::<f16>(reader),
            HalfName::Bf16 => self.typed_job::<bf16>(reader),
        }
    }
}
