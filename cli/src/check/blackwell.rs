//! The further GEMMs of `check` for Blackwell's kernels. Between them they take each kernel, each way in which an operand
//! can be loaded, and each ring more than once around.

use ferrofuse::{Arch, Device, ScaleLayout, bf16, f16};

use super::cases::Case;
use super::gemm::{BLOCKED, Format, Shapes, addend, dual, gate_up, linear};
use crate::failure::Result;
use crate::job::{ActivationName, DualGemm, FloatName, Linear};

const ROWS: [Format; 2] = [Format::Nvfp4(ScaleLayout::Rows); 2];

pub fn jobs(device: &Device) -> Result<Vec<Case>> {
    if !matches!(device.arch(), Arch::Sm100a | Arch::Sm120a) {
        return Ok(Vec::new());
    }
    // These give every SM two wide tiles, or three narrow ones.
    let (wide, narrow) = (128 * device.sm_count() - 8, 192 * device.sm_count() - 8);
    let silu = DualGemm::default;
    let interleaved = DualGemm { activation: ActivationName::GeluTanh, interleaved: true, ..silu() };
    let added = Linear { bias: addend(&[3, 200], 1), residual: addend(&[180, 200], 2), ..Linear::default() };
    let to = |float: FloatName| Linear { out_dtype: Some(float), ..Linear::default() };
    let offsets = [0, 141, 141, 180];
    Ok(vec![
        (
            "FP4 dual GEMM, wide tiles, blocked scales",
            dual::<f16>(Shapes(BLOCKED, &[130], &[wide], 1312, &[]), silu())?,
        ),
        (
            "FP4 linear, wide tiles, row-major scales, bf16",
            linear::<bf16>(Shapes(ROWS, &[130], &[2 * wide], 1280, &[]), to(FloatName::Bf16))?,
        ),
        ("FP4 dual GEMM, narrow tiles", dual::<f16>(Shapes(BLOCKED, &[100], &[narrow], 1792, &[]), silu())?),
        ("FP4 dual GEMM, unaligned rows", dual::<bf16>(Shapes(ROWS, &[70], &[75], 560, &[]), silu())?),
        ("FP4 dual GEMM, batched", dual::<bf16>(Shapes(ROWS, &[2, 130], &[2, 136], 320, &[]), silu())?),
        (
            "FP4 dual GEMM, GELU, interleaved",
            gate_up::<bf16>(Shapes(BLOCKED, &[20], &[300], 512, &[]), interleaved)?,
        ),
        (
            "FP4 linear, grouped, bias, residual",
            linear::<bf16>(Shapes(ROWS, &[180], &[3, 200], 512, &offsets), added)?,
        ),
        (
            "FP4 linear, 1 row, f32 output",
            linear::<f16>(Shapes(BLOCKED, &[1], &[333], 1024, &[]), to(FloatName::F32))?,
        ),
    ])
}
