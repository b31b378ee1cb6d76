//! The GEMM for a few rows of A, as in decoding, where the time is that of reading the weights once. Hopper only.
//!
//! It computes the transpose, `W Aᵀ`, on `mma.sync`. So the rows of A, here called *tokens*, come in steps of 8, and so
//! do a tile's columns, which lets even a narrow layer fill every SM.
//!
//! The weights are cut up in both directions. A *fragment* is 8 rows of each slot, and so 8 columns of the tile. A
//! *strip* is a few fragments, and a *segment* is 128 bytes along K. A producer warp walks each strip along K, and loads
//! a few segments of it into each stage of a ring by TMA. Each consumer warp decodes and multiplies one fragment of one
//! segment of every stage. So the warps of a fragment split K, and their partial results are added up in shared memory.
//!
//! Weights do not depend on the launch ahead. So a CTA starts as soon as that one leaves its SM, and fills its ring
//! with them while the rest of that launch ends. Memory then stays busy between the two.
//!
//! The two kernels differ in where the tokens are. [`resident`] keeps all of A in shared memory, and [`staged`], which
//! is for an A that is too large for that, loads a slice of it with each stage of weights.

mod reduce;
pub mod resident;
mod resident_tokens;
mod slices;
mod stage;
pub mod staged;
mod tokens;
mod weight_ring;
