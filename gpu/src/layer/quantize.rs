//! Quantises to FP8: `scale = max(amax, 1e-4) / 448` for each group of values, and `code = round(x / scale)`.
//!
//! A team of threads reads its group twice, to find the largest magnitude and then to convert. Each thread keeps its
//! first chunk in registers, which in a small group is its only one. Both divisions are correctly rounded, so the
//! results match the CPU reference bit for bit.

use core::array::from_fn;
use core::hint::cold_path;

use super::row::{Chunk, Row};
use super::team::reduce_over_team;
use super::wait_for_earlier_launch;
use crate::abi::layer::CHUNK;
use crate::abi::layer::quantize::{Params, Step};
use crate::ptx::math::max_nan;
use crate::ptx::{global, thread};
use crate::tile::{Reciprocal, e4m3};

/// A group's largest magnitude counts as at least this, so that no scale is zero.
const LEAST_MAXIMUM: f32 = 1e-4;

/// The kernel.
///
/// # Safety
/// Launched as planned.
#[inline(always)]
pub unsafe fn run(p: &Params) {
    let (team, member) = p.threads_per_group.split(thread::thread_idx_x());
    let number = thread::block_idx_x() * p.threads_per_group.quotient(thread::block_dim_x()) + team;
    let (group, threads) = (Group::new(p, number), p.threads_per_group.get());
    wait_for_earlier_launch();

    // SAFETY: launched as planned. Each chunk and each scale has one thread, and all threads take the same step.
    unsafe {
        let first = group.load(member);
        let scale = if p.step.is(Step::Codes) {
            f32::from_bits(global::ld_u32_or(group.scale, group.chunks > 0, 0))
        } else {
            let (mut largest, mut chunk) = (largest_magnitude(0.0, first), member + threads);
            while chunk < group.chunks {
                (largest, chunk) = (largest_magnitude(largest, group.load(chunk)), chunk + threads);
            }
            let largest = reduce_over_team(largest, threads, max_nan);
            let scale = const { Reciprocal::of_constant(e4m3::MAX) }.divide(max_nan(largest, LEAST_MAXIMUM));
            let result = if p.step.is(Step::Maximum) { largest } else { scale };
            global::st_u32_if(group.scale, result.to_bits(), (member == 0) & (number < p.groups));
            scale
        };
        if p.step.is(Step::Maximum) | p.step.is(Step::Scale) {
            return;
        }

        let (scale, mut chunk, mut values) = (Reciprocal::of(scale), member, first);
        while chunk < group.chunks {
            group.store(chunk, from_fn(|word| e4m3::narrow(from_fn(|i| scale.divide(values[4 * word + i])))));
            chunk += threads;
            if chunk < group.chunks {
                values = group.load(chunk);
            }
        }
    }
}

/// NaN if any value is.
#[inline(always)]
fn largest_magnitude(mut largest: f32, values: Chunk) -> f32 {
    for i in 0..values.len() {
        largest = max_nan(largest, values[i].abs());
    }
    largest
}

/// The values that share a scale. Its chunks are numbered along its rows, and then down them.
struct Group<'a> {
    p: &'a Params,
    matrix: u32,
    row: u32,
    column: u32,
    /// None past the last group. Some may lie beyond the matrix's last column.
    chunks: u32,
    /// The address of its scale.
    scale: u64,
}

impl<'a> Group<'a> {
    #[inline(always)]
    fn new(p: &'a Params, number: u32) -> Self {
        let (band, across) = p.groups_across.split(number);
        let (matrix, down) = p.groups_down.split(band);
        let (row, width) = (down * p.group_rows, p.group_chunks.get());
        Self {
            p,
            matrix,
            row,
            column: across * width * CHUNK,
            chunks: if number < p.groups { p.group_rows.min(p.rows - row) * width } else { 0 },
            scale: p.scales.row(matrix, down) + across as u64 * p.scale_stride as u64,
        }
    }

    /// The row and the column at which a chunk starts.
    #[inline(always)]
    fn place(&self, chunk: u32) -> (u32, u32) {
        let (down, across) = self.p.group_chunks.split(chunk);
        (self.row + down, self.column + across * CHUNK)
    }

    /// A chunk, with zeros for what does not exist.
    ///
    /// # Safety
    /// Launched as planned, and earlier launches have ended.
    #[inline(always)]
    unsafe fn load(&self, chunk: u32) -> Chunk {
        let (p, (row, column)) = (self.p, self.place(chunk));
        let len = if chunk < self.chunks { p.columns } else { 0 };
        // SAFETY: the row exists, or else is taken to be empty.
        unsafe { Row::new(p.x.row(self.matrix, row), len, p.float.get()) }.load(column, 0.0)
    }

    /// Stores a chunk's codes, as far as its columns exist.
    ///
    /// # Safety
    /// Launched as planned. The chunk is one of the group's, and is this thread's.
    #[inline(always)]
    unsafe fn store(&self, chunk: u32, codes: [u32; 2]) {
        let (row, column) = self.place(chunk);
        let (address, len) =
            (self.p.codes.row(self.matrix, row) + column as u64, self.p.columns.saturating_sub(column));
        // SAFETY: the codes that are stored lie within the row, and a wide store is aligned.
        unsafe {
            if address.is_multiple_of(8) & (len >= CHUNK) {
                return global::st_v2(address, codes);
            }
            cold_path();
            for i in 0..len.min(CHUNK) {
                global::st_u8(address + i as u64, if i < 4 { codes[0] } else { codes[1] } >> (i % 4 * 8));
            }
        }
    }
}
