//! Where a format reads a row's scales from: global memory in the dequantising main loop, and a stage in the streaming one.

use crate::abi::gemm::ScaleCoding;
use crate::ptx::{global, shared};
use crate::tile::float::to_f32;

/// The scales of one row of weights. Those past its end read as zero bits.
pub trait ScaleRow {
    /// The `COUNT` one-byte scales of the 64 elements from `k` on, in the low bytes. There are 2 or 4.
    fn bytes<const COUNT: u32>(&self, k: u32) -> u32;

    /// The scale of element `k`, which has 16 or 32 bits.
    fn number(&self, k: u32) -> u32;
}

pub struct GlobalScaleRow<'a> {
    address: u64,
    coding: &'a ScaleCoding,
    k_end: u32,
    is_whole: bool,
}

impl<'a> GlobalScaleRow<'a> {
    /// # Safety
    /// The scales of `k_end` elements start at `address`, and are readable. If `is_whole`, all that will be asked for
    /// exist, and those of 64 elements are aligned to their size.
    #[inline(always)]
    pub unsafe fn new(address: u64, coding: &'a ScaleCoding, k_end: u32, is_whole: bool) -> Self {
        Self { address, coding, k_end, is_whole }
    }

    /// The value of the FP8 scale of element `k`.
    #[inline(always)]
    pub fn value(&self, k: u32) -> f32 {
        to_f32(self.number(k), self.coding.float.get())
    }

    #[inline(always)]
    fn address(&self, k: u32) -> u64 {
        self.address + (k >> self.coding.k_shift) as u64 * self.coding.step as u64
    }
}

impl ScaleRow for GlobalScaleRow<'_> {
    #[inline(always)]
    fn bytes<const COUNT: u32>(&self, k: u32) -> u32 {
        let address = self.address(k);
        // SAFETY: the contract of `new`. What lies past the row's end may be padding that holds NaN, and is not read.
        unsafe {
            match COUNT {
                2 if self.is_whole => global::ld_with_line::<2>(address),
                4 if self.is_whole => global::ld_with_line::<4>(address),
                _ => (0..COUNT).fold(0, |bytes, i| {
                    bytes
                        | global::ld_u8_or(address + i as u64, k + i * 64 / COUNT < self.k_end, 0) << (8 * i)
                }),
            }
        }
    }

    #[inline(always)]
    fn number(&self, k: u32) -> u32 {
        let (address, exists, wide) = (self.address(k), k < self.k_end, self.coding.is_wide());
        // SAFETY: the contract of `new`, for the one load that is made.
        unsafe {
            match (self.is_whole, wide) {
                (true, true) => global::ld_with_line::<4>(address),
                (true, false) => global::ld_with_line::<2>(address),
                (false, _) => global::ld_u32_or_u16(address, wide, exists),
            }
        }
    }
}

/// Its elements count from the start of a stage.
pub struct SharedScaleRow<'a> {
    address: u32,
    coding: &'a ScaleCoding,
}

impl<'a> SharedScaleRow<'a> {
    /// # Safety
    /// The scales that will be asked for start at `address`, in a stage that is full, and are aligned to their size.
    #[inline(always)]
    pub unsafe fn new(address: u32, coding: &'a ScaleCoding) -> Self {
        Self { address, coding }
    }

    /// The bytes from the scale of element `k` to the end of their word.
    #[inline(always)]
    fn rest_of_word(&self, k: u32) -> u32 {
        let address = self.address + self.coding.offset(k);
        // SAFETY: the contract of `new`, and a stage's rows are whole words.
        (unsafe { shared::ld_u32(address & !3) }) >> (address % 4 * 8)
    }
}

impl ScaleRow for SharedScaleRow<'_> {
    #[inline(always)]
    fn bytes<const COUNT: u32>(&self, k: u32) -> u32 {
        if COUNT == 4 {
            // SAFETY: the contract of `new`.
            unsafe { shared::ld_u32(self.address + self.coding.offset(k)) }
        } else {
            self.rest_of_word(k)
        }
    }

    #[inline(always)]
    fn number(&self, k: u32) -> u32 {
        self.rest_of_word(k) & if self.coding.is_wide() { u32::MAX } else { 0xffff }
    }
}
