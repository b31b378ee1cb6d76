//! The GEMM for a few rows of A, as in decoding, where the time is that of reading the weights once.
//!
//! It computes the transpose, `W Aᵀ`, so the rows of A, here called *tokens*, come in steps of 8. A CTA has only 8 to 32
//! columns, which fills every SM even for a narrow layer. Its warps take alternate K tiles, never wait for each other in
//! the loop, and add up their partial results at the end.
//!
//! Nothing is transposed on the way to the tensor cores. A sum over K may take any order that both operands share, so
//! each lane simply takes 16 adjacent bytes of its rows from both. The weights wait in a ring of which every lane has its
//! own part, and the tokens come straight from L2 into registers.
//!
//! The kernel is small enough to share an SM with the launch ahead. It fills its rings under that one, and so memory
//! stays busy while one launch ends and the next begins.

mod operands;
mod reduce;

use operands::{Stage, TokenLoader, Tokens, WeightLoader};
use reduce::{Finisher, Partials};

use crate::abi::gemm::{StreamingParams, StreamingTile};
use crate::ptx::param::ParamAddress;
use crate::ptx::thread;
use crate::tile::compiler::rolled;
use crate::tile::{Accumulator, CopyRing, Cta, Float16, SharedMemory, Team, ThisThread, Warp};

/// The kernel. A tile has `8 * F` columns, which make `F` fragments of weights, and a K tile has `32 * S` elements. There
/// are `8 * G` tokens, in accumulators `W` fragments wide. `PENDING` stages may still be loading when one is needed.
///
/// # Safety
/// Launched as planned.
#[inline(always)]
pub unsafe fn run<
    T: Float16,
    const F: usize,
    const S: usize,
    const G: usize,
    const W: usize,
    const PENDING: usize,
>(
    shape: StreamingTile,
    p: &StreamingParams,
    _: ParamAddress,
) {
    // SAFETY: a warp's lanes walk the same K tiles, and every thread reaches the one barrier after the loop.
    let (cta, warp) = unsafe { (Cta::current(), Warp::current()) };
    let rings =
        SharedMemory::new(shape.shared_bytes()).array::<Stage>(StreamingTile::MAX_WARPS * shape.stages);
    let first_column = thread::block_idx_x() * shape.columns;
    let (mut k, k_stride) = (warp.index() * shape.k_tile(), thread::block_dim_x() / 32 * shape.k_tile());

    if p.reads_weights_early == 0 {
        thread::griddep_wait();
    }
    // SAFETY: launched as planned, and the launch ahead does not write the weights or has ended. A lane reads only what it
    // copied itself, and refills a stage only after its MMAs have used it.
    let (mut ring, mut weights) = unsafe {
        (
            CopyRing::new(rings.chunk(warp.index(), shape.stages), ThisThread),
            WeightLoader::<F, S>::new(p, first_column, k, k_stride),
        )
    };
    for _ in rolled(0..shape.stages - 1) {
        ring.fill(
            #[inline(always)]
            |stage| weights.load_next(stage),
        );
    }
    thread::griddep_wait();
    // SAFETY: launched as planned, and earlier launches have ended.
    let mut token_loader = unsafe { TokenLoader::<G, S>::new::<T>(shape, p, k, k_stride) };
    let mut next: Tokens<G, S> = token_loader.load_next();
    // The last stage is filled only now, so that memory has work while the first tokens are on their way.
    ring.fill(
        #[inline(always)]
        |stage| weights.load_next(stage),
    );
    // SAFETY: as above, and the columns are this CTA's.
    let start_epilogue = #[inline(always)]
    || unsafe { Finisher::new(shape, p, first_column) };
    let early_finisher = if shape.loads_ahead() { Some(start_epilogue()) } else { None };

    let mut accumulators = [Accumulator::<W>::ZERO; F];
    let mut sums_of_squares = [0.0; G];
    while k < p.k {
        if k >= p.trigger_k {
            thread::griddep_launch_dependents();
        }
        let mut tokens = next;
        if shape.loads_ahead() {
            next = token_loader.load_next();
        }
        if token_loader.normalizes() {
            tokens.add_squares_to(&mut sums_of_squares);
            tokens.apply_norm_weights(p.norm.adds_one != 0);
        }
        let stage = ring.wait::<PENDING>();
        tokens.multiply_into::<T, F, W>(warp, stage, &mut accumulators);
        if !shape.loads_ahead() {
            next = token_loader.load_next();
        }
        ring.fill(
            #[inline(always)]
            |stage| weights.load_next(stage),
        );
        k += k_stride;
    }
    ring.drain();

    let finisher = if let Some(finisher) = early_finisher { finisher } else { start_epilogue() };
    let partials = Partials::new(shape, rings);
    // SAFETY: each warp writes only its own ring, whose copies have ended, and the barrier orders that before the reads.
    unsafe {
        partials.write(warp, &accumulators, sums_of_squares);
        cta.sync();
        finisher.store(&partials);
    }
}
