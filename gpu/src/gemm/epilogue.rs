//! From the two sums to C: the factors, SiLU and the stores.

use core::f32::consts::LOG2_E;

use super::schedule::Tile;
use crate::abi::Dtype;
use crate::abi::gemm::{Factor, Output, Schedule};
use crate::old_tile::warp::{chunk_column, chunk_row, transpose_quad};
use crate::old_tile::{Sums, quad_column, quad_row};
use crate::ptx::{global, math};

/// The function of the two sums that gives an element of C.
#[derive(Clone, Copy)]
pub struct Gate {
    exponent: f32,
    gate: f32,
    up: f32,
}

/// A factor's value for one group.
///
/// # Safety
/// Launched as planned, and the group exists.
#[inline(always)]
unsafe fn evaluate(factor: &Factor, group: u32) -> f32 {
    let mut value = factor.number;
    if factor.on_device != 0 {
        for i in 0..factor.terms.len() {
            let term = factor.terms[i];
            let number = if term.address == 0 {
                1.0
            } else {
                global::ld_f32(term.address + group as u64 * term.stride)
            };
            value *= if term.divides == 0 { number } else { math::rcp(number) };
        }
    }
    value
}

impl Gate {
    /// # Safety
    /// Launched as planned, and the group exists.
    #[inline(always)]
    pub unsafe fn new(output: &Output, group: u32) -> Self {
        let gate = evaluate(&output.gate, group);
        Self { exponent: -LOG2_E * gate, gate, up: evaluate(&output.up, group) }
    }

    /// `silu(gate) * up`. `tanh.approx` would save an instruction, but is too coarse for negative gates.
    #[inline(always)]
    pub fn apply(self, gate: f32, up: f32) -> f32 {
        gate * self.gate * math::rcp(1.0 + math::ex2(gate * self.exponent)) * (up * self.up)
    }

    /// A warp's 16 rows of C, in pairs of its type.
    #[inline(always)]
    pub fn apply_all<const W: usize>(
        self,
        output: &Output,
        mut gate: Sums<W>,
        up: &Sums<W>,
    ) -> [[u32; 4]; W] {
        for block in 0..W {
            for i in 0..8 {
                gate.0[block][i] = self.apply(gate.0[block][i], up.0[block][i]);
            }
        }
        gate.packed(Dtype::from_code(output.dtype))
    }
}

/// Stores a warp's 16 rows of C from (`row`, `column`) on, as far as they exist, at any alignment.
///
/// # Safety
/// Launched as planned. Collective over the warp, whose part of the tile this is.
#[inline(always)]
pub unsafe fn store<const W: usize>(
    output: &Output,
    n: u32,
    tile: &Tile,
    row: u32,
    column: u32,
    pairs: [[u32; 4]; W],
) {
    let (row, column) = (row + chunk_row(), column + chunk_column());
    let address = global::base(output.c.row(tile.batch, row) + 2 * column as u64);
    let columns = if (tile.row..tile.row_end).contains(&row) { n.saturating_sub(column) } else { 0 };
    for block in 0..W {
        let (address, columns) = (address + 32 * block as u64, columns.saturating_sub(16 * block as u32));
        let chunk = transpose_quad(pairs[block]);
        if columns >= 8 && output.c.alignment() == 16 {
            global::st_v4(address, chunk);
        } else {
            store_elements(address, columns, chunk);
        }
    }
}

/// Stores eight elements of a row of C one by one, as far as `columns` exist.
///
/// # Safety
/// Those are this thread's to write.
#[inline(always)]
pub unsafe fn store_elements(address: u64, columns: u32, mut chunk: [u32; 4]) {
    for i in 0..columns.min(8) {
        global::st_u16(address + 2 * i as u64, chunk[0]);
        let [a, b, c, d] = chunk;
        chunk = [a >> 16 | b << 16, b >> 16 | c << 16, c >> 16 | d << 16, d >> 16];
    }
}

/// Where the two partial sums of an element of C go.
#[inline(always)]
pub fn partial_address(output: &Output, schedule: &Schedule, tile: &Tile, row: u32, column: u32) -> u64 {
    output.partials.row(tile.split, tile.batch * schedule.m + row) + 8 * column as u64
}

/// Stores a warp's part of a split sum.
///
/// # Safety
/// Launched as planned, with K split, and this is the warp's part of the tile. Rows of partial sums have
/// room for an even number of columns.
#[inline(always)]
pub unsafe fn store_partial<const W: usize>(
    output: &Output,
    schedule: &Schedule,
    tile: &Tile,
    [row, column]: [u32; 2],
    gate: &Sums<W>,
    up: &Sums<W>,
) {
    for lower in 0..2 {
        let (row, column) = (row + quad_row() + 8 * lower as u32, column + quad_column());
        let address = global::base(partial_address(output, schedule, tile, row, column));
        let columns =
            if (tile.row..tile.row_end).contains(&row) { schedule.n.saturating_sub(column) } else { 0 };
        for eight in 0..2 * W {
            let (gate, up, i) = (&gate.0[eight / 2], &up.0[eight / 2], eight % 2 * 4 + 2 * lower);
            if (8 * eight as u32) < columns {
                let bits = [gate[i].to_bits(), up[i].to_bits(), gate[i + 1].to_bits(), up[i + 1].to_bits()];
                global::st_v4(address + 64 * eight as u64, bits);
            }
        }
    }
}
