//! The reference for merging attention over disjoint sets of keys.

use super::attention::{Row, Softmax};
use super::{ExpectedAttention, Invalid, Values, require_len};

/// Merges `(output, LSE)` pairs into the result over all their keys together.
///
/// `shape` is that of each output, `[B, Sq, H, D]`, or `[1, total, H, D]` for a ragged batch; each LSE is
/// `[B, H, Sq]`. A partial result whose LSE is -inf is left out, whatever its output holds.
///
/// An element may be off by one unit in the last place, plus 1e-5 of the weighted sum of the partial
/// outputs' magnitudes. The LSE may be off by `2e-3 + 1e-5 * |lse|`.
///
/// # Errors
/// If a slice does not fit `shape`.
pub fn merge(parts: &[(Values<'_>, &[f32])], shape: [usize; 4]) -> Result<ExpectedAttention, Invalid> {
    let [batch, sq, heads, d] = shape;
    for (index, (out, lse)) in parts.iter().enumerate() {
        out.require_shape(&format!("part {index}'s output"), &shape)?;
        require_len(&format!("part {index}'s LSE"), lse.len(), &[batch, heads, sq])?;
    }
    let row = |index: usize| {
        let (token, head) = (index / heads, index % heads);
        let lse_offset = (token / sq * heads + head) * sq + token % sq;
        let (outs, logits): (Vec<Vec<f32>>, Vec<f64>) = (parts.iter())
            .map(|(out, lse)| (out.row(index, d), f64::from(lse[lse_offset])))
            .filter(|&(_, logit)| logit != f64::NEG_INFINITY)
            .unzip();
        let softmax: Softmax = logits.iter().copied().collect();
        let weights: Vec<f64> = logits.iter().map(|&logit| softmax.probability(logit)).collect();
        let terms = |i: usize| weights.iter().zip(&outs).map(move |(weight, out)| weight * f64::from(out[i]));
        let out = (0..d).map(|i| terms(i).fold(0.0, |sum, term| sum + term)).collect();
        let slack = (0..d).map(|i| 1e-5 * terms(i).map(f64::abs).sum::<f64>()).collect();
        Row { token, head, out, slack, lse: softmax.lse() }
    };
    let rows: Vec<Row> = (0..batch * sq * heads).map(row).collect();
    Ok(ExpectedAttention::from_rows(shape, &rows, 1.0, 2e-3))
}
