//! Checking a checkpoint's tensors against its config, and copying them to the device.

use std::collections::BTreeMap;

use ferrofuse::{Buffer, DType, PinnedBuffer, Stream, ViewMut, bf16, f16};
use safetensors::Dtype;

use super::layout::{EMBEDDING, LM_HEAD};
use super::{Layout, Model};
use crate::checkpoint::Stored;
use crate::error::{Result, refuse};
use crate::source::Source;

/// The elements of one transfer.
const PIECE: usize = 4 << 20;

impl Model {
    /// Loads a model's weights, and reports the bytes done and in all.
    ///
    /// A checkpoint whose matrices are all F16 runs in f16. Any other runs in bf16, to which it is rounded.
    ///
    /// # Errors
    ///
    /// Before any weight is read: a tensor that is missing, would be ignored, or has the wrong shape or type, and
    /// weights that the device's memory cannot hold.
    pub fn load(stream: &Stream, source: &Source, mut progress: impl FnMut(u64, u64)) -> Result<Self> {
        let mut config = source.config().clone();
        super::require_memory(stream.device(), config.weight_bytes(), 0)?;
        let mut tensors = source.archive(&mut |_, _| ())?.tensors()?;
        Layout::new(&config).check_names(&tensors.keys().cloned().collect::<Vec<_>>())?;
        if config.tie_word_embeddings {
            config.tie_word_embeddings = tie(&mut tensors)?;
        }
        let layout = Layout::new(&config);
        for (name, tensor) in &layout.named {
            let stored = &tensors[name];
            if stored.shape != tensor.shape {
                refuse!("the tensor {stored} has the wrong shape; the config calls for {:?}", tensor.shape);
            }
            if !matches!(stored.dtype, Dtype::F16 | Dtype::BF16 | Dtype::F32) {
                refuse!(
                    "the tensor {stored} must be BF16, F16 or F32; quantised checkpoints are not supported"
                );
            }
        }
        let mut matrices = tensors.values().filter(|stored| stored.shape.len() == 2);
        let dtype = if matrices.all(|stored| stored.dtype == Dtype::F16) { DType::F16 } else { DType::Bf16 };

        let mut memory = Buffer::<u8>::uninit(stream.device(), &[layout.bytes])?;
        let mut uploader = Uploader::new(stream, dtype, layout.bytes)?;
        for (name, tensor) in &layout.named {
            for first in (0..tensor.bytes.len() / 2).step_by(PIECE) {
                let start = tensor.bytes.start + 2 * first;
                progress(start as u64, layout.bytes as u64);
                let piece = memory.view_mut().slice(0, start..tensor.bytes.end.min(start + 2 * PIECE))?;
                uploader.copy(&tensors[name], first, piece)?;
            }
        }
        stream.synchronize()?;
        progress(layout.bytes as u64, layout.bytes as u64);
        Ok(Self { device: stream.device().clone(), config, layout, dtype, memory })
    }
}

/// Ties the embeddings, unless the checkpoint holds two that differ: then both are used, as in transformers.
fn tie(tensors: &mut BTreeMap<String, Stored>) -> Result<bool> {
    match (tensors.get(EMBEDDING), tensors.get(LM_HEAD)) {
        (Some(embedding), Some(head)) => are_equal(embedding, head),
        (None, Some(head)) => {
            tensors.insert(EMBEDDING.to_owned(), head.clone());
            Ok(true)
        }
        (_, None) => Ok(true),
    }
}

fn are_equal(one: &Stored, other: &Stored) -> Result<bool> {
    if (one.dtype, &one.shape) != (other.dtype, &other.shape) {
        return Ok(false);
    }
    for first in (0..one.bytes).step_by(PIECE) {
        let len = PIECE.min(one.bytes - first);
        if piece::<u8>(one, first, len)? != piece::<u8>(other, first, len)? {
            return Ok(false);
        }
    }
    Ok(true)
}

fn piece<T: bytemuck::Pod>(stored: &Stored, first: usize, len: usize) -> Result<Vec<T>> {
    let mut elements = vec![T::zeroed(); len];
    stored.read_into(first, &mut elements)?;
    Ok(elements)
}

/// Reads into one pinned buffer while the other is being copied to the device.
struct Uploader<'a> {
    stream: &'a Stream,
    dtype: DType,
    staging: [PinnedBuffer<u8>; 2],
}

impl<'a> Uploader<'a> {
    fn new(stream: &'a Stream, dtype: DType, total_bytes: usize) -> Result<Self> {
        let staging = || PinnedBuffer::zeros(stream.device(), total_bytes.min(2 * PIECE));
        Ok(Self { stream, dtype, staging: [staging()?, staging()?] })
    }

    /// Fills `to` from the element `first` of `stored` on.
    fn copy(&mut self, stored: &Stored, first: usize, mut to: ViewMut<'_, u8>) -> Result<()> {
        self.staging.swap(0, 1);
        let (bytes, len) = (&mut self.staging[0].as_mut_slice()?[..to.len()], to.len() / 2);
        match (stored.dtype, self.dtype) {
            (Dtype::BF16, DType::Bf16) | (Dtype::F16, DType::F16) => stored.read_into(2 * first, bytes)?,
            (Dtype::BF16, _) => round(piece::<bf16>(stored, first, len)?, self.dtype, bytes),
            (Dtype::F16, _) => round(piece::<f16>(stored, first, len)?, self.dtype, bytes),
            _ => round(piece::<f32>(stored, first, len)?, self.dtype, bytes),
        }
        Ok(to.copy_from_pinned(self.stream, &self.staging[0], 0)?)
    }
}

fn round(values: Vec<impl Into<f32>>, dtype: DType, to: &mut [u8]) {
    for (value, to) in values.into_iter().map(Into::into).zip(to.as_chunks_mut().0) {
        *to = if dtype == DType::F16 {
            f16::from_f32(value).to_le_bytes()
        } else {
            bf16::from_f32(value).to_le_bytes()
        };
    }
}
