//! A model's weights on a device.

mod layout;
mod load;

use ferrofuse::{Buffer, DType, Device, Float16, NormWeights, Stream, View, ViewMut, bf16};
pub(crate) use layout::{Layer, Layout, Projection, Tensor};

use crate::checkpoint::memory::{self, in_words};
use crate::config::Config;
use crate::error::{Error, Result};

/// A model's weights on a device, for any number of [`Decoder`](crate::Decoder)s to read.
///
/// They share one allocation, because the driver rounds each large one up to 2 MiB.
#[derive(Debug)]
pub struct Model {
    pub(crate) device: Device,
    pub(crate) config: Config,
    pub(crate) layout: Layout,
    dtype: DType,
    memory: Buffer<u8>,
}

impl Model {
    /// Makes a bf16 model with no checkpoint. `fill` sets each tensor, which it gets with its checkpoint name.
    pub fn from_fn(
        stream: &Stream,
        config: Config,
        mut fill: impl FnMut(&str, ViewMut<'_, bf16>) -> ferrofuse::Result<()>,
    ) -> Result<Self> {
        let layout = Layout::new(&config);
        require_memory(stream.device(), layout.bytes, 0)?;
        let mut memory = Buffer::<u8>::uninit(stream.device(), &[layout.bytes])?;
        for (name, Tensor { bytes, shape }) in &layout.named {
            fill(name, memory.view_mut().slice(0, bytes.clone())?.cast()?.reshape(shape)?)?;
        }
        stream.synchronize()?;
        Ok(Self { device: stream.device().clone(), config, layout, dtype: DType::Bf16, memory })
    }

    /// The model's architecture.
    pub fn config(&self) -> &Config {
        &self.config
    }

    /// The type of the weights, the activations and the cache: f16 or bf16.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    pub(crate) fn view<T: Float16>(&self, tensor: &Tensor) -> ferrofuse::Result<View<'_, T>> {
        self.memory.view().slice(0, tensor.bytes.clone())?.cast()?.reshape(&tensor.shape)
    }

    pub(crate) fn norm<T: Float16>(&self, weight: &Tensor) -> ferrofuse::Result<NormWeights<'_>> {
        Ok(NormWeights::new(self.view::<T>(weight)?, self.config.rms_norm_eps))
    }
}

impl Config {
    /// The bytes of device memory that a [`Model`] takes.
    pub fn weight_bytes(&self) -> usize {
        Layout::new(self).bytes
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
