//! The word in which kernels report bad indices.

use std::fmt;

use ferrofuse_gpu::abi::{layer, status};

use crate::runtime::memory::{Arguments, Region};
use crate::{Buffer, Error, Result, Stream};

/// A word of device memory in which kernels report bad lengths, offsets, page ids, positions, slots, token ids and
/// expert ids, and logits that are not finite.
///
/// The host cannot check those without waiting for the device. A kernel that meets one stays inside its
/// tensors and finishes, with or without a `Status`, but the rows that depend on it hold no meaningful result.
/// Reports add up until they are read, so one word can serve a whole forward pass, on any number of streams.
///
/// ```
/// use ferrofuse::{Attention, Buffer, Device, Fault, SimulatorOptions, Status, f16};
///
/// let stream = Device::simulator(SimulatorOptions::new()).stream()?;
/// let q = Buffer::<f16>::zeros(&stream, &[1, 1, 1, 64])?;
/// let cache = Buffer::<f16>::zeros(&stream, &[1, 16, 1, 64])?;
/// let too_long = Buffer::from_slice(&stream, &[17], &[1])?;
/// let mut out = Buffer::<f16>::zeros(&stream, q.shape())?;
///
/// let mut status = Status::new(&stream)?;
/// Attention::new(&q, &cache, &cache, &mut out).kv_lens(&too_long).status(&status).run(&stream)?;
/// assert!(status.take(&stream)?.contains(Fault::KvLength));
/// # Ok::<(), ferrofuse::Error>(())
/// ```
#[derive(Debug)]
pub struct Status(Buffer<u32>);

impl Status {
    /// Allocates a word with nothing reported.
    pub fn new(stream: &Stream) -> Result<Self> {
        Buffer::from_slice(stream, &[0], &[1]).map(Self)
    }

    /// Waits for all calls that were given this word, returns what they reported, and clears it.
    pub fn take(&mut self, stream: &Stream) -> Result<Faults> {
        stream.refuse_in_capture("read a status word")?;
        // Kernels update the word as sharers. Only an exclusive use waits for those.
        let word = self.0.view_mut();
        stream.enqueue(Arguments::of(&[word.region.output("status")]).uses(), |_| Ok(()))?;
        let faults = Faults(self.0.to_vec(stream)?[0]);
        if !faults.is_empty() {
            self.0.copy_from_slice(stream, &[0])?;
        }
        Ok(faults)
    }

    /// As [`take`](Self::take), with any report as an [`Error::BadIndex`].
    pub fn check(&mut self, stream: &Stream) -> Result<()> {
        let faults = self.take(stream)?;
        if faults.is_empty() { Ok(()) } else { Err(Error::BadIndex(faults)) }
    }

    pub(crate) fn region(&self) -> Region<'_> {
        self.0.view().region
    }
}

/// A kind of bad index or value that a kernel can meet in device memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Fault {
    /// A key length is negative, or above the cache's capacity or `max_kv_len`.
    KvLength,
    /// Query offsets decrease, lie outside Q, or give a length above `max_q_len`.
    QOffsets,
    /// Key offsets decrease, lie outside K, or give a length above `max_kv_len`.
    KvOffsets,
    /// A page id in use is negative, or not below the number of pages.
    PageId,
    /// Group offsets decrease, or lie outside A.
    GroupOffsets,
    /// A position is negative, or outside the RoPE table or the page table.
    Position,
    /// A slot is outside the cache, and is not the padding value -1.
    Slot,
    /// A token id is negative, or not below the size of the vocabulary.
    TokenId,
    /// A row of logits holds NaN or +inf, or has no finite logit.
    Logits,
    /// An expert id is negative, or not below the number of experts.
    ExpertId,
}

impl Fault {
    const ALL: [Self; 10] = [
        Self::KvLength,
        Self::QOffsets,
        Self::KvOffsets,
        Self::PageId,
        Self::GroupOffsets,
        Self::Position,
        Self::Slot,
        Self::TokenId,
        Self::Logits,
        Self::ExpertId,
    ];

    fn bit(self) -> u32 {
        match self {
            Self::KvLength => status::KEY_LENGTH,
            Self::QOffsets => status::QUERY_OFFSETS,
            Self::KvOffsets => status::KEY_OFFSETS,
            Self::PageId => status::PAGE_ID,
            Self::GroupOffsets => status::GROUP_OFFSETS,
            Self::Position => status::POSITION,
            Self::Slot => status::SLOT,
            Self::TokenId => status::TOKEN_ID,
            Self::Logits => layer::sampling::BAD_LOGITS,
            Self::ExpertId => status::EXPERT_ID,
        }
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::KvLength => {
                "a bad key length in `kv_lens` (negative, or above the cache's capacity or the bound)"
            }
            Self::QOffsets => "bad query offsets in `q_offsets` (decreasing, outside Q, or above the bound)",
            Self::KvOffsets => "bad key offsets in `kv_offsets` (decreasing, outside K, or above the bound)",
            Self::PageId => "a bad page id in `page_table` (negative, or not below the number of pages)",
            Self::GroupOffsets => "bad group offsets in `group_offsets` (decreasing, or outside A)",
            Self::Position => "a bad position in `positions` (negative, or outside the table)",
            Self::Slot => "a bad slot in `slots` (outside the cache, and not -1)",
            Self::TokenId => "a bad token id in `tokens` (negative, or outside the vocabulary)",
            Self::Logits => "a bad row in `logits` (with NaN or +inf, or with no finite logit)",
            Self::ExpertId => "a bad expert id in `ids` (negative, or not below the number of experts)",
        })
    }
}

/// The set of [`Fault`]s that a [`Status`] held.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct Faults(u32);

impl Faults {
    /// Whether nothing was reported.
    pub fn is_empty(self) -> bool {
        self.0 == 0
    }

    /// Whether `fault` was reported.
    pub fn contains(self, fault: Fault) -> bool {
        self.0 & fault.bit() != 0
    }

    /// Each fault that was reported.
    pub fn iter(self) -> impl Iterator<Item = Fault> {
        Fault::ALL.into_iter().filter(move |&fault| self.contains(fault))
    }
}

impl fmt::Debug for Faults {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_set().entries(self.iter()).finish()
    }
}

impl fmt::Display for Faults {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.is_empty() {
            return f.write_str("no bad index");
        }
        f.write_str(&self.iter().map(|fault| fault.to_string()).collect::<Vec<_>>().join(" and "))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_fault_has_a_bit_of_its_own() {
        for fault in Fault::ALL {
            assert_eq!(Vec::from_iter(Faults(fault.bit()).iter()), [fault]);
        }
    }
}
