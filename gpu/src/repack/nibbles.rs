//! Moves nibbles within words and between them.

/// Where a repacked word holds its element `index`: the even ones first, and then the odd ones. AWQ orders columns so.
#[inline(always)]
pub const fn place(index: usize) -> usize {
    index / 2 + 4 * (index % 2)
}

/// Moves each nibble of a word that is in natural order to its [`place`].
#[inline(always)]
pub fn to_places(word: u32) -> u32 {
    let swap = |word: u32, mask: u32, distance: u32| {
        let difference = (word ^ (word >> distance)) & mask;
        word ^ difference ^ (difference << distance)
    };
    swap(swap(word, 0x00f0_00f0, 4), 0x0000_ff00, 8)
}

/// Transposes 8 by 8 nibbles, by swapping the off-diagonal blocks at each of three sizes.
#[inline(always)]
pub fn transposed(words: [u32; 8]) -> [u32; 8] {
    swap_blocks(swap_blocks(swap_blocks(words, 4, 0x0000_ffff), 2, 0x00ff_00ff), 1, 0x0f0f_0f0f)
}

/// Swaps the off-diagonal blocks of `size` by `size` nibbles. `mask` selects the left one of each two in a word.
#[inline(always)]
fn swap_blocks(mut words: [u32; 8], size: usize, mask: u32) -> [u32; 8] {
    for upper in 0..8 {
        if upper & size == 0 {
            let difference = ((words[upper] >> (4 * size)) ^ words[upper | size]) & mask;
            words[upper] ^= difference << (4 * size);
            words[upper | size] ^= difference;
        }
    }
    words
}
