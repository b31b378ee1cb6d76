//! Expected values with their tolerances, and the comparison of a result with them.

use std::collections::BTreeSet;
use std::fmt;

use approx::abs_diff_eq;

use super::values::Precision;
use super::{Invalid, Values};

/// One evaluated element.
#[derive(Clone, Copy, Debug)]
pub(super) struct Element {
    /// Its place in the dense result.
    pub offset: usize,
    pub value: f64,
    /// The error allowed, besides [`Expected::ulps`].
    pub slack: f64,
}

/// What a result tensor should hold, and how closely, at the elements that were evaluated.
#[derive(Clone, Debug)]
pub struct Expected {
    /// Each axis's name and size.
    axes: Vec<(&'static str, usize)>,
    elements: Vec<Element>,
    /// Units in the last place of the result's type that every element is allowed.
    ulps: f64,
    /// Whether the units are those of the largest value that the slack allows, and not of the expected one.
    ulps_at_edge: bool,
}

impl Expected {
    pub(super) fn new(axes: &[(&'static str, usize)], elements: Vec<Element>, ulps: f64) -> Self {
        Self { axes: axes.to_vec(), elements, ulps, ulps_at_edge: false }
    }

    /// For a slack that a correct result can use up. That result is rounded where it lies, and near zero the last
    /// place there may be several times the expected value's.
    pub(super) fn with_ulps_at_edge(self, ulps_at_edge: bool) -> Self {
        Self { ulps_at_edge, ..self }
    }

    pub(super) fn into_elements(self) -> Vec<Element> {
        self.elements
    }

    /// The whole result, dense and unrounded. Elements that were not picked, or that the operation does not
    /// write, are zero.
    pub fn to_vec(&self) -> Vec<f64> {
        let mut dense = vec![0.0; self.shape().iter().product()];
        for element in &self.elements {
            dense[element.offset] = element.value;
        }
        dense
    }

    /// The evaluated elements alone: each one's place in the dense result, and its value.
    pub fn values(&self) -> impl Iterator<Item = (usize, f64)> {
        self.elements.iter().map(|element| (element.offset, element.value))
    }

    /// Replaces the operation's accuracy rule with `absolute + relative * |expected|`.
    #[must_use]
    pub fn with_tolerance(mut self, absolute: f64, relative: f64) -> Self {
        for element in &mut self.elements {
            element.slack = absolute + relative * element.value.abs();
        }
        Self { ulps: 0.0, ..self }
    }

    /// Compares the evaluated elements with those of `actual`, which is the whole dense result.
    ///
    /// An expected NaN or infinity must be met exactly. An infinity also passes where a value within the
    /// tolerance would overflow the result's type; [`Comparison::overflowed`] counts those.
    ///
    /// # Errors
    /// If `actual` has the wrong number of elements.
    pub fn compare<'a>(&self, actual: impl Into<Values<'a>>) -> Result<Comparison, Invalid> {
        let values = actual.into();
        values.require_shape("the result", &self.shape())?;
        let precision = values.precision();
        let mut places: Vec<_> = self.axes.iter().map(|&(name, _)| (name, BTreeSet::new())).collect();
        let (mut wrong, mut overflowed, mut worst) = (0, 0, None::<Worst>);
        for &Element { offset, value: expected, slack } in &self.elements {
            let actual = f64::from(values.get(offset));
            let size = if self.ulps_at_edge { expected.abs() + slack } else { expected };
            let allowed = if expected.is_finite() { slack + self.ulps * precision.ulp(size) } else { 0.0 };
            let (passed, share) = judge(actual, expected, allowed, precision);
            overflowed += usize::from(passed && actual.is_infinite() && expected.is_finite());
            if !passed {
                wrong += 1;
                for ((_, seen), index) in places.iter_mut().zip(self.index(offset)) {
                    seen.insert(index);
                }
            }
            if worst.as_ref().is_none_or(|worst| share > worst.share) {
                worst = Some(Worst { index: self.index(offset), actual, expected, allowed, share });
            }
        }
        Ok(Comparison { checked: self.elements.len(), wrong, overflowed, worst, places })
    }

    fn shape(&self) -> Vec<usize> {
        self.axes.iter().map(|&(_, size)| size).collect()
    }

    fn index(&self, mut offset: usize) -> Vec<usize> {
        let mut index = self.shape();
        for place in index.iter_mut().rev() {
            (offset, *place) = (offset / *place, offset % *place);
        }
        index
    }
}

/// Whether `actual` passes, and its error as a share of `allowed`.
fn judge(actual: f64, expected: f64, allowed: f64, precision: Precision) -> (bool, f64) {
    let may_overflow = || precision.round(expected.abs() + allowed) > precision.largest;
    if actual == expected
        || (actual.is_nan() && expected.is_nan())
        || (actual == expected * f64::INFINITY && may_overflow())
    {
        return (true, 0.0);
    }
    let share = (actual - expected).abs() / allowed;
    (abs_diff_eq!(actual, expected, epsilon = allowed), if share.is_nan() { f64::INFINITY } else { share })
}

/// The element whose error is the largest share of what it is allowed.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Worst {
    /// Its index along each axis of the result.
    pub index: Vec<usize>,
    /// What the result holds.
    pub actual: f64,
    /// What the reference gives.
    pub expected: f64,
    /// The largest error that passes.
    pub allowed: f64,
    /// The error over `allowed`: at most 1 if the element passes, and infinite for an unexpected NaN.
    pub share: f64,
}

/// How a result compares with its reference. It displays as one line: the worst element and, if any are
/// wrong, how many and where.
#[derive(Clone, Debug)]
#[must_use]
pub struct Comparison {
    checked: usize,
    wrong: usize,
    overflowed: usize,
    worst: Option<Worst>,
    /// For each axis, the indices at which some element is wrong.
    places: Vec<(&'static str, BTreeSet<usize>)>,
}

impl Comparison {
    /// Whether every compared element is within its tolerance.
    pub fn passed(&self) -> bool {
        self.wrong == 0
    }

    /// How many elements were compared.
    pub fn checked(&self) -> usize {
        self.checked
    }

    /// How many of them are outside their tolerance.
    pub fn wrong(&self) -> usize {
        self.wrong
    }

    /// How many elements have a finite value that is too large for the result's type, and so hold an infinity.
    ///
    /// That is the correctly rounded result, so they pass, but a caller may want a wider type.
    pub fn overflowed(&self) -> usize {
        self.overflowed
    }

    /// The worst element, unless none was compared.
    pub fn worst(&self) -> Option<&Worst> {
        self.worst.as_ref()
    }
}

impl fmt::Display for Comparison {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} of {} elements wrong", self.wrong, self.checked)?;
        if self.overflowed > 0 {
            write!(f, "; {} overflowed to infinity", self.overflowed)?;
        }
        if let Some(Worst { index, actual, expected, allowed, share }) = &self.worst {
            write!(f, "; worst at {index:?}: {actual:.6e}, expected {expected:.6e}")?;
            write!(f, " within {allowed:.2e} ({share:.2} of that)")?;
        }
        for (axis, indices) in self.places.iter().filter(|(_, indices)| !indices.is_empty()) {
            write!(f, "; {axis} {}", runs(indices))?;
        }
        Ok(())
    }
}

/// Indices as runs, such as `0-7,16,32-39`, cut short if there are many.
fn runs(indices: &BTreeSet<usize>) -> String {
    const SHOWN: usize = 12;
    let indices: Vec<usize> = indices.iter().copied().collect();
    let mut runs: Vec<String> = indices
        .chunk_by(|a, b| a + 1 == *b)
        .map(|run| match run {
            [first, .., last] => format!("{first}-{last}"),
            _ => run[0].to_string(),
        })
        .collect();
    if runs.len() > SHOWN {
        runs.splice(SHOWN - 1..runs.len() - 1, ["...".to_owned()]);
    }
    runs.join(",")
}
