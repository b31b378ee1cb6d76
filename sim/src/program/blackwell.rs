//! Blackwell's instructions, decoded: `tcgen05`, and the block-scaled `mma.sync`.

use super::{Address, Pair, Predicate, Slot};

/// An address in tensor memory, with the lane in its upper half and the column in its lower half.
#[derive(Clone, Copy)]
pub struct TensorAddress {
    pub base: Slot,
    pub offset: u32,
}

/// How `tcgen05.ld` and `tcgen05.st` spread a warp's registers over lanes and columns.
#[derive(Clone, Copy)]
pub enum Shape {
    /// `.32x32b`: each thread has a lane.
    Lanes,
    /// `.16x32bx2`: two threads have a lane, and the second's columns start this much further on.
    Halves(u32),
    /// `.16x256b`: 16 lanes, laid out as the accumulators of `mma.sync`.
    Fragments,
}

/// `tcgen05.ld` or `tcgen05.st`.
pub struct TensorTransfer {
    pub address: TensorAddress,
    pub shape: Shape,
    pub registers: Vec<Slot>,
}

/// The format of an MMA's scales.
#[derive(Clone, Copy)]
pub enum ScaleFormat {
    Ue4m3,
    Ue8m0,
}

/// The `.kind` of a `tcgen05.mma`. Its instruction descriptor says the rest.
#[derive(Clone, Copy)]
pub enum MmaKind {
    Half,
    Byte,
    /// e2m1 with `per_row` scales for its 64 elements of K. `scales` are A's and B's.
    Scaled {
        per_row: usize,
        scales: [TensorAddress; 2],
    },
}

/// `tcgen05.mma`, with both operands in shared memory.
pub struct TensorMma {
    pub kind: MmaKind,
    pub d: TensorAddress,
    /// A's and B's.
    pub descriptors: [Pair; 2],
    pub instruction: Slot,
    pub accumulate: Predicate,
    /// `.cta_group::2`: it works in both blocks of a pair.
    pub paired: bool,
}

pub enum Tcgen05 {
    Allocate {
        to: Address,
        columns: Slot,
    },
    Free {
        address: Slot,
        columns: Slot,
    },
    Relinquish,
    Load(TensorTransfer),
    Store(TensorTransfer),
    WaitForLoads,
    WaitForStores,
    /// `tcgen05.cp.32x128b.warpx4`.
    Copy {
        to: TensorAddress,
        descriptor: Pair,
        paired: bool,
    },
    Mma(TensorMma),
    Commit {
        barrier: Address,
        multicast: Option<Slot>,
    },
}

/// `mma.sync.m16n8k64` on e2m1, with block scales.
pub struct ScaledMma {
    pub format: ScaleFormat,
    /// Scales for the 64 elements of K.
    pub per_row: usize,
    pub d: [Slot; 4],
    pub a: [Slot; 4],
    pub b: [Slot; 2],
    pub c: [Slot; 4],
    /// A's and B's.
    pub scales: [Slot; 2],
}
