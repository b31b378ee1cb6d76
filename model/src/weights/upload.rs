//! Copying tensors from files to the device, rounded or rearranged on the way.

use ferrofuse::{Buffer, DType, PinnedBuffer, Stream, ViewMut, bf16, f16};
use safetensors::Dtype;

use crate::checkpoint::{Stored, transpose};
use crate::error::Result;

/// The elements of one transfer.
const PIECE: usize = 4 << 20;

/// Reads into one pinned buffer while the other is being copied to the device.
pub(super) struct Uploader<'a> {
    pub stream: &'a Stream,
    /// What floats are rounded to. All other types are copied as they are.
    pub dtype: DType,
    staging: [PinnedBuffer<u8>; 2],
    progress: &'a mut dyn FnMut(u64),
    done: u64,
}

impl<'a> Uploader<'a> {
    /// No tensor has more than `largest` bytes. `progress` gets the bytes that have been read so far.
    pub fn new(
        stream: &'a Stream,
        dtype: DType,
        largest: usize,
        progress: &'a mut dyn FnMut(u64),
    ) -> Result<Self> {
        let staging = || PinnedBuffer::zeros(stream.device(), largest.min(4 * PIECE));
        Ok(Self { stream, dtype, staging: [staging()?, staging()?], progress, done: 0 })
    }

    /// Fills `to` with a tensor. If it is `transposed`, its shape is not the file's, but that of the result.
    pub fn copy(&mut self, stored: &Stored, transposed: bool, mut to: ViewMut<'_, u8>) -> Result<()> {
        let (read, written) = widths(stored);
        let len = stored.bytes / read;
        if let (true, &[matrices, rows, columns]) = (transposed, &stored.shape[..]) {
            for (first, end) in (0..matrices).map(|at| (at * rows * columns, (at + 1) * rows * columns)) {
                let matrix = transpose(&self.read(stored, first, end - first)?, [columns, rows]);
                let mut to = to.reborrow().slice(0, first * written..end * written)?;
                to.copy_from_slice(self.stream, &matrix)?;
            }
            return Ok(());
        }
        for first in (0..len).step_by(PIECE) {
            let count = PIECE.min(len - first);
            self.staging.swap(0, 1);
            read_as(stored, first, self.dtype, &mut self.staging[0].as_mut_slice()?[..count * written])?;
            let mut to = to.reborrow().slice(0, first * written..(first + count) * written)?;
            to.copy_from_pinned(self.stream, &self.staging[0], 0)?;
            self.report(count * read);
        }
        Ok(())
    }

    /// The bytes of these tensors, one after the other.
    pub fn one_after_another(&mut self, tensors: &[&Stored], transposed: bool) -> Result<Buffer<u8>> {
        let bytes = |stored: &Stored| stored.bytes / widths(stored).0 * widths(stored).1;
        let mut all = Buffer::uninit(self.stream.device(), &[tensors.iter().map(|it| bytes(it)).sum()])?;
        let mut start = 0;
        for stored in tensors {
            self.copy(stored, transposed, all.view_mut().slice(0, start..start + bytes(stored))?)?;
            start += bytes(stored);
        }
        Ok(all)
    }

    /// The bytes of the matrix that these make up from left to right.
    pub fn side_by_side(&mut self, matrices: &[&Stored]) -> Result<Buffer<u8>> {
        let rows = matrices[0].shape[0];
        let read = |stored: &&Stored| self.read(stored, 0, stored.shape.iter().product());
        let matrices = matrices.iter().map(read).collect::<Result<Vec<_>>>()?;
        let mut all = Vec::with_capacity(matrices.iter().map(Vec::len).sum());
        for row in 0..rows {
            matrices.iter().for_each(|it| all.extend(&it[row * it.len() / rows..][..it.len() / rows]));
        }
        Ok(Buffer::from_slice(self.stream, &all, &[all.len()])?)
    }

    fn read(&mut self, stored: &Stored, first: usize, len: usize) -> Result<Vec<u8>> {
        let (read, written) = widths(stored);
        let mut bytes = vec![0; len * written];
        read_as(stored, first, self.dtype, &mut bytes)?;
        self.report(len * read);
        Ok(bytes)
    }

    fn report(&mut self, bytes: usize) {
        self.done += bytes as u64;
        (self.progress)(self.done);
    }
}

/// The bytes of an element in the file, and on the device.
fn widths(stored: &Stored) -> (usize, usize) {
    let stored_width = stored.dtype.bitsize() / 8;
    (stored_width, if stored.dtype == Dtype::F32 { 2 } else { stored_width })
}

/// Fills `to` from the element `first` of `stored` on, with floats rounded to `dtype`.
fn read_as(stored: &Stored, first: usize, dtype: DType, to: &mut [u8]) -> Result<()> {
    match (stored.dtype, dtype) {
        (Dtype::F32, _) | (Dtype::BF16, DType::F16) | (Dtype::F16, DType::Bf16) => {
            let values = stored.floats_in(first..first + to.len() / 2)?;
            for (value, to) in values.into_iter().zip(to.as_chunks_mut().0) {
                *to = match dtype {
                    DType::F16 => f16::from_f32(value).to_le_bytes(),
                    _ => bf16::from_f32(value).to_le_bytes(),
                };
            }
            Ok(())
        }
        _ => stored.read_into(first * widths(stored).0, to),
    }
}
