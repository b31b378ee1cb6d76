//! Choosing the part of a result that a reference evaluates.

use super::{Invalid, require};

/// Which indices along one axis of a result to evaluate. The cost is in proportion to how many there are.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Pick<'a> {
    /// Every index.
    All,
    /// About this many, scattered over the whole axis, with its first and last. Always the same ones.
    Sample(usize),
    /// These, in any order.
    Only(&'a [usize]),
}

impl Pick<'_> {
    /// The chosen indices below `size`, rising and distinct.
    pub(super) fn indices(self, axis: &str, size: usize) -> Result<Vec<usize>, Invalid> {
        let mut indices: Vec<usize> = match self {
            Self::Sample(count) if count < size => {
                // One from each of `count` equal parts, at uneven places so as not to fall in step with
                // tiles.
                let scattered = (0..count).map(|part| {
                    let (start, end) = (part * size / count, (part + 1) * size / count);
                    let hash = (part as u64 + 1).wrapping_mul(0x9E37_79B9_7F4A_7C15) >> 33;
                    start + hash as usize % (end - start)
                });
                scattered.chain([0, size - 1]).collect()
            }
            Self::All | Self::Sample(_) => (0..size).collect(),
            Self::Only(indices) => indices.to_vec(),
        };
        indices.sort_unstable();
        indices.dedup();
        if let Some(&last) = indices.last() {
            require!(last < size, "{axis} {last} was picked, but there are only {size}");
        }
        Ok(indices)
    }
}

/// The part of the rising `indices` that lies in `range`.
pub(super) fn within<'a>(indices: &'a [usize], range: &std::ops::Range<usize>) -> &'a [usize] {
    let first_from = |bound: usize| indices.partition_point(|&index| index < bound);
    &indices[first_from(range.start)..first_from(range.end)]
}
