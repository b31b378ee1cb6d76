//! What a report says. The workspace's tests plant further faults in the real kernels.

use ferrofuse_sim::{Chip, Completion, Error, Fault, Launch, Module, Options};

use crate::{Run, kernel};

#[test]
fn each_fault_is_blamed_on_its_thread() {
    let cases = [
        ("st.global.u32 [%out+800], 0;", Fault::OutOfBounds, 56),
        ("ld.global.u32 %r0, [%out+-4];", Fault::OutOfBounds, 0),
        ("mad.lo.u32 %r1, %t, 32, %s; st.shared.u32 [%r1], 0;", Fault::OutOfBounds, 32),
        ("ld.param.u32 %r0, [buffer+8];", Fault::OutOfBounds, 0),
        ("ld.global.v2.u32 {%r0, %r1}, [%out];", Fault::Misaligned, 1),
        (
            "ld.global.u32 %r0, [%out+500]; add.u32 %r0, %r0, 1; st.global.u32 [%out], %r0;",
            Fault::Uninitialized,
            3,
        ),
        ("ld.shared.u32 %r0, [%s]; setp.eq.u32 %p0, %r0, 5; @%p0 exit;", Fault::Uninitialized, 0),
        ("setp.lt.u32 %p0, %t, 9; @%p0 mov.u32 %r0, 1; st.global.u32 [%out], %r0;", Fault::Uninitialized, 9),
        ("mbarrier.arrive.shared.b64 _, [%s];", Fault::Uninitialized, 0),
        ("setp.eq.u32 %p0, %t, 37; @%p0 trap;", Fault::Trap, 37),
        (
            "setp.lt.u32 %p0, %t, 16; @%p0 shfl.sync.idx.b32 %r0, %t, 0, 31, -1; bar.sync 0;",
            Fault::Divergence,
            0,
        ),
        ("setp.lt.u32 %p0, %t, 40; @%p0 wgmma.fence.sync.aligned;", Fault::Divergence, 32),
        ("bar.sync 1, 96;", Fault::Deadlock, 0),
        ("bar.sync 1, 40;", Fault::InvalidOperand, 0),
    ];
    for (body, fault, thread) in cases {
        let report = Run::of(64).report(body);
        assert_eq!((report.fault, report.thread), (fault, [thread, 0, 0]), "{body}\n{report}");
    }
}

#[test]
fn a_race_is_found_under_any_schedule_and_names_both_lines() {
    let body = |barrier: &str| {
        format!(
            ".loc 1 10 1\n mad.lo.u32 %r1, %t, 2, %s; st.shared.u16 [%r1], 1; {barrier}
            .loc 1 20 1\n xor.b32 %r1, %r1, 64; ld.shared.u16 %r0, [%r1]; }} .file 1 \"kernel.rs\"\n .section .x {{"
        )
    };
    for completion in [Completion::Latest].into_iter().chain((0..8).map(Completion::Random)) {
        let mut run = Run::of(64);
        run.options.completion = completion;
        assert!(run.launch(&body("bar.sync 0;")).is_ok());
        let report = run.report(&body(""));
        let mut lines = [&report.location, &report.related[0].1].map(|location| location.source.clone());
        lines.sort();
        assert_eq!(
            (report.fault, lines),
            (Fault::Race, [10, 20].map(|line| Some(("kernel.rs".into(), line))))
        );
    }
}

/// The second warp makes enough accesses for their records to be compacted many times.
#[test]
fn an_old_access_is_not_forgotten() {
    let body = |offset: u32| {
        format!(
            "setp.lt.u32 %p0, %t, 32; @%p0 st.shared.u32 [%s+512], 1; @%p0 exit; mov.u32 %r1, 0;
            again: st.shared.u32 [%s+516], %r1; add.u32 %r1, %r1, 1; setp.lt.u32 %p1, %r1, 20000; @%p1 bra again;
            ld.shared.u32 %r0, [%s+{offset}];"
        )
    };
    assert!(Run::of(33).launch(&body(516)).is_ok());
    assert_eq!(Run::of(33).report(&body(512)).fault, Fault::Race);
}

#[test]
fn a_deadlock_says_who_waits_on_what() {
    let body = "setp.eq.u32 %p0, %t, 0; @%p0 mbarrier.init.shared.b64 [%s+8], 2; bar.sync 0;
        @%p0 mbarrier.arrive.shared.b64 _, [%s+8]; setp.ge.u32 %p1, %t, 32; @%p1 bar.sync 3, 64;
        spin: mbarrier.try_wait.parity.shared.b64 %p2, [%s+8], 0; @!%p2 bra spin;";
    let text = Run::of(64).report(body).to_string();
    for part in [
        "deadlock in snippet",
        "warp 0 of block [0, 0, 0] waits for phase 0 of the mbarrier at shared offset 8 (1 of 2 arrivals",
        "warp 1 of block [0, 0, 0] waits for barrier 3 (32 of 64 threads",
    ] {
        assert!(text.contains(part), "{text}");
    }
}

#[test]
fn a_block_must_outlast_its_peers_accesses() {
    let body =
        "barrier.cluster.arrive; barrier.cluster.wait; mov.u32 %r1, %cluster_ctarank; xor.b32 %r1, %r1, 1;
        mapa.shared::cluster.u32 %r2, %s, %r1; st.shared::cluster.u32 [%r2], 1;";
    let run = Run { cluster: 2, ..Run::of(1) };
    assert_eq!(run.report(body).fault, Fault::EarlyExit);
    assert!(run.launch(&format!("{body} barrier.cluster.arrive; barrier.cluster.wait;")).is_ok());
}

#[test]
fn a_dependent_launch_must_wait_for_the_one_ahead() -> Result<(), Error> {
    let chip = Chip::new(Options::default());
    let parameters = chip.allocate(4)?.to_le_bytes();
    let mut launch = Launch::new([1; 3], [1; 3], &parameters);
    launch.dependent = true;
    let write = Module::parse(&kernel("griddepcontrol.wait; st.global.u32 [%out], 1;"))?;
    chip.launch(&write, &launch)?;
    chip.launch(&write, &launch)?;
    let early =
        chip.launch(&Module::parse(&kernel("ld.global.u32 %r0, [%out]; griddepcontrol.wait;"))?, &launch);
    assert!(matches!(early, Err(Error::Fault(report)) if report.fault == Fault::Race));
    Ok(())
}

#[test]
fn bank_conflicts_are_counted_on_request() -> Result<(), Error> {
    let mut run = Run::of(32);
    run.options.bank_conflicts = true;
    let conflicts = |stride: u32, store: &str| -> Result<Vec<_>, Error> {
        let outcome = run.launch(&format!("mad.lo.u32 %r1, %t, {stride}, %s; {store};"))?.1;
        Ok(outcome.bank_conflicts.iter().map(|line| (line.passes, line.ideal_passes)).collect())
    };
    let (word, vector) = ("st.shared.u32 [%r1], 0", "st.shared.v4.u32 [%r1], {%t, %t, %t, %t}");
    assert_eq!([conflicts(0, word)?, conflicts(12, word)?, conflicts(16, vector)?], [[], [], []]);
    assert_eq!([conflicts(32, word)?, conflicts(32, vector)?], [[(8, 1)], [(8, 4)]]);
    Ok(())
}
