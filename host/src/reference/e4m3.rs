//! FP8 (e4m3fn) codes on the CPU.

use super::nvfp4::{E4M3, E4M3_GRID, E4M3_NAN, encode};

/// The value of a code. Those of 0x7f and 0xff are NaN.
pub fn value(code: u8) -> f32 {
    let magnitude = E4M3[usize::from(code & 0x7f)];
    if code < 0x80 { magnitude } else { -magnitude }
}

/// The code nearest to `x`, ties to even. It saturates at ±448, and is 0x7f for NaN.
pub fn code(x: f32) -> u8 {
    if x.is_nan() {
        E4M3_NAN
    } else {
        encode(x.abs(), E4M3_GRID, &E4M3) | u8::from(x.is_sign_negative()) << 7
    }
}
