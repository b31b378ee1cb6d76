//! Loading and launching kernels, and encoding their tensor maps.

use std::ffi::{CString, c_void};
use std::ptr;

use super::context::{Handle, call, check};
use super::ffi::{self, FunctionAttribute as Attribute, JitOption};
use super::{Cuda, handle, until_nul};
use crate::runtime::backend::{LaunchConfig, RawStream, TensorMap, TensorMapSpec};
use crate::{Error, Kernel, Result};

impl Cuda {
    pub(super) fn function(&self, kernel: &'static Kernel) -> Result<ffi::CUfunction> {
        let load = || {
            let loaded =
                self.context.enter_relaxed(|| load(kernel.ptx(), kernel.name(), self.shared_bytes_per_block));
            loaded.map(|(_, function)| Handle(function))
        };
        self.functions.get_or_load(kernel, load).map(|function| function.0)
    }

    /// # Safety
    /// As `Backend::launch`.
    pub(super) unsafe fn launch_kernel(
        &self,
        stream: RawStream,
        kernel: &'static Kernel,
        config: &LaunchConfig,
        parameters: &[u8],
    ) -> Result<()> {
        let function = self.function(kernel)?;
        let mut attributes = [ffi::LaunchAttribute::default(); 3];
        let mut count = 0;
        let mut add = |id, value: &[u32]| {
            attributes[count] = ffi::LaunchAttribute::new(id, value);
            count += 1;
        };
        if config.cluster > 1 {
            add(ffi::LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION, &[config.cluster, 1, 1]);
        }
        if config.dependent {
            add(ffi::LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION, &[1]);
        }
        if config.shares_sms && self.takes_carveout {
            add(ffi::LAUNCH_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT, &[ffi::CARVEOUT_MAX_SHARED]);
        }
        let config = ffi::LaunchConfig {
            grid: config.grid,
            block: [config.threads, 1, 1],
            shared_bytes: config.shared_bytes,
            stream: handle(stream),
            attributes: if count == 0 { ptr::null_mut() } else { attributes.as_mut_ptr() },
            attribute_count: count as u32,
        };
        let mut pointers = [parameters.as_ptr().cast_mut().cast::<c_void>()];
        self.context.enter(|| {
            // SAFETY: every kernel has one parameter, which the driver copies before it returns. The caller
            // answers for its size and for what the kernel does.
            let code =
                unsafe { (self.launch_kernel_ex)(&config, function, pointers.as_mut_ptr(), ptr::null_mut()) };
            check("cuLaunchKernelEx", code)
        })
    }

    pub(super) fn tensor_map(&self, spec: &TensorMapSpec<'_>) -> Result<TensorMap> {
        const MAX_RANK: usize = 5;
        let rank = spec.sizes.len();
        assert!(
            rank <= MAX_RANK && spec.box_sizes.len() == rank && spec.byte_strides.len() + 1 == rank,
            "malformed tensor map: {spec:?}"
        );
        // A map of rank 1 has no strides, but the driver still wants an array.
        let mut byte_strides = [0; MAX_RANK];
        byte_strides[..rank - 1].copy_from_slice(spec.byte_strides);
        let mut map = ffi::TensorMap([0; 16]);
        self.context.enter(|| {
            // SAFETY: each array has at least `rank` entries, and the address is only encoded, not read.
            let code = unsafe {
                (self.tensor_map_encode_tiled)(
                    &mut map,
                    spec.element_bytes.ilog2(), // UINT8, UINT16 and UINT32 are 0, 1 and 2
                    rank as u32,
                    ptr::without_provenance_mut(spec.address as usize),
                    spec.sizes.as_ptr(),
                    byte_strides.as_ptr(),
                    spec.box_sizes.as_ptr(),
                    [1; MAX_RANK].as_ptr(),
                    0, // no interleave
                    spec.swizzle as u32,
                    spec.l2_promotion as u32,
                    0, // zeros, not NaNs, out of bounds
                )
            };
            check("cuTensorMapEncodeTiled", code).map_err(|error| with_detail(error, &format!("{spec:?}")))
        })?;
        Ok(map.0)
    }
}

/// Compiles the kernel `kernel` of `ptx` into the current context, and lets it use all the shared memory there is.
pub(super) fn load(
    ptx: &str,
    kernel: &str,
    shared_bytes_per_block: u32,
) -> Result<(ffi::CUmodule, ffi::CUfunction)> {
    let [ptx, name] = [ptx, kernel].map(|text| CString::new(text).expect("PTX has no NUL byte"));
    let mut log = vec![0u8; 4096];
    let mut options = [JitOption::ErrorLogBuffer, JitOption::ErrorLogBufferSizeBytes];
    let mut values = [log.as_mut_ptr().cast::<c_void>(), ptr::without_provenance_mut(log.len())];
    let mut module = ptr::null_mut();
    // SAFETY: the image is a C string. There are two options with two values, and the log has the stated size.
    unsafe {
        call!(cuModuleLoadDataEx(
            &mut module,
            ptx.as_ptr().cast(),
            2,
            options.as_mut_ptr(),
            values.as_mut_ptr()
        ))
    }
    .map_err(|error| with_detail(error, &format!("kernel {kernel} {}", until_nul(&log))))?;

    let (mut function, mut static_bytes) = (ptr::null_mut(), 0);
    // SAFETY: the module is live, and each call runs only if the one before it gave a valid function.
    let prepared = unsafe {
        call!(cuModuleGetFunction(&mut function, module, name.as_ptr()))
            .and_then(|()| call!(cuFuncGetAttribute(&mut static_bytes, Attribute::SharedSizeBytes, function)))
            .and_then(|()| {
                let bytes = shared_bytes_per_block as i32 - static_bytes;
                call!(cuFuncSetAttribute(function, Attribute::MaxDynamicSharedSizeBytes, bytes))
            })
    };
    if prepared.is_err() {
        // SAFETY: nothing of the module has been launched or handed out.
        unsafe { ffi::cuModuleUnload(module) };
    }
    prepared.map(|()| (module, function))
}

fn with_detail(mut error: Error, detail: &str) -> Error {
    if let Error::Driver { message, .. } = &mut error {
        *message = format!("{message}: {}", detail.trim_end());
    }
    error
}
