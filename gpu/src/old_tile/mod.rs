//! Typed tiles, and the pipelines that move them.
//!
//! A tile's type holds its element type and its size in blocks of 16 x 16, the unit of every matrix
//! instruction, so a product of tiles that do not fit does not compile.

mod element;
mod exchange;
pub mod load;
mod register;
mod ring;
mod shared;
pub mod warp;
pub mod warpgroup;

pub use element::{Bf16, Element, F16, pack, unpack};
pub use exchange::Exchange;
pub use register::{Operand, Sums, quad_column, quad_row};
pub use ring::{Ring, Stage, producer_first};
pub use shared::SharedTile;
