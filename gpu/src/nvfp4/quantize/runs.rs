//! Runs of 16 values, which share a scale: how threads divide them, and how they are loaded and stored.

use core::array::from_fn;

use crate::abi::Dtype;
use crate::abi::quantize::{CONVERT_THREADS, ConvertParams, F32};
use crate::ptx::{global, thread};
use crate::tile::{load, pack, unpack};

/// This thread's share of its block's group.
pub struct Runs {
    pub group: u32,
    /// The next run, counted within the group.
    pub index: u32,
}

impl Runs {
    /// Also waits for the launch ahead, so it comes before any access to global memory.
    #[inline(always)]
    pub fn begin(p: &ConvertParams) -> Self {
        thread::griddep_wait();
        thread::griddep_launch_dependents();
        let (group, block) = p.blocks_per_group.split(thread::block_idx_x());
        Self { group, index: block * CONVERT_THREADS + thread::thread_idx_x() }
    }

    #[inline(always)]
    pub fn take(&mut self, p: &ConvertParams) -> Option<Run> {
        if self.index >= p.runs_per_group {
            return None;
        }
        let (line, column) = p.numbered_columns.split(self.group * p.runs_per_group + self.index);
        let (matrix, row) = p.numbered_rows.split(line);
        self.index += p.blocks_per_group.get() * CONVERT_THREADS;
        Some(Run { matrix, row, column })
    }
}

/// Sixteen values of a row, or a place in the padding of blocked scales.
///
/// Its loads and stores have one contract: launched as planned, the run is not padding, and it is this thread's.
/// They use wide accesses only where every row is aligned for them.
#[derive(Clone, Copy)]
pub struct Run {
    matrix: u32,
    row: u32,
    column: u32,
}

impl Run {
    #[inline(always)]
    pub fn is_padding(self, p: &ConvertParams) -> bool {
        self.row >= p.rows || self.column >= p.columns
    }

    #[inline(always)]
    pub fn scale_address(self, p: &ConvertParams) -> u64 {
        p.packed.scale_row(self.matrix, self.row) + p.packed.scale_offset(self.column)
    }

    #[inline(always)]
    fn codes_address(self, p: &ConvertParams) -> u64 {
        p.packed.values.row(self.matrix, self.row) + self.column as u64 * 8
    }

    #[inline(always)]
    fn dense_address(self, p: &ConvertParams) -> u64 {
        p.dense.row(self.matrix, self.row) + self.column as u64 * if p.dtype == F32 { 64 } else { 32 }
    }

    /// # Safety
    /// See [`Run`].
    #[inline(always)]
    pub unsafe fn load_codes(self, p: &ConvertParams) -> [u32; 2] {
        let address = self.codes_address(p);
        if p.packed.values.alignment() >= 8 { global::ld_v2(address) } else { load::words(address, 8, 1) }
    }

    /// # Safety
    /// See [`Run`].
    #[inline(always)]
    pub unsafe fn store_codes(self, p: &ConvertParams, codes: [u32; 2]) {
        let address = self.codes_address(p);
        if p.packed.values.alignment() >= 8 {
            return global::st_v2(address, codes);
        }
        for byte in 0..8 {
            global::st_u8(address + byte as u64, codes[byte / 4] >> (byte % 4 * 8));
        }
    }

    /// # Safety
    /// See [`Run`].
    #[inline(always)]
    pub unsafe fn load_dense(self, p: &ConvertParams) -> [f32; 16] {
        if p.dtype == F32 {
            let words = self.load_words::<16>(p);
            return from_fn(|i| f32::from_bits(words[i]));
        }
        let pairs = self.load_words::<8>(p);
        let widen = |dtype| from_fn(|i| unpack(dtype, pairs[i / 2])[i % 2]);
        if p.dtype == Dtype::F16 as u32 { widen(Dtype::F16) } else { widen(Dtype::Bf16) }
    }

    /// # Safety
    /// See [`Run`].
    #[inline(always)]
    pub unsafe fn store_dense(self, p: &ConvertParams, x: [f32; 16]) {
        if p.dtype == F32 {
            return self.store_words::<16>(p, from_fn(|i| x[i].to_bits()));
        }
        let narrow = |dtype| from_fn(|i| pack(dtype, x[2 * i], x[2 * i + 1]));
        self.store_words::<8>(
            p,
            if p.dtype == Dtype::F16 as u32 { narrow(Dtype::F16) } else { narrow(Dtype::Bf16) },
        );
    }

    /// # Safety
    /// See [`Run`]. The dense values take `WORDS` words.
    #[inline(always)]
    unsafe fn load_words<const WORDS: usize>(self, p: &ConvertParams) -> [u32; WORDS] {
        let address = self.dense_address(p);
        if p.dense.alignment() < 16 {
            return load::words(address, 4 * WORDS as u32, 2);
        }
        let mut words = [0; WORDS];
        for quad in 0..WORDS / 4 {
            words[4 * quad..][..4].copy_from_slice(&global::ld_v4(address + 16 * quad as u64));
        }
        words
    }

    /// # Safety
    /// As [`Self::load_words`].
    #[inline(always)]
    unsafe fn store_words<const WORDS: usize>(self, p: &ConvertParams, words: [u32; WORDS]) {
        let address = self.dense_address(p);
        if p.dense.alignment() < 16 {
            for half in 0..2 * WORDS {
                global::st_u16(address + 2 * half as u64, words[half / 2] >> (half % 2 * 16));
            }
            return;
        }
        for quad in 0..WORDS / 4 {
            global::st_v4(address + 16 * quad as u64, from_fn(|i| words[4 * quad + i]));
        }
    }
}
