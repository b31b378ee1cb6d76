//! Prepares A for the dequantising main loop: 16-bit, padded with zeros, and in the order of decoded weights.
//!
//! A sum over K may take any order that both operands share. Each lane decodes its own run of a row of weights, so this
//! small matrix is reordered to match, and the large one is read as it is.

use super::format::nvfp4::{decode_scales, decode_values};
use super::format::{deinterleave, interleave};
use crate::abi::Dtype;
use crate::abi::gemm::{ActivationFormat, DequantizingTile, STAGE_K_TILES, StageParams};
use crate::abi::nvfp4::BLOCK as SCALE_GROUP;
use crate::ptx::warp::lane_id;
use crate::ptx::{global, thread};
use crate::tile::compiler::{keep_polarity, rolled};
use crate::tile::{Warp, e4m3, load};

const K_TILE: u32 = DequantizingTile::K_TILE;
const K_TILES: usize = STAGE_K_TILES as usize;

/// The kernel. Each warp takes several K tiles of a row. That makes the CTAs few, and leaves SMs free for the main loop
/// to start on.
///
/// # Safety
/// Launched as planned.
#[inline(always)]
pub unsafe fn run(p: &StageParams) {
    thread::griddep_wait();
    thread::griddep_launch_dependents();
    // SAFETY: a warp's lanes have the same row, and so take the same path.
    let warp = unsafe { Warp::current() };
    let (any_row, within) =
        p.row_warps.split(thread::block_idx_x() * (thread::block_dim_x() / 32) + warp.index());
    if any_row >= p.staged_rows {
        return;
    }
    let ((batch, row), first_k_tile) = (p.m.split(any_row), within * STAGE_K_TILES);
    let (is_padding, index) = (any_row >= p.rows, global::indexed(p.gather, any_row, 4));
    // SAFETY: a gather has an index for each row that is not padding.
    let row = unsafe { global::ld_u32_or(index, (p.gather != 0) & !is_padding, row) };
    let (segment, within_run) = p.run.split(lane_id() / 4 * 8);
    let first = first_k_tile * K_TILE + (4 * segment + lane_id() % 4) * p.run.get() + within_run;
    let to =
        p.staged + (any_row * p.k_tiles + first_k_tile) as u64 * 2 * K_TILE as u64 + 16 * lane_id() as u64;
    let store = #[inline(always)]
    |i: u32, pairs: [u32; 4]| {
        // SAFETY: the K tile is in the staged row, and these 16 bytes of it are this lane's.
        unsafe {
            global::st_v4_if(
                global::base(to) + (2 * K_TILE * i) as u64,
                warp.row_chunk(pairs),
                first_k_tile + i < p.k_tiles,
            )
        }
    };
    // Each path has its own stores. So the common ones run straight through, and wait for few instructions to come.
    let source =
        Source { p, batch, row, first, k: if (row < p.source_rows) & !is_padding { p.k } else { 0 } };
    let is_aligned = p.a.values.alignment() == 16 && p.k.is_multiple_of(8);
    if !keep_polarity(!(is_aligned && p.format.is(ActivationFormat::Float16))) {
        let pairs = source.aligned_float16();
        (0..K_TILES).for_each(|i| store(i as u32, pairs[i]));
    } else if !keep_polarity(!(p.a.values.alignment() >= 4 && p.format.is(ActivationFormat::Nvfp4))) {
        let pairs = source.aligned_nvfp4();
        (0..K_TILES).for_each(|i| store(i as u32, pairs[i]));
    } else {
        core::hint::cold_path();
        rolled(0..STAGE_K_TILES).for_each(|i| store(i, source.any(i)));
    }
}

/// A lane's eight elements from `first` on, in each of its warp's K tiles. They are zero past the row's end, and are
/// paired as the weights are. Quantised ones become bf16.
struct Source<'a> {
    p: &'a StageParams,
    batch: u32,
    row: u32,
    first: u32,
    /// The row's length, which is 0 if A has no such row.
    k: u32,
}

impl Source<'_> {
    /// Where the elements of K tile `i` start, and how many of them exist.
    #[inline(always)]
    fn place(&self, i: u32) -> (u32, u32) {
        let k = self.first + K_TILE * i;
        (k, self.k.saturating_sub(k).min(8))
    }

    /// The address of element `k`, which has `bits`.
    #[inline(always)]
    fn address(&self, k: u32, bits: u32) -> u64 {
        self.p.a.values.row(self.batch, self.row) + k as u64 * bits as u64 / 8
    }

    /// NVFP4's scale for K tile `i`, or zero.
    #[inline(always)]
    fn scale(&self, i: u32) -> u32 {
        let (a, (k, count)) = (&self.p.a, self.place(i));
        // SAFETY: elements that exist have a scale.
        unsafe {
            global::ld_u8_or(
                a.scale_row(self.batch, self.row) + a.scale_offset(k / SCALE_GROUP),
                count > 0,
                0,
            )
        }
    }

    /// Pairs elements as the weights are, from their own order or from an `interleaved` one.
    #[inline(always)]
    fn paired<const COUNT: usize>(
        &self,
        mut pairs: [[u32; 4]; COUNT],
        interleaved: bool,
    ) -> [[u32; 4]; COUNT] {
        if (self.p.interleaves != 0) != interleaved {
            (0..COUNT).for_each(|i| {
                pairs[i] = if interleaved { deinterleave(pairs[i]) } else { interleave(pairs[i]) }
            });
        }
        pairs
    }

    /// Rows are 16-byte aligned, and K is a multiple of 8.
    #[inline(always)]
    fn aligned_float16(&self) -> [[u32; 4]; K_TILES] {
        let mut pairs = [[0; 4]; K_TILES];
        for i in 0..K_TILES {
            let (k, count) = self.place(i as u32);
            // SAFETY: the elements are in the row, and aligned.
            pairs[i] = unsafe { global::ld_v4_or_zero(self.address(k, 16), count > 0) };
        }
        self.paired(pairs, false)
    }

    /// Rows are 4-byte aligned.
    #[inline(always)]
    fn aligned_nvfp4(&self) -> [[u32; 4]; K_TILES] {
        let (mut pairs, mut codes, mut scales) = ([[0; 4]; K_TILES], [0; K_TILES], [0; K_TILES]);
        for i in 0..K_TILES {
            let (k, count) = self.place(i as u32);
            // SAFETY: the elements are in the row, and aligned.
            (codes[i], scales[i]) =
                (unsafe { global::ld_u32_or(self.address(k, 4), count > 0, 0) }, self.scale(i as u32));
        }
        let scales =
            decode_scales(Dtype::Bf16, (0..K_TILES).fold(0, |bytes, i| bytes | scales[i] << (8 * i)));
        (0..K_TILES).for_each(|i| pairs[i] = decode_values(Dtype::Bf16, codes[i], scales[i]));
        self.paired(pairs, true)
    }

    /// K tile `i`, in any format and at any alignment. The main loop applies FP8's scales.
    #[inline(always)]
    fn any(&self, i: u32) -> [u32; 4] {
        let (k, count) = self.place(i);
        // SAFETY: only elements of the row are read.
        let in_order = unsafe {
            match self.p.format.get() {
                ActivationFormat::Float16 => load::words(self.address(k, 16), 2 * count, 2),
                ActivationFormat::Fp8 => {
                    let [low, high] = load::words(self.address(k, 8), count, 1);
                    let ([a, b], [c, d]) = (e4m3::widen(Dtype::Bf16, low), e4m3::widen(Dtype::Bf16, high));
                    [a, b, c, d]
                }
                ActivationFormat::Nvfp4 => {
                    let [codes] = load::words(self.address(k, 4), count / 2, 1);
                    deinterleave(decode_values(
                        Dtype::Bf16,
                        codes,
                        decode_scales(Dtype::Bf16, self.scale(i))[0],
                    ))
                }
            }
        };
        self.paired([in_order], false)[0]
    }
}
