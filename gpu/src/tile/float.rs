//! Single floats in global memory, of a type that is chosen at run time. Nothing here branches, so a run of loads
//! is in flight together.

use super::compiler::select;
use super::{pack, unpack};
use crate::abi::{Dtype, FloatType};
use crate::ptx::global;

/// The value at `address` if it `exists`, and else zero.
///
/// # Safety
/// If it exists, it is aligned and readable.
#[inline(always)]
pub unsafe fn load(float: FloatType, address: u64, exists: bool) -> f32 {
    // SAFETY: the caller's promise.
    to_f32(unsafe { load_bits(float, address, exists) }, float)
}

/// [`load`], as memory holds it. The thread does not wait for it before [`to_f32`].
///
/// # Safety
/// As [`load`].
#[inline(always)]
pub unsafe fn load_bits(float: FloatType, address: u64, exists: bool) -> u32 {
    // SAFETY: the caller's promise.
    unsafe { global::ld_u32_or_u16(address, float == FloatType::F32, exists) }
}

/// The value of a float's bits, which are in the low half if there are 16.
#[inline(always)]
pub fn to_f32(bits: u32, float: FloatType) -> f32 {
    let (f16, bf16) = (unpack(Dtype::F16, bits)[0].to_bits(), unpack(Dtype::Bf16, bits)[0].to_bits());
    f32::from_bits(select(float == FloatType::F32, bits, select(float == FloatType::F16, f16, bf16)))
}

/// Rounds `value` and stores it, if its place `exists`.
///
/// # Safety
/// If the place exists, it is aligned and this thread's to write.
#[inline(always)]
pub unsafe fn store(float: FloatType, address: u64, value: f32, exists: bool) {
    let wide = float == FloatType::F32;
    let (f16, bf16) = (pack(Dtype::F16, value, 0.0), pack(Dtype::Bf16, value, 0.0));
    // SAFETY: the caller's promise, for the one store that is made.
    unsafe {
        global::st_u32_if(address, value.to_bits(), exists & wide);
        global::st_u16_if(address, select(float == FloatType::F16, f16, bf16), exists & !wide);
    }
}
