//! A tensor in a file: its description, which is cheap, and its elements, which are read on request.

use std::fmt;
use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use bytemuck::Pod;
use half::{bf16, f16};
use safetensors::Dtype;
use safetensors::tensor::TensorInfo;

use super::memory;
use crate::error::{Error, Result, refuse};

/// Where a tensor lies, with its type and shape.
#[derive(Clone, Debug)]
pub struct Stored {
    pub path: PathBuf,
    pub name: String,
    pub dtype: Dtype,
    pub shape: Vec<usize>,
    pub bytes: usize,
    position: u64,
}

impl Stored {
    pub(super) fn new(path: &Path, name: &str, info: &TensorInfo, data_start: u64) -> Result<Self> {
        let (start, end) = info.data_offsets;
        let mut stored = Self {
            path: path.to_owned(),
            name: name.to_owned(),
            dtype: info.dtype,
            shape: info.shape.clone(),
            bytes: end - start,
            position: data_start + start as u64,
        };
        // An empty tensor's other sizes are bounded by nothing in the file.
        if stored
            .shape
            .iter()
            .try_fold(8isize, |all, &size| all.checked_mul(size.max(1).try_into().ok()?))
            .is_none()
        {
            refuse!("{stored} has sizes that no memory could address");
        }
        // PyTorch saves packed e2m1 as F4, counting codes rather than bytes.
        if let (Dtype::F4, Some(codes)) =
            (stored.dtype, stored.shape.last_mut().filter(|codes| **codes % 2 == 0))
        {
            (stored.dtype, *codes) = (Dtype::U8, *codes / 2);
        }
        Ok(stored)
    }

    /// The bytes, as elements of type `T`.
    pub fn read<T: Pod>(&self) -> Result<Vec<T>> {
        memory::require(self.bytes as f64, &self.to_string())?;
        let mut elements = vec![T::zeroed(); self.bytes / size_of::<T>()];
        self.read_into(0, &mut elements)?;
        Ok(elements)
    }

    /// Fills `elements` from the tensor's element number `first` on.
    pub fn read_into<T: Pod>(&self, first: usize, elements: &mut [T]) -> Result<()> {
        assert!(first + elements.len() <= self.bytes / size_of::<T>(), "the range lies outside {self}");
        let position = self.position + (first * size_of::<T>()) as u64;
        File::open(&self.path)
            .and_then(|file| file.read_exact_at(bytemuck::cast_slice_mut(elements), position))
            .map_err(|why| Error::Io(format!("cannot read {self} from {}: {why}", self.path.display())))
    }

    /// Some of the bytes.
    pub fn read_bytes(&self, range: Range<usize>) -> Result<Vec<u8>> {
        let mut bytes = vec![0; range.len()];
        self.read_into(range.start, &mut bytes)?;
        Ok(bytes)
    }

    /// Some of the [`floats`](Self::floats).
    pub fn floats_in(&self, elements: Range<usize>) -> Result<Vec<f32>> {
        let bytes = |count: usize| count * self.dtype.bitsize() / 8;
        assert!(bytes(elements.end) <= self.bytes, "the range lies outside {self}");
        let position = self.position + bytes(elements.start) as u64;
        Self { position, bytes: bytes(elements.len()), ..self.clone() }.floats()
    }

    /// The elements, each converted as it is read, so that the stored ones are never all in memory.
    fn converted<S: Pod, T>(&self, convert: impl Fn(S) -> Result<T>) -> Result<Vec<T>> {
        const CHUNK: usize = 1 << 20;
        let len = self.bytes / size_of::<S>();
        memory::require(len as f64 * size_of::<T>() as f64, &self.to_string())?;
        let (mut all, mut chunk) = (Vec::with_capacity(len), Vec::new());
        while all.len() < len {
            chunk.resize(CHUNK.min(len - all.len()), S::zeroed());
            self.read_into(all.len(), &mut chunk)?;
            for &element in &chunk {
                all.push(convert(element)?);
            }
        }
        Ok(all)
    }

    /// The elements of any floating-point type from 16 bits up. One that f32 cannot hold is refused.
    pub fn floats(&self) -> Result<Vec<f32>> {
        match self.dtype {
            Dtype::F16 => self.converted(|value: f16| Ok(value.into())),
            Dtype::BF16 => self.converted(|value: bf16| Ok(value.into())),
            Dtype::F32 => self.read(),
            Dtype::F64 => self.converted(|value: f64| {
                if value.is_finite() && (value as f32).is_infinite() {
                    refuse!("{self} holds {value:e}, which is too large for f32, bf16 and f16");
                }
                Ok(value as f32)
            }),
            _ => refuse!("{self} must be F16, BF16 or F32"),
        }
    }

    /// Lengths, offsets or page ids. PyTorch's default integer type is I64, so that is taken too.
    pub fn indices(&self) -> Result<Vec<i32>> {
        let narrow = |value: i64| match i32::try_from(value) {
            Ok(value) => Ok(value),
            Err(_) => refuse!("{self} holds {value}, which does not fit 32 bits"),
        };
        match self.dtype {
            Dtype::I32 => self.read(),
            Dtype::U32 => self.converted(|value: u32| narrow(value.into())),
            Dtype::I64 => self.converted(narrow),
            _ => refuse!("{self} must be I32 or I64"),
        }
    }
}

/// The transpose of a row-major matrix of this shape. Each of its elements may be several `T`s.
pub fn transpose<T: Pod>(matrix: &[T], [rows, columns]: [usize; 2]) -> Vec<T> {
    /// This many rows are read together, so that what is written fills whole cache lines.
    const BAND: usize = 64;
    let (width, mut result) = (matrix.len() / (rows * columns).max(1), vec![T::zeroed(); matrix.len()]);
    for band in (0..rows).step_by(BAND) {
        for column in 0..columns {
            for row in band..rows.min(band + BAND) {
                let element = &matrix[(row * columns + column) * width..][..width];
                result[(column * rows + row) * width..][..width].copy_from_slice(element);
            }
        }
    }
    result
}

impl fmt::Display for Stored {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "`{}` ({} {:?})", self.name, self.dtype, self.shape)
    }
}
