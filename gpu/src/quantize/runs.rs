//! Runs of 16 values, which share a scale: how threads divide them, and how they are loaded and stored.

use core::array::from_fn;

use crate::abi::quantize::{CONVERT_THREADS, ConvertParams};
use crate::abi::{Dtype, FloatType};
use crate::ptx::{global, thread};
use crate::tile::{load, pack, unpack};

/// This thread's share of its CTA's group.
pub struct Runs<'p> {
    p: &'p ConvertParams,
    group: u32,
    /// Its first run, counted within the group.
    index: u32,
}

impl<'p> Runs<'p> {
    /// Also waits for the launch ahead, so it comes before any access to global memory.
    ///
    /// # Safety
    /// Launched as planned, and called once by each thread. The holder stores only to the conversion's outputs,
    /// and does nothing with a run that is padding but store its scale.
    #[inline(always)]
    pub unsafe fn begin(p: &'p ConvertParams) -> Self {
        thread::griddep_wait();
        thread::griddep_launch_dependents();
        let (group, cta) = p.ctas_per_group.split(thread::block_idx_x());
        Self { p, group, index: cta * CONVERT_THREADS + thread::thread_idx_x() }
    }

    #[inline(always)]
    pub fn group(&self) -> u32 {
        self.group
    }

    /// Whether this thread has the first run of its group.
    #[inline(always)]
    pub fn has_first(&self) -> bool {
        self.index == 0
    }

    // An iterator's `Option<Run>` would make LLVM copy the parameters to local memory.
    #[inline(always)]
    pub fn for_each(self, mut convert: impl FnMut(Run<'p>)) {
        let Self { p, group, mut index } = self;
        while index < p.runs_per_group {
            let (line, column) = p.numbered_columns.split(group * p.runs_per_group + index);
            let (matrix, row) = p.numbered_rows.split(line);
            index += p.ctas_per_group.get() * CONVERT_THREADS;
            convert(Run { p, matrix, row, column });
        }
    }
}

/// Sixteen values of a row, or a place in the padding of blocked scales.
///
/// Only [`Runs`] makes one, so it lies inside the tensors and no other thread has it. Its loads and stores are
/// wide only where every row is aligned for that.
#[derive(Clone, Copy)]
pub struct Run<'p> {
    p: &'p ConvertParams,
    matrix: u32,
    row: u32,
    column: u32,
}

impl Run<'_> {
    #[inline(always)]
    pub fn is_padding(self) -> bool {
        self.row >= self.p.rows || self.column >= self.p.columns
    }

    #[inline(always)]
    fn scale_address(self) -> u64 {
        self.p.packed.scale_row(self.matrix, self.row) + self.p.packed.scale_offset(self.column)
    }

    #[inline(always)]
    fn codes_address(self) -> u64 {
        self.p.packed.values.row(self.matrix, self.row) + self.column as u64 * 8
    }

    #[inline(always)]
    fn dense_address(self) -> u64 {
        let bytes = if self.p.dtype.is(FloatType::F32) { 64 } else { 32 };
        self.p.dense.row(self.matrix, self.row) + self.column as u64 * bytes
    }

    #[inline(always)]
    pub fn load_scale(self) -> u32 {
        // SAFETY: the byte is this run's.
        unsafe { global::ld_u8(self.scale_address()) }
    }

    #[inline(always)]
    pub fn store_scale(self, scale: u32) {
        // SAFETY: the byte is this run's.
        unsafe { global::st_u8(self.scale_address(), scale) }
    }

    #[inline(always)]
    pub fn load_codes(self) -> [u32; 2] {
        let (address, is_aligned) = (self.codes_address(), self.p.packed.values.alignment() >= 8);
        // SAFETY: the eight bytes are this run's.
        unsafe { if is_aligned { global::ld_v2(address) } else { load::words(address, 8, 1) } }
    }

    #[inline(always)]
    pub fn store_codes(self, codes: [u32; 2]) {
        let address = self.codes_address();
        if self.p.packed.values.alignment() >= 8 {
            // SAFETY: the eight bytes are this run's, and aligned.
            return unsafe { global::st_v2(address, codes) };
        }
        for byte in 0..8 {
            // SAFETY: the byte is this run's.
            unsafe { global::st_u8(address + byte as u64, codes[byte / 4] >> (byte % 4 * 8)) };
        }
    }

    #[inline(always)]
    pub fn load_dense(self) -> [f32; 16] {
        let Some(dtype) = self.p.dtype.get().narrow() else {
            // SAFETY: the values are f32.
            let words = unsafe { self.load_words::<16>() };
            return from_fn(|i| f32::from_bits(words[i]));
        };
        // SAFETY: the values have 16 bits.
        let pairs = unsafe { self.load_words::<8>() };
        // One branch for all 16 values, and none for each.
        let widen = |dtype| from_fn(|i| unpack(dtype, pairs[i / 2])[i % 2]);
        match dtype {
            Dtype::F16 => widen(Dtype::F16),
            Dtype::Bf16 => widen(Dtype::Bf16),
        }
    }

    #[inline(always)]
    pub fn store_dense(self, x: [f32; 16]) {
        let narrow = |dtype| from_fn(|i| pack(dtype, x[2 * i], x[2 * i + 1]));
        let pairs = match self.p.dtype.get() {
            FloatType::F16 => narrow(Dtype::F16),
            FloatType::Bf16 => narrow(Dtype::Bf16),
            // SAFETY: the values are f32.
            FloatType::F32 => return unsafe { self.store_words::<16>(from_fn(|i| x[i].to_bits())) },
        };
        // SAFETY: the values have 16 bits.
        unsafe { self.store_words::<8>(pairs) }
    }

    /// # Safety
    /// The dense values take `WORDS` words.
    #[inline(always)]
    unsafe fn load_words<const WORDS: usize>(self) -> [u32; WORDS] {
        let address = self.dense_address();
        if self.p.dense.alignment() < 16 {
            // SAFETY: the bytes are this run's, and every dense type is aligned to two.
            return unsafe { load::words(address, 4 * WORDS as u32, 2) };
        }
        let mut words = [0; WORDS];
        for quad in 0..WORDS / 4 {
            // SAFETY: the 16 bytes are this run's, and aligned.
            words[4 * quad..][..4].copy_from_slice(&unsafe { global::ld_v4(address + 16 * quad as u64) });
        }
        words
    }

    /// # Safety
    /// As [`Self::load_words`].
    #[inline(always)]
    unsafe fn store_words<const WORDS: usize>(self, words: [u32; WORDS]) {
        let address = self.dense_address();
        if self.p.dense.alignment() < 16 {
            for half in 0..2 * WORDS {
                // SAFETY: the two bytes are this run's, and every dense type is aligned to two.
                unsafe { global::st_u16(address + 2 * half as u64, words[half / 2] >> (half % 2 * 16)) };
            }
            return;
        }
        for quad in 0..WORDS / 4 {
            // SAFETY: the 16 bytes are this run's, and aligned.
            unsafe { global::st_v4(address + 16 * quad as u64, from_fn(|i| words[4 * quad + i])) };
        }
    }
}
