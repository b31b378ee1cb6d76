//! Device memory: owned buffers, and strided views of any memory.

mod arguments;
mod buffer;
mod copy;
mod layout;
mod matrices;
mod overlap;
mod region;
mod view;

pub(crate) use arguments::Arguments;
pub(crate) use buffer::Allocation;
pub use buffer::Buffer;
pub(crate) use layout::Layout;
pub(crate) use matrices::{Extent, Matrices};
pub(crate) use region::{Argument, Region};
pub use view::{View, ViewMut};
