//! Bits that kernels set in the caller's status word when an index on the device is bad.

/// A key length is negative, or above the cache's capacity or the caller's bound.
pub const KEY_LENGTH: u32 = 1;
/// Query offsets fall, leave the tensor, or give a length above the caller's bound.
pub const QUERY_OFFSETS: u32 = 2;
/// Key offsets fall, leave the tensor, or give a length above the caller's bound.
pub const KEY_OFFSETS: u32 = 4;
/// A page table names a page that does not exist.
pub const PAGE_ID: u32 = 8;
/// Group offsets fall or leave the tensor.
pub const GROUP_OFFSETS: u32 = 16;
/// A position is outside the RoPE table, or beyond a sequence's row of the page table.
pub const POSITION: u32 = 32;
/// A slot is outside the cache, and is not padding.
pub const SLOT: u32 = 64;
/// A token id is outside the embedding table.
pub const TOKEN_ID: u32 = 128;
/// An expert id is negative, or not below the number of experts.
pub const EXPERT_ID: u32 = 512;
