//! One call on candle's stream and memory. All of the adapter's `unsafe` is here.

use std::sync::{Arc, Mutex, PoisonError};

use candle_core::backend::BackendStorage;
use candle_core::cuda::cudarc::driver::{CudaStream, DevicePtr, DevicePtrMut, DeviceRepr, SyncOnDrop};
use candle_core::cuda::{CudaDType, CudaStorageSlice};
use candle_core::op::BackpropOp;
use candle_core::{
    CudaDevice, CudaStorage, DType, Error, Layout, Result, Shape, Storage, StorageRef, Tensor, bail,
};
use ferrofuse::{Element, Operation, Stream, View, ViewMut};

/// Evaluates `$body` with `$T` as the type of `$tensor`'s elements, which must be one of those listed.
macro_rules! with_type {
    ($name:literal = $tensor:expr, Float16 $T:ident => $body:expr) => {
        $crate::launch::with_type!(@ $name, $tensor, $T, $body, "f16 or bf16", F16 ferrofuse::f16, BF16 ferrofuse::bf16)
    };
    ($name:literal = $tensor:expr, Float $T:ident => $body:expr) => {
        $crate::launch::with_type!(
            @ $name, $tensor, $T, $body, "f16, bf16 or f32", F16 ferrofuse::f16, BF16 ferrofuse::bf16, F32 f32
        )
    };
    (@ $name:literal, $tensor:expr, $T:ident, $body:expr, $allowed:literal, $($dtype:ident $type:ty),*) => {
        match $tensor.dtype() {
            $(candle_core::DType::$dtype => {
                type $T = $type;
                $body
            })*
            other => candle_core::bail!("`{}` is {}, but it must be {}", $name, other.as_str(), $allowed),
        }
    };
}
pub(crate) use with_type;

/// A type that a call can give its result in.
pub(crate) trait Output: ferrofuse::Float16 + CudaDType + DeviceRepr {}
impl<T: ferrofuse::Float16 + CudaDType + DeviceRepr> Output for T {}

/// The inputs of one call. The views that it gives out are for that call alone, which is queued before it is dropped.
pub(crate) struct Launch<'a> {
    stream: Stream,
    theirs: Arc<CudaStream>,
    device: CudaDevice,
    /// What the call reads. The locks keep other threads' in-place operations out until the call is queued.
    locked: Vec<StorageRef<'a>>,
    borrowed: Vec<&'a CudaStorage>,
}

impl<'a> Launch<'a> {
    pub fn new(device: &CudaDevice) -> Result<Self> {
        let theirs = device.cuda_stream();
        let stream = shared_stream(&theirs)?;
        Ok(Self { stream, theirs, device: device.clone(), locked: Vec::new(), borrowed: Vec::new() })
    }

    /// A call on the device of `tensor`.
    pub fn beside(name: &str, tensor: &Tensor) -> Result<Self> {
        match tensor.device() {
            candle_core::Device::Cuda(device) => Self::new(device),
            other => Err(not_on_gpu(name, other)),
        }
    }

    pub fn stream(&self) -> &Stream {
        &self.stream
    }

    /// `tensor` where it lies, with its offset and strides.
    pub fn view<T: Element>(&mut self, name: &str, tensor: &'a Tensor) -> Result<View<'a, T>> {
        let (storage, layout) = tensor.storage_and_layout();
        let Storage::Cuda(on_gpu) = &*storage else { return Err(not_on_gpu(name, tensor.device())) };
        let view = self.describe(name, on_gpu, layout)?;
        self.locked.push(storage);
        Ok(view)
    }

    /// As [`view`](Self::view), for what candle hands to a custom operation.
    pub fn view_of<T: Element>(&mut self, name: &str, (storage, layout): Input<'a>) -> Result<View<'a, T>> {
        self.borrowed.push(storage);
        self.describe(name, storage, layout)
    }

    fn describe<T: Element>(
        &self,
        name: &str,
        storage: &CudaStorage,
        layout: &Layout,
    ) -> Result<View<'a, T>> {
        if storage.device().id() != self.device.id() {
            bail!("`{name}` is on {:?}, but the call is on {:?}", storage.device(), self.device)
        }
        let dtype = storage.dtype();
        let found = if is_read_as(dtype, T::DTYPE) { memory(storage, &self.theirs) } else { None };
        let Some((base, len, guard)) = found else {
            bail!("`{name}` is {}, but it must be {}", dtype.as_str(), T::DTYPE)
        };
        // It would mark the end of the read now. `drop` does that once the call is queued.
        std::mem::forget(guard);
        // Safe code can give a tensor any shape, by `Tensor::from_storage`.
        if !lies_within(layout, len) {
            bail!("`{name}` has {layout:?}, but its storage has {len} elements")
        }
        let address = base + (layout.start_offset().min(len) * size_of::<T>()) as u64;
        // SAFETY: the elements lie inside the storage, which is on the stream's device and is borrowed until the call
        // is queued. candle writes and frees it on this stream, or else after the event that `drop` records.
        unsafe { View::from_raw(address, layout.dims(), layout.stride()) }
            .map_err(|error| Error::msg(format!("`{name}`: {error}")))
    }

    /// Allocates a contiguous output, and queues the call that `describe` makes of it.
    pub fn run<T: Output, O: Operation>(
        &mut self,
        shape: Shape,
        describe: impl FnOnce(&mut Self, ViewMut<'a, T>) -> Result<O>,
    ) -> Result<(CudaStorage, Shape)> {
        let layout = Layout::contiguous(&shape);
        // The library's own check that the count of elements does not overflow.
        let len = View::<T>::placeholder(shape.dims()).map_err(Error::wrap)?.len();
        // SAFETY: any bits are a valid float.
        let mut output = unsafe { self.device.alloc::<T>(len) }?;
        {
            let theirs = self.theirs.clone();
            let (address, _written) = output.device_ptr_mut(&theirs);
            // SAFETY: nothing else has this new memory, and later uses are ordered after the call as an input's are.
            let view = unsafe { ViewMut::from_raw(address, layout.dims(), layout.stride()) };
            let mut call = describe(self, view.map_err(Error::wrap)?)?;
            self.queue(&mut call)?;
        }
        Ok((CudaStorage::wrap_cuda_slice(output, self.device.clone()), shape))
    }

    /// A workspace of the stream's own could not be captured in a graph, so any that is needed is candle's.
    fn queue(&self, call: &mut dyn Operation) -> Result<()> {
        let mut run_with = |address, bytes| {
            // SAFETY: it is empty, or else new memory that is freed in stream order after the call.
            call.run_with(&self.stream, unsafe { ViewMut::from_raw(address, &[bytes], &[1]) }?)
        };
        match run_with(0, 0) {
            Err(ferrofuse::Error::WorkspaceTooSmall { needed, .. }) => {
                // SAFETY: a workspace may hold anything.
                let mut workspace = unsafe { self.device.alloc::<u8>(needed) }?;
                let (address, _written) = workspace.device_ptr_mut(&self.theirs);
                run_with(address, needed)
            }
            result => result,
        }
        .map_err(Error::wrap)
    }
}

impl Drop for Launch<'_> {
    /// Tells cudarc that the stream has read the inputs, which matters to work on its other streams.
    fn drop(&mut self) {
        let locked = self.locked.iter().filter_map(|storage| match &**storage {
            Storage::Cuda(storage) => Some(storage),
            _ => None,
        });
        locked.chain(self.borrowed.iter().copied()).for_each(|storage| drop(memory(storage, &self.theirs)));
    }
}

/// A tensor as candle hands it to a custom operation.
pub(crate) type Input<'a> = (&'a CudaStorage, &'a Layout);

/// The result of [`Launch::run`] as a tensor.
pub(crate) fn tensor((storage, shape): (CudaStorage, Shape)) -> Tensor {
    Tensor::from_storage(Storage::Cuda(storage), shape, BackpropOp::none(), false)
}

fn not_on_gpu(name: &str, device: &candle_core::Device) -> Error {
    Error::msg(format!("`{name}` is on {:?}, but it must be on a CUDA device", device.location()))
}

/// Indices and packed words may have either sign, and 8-bit floats travel as bytes.
fn is_read_as(theirs: DType, ours: ferrofuse::DType) -> bool {
    use ferrofuse::DType as Ours;
    matches!(
        (theirs, ours),
        (DType::F16, Ours::F16)
            | (DType::BF16, Ours::Bf16)
            | (DType::F32, Ours::F32)
            | (DType::I32 | DType::U32, Ours::I32)
            | (DType::U8 | DType::F8E4M3 | DType::F8E8M0, Ours::U8)
    )
}

/// The storage's address and length, after making `stream` wait for its writers. The guard marks the end of a read.
fn memory<'a>(storage: &'a CudaStorage, stream: &'a CudaStream) -> Option<(u64, usize, SyncOnDrop<'a>)> {
    fn of<'a, T>(slice: &'a impl DevicePtr<T>, stream: &'a CudaStream) -> (u64, usize, SyncOnDrop<'a>) {
        let (address, guard) = slice.device_ptr(stream);
        (address, slice.len(), guard)
    }
    Some(match &storage.slice {
        CudaStorageSlice::F16(slice) => of(slice, stream),
        CudaStorageSlice::BF16(slice) => of(slice, stream),
        CudaStorageSlice::F32(slice) => of(slice, stream),
        CudaStorageSlice::I32(slice) => of(slice, stream),
        CudaStorageSlice::U32(slice) => of(slice, stream),
        CudaStorageSlice::U8(slice) | CudaStorageSlice::F8E8M0(slice) => of(slice, stream),
        CudaStorageSlice::F8E4M3(slice) => of(slice, stream),
        _ => return None,
    })
}

fn lies_within(layout: &Layout, len: usize) -> bool {
    let step =
        |last: usize, (&size, &stride): (&usize, &usize)| last.checked_add(stride.checked_mul(size - 1)?);
    layout.dims().contains(&0)
        || layout
            .dims()
            .iter()
            .zip(layout.stride())
            .try_fold(layout.start_offset(), step)
            .is_some_and(|last| last < len)
}

/// The library's one handle to `theirs`.
fn shared_stream(theirs: &Arc<CudaStream>) -> Result<Stream> {
    static SHARED: Mutex<Vec<(Stream, Arc<CudaStream>)>> = Mutex::new(Vec::new());
    let mut shared = SHARED.lock().unwrap_or_else(PoisonError::into_inner);
    if let Some((stream, _)) = shared.iter().find(|(_, known)| Arc::ptr_eq(known, theirs)) {
        return Ok(stream.clone());
    }
    // The streams of devices that candle has dropped are let go here.
    shared.retain(|(_, known)| Arc::strong_count(known) > 1);
    let device = ferrofuse::Device::cuda(theirs.context().ordinal()).map_err(Error::wrap)?;
    // SAFETY: candle works in the primary context. This list and each `Launch` hold the cudarc stream, and drop it
    // after their handle. A graph that uses repacked weights needs them alive, just as it needs its tensors.
    let stream = unsafe { Stream::from_raw(&device, theirs.cu_stream().cast()) };
    shared.push((stream.clone(), theirs.clone()));
    Ok(stream)
}
