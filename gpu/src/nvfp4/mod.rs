//! NVFP4: e2m1 values with an e4m3 scale for each 16.

pub mod decode;
