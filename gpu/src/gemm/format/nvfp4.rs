//! NVFP4: e2m1 values, with an e4m3 scale for each group of 16. It decodes exactly, and without tables.
//!
//! An e2m1 code whose bits are moved to the sign and the lowest exponent bits of a wider float has the right value
//! times a power of two, subnormals included. One packed multiplication by the group's scale then gives
//! `value * scale / DECODE_DIVISOR`, which both 16-bit types hold exactly.

use super::{Place, WeightFormat};
use crate::abi::Dtype;
use crate::abi::gemm::QuantizedSlot;
use crate::abi::nvfp4::{BLOCK as SCALE_GROUP, STEP as K_TILE};
use crate::ptx::math::{blend, fma_bf16x2, fma_f16x2, high_twice, low_twice};
use crate::ptx::warp::{lane_id, lane_id_here};
use crate::ptx::{cp_async, shared};
use crate::tile::compiler::as_written;
use crate::tile::load::{self, RowLoader};
use crate::tile::{E2M1, Float16, Operand, SharedTile, Vectors, shared_struct};

pub struct Nvfp4;

shared_struct! {
    pub struct Stage {
        /// Slot 0's 8 rows, then slot 1's.
        values: SharedTile<E2M1, 1, 16>,
        /// For each slot and each lane, a word of the four scales that the lane will use.
        scales: Vectors<16>,
    }
}

/// A lane's share of one slot's next K tile: two 16-byte chunks of a row, and its four scales.
pub struct Cursor {
    values: u64,
    scales: u64,
    scale_stride: u32,
}

/// For each slot: 32 of the lane's 64 codes, and the scale for each panel.
pub struct Decoder {
    stage: Stage,
    codes: [[u32; 4]; 2],
    scales: [[u32; 4]; 2],
}

impl Stage {
    #[inline(always)]
    fn scale_address(self, slot: u32) -> u32 {
        self.scales.word_address(32 * slot + lane_id())
    }

    /// Where chunk `chunk` of this lane's row of `slot` lies. Rows that are 8 apart have the same swizzle.
    #[inline(always)]
    fn value_address(self, slot: u32, chunk: u32) -> u32 {
        self.values.chunk_address(0, lane_id() / 4, chunk) + slot * 8 * 128
    }
}

impl WeightFormat for Nvfp4 {
    type Stage = Stage;
    type Cursor = Cursor;
    type Decoder = Decoder;

    const LAST_PANEL_THAT_READS: u32 = 2;

    #[inline(always)]
    fn cursor(weights: &QuantizedSlot, place: Place) -> Cursor {
        let (row, quarter) = ((place.first_row + lane_id() / 4).min(weights.rows - 1), lane_id() % 4);
        let (byte, scale) =
            (place.k_tile * K_TILE / 2 + 16 * quarter, place.k_tile * K_TILE / SCALE_GROUP + 4 * quarter);
        Cursor {
            values: weights.matrix.values.row(place.group, row) + byte as u64,
            scales: weights.scale_row(place.group, row) + weights.matrix.scale_offset(scale),
            scale_stride: weights.matrix.scale_offset(K_TILE / SCALE_GROUP) as u32,
        }
    }

    #[inline(always)]
    fn advance(cursor: &mut Cursor) {
        cursor.values += K_TILE as u64 / 2;
        cursor.scales += cursor.scale_stride as u64;
    }

    #[inline(always)]
    unsafe fn load(cursors: &[Cursor; 2], stage: Stage) {
        let values = [0, 4].map(|chunk| as_written(stage.value_address(0, lane_id() % 4 + chunk)));
        let scales = as_written(stage.scale_address(0));
        for slot in 0..2 {
            let cursor = &cursors[slot as usize];
            // SAFETY: the caller's promise, and these places are this lane's alone.
            unsafe {
                cp_async::copy_whole::<16>(values[0] + slot * 8 * 128, cursor.values);
                cp_async::copy_whole::<16>(values[1] + slot * 8 * 128, cursor.values + 64);
                cp_async::copy_whole::<4>(scales + slot * 128, cursor.scales);
            }
        }
    }

    #[inline(always)]
    unsafe fn load_edge(weights: &QuantizedSlot, k: u32, place: Place, slot: u32, stage: Stage) {
        let (lane, start) = (lane_id_here(), place.k_tile * K_TILE);
        let (matrix, rows) = (&weights.matrix, place.first_row..weights.rows);
        let mut values = RowLoader::new(&matrix.values, place.group, rows, start / 2..k / 2, lane);

        let (row, column) = (place.first_row + lane / 4, start / SCALE_GROUP + lane % 4 * 4);
        // Scales past the end of K may be padding that holds NaN, so they are not read.
        let valid = if row < weights.rows { (k / SCALE_GROUP).saturating_sub(column).min(4) } else { 0 };
        let scales = weights.scale_row(place.group, row) + matrix.scale_offset(column);
        // SAFETY: only bytes within the weights are read, and the stage is free.
        unsafe {
            values.load_next(stage.values, 8 * slot..8 * slot + 8, 32);
            if matrix.scales.alignment() >= 4 {
                cp_async::copy::<4>(stage.scale_address(slot), scales, valid);
            } else {
                shared::st_u32(stage.scale_address(slot), load::words::<1>(scales, valid, 1)[0]);
            }
        }
    }

    #[inline(always)]
    fn decoder<T: Float16>(stage: Stage) -> Decoder {
        // SAFETY: the word is within the stage, which its holder may read.
        let scales =
            |slot: u32| decode_scales(T::DTYPE, unsafe { shared::ld_u32(stage.scale_address(slot)) });
        Decoder { stage, codes: [[0; 4]; 2], scales: [scales(0), scales(1)] }
    }

    /// A panel is each lane's scale group of that number.
    #[inline(always)]
    fn decode<T: Float16>(decoder: &mut Decoder, panel: u32) -> Operand<T, 4> {
        let mut operand = Operand::ZERO;
        for slot in 0..2 {
            if panel.is_multiple_of(2) {
                let address = decoder.stage.value_address(slot as u32, lane_id() % 4 * 2 + panel / 2);
                // SAFETY: the chunk is within the stage, which its holder may read.
                decoder.codes[slot] = unsafe { shared::ld_v4(address) };
            }
            for word in 0..2 {
                let codes = decoder.codes[slot][panel as usize % 2 * 2 + word];
                let pairs = decode_values(T::DTYPE, codes, decoder.scales[slot][panel as usize]);
                for i in 0..4 {
                    operand.set_pair(slot, 4 * word + i, pairs[i]);
                }
            }
        }
        operand
    }
}

/// A constant for both halves of a pair.
#[inline(always)]
const fn both(half: u32) -> u32 {
    half * 0x0001_0001
}

#[inline(always)]
fn multiply_add(dtype: Dtype, a: u32, b: u32, c: u32) -> u32 {
    match dtype {
        Dtype::F16 => fma_f16x2(a, b, c),
        Dtype::Bf16 => fma_bf16x2(a, b, c),
    }
}

/// Ampere has no packed multiplication of bf16. Adding -0 changes nothing.
#[inline(always)]
fn multiply(dtype: Dtype, a: u32, b: u32) -> u32 {
    multiply_add(dtype, a, b, both(0x8000))
}

/// The four e4m3 scales of `bytes`, each in both halves of a pair, ready for [`decode_values`].
#[inline(always)]
pub fn decode_scales(dtype: Dtype, bytes: u32) -> [u32; 4] {
    let widen = |high_bytes: u32| {
        let (scale, target, probe) = match dtype {
            // The bits mean scale / 2^8, and 2^15 more is wanted.
            Dtype::F16 => (blend(both(0x8000), high_bytes, high_bytes >> 1) & both(0xbf80), 0x7800, 0x7880),
            // The bits mean scale / 2^120, and 2^119 times the scale is wanted.
            Dtype::Bf16 => {
                let bits = blend(both(0x8000), high_bytes, high_bytes >> 4) & both(0x87f0);
                (multiply(dtype, bits, both(0x7b80)), 0x7b00, 0x7b10)
            }
        };
        // The byte that means NaN reads as 480. With an eighth more, it alone overflows, and 0 * inf is NaN.
        multiply_add(dtype, multiply(dtype, scale, both(probe)), 0, multiply(dtype, scale, both(target)))
    };
    let (even, odd) = (widen(bytes << 8), widen(bytes));
    [low_twice(even), low_twice(odd), high_twice(even), high_twice(odd)]
}

/// The eight values of `codes`, scaled. Pair `i` holds values `i` and `i + 4`.
#[inline(always)]
pub fn decode_values(dtype: Dtype, codes: u32, scale: u32) -> [u32; 4] {
    // Each blend sets the signs of four codes at the right distance from their magnitudes. A shift and a
    // mask then pick two.
    let ([a, b, c, d], mask) = match dtype {
        Dtype::F16 => {
            let (even, odd) =
                (blend(0x8080_8080, codes << 4, codes << 1), blend(0x8080_8080, codes, codes >> 3));
            ([even << 8, odd << 8, even, odd], both(0x8e00))
        }
        Dtype::Bf16 => {
            let (low, high) =
                (blend(both(0xfe00), codes << 8, codes << 2), blend(both(0xfe00), codes, codes >> 6));
            ([low << 4, low, high << 4, high], both(0x81c0))
        }
    };
    let scaled = |bits: u32| multiply(dtype, bits & mask, scale);
    [scaled(a), scaled(b), scaled(c), scaled(d)]
}
