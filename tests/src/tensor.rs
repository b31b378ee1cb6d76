//! Device tensors with poison in every gap and guard bytes around them.

use anyhow::{Context, Result, bail};
use ferrofuse::{Buffer, Element, Stream, View, ViewMut};

use crate::{Outcome, Random};

/// A NaN in every float type that no arithmetic produces, an e4m3 NaN, and a negative index.
const POISON: u8 = 0xFF;
pub(crate) const GUARD_BYTES: usize = 1024;

pub fn poison<T: Element>() -> T {
    bytemuck::pod_read_unaligned(&[POISON; 4][..size_of::<T>()])
}

pub fn is_poison<T: Element>(element: &T) -> bool {
    bytemuck::bytes_of(element).iter().all(|&byte| byte == POISON)
}

/// How tensors lie in memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Layout {
    /// Contiguous. Inputs have no guards, so that the simulator and memcheck see a read just past one.
    Dense,
    /// Outer dimensions in any order, with gaps between them, all in multiples of 16 bytes.
    Strided,
    /// Likewise, but the gaps and the address are only multiples of the element's size.
    Unaligned,
    /// This dimension, or else the last outer one, spans 2^32 elements. Only what is in use is ever touched.
    Far(usize),
}

impl Layout {
    /// The layout of the small tensors that go with tensors of this one.
    pub fn loose(self) -> Self {
        if self == Self::Dense { self } else { Self::Unaligned }
    }
}

/// A strided tensor. It has no memory until it is first written, and until then its views are placeholders.
pub struct Tensor<T> {
    buffer: Option<Buffer<T>>,
    /// The parts of the buffer that are used, guards included: how many, their length, and how far apart they
    /// are. Only a far tensor has more than one.
    slabs: (usize, usize, usize),
    offset: usize,
    shape: Vec<usize>,
    strides: Vec<usize>,
}

impl<T: Element> Tensor<T> {
    pub fn input(shape: &[usize], layout: Layout, random: &mut Random) -> Self {
        Self::new(shape, layout, layout != Layout::Dense, random)
    }

    pub fn output(shape: &[usize], layout: Layout, random: &mut Random) -> Self {
        Self::new(shape, layout, true, random)
    }

    fn new(shape: &[usize], layout: Layout, guarded: bool, random: &mut Random) -> Self {
        let unit = if matches!(layout, Layout::Dense | Layout::Unaligned) { 1 } else { 16 / size_of::<T>() };
        let far = match layout {
            Layout::Far(dim) => Some(dim.min(shape.len() - 2)).filter(|&dim| shape[dim] > 1),
            _ => None,
        };
        let mut inner_first: Vec<usize> = (0..shape.len()).rev().filter(|&dim| Some(dim) != far).collect();
        if layout != Layout::Dense && random.one_in(2) {
            random.shuffle(&mut inner_first[1..]);
        }
        let mut gap = || if layout == Layout::Dense { 0 } else { unit * random.pick(&[0, 0, 1, 2, 3, 5]) };
        let (mut strides, mut span) = (vec![0; shape.len()], 1);
        for dim in inner_first {
            strides[dim] = span;
            span = (span * shape[dim].max(1)).next_multiple_of(unit) + gap();
        }
        let guard = if guarded { GUARD_BYTES / size_of::<T>() } else { 0 };
        let offset = guard + gap();
        let mut slabs = (1, offset + span + guard, offset + span + guard);
        if let Some(dim) = far {
            strides[dim] = (1usize << 32).div_ceil(shape[dim] - 1).next_multiple_of(unit);
            (slabs.0, slabs.2) = (shape[dim], strides[dim]);
        }
        Self { buffer: None, slabs, offset, shape: shape.to_vec(), strides }
    }

    pub fn view(&self) -> Result<View<'_, T>> {
        let whole =
            self.buffer.as_ref().map_or_else(|| View::placeholder(&[self.capacity()]), |b| Ok(b.view()))?;
        Ok(whole.strided(self.offset, &self.shape, &self.strides)?)
    }

    pub fn view_mut(&mut self) -> Result<ViewMut<'_, T>> {
        let capacity = self.capacity();
        let whole = match &mut self.buffer {
            Some(buffer) => buffer.view_mut(),
            None => ViewMut::placeholder(&[capacity])?,
        };
        Ok(whole.strided(self.offset, &self.shape, &self.strides)?)
    }

    /// Stores `data`, given in row-major order, and poisons everything around it.
    pub fn write(&mut self, stream: &Stream, data: &[T]) -> Outcome {
        assert_eq!(data.len(), self.shape.iter().product(), "data for a tensor of shape {:?}", self.shape);
        let mut image = vec![poison(); self.slabs.0 * self.slabs.1];
        for (row, start) in data.chunks(self.width().max(1)).zip(self.row_starts()) {
            image[start..][..row.len()].copy_from_slice(row);
        }
        self.upload(stream, &image)
    }

    /// Poisons the tensor and everything around it.
    pub fn poison(&mut self, stream: &Stream) -> Outcome {
        self.upload(stream, &vec![poison(); self.slabs.0 * self.slabs.1])
    }

    /// The elements in row-major order. Fails if anything around them has changed.
    pub fn read(&self, stream: &Stream) -> Result<Vec<T>> {
        let (buffer, (count, length, apart)) =
            (self.buffer.as_ref().context("it has no memory")?, self.slabs);
        let mut image = Vec::new();
        for slab in 0..count {
            image.extend(buffer.view().slice(0, slab * apart..slab * apart + length)?.to_vec(stream)?);
        }
        let mut data = Vec::with_capacity(self.shape.iter().product());
        for start in self.row_starts() {
            let row = &mut image[start..][..self.width()];
            data.extend_from_slice(row);
            row.fill(poison());
        }
        let mut changed = image.iter().enumerate().filter(|(_, element)| !is_poison(*element));
        if let Some((first, value)) = changed.next() {
            let (count, place) = (changed.count() + 1, first as isize - self.offset as isize);
            bail!(
                "{count} guard elements were overwritten, first with {value:?} at offset {place} of {:?}",
                self.view()?
            );
        }
        Ok(data)
    }

    fn upload(&mut self, stream: &Stream, image: &[T]) -> Outcome {
        let (_, length, apart) = self.slabs;
        let buffer =
            self.buffer.take().map_or_else(|| Buffer::uninit(stream.device(), &[self.capacity()]), Ok)?;
        let buffer = self.buffer.insert(buffer);
        for (slab, data) in image.chunks(length).enumerate() {
            buffer.view_mut().slice(0, slab * apart..slab * apart + length)?.copy_from_slice(stream, data)?;
        }
        Ok(())
    }

    fn capacity(&self) -> usize {
        (self.slabs.0 - 1) * self.slabs.2 + self.slabs.1
    }

    fn width(&self) -> usize {
        self.shape[self.shape.len() - 1]
    }

    /// Where each row starts in the slabs laid end to end, in row-major order.
    fn row_starts(&self) -> impl Iterator<Item = usize> {
        let outer = &self.shape[..self.shape.len() - 1];
        (0..outer.iter().product()).map(move |mut row: usize| {
            let mut start = self.offset;
            for (size, stride) in outer.iter().zip(&self.strides).rev() {
                (start, row) = (start + row % size * stride, row / size);
            }
            start / self.slabs.2 * self.slabs.1 + start % self.slabs.2
        })
    }
}

/// The view of a tensor that a case may not have.
pub fn view<T: Element>(tensor: &Option<Tensor<T>>) -> Result<Option<View<'_, T>>> {
    tensor.as_ref().map(Tensor::view).transpose()
}
