//! The epilogue of a QKV projection: the rotary position embedding, and the append to the caches.
//!
//! The two slots hold the two elements of a head that rotate into each other, so a thread has both.

use crate::abi::gemm::{Heads, Output};
use crate::abi::{Divisor, status};
use crate::ptx::global;
use crate::ptx::math::fma;
use crate::tile::float;

/// The slot of a token that is only padding.
const PADDING: u32 = u32::MAX;

/// Two elements of one token's head: their angle, and where they go.
#[derive(Clone, Copy)]
pub struct HeadPair {
    cos: f32,
    sin: f32,
    rotates: bool,
    /// The first one's address, or zero if they are not stored.
    destination: u64,
}

impl HeadPair {
    pub const NOWHERE: Self = Self { cos: 0.0, sin: 0.0, rotates: false, destination: 0 };

    /// The pair of `token` that starts with the projection's column `column`, if that `exists`. Its elements lie
    /// `distance` apart. A token with a bad position or slot is reported, and nothing of it is stored.
    ///
    /// # Safety
    /// Launched as planned, and earlier launches have ended.
    #[inline(always)]
    pub unsafe fn locate(p: &Heads, distance: Divisor, token: u32, column: u32, exists: bool) -> Self {
        let has_positions = p.positions != 0;
        // SAFETY: both have an entry for each token.
        let (position, slot) = unsafe {
            (
                global::ld_u32_or(p.positions + 4 * token as u64, exists & has_positions, 0),
                global::ld_u32_or(p.slots + 4 * token as u64, exists, PADDING),
            )
        };
        // Unsigned, a negative index is too large.
        let faults = if has_positions & (position >= p.position_count) { status::POSITION } else { 0 }
            | if (slot >= p.slot_count) & (slot != PADDING) { status::SLOT } else { 0 };
        // SAFETY: it is the caller's status word.
        unsafe { global::red_or(p.status, faults, exists & (faults != 0) & (column == 0) & (p.status != 0)) };

        let (head, element) = p.head_dim.split(column);
        let (is_q, is_v) = (head < p.q_heads, head >= p.q_heads + p.kv_heads);
        let stores = exists & (faults == 0) & (is_q | (slot != PADDING));
        let (page, place) = p.page_size.split(if slot < p.slot_count { slot } else { 0 });
        let in_cache =
            |cache: usize, head: u32| p.caches[cache].row(place, head) + page as u64 * p.page_strides[cache];
        let head_address = match (is_q, is_v) {
            (true, _) => p.q.row(token, head),
            (false, false) => in_cache(0, head - p.q_heads),
            (false, true) => in_cache(1, head - p.q_heads - p.kv_heads),
        };

        let rotates = stores & has_positions & !is_v;
        let pair = if distance.get() == 1 { element / 2 } else { element };
        // SAFETY: the position is a row of the table, which has an angle for each pair of a head.
        let angle = |table: usize| unsafe {
            global::ld_u32_or(p.angles[table].row(0, position) + 4 * pair as u64, rotates, 0)
        };
        let destination = if stores { head_address + 2 * element as u64 } else { 0 };
        Self { cos: f32::from_bits(angle(0)), sin: f32::from_bits(angle(1)), rotates, destination }
    }

    /// # Safety
    /// This thread alone has this pair, and `output` is the projection's.
    #[inline(always)]
    pub unsafe fn rotate_and_store(self, output: &Output, [x, y]: [f32; 2]) {
        let rotated = [fma(x, self.cos, -y * self.sin), fma(y, self.cos, x * self.sin)];
        let [x, y] = if self.rotates { rotated } else { [x, y] };
        let (float, stores) = (output.c_type.get(), self.destination != 0);
        // SAFETY: `locate` has checked the slot, and both elements lie in one head.
        unsafe {
            float::store(float, self.destination, x, stores);
            float::store(float, self.destination + 2 * output.slot_distance as u64, y, stores);
        }
    }
}
