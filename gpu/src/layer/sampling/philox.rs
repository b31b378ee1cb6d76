//! The counter-based generator Philox4x32-10.

const MULTIPLIERS: [u64; 2] = [0xD251_1F53, 0xCD9E_8D57];
const KEY_STEPS: [u32; 2] = [0x9E37_79B9, 0xBB67_AE85];

/// The first two words for the counter `[counter, row, 0, 0]`, with the first as the high half.
#[inline(always)]
pub fn random_bits(seed: u64, counter: u32, row: u32) -> u64 {
    let (mut words, mut key) = ([counter, row, 0, 0], super::split(seed));
    for _ in 0..10 {
        let [low0, high0] = super::split(words[0] as u64 * MULTIPLIERS[0]);
        let [low1, high1] = super::split(words[2] as u64 * MULTIPLIERS[1]);
        words = [high1 ^ words[1] ^ key[0], low1, high0 ^ words[3] ^ key[1], low0];
        key = [key[0].wrapping_add(KEY_STEPS[0]), key[1].wrapping_add(KEY_STEPS[1])];
    }
    super::join([words[1], words[0]])
}
