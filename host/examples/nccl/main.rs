//! An MLP and attention split over all the machine's GPUs, with NCCL between them. `split.rs` has the two layers.
//!
//! cudarc loads NCCL as `libnccl.so`, so that name must be on the library path.

#[path = "../common/mod.rs"]
mod common;
mod split;

use std::ffi::c_void;
use std::ptr;

use common::Result;
use cudarc::nccl::result::{self as nccl, NcclError, NcclStatus};
use cudarc::nccl::sys::{self, ncclComm_t, ncclDataType_t, ncclRedOp_t};
use ferrofuse::{Buffer, Device, Element, Error, Stream};
use split::Collectives;

fn main() -> Result {
    // SAFETY: this only loads NCCL.
    if common::device()?.is_simulator() || !unsafe { sys::is_culib_present() } {
        println!("skipped: this needs a GPU and libnccl.so");
        return Ok(());
    }
    let mut streams = Vec::new();
    loop {
        match Device::cuda(streams.len()) {
            Err(Error::NoDevice { .. }) => break,
            device => streams.push(device?.stream()?),
        }
    }
    println!("{} GPU(s), NCCL {}", streams.len(), nccl::get_nccl_version().map_err(failure)?);
    let nccl = Nccl::new(&streams)?;
    split::mlp(&streams, &nccl)?;
    split::attention(&streams, &nccl)
}

/// A communicator for each GPU, all driven by one thread. NCCL works in the primary contexts, as ferrofuse does.
struct Nccl<'a> {
    streams: &'a [Stream],
    communicators: Vec<ncclComm_t>,
}

type Queued = std::result::Result<NcclStatus, NcclError>;

impl<'a> Nccl<'a> {
    /// `streams[i]` is a stream of GPU `i`.
    fn new(streams: &'a [Stream]) -> Result<Self> {
        let mut communicators = vec![ptr::null_mut(); streams.len()];
        // SAFETY: there is room for a communicator for each GPU, and no list means the GPUs 0, 1 and so on.
        unsafe { nccl::comm_init_all(communicators.as_mut_ptr(), streams.len() as i32, ptr::null()) }
            .map_err(failure)?;
        Ok(Self { streams, communicators })
    }

    /// Queues one collective on every rank. Without a group, the first call could wait for ranks yet to be called.
    fn on_every_rank(&self, queue: impl Fn(usize, ncclComm_t, sys::cudaStream_t) -> Queued) -> Result {
        nccl::group_start().map_err(failure)?;
        let mut ranks = self.communicators.iter().zip(self.streams).enumerate();
        let queued = ranks.try_for_each(|(rank, (&communicator, stream))| {
            queue(rank, communicator, stream.as_raw().cast()).map(drop)
        });
        let ended = nccl::group_end();
        Ok(queued.and(ended).map(drop).map_err(failure)?)
    }
}

// A buffer does not know of NCCL's work on it. These are used only on their rank's stream, which orders all that work,
// and a buffer that is dropped first waits for the whole of every stream that has used it.
impl Collectives for Nccl<'_> {
    fn all_reduce(&self, buffers: &mut [Buffer<f32>]) -> Result {
        self.on_every_rank(|rank, communicator, stream| {
            let (data, count) = (pointer(&buffers[rank]), buffers[rank].len());
            let (dtype, sum) = (ncclDataType_t::ncclFloat32, ncclRedOp_t::ncclSum);
            // SAFETY: the buffer is on this rank's GPU, has the same length on all, and is ordered as said above.
            unsafe { nccl::all_reduce(data, data, count, dtype, sum, communicator, stream) }
        })
    }

    fn all_gather<T: Element>(&self, buffers: &[Buffer<T>]) -> Result<Vec<Buffer<T>>> {
        let shape = [&[buffers.len()], buffers[0].shape()].concat();
        let gathered = self.streams.iter().map(|stream| Buffer::zeros(stream, &shape));
        let gathered = gathered.collect::<ferrofuse::Result<Vec<Buffer<T>>>>()?;
        let bytes = buffers[0].len() * size_of::<T>();
        self.on_every_rank(|rank, communicator, stream| {
            let (from, to) = (pointer(&buffers[rank]), pointer(&gathered[rank]));
            // SAFETY: as in `all_reduce`, and `to` has room for every rank's bytes.
            unsafe { nccl::all_gather(from, to, bytes, ncclDataType_t::ncclUint8, communicator, stream) }
        })?;
        Ok(gathered)
    }
}

impl Drop for Nccl<'_> {
    fn drop(&mut self) {
        for &communicator in &self.communicators {
            // SAFETY: it is not used again, and NCCL first lets its queued work finish.
            let _ = unsafe { nccl::comm_destroy(communicator) };
        }
    }
}

fn pointer<T: Element>(buffer: &Buffer<T>) -> *mut c_void {
    ptr::without_provenance_mut(buffer.view().address() as usize)
}

fn failure(error: NcclError) -> String {
    format!("NCCL failed with {:?}", error.0)
}
