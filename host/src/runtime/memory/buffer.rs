//! Owned device memory.

use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;

use super::{Allocation, Layout, Region, copy};
use crate::{Device, Element, Result, Stream, View, ViewMut};

/// A contiguous tensor that owns its device memory.
///
/// `&buffer` goes wherever a [`View`] does, and `&mut buffer` wherever a [`ViewMut`] does.
///
/// A borrow ends before the kernel that it was lent to. So a buffer remembers the streams that have work on it:
/// a use on another stream waits, on the device, for earlier uses that conflict with it, and dropping the buffer
/// blocks until all are done. Staying on one stream costs nothing.
///
/// ```
/// use ferrofuse::{Buffer, Device, SimulatorOptions};
///
/// let stream = Device::simulator(SimulatorOptions::new()).stream()?;
/// let mut buffer = Buffer::from_slice(&stream, &[1, 2, 3, 4, 5, 6], &[2, 3])?;
/// buffer.view_mut().index(0, 1)?.fill(&stream, 0)?;
/// assert_eq!(buffer.to_vec(&stream)?, [1, 2, 3, 0, 0, 0]);
/// # Ok::<(), ferrofuse::Error>(())
/// ```
pub struct Buffer<T> {
    memory: Arc<Allocation>,
    layout: Layout,
    element: PhantomData<T>,
}

impl<T: Element> Buffer<T> {
    /// Allocates a tensor that holds arbitrary values. The simulator reports a kernel that reads one of them.
    ///
    /// # Errors
    /// [`OutOfMemory`](crate::Error::OutOfMemory), after which the device is as usable as before.
    pub fn uninit(device: &Device, shape: &[usize]) -> Result<Self> {
        let layout = Layout::contiguous(shape)?;
        let memory = Allocation::on_device(&device.backend, layout.len() * size_of::<T>())?;
        Ok(Self { memory, layout, element: PhantomData })
    }

    /// Allocates a tensor, and queues filling it with zeros.
    pub fn zeros(stream: &Stream, shape: &[usize]) -> Result<Self> {
        let mut buffer = Self::uninit(stream.device(), shape)?;
        buffer.view_mut().fill(stream, T::zeroed())?;
        Ok(buffer)
    }

    /// Allocates a tensor, and copies `data` to it in row-major order. Blocks until the copy is done.
    pub fn from_slice(stream: &Stream, data: &[T], shape: &[usize]) -> Result<Self> {
        copy::check_len(data.len(), &Layout::contiguous(shape)?)?;
        let mut buffer = Self::uninit(stream.device(), shape)?;
        buffer.copy_from_slice(stream, data)?;
        Ok(buffer)
    }

    /// As [`ViewMut::copy_from_slice`], for the whole tensor.
    pub fn copy_from_slice(&mut self, stream: &Stream, data: &[T]) -> Result<()> {
        self.view_mut().copy_from_slice(stream, data)
    }

    /// As [`View::to_vec`], for the whole tensor.
    pub fn to_vec(&self, stream: &Stream) -> Result<Vec<T>> {
        self.view().to_vec(stream)
    }

    /// The size of each dimension, outermost first.
    pub fn shape(&self) -> &[usize] {
        self.layout.shape()
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.layout.len()
    }

    /// Whether there are no elements.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The whole tensor, for reading.
    pub fn view(&self) -> View<'_, T> {
        View::new(self.region())
    }

    /// The whole tensor, for writing.
    pub fn view_mut(&mut self) -> ViewMut<'_, T> {
        ViewMut::new(self.region())
    }

    fn region(&self) -> Region<'_> {
        Region::owned(&self.memory, self.layout, T::DTYPE)
    }
}

impl<T: Element> fmt::Debug for Buffer<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Buffer").field(&self.region()).finish()
    }
}
