//! The draw from one row: the thresholds of top-k and top-p, and the inverse of the cumulative distribution.
//!
//! Both filters keep a token if what lies strictly above it measures less than a target. For top-k that measure is a
//! count, and for top-p a mass. So each comes down to a *floor*: the lowest key that is kept.

use core::array::from_fn;

use super::histogram::{Histogram, Interval};
use super::logits::{Logits, Maximum, key};
use crate::abi::layer::CHUNK;
use crate::abi::layer::sampling::Params;
use crate::layer::row::Chunk;
use crate::ptx::warp::lane_id;
use crate::ptx::{math, thread};
use crate::tile::Warp;

/// A floor that only serves to skip tiles may be this many keys too low, which is 2^-7 of a logit's value.
const ROUGH_KEYS: u32 = 1 << 16;

/// The tile whose maximum a lane holds. Adjacent tiles go to different warps, since likely tokens have nearby ids.
#[inline(always)]
pub fn tile_of_lane(warp: Warp, lane: u32) -> u32 {
    lane * (thread::block_dim_x() / 32) + warp.index()
}

/// A row with at least one logit above -inf. Every method is collective over the CTA.
pub struct Distribution<'a> {
    pub p: &'a Params,
    pub warp: Warp,
    pub histogram: Histogram,
    pub logits: Logits,
    /// The maximum of this lane's tile.
    pub own: Maximum,
    /// The maximum of the row.
    pub top: Maximum,
}

/// Keys from `low` to `high`, cut into a histogram's buckets from the top down.
#[derive(Clone, Copy)]
struct Buckets {
    low: u32,
    high: u32,
    /// A bucket has `1 << shift` keys.
    shift: u32,
}

impl Distribution<'_> {
    /// The lowest key that passes both filters.
    #[inline(always)]
    pub fn floor(&self) -> u32 {
        let mut floor = key(f32::MIN);
        if self.p.top_k != 0 {
            floor = self.select(floor, self.p.top_k as u64, |_| 1);
        }
        if self.p.top_p != u64::MAX {
            let target = share_of(self.masses_of_tiles(floor).total, self.p.top_p).max(1);
            let out_of_reach = math::max(self.top.logit() - self.p.top_p_reach, f32::MIN);
            floor = self.select(floor.max(key(out_of_reach)), target, |logit| self.mass(logit));
        }
        floor
    }

    /// Draws among the tokens from `floor` up. One thread gets the token and `true`.
    #[inline(always)]
    pub fn draw(&self, floor: u32, random_bits: u64) -> (u32, bool) {
        let tiles = self.masses_of_tiles(floor);
        let (tile, target) = self.histogram.find(tiles, share_of(tiles.total, random_bits) + 1);
        if self.warp.index() == 0 { self.find_in_tile(tile, floor, target) } else { (0, false) }
    }

    /// A logit's probability over the largest one's, as an integer.
    #[inline(always)]
    fn mass(&self, logit: f32) -> u64 {
        let top = self.top.logit();
        // The difference would be NaN for a largest logit of +inf, and its product for a temperature near 0.
        let ratio = if logit == top { 1.0 } else { math::ex2((logit - top) * self.p.scale_log2) };
        // SAFETY: the ratio is from 0 to about 1, and `top_mass` is at most 2^62.
        unsafe { (ratio * self.p.top_mass).to_int_unchecked() }
    }

    /// The masses of a chunk's logits, with none for those below `floor`.
    #[inline(always)]
    fn kept_masses(&self, chunk: Chunk, floor: u32) -> ([u64; CHUNK as usize], u64) {
        let masses: [u64; _] = from_fn(|i| if key(chunk[i]) >= floor { self.mass(chunk[i]) } else { 0 });
        let mut sum = 0;
        for i in 0..masses.len() {
            sum += masses[i];
        }
        (masses, sum)
    }

    /// Gives `visit` each of this warp's tiles that has a key of `floor` or above.
    #[inline(always)]
    fn for_each_tile(&self, floor: u32, mut visit: impl FnMut(u32)) {
        let mut lanes = self.warp.ballot(self.own.key() >= floor);
        while lanes != 0 {
            visit(tile_of_lane(self.warp, lanes.trailing_zeros()));
            lanes &= lanes - 1;
        }
    }

    /// Gives thread `t` the interval of tile `t`, by the mass of its tokens from `floor` up.
    #[inline(always)]
    fn masses_of_tiles(&self, floor: u32) -> Interval {
        self.for_each_tile(floor, |tile| {
            let mut of_lane = 0;
            self.logits.for_each_chunk(tile, |_, chunk| of_lane += self.kept_masses(chunk, floor).1);
            let of_tile = Interval::among_lanes(self.warp, of_lane).total;
            if lane_id() == 0 {
                self.histogram.add(tile, of_tile);
            }
        });
        self.histogram.take()
    }

    /// The token at which the running mass of `tile`, from `floor` up, reaches `target`, and whether this lane holds it.
    /// Collective over the warp only.
    #[inline(always)]
    fn find_in_tile(&self, tile: u32, floor: u32, target: u64) -> (u32, bool) {
        let (mut before_run, mut found) = (0, (0, false));
        self.logits.for_each_chunk(tile, |first, chunk| {
            let (masses, sum) = self.kept_masses(chunk, floor);
            let lanes = Interval::among_lanes(self.warp, sum);
            let mut before = before_run + lanes.before;
            for i in 0..masses.len() {
                let interval = Interval { before, own: masses[i], ..lanes };
                found = if interval.contains(target) { (first + i as u32, true) } else { found };
                before += masses[i];
            }
            before_run += lanes.total;
        });
        found
    }

    /// The highest key such that the logits from it up measure `target` or more, or `floor` if that is higher.
    #[inline(always)]
    fn select(&self, floor: u32, target: u64, measure: impl Fn(f32) -> u64) -> u32 {
        let add = #[inline(always)]
        |buckets: Buckets, key: u32, logit: f32| {
            if (buckets.low <= key) & (key <= buckets.high) {
                self.histogram.add((buckets.high - key) >> buckets.shift, measure(logit));
            }
        };
        // The tiles' maxima are some of the logits, so their own answer is a lower bound. It costs no loads, and
        // usually rules out most tiles.
        let floor =
            self.narrow(floor, target, ROUGH_KEYS, |buckets| add(buckets, self.own.key(), self.own.logit()));
        self.narrow(floor, target, 1, |buckets| {
            self.for_each_tile(buckets.low, |tile| {
                self.logits.for_each_chunk(tile, |_, chunk| {
                    for i in 0..chunk.len() {
                        add(buckets, key(chunk[i]), chunk[i]);
                    }
                });
            });
        })
    }

    /// Radix selection among what `fill` adds to the histogram. Each round keeps the bucket in which the measure, taken
    /// from the top, reaches the target. The result is the lowest of the last `keys` keys or fewer.
    #[inline(always)]
    fn narrow(&self, floor: u32, mut target: u64, keys: u32, fill: impl Fn(Buckets)) -> u32 {
        let (mut low, mut high) = (floor, self.top.key());
        while high - low >= keys {
            let shift =
                (u32::BITS - (high - low).leading_zeros()).saturating_sub(self.histogram.bucket_bits());
            fill(Buckets { low, high, shift });
            let interval = self.histogram.take();
            if interval.total < target {
                break;
            }
            let (bucket, within) = self.histogram.find(interval, target);
            high -= bucket << shift;
            (low, target) = (low.max(high.saturating_sub((1 << shift) - 1)), within);
        }
        low
    }
}

/// `total * fraction / 2^64`, rounded down.
#[inline(always)]
fn share_of(total: u64, fraction: u64) -> u64 {
    ((total as u128 * fraction as u128) >> 64) as u64
}
