//! What the simulator refuses, and what it finds in a running kernel.

use std::fmt;

/// Why a call failed.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The PTX is malformed, or uses something that the simulator does not know.
    #[error("line {line} of the PTX: {message}")]
    #[non_exhaustive]
    Ptx {
        /// Counted from 1.
        line: u32,
        /// What is wrong; it names the instruction.
        message: String,
    },
    /// The simulated device memory is used up.
    #[error("out of simulated device memory: {requested} bytes requested, {available} available")]
    #[non_exhaustive]
    OutOfMemory {
        /// Bytes asked for.
        requested: u64,
        /// Bytes left.
        available: u64,
    },
    /// An address range, tensor map or launch that the CUDA driver would refuse too.
    #[error("{0}")]
    Invalid(String),
    /// The kernel did something wrong. The chip stays usable.
    #[error("{0}")]
    Fault(Box<Report>),
    /// Nothing orders two copies, fills or frees of the same bytes. A race that involves a kernel is a
    /// [`Fault`](Self::Fault).
    #[error("race: {0}")]
    Race(String),
}

/// The kinds of fault that a kernel can commit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Fault {
    /// An access outside every allocation, the block's shared memory or the parameters.
    OutOfBounds,
    /// An address that is not a multiple of what the instruction needs.
    Misaligned,
    /// A value from memory or a register that nothing wrote reached a branch, an address or global memory.
    Uninitialized,
    /// Two accesses to the same byte, one a write, with nothing to order them. In global memory they come from
    /// different blocks, from launches that overlap, or from different streams.
    Race,
    /// A `fence.proxy.async` or `wgmma.fence` is missing.
    MissingFence,
    /// An accumulator was read before the wait for its `wgmma`, or for the commit of its `tcgen05.mma`.
    AccumulatorInFlight,
    /// No thread can go on.
    Deadlock,
    /// Only part of a warp or warpgroup reached an instruction that needs all of it.
    Divergence,
    /// A block exited while a copy or a peer in its cluster could still touch its shared memory.
    EarlyExit,
    /// An operand breaks the instruction's rules, such as an arrival too many at a barrier.
    InvalidOperand,
    /// The kernel executed `trap`, as a Rust panic does.
    Trap,
    /// Tensor memory was used outside an allocation or outside the warp's own lanes, or was not freed.
    TensorMemory,
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::OutOfBounds => "access out of bounds",
            Self::Misaligned => "misaligned access",
            Self::Uninitialized => "use of an uninitialised value",
            Self::Race => "race",
            Self::MissingFence => "missing fence",
            Self::AccumulatorInFlight => "accumulator read before its wait",
            Self::Deadlock => "deadlock",
            Self::Divergence => "divergent collective",
            Self::EarlyExit => "early exit",
            Self::InvalidOperand => "invalid operand",
            Self::Trap => "trap",
            Self::TensorMemory => "misuse of tensor memory",
        })
    }
}

/// An instruction's place in the PTX and in the source.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Location {
    /// The line of the PTX, counted from 1.
    pub ptx_line: u32,
    /// The opcode with its modifiers.
    pub instruction: String,
    /// Its file and line, if the PTX has `.loc` lines.
    pub source: Option<(String, u32)>,
    /// The nearest lines of other files that come before it in the PTX. Where the instruction was inlined
    /// from a small wrapper, these show what it was inlined into.
    pub trail: Vec<(String, u32)>,
}

impl fmt::Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "`{}` (PTX line {})", self.instruction, self.ptx_line)?;
        self.source.iter().try_for_each(|(file, line)| write!(f, " at {file}:{line}"))?;
        let trail: Vec<String> = self.trail.iter().map(|(file, line)| format!("{file}:{line}")).collect();
        if trail.is_empty() { Ok(()) } else { write!(f, "\n      after {}", trail.join(", ")) }
    }
}

/// A fault, and who committed it where.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Report {
    /// Its kind.
    pub fault: Fault,
    /// The kernel's name.
    pub kernel: String,
    /// The block's index in the grid.
    pub block: [u32; 3],
    /// The thread's index in the block.
    pub thread: [u32; 3],
    /// The instruction at fault.
    pub location: Location,
    /// What happened.
    pub message: String,
    /// Others involved, each with its role: the other side of a race, or each waiter in a deadlock.
    pub related: Vec<(String, Location)>,
    /// Whether it is a race in global memory between two blocks of one launch, which has run to its end.
    pub between_blocks: bool,
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { fault, kernel, block, thread, location, message, related, .. } = self;
        write!(f, "{fault} in {kernel}, block {block:?}, thread {thread:?}: {message}\n  in {location}")?;
        related.iter().try_for_each(|(role, location)| write!(f, "\n  {role} {location}"))
    }
}
