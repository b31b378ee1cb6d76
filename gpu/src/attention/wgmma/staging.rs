//! How an extended kernel loads its keys. One warp copies K and V, and a warp for each then makes its tiles ready for
//! wgmma: it widens the codes of an FP8 cache in place, and clears the rows that are not in use.

use super::Pipeline;
use super::producer::{K_MAP, Tensor, V_MAP, for_each_key_tile};
use crate::attention::extensions::ExtendedTask;
use crate::attention::task::Task;
use crate::attention::tma::{Source, UsedRows};
use crate::ptx::param::ParamAddress;
use crate::ptx::warp::lane_id_here;
use crate::ptx::{shared, tma};
use crate::tile::compiler::rolled;
use crate::tile::{Float16, SharedTile, Team, Warp, e4m3};

/// Copies every task's tiles of K and V. Codes land in the second half of their tile's panels, and `H` is half of `D`.
///
/// # Safety
/// Launched as planned, and `maps` is the address of the parameters. One warp calls it, once the rings are published.
#[inline(always)]
pub unsafe fn copy<
    T: Float16,
    const D: usize,
    const V: usize,
    const R: usize,
    const N: usize,
    const H: usize,
>(
    pipeline: Pipeline<T, D, V, R, N>,
    maps: ParamAddress,
    warp: Warp,
) {
    let p = pipeline.p;
    // SAFETY: this warp alone acquires the stages. Each copy counts on the stage's barrier in `landed`, whose last phase
    // was waited for before the consumers got the stage, and so before they released it.
    unsafe {
        let (mut keys, mut values) = (pipeline.keys.producer(), pipeline.values.producer());
        let (mut landed_keys, mut landed_values) =
            (pipeline.landed[0].producer(), pipeline.landed[1].producer());
        for_each_key_tile(
            pipeline,
            warp,
            #[inline(always)]
            |task: &Task, first_key: u32| {
                let source = Source::locate(p, task, first_key);
                let copy = #[inline(always)]
                |map: usize, to: SharedTile<T, N, D>, full: u32| {
                    let from = (p, maps.generic(map), false);
                    if p.extensions.is_fp8 != 0 {
                        source.copy(from, warp, task, to.columns::<H>(16 * H as u32), full);
                    } else {
                        source.copy(from, warp, task, to, full);
                    }
                };
                copy(K_MAP, *keys.acquire(), landed_keys.acquire_unchecked().full);
                copy(V_MAP, values.acquire().columns::<D>(0), landed_values.acquire_unchecked().full);
            },
        );
    }
}

/// Makes every task's tiles of K, or of V, ready, and hands them to the consumers.
///
/// # Safety
/// Launched as planned. One warp calls it for each tensor, once the rings are published.
#[inline(always)]
pub unsafe fn make_ready<T: Float16, const D: usize, const V: usize, const R: usize, const N: usize>(
    pipeline: Pipeline<T, D, V, R, N>,
    warp: Warp,
    tensor: Tensor,
) {
    let (p, is_v) = (pipeline.p, tensor == Tensor::V);
    // SAFETY: a tile that has landed is in a stage that was acquired, and is this warp's until it marks the stage as full.
    unsafe {
        let (mut keys, mut values) = (pipeline.keys.producer(), pipeline.values.producer());
        let mut landed = if is_v { pipeline.landed[1] } else { pipeline.landed[0] }.consumer(warp);
        for_each_key_tile(
            pipeline,
            warp,
            #[inline(always)]
            |task: &Task, first_key: u32| {
                let (k, v) = (keys.acquire_unchecked(), values.acquire_unchecked());
                let tile = if is_v { v.columns::<D>(0) } else { *k };
                landed.wait();
                if p.extensions.is_fp8 != 0 {
                    widen_in_place(warp, tile);
                }
                if is_v
                    & ((first_key == task.keys.start) | (first_key + pipeline.tile.keys > task.item.k_len))
                {
                    let first_used = ExtendedTask::new(&p.common, &p.extensions, task).keys(0).start;
                    warp.sync();
                    UsedRows::<N>::starting_at(first_used, task, first_key).clear_others(warp, tile);
                }
                tma::fence_proxy_async();
                warp.sync();
                if warp.elect() {
                    if is_v { v.mark_full() } else { k.mark_full() }
                }
            },
        );
    }
}

/// Turns the codes in the second half of a tile's panels into the whole tile's values, 16 rows at a time. A panel of codes
/// fills two panels, neither of which holds codes that are still to be read.
///
/// # Safety
/// The tile is this warp's to read and to write.
#[inline(always)]
unsafe fn widen_in_place<T: Float16, const N: usize, const D: usize>(warp: Warp, tile: SharedTile<T, N, D>) {
    let (lane, code_panels) = (lane_id_here(), SharedTile::<T, N, D>::PANELS / 2);
    // Each half of the warp takes two rows that are four apart, which the swizzle puts in different banks.
    let (row, chunk) =
        (|i: usize| i as u32 / 2 * 8 + i as u32 % 2 * 2 + lane / 8 % 2 * 4 + lane / 16, lane % 8);
    for group in rolled(0..N as u32) {
        // SAFETY: the rows are in the tile. The warp reads their codes before any lane writes there.
        unsafe {
            let rows = tile.rows::<1>(16 * group);
            for panel in 0..code_panels {
                let mut codes = [[[0; 2]; 2]; 4];
                for i in 0..4 {
                    for half in 0..2 {
                        let from =
                            rows.chunk_address(code_panels + panel, row(i), 4 * half as u32 + chunk / 2);
                        codes[i][half] = shared::ld_v2(from + chunk % 2 * 8);
                    }
                }
                warp.sync();
                for i in 0..4 {
                    for half in 0..2 {
                        let [first, second] = codes[i][half];
                        let ([a, b], [c, d]) = (e4m3::widen(T::DTYPE, first), e4m3::widen(T::DTYPE, second));
                        shared::st_v4(
                            rows.chunk_address(2 * panel + half as u32, row(i), chunk),
                            [a, b, c, d],
                        );
                    }
                }
            }
        }
    }
}
