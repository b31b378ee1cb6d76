//! The fused dual GEMM of a gated MLP: the public call.

mod check;
mod choose;
mod launch;
mod plan;
mod problem;

use crate::ops::operation::operation_methods;
use crate::runtime::memory::Region;
use crate::{Buffer, DType, Device, Float16, Nvfp4, Result, Scalar, Status, View, ViewMut};

/// An input of [`DualGemm`]: a view or a buffer of `f16` or `bf16`, or an [`Nvfp4`] tensor.
///
/// Calls convert to it by themselves. Name it to choose the type at run time:
///
/// ```
/// use ferrofuse::{Nvfp4, Operand, View, bf16};
///
/// let quantized = true;
/// let gate: Operand = if quantized {
///     Nvfp4::new(View::placeholder(&[256, 32])?, View::placeholder(&[256, 4])?).into()
/// } else {
///     View::<bf16>::placeholder(&[256, 64])?.into()
/// };
/// # Ok::<(), ferrofuse::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
pub struct Operand<'a>(Format<'a>);

#[derive(Clone, Copy, Debug)]
#[expect(clippy::large_enum_variant, reason = "a call must not allocate")]
enum Format<'a> {
    Dense(Region<'a>),
    Nvfp4(Nvfp4<'a>),
}

impl<'a, T: Float16> From<View<'a, T>> for Operand<'a> {
    fn from(view: View<'a, T>) -> Self {
        Self(Format::Dense(view.region))
    }
}

impl<'a, T: Float16> From<&'a Buffer<T>> for Operand<'a> {
    fn from(buffer: &'a Buffer<T>) -> Self {
        buffer.view().into()
    }
}

impl<'a> From<Nvfp4<'a>> for Operand<'a> {
    fn from(tensor: Nvfp4<'a>) -> Self {
        Self(Format::Nvfp4(tensor))
    }
}

/// `C = silu(alpha1 * A gateᵀ) * (alpha2 * A upᵀ)`, with sums and SiLU in `f32`, rounded once.
///
/// | Form | `a` | `gate` and `up` | `c` |
/// |---|---|---|---|
/// | Plain | `[.., K]` | `[N, K]` | `[.., N]` |
/// | Batched | `[L, M, K]` | `[L, N, K]` | `[L, M, N]` |
/// | [Grouped](Self::group_offsets) | `[M, K]` | `[G, N, K]` | `[M, N]` |
///
/// The weights have `a`'s type or are [`Nvfp4`]; `a` may be NVFP4 too if they are. `c` is `f16` or `bf16`,
/// whatever the others are. Each last stride is 1, and all other strides are free, except that one stride must
/// walk all the dimensions before a tensor's last two.
///
/// ```
/// use ferrofuse::{Buffer, Device, DualGemm, SimulatorOptions, bf16};
///
/// let stream = Device::simulator(SimulatorOptions::new()).stream()?;
/// let (m, n, k) = (4, 32, 64);
/// let a = Buffer::from_slice(&stream, &vec![bf16::ONE; m * k], &[m, k])?;
/// // Gate and up may be two tensors, or the halves of one.
/// let weights = Buffer::from_slice(&stream, &vec![bf16::from_f32(0.25); 2 * n * k], &[2 * n, k])?;
/// let (gate, up) = (weights.view().slice(0, ..n)?, weights.view().slice(0, n..)?);
/// let mut c = Buffer::<bf16>::zeros(&stream, &[m, n])?;
///
/// DualGemm::new(&a, gate, up, &mut c).run(&stream)?;
/// assert_eq!(c.to_vec(&stream)?[0].to_f32(), 256.0); // silu(16) * 16
/// # Ok::<(), ferrofuse::Error>(())
/// ```
#[derive(Debug)]
#[must_use = "an operation does nothing until it is run"]
pub struct DualGemm<'a> {
    a: Operand<'a>,
    gate: Operand<'a>,
    up: Operand<'a>,
    c: Region<'a>,
    alphas: [Scalar<'a>; 2],
    group_offsets: Option<Region<'a>>,
    status: Option<Region<'a>>,
}

impl<'a> DualGemm<'a> {
    /// Describes the call, with both alphas 1. Nothing is checked until it is planned or run.
    pub fn new<T: Float16>(
        a: impl Into<Operand<'a>>,
        gate: impl Into<Operand<'a>>,
        up: impl Into<Operand<'a>>,
        c: impl Into<ViewMut<'a, T>>,
    ) -> Self {
        let (a, gate, up, c) = (a.into(), gate.into(), up.into(), c.into().region);
        Self { a, gate, up, c, alphas: [Scalar::ONE; 2], group_offsets: None, status: None }
    }

    /// Scales the gate's product by `alpha1` and the up product by `alpha2`, on top of any global scales. In the
    /// grouped form, a view may hold one alpha for each group.
    pub fn alphas(mut self, alpha1: impl Into<Scalar<'a>>, alpha2: impl Into<Scalar<'a>>) -> Self {
        self.alphas = [alpha1.into(), alpha2.into()];
        self
    }

    /// Makes the call a mixture of experts: rows `offsets[g]..offsets[g + 1]` of `a` use weights `g`.
    ///
    /// The `G + 1` offsets stay on the device. A group may be empty, and rows of `c` in no group are left as they
    /// were.
    pub fn group_offsets(mut self, offsets: impl Into<View<'a, i32>>) -> Self {
        self.group_offsets = Some(offsets.into().region);
        self
    }

    /// Reports bad group offsets in `status`.
    pub fn status(mut self, status: &'a Status) -> Self {
        self.status = Some(status.region());
        self
    }

    /// Loads every kernel that a dual GEMM on activations and weights of these types can need, so that no later
    /// call waits for the driver's compiler.
    pub fn warm_up(device: &Device, a: DType, weights: DType) -> Result<()> {
        check::check_types(a, weights, weights)?;
        device.load_all(&plan::kernels_for(a, weights, &device.facts)?)
    }
}

operation_methods!(DualGemm);
