//! A model's weights on a device.

mod catalogue;
mod inventory;
mod layout;
mod load;
mod names;
mod quantized;
mod upload;

use ferrofuse::{Buffer, DType, Device, Float16, KvScales, NormWeights, Operand, View};
pub use inventory::Inventory;
pub(crate) use layout::{GateUp, Layer, Layout, Matrix, Projection, Qkv, Tensor};
pub(crate) use names::check_names;
use quantized::Quantized;

use crate::checkpoint::memory::{self, in_words};
use crate::config::{Config, Family, Format};
use crate::error::{Error, Result};

/// A model's weights on a device, for any number of [`Decoder`](crate::Decoder)s to read.
#[derive(Debug)]
pub struct Model {
    pub(crate) device: Device,
    pub(crate) config: Config,
    pub(crate) layout: Layout,
    dtype: DType,
    /// The 16-bit tensors share one allocation, because the driver rounds each large one up to 2 MiB.
    dense: Buffer<u8>,
    quantized: Vec<Quantized>,
    /// `[layers, 2, kv_heads]`, if the cache is FP8.
    cache_scales: Option<Buffer<f32>>,
}

impl Model {
    /// The model's architecture.
    pub fn config(&self) -> &Config {
        &self.config
    }

    /// The type of the activations, and of the weights and the cache unless they are quantised: f16 or bf16.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The types in which the weights are held: any quantised ones, and then [`dtype`](Self::dtype).
    pub fn weight_dtypes(&self) -> Vec<DType> {
        let mut all = Vec::new();
        for dtype in self.quantized.iter().map(Quantized::dtype).chain([self.dtype]) {
            if !all.contains(&dtype) {
                all.push(dtype);
            }
        }
        all
    }

    /// The bytes of device memory that the weights take.
    pub fn weight_bytes(&self) -> usize {
        self.dense.len() + self.quantized.iter().map(Quantized::bytes).sum::<usize>()
    }

    pub(crate) fn view<T: Float16>(&self, tensor: &Tensor) -> ferrofuse::Result<View<'_, T>> {
        self.dense.view().slice(0, tensor.bytes.clone())?.cast()?.reshape(&tensor.shape)
    }

    pub(crate) fn operand<T: Float16>(&self, matrix: &Matrix) -> ferrofuse::Result<Operand<'_>> {
        match matrix {
            Matrix::Dense(tensor) => self.view::<T>(tensor).map(Operand::from),
            Matrix::Quantized(index) => self.quantized[*index].operand(),
        }
    }

    pub(crate) fn norm<T: Float16>(&self, weight: &Tensor) -> ferrofuse::Result<NormWeights<'_>> {
        let offset = if self.config.family == Family::Gemma3 { 1.0 } else { 0.0 };
        Ok(NormWeights::new(self.view::<T>(weight)?, self.config.rms_norm_eps).offset(offset))
    }

    /// The scales of a layer's cache, if it is FP8.
    pub(crate) fn cache_scales(&self, layer: usize) -> ferrofuse::Result<Option<KvScales<'_>>> {
        let Some(all) = &self.cache_scales else { return Ok(None) };
        let layer = all.view().index(0, layer)?;
        Ok(Some(KvScales::new(layer.index(0, 0)?, layer.index(0, 1)?)))
    }
}

impl Config {
    /// The bytes of device memory that a [`Model`] takes. For a quantised model it is an estimate, in which every
    /// projection is quantised and nothing is padded; [`Model::weight_bytes`] is exact.
    pub fn weight_bytes(&self) -> usize {
        Layout::new(self, None).bytes(|_| self.main_format())
    }

    /// The most compact of the formats that the config names.
    fn main_format(&self) -> Option<Format> {
        self.quantization.as_ref()?.formats.iter().copied().min_by_key(|format| format.bytes(1, 128))
    }
}

/// Refuses to allocate more than is free. Either number of bytes may be 0.
pub(crate) fn require_memory(device: &Device, weights: usize, decoder: usize) -> Result<()> {
    let shares = [(weights, "weights"), (decoder, "cache and activations")].into_iter().filter(|it| it.0 > 0);
    let shares: Vec<String> =
        shares.map(|(bytes, what)| format!("{} of {what}", in_words(bytes as f64))).collect();
    let (what, bytes) = (format!("the model ({})", shares.join(", ")), weights as f64 + decoder as f64);
    if device.is_simulator() {
        memory::require(bytes, &what)?;
    }
    let free = device.memory()?.free as f64;
    if bytes > free {
        let (bytes, free, gpu) = (in_words(bytes), in_words(free), device.name());
        return Err(Error::OutOfMemory(format!(
            "not enough memory: {what} needs {bytes}, and {gpu} has {free} free"
        )));
    }
    Ok(())
}
