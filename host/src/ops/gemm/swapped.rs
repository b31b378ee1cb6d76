//! The 16-bit kernel with swapped operands: when it can be used, how its tiles divide the rows, and what they cost.

use ferrofuse_gpu::abi::gemm::WgmmaTile;

use super::problem::Problem;
use crate::ops::cost::{L2_RATE, Load};
use crate::ops::tuning;

impl Problem {
    /// The swapped kernel has one epilogue, which stores pairs of the operands' type.
    pub(super) fn may_swap(&self) -> bool {
        let c = self.c.to_abi(self.c_dtype);
        let stores_pairs = self.c_dtype == self.a.dtype() && c.alignment() >= 4 && self.n.is_multiple_of(2);
        stores_pairs && c.row_stride < 1 << 32 && self.groups.is_none() && !self.batch_invariant
    }
}

/// The most CTAs of a launch whose tallest tiles have `rows` of `m` rows. A wave holds whole columns of tiles.
pub(super) fn most_ctas(m: u32, rows: u32, sm_count: u32) -> u32 {
    sm_count - sm_count % m.div_ceil(rows)
}

/// Each height that the tallest tiles can have, for `m` rows and `column_tiles` in the whole batch, with its cost.
pub(super) fn heights(
    tile: WgmmaTile,
    m: u32,
    column_tiles: f32,
    sm_count: u32,
) -> impl Iterator<Item = (u32, Load)> {
    let weights = 2 * tile.columns;
    (WgmmaTile::LEAST_SWAPPED_ROWS + 16..=tile.rows).step_by(16).filter_map(move |rows| {
        let (fragments, row_tiles) = (m.div_ceil(16), m.div_ceil(rows));
        // The schedule then has one band, so that the tiles of a column are consecutive.
        let is_one_band = row_tiles <= sm_count.min((sm_count * weights / rows).isqrt())
            && tuning::number("band").is_none();
        if !(rows <= m
            && is_one_band
            && 16 * fragments.div_ceil(row_tiles) == rows
            && tuning::allows("rows", rows))
        {
            return None;
        }
        let waves = |ctas: u32| (row_tiles as f32 * column_tiles / ctas as f32).ceil();
        let count = waves(most_ctas(m, rows, sm_count));
        // A CTA takes the row tiles in rotation, so its rows are within a fragment of the mean.
        let mean_rows = 16.0 * (count * fragments as f32 / row_tiles as f32).ceil() / count;
        let (tensor, loads) = (mean_rows * weights as f32 / 32.0, 128.0 * (weights + rows) as f32 / L2_RATE);
        let epilogue = mean_rows * weights as f32 / 12.0 + 400.0;
        let load = Load::per_step(1, tensor.max(loads) + 0.29 * loads, 300.0, tile.stages() - 1, epilogue);
        (count == waves(sm_count)).then_some((rows, Load { once: epilogue, ..load }))
    })
}
