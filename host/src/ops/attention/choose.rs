//! Chooses a kernel and a number of splits for sequences of one length, by the cost model.

use std::cell::RefCell;

use ferrofuse_gpu::abi::attention::{
    MlaTile, MmaParams, MmaTile, NO_CHUNKS, UNBOUNDED, WgmmaParams, WgmmaTile, Window,
};

use super::mma_tiles::Needs;
use super::problem::{Keys, Problem};
use super::tma_tiles;
use crate::ops::cost::{self, Cheapest, Load};
use crate::ops::memo::Memo;
use crate::ops::tuning;
use crate::runtime::device::DeviceFacts;
use crate::runtime::kernel::TypedKernel;
use crate::{Arch, Kernel, Result};

/// The most splits that the planner cuts a sequence into.
pub(super) const MOST_SPLITS: u32 = 128;

/// Longer caches are planned as if they were this long, so the workspace stops changing there.
const LONGEST_CACHE: u32 = 1 << 17;

/// Up to this many rows for a key head, packing them into a tile for wgmma would leave too much of it empty.
const DECODE_ROWS: u32 = 16;

/// An attention kernel, with its tile.
#[derive(Clone, Copy)]
pub(super) enum MainLoop {
    Wgmma(TypedKernel<WgmmaParams>, WgmmaTile),
    Mla(TypedKernel<WgmmaParams>, MlaTile),
    Mma(TypedKernel<MmaParams>, MmaTile),
}

impl MainLoop {
    pub fn kernel(self) -> &'static Kernel {
        match self {
            Self::Wgmma(kernel, _) | Self::Mla(kernel, _) => kernel.untyped(),
            Self::Mma(kernel, _) => kernel.untyped(),
        }
    }
}

/// A kernel, with what the planner needs to know of it.
#[derive(Clone, Copy)]
pub(super) struct Choice {
    pub main_loop: MainLoop,
    pub rows: u32,
    pub keys: u32,
    /// Two if the rows of a tile are divided between the CTAs of a cluster, which multicast its keys.
    pub ctas_per_tile: u32,
    /// Query heads that share the rows of a tile.
    pub packing: u32,
    pub persistent: bool,
    /// Whether two CTAs can share their loads of K and V, as a cluster with multicast.
    pub may_multicast: bool,
    /// Whether the splits are the CTAs of a cluster, which combine their partial results without another launch.
    pub splits_in_cluster: bool,
    /// Each step of its loop is a key tile.
    pub load: Load,
}

/// Sequences that are all alike.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Batch {
    pub sequences: u32,
    pub q_len: u32,
    pub k_len: u32,
}

/// All that the choice depends on.
#[derive(Clone, Copy, PartialEq)]
struct Shape {
    batch: Batch,
    needs: Needs,
    q_heads: u32,
    kv_heads: u32,
    window: Window,
    paged: bool,
    suits_tma: bool,
    /// If forced.
    splits: Option<u32>,
    device: DeviceFacts,
}

/// The variants that can serve a call: those of each main loop that pad its head size least.
pub(super) fn variants(needs: Needs, arch: Arch) -> impl Iterator<Item = MainLoop> {
    needs.tma_variants(arch).chain(needs.mma_tiles(arch).map(|(kernel, tile)| MainLoop::Mma(kernel, tile)))
}

impl Problem {
    pub(super) fn group(&self) -> u32 {
        self.q_heads / self.kv_heads
    }

    pub(super) fn window(&self) -> Window {
        let side = |side: Option<u32>| side.map_or(UNBOUNDED, |side| side.min(UNBOUNDED));
        Window::new(side(self.window_left), side(self.window_right), self.chunk.unwrap_or(NO_CHUNKS))
    }

    /// Whether the kernels that use TMA can serve the call. TMA copies 8 rows at least, and cannot describe an empty
    /// tensor. Nor can it leave out the single keys that a tree hides.
    fn suits_tma(&self) -> bool {
        let strides = [self.q, self.k, self.v]
            .map(|heads| heads.batch_stride.max(heads.token_stride).max(heads.head_stride));
        let pages_suit = match self.keys {
            Keys::Paged { pages, .. } => pages.count > 0 && pages.size.is_multiple_of(8),
            _ => true,
        };
        let has_tree = self.extensions.is_some_and(|extensions| extensions.tree.address != 0);
        !has_tree && self.max_kv_len > 0 && pages_suit && strides.iter().all(|&stride| stride < 1 << 39)
    }

    /// The cheapest kernel for `batch`, with its splits: `splits` if given.
    pub(super) fn choose(
        &self,
        device: &DeviceFacts,
        batch: Batch,
        splits: Option<u32>,
    ) -> Result<(Choice, u32)> {
        thread_local!(static CHOSEN: RefCell<Memo<Shape, (Choice, u32)>> = const { Memo::new() });
        let shape = Shape {
            batch: Batch { k_len: batch.k_len.min(batch.q_len + LONGEST_CACHE), ..batch },
            needs: self.needs(),
            q_heads: self.q_heads,
            kv_heads: self.kv_heads,
            window: self.window(),
            paged: matches!(self.keys, Keys::Paged { .. }),
            suits_tma: self.suits_tma(),
            splits,
            device: *device,
        };
        Memo::recall(&CHOSEN, shape, Shape::cheapest)
    }
}

impl Shape {
    fn cheapest(&self) -> Result<(Choice, u32)> {
        let (mut best, group) = (Cheapest::new(), self.q_heads / self.kv_heads);
        // The tall tiles without TMA are built for the older GPUs alone.
        let arch = if self.suits_tma || self.batch.q_len <= 64 { self.device.arch } else { Arch::Sm80 };
        let allowed = || variants(self.needs, arch).filter(|it| tuning::allows_kernel(it.kernel()));
        let has_mla = self.suits_tma && allowed().any(|it| matches!(it, MainLoop::Mla(..)));
        for main_loop in allowed() {
            let mut offer = |choice: Choice| {
                if choice.load.resident > 0 {
                    self.price(choice, &mut best);
                }
            };
            match main_loop {
                // In MLA's tiles for `mma.sync`, several warps each compute all the scores.
                MainLoop::Mma(..) if has_mla => {}
                MainLoop::Mma(kernel, tile) => offer(self.mma(kernel, tile)),
                _ if !self.suits_tma => {}
                // The rows of an extended tile must have one key head's scales.
                MainLoop::Wgmma(kernel, tile) if tile.is_extended => {
                    if self.batch.q_len.saturating_mul(group) > DECODE_ROWS {
                        offer(tma_tiles::wgmma(kernel, tile, group));
                    }
                }
                MainLoop::Wgmma(kernel, tile) => {
                    let has_rows = self.batch.q_len.saturating_mul(group) > DECODE_ROWS;
                    let packs = group > 1 && tuning::number("pack").map_or(has_rows, |pack| pack == 1);
                    if !packs || tuning::allows("pack", 0) {
                        offer(tma_tiles::wgmma(kernel, tile, 1));
                    }
                    if packs {
                        offer(tma_tiles::wgmma(kernel, tile, group));
                    }
                }
                MainLoop::Mla(kernel, tile) => {
                    offer(tma_tiles::mla(kernel, tile, group, 1));
                    if cost::clusters_fill(&self.device, 2) && tuning::allows("pair", 1) {
                        offer(tma_tiles::mla(kernel, tile, group, 2));
                    }
                }
            }
        }
        best.take()
    }

    fn mma(&self, kernel: TypedKernel<MmaParams>, tile: MmaTile) -> Choice {
        let load = self.needs.mma_load(&self.device, tile, self.paged);
        Choice {
            main_loop: MainLoop::Mma(kernel, tile),
            rows: tile.rows,
            keys: tile.keys,
            ctas_per_tile: 1,
            packing: self.q_heads / self.kv_heads,
            persistent: false,
            may_multicast: false,
            splits_in_cluster: kernel.arch() == Arch::Sm90a && tile.may_split_in_cluster(),
            load,
        }
    }

    fn price(&self, choice: Choice, best: &mut Cheapest<(Choice, u32)>) {
        let (device, batch, forced) = (&self.device, self.batch, self.splits);
        let (window, sequences) = (self.window, batch.sequences as f32);
        let tiles = (u64::from(batch.q_len) * u64::from(choice.packing)).div_ceil(choice.rows.into()) as f32;
        let all_tiles =
            tiles * sequences * (self.q_heads / choice.packing) as f32 * choice.ctas_per_tile as f32;
        // The key tiles that the first, the middle and the last query tile see.
        let tokens = choice.rows.div_ceil(choice.packing).min(batch.q_len);
        let seen = |first: u32| {
            let keys = |token: u32| window.keys(token, batch.q_len, batch.k_len);
            keys(first + tokens - 1).end.saturating_sub(keys(first).start).div_ceil(choice.keys).max(1) as f32
        };
        let [first, middle, last] = [0, (batch.q_len - tokens) / 2, batch.q_len - tokens].map(seen);
        let (mean, longest) = ((first + 2.0 * middle + last) / 4.0, middle.max(last).max(first));
        let row_bytes = 4.0 * self.needs.v_head_dim as f32;
        let rows = sequences * batch.q_len as f32 * self.q_heads as f32;
        let keys = sequences * self.kv_heads as f32 * window.span(batch.q_len, batch.k_len) as f32;
        // Where `mma.sync` competes with wgmma, a second and a third query tile's reads of the same keys are not free.
        let competes = matches!(choice.main_loop, MainLoop::Mma(..)) && device.arch == Arch::Sm90a;
        let keys = if competes { keys * (0.6 + 0.4 * tiles.min(3.0)) } else { keys };
        let bytes = rows * (2 * (self.needs.head_dim + self.needs.v_head_dim)) as f32
            + keys * self.needs.key_bytes() as f32;

        let slots = (device.sm_count * choice.load.resident) as f32;
        let filling =
            |waves: f32| ((waves * slots / all_tiles) as u32).min(longest as u32).clamp(1, MOST_SPLITS);
        let largest_cluster = cost::cluster_blocks(device, choice.load.resident, all_tiles);
        let spread_out = cost::cluster_blocks(device, 1, all_tiles).min(longest as u32);
        let by_waves = [0.0, 0.25, 0.5, 1.0, 2.0, 3.0].map(filling);
        let mut previous = 0;
        for splits in by_waves.into_iter().chain([spread_out]).map(|it| forced.unwrap_or(it)) {
            if std::mem::replace(&mut previous, splits) == splits {
                continue;
            }
            let count = splits as f32;
            let load =
                Load { tiles: all_tiles * count, steps: (mean / count).max(1.0), bytes, ..choice.load };
            // Tiles of mixed lengths even out the last wave, but none ends before the longest.
            let in_waves = load.cycles(device);
            let cycles = if first < 0.9 * longest {
                let wave = Load { tiles: slots, bytes: bytes * slots / load.tiles, once: 0.0, ..load };
                let spread = wave.cycles(device) * load.tiles / slots + load.once;
                (0.75 * spread + 0.25 * in_waves)
                    .max(longest / count * load.step_alone + load.overhead + load.once)
            } else {
                in_waves
            };
            let fits = (2..=largest_cluster).contains(&splits) && tuning::allows("cluster", 1);
            let choice = Choice { splits_in_cluster: choice.splits_in_cluster && fits, ..choice };
            let combine = if choice.splits_in_cluster {
                cost::EXCHANGE
            } else if splits > 1 {
                cost::LAUNCH + 60.0 * count + cost::memory_cycles(count * rows * row_bytes, device)
            } else {
                0.0
            };
            best.offer(
                cycles
                    + combine
                    + if matches!(choice.main_loop, MainLoop::Mma(..)) { 0.0 } else { cost::TMA_START },
                (choice, splits),
            );
        }
    }
}
