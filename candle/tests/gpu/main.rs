//! The adapter against candle's own operations. These tests need a GPU, and fail without one.

mod attention;
mod layers;
mod quantized;
mod streams;

use std::cell::Cell;

use anyhow::{Result, ensure};
use candle_core::{DType, Device, Shape, Tensor};

/// A GPU, and repeatable data on it.
struct Gpu {
    device: Device,
    state: Cell<u64>,
}

impl Gpu {
    fn new() -> Result<Self> {
        Ok(Self::on(Device::new_cuda(0)?))
    }

    fn on(device: Device) -> Self {
        Self { device, state: Cell::new(1) }
    }

    fn below(&self, bound: u32) -> u32 {
        self.state.set(self.state.get().wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1));
        (((self.state.get() >> 32) * u64::from(bound)) >> 32) as u32
    }

    /// Values between `low` and `high`.
    fn between(&self, shape: impl Into<Shape>, low: f32, high: f32, dtype: DType) -> Result<Tensor> {
        let shape = shape.into();
        let value = |_| low + (high - low) * self.below(1 << 24) as f32 / (1 << 24) as f32;
        let values = Vec::from_iter((0..shape.elem_count()).map(value));
        Ok(Tensor::from_vec(values, shape, &Device::Cpu)?.to_dtype(dtype)?.to_device(&self.device)?)
    }

    fn random(&self, shape: impl Into<Shape>, limit: f32, dtype: DType) -> Result<Tensor> {
        self.between(shape, -limit, limit, dtype)
    }

    fn indices(&self, values: &[usize]) -> Result<Tensor> {
        Ok(Tensor::from_iter(values.iter().map(|&value| value as u32), &self.device)?)
    }
}

/// In f32, and contiguous, as candle's `matmul` wants.
fn wide(tensor: &Tensor) -> Result<Tensor> {
    Ok(tensor.to_dtype(DType::F32)?.contiguous()?)
}

/// `expected` is in f32. The kernels round a probability or a hidden activation to 16 bits, and then the result, so
/// `actual` may be off by two units in the last place of the largest element.
fn close(what: &str, actual: &Tensor, expected: &Tensor) -> Result<()> {
    ensure!(actual.dims() == expected.dims(), "{what} is {:?}, not {:?}", actual.dims(), expected.dims());
    let epsilon = if actual.dtype() == DType::F16 { 1.0 / 1024.0 } else { 1.0 / 128.0 };
    let values = |tensor| -> Result<Vec<f32>> { Ok(wide(tensor)?.flatten_all()?.to_vec1()?) };
    let (actual, expected) = (values(actual)?, values(expected)?);
    let allowed = 2.0 * epsilon * expected.iter().fold(0.0, |largest, value| value.abs().max(largest));
    ensure!(allowed > 0.0 && allowed.is_finite(), "{what}: the expected result tests nothing");
    for (index, (actual, expected)) in actual.iter().zip(&expected).enumerate() {
        ensure!(
            (actual - expected).abs() <= allowed,
            "{what}[{index}] is {actual}, not {expected} ± {allowed}"
        );
    }
    Ok(())
}

fn refused(result: candle_core::Result<Tensor>, words: &str) -> Result<()> {
    let message = result.map_or_else(|error| error.to_string(), |_| "no error".into());
    ensure!(message.contains(words), "expected {words:?}, and got: {message}");
    Ok(())
}
