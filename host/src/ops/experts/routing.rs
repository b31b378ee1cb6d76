//! How tokens find their experts: the public description, and the top-k as a call of its own.

use ferrofuse_gpu::abi::layer::kernels;
use ferrofuse_gpu::abi::layer::routing::{MAX_CHOICES, RouteParams, THREADS};
use ferrofuse_gpu::abi::{Divisor, Matrix};

use crate::ops::cost;
use crate::ops::operation::{self, Call, operation_methods};
use crate::runtime::backend::{DeviceFacts, LaunchConfig, Launcher};
use crate::runtime::kernel::TypedKernel;
use crate::runtime::memory::{Argument, Arguments, Region};
use crate::{ArgumentKind, DType, Device, Float, Index, Plan, Result, Status, View, ViewMut};

/// How a router's logits become the weights of the experts that it chooses.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum RouterScores {
    /// A softmax over all the experts, before the top-k. A token's weights then add up to less than 1.
    Softmax,
    /// The same, divided by their sum, as in Qwen3 and Mixtral. That equals a softmax after the top-k, as in gpt-oss.
    RenormalizedSoftmax,
}

/// Which experts each token of an [`Experts`](crate::Experts) call goes to, and with what weights. It stays on the device.
#[derive(Clone, Copy, Debug)]
pub struct Routing<'a>(Source<'a>);

#[derive(Clone, Copy, Debug)]
enum Source<'a> {
    TopK { logits: Region<'a>, k: usize, scores: RouterScores },
    Given { ids: Region<'a>, weights: Region<'a> },
}

impl<'a> Routing<'a> {
    /// The `k` experts with the largest `logits`, which are `[T, E]`, chosen and weighted as by [`Route`].
    pub fn top_k<T: Float>(logits: impl Into<View<'a, T>>, k: usize, scores: RouterScores) -> Self {
        Self(Source::TopK { logits: logits.into().region, k, scores })
    }

    /// The caller's own choice, for any other kind of router. Both are `[T, k]`, and `k` is from 1 to 32.
    ///
    /// A choice whose id names no expert adds nothing, and is reported as [`Fault::ExpertId`](crate::Fault::ExpertId).
    pub fn given<I: Index, T: Float>(ids: impl Into<View<'a, I>>, weights: impl Into<View<'a, T>>) -> Self {
        Self(Source::Given { ids: ids.into().region, weights: weights.into().region })
    }

    pub(super) fn arguments(&self) -> [Option<Argument<'_>>; 2] {
        match &self.0 {
            Source::TopK { logits, .. } => [Some(logits.input("logits")), None],
            Source::Given { ids, weights } => [Some(ids.input("ids")), Some(weights.input("weights"))],
        }
    }

    /// Checks it for `[T, E]`. The ids and weights of a top-k have no place yet.
    pub(super) fn check(&self, [tokens, experts]: [u32; 2], status: Option<u64>) -> Result<Choices> {
        let (logits, k, [ids, weights], weights_dtype) = match &self.0 {
            Source::TopK { logits, k, scores } => {
                let logits = logits.input("logits");
                logits.expect_shape(&[tokens as usize, experts as usize], "T, E")?;
                if !(1..=experts.min(MAX_CHOICES) as usize).contains(k) {
                    let rule =
                        format!("it must be from 1 to {MAX_CHOICES}, and at most the {experts} experts");
                    return Err(ArgumentKind::Value.error("k", format!("is {k}"), rule));
                }
                let rows = Matrix { address: 0, row_stride: 4 * *k as u64, batch_stride: 0 };
                let logits = Logits { rows: rows_of(&logits)?, dtype: logits.dtype, scores: *scores };
                (Some(logits), *k as u32, [rows; 2], DType::F32)
            }
            Source::Given { ids, weights } => {
                let (ids, weights) = (ids.input("ids"), weights.input("weights"));
                let k = check_ids(&ids, &weights, tokens, MAX_CHOICES)?;
                (None, k, [rows_of(&ids)?, rows_of(&weights)?], weights.dtype)
            }
        };
        cost::index(u128::from(tokens) * u128::from(k), "choices of an expert")?;
        Ok(Choices { logits, ids, weights, weights_dtype, tokens, experts, k, status })
    }
}

/// Requires two tensors of `[tokens, k]`, and gives `k`.
fn check_ids(ids: &Argument<'_>, weights: &Argument<'_>, tokens: u32, most: u32) -> Result<u32> {
    match *ids.shape() {
        [rows, k] if rows == tokens as usize && (1..=most as usize).contains(&k) => {
            weights.expect_shape(ids.shape(), "as `ids`").map(|()| k as u32)
        }
        _ => Err(ids.bad_shape(format!("it must be [{tokens}, k], with k from 1 to {most}"))),
    }
}

/// A matrix as kernels take it.
pub(super) fn rows_of(matrix: &Argument<'_>) -> Result<Matrix> {
    Ok(matrix.matrices()?.0.to_abi(matrix.dtype))
}

/// Chooses each token's `k` experts from a router's logits, and weights them.
///
/// `logits` is `[T, E]`, and `ids` and `weights` are `[T, k]`, each with a last stride of 1. `k` is from 1 to 32, and at
/// most `E`. A token's choices come in falling order of their logits, and of equal ones the lowest id comes first. A row
/// that holds NaN or +inf, or has no finite logit, still gets valid ids, and is reported as
/// [`Fault::Logits`](crate::Fault::Logits).
///
/// [`Experts`](crate::Experts) can do this itself, which is quicker for few tokens.
///
/// ```
/// use ferrofuse::{Buffer, Device, Route, RouterScores, SimulatorOptions};
///
/// let stream = Device::simulator(SimulatorOptions::new()).stream()?;
/// let logits = Buffer::from_slice(&stream, &[0.0f32, 3.0, -1.0, 3.0], &[1, 4])?;
/// let (mut ids, mut weights) = (Buffer::zeros(&stream, &[1, 2])?, Buffer::zeros(&stream, &[1, 2])?);
///
/// Route::new(&logits, RouterScores::RenormalizedSoftmax, &mut ids, &mut weights).run(&stream)?;
/// assert_eq!(ids.to_vec(&stream)?, [1, 3]);
/// assert!((weights.to_vec(&stream)?[0] - 0.5).abs() < 1e-6);
/// # Ok::<(), ferrofuse::Error>(())
/// ```
#[derive(Debug)]
#[must_use = "an operation does nothing until it is run"]
pub struct Route<'a> {
    logits: Region<'a>,
    scores: RouterScores,
    ids: Region<'a>,
    weights: Region<'a>,
    status: Option<Region<'a>>,
}

impl<'a> Route<'a> {
    /// Describes the call. No workspace is needed.
    pub fn new<T: Float>(
        logits: impl Into<View<'a, T>>,
        scores: RouterScores,
        ids: impl Into<ViewMut<'a, i32>>,
        weights: impl Into<ViewMut<'a, f32>>,
    ) -> Self {
        let (logits, ids, weights) = (logits.into().region, ids.into().region, weights.into().region);
        Self { logits, scores, ids, weights, status: None }
    }

    /// Reports bad logits in `status`.
    pub fn status(mut self, status: &'a Status) -> Self {
        self.status = Some(status.region());
        self
    }

    /// Loads the kernel, so that no later call waits for the driver's compiler.
    pub fn warm_up(device: &Device) -> Result<()> {
        device.load_all(&[Choices::kernel(&device.facts).untyped()])
    }
}

operation_methods!(Route);

impl Call for Route<'_> {
    type Problem = Choices;

    fn arguments(&self) -> Arguments<'_> {
        let outputs = [self.ids.output("ids"), self.weights.output("weights")];
        let mut all = Arguments::of(&outputs);
        all.add(&[
            Some(self.logits.input("logits")),
            self.status.as_ref().map(|status| status.input("status")),
        ]);
        all
    }

    fn check(&self) -> Result<Option<Choices>> {
        let (logits, ids, weights) =
            (self.logits.input("logits"), self.ids.output("ids"), self.weights.output("weights"));
        let &[tokens, experts @ (1..)] = logits.shape() else {
            return Err(logits.bad_shape("it must be [T, E], with at least one expert"));
        };
        let (tokens, experts) = (logits.count(tokens)?, logits.count(experts)?);
        let k = check_ids(&ids, &weights, tokens, experts.min(MAX_CHOICES))? as usize;
        let routing = Routing(Source::TopK { logits: self.logits, k, scores: self.scores });
        let choices = routing.check([tokens, experts], self.status.map(|status| status.address))?;
        Ok(Some(Choices { ids: rows_of(&ids)?, weights: rows_of(&weights)?, ..choices })
            .filter(|_| tokens > 0))
    }
}

/// The checked facts of a routing: `k` choices for each token, fewer than 2^31 in all. As a problem of its own, it has
/// logits and at least one token.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Choices {
    /// Without them the ids and the weights are given.
    pub(super) logits: Option<Logits>,
    pub(super) ids: Matrix,
    pub(super) weights: Matrix,
    /// `F32` if there are logits.
    pub(super) weights_dtype: DType,
    pub(super) tokens: u32,
    pub(super) experts: u32,
    pub(super) k: u32,
    status: Option<u64>,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Logits {
    rows: Matrix,
    dtype: DType,
    scores: RouterScores,
}

impl Choices {
    pub(super) fn kernel(device: &DeviceFacts) -> TypedKernel<RouteParams> {
        TypedKernel::plain(kernels::ROUTE, device.arch)
    }

    pub(super) fn count(&self) -> u32 {
        self.tokens * self.k
    }

    /// The same choices, once the top-k has made them.
    pub(super) fn without_logits(self) -> Self {
        Self { logits: None, ..self }
    }

    pub(super) fn to_abi(self) -> RouteParams {
        let absent = Matrix { address: 0, ..self.ids };
        let renormalizes = |logits: Logits| logits.scores == RouterScores::RenormalizedSoftmax;
        RouteParams {
            logits: self.logits.map_or(absent, |logits| logits.rows),
            ids: self.ids,
            weights: self.weights,
            status: self.status.unwrap_or(0),
            tokens: self.tokens,
            experts: self.experts,
            k: Divisor::new(self.k),
            float: self.logits.map_or(DType::F32, |logits| logits.dtype).float_type().into(),
            renormalizes: self.logits.is_some_and(renormalizes).into(),
            unused: 0,
        }
    }
}

impl operation::Problem for Choices {
    type Plan = TypedKernel<RouteParams>;

    fn plan(&self, device: &DeviceFacts) -> Result<Self::Plan> {
        Ok(Self::kernel(device))
    }

    fn summary(kernel: &Self::Plan) -> Plan {
        Plan::launching([Some(kernel.untyped())])
    }

    unsafe fn launch(&self, kernel: &Self::Plan, _: u64, launcher: &Launcher<'_>) -> Result<()> {
        let config = LaunchConfig::new(self.tokens.div_ceil(THREADS / 32), THREADS, 0);
        // SAFETY: the parameters describe the caller's memory, and each token has a warp.
        unsafe { launcher.launch(*kernel, &config, &self.to_abi()) }
    }
}
