//! The cost model that the planners share. Times are in SM cycles, and only their order matters.

use ferrofuse_gpu::abi::MOST_CLUSTER_BLOCKS;

use crate::runtime::device::DeviceFacts;
use crate::{Error, Result};

/// Bytes that memory delivers in a cycle, for each SM of the GPU.
const MEMORY_RATE: f32 = 17.0;
/// Cycles from asking memory for a tile to having it, under load.
const MEMORY_LATENCY: f32 = 1400.0;
/// Bytes that L2 delivers to one SM in a cycle while all ask.
pub(crate) const L2_RATE: f32 = 62.0;
/// What one more small launch adds.
pub(crate) const LAUNCH: f32 = 4500.0;
/// What a cluster takes to add up its CTAs' partial results, if they are small.
pub(crate) const EXCHANGE: f32 = 1000.0;

/// What a kernel takes to fetch its tensor maps and fill its pipeline.
pub(crate) const TMA_START: f32 = 5000.0;

/// A launch, as far as its time goes: equal tiles, each a loop of equal steps (K tiles or key tiles).
#[derive(Clone, Copy)]
pub(crate) struct Load {
    pub tiles: f32,
    pub steps: f32,
    /// CTAs that share an SM.
    pub resident: u32,
    /// Cycles for which a step occupies its SM's busiest unit.
    pub step_busy: f32,
    /// Cycles that a step takes with the SM to itself, given its data.
    pub step_alone: f32,
    /// Steps whose loads are under way at a time.
    pub steps_ahead: u32,
    /// Cycles that a tile takes outside its loop.
    pub overhead: f32,
    /// Cycles that the launch takes outside its tiles.
    pub once: f32,
    /// What the launch moves from and to memory.
    pub bytes: f32,
}

impl Load {
    /// What a kernel alone decides. The problem adds tiles, steps and bytes.
    pub fn per_step(resident: u32, step_busy: f32, step_alone: f32, steps_ahead: u32, overhead: f32) -> Self {
        Self {
            tiles: 0.0,
            steps: 0.0,
            resident,
            step_busy,
            step_alone,
            steps_ahead,
            overhead,
            once: 0.0,
            bytes: 0.0,
        }
    }

    /// Full waves, then a partial one. Each is bound by its SMs or by memory.
    pub fn cycles(&self, device: &DeviceFacts) -> f32 {
        let sms = device.sm_count as f32;
        let alone = self.step_alone.max(MEMORY_LATENCY / self.steps_ahead as f32);
        let wave = |tiles: f32| {
            let sharing = whole(tiles / sms);
            let on_chip = self.steps * alone.max(sharing * self.step_busy);
            let memory = memory_cycles(self.bytes * tiles / self.tiles, device);
            // Two limits that are close hinder each other.
            let (larger, closeness) =
                (on_chip.max(memory), on_chip.min(memory) / on_chip.max(memory).max(1.0));
            larger * (1.0 + 0.2 * closeness * closeness * closeness * closeness)
        };
        let slots = sms * self.resident as f32;
        let full = whole(self.tiles / slots) - 1.0;
        let last = self.tiles - full * slots;
        // CTAs that share an SM hide each other's overhead in a long run, and add to it in a short one.
        let overhead = self.overhead * (full / self.resident as f32 + 0.25 + 0.75 * whole(last / sms));
        full * wave(slots) + wave(last) + overhead + self.once
    }
}

/// Rounds a positive number up. `f32::ceil` is a library call on most x86 builds.
fn whole(x: f32) -> f32 {
    ((x + 0.9999) as u32).max(1) as f32
}

pub(crate) fn memory_cycles(bytes: f32, device: &DeviceFacts) -> f32 {
    bytes / (MEMORY_RATE * device.sm_count as f32)
}

/// How many CTAs fit on an SM; 0 if one does not. A thread may use `registers`.
pub(crate) fn resident(device: &DeviceFacts, threads: u32, registers: u32, shared_bytes: u32) -> u32 {
    if shared_bytes > device.shared_bytes_per_block {
        return 0;
    }
    (device.shared_bytes_per_sm / (shared_bytes + 1024)).min(65_536 / (threads * registers)).max(1)
}

/// The most CTAs that a cluster can have, if `clusters` of them are to run at once with `resident` CTAs on an SM.
///
/// A cluster lies within one group of SMs. Groups differ from GPU to GPU, but most have 16, and about one SM in
/// eleven serves only clusters of two. That estimate gives all GPUs of one model the same plans, and so the same
/// bits. Where the driver says that fewer clusters fit, its count holds.
pub(crate) fn cluster_blocks(device: &DeviceFacts, resident: u32, clusters: f32) -> u32 {
    const GROUP: u32 = 16;
    let grouped = device.sm_count * 10 / 11;
    let estimate = |size: u32| match size {
        2 => device.sm_count * resident / 2,
        _ => grouped / GROUP * (GROUP * resident / size) + grouped % GROUP * resident / size,
    };
    let fitting = |size: u32| estimate(size).min(device.clusters.at_once(size, resident));
    (2..=MOST_CLUSTER_BLOCKS).rfind(|&size| fitting(size) as f32 >= clusters.max(1.0)).unwrap_or(1)
}

/// Whether a persistent kernel, with one CTA on each SM, can run as clusters of `size` CTAs.
pub(crate) fn clusters_fill(device: &DeviceFacts, size: u32) -> bool {
    device.clusters.at_once(size, 1) >= (device.sm_count / size).max(1) && device.sm_count >= size
}

/// Keeps the cheapest of the choices that it is offered; of equals, the first.
pub(crate) struct Cheapest<T>(Option<(f32, T)>);

impl<T> Cheapest<T> {
    pub fn new() -> Self {
        Self(None)
    }

    pub fn offer(&mut self, cycles: f32, choice: T) {
        if self.0.as_ref().is_none_or(|(best, _)| cycles < *best) {
            self.0 = Some((cycles, choice));
        }
    }

    pub fn take(self) -> Result<T> {
        let none = || Error::Unsupported { reason: "no kernel fits this device's shared memory".into() };
        self.0.map(|(_, choice)| choice).ok_or_else(none)
    }
}

/// A count that kernels index with 31 bits.
pub(crate) fn index(count: u128, what: &str) -> Result<u32> {
    if count > i32::MAX as u128 {
        return Err(Error::Unsupported {
            reason: format!("the call has {count} {what}; the most is 2^31 - 1"),
        });
    }
    Ok(count as u32)
}

/// Lays out the parts of a workspace one after another.
#[derive(Default)]
pub(crate) struct Workspace {
    pub bytes: u64,
}

impl Workspace {
    /// The offset of a new region.
    pub fn reserve(&mut self, bytes: u64) -> u64 {
        let offset = self.bytes;
        self.bytes = offset.saturating_add(bytes.min(u64::MAX / 2).next_multiple_of(256));
        offset
    }
}
