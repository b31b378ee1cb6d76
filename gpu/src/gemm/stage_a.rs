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
use crate::tile::compiler::keep_polarity;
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
    if any_row >= p.rows {
        return;
    }
    let ((batch, row), first_k_tile) = (p.m.split(any_row), within * STAGE_K_TILES);
    // SAFETY: a gather has an index for each staged row.
    let row = unsafe { global::ld_u32_or(global::indexed(p.gather, any_row, 4), p.gather != 0, row) };
    let (segment, within_run) = p.run.split(lane_id() / 4 * 8);
    let first = first_k_tile * K_TILE + (4 * segment + lane_id() % 4) * p.run.get() + within_run;
    let source = Source { p, batch, row, first };
    let pairs = if row >= p.source_rows {
        core::hint::cold_path();
        [[0; 4]; K_TILES]
    } else if keep_polarity(!p.format.is(ActivationFormat::Float16)) {
        if p.format.is(ActivationFormat::Nvfp4) { source.read_nvfp4() } else { source.read_fp8() }
    } else {
        source.read_float16()
    };
    let to =
        p.staged + (any_row * p.k_tiles + first_k_tile) as u64 * 2 * K_TILE as u64 + 16 * lane_id() as u64;
    for i in 0..K_TILES {
        let (address, exists) =
            (global::base(to) + 2 * K_TILE as u64 * i as u64, first_k_tile + (i as u32) < p.k_tiles);
        // SAFETY: the K tile is in the staged row, and these 16 bytes of it are this lane's.
        unsafe { global::st_v4_if(address, warp.row_chunk(pairs[i]), exists) };
    }
}

/// A lane's eight elements from `first` on, in each of its warp's K tiles, of a row that exists. They are zero past
/// the row's end, and are paired as the weights are. K is positive.
struct Source<'a> {
    p: &'a StageParams,
    batch: u32,
    row: u32,
    first: u32,
}

impl Source<'_> {
    /// Where the elements of K tile `i` start, and whether they exist. Those that do not are read from the row's start
    /// and discarded, so that no load waits behind a branch for the one before it.
    #[inline(always)]
    fn place(&self, i: usize) -> (u32, bool) {
        let k = self.first + K_TILE * i as u32;
        (if k < self.p.k { k } else { 0 }, k < self.p.k)
    }

    /// How many of them exist.
    #[inline(always)]
    fn count(&self, i: usize) -> u32 {
        self.p.k.saturating_sub(self.first + K_TILE * i as u32).min(8)
    }

    #[inline(always)]
    fn read_float16(&self) -> [[u32; 4]; K_TILES] {
        let values = &self.p.a.values;
        let from = |i: usize| values.row(self.batch, self.row) + 2 * self.place(i).0 as u64;
        let mut pairs = [[0; 4]; K_TILES];
        // SAFETY: the elements are in the row, and each load is as wide as its alignment allows.
        unsafe {
            if values.alignment() == 16 && self.p.k.is_multiple_of(8) {
                (0..K_TILES).for_each(|i| pairs[i] = global::ld_v4_or_zero(from(i), self.place(i).1));
            } else {
                core::hint::cold_path();
                (0..K_TILES).for_each(|i| pairs[i] = load::words(from(i), 2 * self.count(i), 2));
            }
        }
        if self.p.interleaves != 0 {
            (0..K_TILES).for_each(|i| pairs[i] = interleave(pairs[i]));
        }
        pairs
    }

    /// Widens the codes to bf16. The main loop applies their scales.
    #[inline(always)]
    fn read_fp8(&self) -> [[u32; 4]; K_TILES] {
        let (values, mut pairs) = (self.p.a.values.row(self.batch, self.row), [[0; 4]; K_TILES]);
        for i in 0..K_TILES {
            // SAFETY: only elements of the row are read.
            let codes = unsafe { load::words::<2>(values + self.place(i).0 as u64, self.count(i), 1) };
            let ([a, b], [c, d]) = (e4m3::widen(Dtype::Bf16, codes[0]), e4m3::widen(Dtype::Bf16, codes[1]));
            pairs[i] = [a, b, c, d];
        }
        pairs
    }

    /// Decodes to bf16. K is a multiple of 16.
    #[inline(always)]
    fn read_nvfp4(&self) -> [[u32; 4]; K_TILES] {
        let a = &self.p.a;
        let values = global::base(a.values.row(self.batch, self.row));
        let scales = global::base(a.scale_row(self.batch, self.row));
        let from = |i: usize| values + self.place(i).0 as u64 / 2;
        let (mut codes, mut scale_bytes, mut pairs) = ([0; K_TILES], 0, [[0; 4]; K_TILES]);
        // SAFETY: the elements and their scales are in the row, and each load is as wide as its alignment allows.
        unsafe {
            if a.values.alignment() >= 4 {
                (0..K_TILES).for_each(|i| codes[i] = global::ld_u32(from(i)));
            } else {
                core::hint::cold_path();
                (0..K_TILES).for_each(|i| [codes[i]] = load::words(from(i), 4, 1));
            }
            for i in 0..K_TILES {
                let (k, exists) = self.place(i);
                let byte = global::ld_u8(scales + a.scale_offset(k / SCALE_GROUP));
                scale_bytes |= (byte & if exists { 0xff } else { 0 }) << (8 * i);
            }
        }
        let scales = decode_scales(Dtype::Bf16, scale_bytes);
        for i in 0..K_TILES {
            pairs[i] = decode_values(Dtype::Bf16, codes[i], scales[i]);
        }
        if self.p.interleaves == 0 {
            (0..K_TILES).for_each(|i| pairs[i] = deinterleave(pairs[i]));
        }
        pairs
    }
}
