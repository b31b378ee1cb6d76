//! The one race that the library's kernels are allowed.
//!
//! Group or query offsets that decrease can give two CTAs the same rows. The call then reports a bad index and those
//! rows hold no meaningful result, but it must finish, on the simulator as on a GPU.

use std::cell::Cell;

use ferrofuse_sim::{Chip, Error};

/// The offsets that divide a call's output rows, as contiguous 32-bit indices.
#[derive(Clone, Copy)]
pub(crate) struct RowOffsets {
    pub address: u64,
    pub len: usize,
}

thread_local! {
    /// Those of the call that this thread is queueing.
    pub(super) static CURRENT: Cell<Option<RowOffsets>> = const { Cell::new(None) };
}

impl RowOffsets {
    /// Whether `error`, of a launch on `stream`, is a race between CTAs while these offsets decrease.
    pub(super) fn explain(self, error: &Error, chip: &Chip, stream: usize) -> bool {
        let mut offsets = vec![0u32; self.len];
        matches!(error, Error::Fault(report) if report.between_blocks)
            && chip.enqueue_read(stream, self.address, bytemuck::cast_slice_mut(&mut offsets)).is_ok()
            && !offsets.is_sorted()
    }
}
