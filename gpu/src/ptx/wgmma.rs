//! The asynchronous matrix instruction of a Hopper warpgroup: four warps, 64 rows.

use core::arch::asm;
use core::mem::MaybeUninit;

use crate::abi::Dtype;

/// The 64 x 16 left operand.
#[derive(Clone, Copy)]
pub enum A {
    /// In shared memory, by its descriptor.
    Shared(u64),
    /// In registers, laid out as for `mma.sync`.
    Registers([u32; 4]),
}

/// Issues one instruction. The operand list is spelled out, so each width needs its own text.
macro_rules! issue {
    ($type:literal, $width:ident, $d:ident [$($i:literal)*], $b:ident, $add:ident,
     $a_text:literal, $a_flags:literal, $($a:tt)*) => {
        asm!(
            concat!(
                "{{ .reg .pred p; setp.ne.u32 p, {add}, 0;\n\twgmma.mma_async.sync.aligned.m64",
                stringify!($width), "k16.f32.", $type, ".", $type, " {{{0}", $(", {", $i, "}",)* "}}, ",
                $a_text, ", {b}, p, 1, 1, ", $a_flags, "{transposed}; }}",
            ),
            inout(reg32) $d[0], $(inout(reg32) $d[$i],)*
            b = in(reg64) $b, add = in(reg32) $add as u32, transposed = const TRANSPOSED_B as u32,
            $($a)* options(nostack),
        )
    };
    ($type:literal, $width:ident, $d:ident $indices:tt, $a:ident, $b:ident, $add:ident) => {
        match $a {
            A::Shared(a) => issue!($type, $width, $d $indices, $b, $add, "{a}", "0, ", a = in(reg64) a,),
            A::Registers(a) => issue!($type, $width, $d $indices, $b, $add, "{{{a0}, {a1}, {a2}, {a3}}}", "",
                a0 = in(reg32) a[0], a1 = in(reg32) a[1], a2 = in(reg32) a[2], a3 = in(reg32) a[3],),
        }
    };
}

/// [`issue`] for e4m3 operands in shared memory, which cannot be transposed.
macro_rules! issue_e4m3 {
    ($width:ident, $d:ident [$($i:literal)*], $a:ident, $b:ident, $add:ident) => {
        asm!(
            concat!(
                "{{ .reg .pred p; setp.ne.u32 p, {add}, 0;\n\twgmma.mma_async.sync.aligned.m64",
                stringify!($width), "k32.f32.e4m3.e4m3 {{{0}", $(", {", $i, "}",)* "}}, {a}, {b}, p, 1, 1; }}",
            ),
            inout(reg32) $d[0], $(inout(reg32) $d[$i],)*
            a = in(reg64) $a, b = in(reg64) $b, add = in(reg32) $add as u32, options(nostack),
        )
    };
}

/// An accumulator of `16 * W` columns, for which the instruction exists.
pub trait Width {
    /// `wgmma.mma_async.m64nNk16`: `d = a * b`, or `d += a * b` if `add`. `b` is a descriptor; its
    /// rows in shared memory run along K, or along N if `TRANSPOSED_B`.
    ///
    /// # Safety
    /// Collective over the warpgroup, after a [`fence`]. Until a [`wait_group`] covers it, the operands
    /// stay as they are and only further wgmma of this shape touch `d`, which is initialised if `add`.
    unsafe fn mma_async<const TRANSPOSED_B: bool>(d: *mut Self, dtype: Dtype, a: A, b: u64, add: bool);

    /// `wgmma.mma_async.m64nNk32` on e4m3. Both operands are descriptors of rows that run along K.
    ///
    /// # Safety
    /// As [`Self::mma_async`].
    unsafe fn mma_async_e4m3(d: *mut Self, a: u64, b: u64, add: bool);
}

/// Implements [`Width`] for each width; a row lists the registers it adds to the row above.
macro_rules! widths {
    ([$($known:literal)*]) => {};
    ([$($known:literal)*] $width:ident $w:literal [$($new:literal)*] $($rest:tt)*) => {
        impl Width for [[f32; 8]; $w] {
            #[inline(always)]
            unsafe fn mma_async<const TRANSPOSED_B: bool>(d: *mut Self, dtype: Dtype, a: A, b: u64, add: bool) {
                // An array of arrays has the layout of the flat array.
                let d = &mut *d.cast::<[MaybeUninit<f32>; 8 * $w]>();
                match dtype {
                    Dtype::F16 => issue!("f16", $width, d [$($known)* $($new)*], a, b, add),
                    Dtype::Bf16 => issue!("bf16", $width, d [$($known)* $($new)*], a, b, add),
                }
            }

            #[inline(always)]
            unsafe fn mma_async_e4m3(d: *mut Self, a: u64, b: u64, add: bool) {
                let d = &mut *d.cast::<[MaybeUninit<f32>; 8 * $w]>();
                issue_e4m3!($width, d [$($known)* $($new)*], a, b, add)
            }
        }
        widths!([$($known)* $($new)*] $($rest)*);
    };
}

widths! {
    []
    n16 1 [1 2 3 4 5 6 7]
    n32 2 [8 9 10 11 12 13 14 15]
    n48 3 [16 17 18 19 20 21 22 23]
    n64 4 [24 25 26 27 28 29 30 31]
    n80 5 [32 33 34 35 36 37 38 39]
    n96 6 [40 41 42 43 44 45 46 47]
    n112 7 [48 49 50 51 52 53 54 55]
    n128 8 [56 57 58 59 60 61 62 63]
    n144 9 [64 65 66 67 68 69 70 71]
    n160 10 [72 73 74 75 76 77 78 79]
    n176 11 [80 81 82 83 84 85 86 87]
    n192 12 [88 89 90 91 92 93 94 95]
    n208 13 [96 97 98 99 100 101 102 103]
    n224 14 [104 105 106 107 108 109 110 111]
    n240 15 [112 113 114 115 116 117 118 119]
    n256 16 [120 121 122 123 124 125 126 127]
}

/// `wgmma.fence`: orders earlier register accesses before the wgmma that follow.
///
/// # Safety
/// Collective over the warpgroup.
#[inline(always)]
pub unsafe fn fence() {
    asm!("wgmma.fence.sync.aligned;", options(nostack));
}

/// `wgmma.commit_group`: closes a group of wgmma.
///
/// # Safety
/// Collective over the warpgroup.
#[inline(always)]
pub unsafe fn commit_group() {
    asm!("wgmma.commit_group.sync.aligned;", options(nostack));
}

/// `wgmma.wait_group`: waits until at most `PENDING` groups are unfinished.
///
/// # Safety
/// Collective over the warpgroup.
#[inline(always)]
pub unsafe fn wait_group<const PENDING: usize>() {
    asm!("wgmma.wait_group.sync.aligned {};", const PENDING, options(nostack));
}

/// No instruction: keeps the compiler from moving work on `register` across this point. It cannot see
/// that wgmma uses its registers later than where it stands.
#[inline(always)]
pub fn fence_accumulator(register: &mut f32) {
    // SAFETY: the text is a comment.
    unsafe { asm!("/* {} */", inout(reg32) * register, options(nostack)) }
}

/// [`fence_accumulator`] for an operand register.
#[inline(always)]
pub fn fence_operand(register: &mut u32) {
    // SAFETY: the text is a comment.
    unsafe { asm!("/* {} */", inout(reg32) * register, options(nostack)) }
}
