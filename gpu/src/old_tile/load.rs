//! Loads without TMA, for rows of any alignment and length.

use crate::abi::Matrix;
use crate::abi::swizzle::{self, PANEL_ROW_BYTES};
use crate::ptx::{cp_async, global, math, shared};

/// `WORDS` words from `from`, of which `valid` bytes exist; the rest are zero.
///
/// # Safety
/// The valid bytes are readable, and `from` and `valid` are even unless `alignment` is 1.
#[inline(always)]
pub unsafe fn words<const WORDS: usize>(from: u64, valid: u32, alignment: u32) -> [u32; WORDS] {
    let mut words = [0; WORDS];
    if alignment == 1 {
        for byte in 0..4 * WORDS {
            let value = if (byte as u32) < valid { global::ld_u8(from + byte as u64) } else { 0 };
            words[byte / 4] |= value << (byte % 4 * 8);
        }
    } else {
        for half in 0..2 * WORDS {
            let value = if (2 * half as u32) < valid { global::ld_u16(from + 2 * half as u64) } else { 0 };
            words[half / 2] |= value << (half % 2 * 16);
        }
    }
    words
}

/// Copies 16 bytes in pieces of `PIECE`.
///
/// # Safety
/// As [`cp_async::copy`], for 16 bytes.
#[inline(always)]
unsafe fn in_pieces<const PIECE: u32>(to: u32, from: u64, valid: u32) {
    for piece in 0..16 / PIECE {
        let at = piece * PIECE;
        cp_async::copy::<PIECE>(to + at, from + at as u64, valid.saturating_sub(at).min(PIECE));
    }
}

/// One thread's share of loading rows into panels, one step of 128 bytes after another. Eight threads
/// take a row, and each takes the same chunk of rows that lie evenly apart.
pub struct RowLoader {
    /// This thread's chunk of its first row, at the next step.
    from: u64,
    to: u32,
    row_stride: u64,
    /// Rows that exist, from this thread's first on.
    rows_left: i32,
    /// Bytes of a row that exist, from this thread's first chunk on.
    bytes_left: u32,
    alignment: u32,
}

impl RowLoader {
    /// Loads rows `rows` and bytes `bytes` of matrix `batch`, as thread `thread` of those that share the
    /// work. All beyond the ranges' ends is zero.
    #[inline(always)]
    pub fn new(matrix: &Matrix, batch: u32, rows: [u32; 2], bytes: [u32; 2], thread: u32) -> Self {
        let (row, chunk) = (thread / 8, thread % 8);
        let byte = bytes[0] + 16 * chunk;
        Self {
            from: matrix.row(batch, rows[0] + row) + byte as u64,
            to: swizzle::offset(PANEL_ROW_BYTES, row, chunk),
            row_stride: matrix.row_stride,
            rows_left: rows[1].wrapping_sub(rows[0] + row) as i32,
            bytes_left: bytes[1].saturating_sub(byte),
            alignment: matrix.alignment(),
        }
    }

    /// Starts loading the next step, number `step`, of `rows` rows to the panel at `panel`, shared among `threads`. If
    /// `whole`, the step lies within the ranges and the rows are 16-byte aligned, and nothing is checked.
    ///
    /// # Safety
    /// The ranges given to [`Self::new`] are readable, and their bytes even. `threads / 8` divides `rows`,
    /// and is 4 or a multiple of 8. The panel is free, and is read only after `cp_async::wait_group` and a
    /// barrier among the threads.
    #[inline(always)]
    pub unsafe fn step(&mut self, step: u32, panel: u32, rows: u32, threads: u32, whole: bool) {
        let apart = threads / 8;
        let bytes = self.bytes_left.saturating_sub(step.saturating_mul(PANEL_ROW_BYTES)).min(16);
        // Moving down by four rows flips one bit of the swizzle, and by eight none.
        let to = |row: u32| panel + row * PANEL_ROW_BYTES + (self.to ^ (row % 8 * 16));
        let valid = |row: u32| if (row as i32) < self.rows_left { bytes } else { 0 };
        let from = |row: u32| self.from + row as u64 * self.row_stride;
        if whole {
            for pass in 0..rows / apart {
                cp_async::copy_whole::<16>(to(pass * apart), from(pass * apart));
            }
        } else if self.alignment == 16 {
            for pass in 0..rows / apart {
                cp_async::copy::<16>(to(pass * apart), from(pass * apart), valid(pass * apart));
            }
        } else {
            for pass in 0..math::opaque(rows / apart) {
                let row = pass * apart;
                match self.alignment {
                    8 => in_pieces::<8>(to(row), from(row), valid(row)),
                    4 => in_pieces::<4>(to(row), from(row), valid(row)),
                    _ => shared::st_v4(to(row), words(from(row), valid(row), self.alignment)),
                }
            }
        }
        self.from += PANEL_ROW_BYTES as u64;
    }
}
