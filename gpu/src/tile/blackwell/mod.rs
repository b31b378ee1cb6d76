//! NVFP4 tiles that Blackwell's tensor cores multiply as they are, and the tensor memory of sm_100a.

mod nvfp4;
mod tensor_memory;

pub use nvfp4::{MMA_STEPS, Nvfp4Tile, SCALE_BLOCK_ROWS, ScaledLeft, ScaledRight};
pub use tensor_memory::{TensorAccumulator, TensorCore, TensorMemory};
