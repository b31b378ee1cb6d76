pub use crate::tile::{Bf16, F16, Float16 as Element, pack, unpack};
