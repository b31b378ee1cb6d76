//! The append to a KV cache: the public call.

use super::check::check_heads_up_to;
use super::{Caches, Problem, Section};
use crate::ops::attention::MAX_LATENT_HEAD_DIM;
use crate::ops::operation::{Call, operation_methods};
use crate::runtime::memory::{Arguments, Region};
use crate::{Device, Float16, Index, KvScales, Result, Status, View, ViewMut};

/// Copies the keys and values of new tokens to their slots in a KV cache: bit for bit, or [as FP8](Self::with_fp8_cache).
///
/// `k` is `[T, Hkv, D]` and `v` is `[T, Hkv, Dv]`. The caches are any that [`Attention`](crate::Attention) takes, and all
/// four tensors follow its rules for head sizes and for strides. To fill the single cache of MLA, give the latent and the
/// rotary key as `k` and `v`, and the two sides of [a split](ViewMut::split_at) of the cache's last dimension as the caches.
///
/// | Cache | Shape | The slot of a key |
/// |---|---|---|
/// | Paged | `[pages, page size, Hkv, D]` | `page * page size + place in the page` |
/// | Dense | `[B, S, Hkv, D]` | `b * S + s` |
/// | Ragged | `[total, Hkv, D]` | Its row |
///
/// A slot of -1 is padding, and its token is skipped. Any other slot outside the cache is skipped too, and reported
/// as [`Fault::Slot`](crate::Fault::Slot). The other slots must differ: one that is named twice gets an unspecified
/// mixture of its tokens, and the simulator reports a race.
///
/// ```
/// use ferrofuse::{Buffer, CacheAppend, Device, SimulatorOptions, f16};
///
/// let stream = Device::simulator(SimulatorOptions::new()).stream()?;
/// let new = Buffer::from_slice(&stream, &[f16::ONE; 16], &[2, 1, 8])?;
/// let slots = Buffer::from_slice(&stream, &[17, -1], &[2])?; // the second place of page 1, and padding
/// let mut k_cache = Buffer::<f16>::zeros(&stream, &[4, 16, 1, 8])?;
/// let mut v_cache = Buffer::<f16>::zeros(&stream, &[4, 16, 1, 8])?;
///
/// CacheAppend::new(&new, &new, &mut k_cache, &mut v_cache, &slots).run(&stream)?;
/// assert_eq!(k_cache.view().index(0, 1)?.index(0, 1)?.to_vec(&stream)?, [f16::ONE; 8]);
/// # Ok::<(), ferrofuse::Error>(())
/// ```
#[derive(Debug)]
#[must_use = "an operation does nothing until it is run"]
pub struct CacheAppend<'a> {
    k: Region<'a>,
    v: Region<'a>,
    caches: Caches<'a>,
    status: Option<Region<'a>>,
}

impl<'a> CacheAppend<'a> {
    /// Describes the call. `slots` is a contiguous `[T]` that stays on the device. No workspace is needed.
    pub fn new<T: Float16, I: Index>(
        k: impl Into<View<'a, T>>,
        v: impl Into<View<'a, T>>,
        k_cache: impl Into<ViewMut<'a, T>>,
        v_cache: impl Into<ViewMut<'a, T>>,
        slots: impl Into<View<'a, I>>,
    ) -> Self {
        let caches = Caches {
            k: k_cache.into().region,
            v: v_cache.into().region,
            slots: slots.into().region,
            scales: None,
        };
        Self { k: k.into().region, v: v.into().region, caches, status: None }
    }

    /// As [`new`](Self::new), where the caches hold FP8 (e4m3fn) codes. A value `x` is stored as the code nearest to
    /// `x / scale`, with ties to even. It saturates at ±448, and NaN stays NaN.
    pub fn with_fp8_cache<T: Float16, I: Index>(
        k: impl Into<View<'a, T>>,
        v: impl Into<View<'a, T>>,
        k_cache: impl Into<ViewMut<'a, u8>>,
        v_cache: impl Into<ViewMut<'a, u8>>,
        scales: KvScales<'a>,
        slots: impl Into<View<'a, I>>,
    ) -> Self {
        let (k_cache, v_cache, slots) = (k_cache.into().region, v_cache.into().region, slots.into().region);
        let caches = Caches { k: k_cache, v: v_cache, slots, scales: Some(scales) };
        Self { k: k.into().region, v: v.into().region, caches, status: None }
    }

    /// Reports bad slots in `status`.
    pub fn status(mut self, status: &'a Status) -> Self {
        self.status = Some(status.region());
        self
    }

    /// Loads the kernel, so that no later call waits for the driver's compiler.
    pub fn warm_up(device: &Device) -> Result<()> {
        super::Rope::warm_up(device)
    }
}

operation_methods!(CacheAppend);

impl Call for CacheAppend<'_> {
    type Problem = Problem;

    fn arguments(&self) -> Arguments<'_> {
        let mut all = self.caches.arguments();
        let status = self.status.as_ref().map(|status| status.input("status"));
        all.add(&[Some(self.k.input("k")), Some(self.v.input("v")), status]);
        all
    }

    fn check(&self) -> Result<Option<Problem>> {
        let (k, v) = (self.k.input("k"), self.v.input("v"));
        let (k_rows, extent) = check_heads_up_to(k, MAX_LATENT_HEAD_DIM)?;
        let v_head_dim = v.expect_values_of(k)?;
        let (v_rows, _) = check_heads_up_to(v, MAX_LATENT_HEAD_DIM)?;
        let ([k_cache, v_cache], slots) = self.caches.check(extent, v_head_dim)?;
        let problem = Problem {
            dtype: k.dtype,
            tokens: extent.matrices,
            head_dim: extent.columns,
            v_head_dim,
            sections: [
                None,
                Some(Section::copy(k_rows, extent.rows, k_cache)),
                Some(Section::copy(v_rows, extent.rows, v_cache)),
            ],
            angles: None,
            slots: Some(slots),
            status: self.status.map(|status| status.address),
        };
        Ok((!k.is_empty()).then_some(problem))
    }
}
