//! Loads, stores and reductions in global memory.
//!
//! Loads are never `.nc`: ptxas may move those above `griddepcontrol.wait`.

use core::arch::asm;

/// `address`, hidden from LLVM, so that constants added to it become the instructions' own offsets. It would
/// otherwise add each to the tensor's base ahead of the loop, and hold them all in registers.
#[inline(always)]
pub fn base(mut address: u64) -> u64 {
    // SAFETY: the text is a comment.
    unsafe { asm!("/* {} */", inout(reg64) address, options(pure, nomem, nostack)) };
    address
}

/// `mad.wide.u32`: `address + index * stride`. In a loop that moves `address`, only the index then takes a register.
/// LLVM would compute the 64-bit product ahead of the loop, and keep that.
#[inline(always)]
pub fn indexed(address: u64, index: u32, stride: u32) -> u64 {
    let sum: u64;
    // SAFETY: the instruction touches only these registers.
    unsafe {
        asm!("mad.wide.u32 {}, {}, {}, {};",
            out(reg64) sum, in(reg32) index, in(reg32) stride, in(reg64) address, options(pure, nomem, nostack))
    };
    sum
}

/// Defines a load and a store of one register's worth or less.
macro_rules! scalar {
    ($($load:ident, $store:ident: $type:ty = $suffix:literal;)+) => {$(
        #[doc = concat!("`ld.global.", $suffix, "`.\n\n# Safety\nThe address is aligned and readable.")]
        #[inline(always)]
        pub unsafe fn $load(address: u64) -> $type {
            let value: $type;
            asm!(concat!("ld.global.", $suffix, " {}, [{}];"),
                out(reg32) value, in(reg64) address, options(nostack, readonly));
            value
        }

        #[doc = concat!("`st.global.", $suffix, "`.\n\n# Safety\nThe address is aligned and this thread's to write.")]
        #[inline(always)]
        pub unsafe fn $store(address: u64, value: $type) {
            asm!(concat!("st.global.", $suffix, " [{}], {};"),
                in(reg64) address, in(reg32) value, options(nostack));
        }
    )+};
}

scalar! {
    ld_u8, st_u8: u32 = "u8";
    ld_u16, st_u16: u32 = "u16";
    ld_u32, st_u32: u32 = "u32";
    ld_f32, st_f32: f32 = "f32";
}

/// `ld.global.L2::128B` of 2 or 4 bytes, for a row that is read a little at a time: a miss brings its whole line to L2.
///
/// # Safety
/// The address is aligned and readable.
#[inline(always)]
pub unsafe fn ld_with_line<const BYTES: u32>(address: u64) -> u32 {
    let value: u32;
    asm!("ld.global.L2::128B.u{} {}, [{}];",
        const 8 * BYTES, out(reg32) value, in(reg64) address, options(nostack, readonly));
    value
}

/// `ld.global.v2.u32`.
///
/// # Safety
/// The 8 bytes are aligned and readable.
#[inline(always)]
pub unsafe fn ld_v2(address: u64) -> [u32; 2] {
    let mut v = [0; 2];
    asm!("ld.global.v2.u32 {{{}, {}}}, [{}];",
        out(reg32) v[0], out(reg32) v[1], in(reg64) address, options(nostack, readonly));
    v
}

/// `ld.global.v4.u32`.
///
/// # Safety
/// The 16 bytes are aligned and readable.
#[inline(always)]
pub unsafe fn ld_v4(address: u64) -> [u32; 4] {
    let mut v = [0; 4];
    asm!("ld.global.v4.u32 {{{}, {}, {}, {}}}, [{}];",
        out(reg32) v[0], out(reg32) v[1], out(reg32) v[2], out(reg32) v[3],
        in(reg64) address, options(nostack, readonly));
    v
}

/// `st.global.v2.u32`.
///
/// # Safety
/// The 8 bytes are aligned and this thread's to write.
#[inline(always)]
pub unsafe fn st_v2(address: u64, v: [u32; 2]) {
    asm!("st.global.v2.u32 [{}], {{{}, {}}};",
        in(reg64) address, in(reg32) v[0], in(reg32) v[1], options(nostack));
}

/// `st.global.v4.u32`.
///
/// # Safety
/// The 16 bytes are aligned and this thread's to write.
#[inline(always)]
pub unsafe fn st_v4(address: u64, v: [u32; 4]) {
    asm!("st.global.v4.u32 [{}], {{{}, {}, {}, {}}};",
        in(reg64) address, in(reg32) v[0], in(reg32) v[1], in(reg32) v[2], in(reg32) v[3],
        options(nostack));
}

/// [`st_v4`] if `stores`, without a branch.
///
/// # Safety
/// As [`st_v4`], if `stores`.
#[inline(always)]
pub unsafe fn st_v4_if(address: u64, v: [u32; 4], stores: bool) {
    asm!("{{ .reg .pred p; setp.ne.u32 p, {5}, 0; @p st.global.v4.u32 [{0}], {{{1}, {2}, {3}, {4}}}; }}",
        in(reg64) address, in(reg32) v[0], in(reg32) v[1], in(reg32) v[2], in(reg32) v[3],
        in(reg32) stores as u32, options(nostack));
}

/// [`ld_v4`] if `loads`, and else zeros, without a branch.
///
/// # Safety
/// As [`ld_v4`], if `loads`.
#[inline(always)]
pub unsafe fn ld_v4_or_zero(address: u64, loads: bool) -> [u32; 4] {
    let mut v = [0; 4];
    asm!("{{ .reg .pred p; setp.ne.u32 p, {5}, 0; @p ld.global.v4.u32 {{{0}, {1}, {2}, {3}}}, [{4}]; }}",
        inout(reg32) v[0], inout(reg32) v[1], inout(reg32) v[2], inout(reg32) v[3],
        in(reg64) address, in(reg32) loads as u32, options(nostack, readonly));
    v
}

/// [`st_v2`] if `stores`, without a branch.
///
/// # Safety
/// As [`st_v2`], if `stores`.
#[inline(always)]
pub unsafe fn st_v2_if(address: u64, v: [u32; 2], stores: bool) {
    asm!("{{ .reg .pred p; setp.ne.u32 p, {3}, 0; @p st.global.v2.u32 [{0}], {{{1}, {2}}}; }}",
        in(reg64) address, in(reg32) v[0], in(reg32) v[1], in(reg32) stores as u32, options(nostack));
}

/// Defines a load and a store that are made only on a condition, without a branch.
macro_rules! predicated {
    ($($load:ident, $store:ident = $suffix:literal;)+) => {$(
        #[doc = concat!("`ld.global.", $suffix, "` if `loads`, and else `otherwise`.")]
        #[doc = "\n# Safety\nIf `loads`, the address is aligned and readable."]
        #[inline(always)]
        pub unsafe fn $load(address: u64, loads: bool, mut otherwise: u32) -> u32 {
            asm!(concat!("{{ .reg .pred p; setp.ne.u32 p, {2}, 0; @p ld.global.", $suffix, " {0}, [{1}]; }}"),
                inout(reg32) otherwise, in(reg64) address, in(reg32) loads as u32, options(nostack, readonly));
            otherwise
        }

        #[doc = concat!("`st.global.", $suffix, "` if `stores`.")]
        #[doc = "\n# Safety\nIf `stores`, the address is aligned and this thread's to write."]
        #[inline(always)]
        pub unsafe fn $store(address: u64, value: u32, stores: bool) {
            asm!(concat!("{{ .reg .pred p; setp.ne.u32 p, {2}, 0; @p st.global.", $suffix, " [{0}], {1}; }}"),
                in(reg64) address, in(reg32) value, in(reg32) stores as u32, options(nostack));
        }
    )+};
}

predicated! {
    ld_u8_or, st_u8_if = "u8";
    ld_u16_or, st_u16_if = "u16";
    ld_u32_or, st_u32_if = "u32";
}

/// [`ld_u32_or`] if `is_wide`, and else [`ld_u16_or`]. It gives 0 unless it `loads`.
///
/// # Safety
/// As the one that is chosen.
#[inline(always)]
pub unsafe fn ld_u32_or_u16(address: u64, is_wide: bool, loads: bool) -> u32 {
    ld_u32_or(address, loads & is_wide, ld_u16_or(address, loads & !is_wide, 0))
}

/// `prefetch.global.L2`.
///
/// # Safety
/// The address is readable.
#[inline(always)]
pub unsafe fn prefetch(address: u64) {
    asm!("prefetch.global.L2 [{}];", in(reg64) address, options(nostack, readonly));
}

/// `atom.global.add.u32` if `adds`, without a branch: the old value, or else 0.
///
/// # Safety
/// As [`red_or`].
#[inline(always)]
pub unsafe fn atom_add(address: u64, value: u32, adds: bool) -> u32 {
    let mut old = 0;
    asm!("{{ .reg .pred p; setp.ne.u32 p, {3}, 0; @p atom.global.add.u32 {0}, [{1}], {2}; }}",
        inout(reg32) old, in(reg64) address, in(reg32) value, in(reg32) adds as u32, options(nostack));
    old
}

/// `red.global.or.b32` if `sets`, without a branch.
///
/// # Safety
/// If `sets`, the word is aligned and writable, and others access it only atomically meanwhile.
#[inline(always)]
pub unsafe fn red_or(address: u64, bits: u32, sets: bool) {
    asm!("{{ .reg .pred p; setp.ne.u32 p, {2}, 0; @p red.global.or.b32 [{0}], {1}; }}",
        in(reg64) address, in(reg32) bits, in(reg32) sets as u32, options(nostack));
}
