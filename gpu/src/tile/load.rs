//! Loads without TMA, for rows of any alignment and length.

use core::ops::Range;

use super::compiler::rolled;
use super::{Element, SharedTile};
use crate::abi::Matrix;
use crate::abi::swizzle::{self, PANEL_ROW_BYTES};
use crate::ptx::{cp_async, global, shared};

/// `WORDS` words from `from`, of which `valid` bytes exist; the rest are zero.
///
/// # Safety
/// The valid bytes are readable, and `from` and `valid` are even unless `alignment` is 1.
#[inline(always)]
pub unsafe fn words<const WORDS: usize>(from: u64, valid: u32, alignment: u32) -> [u32; WORDS] {
    let mut words = [0; WORDS];
    if alignment == 1 {
        for byte in 0..4 * WORDS {
            // SAFETY: the byte is valid.
            let value = if (byte as u32) < valid { unsafe { global::ld_u8(from + byte as u64) } } else { 0 };
            words[byte / 4] |= value << (byte % 4 * 8);
        }
    } else {
        for half in 0..2 * WORDS {
            let exists = (2 * half as u32) < valid;
            // SAFETY: the two bytes are valid and aligned.
            let value = if exists { unsafe { global::ld_u16(from + 2 * half as u64) } } else { 0 };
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
        // SAFETY: the caller's promise.
        unsafe { cp_async::copy::<PIECE>(to + at, from + at as u64, valid.saturating_sub(at).min(PIECE)) };
    }
}

/// One thread's share of loading a matrix into tiles that are one panel wide, from left to right. Eight threads take
/// a row, and each takes the same 16-byte chunk of rows that lie evenly apart.
pub struct RowLoader {
    /// This thread's chunk of its first row, in the next panel.
    from: u64,
    to: u32,
    row_stride: u64,
    /// Rows that exist, from this thread's first on.
    rows_left: i32,
    /// Bytes of a row that exist, from this thread's chunk of the next panel on.
    bytes_left: u32,
    alignment: u32,
}

impl RowLoader {
    /// Loads `rows` and `bytes` of matrix `batch`, as thread `thread` of those that share the work. All beyond the
    /// ranges' ends is zero.
    #[inline(always)]
    pub fn new(matrix: &Matrix, batch: u32, rows: Range<u32>, bytes: Range<u32>, thread: u32) -> Self {
        let (row, chunk) = (thread / 8, thread % 8);
        let byte = bytes.start + 16 * chunk;
        Self {
            from: matrix.row(batch, rows.start + row) + byte as u64,
            to: swizzle::offset(PANEL_ROW_BYTES, row, chunk),
            row_stride: matrix.row_stride,
            rows_left: rows.end.wrapping_sub(rows.start + row) as i32,
            bytes_left: bytes.end.saturating_sub(byte),
            // Rows that are 2-byte aligned load in pairs of bytes, which an odd length would overrun.
            alignment: if bytes.end % 2 == 1 && matrix.alignment() == 2 { 1 } else { matrix.alignment() },
        }
    }

    /// Starts loading the next panel into `rows` of `tile`, shared among `threads`.
    ///
    /// # Safety
    /// The ranges given to [`Self::new`] are readable. `rows` starts at a multiple of 8.
    /// `threads / 8` divides its length, and is 4 or a multiple of 8. The rows are a free stage of a `CopyRing`.
    #[inline(always)]
    pub unsafe fn load_next<T: Element, const R: usize, const C: usize>(
        &mut self,
        tile: SharedTile<T, R, C>,
        rows: Range<u32>,
        threads: u32,
    ) {
        const { assert!(SharedTile::<T, R, C>::PANELS == 1) };
        let (apart, bytes) = (threads / 8, self.bytes_left.min(16));
        let passes = (rows.end - rows.start) / apart;
        // Moving down by four rows flips one bit of the swizzle, and by eight none.
        let to = |row: u32| tile.row_address(0, rows.start + row) + (self.to ^ (row % 8 * 16));
        let valid = |row: u32| if (row as i32) < self.rows_left { bytes } else { 0 };
        let from = |row: u32| self.from + row as u64 * self.row_stride;
        // SAFETY: each copy reads only valid bytes, in pieces that the rows' alignment allows, into this thread's chunk.
        unsafe {
            if self.alignment == 16 {
                for pass in 0..passes {
                    cp_async::copy::<16>(to(pass * apart), from(pass * apart), valid(pass * apart));
                }
            } else {
                for pass in rolled(0..passes) {
                    let row = pass * apart;
                    match self.alignment {
                        8 => in_pieces::<8>(to(row), from(row), valid(row)),
                        4 => in_pieces::<4>(to(row), from(row), valid(row)),
                        _ => shared::st_v4(to(row), words(from(row), valid(row), self.alignment)),
                    }
                }
            }
        }
        self.from += PANEL_ROW_BYTES as u64;
        self.bytes_left = self.bytes_left.saturating_sub(PANEL_ROW_BYTES);
    }
}
