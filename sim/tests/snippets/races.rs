//! Races in global memory: between blocks, between launches that overlap, and between streams.

use ferrofuse_sim::{Chip, Error, Fault, Launch, Module, Options, Outcome, Report};

use crate::{Run, kernel};

const WAIT: &str = "griddepcontrol.wait;";
const TRIGGER: &str = "griddepcontrol.launch_dependents;";
const WRITE: &str = "st.global.u32 [%buffer], 1;";
const READ: &str = "ld.global.u32 %r0, [%buffer];";

/// A chip with a buffer of 4 KiB of zeros, and snippets that also find their block's number in `%r15`, with
/// `%p3` set in block 0.
struct Bench {
    chip: Chip,
    buffer: u64,
}

impl Bench {
    fn new() -> Self {
        let chip = Chip::new(Options::default());
        let buffer = chip.allocate(4096).unwrap();
        chip.fill(buffer, 4096, 0).unwrap();
        Self { chip, buffer }
    }

    fn enqueue(&self, body: &str, change: impl FnOnce(&mut Launch<'_>)) -> Result<Outcome, Error> {
        let module =
            Module::parse(&kernel(&format!("mov.u32 %r15, %ctaid.x; setp.eq.u32 %p3, %r15, 0; {body}")))?;
        let parameters = self.buffer.to_le_bytes();
        let mut launch = Launch::new([1; 3], [1; 3], &parameters);
        launch.shared_bytes = 1024;
        change(&mut launch);
        self.chip.enqueue(&module, &launch)
    }

    fn on(&self, stream: usize, body: &str) -> Result<Outcome, Error> {
        self.enqueue(body, |launch| launch.stream = stream)
    }

    fn dependent(&self, body: &str) -> Result<Outcome, Error> {
        self.enqueue(body, |launch| launch.dependent = true)
    }
}

/// The report of a race, or `None` if there was no fault at all.
#[track_caller]
fn race<T>(result: Result<T, Error>) -> Option<Report> {
    match result {
        Ok(_) => None,
        Err(Error::Fault(report)) if report.fault == Fault::Race => Some(*report),
        Err(error) => panic!("{error}"),
    }
}

#[track_caller]
fn race_between_blocks(blocks: u32, threads: u32, body: &str) -> Option<Report> {
    race(Bench::new().enqueue(body, |launch| (launch.grid[0], launch.block[0]) = (blocks, threads)))
}

#[test]
fn blocks_race_only_for_the_same_byte() {
    let bulk_store = |offset: u32| {
        format!(
            "st.shared.v4.u32 [%s], {{%t, %t, %t, %t}}; fence.proxy.async;
            cp.async.bulk.global.shared::cta.bulk_group [%buffer+{offset}], [%s], 16;
            cp.async.bulk.commit_group; cp.async.bulk.wait_group 0;"
        )
    };
    let bulk_load =
        "mbarrier.init.shared.b64 [%s+16], 1; mbarrier.arrive.expect_tx.shared.b64 _, [%s+16], 16;
        cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%s], [%buffer], 16, [%s+16];
        spin: mbarrier.try_wait.parity.shared.b64 %p0, [%s+16], 0; @!%p0 bra spin;";
    let (copy_three, add) =
        ("cp.async.ca.shared.global [%s], [%buffer], 4, 3;", "red.global.add.u32 [%buffer], 1;");
    for (first, second, races) in [
        (WRITE, WRITE, true),
        (WRITE, READ, true),
        (READ, WRITE, true),
        (READ, READ, false),
        ("st.global.u8 [%buffer+3], 1;", "st.global.u8 [%buffer+2], 1;", false),
        ("st.global.u8 [%buffer+3], 1;", READ, true),
        ("st.global.u8 [%buffer+4], 1;", READ, false),
        ("st.global.u8 [%buffer+2], 1;", copy_three, true),
        ("st.global.u8 [%buffer+3], 1;", copy_three, false),
        (add, add, false),
        (add, "ld.volatile.global.u32 %r0, [%buffer];", false),
        (add, READ, true),
        (add, WRITE, true),
        (add, "red.cta.global.add.u32 [%buffer], 1;", true),
        (&bulk_store(0), bulk_load, true),
        (&bulk_store(16), bulk_load, false),
        (&bulk_store(0), WRITE, true),
        (WRITE, "cp.async.bulk.prefetch.L2.global [%buffer], 16;", false),
    ] {
        let body = format!("@!%p3 bra second; {first} exit; second: {second}");
        assert_eq!(race_between_blocks(2, 1, &body).is_some(), races, "{body}");
    }
}

/// The blocks write alternate words in a loop, and block 1 also reads one of block 0's last.
#[test]
fn a_race_between_blocks_names_both_threads() {
    let body = |offset: u32| {
        format!(
            "mad.lo.u32 %r1, %t, 2, %r15; mad.wide.u32 %d0, %r1, 4, %buffer; mov.u32 %r2, 0;
            again: st.global.u32 [%d0], 1; add.u64 %d0, %d0, 512; add.u32 %r2, %r2, 1;
            setp.lt.u32 %p0, %r2, 8; @%p0 bra again;
            setp.eq.and.u32 %p1, %t, 5, !%p3; @%p1 ld.global.u8 %r0, [%buffer+{offset}];"
        )
    };
    assert!(race_between_blocks(2, 64, &body(7 * 512 + 8 * 40 + 4)).is_none());
    let report = race_between_blocks(2, 64, &body(7 * 512 + 8 * 40 + 3)).unwrap();
    assert_eq!((report.block, report.thread), ([1, 0, 0], [5, 0, 0]), "{report}");
    assert!(report.message.contains("byte 3907 "), "{report}");
    let (role, location) = &report.related[0];
    assert!(role.contains("thread [40, 0, 0] of block [0, 0, 0]"), "{report}");
    assert_eq!(location.instruction, "st.global.u32");
}

/// Each block writes a word, and the last to arrive reads them all and resets the counter.
#[test]
fn a_fence_and_an_atomic_order_blocks() {
    let last_block = |fence: &str, order: &str, then: &str| {
        let body = format!(
            "mad.wide.u32 %d0, %r15, 4, %buffer; st.global.u32 [%d0+16], 1; {fence}
            atom{order}.global.add.u32 %r1, [%buffer], 1; setp.ne.u32 %p0, %r1, 3; @%p0 exit; {then}"
        );
        race_between_blocks(4, 1, &body)
    };
    let merge = "ld.global.v4.u32 {%r2, %r3, %r4, %r5}, [%buffer+16]; st.global.u32 [%buffer], 0;";
    for (fence, order, races) in [
        ("fence.acq_rel.gpu;", "", false),
        ("membar.gl;", "", false),
        ("", ".acq_rel.gpu", false),
        ("", "", true),
        ("", ".acquire.gpu", true),
        ("fence.acq_rel.cta;", "", true),
        ("fence.acq_rel.gpu; st.global.u32 [%d0+16], 2;", "", true),
    ] {
        assert_eq!(last_block(fence, order, merge).is_some(), races, "{fence} {order}");
    }
    assert!(last_block("", "", "st.global.u32 [%buffer], 0;").is_none());
}

/// Each block waits for the one before it, and the second warp of each adds to one word.
#[test]
fn flags_order_a_chain_of_blocks() {
    let chain = |barrier: &str| {
        let body = format!(
            "setp.ne.u32 %p1, %t, 0; setp.eq.u32 %p2, %t, 32; @%p1 bra ready;
            spin: ld.acquire.gpu.global.u32 %r1, [%buffer]; setp.ne.u32 %p0, %r1, %r15; @%p0 bra spin;
            ready: {barrier} @%p2 ld.global.u32 %r2, [%buffer+4]; @%p2 st.global.u32 [%buffer+4], %r2; bar.sync 0;
            add.u32 %r3, %r15, 1; @!%p1 st.release.gpu.global.u32 [%buffer], %r3;"
        );
        race_between_blocks(4, 64, &body)
    };
    assert!(chain("bar.sync 0;").is_none());
    assert!(chain("").is_some());
}

#[test]
fn a_clusters_barriers_order_its_blocks() {
    let run = Run { cluster: 2, ..Run::of(1) };
    let set_up = "mov.u32 %r1, %cluster_ctarank; setp.eq.u32 %p3, %r1, 0; mbarrier.init.shared.b64 [%s], 1;
        barrier.cluster.arrive; barrier.cluster.wait; mapa.shared::cluster.u32 %r3, %s, 1;";
    let arrive = "@%p3 mbarrier.arrive.release.cluster.shared::cluster.b64 _, [%r3];";
    let send = "@%p3 st.async.shared::cluster.mbarrier::complete_tx::bytes.u32 [%r3+8], %t, [%r3];
        @!%p3 mbarrier.arrive.expect_tx.shared.b64 _, [%s], 4;";
    let wait = "@%p3 exit; spin: mbarrier.try_wait.parity.shared.b64 %p0, [%s], 0; @!%p0 bra spin;";
    for (release, acquire) in
        [("barrier.cluster.arrive;", "barrier.cluster.wait;"), (arrive, wait), (send, wait)]
    {
        let races = |body: String| race(run.launch(&format!("{set_up} {body}"))).is_some();
        assert!(!races(format!("@%p3 {WRITE} {release} {acquire} @!%p3 {READ}")), "{release}");
        assert!(races(format!("{release} @%p3 {WRITE} {acquire} @!%p3 {READ}")), "{release}");
    }
}

#[test]
fn a_dependent_launch_races_only_for_the_same_bytes() -> Result<(), Error> {
    for (ahead, early, races) in [
        (WRITE, READ, true),
        (READ, WRITE, true),
        (WRITE, WRITE, true),
        (READ, READ, false),
        (WRITE, "ld.global.u8 %r0, [%buffer+4];", false),
        (READ, "st.global.u8 [%buffer+4], 1;", false),
    ] {
        let bench = Bench::new();
        bench.on(0, ahead)?;
        let report = race(bench.dependent(&format!("{early} {WAIT} {WRITE}")));
        assert_eq!(report.is_some(), races, "{ahead} then {early}");
    }
    Ok(())
}

/// The first launch writes, and the last reads: before its wait, or after.
#[test]
fn overlap_reaches_back_past_launches_that_do_not_wait_first() -> Result<(), Error> {
    let (keeps_rule, triggers_first) = (&*format!("{WAIT} {TRIGGER}"), &*format!("{TRIGGER} {WAIT}"));
    let one_block_waits = &*format!("@%p3 {WAIT} {TRIGGER}");
    let one_warp_waits = &*format!("setp.lt.u32 %p0, %t, 32; @%p0 {WAIT} {TRIGGER}");
    let cases: [(&[&str], _); 9] = [
        (&[], [true, false]),
        (&[keeps_rule], [false, false]),
        (&[WAIT], [false, false]),
        (&[one_block_waits], [false, false]),
        (&[one_warp_waits], [true, false]),
        (&[triggers_first], [true, false]),
        (&[triggers_first, triggers_first], [true, false]),
        (&[triggers_first, keeps_rule], [false, false]),
        (&[""], [true, true]),
    ];
    for (between, races) in cases {
        for (last, races) in [format!("{READ} {WAIT}"), format!("{WAIT} {READ}")].iter().zip(races) {
            let bench = Bench::new();
            bench.on(0, WRITE)?;
            for body in between {
                bench.enqueue(body, |launch| {
                    (launch.dependent, launch.grid[0], launch.block[0]) = (true, 2, 64)
                })?;
            }
            assert_eq!(race(bench.dependent(last)).is_some(), races, "{between:?} then {last}");
        }
    }
    Ok(())
}

#[test]
fn nothing_overlaps_across_other_work_or_a_wait() -> Result<(), Error> {
    let separators: [fn(&Bench); 4] = [
        |bench| drop(bench.on(0, "").unwrap()),
        |bench| bench.chip.enqueue_fill(0, bench.buffer + 64, 1, 0).unwrap(),
        |bench| bench.chip.wait(0, &bench.chip.record(0)),
        |bench| bench.chip.synchronize(&bench.chip.record(0)),
    ];
    for separate in separators {
        let bench = Bench::new();
        bench.on(0, WRITE)?;
        separate(&bench);
        bench.dependent(READ)?;
    }
    Ok(())
}

#[test]
fn only_events_and_the_host_order_streams() -> Result<(), Error> {
    type Between = fn(&Chip, &ferrofuse_sim::Event);
    let cases: [(Between, bool); 7] = [
        (|_, _| {}, true),
        (|chip, too_early| chip.wait(2, too_early), true),
        (|chip, _| chip.wait(3, &chip.record(1)), true),
        (|chip, _| chip.synchronize(&chip.record(3)), true),
        (|chip, _| chip.wait(2, &chip.record(1)), false),
        (|chip, _| chip.synchronize(&chip.record(1)), false),
        (
            |chip, _| [(3, 1), (2, 3)].into_iter().for_each(|(to, from)| chip.wait(to, &chip.record(from))),
            false,
        ),
    ];
    for (index, (between, races)) in cases.into_iter().enumerate() {
        for (first, second) in [(WRITE, READ), (READ, WRITE)] {
            let bench = Bench::new();
            let too_early = bench.chip.record(1);
            bench.on(1, first)?;
            between(&bench.chip, &too_early);
            assert_eq!(race(bench.on(2, second)).is_some(), races, "case {index}: {first} then {second}");
        }
    }
    Ok(())
}

#[test]
fn copies_fills_and_frees_race_too() -> Result<(), Error> {
    let bench @ Bench { chip, buffer } = &Bench::new();
    bench.on(1, READ)?;
    chip.enqueue_read(2, *buffer, &mut [0; 4])?;
    chip.enqueue_fill(2, buffer + 4, 8, 0)?;
    assert!(race(chip.enqueue_write(2, buffer + 3, &[0])).is_some());
    assert!(matches!(chip.enqueue_read(1, buffer + 11, &mut [0]), Err(Error::Race(_))));
    assert!(race(chip.free_unused(*buffer)).is_some_and(|report| report.message.contains("a free")));
    assert_eq!(chip.allocated_bytes(), 0);
    Ok(())
}

#[test]
fn calls_that_block_need_no_events() -> Result<(), Error> {
    let Bench { chip, buffer } = Bench::new();
    let (module, parameters) = (Module::parse(&kernel(WRITE))?, buffer.to_le_bytes());
    let mut launch = Launch::new([1; 3], [1; 3], &parameters);
    for stream in [1, 2, 1] {
        launch.stream = stream;
        chip.launch(&module, &launch)?;
    }
    chip.enqueue_fill(3, buffer, 4, 0)?;
    chip.read(buffer, &mut [0; 4])?;
    chip.free_unused(buffer)
}
