//! Workarounds for LLVM and ptxas. None changes what is computed, and each states its reason here.

use core::ops::Range;

use crate::ptx::math::{blend, opaque};

/// `range`, for a loop that must stay a loop. The build unrolls every loop whose bounds are constants.
#[inline(always)]
pub fn rolled(range: Range<u32>) -> Range<u32> {
    range.start..opaque(range.end)
}

/// `if condition { chosen } else { other }`, with both computed. LLVM turns a choice between the results of `asm!` into a
/// branch, and loads on either side of a branch wait for each other.
#[inline(always)]
pub fn select(condition: bool, chosen: u32, other: u32) -> u32 {
    blend(if condition { u32::MAX } else { 0 }, chosen, other)
}

/// `value`, computed as a unit. LLVM would otherwise regroup a sum that it is part of, and so move terms that are
/// constant into a loop, or keep many nearly equal sums in registers around it.
#[inline(always)]
pub fn as_written(value: u32) -> u32 {
    opaque(value)
}

/// Zero, in a form that seems to depend on `counter`, which is below 256 and changes as a loop runs. Whatever it is
/// added to is recomputed in each iteration, rather than hoisted out of the loop and held in registers.
#[inline(always)]
pub fn zero_varying_with(counter: u32) -> u32 {
    opaque(counter) & 0x100
}

/// Zero, in a form that is not known until `value` is. The value must not be negative. ptxas schedules freely within
/// a basic block, and only a data dependency keeps it from hoisting a barrier above the arithmetic that precedes it.
#[inline(always)]
pub fn zero_after(value: f32) -> u32 {
    (value < 0.0) as u32
}

/// `array(index)`, for an index below `COUNT` that is known only at run time. Indexing registers that way would move them
/// to local memory, so this selects among them all.
#[inline(always)]
pub fn pick<const COUNT: usize, E: Copy, const LEN: usize>(
    index: u32,
    array: impl Fn(usize) -> [E; LEN],
) -> [E; LEN] {
    let mut picked = array(0);
    for other in 1..COUNT {
        let candidate = array(other);
        for i in 0..LEN {
            picked[i] = if index == other as u32 { candidate[i] } else { picked[i] };
        }
    }
    picked
}

/// Marks the consumers' branch, so that the producer's code is laid out right after the entry point. It is then
/// fetched with it, and the first loads do not wait for instructions to come from memory.
#[inline(always)]
pub fn place_code_after_producers() {
    core::hint::cold_path();
}

/// `condition`, hidden from LLVM, which would otherwise choose the branch's polarity. ptxas orders code by that, whatever
/// the order in the PTX. Each use is written so that the common case comes first in the SASS: a short kernel runs most of
/// its code only once, and after a long jump it waits for instructions to come from memory.
#[inline(always)]
pub fn keep_polarity(condition: bool) -> bool {
    opaque(condition as u32) > 0
}
