//! A value for each thread of a warp, and the loops that compute on all of them at once.

/// 32 bits for each of a warp's threads.
pub type Lanes = [u32; 32];

/// A set of a warp's threads, a bit each.
pub type Mask = u32;

/// The lanes in a mask, in order.
pub fn lanes(mut mask: Mask) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let lane = mask.trailing_zeros() as usize;
        mask &= mask.wrapping_sub(1);
        (lane < 32).then_some(lane)
    })
}

/// The first lane of a mask that is not empty.
pub fn first(mask: Mask) -> usize {
    mask.trailing_zeros() as usize % 32
}

/// The lanes for which `test` holds.
#[inline(always)]
pub fn mask_of(test: impl Fn(usize) -> bool) -> Mask {
    (0..32).fold(0, |mask, lane| mask | Mask::from(test(lane)) << lane)
}

/// Runs `work` with the widest vector instructions that this CPU has. It must be `#[inline(always)]`, with
/// all that it calls, to gain from them.
#[inline(always)]
pub fn vectorized<R>(work: impl FnOnce() -> R) -> R {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma") {
        #[target_feature(enable = "avx2,fma")]
        fn with_avx2<R>(work: impl FnOnce() -> R) -> R {
            work()
        }
        // SAFETY: the CPU was just found to have both features.
        return unsafe { with_avx2(work) };
    }
    work()
}
