//! The warp-wide matrix instruction of Ampere and later.

use core::arch::asm;

use crate::abi::Dtype;

/// `mma.sync.m16n8k16`: `d += a * b`, for a 16 x 16 `a` and a 16 x 8 `b` of type `dtype`.
///
/// # Safety
/// Collective over the warp.
#[inline(always)]
pub unsafe fn m16n8k16(dtype: Dtype, mut d: [f32; 4], a: [u32; 4], b: [u32; 2]) -> [f32; 4] {
    macro_rules! issue {
        ($type:literal) => {
            asm!(
                concat!("mma.sync.aligned.m16n8k16.row.col.f32.", $type, ".", $type, ".f32 ",
                    "{{{0}, {1}, {2}, {3}}}, {{{4}, {5}, {6}, {7}}}, {{{8}, {9}}}, {{{0}, {1}, {2}, {3}}};"),
                inout(reg32) d[0], inout(reg32) d[1], inout(reg32) d[2], inout(reg32) d[3],
                in(reg32) a[0], in(reg32) a[1], in(reg32) a[2], in(reg32) a[3],
                in(reg32) b[0], in(reg32) b[1], options(nostack, nomem),
            )
        };
    }
    match dtype {
        Dtype::F16 => issue!("f16"),
        Dtype::Bf16 => issue!("bf16"),
    }
    d
}
