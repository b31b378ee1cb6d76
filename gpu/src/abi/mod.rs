//! What host and device must agree on: parameter structs, shared-memory layouts and the table of kernels.

/// Declares parameter structs: C layout, and on the host plain bytes with no padding.
macro_rules! params {
    ($($item:item)+) => {$(
        #[repr(C)]
        #[derive(Clone, Copy, Debug)]
        #[cfg_attr(not(target_arch = "nvptx64"), derive(bytemuck::Pod, bytemuck::Zeroable))]
        $item
    )+};
}

#[macro_use]
mod arch;
#[macro_use]
mod code;
#[cfg(not(target_arch = "nvptx64"))]
#[macro_use]
pub mod table;

mod divisor;
pub mod nvfp4;
pub mod status;
pub mod swizzle;

// The host sees every family of kernels. A compilation for the GPU sees only its own.
#[cfg(any(family = "attention", not(target_arch = "nvptx64")))]
pub mod attention;
#[cfg(any(family = "blackwell", not(target_arch = "nvptx64")))]
pub mod blackwell;
#[cfg(any(
    family = "blackwell",
    family = "gemm",
    family = "fp8",
    family = "dequantizing",
    family = "streaming",
    not(target_arch = "nvptx64")
))]
pub mod gemm;
#[cfg(any(family = "layer", not(target_arch = "nvptx64")))]
pub mod layer;
#[cfg(any(family = "probes", not(target_arch = "nvptx64")))]
pub mod probes;
#[cfg(any(family = "quantize", not(target_arch = "nvptx64")))]
pub mod quantize;
#[cfg(any(family = "repack", not(target_arch = "nvptx64")))]
pub mod repack;

pub use arch::{Arch, Archs};
pub use code::{Code, Coded};
pub use divisor::Divisor;

coded! {
    /// A 16-bit element type.
    pub enum Dtype {
        F16,
        Bf16,
    }

    /// A floating-point element type.
    pub enum FloatType {
        F16,
        Bf16,
        F32,
    }
}

impl FloatType {
    #[inline(always)]
    pub const fn bytes(self) -> u32 {
        match self {
            Self::F16 | Self::Bf16 => 2,
            Self::F32 => 4,
        }
    }

    /// The same type, if it has 16 bits.
    #[inline(always)]
    pub const fn narrow(self) -> Option<Dtype> {
        match self {
            Self::F16 => Some(Dtype::F16),
            Self::Bf16 => Some(Dtype::Bf16),
            Self::F32 => None,
        }
    }
}

impl Dtype {
    /// The type that a parameter holds as `dtype as u32`.
    #[inline(always)]
    pub const fn from_code(code: u32) -> Self {
        if code == Self::F16 as u32 { Self::F16 } else { Self::Bf16 }
    }
}

params! {
    /// The driver's opaque description of a tensor, for TMA. It must lie at a multiple of 64 bytes in
    /// its parameter struct; the build aligns the struct itself.
    pub struct TensorMap(pub [u64; 16]);

    /// A batch of matrices with contiguous rows. Strides are in bytes.
    pub struct Matrix {
        pub address: u64,
        pub row_stride: u64,
        pub batch_stride: u64,
    }

    /// The scale of each head of an FP8 cache.
    pub struct HeadScales {
        /// Where the `f32`s are. If it is zero, every head's scale is `number`.
        pub address: u64,
        /// Bytes from one head's scale to the next.
        pub stride: u32,
        pub number: f32,
    }
}

impl Matrix {
    #[inline(always)]
    pub const fn row(&self, batch: u32, row: u32) -> u64 {
        self.address + batch as u64 * self.batch_stride + row as u64 * self.row_stride
    }

    /// Whether a tensor map can describe it.
    #[inline(always)]
    pub const fn suits_tma(&self) -> bool {
        self.alignment() == 16 && (self.row_stride | self.batch_stride) < 1 << 40
    }

    /// The largest power of two, up to 16, that divides the address of every row.
    #[inline(always)]
    pub const fn alignment(&self) -> u32 {
        let bits = (self.address | self.row_stride | self.batch_stride | 16) as u32;
        bits & bits.wrapping_neg()
    }
}

/// The most shared memory that a CTA can have on Hopper.
pub const HOPPER_SHARED_BYTES: u32 = 227 * 1024;

/// Shared memory for the barriers of a ring: a full and an empty one for each stage.
#[inline(always)]
pub const fn ring_bytes(stages: u32) -> u32 {
    16 * stages
}

/// The most CTAs in a cluster that every Hopper GPU can run.
pub const MOST_CLUSTER_BLOCKS: u32 = 8;

/// An inbox starts with its barrier.
pub const INBOX_HEADER_BYTES: u32 = 128;

/// Shared memory in which a CTA of a cluster receives the partial results for its share of `pieces`.
#[inline(always)]
pub const fn inbox_bytes(pieces: u32, piece_bytes: u32) -> u32 {
    let (mut most, mut size) = (0, 2);
    while size <= MOST_CLUSTER_BLOCKS {
        let places = pieces.next_multiple_of(size);
        (most, size) = (if places > most { places } else { most }, size + 1);
    }
    INBOX_HEADER_BYTES + most * piece_bytes
}

/// A kernel's launch bounds, from which ptxas derives its register budget.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Bounds {
    /// The most threads in a CTA.
    pub threads: u32,
    /// The CTAs that must fit on one SM.
    pub blocks: u32,
}
