//! Launches the kernels of attention and of a merge.

use ferrofuse_gpu::abi::Divisor;
use ferrofuse_gpu::abi::attention::{self as abi, HELPER_THREADS, kernels};

use super::choose::MainLoop;
use super::lists::{ListAddresses, Lists};
use super::params::{Addresses, optional_lse};
use super::plan::{self, Plan};
use super::problem::{MergeProblem, Problem};
use crate::Result;
use crate::ops::{cost, operation};
use crate::runtime::backend::{LaunchConfig, Launcher};
use crate::runtime::device::DeviceFacts;
use crate::runtime::kernel::TypedKernel;

impl Plan {
    pub(super) fn prepare_kernel(&self) -> TypedKernel<abi::PrepareParams> {
        TypedKernel::plain(kernels::PREPARE, self.arch)
    }

    fn combine_kernel(&self) -> TypedKernel<abi::CombineParams> {
        TypedKernel::plain(kernels::COMBINE, self.arch)
    }
}

impl Problem {
    /// Queues the kernel that writes the work lists.
    ///
    /// # Safety
    /// `lists` is the plan's. Its memory at `at`, the problem's lengths and offsets, and its status word are
    /// valid and free of conflicting work until the kernel has run.
    pub(super) unsafe fn launch_prepare(
        &self,
        plan: &Plan,
        lists: &Lists,
        at: ListAddresses,
        launcher: &Launcher<'_>,
    ) -> Result<()> {
        let config = LaunchConfig::new(1, HELPER_THREADS, abi::PREPARE_SHARED_BYTES);
        // SAFETY: the kernel touches only that memory, and the lists have room for any batch within the bounds.
        unsafe { launcher.launch(plan.prepare_kernel(), &config, &self.prepare_params(lists, at)) }
    }
}

/// An attention kernel, with as much of its parameters as can be made before any launch.
#[allow(clippy::large_enum_variant, reason = "a call must not allocate")]
enum Ready {
    Wgmma(TypedKernel<abi::WgmmaParams>, abi::WgmmaParams),
    Mma(TypedKernel<abi::MmaParams>, abi::Common),
}

impl operation::Problem for Problem {
    type Plan = Plan;

    fn plan(&self, device: &DeviceFacts) -> Result<Plan> {
        plan::plan(self, device)
    }

    fn summary(plan: &Plan) -> crate::Plan {
        let [short, long] = plan.main.passes.map(|pass| pass.map(|pass| pass.choice));
        crate::Plan {
            main: long.or(short).map(|choice| choice.main_loop.kernel()),
            tile: long.or(short).map_or([0, 0], |choice| [choice.rows, choice.keys]),
            splits: plan.main.splits,
            workspace: plan.workspace as usize,
            ..crate::Plan::launching([
                plan.own_lists.map(|_| plan.prepare_kernel().untyped()),
                short.map(|choice| choice.main_loop.kernel()),
                long.map(|choice| choice.main_loop.kernel()),
                plan.combines().then(|| plan.combine_kernel().untyped()),
            ])
        }
    }

    unsafe fn launch(&self, plan: &Plan, workspace: u64, launcher: &Launcher<'_>) -> Result<()> {
        let own = plan.own_lists.unwrap_or(ListAddresses { items: 0, tickets: 0 });
        let own = ListAddresses { items: workspace + own.items, tickets: workspace + own.tickets };
        let at = Addresses { workspace, lists: self.work_list.map_or(own, |list| list.addresses) };
        // Encoding a tensor map can fail, so it comes before any launch.
        let mut ready = [None, None];
        for (index, pass) in plan.main.passes.iter().enumerate() {
            let Some(pass) = pass else { continue };
            let common = self.common(plan, index, pass, at);
            let launch = match pass.choice.main_loop {
                MainLoop::Wgmma(kernel, _) | MainLoop::Mla(kernel, _) => {
                    Ready::Wgmma(kernel, self.wgmma_params(pass, common, launcher)?)
                }
                MainLoop::Mma(kernel, _) => Ready::Mma(kernel, common),
            };
            ready[index] = Some((pass, launch));
        }
        // SAFETY: the parameters describe the caller's views, and the regions of the workspace that the plan sized for
        // them. The kernels check every index that they read from the caller's tensors. A given work list has the
        // plan's layout, and holds only items within this problem's bounds.
        unsafe {
            if let Some(lists) = plan.main.lists.as_ref().filter(|_| plan.own_lists.is_some()) {
                self.launch_prepare(plan, lists, at.lists, launcher)?;
            }
            for (pass, launch) in ready.iter().flatten() {
                let resources = pass.choice.main_loop.kernel().variant().resources;
                let config = LaunchConfig::new(pass.ctas, resources.bounds.threads, resources.shared_bytes);
                let config = LaunchConfig { cluster: pass.cluster, ..config };
                match launch {
                    Ready::Wgmma(kernel, params) => launcher.launch(*kernel, &config, params)?,
                    Ready::Mma(kernel, common) => {
                        launcher.launch(*kernel, &config, &self.mma_params(pass, *common, launcher))?;
                    }
                }
            }
            if plan.combines() {
                let (kernel, (params, ctas)) = (plan.combine_kernel(), self.combine_params(plan, at));
                launcher.launch(kernel, &LaunchConfig::new(ctas, HELPER_THREADS, 0), &params)?;
            }
        }
        Ok(())
    }
}

impl operation::Problem for MergeProblem {
    /// The kernel, and the rows.
    type Plan = (TypedKernel<abi::MergeParams>, u32);

    fn plan(&self, device: &DeviceFacts) -> Result<Self::Plan> {
        let rows = cost::index(u128::from(self.batch * self.tokens) * u128::from(self.heads), "rows")?;
        Ok((TypedKernel::plain(kernels::MERGE, device.arch), rows))
    }

    fn summary(&(kernel, _): &Self::Plan) -> crate::Plan {
        crate::Plan::launching([Some(kernel.untyped())])
    }

    unsafe fn launch(&self, &(kernel, rows): &Self::Plan, _: u64, launcher: &Launcher<'_>) -> Result<()> {
        let lane_bits = (self.head_dim / 8).next_power_of_two().min(32).ilog2();
        let params = abi::MergeParams {
            outs: self.partials.map(|(out, _)| out.to_abi(2)),
            lses: self.partials.map(|(_, lse)| lse.to_abi(4)),
            out: self.out.to_abi(2),
            lse: optional_lse(self.lse),
            heads: Divisor::new(self.heads),
            tokens: Divisor::new(self.tokens),
            rows,
            head_dim: self.head_dim,
            lane_bits,
            dtype: self.dtype.computed_as().into(),
        };
        let config = LaunchConfig::new(rows.div_ceil(HELPER_THREADS >> lane_bits), HELPER_THREADS, 0);
        // SAFETY: the parameters describe the caller's views, and the kernel keeps within `rows` of them.
        unsafe { launcher.launch(kernel, &config, &params) }
    }
}
