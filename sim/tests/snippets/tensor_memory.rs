//! Tensor memory: what it holds, and the reports of its misuse. `tests/triton` checks the MMAs against another compiler.

use ferrofuse_sim::Fault::{self, AccumulatorInFlight, InvalidOperand, Race, TensorMemory, Uninitialized};

use crate::Run;

/// Warp 0 allocates 32 columns at `%r1`. `%r2` is each warp's own lanes of them, `%p1` holds in warp 0, and `%p2` in
/// thread 0, which sets up an mbarrier at `[%s+8]`.
const ALLOCATE: &str = "setp.lt.u32 %p1, %t, 32; setp.eq.u32 %p2, %t, 0;
    @%p1 tcgen05.alloc.cta_group::1.sync.aligned.shared::cta.b32 [%s], 32;
    @%p2 mbarrier.init.shared.b64 [%s+8], 1; bar.sync 0;
    ld.shared.u32 %r1, [%s]; and.b32 %r2, %t, 96; mad.lo.u32 %r2, %r2, 65536, %r1;";
const FREE: &str = "bar.sync 0; @%p1 tcgen05.dealloc.cta_group::1.sync.aligned.b32 %r1, 32;";
const STORE: &str = "tcgen05.st.sync.aligned.32x32b.x1.b32 [%r2], {%t};";
const STORED: &str = "tcgen05.wait::st.sync.aligned;";
const LOAD: &str = "tcgen05.ld.sync.aligned.32x32b.x1.b32 {%r0}, [%r2]; tcgen05.wait::ld.sync.aligned;";
/// Makes the 128 bytes from `[%s+128]` on hold a number, and `%d0` a descriptor all of whose rows repeat them.
const OPERAND: &str =
    "mad.lo.u32 %r3, %t, 4, %s; @%p1 st.shared.u32 [%r3+128], 0x22222222; fence.proxy.async;
    bar.sync 0; add.u32 %r3, %s, 128; shr.u32 %r3, %r3, 4; mov.u32 %r4, 0x4000; mov.b64 %d0, {%r3, %r4};";
/// Scales of 2 in columns 16 to 19.
const SCALES: &str = "mov.u32 %r5, 0x40404040;
    tcgen05.st.sync.aligned.32x32b.x4.b32 [%r2+16], {%r5, %r5, %r5, %r5}; tcgen05.wait::st.sync.aligned; bar.sync 0;";
/// 128 x 8 x 64 of NVFP4.
const MMA: &str = "setp.ne.u32 %p3, %t, %t; @%p2 tcgen05.mma.cta_group::1.kind::mxf4nvf4.block_scale.block16
    [%r1], %d0, %d0, 0x08020480, [%r1+16], [%r1+16], %p3;";
const COMMIT: &str = "@%p2 tcgen05.commit.cta_group::1.mbarrier::arrive::one.shared::cluster.b64 [%s+8];";
const WAIT: &str = "again: mbarrier.try_wait.parity.shared.b64 %p0, [%s+8], 0; @!%p0 bra again;";

fn blackwell() -> Run {
    let mut run = Run::of(128);
    run.options.compute_capability = (10, 0);
    run
}

#[test]
fn a_thread_loads_what_it_stored() {
    assert_eq!(blackwell().results(&[ALLOCATE, STORE, STORED, LOAD, FREE].concat()), Vec::from_iter(0..128));
}

#[test]
fn an_mma_applies_both_scales() {
    let body = [ALLOCATE, OPERAND, SCALES, MMA, COMMIT, WAIT, LOAD, FREE].concat();
    assert_eq!(blackwell().results(&body), [(64.0f32 * 2.0 * 2.0).to_bits(); 128]);
}

#[test]
fn each_misuse_is_reported() {
    let multiplied = [ALLOCATE, OPERAND, SCALES, MMA].concat();
    let cases: [(&[&str], Fault, &str); 13] = [
        (&[ALLOCATE], TensorMemory, "without freeing"),
        (&[ALLOCATE, FREE, "bar.sync 0;", STORE], TensorMemory, "not allocated"),
        (&[ALLOCATE, "add.u32 %r2, %r2, -1;", STORE], TensorMemory, "not allocated"),
        (&[ALLOCATE, "mov.u32 %r2, %r1;", STORE], TensorMemory, "lanes 0..32, and this warp can reach only"),
        (&["tcgen05.relinquish_alloc_permit.cta_group::1.sync.aligned;", ALLOCATE], TensorMemory, "permit"),
        (&[ALLOCATE, LOAD, "st.global.u32 [%out], %r0;"], Uninitialized, "nothing wrote"),
        (&[ALLOCATE, STORE, LOAD], Race, "read of column"),
        (&[&multiplied, COMMIT, "bar.sync 0;", LOAD], AccumulatorInFlight, "`tcgen05.commit`"),
        // Another thread's commit covers nothing.
        (
            &[&multiplied, "setp.eq.u32 %p2, %t, 1;", COMMIT, WAIT, LOAD],
            AccumulatorInFlight,
            "`tcgen05.commit`",
        ),
        (&[&multiplied, "bar.sync 0;", SCALES], Race, "write of column"),
        (&[&multiplied, "bar.sync 0; @%p2 st.shared.u32 [%s+128], 0;"], Race, "shared offset 128"),
        (&[ALLOCATE, OPERAND, &SCALES.replace("0x40404040", "%t"), MMA], TensorMemory, "different scales"),
        (&[ALLOCATE, OPERAND, SCALES, "mov.b64 %d0, 0;", MMA], InvalidOperand, "bits 46 to 48"),
    ];
    for (pieces, fault, words) in cases {
        let report = blackwell().report(&pieces.concat());
        assert!(
            report.fault == fault && report.message.contains(words),
            "expected {fault:?}, {words:?}: {report}"
        );
    }
}
