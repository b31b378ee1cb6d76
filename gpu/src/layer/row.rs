//! Chunks of eight values, and rows in global memory that are read and written by the chunk.

use core::array::from_fn;
use core::hint::cold_path;

use crate::abi::layer::CHUNK;
use crate::abi::{Dtype, FloatType};
use crate::ptx::global;
use crate::tile::{float, pack, unpack};

/// Eight adjacent values.
pub type Chunk = [f32; CHUNK as usize];
/// The same in a 16-bit type.
pub type Packed = [u32; 4];

#[inline(always)]
pub fn widen(dtype: Dtype, packed: Packed) -> Chunk {
    from_fn(|i| unpack(dtype, packed[i / 2])[i % 2])
}

#[inline(always)]
pub fn round(dtype: Dtype, values: Chunk) -> Packed {
    from_fn(|i| pack(dtype, values[2 * i], values[2 * i + 1]))
}

/// A row of any float type, length and alignment. Whole chunks of an aligned row move 16 bytes at a time, and all
/// others value by value.
#[derive(Clone, Copy)]
pub struct Row {
    address: u64,
    len: u32,
    float: FloatType,
}

impl Row {
    /// # Safety
    /// `len` values, fewer than 2^31, lie at `address`. No other thread writes a chunk that the holder loads.
    #[inline(always)]
    pub unsafe fn new(address: u64, len: u32, float: FloatType) -> Self {
        Self { address, len, float }
    }

    #[inline(always)]
    pub fn len(self) -> u32 {
        self.len
    }

    #[inline(always)]
    fn address_of(self, column: u32) -> u64 {
        self.address + column as u64 * self.float.bytes() as u64
    }

    #[inline(always)]
    fn is_vector(self, column: u32) -> bool {
        self.address_of(column).is_multiple_of(16) & (self.len.saturating_sub(column) >= CHUNK)
    }

    /// The chunk at `column`, with `fill` beyond the end of the row.
    #[inline(always)]
    pub fn load(self, column: u32, fill: f32) -> Chunk {
        let address = self.address_of(column);
        if !self.is_vector(column) {
            cold_path();
            let exists = |i: usize| (i as u32) < self.len.saturating_sub(column);
            let values: Chunk = match self.float.narrow() {
                None => from_fn(|i| {
                    // SAFETY: a value that exists is in the row.
                    f32::from_bits(unsafe { global::ld_u32_or(address + 4 * i as u64, exists(i), 0) })
                }),
                Some(dtype) => from_fn(|i| {
                    // SAFETY: a value that exists is in the row.
                    unpack(dtype, unsafe { global::ld_u16_or(address + 2 * i as u64, exists(i), 0) })[0]
                }),
            };
            return from_fn(|i| if exists(i) { values[i] } else { fill });
        }
        // SAFETY: the chunk is aligned and lies within the row. It has a second vector if it is f32.
        let vectors = unsafe {
            [global::ld_v4(address), global::ld_v4_or_zero(address + 16, self.float == FloatType::F32)]
        };
        match self.float {
            FloatType::F16 => widen(Dtype::F16, vectors[0]),
            FloatType::Bf16 => widen(Dtype::Bf16, vectors[0]),
            FloatType::F32 => from_fn(|i| f32::from_bits(vectors[i / 4][i % 4])),
        }
    }

    /// Rounds `values`, and stores those that lie within the row.
    ///
    /// # Safety
    /// The chunk at `column` is this thread's to write.
    #[inline(always)]
    pub unsafe fn store(self, column: u32, values: Chunk) {
        let address = self.address_of(column);
        match self.float.narrow() {
            // SAFETY: the chunk is aligned and lies within the row.
            Some(dtype) if self.is_vector(column) => unsafe { global::st_v4(address, round(dtype, values)) },
            _ => {
                cold_path();
                for i in 0..CHUNK {
                    let exists = i < self.len.saturating_sub(column);
                    let address = address + (i * self.float.bytes()) as u64;
                    // SAFETY: if the value exists, it lies within the row.
                    unsafe { float::store(self.float, address, values[i as usize], exists) };
                }
            }
        }
    }
}
