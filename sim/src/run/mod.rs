//! Executes a launch. Clusters run in parallel; within one, warps share a single CPU thread.

mod access;
mod banks;
mod barrier;
mod blackwell;
mod bulk;
mod bytes;
mod clock;
mod cluster;
mod copy;
mod deadlock;
mod exchange;
mod finding;
mod grid;
mod limits;
mod load_store;
mod log;
mod matrix;
mod mbarrier;
mod mma;
mod print;
mod queue;
mod registers;
mod shadow;
mod step;
mod warp;
mod wgmma;

pub use cluster::unflatten;
pub use grid::launch;
pub use limits::MAX_CLUSTER;
