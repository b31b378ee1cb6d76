//! Proofs that strided regions share no bytes.
//!
//! The exact question is an integer program. These tests decide every layout that slicing and permuting make of
//! one tensor, and answer "may overlap" for the rest.

use super::Region;

/// Whether two indices of `region` may name one element.
pub(super) fn may_overlap_itself(region: &Region<'_>) -> bool {
    let layout = &region.layout;
    // Each dimension must step over all that the finer ones reach.
    !layout.is_contiguous()
        && layout.steps().enumerate().any(|(dim, (_, stride))| {
            let finer =
                layout.steps().enumerate().filter(|&(other, (_, step))| other != dim && step <= stride);
            stride <= finer.map(|(_, (size, step))| (size - 1) * step).sum()
        })
}

/// Whether `a` and `b` may share a byte.
pub(super) fn may_overlap(a: &Region<'_>, b: &Region<'_>) -> bool {
    let (low, high) = if a.address <= b.address { (a, b) } else { (b, a) };
    if low.addresses().end <= high.address || high.is_empty() {
        return false;
    }
    // Slices of one tensor repeat with its strides, and each keeps to its own part of the period.
    let mut periods =
        byte_steps(a).chain(byte_steps(b)).map(|(_, stride)| stride).filter(|&stride| stride > 0);
    !periods.any(|period| {
        let a_to_b = (b.address % period + period - a.address % period) % period;
        width(a, period) <= a_to_b && a_to_b + width(b, period) <= period
    })
}

fn byte_steps(region: &Region<'_>) -> impl Iterator<Item = (u64, u64)> {
    region.layout.steps().map(|(size, stride)| (size as u64, (stride * region.dtype.bytes()) as u64))
}

/// How many bytes of a period `region` reaches, from its first.
fn width(region: &Region<'_>, period: u64) -> u64 {
    region.dtype.bytes() as u64
        + byte_steps(region).map(|(size, stride)| (size - 1) * (stride % period)).sum::<u64>()
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;
    use crate::DType;
    use crate::runtime::memory::Layout;

    fn region(offset: u64, shape: &[usize], strides: &[usize]) -> Region<'static> {
        Region::raw(4096 + 2 * offset, Layout::strided(shape, strides).unwrap(), DType::F16).unwrap()
    }

    fn addresses(region: &Region<'_>) -> BTreeSet<u64> {
        region.layout.offsets(region.shape().len()).map(|offset| region.address_of(offset)).collect()
    }

    #[test]
    fn a_true_overlap_is_never_missed() {
        let layouts = (0..7).flat_map(|outer| (0..4).map(move |inner| [outer, inner]));
        let regions: Vec<_> = layouts
            .flat_map(|strides| [[1, 3], [2, 2], [3, 2]].map(|shape| (shape, strides)))
            .flat_map(|(shape, strides)| (0..5).map(move |offset| region(offset, &shape, &strides)))
            .collect();
        for a in &regions {
            let of_a = addresses(a);
            assert!(may_overlap_itself(a) || of_a.len() == a.layout.len(), "{a:?}");
            for b in &regions {
                assert!(may_overlap(a, b) || of_a.is_disjoint(&addresses(b)), "{a:?} and {b:?}");
            }
        }
    }

    #[test]
    fn slices_of_one_tensor_are_told_apart() {
        let heads = |first: u64, count| region(first * 64, &[2, 9, count, 64], &[9 * 768, 768, 64, 1]);
        assert!(!may_overlap_itself(&heads(0, 8)));
        assert!(!may_overlap(&heads(0, 8), &heads(8, 4)));
        assert!(may_overlap(&heads(0, 8), &heads(7, 4)));
    }
}
