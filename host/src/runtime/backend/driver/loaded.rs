//! Binds the driver's entry points at run time, so that an executable builds and starts without CUDA.

use std::error::Error as _;
use std::ffi::c_int;

use libloading::Library;

use super::ffi::{self, Code};
use super::open::{OLDEST_DRIVER, major_and_minor};
use crate::{Error, Result};

/// The driver's name. `libcuda.so` is only for linking, and is often a toolkit's stub.
pub(super) const DRIVER: &str = "libcuda.so.1";

/// Declares the entry points, and `bind`, which must succeed before any of them is called.
macro_rules! entry_points {
    ($($safety:ident fn $name:ident($($argument:ident: $type:ty),* $(,)?);)*) => {
        struct EntryPoints {
            $($name: unsafe extern "C" fn($($type),*) -> Code,)*
            /// Never unloaded, since it lies in a static.
            _library: libloading::Library,
        }

        static BOUND: std::sync::OnceLock<EntryPoints> = std::sync::OnceLock::new();

        /// Loads the driver. A failure is not remembered, so a later call tries again.
        pub fn bind() -> $crate::Result<()> {
            use super::binding::{DRIVER, find, load};
            if BOUND.get().is_none() {
                let library = load(DRIVER)?;
                // SAFETY: each field has its function's signature, and the library is kept with them.
                let found = unsafe {
                    EntryPoints { $($name: find(&library, stringify!($name))?,)* _library: library }
                };
                BOUND.get_or_init(|| found);
            }
            Ok(())
        }

        $(entry_points!(@$safety $name($($argument: $type),*) {
            let bound = BOUND.get().expect("opening a device binds the driver");
            // SAFETY: the function is declared safe, or else the caller keeps its terms.
            unsafe { (bound.$name)($($argument),*) }
        });)*
    };
    (@safe $name:ident $arguments:tt $body:block) => {
        #[inline]
        pub fn $name $arguments -> Code $body
    };
    (@unsafe $name:ident $arguments:tt $body:block) => {
        #[inline]
        #[allow(dead_code, reason = "some serve only the `cuda` feature")]
        pub unsafe fn $name $arguments -> Code $body
    };
}
pub(super) use entry_points;

pub(super) fn load(name: &str) -> Result<Library> {
    // SAFETY: the driver's initialisers ask nothing of the process. They are those that linking it would run.
    unsafe { Library::new(name) }.map_err(no_driver)
}

/// # Safety
/// `F` is the type of a pointer to the function `name`, and is not called once `library` is dropped.
pub(super) unsafe fn find<F: Copy>(library: &Library, name: &str) -> Result<F> {
    // SAFETY: the caller's promise.
    unsafe { library.get::<F>(name) }.map(|function| *function).map_err(|error| match version(library) {
        Some(found) if found < OLDEST_DRIVER => Error::DriverTooOld { found, needed: OLDEST_DRIVER },
        _ => no_driver(error),
    })
}

/// The CUDA version of a driver that lacks some entry point. Every driver has this one.
fn version(library: &Library) -> Option<(u32, u32)> {
    // SAFETY: this is the function's signature, and it may be called before `cuInit`.
    let get = unsafe { library.get::<extern "C" fn(&mut c_int) -> Code>("cuDriverGetVersion") }.ok()?;
    let mut version = 0;
    (get(&mut version) == ffi::SUCCESS).then(|| major_and_minor(version))
}

fn no_driver(error: libloading::Error) -> Error {
    // The source is the loader's own message, which names the file.
    Error::NoDriver { reason: error.source().map_or_else(|| error.to_string(), ToString::to_string) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_missing_library_is_named() {
        let error = load("libcuda.so.0-absent").unwrap_err();
        assert!(matches!(&error, Error::NoDriver { reason } if reason.contains("so.0-absent")), "{error}");
    }

    #[test]
    fn a_library_that_is_no_driver_is_refused() {
        let library = load("libc.so.6").unwrap();
        // SAFETY: the result is never called.
        let error = unsafe { find::<extern "C" fn(u32) -> Code>(&library, "cuInit") }.unwrap_err();
        assert!(matches!(&error, Error::NoDriver { reason } if reason.contains("cuInit")), "{error}");
    }
}
