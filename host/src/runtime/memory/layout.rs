//! Shapes and strides.

use std::ops::{Bound, Range, RangeBounds};

use crate::{ArgumentKind, Result};

pub(crate) const MAX_RANK: usize = 6;

/// No layout has this many elements, or spans them, so byte counts and offsets cannot overflow.
const ELEMENT_LIMIT: usize = 1 << 56;

/// Sizes and element strides, outermost first. It lives on the stack, so that a call allocates nothing.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Layout {
    rank: usize,
    shape: [usize; MAX_RANK],
    strides: [usize; MAX_RANK],
}

impl Layout {
    pub fn contiguous(shape: &[usize]) -> Result<Self> {
        let mut layout = Self::with_shape(shape)?;
        let mut stride = 1;
        for dim in (0..layout.rank).rev() {
            layout.strides[dim] = stride;
            stride *= shape[dim].max(1);
        }
        Ok(layout)
    }

    pub fn strided(shape: &[usize], strides: &[usize]) -> Result<Self> {
        let mut layout = Self::with_shape(shape)?;
        let refuse = |rule: &str| ArgumentKind::Layout.error("strides", format!("is {strides:?}"), rule);
        if strides.len() != shape.len() {
            return Err(refuse(&format!("shape {shape:?} needs one stride for each dimension")));
        }
        let last = shape.iter().zip(strides).try_fold(0usize, |last, (size, &stride)| {
            last.checked_add(size.saturating_sub(1).checked_mul(stride)?)
        });
        if last.is_none_or(|last| last >= ELEMENT_LIMIT) {
            return Err(refuse("a view must span fewer than 2^56 elements"));
        }
        layout.strides[..shape.len()].copy_from_slice(strides);
        Ok(layout)
    }

    fn with_shape(shape: &[usize]) -> Result<Self> {
        let refuse = |rule: &str| ArgumentKind::Shape.error("shape", format!("is {shape:?}"), rule);
        if shape.len() > MAX_RANK {
            return Err(refuse(&format!("a tensor has at most {MAX_RANK} dimensions")));
        }
        let count = shape.iter().try_fold(1usize, |count, &size| count.checked_mul(size.max(1)));
        if count.is_none_or(|count| count >= ELEMENT_LIMIT) {
            return Err(refuse("a tensor must have fewer than 2^56 elements"));
        }
        let mut layout = Self { rank: shape.len(), shape: [1; MAX_RANK], strides: [0; MAX_RANK] };
        layout.shape[..shape.len()].copy_from_slice(shape);
        Ok(layout)
    }

    pub fn shape(&self) -> &[usize] {
        &self.shape[..self.rank]
    }

    pub fn strides(&self) -> &[usize] {
        &self.strides[..self.rank]
    }

    pub fn len(&self) -> usize {
        self.shape().iter().product()
    }

    /// The size and stride of each dimension that has more than one element, outermost first.
    pub fn steps(&self) -> impl DoubleEndedIterator<Item = (usize, usize)> {
        self.shape().iter().copied().zip(self.strides().iter().copied()).filter(|&(size, _)| size > 1)
    }

    /// The elements from the first to the last, gaps included.
    pub fn span(&self) -> usize {
        if self.len() == 0 {
            0
        } else {
            1 + self.steps().map(|(size, stride)| (size - 1) * stride).sum::<usize>()
        }
    }

    /// The first dimension from which the layout is contiguous.
    pub fn contiguous_from(&self) -> usize {
        let mut run = 1;
        for dim in (0..self.rank).rev() {
            if self.shape[dim] > 1 && self.strides[dim] != run {
                return dim + 1;
            }
            run *= self.shape[dim];
        }
        0
    }

    pub fn is_contiguous(&self) -> bool {
        self.len() == 0 || self.contiguous_from() == 0
    }

    /// The offset of every index into the first `dims` dimensions, in row-major order.
    pub fn offsets(&self, dims: usize) -> impl Iterator<Item = usize> {
        let count = if self.len() == 0 { 0 } else { self.shape[..dims].iter().product() };
        (0..count).map(move |mut index| {
            (0..dims).rev().fold(0, |offset, dim| {
                let position = index % self.shape[dim];
                index /= self.shape[dim];
                offset + position * self.strides[dim]
            })
        })
    }

    /// The one stride that walks the first `dims` dimensions as if they were one, if there is such a stride.
    /// It is 0 if they hold a single index, or the layout is empty.
    pub fn folded_stride(&self, dims: usize) -> Option<usize> {
        let outer = Self { rank: dims, ..*self };
        let mut steps = outer.steps().rev().filter(|_| self.len() > 0);
        let Some((mut count, unit)) = steps.next() else { return Some(0) };
        for (size, stride) in steps {
            if stride != count * unit {
                return None;
            }
            count *= size;
        }
        Some(unit)
    }

    pub fn size_of(&self, dim: usize) -> Result<usize> {
        self.shape().get(dim).copied().ok_or_else(|| {
            ArgumentKind::Shape.error(
                "dim",
                format!("is {dim}"),
                format!("the view has shape {:?}", self.shape()),
            )
        })
    }

    /// The indices that `range`, the argument `name`, selects of one dimension.
    pub fn range(
        &self,
        dim: usize,
        name: &'static str,
        range: impl RangeBounds<usize>,
    ) -> Result<Range<usize>> {
        let size = self.size_of(dim)?;
        let start = match range.start_bound() {
            Bound::Included(&start) => start,
            Bound::Excluded(&before) => before.saturating_add(1),
            Bound::Unbounded => 0,
        };
        let end = match range.end_bound() {
            Bound::Included(&last) => last.saturating_add(1),
            Bound::Excluded(&end) => end,
            Bound::Unbounded => size,
        };
        if start > end || end > size {
            let rule = format!("dimension {dim} has indices 0..{size}");
            return Err(ArgumentKind::Shape.error(name, format!("is {start}..{end}"), rule));
        }
        Ok(start..end)
    }

    /// The offset and layout of a range of one dimension.
    pub fn slice(&self, dim: usize, range: impl RangeBounds<usize>) -> Result<(usize, Self)> {
        let Range { start, end } = self.range(dim, "range", range)?;
        let mut layout = *self;
        layout.shape[dim] = end - start;
        Ok((if layout.len() == 0 { 0 } else { start * self.strides[dim] }, layout))
    }

    /// The offset and layout of one index of a dimension, which is dropped.
    pub fn index(&self, dim: usize, index: usize) -> Result<(usize, Self)> {
        let size = self.size_of(dim)?;
        if index >= size {
            let rule = format!("dimension {dim} has indices 0..{size}");
            return Err(ArgumentKind::Shape.error("index", format!("is {index}"), rule));
        }
        let (offset, mut layout) = self.slice(dim, index..=index)?;
        layout.shape.copy_within(dim + 1.., dim);
        layout.strides.copy_within(dim + 1.., dim);
        layout.rank -= 1;
        Ok((offset, layout))
    }

    pub fn permute(&self, order: &[usize]) -> Result<Self> {
        if order.len() != self.rank || !(0..self.rank).all(|dim| order.contains(&dim)) {
            let rule = format!("it must name each of the view's {} dimensions once", self.rank);
            return Err(ArgumentKind::Shape.error("order", format!("is {order:?}"), rule));
        }
        let mut layout = *self;
        for (to, &from) in order.iter().enumerate() {
            (layout.shape[to], layout.strides[to]) = (self.shape[from], self.strides[from]);
        }
        Ok(layout)
    }

    /// The same bytes as elements of `to` bytes instead of `from`, or the rule that prevents it. The last
    /// dimension takes up the difference.
    pub fn cast(&self, from: usize, to: usize) -> Result<Self, String> {
        if from == to {
            return Ok(*self);
        }
        let Some(last) = self.rank.checked_sub(1) else {
            return Err("it needs a dimension whose size can change".into());
        };
        let is_used = |dim: usize| self.shape[dim] > 1 && self.len() > 0;
        if is_used(last) && self.strides[last] != 1 {
            return Err("its last stride must be 1".into());
        }
        let mut counts =
            (0..last).filter(|&dim| is_used(dim)).map(|dim| self.strides[dim]).chain([self.shape[last]]);
        if counts.any(|count| !(count * from).is_multiple_of(to)) {
            return Err(format!("its last size and its other strides must be multiples of {to} bytes"));
        }
        let (mut shape, mut strides) =
            (self.shape, self.strides.map(|stride| stride.saturating_mul(from) / to));
        (shape[last], strides[last]) = (shape[last] * from / to, 1);
        Self::strided(&shape[..self.rank], &strides[..self.rank])
            .map_err(|_| "the result must span fewer than 2^56 elements".into())
    }

    /// The same elements, in the same row-major order, under another shape.
    pub fn reshape(&self, shape: &[usize]) -> Result<Self> {
        let mut layout = Self::contiguous(shape)?;
        if layout.len() != self.len() {
            let rule = format!("the view has shape {:?}, with {} elements", self.shape(), self.len());
            return Err(ArgumentKind::Shape.error("shape", format!("is {shape:?}"), rule));
        }
        if self.is_contiguous() {
            return Ok(layout);
        }
        // From the inside out, each new dimension is cut from a run of old ones that one stride walks.
        let mut old = self.steps().rev();
        let (mut left, mut stride) = (1, 1);
        for dim in (0..layout.rank).rev() {
            while left % shape[dim] != 0 {
                match old.next() {
                    Some(step) if left == 1 => (left, stride) = step,
                    Some((size, outer)) if outer == left * stride => left *= size,
                    _ => {
                        let rule =
                            format!("a view with strides {:?} cannot take it without a copy", self.strides());
                        return Err(ArgumentKind::Layout.error("shape", format!("is {shape:?}"), rule));
                    }
                }
            }
            layout.strides[dim] = stride;
            stride *= shape[dim];
            left /= shape[dim];
        }
        Ok(layout)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn all_offsets(layout: &Layout) -> Vec<usize> {
        layout.offsets(layout.rank).collect()
    }

    #[test]
    fn a_reshape_keeps_every_element_in_place_or_is_refused() {
        let shapes: [&[usize]; 8] =
            [&[24], &[2, 12], &[6, 4], &[4, 6], &[2, 3, 4], &[3, 8], &[1, 6, 2, 1, 2], &[2, 3, 2, 2]];
        let mut refused = 0;
        for strides in [[12, 4, 1], [30, 10, 1], [40, 4, 1], [4, 8, 1], [24, 8, 2], [0, 4, 1]] {
            let layout = Layout::strided(&[2, 3, 4], &strides).unwrap();
            for shape in shapes {
                match layout.reshape(shape) {
                    Ok(new) => {
                        assert_eq!(all_offsets(&new), all_offsets(&layout), "{strides:?} to {shape:?}")
                    }
                    Err(_) => refused += 1,
                }
            }
            assert!(layout.reshape(&[2, 3, 2, 2]).is_ok(), "splitting a dimension always works");
        }
        assert_eq!(refused, 20);
    }

    #[test]
    fn leading_dimensions_fold_only_when_one_stride_walks_them() {
        let fold =
            |shape: &[usize], strides: &[usize]| Layout::strided(shape, strides).unwrap().folded_stride(2);
        assert_eq!(fold(&[2, 3, 4], &[30, 10, 1]), Some(10));
        assert_eq!(fold(&[2, 1, 4], &[30, 7, 1]), Some(30));
        assert_eq!(fold(&[1, 1, 4], &[30, 7, 1]), Some(0));
        assert_eq!(fold(&[2, 3, 4], &[31, 10, 1]), None);
    }

    #[test]
    fn sizes_that_overflow_are_refused() {
        assert!(Layout::contiguous(&[1 << 40, 1 << 40]).is_err());
        assert!(Layout::contiguous(&[0, usize::MAX, usize::MAX]).is_err());
        assert!(Layout::strided(&[3], &[usize::MAX]).is_err());
        assert!(Layout::contiguous(&[1; MAX_RANK + 1]).is_err());
    }
}
