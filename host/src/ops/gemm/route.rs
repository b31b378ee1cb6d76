//! Where a checked GEMM goes: weights that no kernel reads are repacked, an FP8 A that TMA cannot load is copied, and
//! then one planner takes the problem.

use super::align_rows::AlignRows;
use super::{Problem, blackwell, plan};
use crate::ops::formats::repack;
use crate::ops::operation::{self, Problem as _};
use crate::ops::plan::WORKSPACE_ALIGN;
use crate::runtime::backend::{DeviceFacts, Launcher};
use crate::{Arch, DType, Kernel, Result};

/// The plan of whichever planner took the problem. A new route is a variant here, and an arm in each method.
enum Route {
    /// The kernels that multiply in 16 bits, and widen any narrower operand.
    Float16(plan::Plan),
    /// The FP8 tensor cores, after a copy of A that starts the workspace.
    AlignedFp8(<AlignRows as operation::Problem>::Plan, plan::Plan),
    /// Blackwell's kernels, which multiply NVFP4 as it is.
    Blackwell(blackwell::Plan),
}

impl Route {
    fn plan(problem: &Problem, device: &DeviceFacts) -> Result<Self> {
        if let Some((copy, rest)) = problem.with_a_aligned(device.arch, 0) {
            return Ok(Self::AlignedFp8(copy.plan(device)?, plan::plan(&rest, device)?));
        }
        match blackwell::plan(problem, device)? {
            Some(plan) => Ok(Self::Blackwell(plan)),
            None => plan::plan(problem, device).map(Self::Float16),
        }
    }

    /// Every kernel that a route can name for activations and weights of these types.
    fn kernels_for(a: DType, weights: DType, device: &DeviceFacts) -> Result<Vec<&'static Kernel>> {
        let copy = Vec::from_iter(AlignRows::kernel_of(device.arch).filter(|_| a == DType::Fp8));
        Ok([plan::kernels_for(a, weights, device)?, blackwell::kernels_for(a, weights, device), copy]
            .concat())
    }

    fn summary(&self) -> crate::Plan {
        match self {
            Self::Float16(plan) => plan.summary(),
            Self::AlignedFp8(copy, plan) => preceded_by(AlignRows::summary(copy), plan.summary()),
            Self::Blackwell(plan) => plan.summary(),
        }
    }

    /// # Safety
    /// As [`operation::Problem::launch`].
    unsafe fn launch(&self, problem: &Problem, workspace: u64, launcher: &Launcher<'_>) -> Result<()> {
        // SAFETY: the caller's promise, and the summary has room for a copy of A before the main loop's own workspace.
        unsafe {
            match self {
                Self::Float16(plan) => problem.launch_plan(plan, workspace, launcher),
                Self::AlignedFp8(copy_plan, plan) => {
                    let (copy, rest) =
                        problem.with_a_aligned(Arch::Sm90a, workspace).expect("it was planned so");
                    copy.launch(copy_plan, workspace, launcher)?;
                    rest.launch_plan(
                        plan,
                        workspace + AlignRows::summary(copy_plan).workspace_end(),
                        launcher,
                    )
                }
                Self::Blackwell(plan) => plan.launch(problem, launcher),
            }
        }
    }
}

/// The summary `main`, with the launches and the workspace of `first` before its own.
fn preceded_by(first: crate::Plan, main: crate::Plan) -> crate::Plan {
    let all = first.followed_by(main);
    crate::Plan { kernels: all.kernels, workspace: all.workspace, ..main }
}

/// Every kernel that a GEMM on activations and weights of these types can launch.
pub(super) fn kernels_for(a: DType, weights: DType, device: &DeviceFacts) -> Result<Vec<&'static Kernel>> {
    let mut all = Route::kernels_for(a, weights, device)?;
    all.extend((weights == DType::Int4).then(|| repack::Problem::kernel(device).untyped()));
    Ok(all)
}

pub(crate) struct Plan {
    /// The launches that repack the slots' tensors.
    repacks: [<Option<repack::Problem> as operation::Problem>::Plan; 2],
    /// The bytes of their results, which start the workspace.
    repacked_bytes: usize,
    route: Route,
}

/// A problem's repacks, and the problem that is then left.
struct Steps {
    repacks: [Option<repack::Problem>; 2],
    bytes: usize,
    rest: Problem,
}

impl Problem {
    /// The steps of a problem whose weights are repacked first, to `workspace`.
    fn with_repacks_apart(&self, workspace: u64) -> Option<Steps> {
        if self.repacks.iter().all(Option::is_none) {
            return None;
        }
        let mut steps = Steps { repacks: [None; 2], bytes: 0, rest: Self { repacks: [None; 2], ..*self } };
        for (slot, source) in self.repacks.into_iter().enumerate() {
            let Some(source) = source else { continue };
            let address = workspace + steps.bytes as u64;
            steps.repacks[slot] = repack::Problem::new(source, address);
            steps.rest.slots[slot].tensor = source.result(address);
            steps.bytes += source.result_bytes().next_multiple_of(WORKSPACE_ALIGN);
        }
        if self.shares_tensor {
            steps.rest.slots[1].tensor = steps.rest.slots[0].tensor;
        }
        Some(steps)
    }
}

impl operation::Problem for Problem {
    type Plan = Plan;

    fn plan(&self, device: &DeviceFacts) -> Result<Plan> {
        // The workspace is aligned as address 0 is, and a plan depends on nothing else of an address.
        let Some(Steps { repacks: [first, second], bytes, rest }) = self.with_repacks_apart(0) else {
            return Ok(Plan { repacks: [None; 2], repacked_bytes: 0, route: Route::plan(self, device)? });
        };
        let repacks = [first.plan(device)?, second.plan(device)?];
        Ok(Plan { repacks, repacked_bytes: bytes, route: Route::plan(&rest, device)? })
    }

    fn summary(plan: &Plan) -> crate::Plan {
        let routed = plan.route.summary();
        if plan.repacked_bytes == 0 {
            return routed;
        }
        let repacks =
            crate::Plan::launching(plan.repacks.map(|plan| plan.map(|(kernel, _)| kernel.untyped())));
        preceded_by(repacks.with_more_workspace(plan.repacked_bytes), routed)
    }

    unsafe fn launch(&self, plan: &Plan, workspace: u64, launcher: &Launcher<'_>) -> Result<()> {
        // SAFETY: the caller's promise. The summary has room for the repacked weights before the route's own workspace.
        unsafe {
            let Some(steps) = self.with_repacks_apart(workspace) else {
                return plan.route.launch(self, workspace, launcher);
            };
            for (repack, repack_plan) in steps.repacks.iter().zip(&plan.repacks) {
                repack.launch(repack_plan, 0, launcher)?;
            }
            plan.route.launch(&steps.rest, workspace + steps.bytes as u64, launcher)
        }
    }
}
