//! The merge of two partial results of attention: the public call and its checks.

use super::check::{check_heads, check_lse};
use super::problem::MergeProblem;
use crate::ops::operation::{Call, operation_methods};
use crate::runtime::memory::{Argument, Arguments, Region};
use crate::{Float16, Result, View, ViewMut};

/// Joins two results of [`Attention`](crate::Attention) for the same queries over different keys, giving the
/// result over all those keys. It serves shared prefixes, and keys spread over several GPUs.
///
/// Each partial result is an output and its [LSE](crate::Attention::lse): `[B, S, H, D]` with `[B, H, S]`, or `[total, H, D]`
/// with `[H, total]`. Outputs follow attention's rules for strides; an LSE may have any. A row whose LSE is -inf
/// adds nothing. Give sinks to one of them only. To join more than two, merge each [in place](Self::in_place) into
/// the first.
///
/// ```
/// use ferrofuse::{Buffer, Device, Merge, SimulatorOptions, f16};
///
/// let stream = Device::simulator(SimulatorOptions::new()).stream()?;
/// let prefix = Buffer::from_slice(&stream, &[f16::ONE; 8], &[1, 1, 8])?;
/// let suffix = Buffer::<f16>::zeros(&stream, &[1, 1, 8])?;
/// let lse = Buffer::<f32>::zeros(&stream, &[1, 1])?; // the two weigh the same
/// let mut out = Buffer::zeros(&stream, &[1, 1, 8])?;
///
/// Merge::new((&prefix, &lse), (&suffix, &lse), &mut out).run(&stream)?;
/// assert_eq!(out.to_vec(&stream)?, [f16::from_f32(0.5); 8]);
/// # Ok::<(), ferrofuse::Error>(())
/// ```
#[derive(Debug)]
#[must_use = "an operation does nothing until it is run"]
pub struct Merge<'a> {
    /// An output and its LSE. They are written too, if the merge is in place.
    first: [Region<'a>; 2],
    second: [Region<'a>; 2],
    /// Absent if the merge is in place.
    out: Option<Region<'a>>,
    lse: Option<Region<'a>>,
}

impl<'a> Merge<'a> {
    /// Merges two partial results, each an output and its LSE, into `out`. No workspace is needed.
    pub fn new<T: Float16>(
        first: (impl Into<View<'a, T>>, impl Into<View<'a, f32>>),
        second: (impl Into<View<'a, T>>, impl Into<View<'a, f32>>),
        out: impl Into<ViewMut<'a, T>>,
    ) -> Self {
        Self {
            first: [first.0.into().region, first.1.into().region],
            second: [second.0.into().region, second.1.into().region],
            out: Some(out.into().region),
            lse: None,
        }
    }

    /// Merges `second` into `first`, whose output and LSE are both updated.
    pub fn in_place<T: Float16>(
        first: (impl Into<ViewMut<'a, T>>, impl Into<ViewMut<'a, f32>>),
        second: (impl Into<View<'a, T>>, impl Into<View<'a, f32>>),
    ) -> Self {
        Self {
            first: [first.0.into().region, first.1.into().region],
            second: [second.0.into().region, second.1.into().region],
            out: None,
            lse: None,
        }
    }

    /// Writes the merged LSE here. A merge in place then leaves `first`'s LSE as it was.
    pub fn lse(mut self, lse: impl Into<ViewMut<'a, f32>>) -> Self {
        self.lse = Some(lse.into().region);
        self
    }

    fn first(&self) -> [Argument<'_>; 2] {
        let [out, lse] = &self.first;
        match self.out {
            Some(_) => [out.input("first.0"), lse.input("first.1")],
            None => [out.output("first.0"), lse.output("first.1")],
        }
    }

    fn second(&self) -> [Argument<'_>; 2] {
        [self.second[0].input("second.0"), self.second[1].input("second.1")]
    }

    fn outputs(&self) -> [Option<Argument<'_>>; 2] {
        [self.out.as_ref().map(|out| out.output("out")), self.lse.as_ref().map(|lse| lse.output("lse"))]
    }
}

operation_methods!(Merge);

impl Call for Merge<'_> {
    type Problem = MergeProblem;

    fn arguments(&self) -> Arguments<'_> {
        let mut all = Arguments::of([self.first(), self.second()].as_flattened());
        all.add(&self.outputs());
        all
    }

    fn check(&self) -> Result<Option<MergeProblem>> {
        let ([first, first_lse], [second, second_lse], [out, lse]) =
            (self.first(), self.second(), self.outputs());
        let (_, sizes) = check_heads(first)?;
        first.count(sizes.batch as usize * sizes.tokens as usize)?;
        let place = |tensor: Argument<'_>| {
            tensor.expect_shape(first.shape(), "as `first.0`")?;
            check_heads(tensor).map(|(place, _)| place)
        };
        let lse = lse.or(out.is_none().then_some(first_lse));
        let problem = MergeProblem {
            dtype: first.dtype,
            batch: sizes.batch,
            tokens: sizes.tokens,
            heads: sizes.heads,
            head_dim: sizes.head_dim,
            partials: [
                (place(first)?, check_lse(first_lse, first)?),
                (place(second)?, check_lse(second_lse, first)?),
            ],
            out: place(out.unwrap_or(first))?,
            lse: lse.map(|lse| check_lse(lse, first)).transpose()?,
        };
        Ok((!first.is_empty()).then_some(problem))
    }
}
