//! Races in global memory: between the blocks of a launch, between launches that overlap, and between streams.
//!
//! All work runs at once and in order, and leaves a footprint: the bytes that it read and wrote. Footprints are
//! compared afterwards, wherever a GPU would be free to run their work at the same time.

mod blocks;
mod footprint;
mod streams;
mod work;

pub use blocks::{Knowledge, Signal, Signals, check_blocks};
pub use footprint::{Access, Footprint, Mode, Origin, Run};
pub use streams::{Event, Order, Streams, Waits};
pub use work::{Actor, Work};
