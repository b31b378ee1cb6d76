//! Lanes, warps and blocks working together.

use ferrofuse_sim::Completion;

use crate::Run;

fn each(threads: u32, result: impl Fn(u32) -> u32) -> Vec<u32> {
    (0..threads).map(result).collect()
}

#[test]
fn lanes_leave_a_loop_one_by_one_and_meet_again() {
    let body = "mov.u32 %r1, 0; mov.u32 %r2, 0;
        again: add.u32 %r2, %r2, %r1; add.u32 %r1, %r1, 1; setp.le.u32 %p0, %r1, %t; @%p0 bra again;
        shfl.sync.bfly.b32 %r0, %r2, 1, 31, -1;";
    assert_eq!(Run::of(64).results(body), each(64, |t| (t ^ 1) * ((t ^ 1) + 1) / 2));
}

#[test]
fn exchanges_keep_to_their_segments() {
    let run = Run::of(32);
    assert_eq!(
        run.results("shfl.sync.up.b32 %r0, %t, 3, 0x1800, -1;"),
        each(32, |t| if t % 8 < 3 { t } else { t - 3 })
    );
    assert_eq!(
        run.results("shfl.sync.down.b32 %r0, %t, 3, 31, -1;"),
        each(32, |t| if t > 28 { t } else { t + 3 })
    );
    assert_eq!(run.results("shfl.sync.idx.b32 %r0, %t, 2, 0x1c1f, -1;"), each(32, |t| t / 4 * 4 + 2));
    assert_eq!(run.results("redux.sync.add.u32 %r0, %t, -1;"), [496; 32]);
    assert_eq!(run.results("setp.lt.u32 %p0, %t, 5; vote.sync.ballot.b32 %r0, !%p0, -1;"), [!31; 32]);
}

#[test]
fn a_barrier_does_not_wait_for_warps_that_have_exited() {
    let body = "setp.ge.u32 %p0, %t, 64; @%p0 exit; setp.lt.u32 %p1, %t, 40; bar.red.popc.u32 %r0, 0, %p1;";
    assert_eq!(Run::of(96).results(body), each(96, |t| if t < 64 { 40 } else { 0 }));
}

/// B is twice the identity's first 8 columns, so D is twice those of A.
#[test]
fn mma_has_the_isas_fragments() {
    let body =
        "cvt.rn.f32.u32 %r1, %t; add.f32 %r2, %r1, 32.0; add.f32 %r3, %r1, 64.0; add.f32 %r4, %r1, 96.0;
        cvt.rn.f16x2.f32 %r5, %r2, %r1; cvt.rn.f16x2.f32 %r6, %r4, %r3; mov.b32 %r7, 0x3c003c00;
        shr.u32 %r8, %t, 3; and.b32 %r9, %t, 3; setp.eq.u32 %p0, %r8, %r9;
        and.b32 %r9, %t, 4; shl.b32 %r9, %r9, 2; shl.b32 %r9, 0x4000, %r9; selp.b32 %r9, %r9, 0, %p0;
        mov.b32 %r8, 0;
        mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32
            {%r10, %r11, %r12, %r13}, {%r5, %r6, %r7, %r7}, {%r9, %r8}, {%r8, %r8, %r8, %r1};";
    for (index, extra) in [0, 0, 0, 1].into_iter().enumerate() {
        let results = Run::of(32).results(&format!("{body} cvt.rzi.u32.f32 %r0, %r1{index};"));
        assert_eq!(results, each(32, |t| 2 * (t + 32 * index as u32) + extra * t), "accumulator {index}");
    }
}

#[test]
fn blocks_of_a_cluster_signal_each_other() {
    let body = "mbarrier.init.shared.b64 [%s], 1; barrier.cluster.arrive; barrier.cluster.wait;
        mov.u32 %r1, %cluster_ctarank; xor.b32 %r2, %r1, 1; mapa.shared::cluster.u32 %r3, %s, %r2;
        add.u32 %r4, %r1, 10; st.shared::cluster.u32 [%r3+8], %r4;
        mbarrier.arrive.release.cluster.shared::cluster.b64 _, [%r3];
        spin: mbarrier.try_wait.parity.shared.b64 %p0, [%s], 0; @!%p0 bra spin;
        ld.shared.u32 %r0, [%s+8]; setp.eq.u32 %p1, %r1, 1; @%p1 exit;";
    assert_eq!(Run { cluster: 2, ..Run::of(1) }.results(body), [11]);
}

#[test]
fn a_thread_may_work_between_polls() {
    let body = "mbarrier.init.shared.b64 [%s], 5; mov.u32 %r0, 0;
        poll: mbarrier.test_wait.parity.shared.b64 %p0, [%s], 0; @!%p0 mbarrier.arrive.shared.b64 _, [%s];
        add.u32 %r0, %r0, 1; @!%p0 bra poll;";
    assert_eq!(Run::of(1).results(body), [6]);
}

#[test]
fn a_seed_reproduces_its_schedule() {
    let order = |seed| {
        let mut run = Run::of(128);
        run.options.completion = Completion::Random(seed);
        run.results("atom.global.add.u32 %r0, [%buffer], 1; bar.sync 0;")
    };
    assert!((0..8).all(|seed| order(seed) == order(seed)));
    assert!((1..8).any(|seed| order(seed) != order(0)));
}

/// With the race check off, a missing wait still shows, as the old value.
#[test]
fn copies_complete_as_late_as_they_may() {
    let mut run = Run::of(1);
    run.options.checks = false;
    let body = |pending: u32| {
        format!(
            "st.shared.u32 [%s], 7; cp.async.ca.shared.global [%s], [%buffer], 4; cp.async.commit_group;
            cp.async.commit_group; cp.async.wait_group {pending}; ld.shared.u32 %r0, [%s];"
        )
    };
    assert_eq!([run.results(&body(2)), run.results(&body(1))], [[7], [0]]);
}

#[test]
fn an_mbarrier_can_track_copies() {
    let body =
        "setp.eq.u32 %p0, %t, 0; @%p0 mbarrier.init.shared.b64 [%s], 1; st.global.u32 [%out], 3; bar.sync 0;
        @%p0 cp.async.ca.shared.global [%s+8], [%buffer], 4;
        @%p0 cp.async.mbarrier.arrive.noinc.shared.b64 [%s];
        spin: mbarrier.try_wait.parity.shared.b64 %p1, [%s], 0; @!%p1 bra spin; ld.shared.u32 %r0, [%s+8];";
    assert_eq!(Run::of(64).results(body), [3; 64]);
}
