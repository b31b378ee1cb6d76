//! Loads and stores in shared memory, by thread and by matrix.

use core::arch::{asm, global_asm};

// The 128-byte swizzle repeats every 1024 bytes, and tiles must start at the beginning of it.
global_asm!(".extern .shared .align 1024 .b8 dynamic_shared[];");

/// Where the CTA's dynamic shared memory starts.
#[inline(always)]
pub fn base() -> u32 {
    let address: u32;
    // SAFETY: it only takes a symbol's address.
    unsafe { asm!("mov.u32 {}, dynamic_shared;", out(reg32) address, options(pure, nomem, nostack)) };
    address
}

/// `ld.shared.u32`.
///
/// # Safety
/// The word is aligned, in bounds, and its last write is ordered before this.
#[inline(always)]
pub unsafe fn ld_u32(address: u32) -> u32 {
    let value: u32;
    asm!("ld.shared.u32 {}, [{}];", out(reg32) value, in(reg32) address, options(nostack, readonly));
    value
}

/// `st.shared.u32`.
///
/// # Safety
/// The word is aligned, in bounds, and every other access to it is ordered before or after this.
#[inline(always)]
pub unsafe fn st_u32(address: u32, value: u32) {
    asm!("st.shared.u32 [{}], {};", in(reg32) address, in(reg32) value, options(nostack));
}

/// `st.shared.u16`: the low half of `value`.
///
/// # Safety
/// As [`st_u32`], for 2 bytes.
#[inline(always)]
pub unsafe fn st_u16(address: u32, value: u32) {
    asm!("st.shared.u16 [{}], {};", in(reg32) address, in(reg32) value, options(nostack));
}

/// `ld.shared.v2.u32`.
///
/// # Safety
/// As [`ld_u32`], for 8 bytes.
#[inline(always)]
pub unsafe fn ld_v2(address: u32) -> [u32; 2] {
    let mut v = [0; 2];
    asm!("ld.shared.v2.u32 {{{}, {}}}, [{}];",
        out(reg32) v[0], out(reg32) v[1], in(reg32) address, options(nostack, readonly));
    v
}

/// `st.shared.v2.u32`.
///
/// # Safety
/// As [`st_u32`], for 8 bytes.
#[inline(always)]
pub unsafe fn st_v2(address: u32, v: [u32; 2]) {
    asm!("st.shared.v2.u32 [{}], {{{}, {}}};", in(reg32) address, in(reg32) v[0], in(reg32) v[1], options(nostack));
}

/// `st.shared.v4.u32`.
///
/// # Safety
/// As [`st_u32`], for 16 bytes.
#[inline(always)]
pub unsafe fn st_v4(address: u32, v: [u32; 4]) {
    asm!("st.shared.v4.u32 [{}], {{{}, {}, {}, {}}};",
        in(reg32) address, in(reg32) v[0], in(reg32) v[1], in(reg32) v[2], in(reg32) v[3],
        options(nostack));
}

/// [`st_v4`] if `stores`, without a branch.
///
/// # Safety
/// As [`st_v4`], if `stores`.
#[inline(always)]
pub unsafe fn st_v4_if(address: u32, v: [u32; 4], stores: bool) {
    asm!("{{ .reg .pred p; setp.ne.u32 p, {5}, 0; @p st.shared.v4.u32 [{0}], {{{1}, {2}, {3}, {4}}}; }}",
        in(reg32) address, in(reg32) v[0], in(reg32) v[1], in(reg32) v[2], in(reg32) v[3],
        in(reg32) stores as u32, options(nostack));
}

/// `mapa`: the same place in CTA `rank` of the cluster. Hopper only.
#[inline(always)]
pub fn in_block(address: u32, rank: u32) -> u32 {
    let remote: u32;
    // SAFETY: it only converts an address.
    unsafe {
        asm!("mapa.shared::cluster.u32 {}, {}, {};",
            out(reg32) remote, in(reg32) address, in(reg32) rank, options(pure, nomem, nostack))
    };
    remote
}

/// `st.async.v4.b32` into another CTA of the cluster; its bytes count on `barrier`. Hopper only.
///
/// # Safety
/// Both addresses are from [`in_block`], in one CTA that is running. The 16 bytes are aligned, in bounds,
/// and untouched by others until the barrier's phase, which expects them, completes.
#[inline(always)]
pub unsafe fn st_async_v4(address: u32, v: [u32; 4], barrier: u32) {
    asm!("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [{}], {{{}, {}, {}, {}}}, [{}];",
        in(reg32) address, in(reg32) v[0], in(reg32) v[1], in(reg32) v[2], in(reg32) v[3],
        in(reg32) barrier, options(nostack));
}

/// `atom.shared.add.u32`: returns the old value.
///
/// # Safety
/// The word is aligned and in bounds, and others access it only atomically meanwhile.
#[inline(always)]
pub unsafe fn atom_add(address: u32, value: u32) -> u32 {
    let old: u32;
    asm!("atom.shared.add.u32 {}, [{}], {};", out(reg32) old, in(reg32) address, in(reg32) value, options(nostack));
    old
}

/// `red.shared.max.u32`.
///
/// # Safety
/// As [`atom_add`].
#[inline(always)]
pub unsafe fn red_max(address: u32, value: u32) {
    asm!("red.shared.max.u32 [{}], {};", in(reg32) address, in(reg32) value, options(nostack));
}

/// Defines an instruction that loads four registers from 16 bytes at each lane's address.
macro_rules! load_four {
    ($($name:ident = $text:literal, $scope:literal;)+) => {$(
        #[doc = concat!("`", $text, "`.\n\n# Safety\nAs [`ld_u32`], for 16 bytes. ", $scope)]
        #[inline(always)]
        pub unsafe fn $name(address: u32) -> [u32; 4] {
            let mut v = [0; 4];
            asm!(concat!($text, " {{{}, {}, {}, {}}}, [{}];"),
                out(reg32) v[0], out(reg32) v[1], out(reg32) v[2], out(reg32) v[3],
                in(reg32) address, options(nostack));
            v
        }
    )+};
}

load_four! {
    ld_v4 = "ld.shared.v4.u32", "";
    ldmatrix = "ldmatrix.sync.aligned.m8n8.x4.shared.b16", "Collective over the warp.";
    ldmatrix_trans = "ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16", "Collective over the warp.";
}

/// `stmatrix.x4`: stores four 8 x 8 matrices, a row at each lane's address. Hopper only.
///
/// # Safety
/// As [`st_v4`]. Collective over the warp.
#[inline(always)]
pub unsafe fn stmatrix(address: u32, v: [u32; 4]) {
    asm!("stmatrix.sync.aligned.m8n8.x4.shared.b16 [{}], {{{}, {}, {}, {}}};",
        in(reg32) address, in(reg32) v[0], in(reg32) v[1], in(reg32) v[2], in(reg32) v[3],
        options(nostack));
}
