//! Edge cases of instructions within one thread.

use crate::Run;

#[track_caller]
fn check(cases: &[(&str, u32)]) {
    for &(body, expected) in cases {
        let result = Run::of(1).results(&format!("{body};"))[0];
        assert_eq!(result, expected, "{body} gave {result:#x}, not {expected:#x}");
    }
}

#[test]
fn integers() {
    check(&[
        ("mul.hi.u32 %r0, -1, -1", 0xffff_fffe),
        ("mul.hi.s32 %r0, -2, 0x40000000", u32::MAX),
        ("mul.hi.u64 %d0, -1, -1; cvt.u32.u64 %r0, %d0", 0xffff_fffe),
        ("mul.wide.s32 %d0, -3, 5; mov.b64 {%r1, %r0}, %d0", u32::MAX),
        ("mov.b16 %h0, 0x8000; mul.wide.u16 %r0, %h0, 4", 0x20000),
        ("mov.b16 %h0, 0xffff; add.s16 %h0, %h0, 2; shr.u16 %h0, %h0, 1; cvt.u32.u16 %r0, %h0", 0),
        ("div.s32 %r0, -7, 2", -3i32 as u32),
        ("rem.s32 %r0, -7, 2", u32::MAX),
        ("min.s32 %r0, -1, 1", u32::MAX),
        ("min.u32 %r0, -1, 1", 1),
        ("shl.b32 %r0, 1, 32", 0),
        ("shr.s32 %r0, -8, 100", u32::MAX),
        ("shf.l.wrap.b32 %r0, 0x80000000, 1, 33", 3),
        ("shf.r.clamp.b32 %r0, 5, 9, 33", 9),
        ("bfe.u32 %r0, 0xabcd, 4, 8", 0xbc),
        ("bfe.s32 %r0, 0xabcd, 4, 8", 0xffff_ffbc),
        ("bfi.b32 %r0, 0xf5, 0xaaaa, 4, 4", 0xaa5a),
        ("prmt.b32 %r0, 0x33221100, 0xf7665544, 0xf741", 0xfff7_4411),
        ("lop3.b32 %r0, 0xf0, 0xcc, 0xaa, 0x6a", 0x6a),
        ("clz.b32 %r0, 0", 32),
        ("bfind.u32 %r0, 0x90", 7),
        ("setp.lt.s64 %p0|%p1, -1, 0; selp.b32 %r1, 1, 0, %p0; selp.b32 %r0, 7, %r1, %p1", 1),
        ("cvt.s32.s8 %r0, 0x180", 0xffff_ff80),
        ("cvt.sat.u8.s32 %r0, 300", 255),
    ]);
}

#[test]
fn floats() {
    check(&[
        // (1 + 2^-12)^2 - 1 keeps its last bit only if it is rounded once.
        ("fma.rn.f32 %r0, 0f3F800800, 0f3F800800, 0fBF800000", 0x3a00_0400),
        ("mul.f32 %r0, 0f00000004, 0f3F000000", 2),
        ("mul.ftz.f32 %r0, 0f80000004, 0f3F000000", 1 << 31),
        ("add.f32 %r0, 0f7F800000, 0fFF800000", 0x7fff_ffff),
        ("max.f32 %r0, 0f7FC00000, 0fBF800000", 0xbf80_0000),
        ("max.f32 %r0, 0f00000000, 0f80000000", 0),
        ("min.NaN.f32 %r0, 0f3F800000, 0f7FC00000", 0x7fff_ffff),
        ("setp.ltu.f32 %p0, 0f7FC00000, 0f00000000; selp.b32 %r0, 1, 0, %p0", 1),
        ("setp.ne.f32 %p0, 0f7FC00000, 0f00000000; selp.b32 %r0, 1, 0, %p0", 0),
        ("ex2.approx.ftz.f32 %r0, 0fC2FE0000", 0),
        ("cvt.rzi.s32.f32 %r0, 0f5F000000", i32::MAX as u32),
        ("cvt.rni.s32.f32 %r0, 2.5", 2),
        ("cvt.rn.f16x2.f32 %r0, 1.0, 65520.0", 0x3c00_7c00),
        ("cvt.rn.bf16x2.f32 %r0, 0f3F808000, 0f3F818000", 0x3f80_3f82),
        ("cvt.rn.satfinite.e4m3x2.f32 %h0, 1000.0, 1.0; cvt.rn.f16x2.e4m3x2 %r0, %h0", 0x5f00_3c00),
        ("mov.b32 %r1, 0x02000001; mov.b32 %r2, 0x58004000; mul.f16x2 %r0, %r1, %r2", 0x1c00_0002),
        // A product half way between two values, which the smallest addend tips.
        ("mov.b32 %r1, 0x6003; mov.b32 %r2, 0x3e00; mov.b32 %r3, 1; fma.rn.f16x2 %r0, %r1, %r2, %r3", 0x6205),
    ]);
}

/// Results from an H200. Each product is a tie, and the addend is too small to show even in an f64 sum.
#[test]
fn a_tiny_addend_breaks_a_tie_as_on_a_gpu() {
    let cases: [[u32; 4]; 5] = [
        [0xa140_174b, 0x41b6_360c, 0x82c6_c067, 0xa389_c067],
        [0xc199_e7a1, 0x3fc0_519e, 0x007f_ffff, 0xc1e5_7fff],
        [0x2a57_7109, 0x41b7_3ac0, 0x5e39_8301, 0x5e39_6c4d],
        [0x4134_e810, 0x0000_002f, 0x0000_001c, 0x0000_a853],
        [0x9d36_ba02, 0x3df7_64e0, 0x0000_0007, 0x9bb0_df63],
    ];
    for [a, b, c, sum] in cases {
        let operands = format!("mov.b32 %r1, {a}; mov.b32 %r2, {b}; mov.b32 %r3, {c}");
        check(&[(&format!("{operands}; fma.rn.bf16x2 %r0, %r1, %r2, %r3"), sum)]);
    }
}

#[test]
fn narrow_loads_extend_by_their_type() {
    check(&[
        ("st.shared.u32 [%s], 0x8081; ld.shared.s8 %r0, [%s+1]", 0xffff_ff80),
        ("st.shared.u32 [%s], 0x8081; ld.shared.u16 %r0, [%s]", 0x8081),
        (
            "st.shared.u32 [%s], -2; cvt.u64.u32 %d0, %s; cvta.shared.u64 %d0, %d0; ld.s32 %d1, [%d0]; mov.b64 {%r1, %r0}, %d1",
            u32::MAX,
        ),
    ]);
}

#[test]
fn unwritten_bits_may_be_discarded() {
    check(&[
        ("setp.eq.u32 %p0, %t, 0; add.f32 %r2, %r1, %r1; selp.b32 %r0, 5, %r2, %p0", 5),
        ("st.shared.u16 [%s], 9; ld.shared.u32 %r1, [%s]; and.b32 %r0, %r1, 0xffff", 9),
        ("cvt.rn.f16x2.f32 %r2, 1.0, %r1; shr.u32 %r0, %r2, 16", 0x3c00),
    ]);
}
