//! The faults that are planted in Blackwell's kernels.

use ferrofuse_sim::Fault::{AccumulatorInFlight, Deadlock, MissingFence, Race, TensorMemory};

use super::Subject::{self, ScaledMma, Tcgen05, Tcgen05OneTile, Tcgen05RowScales};
use super::{Planted, edited};

pub const SUBJECTS: [Subject; 4] = [Tcgen05, Tcgen05RowScales, Tcgen05OneTile, ScaledMma];

pub fn faults() -> Vec<Planted> {
    const COMMIT: &str = r"tcgen05\.commit\S+ (\[[^\]]+\]);";
    /// It arrives at once, where a commit waits for the MMAs.
    const ARRIVE: &str = "mbarrier.arrive.shared::cta.b64 _, $1;";
    const HOLD: &str = r"cp\.async\.mbarrier\.arrive[^;]+;";
    const NOTHING: &str = "nanosleep.u32 0;";
    vec![
        edited(
            "tcgen05_read_before_commit",
            Tcgen05OneTile,
            COMMIT,
            ARRIVE,
            AccumulatorInFlight,
            &["tcgen05.ld", "tcgen05.mma"],
        ),
        edited(
            "tcgen05_stage_overwritten",
            Tcgen05,
            COMMIT,
            ARRIVE,
            Race,
            &["cp.async.bulk.tensor", "tcgen05.mma"],
        ),
        edited(
            "tcgen05_scales_overwritten",
            Tcgen05RowScales,
            COMMIT,
            ARRIVE,
            Race,
            &["cp.async.ca", "tcgen05.cp"],
        ),
        edited("tcgen05_no_commit", Tcgen05OneTile, COMMIT, NOTHING, Deadlock, &["mbarrier.try_wait"]),
        edited(
            "tcgen05_no_wait_for_loads",
            Tcgen05,
            r"tcgen05\.wait::ld[^;]+;",
            NOTHING,
            Race,
            &["tcgen05.mma", "tcgen05.ld"],
        ),
        edited(
            "tcgen05_next_warps_lanes",
            Tcgen05OneTile,
            r"(tcgen05\.ld[^\[]+\[[^\]]+)\]",
            "$1+0x200000]",
            TensorMemory,
            &["tcgen05.ld"],
        ),
        edited(
            "tcgen05_too_few_columns",
            Tcgen05OneTile,
            r"(tcgen05\.alloc[^,]+), [^;]+;",
            "$1, 256;",
            TensorMemory,
            &["tcgen05.cp"],
        ),
        edited(
            "tcgen05_not_freed",
            Tcgen05OneTile,
            r"tcgen05\.dealloc[^;]+;",
            NOTHING,
            TensorMemory,
            &["tcgen05.alloc"],
        ),
        edited(
            "tcgen05_no_proxy_fence",
            Tcgen05RowScales,
            r"fence\.proxy\.async[^;]*;",
            NOTHING,
            MissingFence,
            &["tcgen05.cp", "cp.async.ca"],
        ),
        edited(
            "tcgen05_scales_not_awaited",
            Tcgen05RowScales,
            HOLD,
            NOTHING,
            Race,
            &["tcgen05.cp", "cp.async.ca"],
        ),
        edited(
            "scaled_mma_scales_not_awaited",
            ScaledMma,
            HOLD,
            NOTHING,
            Race,
            &["ld.shared", "cp.async.ca"],
        ),
    ]
}
