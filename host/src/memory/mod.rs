//! Device memory: owned buffers, and strided views of any memory.

mod buffer;
mod copy;
mod layout;
mod matrices;
mod overlap;
mod region;
mod view;

pub(crate) use buffer::Allocation;
pub use buffer::Buffer;
pub(crate) use layout::Layout;
pub(crate) use matrices::{Extent, Matrices};
pub(crate) use region::{Argument, Region, check_arguments, check_overlap, uses};
pub use view::{View, ViewMut};
