//! Executes a launch. Clusters run in parallel; within one, warps take turns on a single CPU thread.

mod access;
mod banks;
mod barrier;
mod bulk;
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
mod print;
mod product;
mod queue;
mod registers;
mod shadow;
mod step;
mod warp;
mod wgmma;

pub use cluster::unflatten;
pub use grid::launch;
pub use limits::MAX_CLUSTER;
