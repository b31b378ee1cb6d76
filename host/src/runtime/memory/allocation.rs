//! An allocation that the library owns, on the device or pinned on the host, and the work that is queued on it.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use crate::runtime::backend::Backend;
use crate::runtime::stream::Users;
use crate::{Result, lock};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Place {
    Device,
    /// Pinned memory of this many bytes. Its address is an exposed pointer.
    Host(usize),
}

/// One allocation, shared by its buffer and the graphs that use it.
pub(crate) struct Allocation {
    pub backend: Arc<dyn Backend>,
    pub address: u64,
    pub place: Place,
    pub users: Mutex<Users>,
    was_split: AtomicBool,
}

impl Allocation {
    pub fn on_device(backend: &Arc<dyn Backend>, bytes: usize) -> Result<Arc<Self>> {
        Ok(Self::new(backend, backend.allocate(bytes.max(1))?, Place::Device))
    }

    pub fn pinned(backend: &Arc<dyn Backend>, bytes: usize) -> Result<Arc<Self>> {
        let bytes = bytes.max(1);
        Ok(Self::new(backend, backend.allocate_pinned(bytes)?.expose_provenance() as u64, Place::Host(bytes)))
    }

    fn new(backend: &Arc<dyn Backend>, address: u64, place: Place) -> Arc<Self> {
        let (users, was_split) = (Mutex::default(), AtomicBool::new(false));
        Arc::new(Self { backend: backend.clone(), address, place, users, was_split })
    }

    /// The first byte of pinned memory.
    pub fn host_pointer(&self) -> *mut u8 {
        debug_assert!(self.place != Place::Device);
        std::ptr::with_exposed_provenance_mut(self.address as usize)
    }

    /// Notes, for good, that a mutable borrow of this memory may no longer be its only borrow.
    pub fn note_split(&self) {
        // Whatever hands a half to another thread also makes this store visible there.
        self.was_split.store(true, Ordering::Relaxed);
    }

    /// Whether another thread may be queueing work on one part of this memory while a call writes another.
    pub fn was_split(&self) -> bool {
        self.was_split.load(Ordering::Relaxed)
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        // Memory whose work is not known to be over is leaked: that takes a failed context or a broken promise.
        if lock(&self.users).wait().is_err() {
            return;
        }
        // SAFETY: this backend allocated the memory in this place, nothing refers to it, and its work is done.
        unsafe {
            match self.place {
                Place::Device => self.backend.free(self.address),
                Place::Host(bytes) => self.backend.free_pinned(self.host_pointer(), bytes),
            }
        }
    }
}
