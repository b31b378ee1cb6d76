//! The QKV projection: the public call and its checks.

mod problem;

use problem::Problem;

use crate::ops::formats::{Names, names};
use crate::ops::gemm::{self, Gemm, Weights};
use crate::ops::operation::{Call, operation_methods};
use crate::ops::rope::{self, Caches, Destination, Rotation, Section, check_heads};
use crate::runtime::memory::{Arguments, Extent, Layout, Matrices, Region};
use crate::{
    ArgumentKind, DType, Device, Float, Float16, Index, KvScales, NormWeights, Operand, Result, Rope,
    RopeTable, Status, View, ViewMut,
};

const X: &Names = names!("x");
const WEIGHTS: &Names = names!("weights");
const QK_NORMS: [&str; 2] = ["qk_norm.0", "qk_norm.1"];

/// All of a decoder layer that comes before attention. Its steps, of which only the linear layer and the last are
/// always there, are:
///
/// 1. An [RMSNorm](Self::rms_norm) of `x`, which is `[T, K]`.
/// 2. A linear layer with a [bias](Self::bias). Its weights are `[(Hq + 2 Hkv) D, K]`: the rows of Q, K and V in turn.
/// 3. A [norm of each head](Self::qk_norm) of Q and of K.
/// 4. The [rotary position embedding](Self::rope) of Q and of K.
/// 5. Q is written to `q`, which is `[T, Hq, D]`, and K and V go to their slots of the caches.
///
/// `x` and the weights follow the rules of [`Linear`](crate::Linear), `q` those of [`Rope`], and the caches and the slots
/// those of [`CacheAppend`](crate::CacheAppend). A token whose slot is -1 still gets its Q. A token with a bad position or
/// a bad slot writes nothing at all, and is reported.
///
/// ```
/// use ferrofuse::{Buffer, Device, NormWeights, QkvProjection, SimulatorOptions, bf16};
///
/// let stream = Device::simulator(SimulatorOptions::new()).stream()?;
/// let (k, q_heads, kv_heads, d) = (64, 4, 2, 32);
/// let n = (q_heads + 2 * kv_heads) * d;
/// let x = Buffer::from_slice(&stream, &vec![bf16::from_f32(5.0); k], &[1, k])?;
/// let norm = Buffer::from_slice(&stream, &vec![bf16::ONE; k], &[k])?;
/// let weights = Buffer::from_slice(&stream, &vec![bf16::from_f32(0.25); n * k], &[n, k])?;
/// let slots = Buffer::from_slice(&stream, &[3], &[1])?;
/// let mut q = Buffer::<bf16>::zeros(&stream, &[1, q_heads, d])?;
/// let mut k_cache = Buffer::zeros(&stream, &[8, 16, kv_heads, d])?;
/// let mut v_cache = Buffer::zeros(&stream, &[8, 16, kv_heads, d])?;
///
/// QkvProjection::new(&x, &weights, &mut q, &mut k_cache, &mut v_cache, &slots)
///     .rms_norm(NormWeights::new(&norm, 1e-6))
///     .run(&stream)?;
/// assert_eq!(q.to_vec(&stream)?[0].to_f32(), 16.0);
/// assert_eq!(v_cache.to_vec(&stream)?[3 * kv_heads * d].to_f32(), 16.0);
/// # Ok::<(), ferrofuse::Error>(())
/// ```
#[derive(Debug)]
#[must_use = "an operation does nothing until it is run"]
pub struct QkvProjection<'a> {
    x: Operand<'a>,
    weights: Operand<'a>,
    q: Region<'a>,
    caches: Caches<'a>,
    norm: Option<NormWeights<'a>>,
    bias: Option<Region<'a>>,
    qk_norms: [Option<NormWeights<'a>>; 2],
    rotation: Option<Rotation<'a>>,
    status: Option<Region<'a>>,
}

impl<'a> QkvProjection<'a> {
    /// Describes the call. `slots` is a contiguous `[T]` that stays on the device.
    pub fn new<T: Float16, I: Index>(
        x: impl Into<View<'a, T>>,
        weights: impl Into<Operand<'a>>,
        q: impl Into<ViewMut<'a, T>>,
        k_cache: impl Into<ViewMut<'a, T>>,
        v_cache: impl Into<ViewMut<'a, T>>,
        slots: impl Into<View<'a, I>>,
    ) -> Self {
        let (k, v, slots) = (k_cache.into().region, v_cache.into().region, slots.into().region);
        Self::plain(x.into().into(), weights.into(), q.into().region, Caches { k, v, slots, scales: None })
    }

    /// As [`new`](Self::new), where the caches hold FP8. K and V are rounded to `T`, and then stored as
    /// [`CacheAppend::with_fp8_cache`](crate::CacheAppend::with_fp8_cache) stores them.
    pub fn with_fp8_cache<T: Float16, I: Index>(
        x: impl Into<View<'a, T>>,
        weights: impl Into<Operand<'a>>,
        q: impl Into<ViewMut<'a, T>>,
        k_cache: impl Into<ViewMut<'a, u8>>,
        v_cache: impl Into<ViewMut<'a, u8>>,
        scales: KvScales<'a>,
        slots: impl Into<View<'a, I>>,
    ) -> Self {
        let (k, v, slots) = (k_cache.into().region, v_cache.into().region, slots.into().region);
        Self::plain(
            x.into().into(),
            weights.into(),
            q.into().region,
            Caches { k, v, slots, scales: Some(scales) },
        )
    }

    fn plain(x: Operand<'a>, weights: Operand<'a>, q: Region<'a>, caches: Caches<'a>) -> Self {
        Self {
            x,
            weights,
            q,
            caches,
            norm: None,
            bias: None,
            qk_norms: [None; 2],
            rotation: None,
            status: None,
        }
    }

    /// First normalises each row of `x`, which itself is left as it is.
    pub fn rms_norm(mut self, weights: NormWeights<'a>) -> Self {
        self.norm = Some(weights);
        self
    }

    /// Adds a bias, which has a value for each row of the weights.
    pub fn bias<T: Float>(mut self, bias: impl Into<View<'a, T>>) -> Self {
        self.bias = Some(bias.into().region);
        self
    }

    /// Normalises each head of Q and of K before they are rotated, as Qwen3 does. Both weights are `[D]`.
    pub fn qk_norm(mut self, q: NormWeights<'a>, k: NormWeights<'a>) -> Self {
        self.qk_norms = [Some(q), Some(k)];
        self
    }

    /// Rotates Q and K. `positions` is a contiguous `[T]` that stays on the device.
    pub fn rope<I: Index>(mut self, table: RopeTable<'a>, positions: impl Into<View<'a, I>>) -> Self {
        self.rotation = Some(Rotation { table, positions: positions.into().region });
        self
    }

    /// Reports bad positions and slots in `status`.
    pub fn status(mut self, status: &'a Status) -> Self {
        self.status = Some(status.region());
        self
    }

    /// Loads every kernel that a call on activations and weights of these types can need, so that no later call waits for
    /// the driver's compiler.
    pub fn warm_up(device: &Device, x: DType, weights: DType) -> Result<()> {
        if !matches!(x, DType::F16 | DType::Bf16) {
            return Err(ArgumentKind::Type.error("x", format!("is {x}"), "it must be f16 or bf16"));
        }
        gemm::warm_up(device, x, (WEIGHTS.values, weights))?;
        Rope::warm_up(device)
    }

    /// Checks the linear layer, whose result is a contiguous `[T, n]` that has no address yet.
    fn check_linear(&self, n: usize) -> Result<Option<gemm::Problem>> {
        let (x, weights) = (self.x.values(X), self.weights.values(WEIGHTS));
        if self.weights.rank() != 2 || self.weights.rows() != n {
            return Err(weights.bad_shape(format!("it must be [{n}, K], with (Hq + 2 Hkv) D rows")));
        }
        let c = Region::placeholder(Layout::contiguous(&[x.shape()[0], n])?, x.dtype);
        let plain = Gemm::new(self.x, Weights::Linear(self.weights), c);
        Gemm { a_names: X, norm: self.norm, bias: self.bias, ..plain }.check()
    }
}

operation_methods!(QkvProjection);

impl Call for QkvProjection<'_> {
    type Problem = Problem;

    fn arguments(&self) -> Arguments<'_> {
        let mut all = self.caches.arguments();
        all.add(&self.weights.arguments(WEIGHTS));
        all.add(&[
            Some(self.x.values(X)),
            Some(self.q.output("q")),
            self.norm.as_ref().map(|norm| norm.argument("rms_norm")),
            self.bias.as_ref().map(|bias| bias.input("bias")),
            self.qk_norms[0].as_ref().map(|norm| norm.argument(QK_NORMS[0])),
            self.qk_norms[1].as_ref().map(|norm| norm.argument(QK_NORMS[1])),
            self.status.as_ref().map(|status| status.input("status")),
        ]);
        self.rotation.iter().for_each(|rotation| all.add(&rotation.arguments().map(Some)));
        all
    }

    fn check(&self) -> Result<Option<Problem>> {
        let (x, q) = (self.x.values(X), self.q.output("q"));
        let (q_rows, extent) = check_heads(q)?;
        let Extent { matrices: tokens, rows: q_heads, columns: head_dim } = extent;
        if !matches!(*x.shape(), [rows, _] if rows == tokens as usize) {
            return Err(x.bad_shape(format!("it must be [{tokens}, K], with a row for each token of `q`")));
        }
        let kv_heads = self.caches.heads()?;
        let ([k_cache, v_cache], slots) = self.caches.check(Extent { rows: kv_heads, ..extent }, head_dim)?;
        let n = (q_heads as usize + 2 * kv_heads as usize) * head_dim as usize;
        let linear = self.check_linear(n)?;
        let angles = self.rotation.as_ref().map(|rotation| rotation.check(extent)).transpose()?;
        let norm = |index: usize| {
            self.qk_norms[index].map(|norm| norm.check(QK_NORMS[index], head_dim as usize)).transpose()
        };

        // The heads of one section, with their place as an offset into the linear layer's result.
        let section = |first_head: u32, heads: u32, destination| {
            let address = u64::from(first_head) * u64::from(head_dim) * x.dtype.bytes() as u64;
            Section::copy(
                Matrices { address, matrix_stride: n as u64, row_stride: head_dim.into() },
                heads,
                destination,
            )
        };
        let rotates = angles.is_some();
        let sections = [
            Section { norm: norm(0)?, rotates, ..section(0, q_heads, Destination::Rows(q_rows)) },
            Section { norm: norm(1)?, rotates, ..section(q_heads, kv_heads, k_cache) },
            section(q_heads + kv_heads, kv_heads, v_cache),
        ];
        let heads = rope::Problem {
            dtype: x.dtype,
            tokens,
            head_dim,
            v_head_dim: head_dim,
            sections: sections.map(Some),
            angles,
            slots: Some(slots),
            status: self.status.map(|status| status.address),
        };
        Ok(linear.map(|linear| Problem { linear, heads }))
    }
}
