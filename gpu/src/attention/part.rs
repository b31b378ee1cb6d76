//! Four columns of a row, over some of its keys: the unit in which split results are added up.

use super::epilogue;
use super::softmax::{Row, weight};
use crate::abi::Dtype;
use crate::abi::attention::{Item, Output, Scoring};
use crate::old_tile::pack;
use crate::ptx::{global, math};

#[derive(Clone, Copy)]
pub struct Part {
    pub row: Row,
    pub sums: [f32; 4],
}

/// Where a part belongs: a token, a query head, and which four of the columns.
#[derive(Clone, Copy)]
pub struct Place {
    pub token: u32,
    pub head: u32,
    pub chunk: u32,
}

impl Place {
    /// The addresses of the statistics and the sums of part `split`, among the partial results.
    #[inline(always)]
    pub fn partial(self, output: &Output, item: &Item, split: u32) -> [u64; 2] {
        let row = epilogue::partial_row(output, item, split, self.token, self.head);
        [
            output.partial_stats + 8 * row,
            output.partial_sums + 4 * (row * output.head_dim as u64 + 4 * self.chunk as u64),
        ]
    }
}

impl Part {
    pub const EMPTY: Self = Self { row: Row::EMPTY, sums: [0.0; 4] };

    #[inline(always)]
    pub fn from_bits([reference, sum]: [u32; 2], [a, b, c, d]: [u32; 4]) -> Self {
        let float = f32::from_bits;
        Self {
            row: Row { reference: float(reference), sum: float(sum) },
            sums: [float(a), float(b), float(c), float(d)],
        }
    }

    #[inline(always)]
    pub fn to_bits(self) -> ([u32; 2], [u32; 4]) {
        let ([a, b, c, d], bits) = (self.sums, f32::to_bits);
        ([bits(self.row.reference), bits(self.row.sum)], [bits(a), bits(b), bits(c), bits(d)])
    }

    /// The sum of `count` parts, a constant that is at most `MOST`. Their weights do not wait for each other.
    #[inline(always)]
    pub fn sum<const MOST: usize>(count: u32, scale_log2: f32, part: impl Fn(u32) -> Self) -> Self {
        let (mut parts, mut all) = ([Self::EMPTY; MOST], Self::EMPTY);
        for i in 0..count as usize {
            parts[i] = part(i as u32);
            all.row.reference = math::max(all.row.reference, parts[i].row.reference);
        }
        for i in 0..count as usize {
            let factor = weight(parts[i].row.reference, all.row.reference, scale_log2);
            all.row.sum = math::fma(parts[i].row.sum, factor, all.row.sum);
            for column in 0..4 {
                all.sums[column] = math::fma(parts[i].sums[column], factor, all.sums[column]);
            }
        }
        all
    }

    /// Stores the part over all keys as output, and the row's LSE with its first columns.
    ///
    /// # Safety
    /// Launched as planned. The place exists, and is this thread's to write.
    #[inline(always)]
    pub unsafe fn finish(self, output: &Output, scoring: &Scoring, dtype: Dtype, item: &Item, at: Place) {
        let factor =
            epilogue::finish_row(output, scoring, item, (at.token, at.head), self.row, at.chunk == 0);
        let pair = |i: usize| pack(dtype, self.sums[i] * factor, self.sums[i + 1] * factor);
        let row = output.out.at(item.batch, item.q_start + at.token, at.head);
        global::st_v2(row + 8 * at.chunk as u64, [pair(0), pair(2)]);
    }
}
