//! Faults planted in the PTX of the real kernels are each caught, with the right report.
//!
//! An edit finds its place by a pattern, and applies to whatever kernels the planner chooses, so tuning a
//! kernel does not disturb it. One that finds no place fails.

mod blackwell;

use anyhow::{Context, Result, bail, ensure};
use ferrofuse::DType::{Bf16, Nvfp4};
use ferrofuse::{Arch, Device, SimulatedCard, SimulatorOptions, testing};
use ferrofuse_sim::Fault::{
    self, AccumulatorInFlight, Deadlock, Divergence, EarlyExit, Misaligned, MissingFence, OutOfBounds, Race,
    Uninitialized,
};
use ferrofuse_sim::Report;
use ferrofuse_tests::attention::{AttentionCase, Keys};
use ferrofuse_tests::dual_gemm::GemmCase;
use ferrofuse_tests::{Case, Outcome, Suite, Target, name};
use regex_lite::{Captures, Regex};

/// `None` is the schedule that completes all as late as it can.
const SCHEDULES: [Option<u64>; 3] = [None, Some(1), Some(2)];

pub fn register(suite: &mut Suite) {
    for fault in faults().into_iter().chain(blackwell::faults()) {
        suite.once(&format!("{}::{}", name!(caught), fault.name), move || fault.is_caught());
    }
    use Subject::{Attention, Cluster, Gemm, GemmOnMma, ManyBlocks, OneTile, SplitAttention, WorkList};
    let subjects = [Gemm, OneTile, ManyBlocks, WorkList, GemmOnMma, Attention, SplitAttention, Cluster];
    for subject in subjects.into_iter().chain(blackwell::SUBJECTS) {
        suite.once(&format!("{}::{subject:?}", name!(unedited)), move || {
            SCHEDULES.into_iter().try_for_each(|seed| subject.run(seed, &str::to_owned))
        });
    }
}

/// A problem to run. The chip has one SM, so that rings wrap and CTAs take several tiles.
#[derive(Clone, Copy, Debug)]
enum Subject {
    Gemm,
    OneTile,
    GemmOnMma,
    /// With unused slots after the keys.
    Attention,
    SplitAttention,
    /// Attention that is split within a cluster, on a chip that has room for one.
    Cluster,
    /// A GEMM on several SMs.
    ManyBlocks,
    /// Attention on several SMs, whose CTAs draw tickets for the tiles of a ragged batch.
    WorkList,
    /// An NVFP4 GEMM on sm_100a, whose blocked scales come by TMA.
    Tcgen05,
    /// The same with row-major scales, which lanes copy. Its tile is the narrow one.
    Tcgen05RowScales,
    /// The same with one tile and one K tile.
    Tcgen05OneTile,
    /// An NVFP4 GEMM on sm_120a.
    ScaledMma,
}

impl Subject {
    fn run(self, seed: Option<u64>, edit: &dyn Fn(&str) -> String) -> Outcome {
        let (card, arch) = match self {
            Self::GemmOnMma => (SimulatedCard::Sm90, Arch::Sm80),
            Self::Tcgen05 | Self::Tcgen05RowScales | Self::Tcgen05OneTile => {
                (SimulatedCard::Sm100, Arch::Sm100a)
            }
            Self::ScaledMma => (SimulatedCard::Sm120, Arch::Sm120a),
            _ => (SimulatedCard::Sm90, Arch::Sm90a),
        };
        let sms = if let Self::Cluster | Self::ManyBlocks | Self::WorkList = self { 4 } else { 1 };
        let options = seed.into_iter().fold(SimulatorOptions::new().sm_count(sms), SimulatorOptions::seed);
        let device = Device::simulator(options.card(card)).with_arch(arch)?;
        let target = Target { device, arch, card: Some(card) };
        let gemm = |sizes| run_edited(&GemmCase::new((Bf16, Bf16, Bf16), sizes), &target, edit);
        let attention = |case| run_edited(&case, &target, edit);
        let fp4 = |blocked, sizes| {
            run_edited(&GemmCase { blocked, ..GemmCase::new((Nvfp4, Nvfp4, Bf16), sizes) }, &target, edit)
        };
        match self {
            Self::Tcgen05 => fp4(true, [128, 256, 1280]),
            Self::Tcgen05RowScales | Self::ScaledMma => fp4(false, [128, 64, 1792]),
            Self::Tcgen05OneTile => fp4(true, [128, 128, 256]),
            Self::Gemm => gemm([128, 256, 512]),
            Self::ManyBlocks => gemm([256, 256, 64]),
            Self::WorkList => attention(AttentionCase {
                heads: (4, 4),
                splits: Some(1),
                ..AttentionCase::new(&[(200, 200), (70, 70), (130, 130)])
            }),
            Self::OneTile => gemm([128, 32, 64]),
            Self::GemmOnMma => gemm([64, 128, 512]),
            Self::Attention => attention(AttentionCase {
                d: 128,
                spare: (0, 3),
                splits: Some(1),
                ..AttentionCase::new(&[(256, 500)]).with_keys(Keys::Cache)
            }),
            Self::SplitAttention => {
                attention(AttentionCase { splits: Some(9), ..AttentionCase::new(&[(1, 600)]) })
            }
            Self::Cluster => {
                attention(AttentionCase { splits: Some(2), heads: (4, 1), ..AttentionCase::new(&[(1, 600)]) })
            }
        }
    }
}

fn run_edited(case: &impl Case, target: &Target, edit: &dyn Fn(&str) -> String) -> Outcome {
    for kernel in case.plan(&target.device)?.kernels() {
        testing::replace_ptx(&target.device, kernel, &edit(kernel.ptx()))?;
    }
    case.check(target).map(drop)
}

struct Planted {
    name: &'static str,
    subject: Subject,
    pattern: &'static str,
    replacement: &'static str,
    /// If not empty, only the matches that come last before this text are replaced.
    before: &'static str,
    fault: Fault,
    /// The starts of the opcodes that the report must name.
    blamed: &'static [&'static str],
}

/// The fault of replacing every match of `pattern`.
fn edited(
    name: &'static str,
    subject: Subject,
    pattern: &'static str,
    replacement: &'static str,
    fault: Fault,
    blamed: &'static [&'static str],
) -> Planted {
    Planted { name, subject, pattern, replacement, before: "", fault, blamed }
}

fn faults() -> Vec<Planted> {
    use Subject::{Attention, Cluster, Gemm, GemmOnMma, ManyBlocks, OneTile, SplitAttention, WorkList};
    const TRY_WAIT: &str = r"(mbarrier\.try_wait\.parity\S+ (\S+), \[[^\]]+\]), ([^;]+);";
    const TMA: &str = "cp.async.bulk.tensor";
    const WGMMA: &str = "wgmma.mma_async";
    // Something harmless takes the place of an instruction, in case it has a guard.
    let removed = |name, subject, pattern, fault, blamed| {
        edited(name, subject, pattern, "nanosleep.u32 0;", fault, blamed)
    };
    vec![
        removed("no_barrier_after_mbarrier_init", Gemm, r"bar\.sync\s+0;", Race, &["mbarrier.init"]),
        removed("no_barrier_between_stages", GemmOnMma, r"bar\.sync\s+0;", Race, &["ldmatrix", "cp.async"]),
        removed(
            "no_wait_for_copies",
            GemmOnMma,
            r"cp\.async\.wait_group \d+;",
            Race,
            &["ldmatrix", "cp.async"],
        ),
        removed("stage_freed_under_wgmma", Gemm, r"wgmma\.wait_group\S+ [12];", Race, &[TMA, WGMMA]),
        removed("accumulator_read_early", Attention, r"wgmma\.wait_group\S+ \d;", AccumulatorInFlight, &[]),
        removed("no_wgmma_fence", Gemm, r"wgmma\.fence\S+;", MissingFence, &[WGMMA]),
        removed("no_fence_before_store", Gemm, r"fence\.proxy\.async\S*;", MissingFence, &[TMA, "stmatrix"]),
        removed(
            "no_fence_after_clearing",
            Attention,
            r"fence\.proxy\.async\S*;",
            MissingFence,
            &[WGMMA, "st."],
        ),
        removed(
            "output_reused_under_store",
            Gemm,
            r"cp\.async\.bulk\.wait_group[^;]+;",
            Race,
            &["stmatrix", TMA],
        ),
        removed("exit_under_store", OneTile, r"cp\.async\.bulk\.wait_group[^;]+;", EarlyExit, &[TMA]),
        removed(
            "stage_never_freed",
            Gemm,
            r"mbarrier\.arrive\.shared[^;]+;",
            Deadlock,
            &["mbarrier.try_wait"],
        ),
        removed("ping_pong_never_passed", Attention, r"bar\.arrive[^;]+;", Deadlock, &["bar.sync"]),
        removed(
            "registers_never_given_up",
            Attention,
            r"setmaxnreg\.dec[^;]+;",
            Deadlock,
            &["setmaxnreg.inc"],
        ),
        removed("combine_overlaps_its_splits", SplitAttention, r"griddepcontrol\.wait;", Race, &["ld."]),
        edited("blocks_store_one_tile", ManyBlocks, r"%ctaid\.x", "0", Race, &[TMA]),
        edited("blocks_write_one_tile", GemmOnMma, r"%ctaid\.x", "0", Race, &["st.global"]),
        edited(
            "tickets_not_atomic",
            WorkList,
            r"(@\w+) atom\.global\.add\.u32 (\S+), (\[[^\]]+\]), ([^;]+);",
            "{ .reg .b32 next; $1 ld.global.u32 $2, $3; add.u32 next, $2, $4; $1 st.global.u32 $3, next; }",
            Race,
            &["ld.global", "st.global"],
        ),
        edited("no_wait_for_splits", Cluster, TRY_WAIT, "setp.eq.u32 $2, 0, 0;", Race, &["st.async"]),
        edited(
            "partial_result_too_far",
            Cluster,
            r"(st\.async\S+ \[[^\]]+)",
            "$1+262144",
            OutOfBounds,
            &["st.async"],
        ),
        edited(
            "prefetch_too_long",
            Cluster,
            r"(cp\.async\.bulk\.prefetch\S+ \[[^\]]+\]), [^;]+;",
            "$1, 1000000;",
            OutOfBounds,
            &["cp.async.bulk.prefetch"],
        ),
        Planted {
            before: "wgmma.fence",
            ..edited("no_wait_for_load", OneTile, TRY_WAIT, "setp.eq.u32 $2, 0, 0;", Race, &[WGMMA, TMA])
        },
        Planted {
            before: "mbarrier.arrive.expect_tx",
            ..edited(
                "producer_phase_flipped",
                Gemm,
                TRY_WAIT,
                "{ .reg .b32 flipped; xor.b32 flipped, $3, 1; $1, flipped; }",
                Deadlock,
                &["mbarrier.try_wait"],
            )
        },
        edited(
            "wait_by_one_warp",
            Gemm,
            r"(wgmma\.wait_group\S+ 0;)",
            "{ .reg .pred odd; .reg .b32 t; mov.u32 t, %tid.x; and.b32 t, t, 96; setp.eq.u32 odd, t, 32; @odd $1 } $1",
            Divergence,
            &["wgmma.wait_group"],
        ),
        edited(
            "too_many_bytes_expected",
            Gemm,
            r"(mbarrier\.arrive\.expect_tx\S+ _, \[[^\]]+\]), [^;]+;",
            "$1, 1000000;",
            Deadlock,
            &["mbarrier.try_wait"],
        ),
        edited(
            "accumulator_left_unset",
            Gemm,
            r"(wgmma\.mma_async\S+ \{(%\w+),[^;]+), \w+, (1, 1, \d, \d;)",
            "{ .reg .b32 unset; mov.b32 $2, unset; $1, 1, $3 }",
            Uninitialized,
            &[TMA],
        ),
        edited(
            "mma_accumulator_left_unset",
            GemmOnMma,
            r"(mma\.sync[^;]+, \{)%\w+([^{;]+;)",
            "{ .reg .b32 unset; ${1}unset$2 }",
            Uninitialized,
            &["st.global", "mma.sync"],
        ),
        edited(
            "shared_offset_too_large",
            Gemm,
            r"(stmatrix\S+ \[[^\]]+)",
            "$1+262144",
            OutOfBounds,
            &["stmatrix"],
        ),
        edited(
            "global_offset_too_large",
            GemmOnMma,
            r"(st\.global\S+\s+\[[^\]]+)",
            "$1+4294967296",
            OutOfBounds,
            &["st."],
        ),
        edited("row_misaligned", GemmOnMma, r"(ldmatrix[^\]]+)", "$1+8", Misaligned, &["ldmatrix"]),
        edited(
            "half_a_warp_loads_a_matrix",
            GemmOnMma,
            r"ldmatrix[^;]+;",
            "{ .reg .pred low; setp.lt.u32 low, %laneid, 16; @low $0 }",
            Divergence,
            &["ldmatrix"],
        ),
    ]
}

impl Planted {
    fn apply(&self, pattern: &Regex, ptx: &str) -> String {
        let replace = |found: &Captures<'_>| {
            let rest = &ptx[found.get(0).map_or(0, |whole| whole.end())..];
            let mut text = String::new();
            let is_chosen = rest.find(self.before).is_some_and(|anchor| !pattern.is_match(&rest[..anchor]));
            found.expand(if is_chosen { self.replacement } else { "$0" }, &mut text);
            text
        };
        pattern.replace_all(ptx, replace).into_owned()
    }

    fn report(&self, seed: Option<u64>) -> Result<Report> {
        let pattern = Regex::new(self.pattern)?;
        let Err(error) = self.subject.run(seed, &|ptx| self.apply(&pattern, ptx)) else {
            bail!("nothing went wrong; is there still a place for `{}`?", self.pattern);
        };
        match error.downcast_ref().and_then(testing::simulator_error) {
            Some(ferrofuse_sim::Error::Fault(report)) => Ok((**report).clone()),
            _ => Err(error.context("the simulator found no fault")),
        }
    }

    /// A fault may have other effects first under a random schedule, but each must be caught, and again alike.
    fn is_caught(&self) -> Outcome {
        let report = self.report(None)?;
        ensure!(report.fault == self.fault, "expected {:?}, not {report}", self.fault);
        let places = || report.related.iter().map(|(_, place)| place).chain([&report.location]);
        for opcode in self.blamed {
            ensure!(
                places().any(|place| place.instruction.starts_with(opcode)),
                "`{opcode}` is not in: {report}"
            );
        }
        let in_rust = report.location.source.as_ref().is_some_and(|(file, _)| file.ends_with(".rs"));
        ensure!(in_rust, "there is no Rust line in: {report}");

        let seeded = || self.report(SCHEDULES[1]).map(|report| report.to_string()).context("with a seed");
        let (first, second) = (seeded()?, seeded()?);
        ensure!(first == second, "one seed gave two reports:\n{first}\n{second}");
        Ok(())
    }
}
