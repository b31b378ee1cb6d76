//! Tiles of 16 rows in the registers of a warp.
//!
//! Of each 16 x 16 block a lane holds four pairs. Pair `i` is in row `quad_row() + 8 * (i % 2)`, at
//! column `quad_column() + 8 * (i / 2)`. Sums and left operands have this same layout, under `mma.sync`
//! and wgmma alike, so one product can feed the next without leaving the registers.

use core::marker::PhantomData;

use super::{Element, pack};
use crate::abi::Dtype;
use crate::ptx::warp::lane_id_here;

/// The upper of this lane's two rows.
#[inline(always)]
pub fn quad_row() -> u32 {
    lane_id_here() / 4
}

/// The first of this lane's columns.
#[inline(always)]
pub fn quad_column() -> u32 {
    lane_id_here() % 4 * 2
}

/// 16 rows of `16 * W` f32 sums.
#[derive(Clone, Copy)]
pub struct Sums<const W: usize>(pub [[f32; 8]; W]);

/// 16 rows of `16 * W` elements, as the left side of a product.
#[derive(Clone, Copy)]
pub struct Operand<T, const W: usize>(pub [[u32; 4]; W], PhantomData<T>);

impl<T, const W: usize> Operand<T, W> {
    pub const ZERO: Self = Self([[0; 4]; W], PhantomData);
}

impl<const W: usize> Sums<W> {
    pub const ZERO: Self = Self([[0.0; 8]; W]);

    /// Visits this lane's sums, with which of its two rows each is in, and its column less
    /// [`quad_column`].
    #[inline(always)]
    pub fn for_each(&mut self, mut visit: impl FnMut(usize, u32, &mut f32)) {
        for block in 0..W {
            for i in 0..8 {
                visit(i / 2 % 2, (16 * block + i / 4 * 8 + i % 2) as u32, &mut self.0[block][i]);
            }
        }
    }

    /// Combines this lane's sums of each of its rows, in two chains a row.
    #[inline(always)]
    pub fn reduce_rows(&self, combine: impl Fn(f32, f32) -> f32) -> [f32; 2] {
        let mut chains = [0.0; 4];
        for eight in 0..2 * W {
            for i in 0..4 {
                let value = self.0[eight / 2][eight % 2 * 4 + i];
                chains[i] = if eight == 0 { value } else { combine(chains[i], value) };
            }
        }
        [combine(chains[0], chains[1]), combine(chains[2], chains[3])]
    }

    /// Multiplies each of this lane's rows by its factor.
    #[inline(always)]
    pub fn scale_rows(&mut self, factors: [f32; 2]) {
        self.for_each(|row, _, sum| *sum *= factors[row]);
    }

    /// The sums rounded to pairs of `dtype`.
    #[inline(always)]
    pub fn packed(&self, dtype: Dtype) -> [[u32; 4]; W] {
        let mut pairs = [[0; 4]; W];
        for block in 0..W {
            for i in 0..4 {
                pairs[block][i] = pack(dtype, self.0[block][2 * i], self.0[block][2 * i + 1]);
            }
        }
        pairs
    }

    /// The sums rounded, for the next product.
    #[inline(always)]
    pub fn rounded<T: Element>(&self) -> Operand<T, W> {
        Operand(self.packed(T::DTYPE), PhantomData)
    }

    /// The bits of this lane's sums from `4 * index` on.
    #[inline(always)]
    pub fn vector(&self, index: usize) -> [u32; 4] {
        let (block, i) = (&self.0[index / 2], index % 2 * 4);
        [block[i].to_bits(), block[i + 1].to_bits(), block[i + 2].to_bits(), block[i + 3].to_bits()]
    }

    /// The `V` blocks from block `first` on.
    #[inline(always)]
    pub fn columns<const V: usize>(&self, first: usize) -> Sums<V> {
        let mut part = Sums::ZERO;
        for block in 0..V {
            part.0[block] = self.0[first + block];
        }
        part
    }
}
