//! The driver's types, constants and entry points.
//!
//! `cust` declares them too, but its functions return a Rust enum that lacks the newer error codes, and receiving one
//! of those would be undefined behaviour. These have integer results. How they are found is up to `binding`.

#![allow(non_snake_case)]

use std::ffi::{c_char, c_int, c_uint, c_void};

use super::binding::entry_points;

pub type CUdevice = c_int;

macro_rules! handles {
    ($($handle:ident => $object:ident),*) => {$(
        #[repr(C)]
        pub struct $object([u8; 0]);
        pub type $handle = *mut $object;
    )*};
}
handles!(
    CUcontext => Context, CUevent => Event, CUfunction => Function, CUgraph => Graph,
    CUgraphExec => GraphExec, CUmodule => Module, CUstream => Stream
);

/// The values of `CUdevice_attribute` that are used.
#[repr(u32)]
pub enum DeviceAttribute {
    MultiprocessorCount = 16,
    L2CacheSize = 38,
    ComputeCapabilityMajor = 75,
    ComputeCapabilityMinor = 76,
    MaxSharedMemoryPerMultiprocessor = 81,
    MaxSharedMemoryPerBlockOptin = 97,
}

/// The values of `CUfunction_attribute` that are used.
#[repr(u32)]
pub enum FunctionAttribute {
    SharedSizeBytes = 1,
    MaxDynamicSharedSizeBytes = 8,
}

/// The values of `CUjit_option` that are used.
#[repr(u32)]
pub enum JitOption {
    ErrorLogBuffer = 5,
    ErrorLogBufferSizeBytes = 6,
}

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

// All of these are in CUDA 11.4, and return a `Code`. The three above are asked of the driver later, so that a
// linked executable still starts under an older driver and can say what is wrong.
entry_points! {
    safe fn cuInit(flags: c_uint);
    safe fn cuDriverGetVersion(version: &mut c_int);
    safe fn cuGetErrorName(code: Code, name: &mut *const c_char);
    safe fn cuGetErrorString(code: Code, text: &mut *const c_char);
    // The exported symbol keeps its first, four-argument form; newer headers map the name to `_v2`.
    unsafe fn cuGetProcAddress(name: *const c_char, function: &mut *mut c_void, version: c_int, flags: u64);

    safe fn cuDeviceGetCount(count: &mut c_int);
    safe fn cuDeviceGet(device: &mut CUdevice, ordinal: c_int);
    safe fn cuDeviceGetAttribute(value: &mut c_int, attribute: DeviceAttribute, device: CUdevice);
    unsafe fn cuDeviceGetName(name: *mut c_char, len: c_int, device: CUdevice);

    safe fn cuDevicePrimaryCtxRetain(context: &mut CUcontext, device: CUdevice);
    safe fn cuCtxGetCurrent(context: &mut CUcontext);
    unsafe fn cuCtxPushCurrent_v2(context: CUcontext);
    unsafe fn cuCtxPopCurrent_v2(context: &mut CUcontext);
    safe fn cuThreadExchangeStreamCaptureMode(mode: &mut c_uint);

    safe fn cuMemGetInfo_v2(free: &mut usize, total: &mut usize);
    safe fn cuMemAlloc_v2(address: &mut u64, bytes: usize);
    unsafe fn cuMemFree_v2(address: u64);
    safe fn cuMemHostAlloc(pointer: &mut *mut c_void, bytes: usize, flags: c_uint);
    unsafe fn cuMemFreeHost(pointer: *mut c_void);
    unsafe fn cuMemcpyHtoDAsync_v2(to: u64, from: *const c_void, bytes: usize, stream: CUstream);
    unsafe fn cuMemcpyDtoHAsync_v2(to: *mut c_void, from: u64, bytes: usize, stream: CUstream);
    unsafe fn cuMemcpyDtoDAsync_v2(to: u64, from: u64, bytes: usize, stream: CUstream);
    unsafe fn cuMemsetD8Async(to: u64, value: u8, count: usize, stream: CUstream);
    unsafe fn cuMemsetD16Async(to: u64, value: u16, count: usize, stream: CUstream);
    unsafe fn cuMemsetD32Async(to: u64, value: u32, count: usize, stream: CUstream);

    safe fn cuStreamCreate(stream: &mut CUstream, flags: c_uint);
    unsafe fn cuStreamDestroy_v2(stream: CUstream);
    unsafe fn cuStreamSynchronize(stream: CUstream);
    unsafe fn cuStreamGetCtx(stream: CUstream, context: &mut CUcontext);
    unsafe fn cuStreamWaitEvent(stream: CUstream, event: CUevent, flags: c_uint);
    unsafe fn cuStreamIsCapturing(stream: CUstream, status: &mut c_uint);
    unsafe fn cuStreamBeginCapture_v2(stream: CUstream, mode: c_uint);
    unsafe fn cuStreamEndCapture(stream: CUstream, graph: &mut CUgraph);

    safe fn cuEventCreate(event: &mut CUevent, flags: c_uint);
    unsafe fn cuEventDestroy_v2(event: CUevent);
    unsafe fn cuEventRecord(event: CUevent, stream: CUstream);
    unsafe fn cuEventQuery(event: CUevent);
    unsafe fn cuEventSynchronize(event: CUevent);
    unsafe fn cuEventElapsedTime(milliseconds: &mut f32, start: CUevent, end: CUevent);

    unsafe fn cuGraphInstantiateWithFlags(executable: &mut CUgraphExec, graph: CUgraph, flags: u64);
    unsafe fn cuGraphDestroy(graph: CUgraph);
    unsafe fn cuGraphExecDestroy(executable: CUgraphExec);
    unsafe fn cuGraphLaunch(executable: CUgraphExec, stream: CUstream);

    unsafe fn cuModuleLoadDataEx(
        module: &mut CUmodule,
        image: *const c_void,
        option_count: c_uint,
        options: *mut JitOption,
        values: *mut *mut c_void,
    );
    unsafe fn cuModuleUnload(module: CUmodule);
    unsafe fn cuModuleGetFunction(function: &mut CUfunction, module: CUmodule, name: *const c_char);
    unsafe fn cuFuncGetAttribute(value: &mut c_int, attribute: FunctionAttribute, function: CUfunction);
    unsafe fn cuFuncSetAttribute(function: CUfunction, attribute: FunctionAttribute, value: c_int);
}
