//! The simulator's pinned memory, which is ordinary memory of the host.

use std::alloc::{self, Layout};
use std::{ptr, slice};

use crate::{Error, Result};

fn layout(bytes: usize) -> Option<Layout> {
    Layout::from_size_align(bytes.max(1), 16).ok()
}

pub(super) fn allocate(bytes: usize) -> Result<*mut u8> {
    // SAFETY: the layout's size is not 0.
    let pointer = layout(bytes).map(|layout| unsafe { alloc::alloc(layout) });
    pointer.filter(|pointer| !pointer.is_null()).ok_or(Error::OutOfMemory { bytes: Some(bytes) })
}

/// # Safety
/// `pointer` came from `allocate(bytes)`, and is not used again.
pub(super) unsafe fn free(pointer: *mut u8, bytes: usize) {
    // SAFETY: the caller's promise.
    unsafe { alloc::dealloc(pointer, layout(bytes).expect("it was allocated with this size")) }
}

/// The host's side of a queued copy.
pub(super) struct Pinned {
    address: usize,
    bytes: usize,
}

impl Pinned {
    /// # Safety
    /// The bytes are initialised. During each [`read`](Self::read) they are allocated and nothing writes them,
    /// and during each [`write`](Self::write) nothing else uses them at all.
    pub unsafe fn new(pointer: *mut u8, bytes: usize) -> Self {
        Self { address: pointer.expose_provenance(), bytes }
    }

    pub fn read<R>(&self, read: impl FnOnce(&[u8]) -> R) -> R {
        // SAFETY: the promise made to `new`.
        read(unsafe { slice::from_raw_parts(ptr::with_exposed_provenance(self.address), self.bytes) })
    }

    pub fn write<R>(&self, write: impl FnOnce(&mut [u8]) -> R) -> R {
        // SAFETY: the promise made to `new`.
        write(unsafe {
            slice::from_raw_parts_mut(ptr::with_exposed_provenance_mut(self.address), self.bytes)
        })
    }
}
