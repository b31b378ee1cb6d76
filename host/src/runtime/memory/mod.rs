//! Memory: owned buffers on the device and on the host, and strided views of any device memory.

mod allocation;
mod arguments;
mod buffer;
mod copy;
#[cfg(feature = "cuda")]
mod from_cust;
mod layout;
mod matrices;
mod overlap;
mod pinned;
mod region;
mod view;

pub(crate) use allocation::{Allocation, Place};
pub(crate) use arguments::Arguments;
pub use buffer::Buffer;
pub(crate) use layout::Layout;
pub(crate) use matrices::{Extent, Matrices};
pub use pinned::PinnedBuffer;
pub(crate) use region::{Argument, Region};
pub use view::{View, ViewMut};
