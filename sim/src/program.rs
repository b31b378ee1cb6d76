//! A decoded kernel: what `decode` makes and `run` executes.

pub mod blackwell;

use std::ops::Range;

use blackwell::{ScaledMma, Tcgen05};

use crate::Location;
use crate::lanes::Lanes;
use crate::numeric::Multiplicand;
use crate::syntax::{Header, Lines};

/// An index into a warp's register file, of 32 bits per lane. Constants and special registers have slots
/// too, and a predicate is 0 or 1.
pub type Slot = u32;
/// An index into [`Program::instructions`].
pub type Pc = u32;

/// Always holds 0.
pub const ZERO: Slot = 0;
/// Takes results that nothing wants.
pub const SINK: Slot = 1;

/// The low and high slot of a value. A narrow one has `ZERO` or `SINK` as its high slot.
pub type Pair = [Slot; 2];

/// The generic address of each state space other than global memory. Addresses in all but shared memory are
/// generic from the start.
pub mod window {
    pub const SIZE: u64 = 1 << 40;
    pub const SHARED: u64 = SIZE;
    pub const LOCAL: u64 = 2 * SIZE;
    pub const PARAMETER: u64 = 3 * SIZE;
    pub const CONSTANT: u64 = 4 * SIZE;
}

/// As on the GPU, shared memory starts after a reserved kilobyte...
pub const SHARED_START: u32 = 1024;
/// ...and its addresses hold the block's rank in the cluster from this bit up.
pub const RANK_SHIFT: u32 = 24;

pub struct Program {
    pub header: Header,
    pub instructions: Vec<Instruction>,
    pub slots: usize,
    /// The slots that are filled before a warp starts, and never change.
    pub presets: Vec<(Slot, Preset)>,
    pub lines: Lines,
    /// For each instruction: its line in the PTX, its opcode, and the number of `.loc` lines before it.
    pub origins: Vec<(u32, String, usize)>,
}

impl Program {
    /// The slots that instructions write. They lie between `ZERO` and the other presets.
    pub fn register_slots(&self) -> Range<usize> {
        SINK as usize..self.slots + 1 - self.presets.len()
    }

    pub fn uses_tensor_memory(&self) -> bool {
        self.instructions.iter().any(|instruction| matches!(instruction.op, Op::Tcgen05(_)))
    }

    pub fn location(&self, pc: Pc) -> Location {
        let (ptx_line, instruction, locs) = self.origins[pc as usize].clone();
        let mut lines = self.lines.up_to(locs);
        Location { ptx_line, instruction, source: lines.next(), trail: lines.collect() }
    }
}

/// A constant or a special register. The index, where there is one, picks x, y or z.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Preset {
    Constant(u32),
    /// The address of this offset in the block's shared memory.
    SharedAddress(u32),
    Thread(usize),
    BlockSize(usize),
    Block(usize),
    GridSize(usize),
    Cluster(usize),
    Clusters(usize),
    Lane,
    LanesBelow,
    Warp,
    Rank,
    ClusterSize,
    Sm,
    SmCount,
    DynamicSharedBytes,
}

impl Preset {
    pub fn differs_between_clusters(self) -> bool {
        matches!(self, Self::Block(_) | Self::Cluster(_) | Self::Sm)
    }
}

pub struct Instruction {
    pub op: Op,
    pub guard: Option<Predicate>,
    pub members: Members,
}

#[derive(Clone, Copy)]
pub struct Predicate {
    pub slot: Slot,
    pub negated: bool,
}

/// The lanes that must reach an instruction before any executes it.
#[derive(Clone, Copy)]
pub enum Members {
    Any,
    /// All that have not exited.
    Live,
    /// All 32.
    Whole,
    /// Those that this mask names and that have not exited.
    Named(Slot),
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Space {
    Generic,
    Global,
    /// The block's own shared memory.
    Shared,
    /// The shared memory of any block in the cluster.
    ClusterShared,
    /// Parameters, local memory or constants.
    Private,
}

#[derive(Clone, Copy)]
pub struct Address {
    pub space: Space,
    pub base: Pair,
    pub offset: u64,
}

/// Computes up to two slots of a register file for all lanes, from up to six.
pub type Formula = Box<dyn Fn(&mut [Lanes], &[Slot; 6], Pair) + Send + Sync>;

/// An instruction whose result in each lane depends on that lane's registers alone.
pub struct Compute {
    pub formula: Formula,
    pub sources: [Slot; 6],
    pub results: Pair,
    /// Whether any uninitialised input spoils the result, even if it seems to make no difference.
    pub strict: bool,
}

/// The memory order of an access, as far as it orders different blocks.
#[derive(Clone, Copy)]
pub struct Ordering {
    /// Whether it is atomic, volatile or has a memory order, in a scope beyond its block.
    pub strong: bool,
    /// Whether it releases the block's earlier accesses, as a fence before it would.
    pub releases: bool,
}

/// A load or a store of a vector of `size`-byte elements.
pub struct Transfer {
    pub address: Address,
    pub size: usize,
    pub signed: bool,
    pub ordering: Ordering,
    pub values: Vec<Pair>,
}

/// Combines the old value in memory, or a running total, with up to two operands.
pub type Combine = Box<dyn Fn(u64, u64, u64) -> u64 + Send + Sync>;

pub struct Atomic {
    pub address: Address,
    pub size: usize,
    pub ordering: Ordering,
    pub combine: Combine,
    pub operands: [Pair; 2],
    pub result: Pair,
}

#[derive(Clone, Copy)]
pub enum ShuffleMode {
    Up,
    Down,
    Butterfly,
    Index,
}

#[derive(Clone, Copy)]
pub enum Poll {
    All,
    Any,
    Uniform,
    Ballot,
    Count,
}

/// An exchange among the lanes of a warp.
pub enum Exchange {
    Shuffle { mode: ShuffleMode, value: Slot, lane: Slot, clamp: Slot, results: Pair },
    Vote { poll: Poll, predicate: Predicate, result: Slot },
    Reduce { combine: Combine, value: Slot, result: Slot },
    Elect { results: Pair },
    ActiveMask { result: Slot },
}

/// `bar` or `barrier`.
pub struct Barrier {
    pub id: Slot,
    pub threads: Option<Slot>,
    pub wait: bool,
    pub reduction: Option<(Poll, Predicate, Slot)>,
}

pub enum Mbarrier {
    Init {
        count: Slot,
    },
    Invalidate,
    /// Expects `bytes` more, then arrives `count` times. Either may be `ZERO`.
    Arrive {
        count: Slot,
        bytes: Slot,
        state: Pair,
    },
    /// Tests for the end of the phase with this parity. The state from an arrival is its phase.
    Test {
        parity: Slot,
        result: Slot,
    },
    /// Arrives when the thread's earlier `cp.async` copies are done.
    ArriveAfterCopies {
        counted: bool,
    },
}

/// `cp.async`.
pub struct AsyncCopy {
    pub to: Address,
    pub from: Address,
    pub size: usize,
    pub source_bytes: Slot,
    pub ignore_source: Predicate,
}

/// The global side of a bulk copy.
pub enum Extent {
    Linear { bytes: Slot },
    Tensor { coordinates: Vec<Slot> },
}

/// `cp.async.bulk`.
pub struct BulkCopy {
    pub shared: Address,
    /// The data, or the tensor map.
    pub global: Address,
    pub extent: Extent,
    /// A load signals this mbarrier. A store has none.
    pub barrier: Option<Address>,
    pub multicast: Option<Slot>,
    /// `.cta_group::2`: the mbarrier may be in the other block of the pair that gets the data.
    pub paired: bool,
}

/// The kinds of asynchronous work that are committed and waited for in groups.
#[derive(Clone, Copy)]
pub enum Queue {
    Copy,
    Bulk,
    Wgmma,
}

/// `ldmatrix` or `stmatrix`.
pub struct Matrices {
    pub address: Address,
    pub transposed: bool,
    pub registers: Vec<Slot>,
}

/// `mma.sync.m16n8k16`.
pub struct Mma {
    pub format: Multiplicand,
    pub d: [Slot; 4],
    pub a: [Slot; 4],
    pub b: [Slot; 2],
    pub c: [Slot; 4],
}

/// A `wgmma` operand in shared memory.
#[derive(Clone, Copy)]
pub struct SharedMatrix {
    pub descriptor: Pair,
    /// Whether M or N, rather than K, is contiguous.
    pub transposed: bool,
}

pub enum WgmmaA {
    Registers([Slot; 4]),
    Shared(SharedMatrix),
}

/// `wgmma.mma_async.m64nNk16`, or `k32` on e4m3.
pub struct Wgmma {
    /// One for each 16 values of K.
    pub formats: &'static [Multiplicand],
    pub accumulators: Vec<Slot>,
    pub a: WgmmaA,
    pub b: SharedMatrix,
    pub accumulate: Predicate,
    pub negate: bool,
}

pub enum Op {
    Compute(Compute),
    /// Unlike a computation, it may carry along an accumulator that is in flight, as ptxas removes it.
    Move {
        to: Pair,
        from: Pair,
    },
    Branch(Pc),
    BranchIndexed {
        index: Slot,
        targets: Vec<Pc>,
    },
    Exit,
    Trap(String),
    /// A hint, or a fence that orders nothing that the simulator reorders.
    Nothing,
    /// `vprintf`, with the local addresses of its two arguments and its result.
    Print([u64; 3]),
    Load(Transfer),
    Store(Transfer),
    /// `st.async`, and the mbarrier that counts its bytes.
    AsyncStore(Box<(Transfer, Address)>),
    Atomic(Box<Atomic>),
    Exchange(Exchange),
    WarpSync(Slot),
    Barrier(Barrier),
    ClusterArrive,
    ClusterWait,
    SetRegisters(u32),
    /// `griddepcontrol.wait`.
    AwaitLaunchAhead,
    /// `griddepcontrol.launch_dependents`.
    TriggerDependents,
    /// A fence that releases the block's accesses to other blocks.
    Fence,
    ProxyFence,
    Mbarrier(Address, Mbarrier),
    AsyncCopy(Box<AsyncCopy>),
    BulkCopy(Box<BulkCopy>),
    /// `cp.async.bulk.prefetch`, with its number of bytes.
    BulkPrefetch(Address, Slot),
    Commit(Queue),
    /// Waits until at most this many groups are pending.
    WaitGroup(Queue, u32),
    /// `cp.async.wait_all`.
    WaitAllCopies,
    LoadMatrices(Matrices),
    StoreMatrices(Matrices),
    Mma(Mma),
    WgmmaFence,
    Wgmma(Box<Wgmma>),
    ScaledMma(Box<ScaledMma>),
    Tcgen05(Box<Tcgen05>),
}
