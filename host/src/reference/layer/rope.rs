//! The reference for rotary position embedding, and its accuracy rule.

use super::{exact_row, index_below};
use crate::reference::compare::Element;
use crate::reference::{Expected, Invalid, Values, require, require_len};

/// The error allowed for rotating in f32, as a share of the two terms' magnitudes.
const F32_ERROR: f64 = 2e-7;

/// The cosines and sines of a rotary position embedding, and the columns of a head that they rotate.
#[derive(Clone, Copy, Debug)]
pub struct RopeTable<'a> {
    cos: &'a [f32],
    sin: &'a [f32],
    shape: [usize; 2],
    interleaved: bool,
    start: usize,
}

impl<'a> RopeTable<'a> {
    /// `shape` is `[positions, R / 2]`. It rotates the first `R` values of a head, in pairs `(i, i + R / 2)`.
    pub fn new(cos: &'a [f32], sin: &'a [f32], shape: [usize; 2]) -> Self {
        Self { cos, sin, shape, interleaved: false, start: 0 }
    }

    /// Pairs neighbours, `(2i, 2i + 1)`.
    #[must_use]
    pub fn interleaved(self, interleaved: bool) -> Self {
        Self { interleaved, ..self }
    }

    /// Rotates columns `start..start + R` of each head.
    #[must_use]
    pub fn start(self, start: usize) -> Self {
        Self { start, ..self }
    }

    pub(super) fn check(&self, positions: &[i32], tokens: usize, head_dim: usize) -> Result<(), Invalid> {
        let ([rows, pairs], start) = (self.shape, self.start);
        require_len("cos", self.cos.len(), &self.shape)?;
        require_len("sin", self.sin.len(), &self.shape)?;
        require!(
            start <= head_dim && pairs <= (head_dim - start) / 2,
            "{pairs} pairs from column {start} do not fit in a head of {head_dim}"
        );
        require_len("positions", positions.len(), &[tokens])?;
        (positions.iter().enumerate())
            .try_for_each(|(token, &position)| index_below("positions", token, position, rows).map(drop))
    }

    /// Rotates a head whose elements may each be off by their slack. The position has been checked.
    pub(super) fn apply(&self, head: &mut [Element], position: i32) {
        let (pairs, span) = (self.shape[1], &mut head[self.start..]);
        for pair in 0..pairs {
            let [cos, sin] = [self.cos, self.sin].map(|it| f64::from(it[position as usize * pairs + pair]));
            let (first, second) =
                if self.interleaved { (2 * pair, 2 * pair + 1) } else { (pair, pair + pairs) };
            let (a, b) = (span[first], span[second]);
            let error = |of: Element| of.slack + F32_ERROR * of.value.abs();
            let turned = |own: Element, other: Element, sin: f64| Element {
                value: own.value * cos + other.value * sin,
                slack: error(own) * cos.abs() + error(other) * sin.abs(),
                ..own
            };
            (span[first], span[second]) = (turned(a, b, -sin), turned(b, a, sin));
        }
    }
}

/// Rotates each head of `x`, whose `shape` is `[T, H, D]`, by its token's row of the table.
///
/// An element may be off by one unit in the last place, plus `2e-7 * (|a cos| + |b sin|)`.
///
/// # Errors
/// If a slice does not fit its shape, the rotated columns leave the head, or a position is not in the table.
pub fn rope<'a>(
    x: impl Into<Values<'a>>,
    shape: [usize; 3],
    table: RopeTable<'_>,
    positions: &[i32],
) -> Result<Expected, Invalid> {
    let (x, [tokens, heads, head_dim]) = (x.into(), shape);
    x.require_shape("x", &shape)?;
    table.check(positions, tokens, head_dim)?;
    let rotated = |index: usize| {
        let mut head = exact_row(x, index, head_dim);
        table.apply(&mut head, positions[index / heads]);
        head
    };
    Ok(expected_heads(shape, (0..tokens * heads).flat_map(rotated).collect()))
}

/// A `[T, H, D]` result whose elements are allowed one unit in the last place besides their slack.
pub(super) fn expected_heads([tokens, heads, head_dim]: [usize; 3], elements: Vec<Element>) -> Expected {
    Expected::new(&[("tokens", tokens), ("heads", heads), ("columns", head_dim)], elements, 1.0)
}
