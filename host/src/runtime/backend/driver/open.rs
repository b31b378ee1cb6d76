//! Finding the driver and a GPU, and saying what is wrong if either will not do.

use std::collections::BTreeMap;
use std::ffi::{CStr, c_void};
use std::sync::{Arc, Mutex};
use std::{mem, ptr};

use super::context::{Context, call, check};
use super::ffi::{self, CUdevice, DeviceAttribute as Attribute};
use super::{Cuda, clusters};
use crate::runtime::backend::{ClusterLimits, DeviceFacts, Opened, best_arch};
use crate::runtime::kernel_cache::KernelCache;
use crate::{Arch, Error, Result, lock};

/// The first CUDA release whose driver reads the kernels' PTX, which is ISA 8.4.
pub(super) const OLDEST_DRIVER: (u32, u32) = (12, 4);

pub(crate) fn open(ordinal: usize) -> Result<Opened> {
    // Kept for the life of the process, as the CUDA runtime keeps its contexts: making a context and loading
    // kernels are far too slow to repeat for each handle.
    static OPEN: Mutex<BTreeMap<usize, Opened>> = Mutex::new(BTreeMap::new());
    let mut open = lock(&OPEN);
    if let Some(device) = open.get(&ordinal) {
        return Ok(device.clone());
    }
    let handle = find(ordinal)?;
    let (name, mut facts) = (name(handle)?, facts(handle)?);
    if facts.compute_capability < (8, 0) {
        return Err(Error::UnsupportedDevice { name, compute_capability: facts.compute_capability });
    }
    let (launch, encode) = (entry_point(c"cuLaunchKernelEx")?, entry_point(c"cuTensorMapEncodeTiled")?);
    let context = Context::retain(handle)?;
    // Only the kernels for Hopper use clusters.
    if facts.arch == Arch::Sm90a {
        let query = entry_point(c"cuOccupancyMaxActiveClusters")?;
        // SAFETY: the address is not null, and this is the function's signature in CUDA 12.0.
        let query = unsafe { mem::transmute::<*mut c_void, ffi::OccupancyMaxActiveClusters>(query) };
        facts.clusters = context.enter_relaxed(|| clusters::limits(&facts, query))?;
    }
    let cuda = Cuda {
        context,
        shared_bytes_per_block: facts.shared_bytes_per_block,
        takes_carveout: driver_version()? >= (12, 5),
        functions: KernelCache::new(),
        // SAFETY: the address is not null, and this is the function's signature in CUDA 12.0.
        launch_kernel_ex: unsafe { mem::transmute::<*mut c_void, ffi::LaunchKernelEx>(launch) },
        // SAFETY: as above.
        tensor_map_encode_tiled: unsafe { mem::transmute::<*mut c_void, ffi::TensorMapEncodeTiled>(encode) },
    };
    Ok(open.entry(ordinal).or_insert(Opened { backend: Arc::new(cuda), facts, name: name.into() }).clone())
}

fn find(ordinal: usize) -> Result<CUdevice> {
    ffi::bind()?;
    match ffi::cuInit(0) {
        ffi::NO_DEVICE => return Err(Error::NoDevice { ordinal, count: 0 }),
        code => check("cuInit", code)?,
    }
    let (found, mut count, mut device) = (driver_version()?, 0, 0);
    if found < OLDEST_DRIVER {
        return Err(Error::DriverTooOld { found, needed: OLDEST_DRIVER });
    }
    call!(cuDeviceGetCount(&mut count))?;
    if ordinal >= count as usize {
        return Err(Error::NoDevice { ordinal, count: count as usize });
    }
    call!(cuDeviceGet(&mut device, ordinal as i32))?;
    Ok(device)
}

/// The newest CUDA release that the driver supports: major and minor.
fn driver_version() -> Result<(u32, u32)> {
    let mut version = 0;
    call!(cuDriverGetVersion(&mut version))?;
    Ok(major_and_minor(version))
}

pub(super) fn major_and_minor(version: i32) -> (u32, u32) {
    (version as u32 / 1000, version as u32 % 1000 / 10)
}

fn name(device: CUdevice) -> Result<String> {
    let mut name = [0u8; 256];
    // SAFETY: the driver writes no more than the length that it is given.
    unsafe { call!(cuDeviceGetName(name.as_mut_ptr().cast(), name.len() as i32, device)) }?;
    Ok(super::until_nul(&name))
}

fn facts(device: CUdevice) -> Result<DeviceFacts> {
    let get = |attribute| {
        let mut value = 0;
        call!(cuDeviceGetAttribute(&mut value, attribute, device)).map(|()| value as u32)
    };
    let compute_capability =
        (get(Attribute::ComputeCapabilityMajor)?, get(Attribute::ComputeCapabilityMinor)?);
    Ok(DeviceFacts {
        arch: best_arch(compute_capability),
        blackwell: None,
        compute_capability,
        sm_count: get(Attribute::MultiprocessorCount)?,
        shared_bytes_per_block: get(Attribute::MaxSharedMemoryPerBlockOptin)?,
        shared_bytes_per_sm: get(Attribute::MaxSharedMemoryPerMultiprocessor)?,
        l2_bytes: get(Attribute::L2CacheSize)?,
        clusters: ClusterLimits::NONE,
    })
}

/// The address, never null, of a function as CUDA 12.0 declares it.
fn entry_point(name: &CStr) -> Result<*mut c_void> {
    let mut address = ptr::null_mut();
    // SAFETY: `name` is a C string.
    unsafe {
        call!(cuGetProcAddress(name.as_ptr(), &mut address, 12000, ffi::GET_PROC_ADDRESS_LEGACY_STREAM))
    }?;
    if address.is_null() {
        return Err(Error::Unsupported { reason: format!("the driver has no {}", name.to_string_lossy()) });
    }
    Ok(address)
}
