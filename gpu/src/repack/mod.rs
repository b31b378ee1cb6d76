//! Repacks 4-bit weights to the layout that `abi::repack` describes.
//!
//! A thread takes a patch of 8 rows by 32 values, which is whole words in every packing. A warp's patches lie 8 down
//! and 4 across, so it reads and writes whole sectors whether or not the packing is transposed.

#![deny(unsafe_op_in_unsafe_fn)]

mod nibbles;

use crate::abi::Matrix;
use crate::abi::nvfp4::Nvfp4Matrix;
use crate::abi::repack::{
    CTA_COLUMNS, CTA_ROWS, Packing, RepackParams, ScaleKind, THREAD_COLUMNS, THREAD_ROWS,
};
use crate::ptx::{global, thread};

const ROWS: usize = THREAD_ROWS as usize;
/// The words in a row of a patch.
const WORDS: usize = THREAD_COLUMNS as usize / 8;

/// The kernel.
///
/// # Safety
/// Launched as planned.
#[inline(always)]
pub unsafe fn run(p: &RepackParams) {
    let (rest, column_cta) = p.column_ctas.split(thread::block_idx_x());
    let (matrix, row_cta) = p.row_ctas.split(rest);
    let (warp, lane) = (thread::thread_idx_x() / 32, thread::thread_idx_x() % 32);
    let row = row_cta * CTA_ROWS + lane / 4 * THREAD_ROWS;
    let column = column_cta * CTA_COLUMNS + (4 * warp + lane % 4) * THREAD_COLUMNS;
    let patch = Patch { p, matrix, row, column };
    thread::griddep_wait();
    thread::griddep_launch_dependents();

    // SAFETY: launched as planned, and no other thread has this patch.
    unsafe {
        patch.store_values(match p.packing.get() {
            Packing::Rows => patch.load_rows(),
            Packing::Awq => patch.load_awq(),
            Packing::Gptq => patch.load_gptq(),
        });
        match p.scale_kind.get() {
            ScaleKind::Nvfp4 | ScaleKind::Nvfp4Blocked => patch.copy_scale_bytes::<16>(),
            ScaleKind::Mxfp4 => patch.copy_scale_bytes::<32>(),
            ScaleKind::Int4 => patch.write_scale_words(),
        }
    }
}

/// A thread's rows and values. Those beyond the weights load as zeros.
struct Patch<'a> {
    p: &'a RepackParams,
    matrix: u32,
    row: u32,
    column: u32,
}

impl Patch<'_> {
    /// Whether the weights have this row and value of the patch.
    #[inline(always)]
    fn has(&self, row: usize, column: usize) -> bool {
        (self.row + (row as u32) < self.p.rows) & (self.column + (column as u32) < self.p.k)
    }

    /// # Safety
    /// Launched as planned.
    #[inline(always)]
    unsafe fn load_rows(&self) -> [[u32; WORDS]; ROWS] {
        let (mut patch, is_aligned) = ([[0; WORDS]; ROWS], self.p.values.alignment() >= 4);
        for row in 0..ROWS {
            let first = self.p.values.row(self.matrix, self.row + row as u32) + self.column as u64 / 2;
            for word in 0..WORDS {
                let (address, exists) = (first + 4 * word as u64, self.has(row, 8 * word));
                // SAFETY: K is a multiple of 8, so a word that exists is whole.
                let mut value = unsafe { global::ld_u32_or(address, exists & is_aligned, 0) };
                if exists & !is_aligned {
                    for byte in 0..4 {
                        // SAFETY: as above.
                        value |= unsafe { global::ld_u8(address + byte) } << (8 * byte);
                    }
                }
                patch[row][word] = value;
            }
        }
        for row in 0..ROWS {
            for word in 0..WORDS {
                patch[row][word] = nibbles::to_places(patch[row][word]);
            }
        }
        patch
    }

    /// # Safety
    /// Launched as planned.
    #[inline(always)]
    unsafe fn load_gptq(&self) -> [[u32; WORDS]; ROWS] {
        let mut patch = [[0; WORDS]; ROWS];
        for word in 0..WORDS {
            let first = self.p.values.row(self.matrix, self.column / 8 + word as u32) + 4 * self.row as u64;
            for row in 0..ROWS {
                // SAFETY: the word is read only if the weights have it.
                let value = unsafe { global::ld_u32_or(first + 4 * row as u64, self.has(row, 8 * word), 0) };
                patch[row][word] = nibbles::to_places(value);
            }
        }
        patch
    }

    /// # Safety
    /// Launched as planned.
    #[inline(always)]
    unsafe fn load_awq(&self) -> [[u32; WORDS]; ROWS] {
        let mut patch = [[0; WORDS]; ROWS];
        for word in 0..WORDS {
            let mut columns = [0; 8];
            for index in 0..8 {
                let column = self.column + (8 * word + index) as u32;
                let address = self.p.values.row(self.matrix, column) + self.row as u64 / 2;
                // SAFETY: N and K are multiples of 8, so all eight words exist if the first does.
                columns[nibbles::place(index)] =
                    unsafe { global::ld_u32_or(address, self.has(0, 8 * word), 0) };
            }
            let rows = nibbles::transposed(columns);
            for row in 0..ROWS {
                patch[row][word] = rows[nibbles::place(row)];
            }
        }
        patch
    }

    /// # Safety
    /// Launched as planned, and the patch is this thread's.
    #[inline(always)]
    unsafe fn store_values(&self, patch: [[u32; WORDS]; ROWS]) {
        let (values, offset) = (self.p.new_values, self.column as u64 / 2);
        for index in 0..ROWS {
            let row = self.row + index as u32;
            let stores = (row < self.p.rows) & (offset < values.row_stride);
            // SAFETY: the 16 bytes lie in a padded row, which is aligned.
            unsafe { global::st_v4_if(values.row(self.matrix, row) + offset, patch[index], stores) };
        }
    }

    /// Copies scales that are a byte for each `BLOCK` values.
    ///
    /// # Safety
    /// Launched as planned, and the patch is this thread's.
    #[inline(always)]
    unsafe fn copy_scale_bytes<const BLOCK: u32>(&self) {
        let (p, blocked) = (self.p, self.p.scale_kind.is(ScaleKind::Nvfp4Blocked) as u32);
        let stored = Nvfp4Matrix { values: p.values, scales: p.scales, blocked, unused: 0 };
        for index in 0..ROWS {
            for step in 0..THREAD_COLUMNS / BLOCK {
                let (row, block) = (self.row + index as u32, self.column / BLOCK + step);
                if (row < p.rows) & ((block as u64) < p.new_scales.row_stride) {
                    let address = stored.scale_row(self.matrix, row) + stored.scale_offset(block);
                    // SAFETY: the scale is read only if the weights have it, and its new place lies in a padded row.
                    unsafe {
                        let scale = if block * BLOCK < p.k { global::ld_u8(address) } else { 0 };
                        global::st_u8(p.new_scales.row(self.matrix, row) + block as u64, scale);
                    }
                }
            }
        }
    }

    /// Joins INT4's scales and zero points, if a repacked group starts with this patch.
    ///
    /// # Safety
    /// Launched as planned, and the patch is this thread's.
    #[inline(always)]
    unsafe fn write_scale_words(&self) {
        let (p, new_group) = (self.p, self.column >> self.p.new_group_shift);
        if (new_group << p.new_group_shift != self.column) | (4 * new_group as u64 >= p.new_scales.row_stride)
        {
            return;
        }
        let (group, by_rows) = (p.group.quotient(self.column), p.packing.is(Packing::Rows));
        // The address of a row's entry for this group, in a matrix of entries of `bytes` each.
        let entry = |matrix: Matrix, row: u32, bytes: u64| {
            let (outer, inner) = if by_rows { (row, group) } else { (group, row) };
            matrix.row(self.matrix, outer) + bytes * inner as u64
        };
        let is_stored = (p.zero_points.address != 0) & self.has(0, 0);
        // SAFETY: there is a word for each 8 rows of each group.
        let word =
            unsafe { global::ld_u32_or(entry(p.zero_points, self.row / 8, 4), is_stored, 0x8888_8888) };
        for index in 0..ROWS {
            let (row, exists) = (self.row + index as u32, self.has(index, 0));
            let zero_point = match p.packing.get() {
                Packing::Rows => word >> (4 * index),
                Packing::Awq => word >> (4 * nibbles::place(index)),
                Packing::Gptq => (word >> (4 * index)).wrapping_add(1),
            } & 15;
            // SAFETY: the scale is read only if the weights have it, and the word lies in a padded row.
            unsafe {
                let scale = global::ld_u16_or(entry(p.scales, row, 2), exists, 0);
                let joined = if exists { scale | (zero_point << 16) } else { 0 };
                global::st_u32_if(
                    p.new_scales.row(self.matrix, row) + 4 * new_group as u64,
                    joined,
                    row < p.rows,
                );
            }
        }
    }
}
