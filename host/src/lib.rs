//! GPU kernels for transformer inference, written in Rust: the gated MLP's fused [`DualGemm`], [`Linear`] layers,
//! [`Attention`], and every other step of a decoder.
//!
//! ```
//! use ferrofuse::{Buffer, Device, DualGemm, SimulatorOptions, bf16};
//!
//! let device = Device::simulator(SimulatorOptions::new()); // or `Device::cuda(0)?`
//! let stream = device.stream()?;
//! let (m, n, k) = (4, 32, 64);
//! let a = Buffer::from_slice(&stream, &vec![bf16::ONE; m * k], &[m, k])?;
//! let gate = Buffer::from_slice(&stream, &vec![bf16::from_f32(0.25); n * k], &[n, k])?;
//! let up = Buffer::from_slice(&stream, &vec![bf16::from_f32(0.5); n * k], &[n, k])?;
//! let mut c = Buffer::<bf16>::zeros(&stream, &[m, n])?;
//!
//! DualGemm::new(&a, &gate, &up, &mut c).run(&stream)?;
//! assert_eq!(c.to_vec(&stream)?[0].to_f32(), 512.0); // silu(16) * 32
//! # Ok::<(), ferrofuse::Error>(())
//! ```
//!
//! # Operations
//!
//! | For | Operations |
//! |---|---|
//! | GEMMs | [`DualGemm`], [`Linear`], [`QkvProjection`] |
//! | Mixtures of experts | [`Experts`], [`Route`] |
//! | Attention | [`Attention`], [`Merge`] |
//! | The rest of a decoder | [`Embedding`], [`RmsNorm`], [`Rope`], [`CacheAppend`], [`Sample`], [`Advance`] |
//! | Quantising | [`Quantize`] and [`Dequantize`] for NVFP4, [`QuantizeFp8`] |
//!
//! A GEMM's weights have 16 bits, or are [`Fp8`], [`Nvfp4`], [`Mxfp4`] or [`Int4`] as checkpoints store them. The 4-bit
//! ones can be [`Repacked`].
//!
//! Every [`Operation`] works the same way. `new` takes the tensors, further methods set options, and one of three
//! methods ends the call:
//!
//! | Method | What it does |
//! |---|---|
//! | `run(&stream)` | Queues the work. Any workspace is the stream's own, and grows on demand. |
//! | `run_with(&stream, workspace)` | Queues the work with the caller's workspace. It never allocates. |
//! | `plan(&device)` | Says whether the call is supported, and gives its [`Plan`]: kernel, tile, splits, workspace. |
//!
//! Whatever the host can see is checked before anything is queued, and refused with an [`Error`] that names the
//! argument and the rule. Indices that stay on the device are checked there, and reported in a [`Status`].
//!
//! # Memory
//!
//! Operations take typed, strided [`View`]s and [`ViewMut`]s, of this library's [`Buffer`]s or, through
//! [`View::from_raw`] and [`Stream::from_raw`], of another library's memory and streams. A [`PinnedBuffer`]
//! moves data to and from the host without waiting.
//!
//! [`Stream::set_overlapping`] lets each call start while the one before it ends, and [`Stream::capture`] records
//! calls into a CUDA graph.
//!
//! # Features
//!
//! | Feature | What it does |
//! |---|---|
//! | `dynamic-loading` | Loads the driver in [`Device::cuda`]. The build needs nothing of CUDA, and a missing driver is [`Error::NoDriver`]. |
//! | `cuda`, the default | Links the driver through `cust`, and adds `from_cust` to [`View`], [`ViewMut`] and [`Stream`] |
//!
//! With neither, only the [simulator](Device::simulator) is available.

#![warn(missing_docs)]

mod activation;
mod element;
mod error;
mod ops;
pub mod reference;
mod runtime;
#[doc(hidden)]
pub mod testing;

use std::sync::{Mutex, MutexGuard, PoisonError, TryLockError};

pub use activation::Activation;
pub use element::{DType, Element, Float, Float16, Index};
pub use error::{ArgumentKind, Error, Result, SimulatorReport};
#[doc(no_inline)]
pub use half::{bf16, f16};
pub use ops::advance::Advance;
pub use ops::attention::{Attention, Merge, WorkList};
pub use ops::embedding::Embedding;
pub use ops::experts::{Experts, Route, RouterScores, Routing};
pub use ops::formats::{Fp8, Int4, Mxfp4, QuantizeFp8, Repacked};
pub use ops::gemm::{DualGemm, GateUpLayout, Linear, Operand};
pub use ops::kv_scales::KvScales;
pub use ops::norm::{NormWeights, RmsNorm};
pub use ops::nvfp4::{Dequantize, Nvfp4, Nvfp4Buffer, Quantize, ScaleLayout};
pub use ops::operation::Operation;
pub use ops::plan::Plan;
pub use ops::qkv::QkvProjection;
pub use ops::rope::{CacheAppend, Rope, RopeTable};
pub use ops::sample::Sample;
pub use ops::scalar::Scalar;
pub use runtime::backend::Memory;
pub use runtime::backend::simulator::{Progress, SimulatedCard, SimulatorOptions};
pub use runtime::device::Device;
pub use runtime::kernel::{Arch, Kernel, kernels};
pub use runtime::memory::{Buffer, PinnedBuffer, View, ViewMut};
pub use runtime::status::{Fault, Faults, Status};
pub use runtime::stream::{Event, Graph, Stream};

/// Locks a mutex even after a panic in another thread: all guarded state here is valid at every step.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// As [`lock`], but gives `None` instead of waiting for another thread.
fn try_lock<T>(mutex: &Mutex<T>) -> Option<MutexGuard<'_, T>> {
    match mutex.try_lock() {
        Ok(guard) => Some(guard),
        Err(TryLockError::Poisoned(poisoned)) => Some(poisoned.into_inner()),
        Err(TryLockError::WouldBlock) => None,
    }
}
