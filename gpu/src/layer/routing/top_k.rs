//! The router: a warp finds a token's `k` largest logits, and their probabilities.

use core::array::from_fn;
use core::f32::consts::LOG2_E;

use crate::abi::layer::routing::{RouteParams, THREADS};
use crate::abi::layer::sampling::BAD_LOGITS;
use crate::layer::sampling::{key, logit_of};
use crate::layer::{report, wait_for_earlier_launch};
use crate::ptx::warp::lane_id;
use crate::ptx::{global, math, thread};
use crate::tile::{Warp, float};

/// The logits that a lane holds at a time.
const PER_LANE: usize = 4;
/// The logits that a warp holds at a time.
const RUN: u32 = 32 * PER_LANE as u32;

/// An expert, with the [`key`] of its logit.
#[derive(Clone, Copy)]
struct Candidate {
    key: u32,
    id: u32,
}

impl Candidate {
    /// Below every logit, -inf included.
    const NONE: Self = Self { key: 0, id: u32::MAX };

    /// The best of all lanes' candidates. Of equal logits it has the lowest id.
    #[inline(always)]
    fn best<const N: usize>(warp: Warp, candidates: &[Self; N]) -> Self {
        let (mut key, mut not_id) = (0, 0);
        for i in 0..N {
            key = key.max(candidates[i].key);
        }
        key = warp.max_u32(key);
        for i in 0..N {
            not_id = not_id.max(if candidates[i].key == key { !candidates[i].id } else { 0 });
        }
        Self { key, id: !warp.max_u32(not_id) }
    }
}

/// Lane `j` holds a token's choice `j`, for `j` below `k`. The most probable comes first.
pub struct Choice {
    pub id: u32,
    weight: f32,
    /// Whether this lane has seen that the token's logits are bad. Its id is valid all the same.
    is_bad: bool,
}

impl Choice {
    /// # Safety
    /// Launched as planned, the launch ahead has ended, and the token exists.
    #[inline(always)]
    pub unsafe fn of_token(warp: Warp, p: &RouteParams, token: u32) -> Self {
        let (row, float, k) = (p.logits.row(0, token), p.float.get(), p.k.get());
        let logit = |id: u32| {
            // SAFETY: an expert that exists has a logit in the row.
            let value = unsafe { float::load(float, row + id as u64 * float.bytes() as u64, id < p.experts) };
            if id < p.experts { value } else { f32::NEG_INFINITY }
        };

        // The best of the earlier runs compete with each new one.
        let (mut chosen, mut largest_or_nan) = (Candidate::NONE, f32::NEG_INFINITY);
        for first in (0..p.experts).step_by(RUN as usize) {
            let ids: [u32; PER_LANE] = from_fn(|i| first + 32 * i as u32 + lane_id());
            let logits: [f32; PER_LANE] = from_fn(|i| logit(ids[i]));
            let mut candidates = [chosen; PER_LANE + 1];
            for i in 0..PER_LANE {
                largest_or_nan = math::max_nan(largest_or_nan, logits[i]);
                // A NaN counts as -inf. Ids past the last lose every tie, and so are never among the first `k`.
                candidates[i] = Candidate { key: key(math::max(logits[i], f32::NEG_INFINITY)), id: ids[i] };
            }
            for place in 0..k {
                let best = Candidate::best(warp, &candidates);
                chosen = if lane_id() == place { best } else { chosen };
                for i in 0..PER_LANE + 1 {
                    candidates[i].key = if candidates[i].id == best.id { 0 } else { candidates[i].key };
                }
            }
        }

        let largest = logit_of(warp.shuffle(chosen.key, 0));
        let mass = |logit: f32| math::ex2((logit - largest) * LOG2_E);
        let own = if lane_id() < k { mass(logit_of(chosen.key)) } else { 0.0 };
        let mut share = own;
        if p.renormalizes == 0 {
            share = 0.0;
            for first in (0..p.experts).step_by(RUN as usize) {
                for i in 0..PER_LANE as u32 {
                    share += mass(logit(first + 32 * i + lane_id()));
                }
            }
        }
        let is_good = (largest_or_nan < f32::INFINITY) & (largest > f32::NEG_INFINITY);
        Self { id: chosen.id, weight: own * math::rcp(warp.sum::<32>(share)), is_bad: !is_good }
    }

    /// Stores the weight, and reports bad logits.
    ///
    /// # Safety
    /// Launched as planned, and the token's weights are this warp's to write.
    #[inline(always)]
    pub unsafe fn store_weight(&self, p: &RouteParams, token: u32) {
        let address = p.weights.row(0, token) + 4 * lane_id() as u64;
        // SAFETY: the row has `k` weights, and the status word is the caller's.
        unsafe {
            global::st_u32_if(address, self.weight.to_bits(), lane_id() < p.k.get());
            report(p.status, if self.is_bad { BAD_LOGITS } else { 0 });
        }
    }
}

/// The kernel, with a warp for each token.
///
/// # Safety
/// Launched as planned.
#[inline(always)]
pub unsafe fn run(p: &RouteParams) {
    // SAFETY: the lanes of a warp share their token, and so all take the same path.
    let warp = unsafe { Warp::current() };
    let token = thread::block_idx_x() * (THREADS / 32) + warp.index();
    wait_for_earlier_launch();
    if token < p.tokens {
        // SAFETY: the token exists, and its `k` ids and weights are this warp's.
        unsafe {
            let choice = Choice::of_token(warp, p, token);
            global::st_u32_if(p.ids.row(0, token) + 4 * lane_id() as u64, choice.id, lane_id() < p.k.get());
            choice.store_weight(p, token);
        }
    }
}
