//! Views of `cust`'s device memory.

use cust::memory::{DeviceCopy, DeviceSlice};

use super::{Layout, Region};
use crate::{ArgumentKind, DType, Element, Result, View, ViewMut};

impl<'a, T: Element> View<'a, T> {
    /// A contiguous view of a `cust` `DeviceBuffer` or `DeviceSlice`, with no copy. It needs the `cuda` feature.
    ///
    /// The bytes are read as `T`, whatever `S` is: `cust` cannot hold [`f16`](crate::f16) or
    /// [`bf16`](crate::bf16), so keep those in a buffer of `u16`.
    ///
    /// # Safety
    /// As for `cust`'s own launches and asynchronous copies, which also outlive their borrows: the terms are those of
    /// [`from_raw`](Self::from_raw).
    ///
    /// # Errors
    /// If `shape` does not have exactly the slice's bytes, or the slice is not aligned for `T`.
    pub unsafe fn from_cust<S: DeviceCopy>(slice: &'a DeviceSlice<S>, shape: &[usize]) -> Result<Self> {
        region(slice, shape, T::DTYPE).map(Self::new)
    }
}

impl<'a, T: Element> ViewMut<'a, T> {
    /// As [`View::from_cust`], for an output.
    ///
    /// # Safety
    /// The terms are those of [`from_raw`](Self::from_raw), and any bytes are a valid `S`.
    pub unsafe fn from_cust<S: DeviceCopy>(slice: &'a mut DeviceSlice<S>, shape: &[usize]) -> Result<Self> {
        region(slice, shape, T::DTYPE).map(Self::new)
    }
}

fn region<'a, S: DeviceCopy>(slice: &DeviceSlice<S>, shape: &[usize], dtype: DType) -> Result<Region<'a>> {
    let layout = Layout::contiguous(shape)?;
    let (needed, held) = (layout.len() * dtype.bytes(), slice.len() * size_of::<S>());
    if needed != held {
        let found = format!("is {shape:?}, which is {needed} bytes of {dtype}");
        return Err(ArgumentKind::Shape.error("shape", found, format!("the slice has {held}")));
    }
    Region::raw(slice.as_device_ptr().as_raw(), layout, dtype)
}
