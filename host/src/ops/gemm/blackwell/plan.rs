//! Chooses a Blackwell kernel and its schedule.

use ferrofuse_gpu::abi::Dtype;
use ferrofuse_gpu::abi::blackwell::{Fp4Params, Fp4Tile, K_TILE, TILE_ROWS, kernels};
use ferrofuse_gpu::abi::gemm::Schedule;

use crate::ops::gemm::plan::schedule;
use crate::ops::gemm::problem::{Epilogue, Format, Input, Problem};
use crate::ops::tuning;
use crate::runtime::backend::DeviceFacts;
use crate::runtime::kernel::TypedKernel;
use crate::{DType, Kernel, Result};

pub(in crate::ops::gemm) struct Plan {
    pub(super) kernel: TypedKernel<Fp4Params>,
    pub(super) tile: Fp4Tile,
    pub(super) schedule: Schedule,
    pub(super) ctas: u32,
    /// How many columns of C slot 1 lies after slot 0.
    pub(super) slot_distance: u32,
}

/// The kernels that the device has opted in to, for a C of this type.
fn variants(device: &DeviceFacts, c: Dtype) -> impl Iterator<Item = (TypedKernel<Fp4Params>, Fp4Tile)> {
    device.blackwell.into_iter().flat_map(move |arch| {
        TypedKernel::tiled(kernels::TCGEN05, arch, c).chain(TypedKernel::tiled(kernels::MMA, arch, c))
    })
}

/// Every kernel that a plan for these types can name.
pub(in crate::ops::gemm) fn kernels_for(
    a: DType,
    weights: DType,
    device: &DeviceFacts,
) -> Vec<&'static Kernel> {
    let all = [Dtype::F16, Dtype::Bf16].into_iter().flat_map(|c| variants(device, c));
    all.filter(|_| (a, weights) == (DType::Nvfp4, DType::Nvfp4)).map(|(kernel, _)| kernel.untyped()).collect()
}

/// Whether the tensor cores can take the operands as they lie. Repacked weights have another order within K than A.
fn is_served(p: &Problem) -> bool {
    let is_plain_nvfp4 = |input: &Input| matches!(input.format, Format::Nvfp4(_)) && !input.repacked;
    is_plain_nvfp4(&p.a)
        && p.slots.iter().all(|slot| is_plain_nvfp4(&slot.tensor))
        && p.k > 0
        && p.gather.is_none()
        && !matches!(p.epilogue, Epilogue::Heads { .. })
}

/// The plan, if the device has opted in and a kernel serves the problem.
///
/// No timing stands behind the choice of tile. It takes the one whose busiest SM loads the fewest bytes, and of equals
/// the narrower, whose epilogue runs under the next tile's MMAs.
pub(in crate::ops::gemm) fn plan(p: &Problem, device: &DeviceFacts) -> Result<Option<Plan>> {
    if device.blackwell.is_none() || !is_served(p) {
        return Ok(None);
    }
    let c = if p.c_dtype == DType::F16 { Dtype::F16 } else { Dtype::Bf16 };
    let mut best = None;
    for (kernel, tile) in variants(device, c).filter(|(kernel, _)| tuning::allows_kernel(kernel.untyped())) {
        // A linear layer's second half starts with a tile, so that no tile of slot 0 reaches into it.
        let half = p.least_columns().next_multiple_of(tile.columns);
        let (columns, slot_distance) = if p.is_gated() { (p.n, 0) } else { (half.min(p.n), half) };
        let (schedule, tiles) = schedule(p, device, [TILE_ROWS, tile.columns, K_TILE], columns, 1)?;
        let cost = (u64::from(tiles.div_ceil(device.sm_count)) * u64::from(tile.stage_bytes()), tile.columns);
        if best.as_ref().is_none_or(|&(least, _)| cost < least) {
            best = Some((
                cost,
                Plan { kernel, tile, schedule, ctas: tiles.min(device.sm_count), slot_distance },
            ));
        }
    }
    Ok(best.map(|(_, plan)| plan))
}

impl Plan {
    pub fn summary(&self) -> crate::Plan {
        let slots = if self.slot_distance == 0 { 1 } else { 2 };
        crate::Plan {
            tile: [TILE_ROWS, slots * self.tile.columns],
            ..crate::Plan::launching([Some(self.kernel.untyped())])
        }
    }
}
