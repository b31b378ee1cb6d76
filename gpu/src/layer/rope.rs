//! What lies between the QKV projection and attention: the norm of each Q and K head, the rotary position
//! embedding, and the append of K and V to the caches. Each step can be switched off.
//!
//! A CTA takes heads of one section: Q, K or V. A head lies within a warp, with a chunk in each lane, and a thread
//! takes the same chunk of up to four heads of one token.

use core::array::from_fn;

use super::norm::{sum_of_squares, sum_over_lanes};
use super::row::{Chunk, Packed, Row, round, widen};
use super::{load_index, report, wait_for_earlier_launch};
use crate::abi::layer::rope::{Angles, MAX_HEADS_PER_THREAD, Params, Section, THREADS};
use crate::abi::layer::{CHUNK, PADDING_SLOT};
use crate::abi::{Dtype, status};
use crate::ptx::{global, math, shared, thread};
use crate::tile::{Team, Warp};

const HEADS: usize = MAX_HEADS_PER_THREAD as usize;

/// The kernel.
///
/// # Safety
/// Launched as planned.
#[inline(always)]
pub unsafe fn run(p: &Params) {
    // SAFETY: no thread leaves early, and whatever is collective stands under conditions that hold for the CTA.
    let warp = unsafe { Warp::current() };
    let (section, lanes) = (section_of_cta(p), 1 << p.lane_bits);
    let group = (thread::block_idx_x() - section.first_cta) * (THREADS >> p.lane_bits)
        + (thread::thread_idx_x() >> p.lane_bits);
    let (token, group) = section.groups.split(group);
    let (first_head, column) = (group * p.heads_per_thread, thread::thread_idx_x() % lanes * CHUNK);
    let exists = (token < p.tokens) & (column < p.head_dim);

    // None of these depends on the projection, so they can all arrive while it still runs.
    if p.reads_early == 0 {
        thread::griddep_wait();
    }
    let (has_positions, has_slots) = (p.angles.positions != 0, p.slots != 0);
    // SAFETY: each vector has an entry for each token.
    let (position, slot) = unsafe {
        (
            load_index(p.angles.positions, token, exists & has_positions),
            load_index(p.slots, token, exists & has_slots),
        )
    };
    let mut weights = [0.0; CHUNK as usize];
    if exists & (section.norm.address != 0) {
        // SAFETY: the norm has a weight for each column, which no thread writes.
        weights =
            unsafe { Row::new(section.norm.address, p.head_dim, section.norm.float.get()) }.load(column, 0.0);
    }
    let bad_position = has_positions & (position >= p.angles.rows);
    let bad_slot = has_slots & (slot >= p.slot_count) & (slot != PADDING_SLOT);
    let is_padding = (section.cached != 0) & (slot == PADDING_SLOT);
    let writes = exists & !(bad_position | bad_slot | is_padding);
    // SAFETY: if the thread writes, its position is in the table. Its shared memory is used for nothing else.
    let rotation = unsafe { Rotation::load(&p.angles, position, column, writes & (section.rotates != 0)) };
    wait_for_earlier_launch();

    let has_head =
        |i: usize| writes & ((i as u32) < p.heads_per_thread) & (first_head + (i as u32) < section.heads);
    let source = section.source.row(token, first_head) + 2 * column as u64;
    let mut heads: [Packed; HEADS] = from_fn(|i| {
        // SAFETY: the head exists, and heads are aligned.
        unsafe { global::ld_v4_or_zero(source + i as u64 * section.source.row_stride, has_head(i)) }
    });

    // Without a norm or a rotation, the bits are only copied.
    if (section.norm.address != 0) | (section.rotates != 0) {
        let steps = Steps { section, weights, rotation, lanes, count: p.heads_per_thread };
        match p.dtype.get() {
            Dtype::F16 => steps.apply(warp, Dtype::F16, &mut heads),
            Dtype::Bf16 => steps.apply(warp, Dtype::Bf16, &mut heads),
        }
    }

    let (page, place) =
        if section.cached != 0 { p.page_size.split(if writes { slot } else { 0 }) } else { (0, token) };
    let destination =
        section.destination.row(place, first_head) + page as u64 * section.page_stride + 2 * column as u64;
    for i in 0..HEADS {
        // SAFETY: the head exists, and its slot is in the cache. In place, a thread replaces the chunk that it loaded.
        unsafe {
            global::st_v4_if(destination + i as u64 * section.destination.row_stride, heads[i], has_head(i))
        };
    }

    let faults = (bad_position as u32 * status::POSITION) | (bad_slot as u32 * status::SLOT);
    // SAFETY: it is the caller's status word.
    unsafe { report(p.status, if exists & (first_head == 0) & (column == 0) { faults } else { 0 }) };
}

#[inline(always)]
fn section_of_cta(p: &Params) -> Section {
    match thread::block_idx_x() {
        cta if cta < p.k.first_cta => p.q,
        cta if cta < p.v.first_cta => p.k,
        _ => p.v,
    }
}

/// The arithmetic on a thread's chunk of each of its heads.
struct Steps {
    section: Section,
    weights: Chunk,
    rotation: Rotation,
    /// The lanes of a head.
    lanes: u32,
    /// The heads of each thread.
    count: u32,
}

impl Steps {
    #[inline(always)]
    fn apply(&self, warp: Warp, dtype: Dtype, heads: &mut [Packed; HEADS]) {
        let norm = self.section.norm;
        for i in 0..HEADS {
            if (i as u32) < self.count {
                let mut values = widen(dtype, heads[i]);
                if norm.address != 0 {
                    let inverse_rms =
                        norm.inverse_rms(sum_over_lanes(warp, sum_of_squares(values), self.lanes));
                    values = norm.apply(values, inverse_rms, self.weights);
                }
                if self.section.rotates != 0 {
                    values = self.rotation.apply(warp, values);
                }
                heads[i] = round(dtype, values);
            }
        }
    }
}

/// How each value of a thread's chunk turns: `value * cos ± partner * sin`.
///
/// A partner may lie in any lane of the head and at any place in its chunk, so the lanes meet in shared memory. Value
/// `i` of thread `t` is word `i * THREADS + t` there, which is free of bank conflicts.
struct Rotation {
    cos: Chunk,
    sin: Chunk,
    /// Where each value's partner is. A value that is not rotated is its own.
    partners: [u32; CHUNK as usize],
    /// A bit for each value that is the first of its pair, which subtracts its partner.
    firsts: u32,
}

impl Rotation {
    /// The rotation of the chunk at `column` if the thread `rotates`, and else one that changes nothing.
    ///
    /// # Safety
    /// If it rotates, `position` is a row of the table. The CTA's shared memory serves only its rotations.
    #[inline(always)]
    unsafe fn load(angles: &Angles, position: u32, column: u32, rotates: bool) -> Self {
        let (cos_row, sin_row) = (angles.cos.row(0, position), angles.sin.row(0, position));
        let (interleaved, first_thread) = (angles.interleaved != 0, thread::thread_idx_x() - column / CHUNK);
        let distance = if interleaved { 1 } else { angles.pairs };
        let mut rotation = Self { cos: [0.0; _], sin: [0.0; _], partners: [0; _], firsts: 0 };
        for i in 0..CHUNK as usize {
            let own = column + i as u32;
            let place = own.wrapping_sub(angles.start);
            let is_rotated = rotates & (place < 2 * angles.pairs);
            let is_first = if interleaved { place.is_multiple_of(2) } else { place < angles.pairs };
            let pair =
                if interleaved { place / 2 } else { place.wrapping_sub(if is_first { 0 } else { distance }) };
            let partner = if is_first { own + distance } else { own.wrapping_sub(distance) };
            let partner = if is_rotated { partner } else { own };
            // SAFETY: a rotated value's pair is a column of the table.
            unsafe {
                rotation.cos[i] = f32::from_bits(global::ld_u32_or(cos_row + 4 * pair as u64, is_rotated, 0));
                rotation.sin[i] = f32::from_bits(global::ld_u32_or(sin_row + 4 * pair as u64, is_rotated, 0));
            }
            rotation.partners[i] = Self::word(partner % CHUNK, first_thread + partner / CHUNK);
            rotation.firsts |= (is_first as u32) << i;
        }
        rotation
    }

    #[inline(always)]
    fn word(value: u32, thread: u32) -> u32 {
        shared::base() + 4 * (value * THREADS + thread)
    }

    #[inline(always)]
    fn apply(&self, warp: Warp, values: Chunk) -> Chunk {
        let own = |i: usize| Self::word(i as u32, thread::thread_idx_x());
        for i in 0..CHUNK as usize {
            // SAFETY: the word is this thread's, and the last rotation ended with a barrier.
            unsafe { shared::st_u32(own(i), values[i].to_bits()) };
        }
        warp.sync();
        // SAFETY: a partner lies in the same head, so a lane of this warp wrote it before the barrier.
        let partners: Chunk = from_fn(|i| f32::from_bits(unsafe { shared::ld_u32(self.partners[i]) }));
        warp.sync();
        from_fn(|i| {
            let sin = if self.firsts >> i & 1 == 1 { -self.sin[i] } else { self.sin[i] };
            let turned = math::fma(values[i], self.cos[i], partners[i] * sin);
            if self.partners[i] == own(i) { values[i] } else { turned }
        })
    }
}
