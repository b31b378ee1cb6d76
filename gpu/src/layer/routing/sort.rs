//! A stable sort of the choices by expert.
//!
//! Each expert has a CTA, and one more takes the bad ids. A CTA reads all the choices twice. First it counts those of
//! lower experts, which gives its first row. Then it numbers its own in their order. So no CTA waits for another, and
//! nothing has to be zeroed. With few tokens, every CTA also routes them all, which costs less than another launch.

use core::array::from_fn;

use super::top_k::Choice;
use crate::abi::layer::routing::{NO_ROW, SORT_SHARED_BYTES, SortParams};
use crate::abi::status;
use crate::layer::{report, wait_for_earlier_launch};
use crate::ptx::warp::lane_id;
use crate::ptx::{global, shared, thread};
use crate::tile::{Cta, SharedMemory, Team, Warp};

/// The ids that a lane loads at a time.
const PER_LANE: usize = 4;
/// What a lane holds in place of an id when it has no choice. It is above every CTA's number.
const ABSENT: u32 = u32::MAX;

/// The consecutive choices that one warp takes.
struct Share<'a> {
    p: &'a SortParams,
    first: u32,
    end: u32,
    /// This lane's id, if the warp has routed its token itself.
    routed: Option<u32>,
}

impl Share<'_> {
    /// Gives `visit` a choice and its id for each lane, 32 at a time and in order. Bad ids become the number of experts.
    #[inline(always)]
    fn for_each(&self, mut visit: impl FnMut(u32, u32)) {
        let route = &self.p.route;
        if let Some(id) = self.routed {
            return visit(self.first + lane_id(), if lane_id() < route.k.get() { id } else { ABSENT });
        }
        for first in (self.first..self.end).step_by(32 * PER_LANE) {
            let choices: [u32; PER_LANE] = from_fn(|i| first + 32 * i as u32 + lane_id());
            let ids: [u32; PER_LANE] = from_fn(|i| {
                let (token, place) = route.k.split(choices[i].min(self.end - 1));
                // SAFETY: it is one of the share's choices.
                unsafe { global::ld_u32(route.ids.row(0, token) + 4 * place as u64) }
            });
            for i in 0..PER_LANE {
                visit(choices[i], if choices[i] < self.end { ids[i].min(route.experts) } else { ABSENT });
            }
        }
    }
}

/// The kernel.
///
/// # Safety
/// Launched as planned.
#[inline(always)]
pub unsafe fn run(p: &SortParams) {
    // SAFETY: loops and branches around a warp's collective calls depend only on its share, and the barrier is outside them.
    let (cta, warp) = unsafe { (Cta::current(), Warp::current()) };
    let (route, expert) = (&p.route, thread::block_idx_x());
    let counts = SharedMemory::new(SORT_SHARED_BYTES).bytes(SORT_SHARED_BYTES, 8);
    let first = warp.index() * p.warp_choices;
    let end = (first + p.warp_choices).min(route.tokens * route.k.get());
    wait_for_earlier_launch();

    let mut share = Share { p, first, end, routed: None };
    if route.logits.address != 0 {
        // SAFETY: each warp has a token, whose weights only the first CTA writes.
        unsafe {
            let choice = Choice::of_token(warp, route, warp.index());
            if expert == 0 {
                choice.store_weight(route, warp.index());
            }
            share.routed = Some(choice.id);
        }
    }

    let (mut lower, mut own) = (0, 0);
    share.for_each(|_, id| (lower, own) = (lower + (id < expert) as u32, own + (id == expert) as u32));
    let (lower, own) = (warp.sum_u32(lower), warp.sum_u32(own));
    if lane_id() == 0 {
        // SAFETY: these two words are the warp's own, and are read after the barrier.
        unsafe { shared::st_v2(counts + 8 * warp.index(), [lower, own]) };
    }
    cta.sync();
    let has_warp = lane_id() < thread::block_dim_x() / 32;
    // SAFETY: every warp has written its counts.
    let [its_lower, its_own] = unsafe { shared::ld_v2(counts + 8 * if has_warp { lane_id() } else { 0 }) };
    let offset = warp.sum_u32(if has_warp { its_lower } else { 0 });
    let mut next_row = offset + warp.sum_u32(if lane_id() < warp.index() { its_own } else { 0 });
    // Choices with bad ids join the last group, so that every row is computed. Their results are not used.
    let exists = expert < route.experts;
    let offset = if exists { offset } else { route.tokens * route.k.get() };
    // SAFETY: each CTA has an offset of its own, and the status word is the caller's.
    unsafe {
        global::st_u32_if(p.offsets + 4 * expert as u64, offset, thread::thread_idx_x() == 0);
        report(route.status, if !exists & (own > 0) & (lane_id() == 0) { status::EXPERT_ID } else { 0 });
    }
    if own == 0 {
        return;
    }

    share.for_each(|choice, id| {
        let (is_own, lanes) = (id == expert, warp.ballot(id == expert));
        let row = next_row + (lanes & ((1 << lane_id()) - 1)).count_ones();
        // SAFETY: a choice has one expert, and the counts give each choice a row of its own.
        unsafe {
            global::st_u32_if(p.row_tokens + 4 * row as u64, route.k.split(choice).0, is_own);
            global::st_u32_if(p.choice_rows + 4 * choice as u64, if exists { row } else { NO_ROW }, is_own);
        }
        next_row += lanes.count_ones();
    });
}
