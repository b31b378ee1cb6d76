//! Making a model: from a checkpoint, or from a function that fills its tensors.

use ferrofuse::{Buffer, DType, Stream, ViewMut, bf16};

use super::catalogue::Catalogue;
use super::quantized::Quantized;
use super::upload::Uploader;
use super::{Layout, Model, Tensor, require_memory};
use crate::config::Config;
use crate::error::Result;
use crate::source::Source;

impl Model {
    /// Loads a model's weights, and reports the bytes done and in all.
    ///
    /// A checkpoint whose unquantised matrices are all F16 runs in f16, unless it is Gemma or holds MXFP4. Any other
    /// runs in bf16, to which it is rounded. Quantised weights stay quantised.
    ///
    /// # Errors
    ///
    /// Before any weight is read: a tensor that is missing, would be ignored, or has the wrong shape, type or format,
    /// and weights that the device's memory cannot hold.
    pub fn load(stream: &Stream, source: &Source, mut progress: impl FnMut(u64, u64)) -> Result<Self> {
        let device = stream.device();
        require_memory(device, source.config().weight_bytes(), 0)?;
        let (catalogue, layout) =
            Catalogue::new(source.config(), &source.archive(&mut |_, _| ())?.tensors()?)?;
        require_memory(device, layout.bytes(|stack| catalogue.format(stack.names().next()?)), 0)?;
        let cache_scales = cache_scales(stream, &catalogue.config, &catalogue.cache_scales()?)?;

        let tensors = layout.members().flat_map(|(name, _)| catalogue.entry(name).weight.operands());
        let sizes = Vec::from_iter(tensors.map(|stored| stored.bytes));
        let (total, largest) = (sizes.iter().sum::<usize>() as u64, sizes.into_iter().fold(0, usize::max));
        let (dtype, mut report) = (catalogue.dtype(), |done| progress(done, total));
        let mut uploader = Uploader::new(stream, dtype, largest, &mut report)?;
        let mut dense = Buffer::<u8>::uninit(device, &[layout.dense_bytes])?;
        for (name, tensor) in &layout.named {
            let (entry, to) = (catalogue.entry(name), dense.view_mut().slice(0, tensor.bytes.clone())?);
            uploader.copy(&entry.weight.values, entry.transposed, to)?;
        }
        let mut quantized = Vec::new();
        for stack in &layout.quantized {
            let members = Vec::from_iter(stack.names().map(|name| catalogue.entry(name)));
            quantized.push(Quantized::load(&mut uploader, &members, &stack.shape)?);
        }
        stream.synchronize()?;
        report(total);
        Ok(Self {
            device: device.clone(),
            config: catalogue.config,
            layout,
            dtype,
            dense,
            quantized,
            cache_scales,
        })
    }

    /// Makes a bf16 model with no checkpoint. `fill` sets each tensor, which it gets with its checkpoint name.
    /// Matrices are `[.., N, K]`.
    ///
    /// If the config's `quantization_config` names FP8 or NVFP4, all projections but the routers and `lm_head` are
    /// then quantised. Its other formats are refused.
    pub fn from_fn(
        stream: &Stream,
        config: Config,
        mut fill: impl FnMut(&str, ViewMut<'_, bf16>) -> ferrofuse::Result<()>,
    ) -> Result<Self> {
        let (device, layout) = (stream.device(), Layout::new(&config, None));
        require_memory(device, config.weight_bytes(), 0)?;
        let mut dense = Buffer::<u8>::uninit(device, &[layout.dense_bytes])?;
        for (name, Tensor { bytes, shape }) in &layout.named {
            fill(name, dense.view_mut().slice(0, bytes.clone())?.cast()?.reshape(shape)?)?;
        }
        let mut quantized = Vec::new();
        for (stack, format) in layout.quantized.iter().zip(config.main_format().into_iter().cycle()) {
            let mut weights = Buffer::uninit(device, &stack.shape)?;
            let (len, mut start) = (weights.len(), 0);
            for (name, shape) in &stack.members {
                let end = start + shape.iter().product::<usize>();
                fill(name, weights.view_mut().reshape(&[len])?.slice(0, start..end)?.reshape(shape)?)?;
                start = end;
            }
            quantized.push(Quantized::of(stream, &weights, format)?);
        }
        let cache_scales =
            cache_scales(stream, &config, &vec![1.0; config.layers.len() * 2 * config.kv_heads])?;
        stream.synchronize()?;
        Ok(Self {
            device: device.clone(),
            config,
            layout,
            dtype: DType::Bf16,
            dense,
            quantized,
            cache_scales,
        })
    }
}

fn cache_scales(stream: &Stream, config: &Config, scales: &[f32]) -> Result<Option<Buffer<f32>>> {
    let upload = || Buffer::from_slice(stream, scales, &[config.layers.len(), 2, config.kv_heads]);
    Ok(config.fp8_cache.then(upload).transpose()?)
}
