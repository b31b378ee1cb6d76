//! The checked facts of a mixture of experts, and its launches: the top-k, the sort, two grouped GEMMs and the sum.

use bytemuck::Zeroable;
use ferrofuse_gpu::abi::layer::routing::{CombineParams, SORT_SHARED_BYTES, SORT_WARPS, SortParams, THREADS};
use ferrofuse_gpu::abi::layer::{CHUNK, kernels};
use ferrofuse_gpu::abi::{Divisor, Matrix};

use super::routing::Choices;
use crate::ops::cost::{self, Workspace};
use crate::ops::gemm::{self, Format, Gather, Groups, Input};
use crate::ops::plan::WORKSPACE_ALIGN;
use crate::ops::{embedding, operation};
use crate::runtime::backend::{DeviceFacts, LaunchConfig, Launcher};
use crate::runtime::kernel::TypedKernel;
use crate::runtime::memory::Matrices;
use crate::{DType, Kernel, Result};

/// A warp of the sort takes at least this many choices, which it loads at once.
const LEAST_WARP_CHOICES: u32 = 128;

/// A block with at least one output element.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Problem {
    pub(super) choices: Choices,
    pub(super) x: Matrices,
    /// Both have a row for each choice, and their A, C and offsets have no place yet. Experts of no width have no first.
    pub(super) gated: Option<gemm::Problem>,
    pub(super) down: gemm::Problem,
    pub(super) sum: Sum,
}

/// Where the weighted sum goes, and what it starts from. The residual is either `out` itself or apart from it.
#[derive(Clone, Copy, Debug)]
pub(super) struct Sum {
    pub out: (Matrix, DType),
    pub residual: Option<(Matrix, DType)>,
}

pub(crate) struct Plan {
    /// A GEMM's plan holds the address of its offsets, which are in the workspace. So the launch plans the GEMMs again.
    device: DeviceFacts,
    summary: crate::Plan,
    combine_ctas: u32,
}

/// The steps of a problem, with their intermediate results in a workspace.
struct Steps {
    /// The top-k, unless it is given or the sort does it.
    route: Option<Choices>,
    sort: SortParams,
    /// The lookup that copies each row of `x` to its place, unless the gated GEMM gathers them.
    copy: Option<embedding::Problem>,
    gated: Option<gemm::Problem>,
    down: gemm::Problem,
    /// The bytes of those results. The GEMMs have the workspace that follows, one after the other.
    bytes: u64,
}

fn sort_kernel(device: &DeviceFacts) -> TypedKernel<SortParams> {
    TypedKernel::plain(kernels::SORT_BY_EXPERT, device.arch)
}

fn combine_kernel(device: &DeviceFacts) -> TypedKernel<CombineParams> {
    TypedKernel::plain(kernels::COMBINE_EXPERTS, device.arch)
}

impl Problem {
    /// All but the GEMMs'.
    pub(super) fn kernels(device: &DeviceFacts) -> [&'static Kernel; 3] {
        [Choices::kernel(device).untyped(), sort_kernel(device).untyped(), combine_kernel(device).untyped()]
    }

    /// Whether the rows of `x` are copied into their order first. A gather takes about a sixth from a 16-bit GEMM that is
    /// bound by its MMAs, and a copy costs less than that once the experts are wide.
    fn copies_rows(&self) -> bool {
        const LEAST_ROWS_PER_EXPERT: u32 = 256;
        const LEAST_WIDTH: u32 = 2048;
        self.gated.is_some_and(|gated| {
            matches!(gated.slots[0].tensor.format, Format::Dense(_))
                && gated.m / self.choices.experts >= LEAST_ROWS_PER_EXPERT
                && gated.n >= LEAST_WIDTH
        })
    }

    /// Whether the GEMMs have at least two waves of large tiles. Those on 16-bit weights then start only when the launch
    /// ahead has ended. An earlier start puts their CTAs on SMs in whatever order those come free, and CTAs that share
    /// operands are several percent slower in that order than in the usual one.
    fn is_large(&self, device: &DeviceFacts) -> bool {
        const TILE_ELEMENTS: u64 = 128 * 128;
        u64::from(self.down.m) * u64::from(self.down.k) >= 2 * u64::from(device.sm_count) * TILE_ELEMENTS
    }

    fn steps(&self, address: u64) -> Steps {
        let (mut choices, mut workspace) = (self.choices, Workspace::default());
        let rows = u64::from(choices.count());
        let mut reserve = |bytes: u64| address.saturating_add(workspace.reserve(bytes));
        let offsets = reserve(4 * (u64::from(choices.experts) + 1));
        let (row_tokens, choice_rows) = (reserve(4 * rows), reserve(4 * rows));
        if choices.logits.is_some() {
            (choices.ids.address, choices.weights.address) = (reserve(4 * rows), reserve(4 * rows));
        }
        let [hidden, results] = [self.down.k, self.down.n].map(|columns| {
            let row_stride = u64::from(columns.next_multiple_of(CHUNK));
            Matrices { address: reserve(2 * rows * row_stride), row_stride, matrix_stride: 0 }
        });

        let sort_routes = choices.logits.is_some() && choices.tokens <= SORT_WARPS;
        let sort = SortParams {
            route: if sort_routes { choices } else { choices.without_logits() }.to_abi(),
            offsets,
            row_tokens,
            choice_rows,
            warp_choices: match sort_routes {
                true => choices.k,
                false => choices.count().div_ceil(SORT_WARPS).next_multiple_of(LEAST_WARP_CHOICES),
            },
            unused: 0,
        };
        let groups = Some(Groups { count: choices.experts, offsets });
        let between = |values, c, gemm: gemm::Problem| gemm::Problem {
            a: Input { values, ..gemm.a },
            c,
            groups,
            ..gemm
        };
        let mut gather = Some(Gather { indices: row_tokens, source_rows: choices.tokens });
        let mut x = self.x;
        let copy = self.copies_rows().then(|| {
            let out = Matrices { address: reserve(2 * rows * results.row_stride), ..results };
            (gather, x) = (None, out);
            embedding::Problem {
                dtype: self.down.c_dtype,
                table: self.x,
                vocabulary: choices.tokens,
                width: self.down.n,
                tokens: row_tokens,
                count: choices.count(),
                out,
                scale: 1.0,
                status: None,
            }
        });
        Steps {
            route: (choices.logits.is_some() && !sort_routes).then_some(choices),
            sort,
            copy,
            gated: self.gated.map(|gated| gemm::Problem { gather, ..between(x, hidden, gated) }),
            down: between(hidden, results, self.down),
            bytes: workspace.bytes,
        }
    }

    /// The threads of a CTA of the weighted sum, and its CTAs for each token.
    fn combine_shape(&self) -> (u32, u32) {
        let chunks = self.down.n.div_ceil(CHUNK);
        let threads = chunks.next_multiple_of(32).min(THREADS);
        (threads, chunks.div_ceil(threads))
    }

    fn combine_params(&self, steps: &Steps) -> CombineParams {
        let (Sum { out, residual }, rows_dtype) = (self.sum, self.down.c_dtype);
        let residual = residual.unwrap_or((Matrix::zeroed(), DType::F32));
        CombineParams {
            rows: steps.down.c.to_abi(rows_dtype),
            choice_rows: steps.sort.choice_rows,
            weights: steps.sort.route.weights,
            residual: residual.0,
            out: out.0,
            ctas_per_token: Divisor::new(self.combine_shape().1),
            k: self.choices.k,
            columns: self.down.n,
            rows_type: rows_dtype.float_type().into(),
            weights_type: self.choices.weights_dtype.float_type().into(),
            residual_type: residual.1.float_type().into(),
            out_type: out.1.float_type().into(),
            unused: 0,
        }
    }
}

impl operation::Problem for Problem {
    type Plan = Plan;

    fn plan(&self, device: &DeviceFacts) -> Result<Plan> {
        // The choice of kernels depends on nothing of an address but its alignment.
        let steps = self.steps(WORKSPACE_ALIGN as u64);
        let gated = Option::<gemm::Problem>::summary(&steps.gated.plan(device)?);
        let down = gemm::Problem::summary(&steps.down.plan(device)?);
        let [route, sort, combine] = Self::kernels(device).map(Some);
        let launches = crate::Plan::launching([route.filter(|_| steps.route.is_some()), sort])
            .followed_by(Option::<embedding::Problem>::summary(&steps.copy.plan(device)?))
            .followed_by(gated)
            .followed_by(down)
            .followed_by(crate::Plan::launching([combine]));
        let summary = crate::Plan {
            kernels: launches.kernels,
            workspace: (steps.bytes as usize).saturating_add(gated.workspace.max(down.workspace)),
            ..if steps.gated.is_some() { gated } else { down }
        };
        let ctas = u128::from(self.choices.tokens) * u128::from(self.combine_shape().1);
        cost::index(u128::from(self.choices.experts) + 1, "CTAs")?;
        Ok(Plan { device: *device, summary, combine_ctas: cost::index(ctas, "CTAs")? })
    }

    fn summary(plan: &Plan) -> crate::Plan {
        plan.summary
    }

    unsafe fn launch(&self, plan: &Plan, workspace: u64, launcher: &Launcher<'_>) -> Result<()> {
        let (steps, device) = (self.steps(workspace), &plan.device);
        let (route, gated, down) =
            (steps.route.plan(device)?, steps.gated.plan(device)?, steps.down.plan(device)?);
        let sort_threads = 32 * self.choices.count().div_ceil(steps.sort.warp_choices);
        let sort = LaunchConfig::new(self.choices.experts + 1, sort_threads, SORT_SHARED_BYTES);
        let combine = LaunchConfig::new(plan.combine_ctas, self.combine_shape().0, 0);
        let without_overlap = Launcher { overlap: None, ..*launcher };
        let launcher_of = |gemm: Option<gemm::Problem>| {
            let is_dense = gemm.is_some_and(|gemm| matches!(gemm.slots[0].tensor.format, Format::Dense(_)));
            if is_dense && self.is_large(device) { &without_overlap } else { launcher }
        };
        // SAFETY: the caller's promise, and the summary has room for the steps' results and then for either GEMM. Whatever
        // the ids are, the sort gives rising offsets, a token of `x` for each row, and a row of a group or none for each
        // choice. No kernel writes before the launch ahead has ended, so the GEMMs can share their workspace.
        unsafe {
            steps.route.launch(&route, 0, launcher)?;
            launcher.launch(sort_kernel(device), &sort, &steps.sort)?;
            steps.copy.launch(&steps.copy.plan(device)?, 0, launcher)?;
            steps.gated.launch(&gated, workspace + steps.bytes, launcher_of(steps.gated))?;
            steps.down.launch(&down, workspace + steps.bytes, launcher_of(Some(steps.down)))?;
            launcher.launch(combine_kernel(device), &combine, &self.combine_params(&steps))
        }
    }
}
