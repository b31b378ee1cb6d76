//! Drawn sizes and placeholder tensors, for the tests that plan many calls.

use ferrofuse::{Element, Fp8, Int4, Mxfp4, Nvfp4, Operand, Result, ScaleLayout, View, ViewMut, bf16};

/// A linear congruential generator.
pub struct Draw(pub u64);

impl Draw {
    pub fn below(&mut self, limit: usize) -> usize {
        self.0 = self.0.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        (self.0 >> 33) as usize % limit
    }

    pub fn flag(&mut self) -> bool {
        self.below(2) == 1
    }

    /// Tiny, or next to a power of two up to 2^31.
    pub fn size(&mut self) -> usize {
        match self.below(8) {
            0..3 => 1 + self.below(3),
            3 => (1 << 31) - 1 - self.below(2),
            _ => (1 << self.below(32)) + self.below(3) - 1,
        }
    }

    /// A size that is often a multiple of 32, as 4-bit weights need it.
    pub fn width(&mut self) -> usize {
        let size = self.size();
        [size, size / 32 * 32, size.next_multiple_of(32)][self.below(3)]
    }

    pub fn layout(&mut self) -> ScaleLayout {
        if self.flag() { ScaleLayout::Blocked } else { ScaleLayout::Rows }
    }
}

pub fn input<T: Element>(shape: &[usize]) -> Result<View<'static, T>> {
    View::placeholder(shape)
}

pub fn output<T: Element>(shape: &[usize]) -> Result<ViewMut<'static, T>> {
    ViewMut::placeholder(shape)
}

pub fn scale_shape([count, rows, k]: [usize; 3], layout: ScaleLayout) -> Vec<usize> {
    match layout {
        ScaleLayout::Blocked => vec![count, ScaleLayout::blocked_len(rows, k)],
        _ => vec![count, rows, k / 16],
    }
}

pub fn packed(sizes @ [count, rows, k]: [usize; 3], layout: ScaleLayout) -> Result<Nvfp4<'static>> {
    Ok(Nvfp4::new(input(&[count, rows, k / 2])?, input(&scale_shape(sizes, layout))?).layout(layout))
}

/// The shape of the scales of an FP8 tensor: per tensor, per row, per 128 values of a row, or per block.
pub fn fp8_scale_shape(scaling: usize, leading: &[usize], [rows, k]: [usize; 2]) -> Vec<usize> {
    let last = [[1, 1], [rows, 1], [rows, k.div_ceil(128)], [rows.div_ceil(128), k.div_ceil(128)]][scaling];
    [leading, &last].concat()
}

pub fn fp8(scaling: usize, leading: &[usize], sizes: [usize; 2]) -> Result<Operand<'static>> {
    let scaled = [Fp8::per_tensor, Fp8::per_row, Fp8::per_row_block, Fp8::per_block][scaling];
    let scales = input::<f32>(&fp8_scale_shape(scaling, leading, sizes))?;
    Ok(scaled(input::<u8>(&[leading, &sizes].concat())?, scales).into())
}

/// Weights in any format that takes these sizes.
pub fn weights(draw: &mut Draw, leading: &[usize], [n, k]: [usize; 2]) -> Result<Operand<'static>> {
    let shape = |last: &[usize]| [leading, last].concat();
    let groups =
        Some(32 << draw.below(4)).filter(|&it| it <= 128 && k.is_multiple_of(it)).map_or(1, |it| k / it);
    let (zero_points, scales) =
        (|| input(&shape(&[groups, n.div_ceil(8)])), || input::<bf16>(&shape(&[groups, n])));
    Ok(match draw.below(8) {
        0 if k.is_multiple_of(16) => {
            Nvfp4::new(input(&shape(&[n, k / 2]))?, input(&shape(&[n, k / 16]))?).into()
        }
        1 if k.is_multiple_of(32) => {
            Mxfp4::new(input(&shape(&[n, k / 32, 16]))?, input(&shape(&[n, k / 32]))?).into()
        }
        2 if k.is_multiple_of(8) => {
            Int4::compressed_tensors(input(&shape(&[n, k / 8]))?, input::<bf16>(&shape(&[n, groups]))?).into()
        }
        3 if (k | n).is_multiple_of(8) => {
            Int4::awq(input(&shape(&[k, n / 8]))?, zero_points()?, scales()?).into()
        }
        4 if k.is_multiple_of(8) => Int4::gptq(input(&shape(&[k / 8, n]))?, zero_points()?, scales()?).into(),
        5 | 6 => fp8(draw.below(4), leading, [n, k])?,
        _ => input::<bf16>(&shape(&[n, k]))?.into(),
    })
}
