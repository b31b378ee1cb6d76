//! Calling the driver: in the right context, and with its codes turned into errors.

use std::ffi::{CStr, c_char};
use std::ptr;

use super::ffi::{self, Code};
use crate::{Error, Result};

/// Calls a function of [`ffi`], and names it in the error.
macro_rules! call {
    ($function:ident($($argument:expr),* $(,)?)) => {
        $crate::runtime::backend::driver::context::check(stringify!($function), $crate::runtime::backend::driver::ffi::$function($($argument),*))
    };
}
pub(super) use call;

#[inline]
pub(super) fn check(call: &'static str, code: Code) -> Result<()> {
    if code == ffi::SUCCESS { Ok(()) } else { Err(error(call, code)) }
}

#[cold]
fn error(call: &'static str, code: Code) -> Error {
    let text = |get: &dyn Fn(&mut *const c_char) -> Code| {
        let mut text = ptr::null();
        let known = get(&mut text) == ffi::SUCCESS && !text.is_null();
        // SAFETY: on success the driver points to a static C string.
        known.then(|| unsafe { CStr::from_ptr(text) }.to_string_lossy())
    };
    match code {
        ffi::OUT_OF_MEMORY => Error::OutOfMemory { bytes: None },
        ffi::STUB_LIBRARY => Error::StubDriver,
        _ => {
            let name = text(&|name| ffi::cuGetErrorName(code, name));
            let message = match (name, text(&|description| ffi::cuGetErrorString(code, description))) {
                (Some(name), Some(description)) => format!("{description} ({name})"),
                _ => "the driver has no name for this code".into(),
            };
            Error::Driver { call: call.trim_end_matches("_v2"), code, message }
        }
    }
}

/// A driver handle that may cross threads.
#[derive(Clone, Copy)]
pub(super) struct Handle<T>(pub T);

// SAFETY: the driver's API is thread-safe, and a handle is only ever passed to it. The exception is graphs, which
// `BackendGraph` uses through `&mut`.
unsafe impl<T> Send for Handle<*mut T> {}
// SAFETY: as for `Send`.
unsafe impl<T> Sync for Handle<*mut T> {}

/// A device's primary context. It is never released.
#[derive(Clone, Copy)]
pub(super) struct Context(Handle<ffi::CUcontext>);

impl Context {
    pub fn retain(device: ffi::CUdevice) -> Result<Self> {
        let mut context = ptr::null_mut();
        call!(cuDevicePrimaryCtxRetain(&mut context, device))?;
        Ok(Self(Handle(context)))
    }

    /// Whether `stream` belongs to this context.
    ///
    /// # Safety
    /// `stream` is live.
    #[cfg(feature = "cuda")]
    pub unsafe fn has(self, stream: ffi::CUstream) -> Result<bool> {
        let mut context = ptr::null_mut();
        // SAFETY: the caller's promise.
        self.enter(|| unsafe { call!(cuStreamGetCtx(stream, &mut context)) })?;
        Ok(context == self.0.0)
    }

    /// Runs `work` with this context current, and leaves the thread's own as it was.
    #[inline]
    pub fn enter<R>(self, work: impl FnOnce() -> Result<R>) -> Result<R> {
        struct Pop;
        impl Drop for Pop {
            fn drop(&mut self) {
                // SAFETY: this undoes the push below, on the same thread.
                unsafe { ffi::cuCtxPopCurrent_v2(&mut ptr::null_mut()) };
            }
        }

        let mut current = ptr::null_mut();
        call!(cuCtxGetCurrent(&mut current))?;
        if current == self.0.0 {
            return work();
        }
        // SAFETY: the context is retained for good.
        unsafe { call!(cuCtxPushCurrent_v2(self.0.0)) }?;
        let _pop = Pop;
        work()
    }

    /// As [`enter`](Self::enter), for calls that allocate, load or wait. Another library's capture in global mode
    /// forbids those to every thread, and is ruined by one, unless the thread says that it means them.
    pub fn enter_relaxed<R>(self, work: impl FnOnce() -> Result<R>) -> Result<R> {
        struct Restore(u32);
        impl Drop for Restore {
            fn drop(&mut self) {
                ffi::cuThreadExchangeStreamCaptureMode(&mut self.0);
            }
        }

        self.enter(|| {
            let mut mode = ffi::CAPTURE_MODE_RELAXED;
            call!(cuThreadExchangeStreamCaptureMode(&mut mode))?;
            let _restore = Restore(mode);
            work()
        })
    }
}
