//! [`ferrofuse_candle`] under candle-flash-attn's name, for crates such as candle-transformers that depend on that.

pub use ferrofuse_candle::*;
