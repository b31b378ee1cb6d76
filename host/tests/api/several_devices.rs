//! The layers of the `nccl` example on several simulated devices, with the host in NCCL's place.

#[path = "../../examples/nccl/split.rs"]
mod split;

use ferrofuse::{Buffer, Device, Element, SimulatorOptions, Stream};
use split::Collectives;

use crate::common::Result;

struct ThroughHost<'a> {
    streams: &'a [Stream],
    /// Whether the last rank's data is replaced by zeros.
    loses_a_rank: bool,
}

impl ThroughHost<'_> {
    fn download<T: Element>(&self, buffers: &[Buffer<T>]) -> Result<Vec<Vec<T>>> {
        let all = buffers.iter().zip(self.streams).map(|(buffer, stream)| buffer.to_vec(stream));
        let mut all = all.collect::<ferrofuse::Result<Vec<_>>>()?;
        if self.loses_a_rank {
            all[buffers.len() - 1].fill(T::zeroed());
        }
        Ok(all)
    }
}

impl Collectives for ThroughHost<'_> {
    fn all_reduce(&self, buffers: &mut [Buffer<f32>]) -> Result {
        let all = self.download(buffers)?;
        let sum = Vec::from_iter((0..all[0].len()).map(|i| all.iter().map(|values| values[i]).sum::<f32>()));
        let mut ranks = buffers.iter_mut().zip(self.streams);
        Ok(ranks.try_for_each(|(buffer, stream)| buffer.copy_from_slice(stream, &sum))?)
    }

    fn all_gather<T: Element>(&self, buffers: &[Buffer<T>]) -> Result<Vec<Buffer<T>>> {
        let (all, shape) =
            (self.download(buffers)?.concat(), [&[buffers.len()], buffers[0].shape()].concat());
        self.streams.iter().map(|stream| Ok(Buffer::from_slice(stream, &all, &shape)?)).collect()
    }
}

fn devices(count: usize) -> Result<Vec<Stream>> {
    (0..count).map(|_| Ok(Device::simulator(SimulatorOptions::new()).stream()?)).collect()
}

#[test]
fn split_layers_equal_whole_ones() -> Result {
    for count in [1, 2, 3, 4] {
        let streams = &devices(count)?;
        let host = ThroughHost { streams, loses_a_rank: false };
        split::mlp(streams, &host)?;
        split::attention(streams, &host)?;
    }
    Ok(())
}

#[test]
fn a_lost_rank_is_noticed() -> Result {
    let streams = &devices(2)?;
    let host = ThroughHost { streams, loses_a_rank: true };
    assert_eq!(split::mlp(streams, &host).unwrap_err().to_string(), "MLP on rank 0 is wrong");
    assert_eq!(split::attention(streams, &host).unwrap_err().to_string(), "attention on rank 0 is wrong");
    Ok(())
}
