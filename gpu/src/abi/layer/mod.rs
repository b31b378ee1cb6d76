//! Parameters of the small kernels of a decoder layer. Each thread of these works on *chunks* of eight adjacent
//! values, which are 16 bytes of a 16-bit type.

pub mod kernels;
pub mod lookup;
pub mod norm;
pub mod quantize;
pub mod rope;
pub mod routing;
pub mod sampling;

/// The values in a chunk.
pub const CHUNK: u32 = 8;

/// The slot of a token that is only padding: -1, or `u32::MAX`.
pub const PADDING_SLOT: u32 = u32::MAX;
