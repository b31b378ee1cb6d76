//! The rotary position embedding of one thread's chunk of a head: `value * cos ± partner * sin`.
//!
//! A partner may lie in any lane of the head and at any place in its chunk, so the lanes meet in shared memory. Value
//! `i` of thread `t` is word `i * THREADS + t` there, which is free of bank conflicts.

use core::array::from_fn;
use core::hint::cold_path;

use super::row::Chunk;
use crate::abi::layer::CHUNK;
use crate::abi::layer::rope::{Angles, SHARED_BYTES, THREADS};
use crate::ptx::{global, math, shared, thread};
use crate::tile::{SharedMemory, Team, Vectors, Warp};

pub struct Rotation {
    cos: Chunk,
    /// Negated for the first value of a pair.
    sin: Chunk,
    /// The shared address of each value's partner. A value that is not rotated is its own.
    partners: [u32; CHUNK as usize],
}

/// A column's place in its pair.
struct Pairing {
    /// If it is not, then it is its own partner, and the rest means nothing.
    is_rotated: bool,
    /// The column of the table.
    pair: u32,
    /// The other column of the head.
    partner: u32,
    /// Of the partner's term: -1 for the first of a pair, and 1 for the second.
    sign: f32,
}

impl Pairing {
    #[inline(always)]
    fn of(angles: &Angles, interleaved: bool, column: u32) -> Self {
        let place = column.wrapping_sub(angles.start);
        let is_rotated = place < 2 * angles.pairs;
        let (is_first, distance) =
            if interleaved { (place.is_multiple_of(2), 1) } else { (place < angles.pairs, angles.pairs) };
        let pair = if interleaved { place / 2 } else { place - if is_first { 0 } else { distance } };
        let (partner, sign) =
            if is_first { (column + distance, -1.0) } else { (column.wrapping_sub(distance), 1.0) };
        Self { is_rotated, pair, partner: if is_rotated { partner } else { column }, sign }
    }
}

#[inline(always)]
fn word(value: u32, thread: u32) -> u32 {
    // SAFETY: the launch has these bytes, and `apply` reads them only between its barriers.
    let words: Vectors<{ SHARED_BYTES as usize / 16 }> =
        unsafe { SharedMemory::new(SHARED_BYTES).array(1).get(0) };
    words.word_address(value * THREADS + thread)
}

#[inline(always)]
fn own_word(value: usize) -> u32 {
    word(value as u32, thread::thread_idx_x())
}

impl Rotation {
    /// The rotation that changes nothing.
    ///
    /// # Safety
    /// The CTA has a chunk of f32 values in shared memory for each thread, which serves only its rotations.
    #[inline(always)]
    pub unsafe fn none() -> Self {
        Self { cos: [0.0; _], sin: [0.0; _], partners: from_fn(own_word) }
    }

    /// The rotation of the chunk at `column`, where a head's chunks lie in adjacent lanes of one warp.
    ///
    /// # Safety
    /// As [`Self::none`], and `position` is a row of the table.
    #[inline(always)]
    pub unsafe fn load(angles: &Angles, position: u32, column: u32) -> Self {
        let rows = [angles.cos.row(0, position), angles.sin.row(0, position)];
        let tables = |pair: u32| [rows[0] + 4 * pair as u64, rows[1] + 4 * pair as u64];
        let first_thread = thread::thread_idx_x() - column / CHUNK;
        if angles.by_chunks != 0 {
            let Pairing { is_rotated, pair, partner, sign } = Pairing::of(angles, false, column);
            let [cos, sin] = tables(pair);
            // SAFETY: if the chunk is rotated, eight pairs from this one on are columns of the table, and are aligned.
            let (cos, sin) = unsafe { (load_chunk(cos, is_rotated), load_chunk(sin, is_rotated)) };
            let partners = from_fn(|i| word(i as u32, first_thread + partner / CHUNK));
            return Self { cos, sin: from_fn(|i| sign * sin[i]), partners };
        }
        cold_path();
        let (mut rotation, mut signs) =
            (Self { cos: [0.0; _], sin: [0.0; _], partners: [0; _] }, [0.0; CHUNK as usize]);
        for i in 0..CHUNK as usize {
            let Pairing { is_rotated, pair, partner, sign } =
                Pairing::of(angles, angles.interleaved != 0, column + i as u32);
            let [cos, sin] = tables(pair);
            // SAFETY: a rotated column's pair is a column of the table.
            unsafe {
                rotation.cos[i] = f32::from_bits(global::ld_u32_or(cos, is_rotated, 0));
                rotation.sin[i] = f32::from_bits(global::ld_u32_or(sin, is_rotated, 0));
            }
            (rotation.partners[i], signs[i]) = (word(partner % CHUNK, first_thread + partner / CHUNK), sign);
        }
        Self { sin: from_fn(|i| signs[i] * rotation.sin[i]), ..rotation }
    }

    #[inline(always)]
    pub fn apply(&self, warp: Warp, values: Chunk) -> Chunk {
        for i in 0..values.len() {
            // SAFETY: the word is this thread's, and the last rotation ended with a barrier.
            unsafe { shared::st_u32(own_word(i), values[i].to_bits()) };
        }
        warp.sync();
        // SAFETY: a partner lies in the same head, so a lane of this warp wrote it before the barrier.
        let partners: Chunk = from_fn(|i| f32::from_bits(unsafe { shared::ld_u32(self.partners[i]) }));
        warp.sync();
        from_fn(|i| {
            let turned = math::fma(values[i], self.cos[i], partners[i] * self.sin[i]);
            if self.partners[i] == own_word(i) { values[i] } else { turned }
        })
    }
}

/// Eight f32 values if they `exist`, and else zeros.
///
/// # Safety
/// If they exist, they lie at `address`, which is a multiple of 16.
#[inline(always)]
unsafe fn load_chunk(address: u64, exist: bool) -> Chunk {
    // SAFETY: the caller's promise.
    let vectors =
        unsafe { [global::ld_v4_or_zero(address, exist), global::ld_v4_or_zero(address + 16, exist)] };
    from_fn(|i| f32::from_bits(vectors[i / 4][i % 4]))
}
