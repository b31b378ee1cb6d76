//! One function per PTX instruction. All assembly and all LLVM intrinsics are here.
//!
//! Global addresses are `u64`, and shared addresses are `u32` offsets into the CTA's shared window.
//! Barriers, shuffles and votes are intrinsics, because LLVM knows those to be convergent.

/// Declares LLVM intrinsics. Newer compilers have an ABI for them, which the build script detects.
macro_rules! intrinsics {
    ($($declarations:tt)+) => {
        #[cfg(llvm_intrinsic_abi)]
        unsafe extern "llvm-intrinsic" { $($declarations)+ }
        #[cfg(not(llvm_intrinsic_abi))]
        unsafe extern "C" { $($declarations)+ }
    };
}

#[cfg(family = "blackwell")]
pub mod blackwell;
pub mod cp_async;
pub mod global;
pub mod math;
pub mod mbarrier;
pub mod mma;
#[macro_use]
pub mod param;
#[macro_use]
pub mod print;
pub mod shared;
#[cfg(family = "blackwell")]
pub mod tcgen05;
pub mod thread;
pub mod tma;
pub mod warp;
pub mod wgmma;
