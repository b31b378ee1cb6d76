//! What a backend has made of each kernel, filled in on first use.

use std::sync::{Mutex, OnceLock};

use crate::{Kernel, Result, lock};

/// A slot for each kernel. A hit takes no lock, and a miss holds up only those who want the same kernel.
pub(crate) struct KernelCache<T>([(OnceLock<T>, Mutex<()>); Kernel::COUNT]);

impl<T> KernelCache<T> {
    pub const fn new() -> Self {
        Self([const { (OnceLock::new(), Mutex::new(())) }; Kernel::COUNT])
    }

    /// A failure is not kept, so a load that ran out of memory can be tried again.
    pub fn get_or_load(&self, kernel: &Kernel, load: impl FnOnce() -> Result<T>) -> Result<&T> {
        let (slot, loading) = &self.0[kernel.index()];
        if let Some(loaded) = slot.get() {
            return Ok(loaded);
        }
        let _loading = lock(loading);
        match slot.get() {
            Some(loaded) => Ok(loaded),
            None => load().map(|loaded| slot.get_or_init(|| loaded)),
        }
    }
}
