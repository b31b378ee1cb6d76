//! Drawn sizes and placeholder tensors, for the tests that plan many calls.

use ferrofuse::{Element, Nvfp4, Result, ScaleLayout, View, ViewMut};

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
