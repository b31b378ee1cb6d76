//! Typed tiles, and the pipelines that move them.
//!
//! A tile's type holds its element type and its size in *fragments* of 16 x 16, the unit of every matrix
//! instruction, so an MMA of tiles that do not fit does not compile.
//!
//! # Safety
//!
//! A [`Warp`], a [`Warpgroup`], a [`Cta`], a [`PingPong`] and each end of a ring has an `unsafe` constructor, whose
//! contract is the protocol that its holder follows from then on. A kernel argues once, where it makes one, that it
//! does. Their methods are then safe, and a main loop is left with its algorithm. Likewise a [`SharedTile`] can only
//! come from one of those or from an `unsafe` call, and whoever holds one may read it.

#![deny(unsafe_op_in_unsafe_fn)]

mod barrier;
#[cfg(family = "blackwell")]
pub mod blackwell;
pub mod compiler;
mod copy_ring;
pub mod e4m3;
mod element;
mod exchange;
pub mod float;
mod layout;
pub mod load;
mod reciprocal;
mod register;
mod ring;
mod shared;
mod store;
mod warp;
mod warpgroup;

pub use crate::shared_struct;
pub use barrier::{Barrier, Cta, PingPong, Team, ThisThread};
pub use copy_ring::CopyRing;
pub use element::{Bf16, E2M1, E4M3, Element, F16, Float16, pack, unpack};
pub use exchange::{Exchange, Inbox};
pub use layout::{Array, InShared, SharedMemory, Vectors};
pub use reciprocal::Reciprocal;
pub use register::{
    Accumulator, LeftFragment, Operand, RightFragment, chunk_column, chunk_row, lane_column, lane_row,
};
pub use ring::{BarriersOnly, Consumer, Producer, Ring, StageRef};
pub use shared::SharedTile;
pub use store::StoreBuffer;
pub use warp::Warp;
pub use warpgroup::{Accumulators, InFlight, Left, Warpgroup, Width};
