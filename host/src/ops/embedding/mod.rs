//! The embedding lookup: the public call and its checks.

mod problem;

pub(crate) use problem::Problem;

use crate::ops::operation::{Call, operation_methods};
use crate::runtime::memory::{Arguments, Region};
use crate::{ArgumentKind, Device, Float16, Index, Result, Status, View, ViewMut};

/// `out[t] = scale * table[tokens[t]]`, in `f32`, rounded once.
///
/// `table` is `[V, D]` and `out` is `[T, D]`, each with a last stride of 1. A token id outside the table leaves its
/// row of `out` as it was, and is reported as [`Fault::TokenId`](crate::Fault::TokenId).
///
/// ```
/// use ferrofuse::{Buffer, Device, Embedding, SimulatorOptions, f16};
///
/// let stream = Device::simulator(SimulatorOptions::new()).stream()?;
/// let table = Buffer::from_slice(&stream, &[0., 1., 2., 3., 4., 5.].map(f16::from_f32), &[3, 2])?;
/// let tokens = Buffer::from_slice(&stream, &[2u32, 0], &[2])?;
/// let mut out = Buffer::<f16>::zeros(&stream, &[2, 2])?;
///
/// Embedding::new(&table, &tokens, &mut out).run(&stream)?;
/// assert_eq!(out.to_vec(&stream)?, [4., 5., 0., 1.].map(f16::from_f32));
/// # Ok::<(), ferrofuse::Error>(())
/// ```
#[derive(Debug)]
#[must_use = "an operation does nothing until it is run"]
pub struct Embedding<'a> {
    table: Region<'a>,
    tokens: Region<'a>,
    out: Region<'a>,
    scale: f32,
    status: Option<Region<'a>>,
}

impl<'a> Embedding<'a> {
    /// Describes the call, with a scale of 1. `tokens` is a contiguous `[T]` that stays on the device. No workspace
    /// is needed.
    pub fn new<T: Float16, I: Index>(
        table: impl Into<View<'a, T>>,
        tokens: impl Into<View<'a, I>>,
        out: impl Into<ViewMut<'a, T>>,
    ) -> Self {
        let (table, tokens, out) = (table.into().region, tokens.into().region, out.into().region);
        Self { table, tokens, out, scale: 1.0, status: None }
    }

    /// Multiplies the rows by `scale`, which is finite. Gemma's is `sqrt(D)`.
    pub fn scale(mut self, scale: f32) -> Self {
        self.scale = scale;
        self
    }

    /// Reports bad token ids in `status`.
    pub fn status(mut self, status: &'a Status) -> Self {
        self.status = Some(status.region());
        self
    }

    /// Loads the kernel, so that no later call waits for the driver's compiler.
    pub fn warm_up(device: &Device) -> Result<()> {
        device.load_all(&[Problem::kernel(&device.facts).untyped()])
    }
}

operation_methods!(Embedding);

impl Call for Embedding<'_> {
    type Problem = Problem;

    fn arguments(&self) -> Arguments<'_> {
        let mut all =
            Arguments::of(&[self.table.input("table"), self.tokens.input("tokens"), self.out.output("out")]);
        all.add(&[self.status.as_ref().map(|status| status.input("status"))]);
        all
    }

    fn check(&self) -> Result<Option<Problem>> {
        let (table, tokens, out) =
            (self.table.input("table"), self.tokens.input("tokens"), self.out.output("out"));
        let &[_, width] = table.shape() else { return Err(table.bad_shape("it must be [V, D]")) };
        let &[count] = tokens.shape() else { return Err(tokens.bad_shape("it must be [T]")) };
        out.expect_shape(&[count, width], "T, D")?;
        if !self.scale.is_finite() {
            return Err(ArgumentKind::Value.error(
                "scale",
                format!("is {}", self.scale),
                "it must be finite",
            ));
        }
        let (table_rows, extent) = table.matrices()?;
        let problem = Problem {
            dtype: table.dtype,
            table: table_rows,
            vocabulary: extent.rows,
            width: extent.columns,
            tokens: tokens.vector(count, "T")?,
            count: tokens.count(count)?,
            out: out.matrices()?.0,
            scale: self.scale,
            status: self.status.map(|status| status.address),
        };
        Ok((!out.is_empty()).then_some(problem))
    }
}
