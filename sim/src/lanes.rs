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
    let flags: [u8; 32] = std::array::from_fn(|lane| test(lane).into());
    // The product gathers the low bits of 8 bytes in its top byte.
    let gather = |bytes: u64| (bytes.wrapping_mul(0x0102_0408_1020_4080) >> 56) as u8;
    Mask::from_le_bytes(bytemuck::cast::<_, [u64; 4]>(flags).map(gather))
}

/// Whether this CPU has AVX2 and FMA.
#[cfg(target_arch = "x86_64")]
#[inline(always)]
pub fn has_avx2() -> bool {
    is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma")
}

/// Runs `work` with the widest vector instructions that this CPU has. It must be `#[inline(always)]`, with
/// all that it calls, to gain from them.
#[inline(always)]
pub fn vectorized<R>(work: impl FnOnce() -> R) -> R {
    #[cfg(target_arch = "x86_64")]
    if has_avx2() {
        #[target_feature(enable = "avx2,fma")]
        fn with_avx2<R>(work: impl FnOnce() -> R) -> R {
            work()
        }
        // SAFETY: the CPU was just found to have both features.
        return unsafe { with_avx2(work) };
    }
    work()
}
