//! The main loops. Each is a whole kernel: it finds its tiles, multiplies along K, and calls the epilogue.

pub mod dequantizing;
pub mod mma;
pub mod streaming;
pub mod wgmma;
