//! The driver's entry points.
//!
//! `cust` finds and links the driver and supplies its handle types. Its own functions return a Rust enum that
//! lacks the newer error codes, and receiving one of those would be undefined behaviour. So the functions are
//! declared again here, with integer results.

#![allow(non_snake_case)]

use std::ffi::{c_char, c_int, c_uint, c_void};

pub use cust::sys::{CUcontext, CUdevice, CUevent, CUfunction, CUgraph, CUgraphExec, CUmodule, CUstream};
pub use cust::sys::{CUdevice_attribute, CUfunction_attribute, CUjit_option};

/// A `CUresult`.
pub type Code = c_uint;

pub const SUCCESS: Code = 0;
pub const OUT_OF_MEMORY: Code = 2;
pub const STUB_LIBRARY: Code = 34;
pub const NO_DEVICE: Code = 100;

pub const STREAM_NON_BLOCKING: c_uint = 1;
pub const EVENT_DISABLE_TIMING: c_uint = 2;
pub const CAPTURE_STATUS_NONE: c_uint = 0;
pub const CAPTURE_MODE_RELAXED: c_uint = 2;
/// Makes the null stream mean what it does in the functions that are linked by name.
pub const GET_PROC_ADDRESS_LEGACY_STREAM: u64 = 1;

pub const LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION: c_uint = 4;
pub const LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION: c_uint = 6;
/// New in CUDA 12.5. Its value is a percentage of the most shared memory that an SM can have.
pub const LAUNCH_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT: c_uint = 14;
pub const CARVEOUT_MAX_SHARED: u32 = 100;

/// `CUlaunchAttribute`: an id, and at byte 8 a union of 64 bytes.
#[repr(C, align(8))]
#[derive(Clone, Copy, Default)]
pub struct LaunchAttribute {
    pub id: c_uint,
    pub padding: u32,
    pub value: [u32; 16],
}

impl LaunchAttribute {
    pub fn new(id: c_uint, words: &[u32]) -> Self {
        let mut value = [0; 16];
        value[..words.len()].copy_from_slice(words);
        Self { id, padding: 0, value }
    }
}

/// `CUlaunchConfig`.
#[repr(C)]
pub struct LaunchConfig {
    pub grid: [c_uint; 3],
    pub block: [c_uint; 3],
    pub shared_bytes: c_uint,
    pub stream: CUstream,
    pub attributes: *mut LaunchAttribute,
    pub attribute_count: c_uint,
}

/// `CUtensorMap`. Headers since CUDA 13 align it to 128 bytes, older ones to 64.
#[repr(C, align(128))]
pub struct TensorMap(pub [u64; 16]);

const _: () = assert!(size_of::<LaunchAttribute>() == 72 && size_of::<LaunchConfig>() == 56);

pub type LaunchKernelEx = unsafe extern "C" fn(
    config: *const LaunchConfig,
    function: CUfunction,
    parameters: *mut *mut c_void,
    extra: *mut *mut c_void,
) -> Code;

pub type OccupancyMaxActiveClusters =
    unsafe extern "C" fn(clusters: *mut c_int, function: CUfunction, config: *const LaunchConfig) -> Code;

pub type TensorMapEncodeTiled = unsafe extern "C" fn(
    map: *mut TensorMap,
    data_type: c_uint,
    rank: u32,
    address: *mut c_void,
    sizes: *const u64,
    byte_strides: *const u64,
    box_sizes: *const u32,
    element_strides: *const u32,
    interleave: c_uint,
    swizzle: c_uint,
    l2_promotion: c_uint,
    out_of_bounds_fill: c_uint,
) -> Code;

// All of these are in CUDA 11.4. The three above are looked up at run time, so that a program still starts under
// an older driver and can say what is wrong.
unsafe extern "C" {
    pub safe fn cuInit(flags: c_uint) -> Code;
    pub safe fn cuDriverGetVersion(version: &mut c_int) -> Code;
    pub safe fn cuGetErrorName(code: Code, name: &mut *const c_char) -> Code;
    pub safe fn cuGetErrorString(code: Code, text: &mut *const c_char) -> Code;
    // The exported symbol keeps its first, four-argument form; newer headers map the name to `_v2`.
    pub fn cuGetProcAddress(
        name: *const c_char,
        function: &mut *mut c_void,
        version: c_int,
        flags: u64,
    ) -> Code;

    pub safe fn cuDeviceGetCount(count: &mut c_int) -> Code;
    pub safe fn cuDeviceGet(device: &mut CUdevice, ordinal: c_int) -> Code;
    pub safe fn cuDeviceGetAttribute(
        value: &mut c_int,
        attribute: CUdevice_attribute,
        device: CUdevice,
    ) -> Code;
    pub fn cuDeviceGetName(name: *mut c_char, len: c_int, device: CUdevice) -> Code;

    pub safe fn cuDevicePrimaryCtxRetain(context: &mut CUcontext, device: CUdevice) -> Code;
    pub safe fn cuCtxGetCurrent(context: &mut CUcontext) -> Code;
    pub fn cuCtxPushCurrent_v2(context: CUcontext) -> Code;
    pub fn cuCtxPopCurrent_v2(context: &mut CUcontext) -> Code;
    pub safe fn cuThreadExchangeStreamCaptureMode(mode: &mut c_uint) -> Code;

    pub safe fn cuMemGetInfo_v2(free: &mut usize, total: &mut usize) -> Code;
    pub safe fn cuMemAlloc_v2(address: &mut u64, bytes: usize) -> Code;
    pub fn cuMemFree_v2(address: u64) -> Code;
    pub safe fn cuMemHostAlloc(pointer: &mut *mut c_void, bytes: usize, flags: c_uint) -> Code;
    pub fn cuMemFreeHost(pointer: *mut c_void) -> Code;
    pub fn cuMemcpyHtoDAsync_v2(to: u64, from: *const c_void, bytes: usize, stream: CUstream) -> Code;
    pub fn cuMemcpyDtoHAsync_v2(to: *mut c_void, from: u64, bytes: usize, stream: CUstream) -> Code;
    pub fn cuMemcpyDtoDAsync_v2(to: u64, from: u64, bytes: usize, stream: CUstream) -> Code;
    pub fn cuMemsetD8Async(to: u64, value: u8, count: usize, stream: CUstream) -> Code;
    pub fn cuMemsetD16Async(to: u64, value: u16, count: usize, stream: CUstream) -> Code;
    pub fn cuMemsetD32Async(to: u64, value: u32, count: usize, stream: CUstream) -> Code;

    pub safe fn cuStreamCreate(stream: &mut CUstream, flags: c_uint) -> Code;
    pub fn cuStreamDestroy_v2(stream: CUstream) -> Code;
    pub fn cuStreamSynchronize(stream: CUstream) -> Code;
    pub fn cuStreamWaitEvent(stream: CUstream, event: CUevent, flags: c_uint) -> Code;
    pub fn cuStreamIsCapturing(stream: CUstream, status: &mut c_uint) -> Code;
    pub fn cuStreamBeginCapture_v2(stream: CUstream, mode: c_uint) -> Code;
    pub fn cuStreamEndCapture(stream: CUstream, graph: &mut CUgraph) -> Code;

    pub safe fn cuEventCreate(event: &mut CUevent, flags: c_uint) -> Code;
    pub fn cuEventDestroy_v2(event: CUevent) -> Code;
    pub fn cuEventRecord(event: CUevent, stream: CUstream) -> Code;
    pub fn cuEventQuery(event: CUevent) -> Code;
    pub fn cuEventSynchronize(event: CUevent) -> Code;
    pub fn cuEventElapsedTime(milliseconds: &mut f32, start: CUevent, end: CUevent) -> Code;

    pub fn cuGraphInstantiateWithFlags(executable: &mut CUgraphExec, graph: CUgraph, flags: u64) -> Code;
    pub fn cuGraphDestroy(graph: CUgraph) -> Code;
    pub fn cuGraphExecDestroy(executable: CUgraphExec) -> Code;
    pub fn cuGraphLaunch(executable: CUgraphExec, stream: CUstream) -> Code;

    pub fn cuModuleLoadDataEx(
        module: &mut CUmodule,
        image: *const c_void,
        option_count: c_uint,
        options: *mut CUjit_option,
        values: *mut *mut c_void,
    ) -> Code;
    pub fn cuModuleUnload(module: CUmodule) -> Code;
    pub fn cuModuleGetFunction(function: &mut CUfunction, module: CUmodule, name: *const c_char) -> Code;
    pub fn cuFuncGetAttribute(
        value: &mut c_int,
        attribute: CUfunction_attribute,
        function: CUfunction,
    ) -> Code;
    pub fn cuFuncSetAttribute(function: CUfunction, attribute: CUfunction_attribute, value: c_int) -> Code;
}
