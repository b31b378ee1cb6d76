//! Bytes that remember whether anything wrote them: shared memory, local memory, and what a warp moves at once.

use std::array::from_fn;

use crate::global::{POISON, copy_bytes};
use crate::lanes::{Lanes, Mask, lanes};

/// The bytes that a warp moves in one instruction: up to 16 for each lane in turn, with no gaps.
#[repr(C, align(32))]
pub struct Payload {
    pub data: [u8; 512],
    pub unwritten: [u8; 512],
}

impl Payload {
    pub const ZERO: Self = Self { data: [0; 512], unwritten: [0; 512] };
}

/// From each lane's `total` bytes of a payload, the `size` bytes at `offset`, or the first four of them.
#[inline(always)]
pub fn column(bytes: &[u8; 512], total: usize, offset: usize, size: usize) -> Lanes {
    #[inline(always)]
    fn words<const TOTAL: usize>(bytes: &[u8; 512], offset: usize) -> Lanes {
        let (words, index) = (bytes.as_chunks().0, offset % TOTAL / 4);
        from_fn(|lane| u32::from_le_bytes(words[lane * TOTAL / 4 + index]))
    }
    match (size, total) {
        (4.., 4) => words::<4>(bytes, offset),
        (4.., 8) => words::<8>(bytes, offset),
        (4.., _) => words::<16>(bytes, offset),
        _ => from_fn(|lane| word(&bytes[lane * total + offset..], size)),
    }
}

/// The first `size` bytes, up to four.
#[inline(always)]
pub fn word(bytes: &[u8], size: usize) -> u32 {
    match size {
        1 => bytes[0].into(),
        2 => u16::from_le_bytes([bytes[0], bytes[1]]).into(),
        _ => u32::from_le_bytes([bytes[0], bytes[1], bytes[2], bytes[3]]),
    }
}

/// Whether any of these flags is set.
#[inline]
pub fn any_unwritten(flags: &[u8]) -> bool {
    flags.iter().fold(0, |any, flag| any | flag) != 0
}

/// Shared or local memory.
pub struct Bytes {
    pub data: Vec<u8>,
    /// 1 for each byte that derives from nothing that was written.
    pub unwritten: Vec<u8>,
}

/// Calls a method with the size of a lane's access as a constant, which makes each copy one instruction.
macro_rules! with_size {
    ($size:expr, $bytes:ident.$method:ident $arguments:tt) => {
        match $size {
            1 => $bytes.$method::<1> $arguments,
            2 => $bytes.$method::<2> $arguments,
            4 => $bytes.$method::<4> $arguments,
            8 => $bytes.$method::<8> $arguments,
            _ => $bytes.$method::<16> $arguments,
        }
    };
}

/// Where a warp's bytes start, if all its lanes follow one another.
#[inline(always)]
fn contiguous(mask: Mask, offsets: &Lanes, size: usize) -> Option<usize> {
    let follow = || {
        offsets.iter().zip(&offsets[1..]).fold(true, |all, (a, b)| all & (b.wrapping_sub(*a) == size as u32))
    };
    (mask == Mask::MAX && follow()).then_some(offsets[0] as usize)
}

impl Bytes {
    pub fn new(len: usize) -> Self {
        Self { data: vec![POISON; len], unwritten: vec![1; len] }
    }

    pub fn reset(&mut self) {
        self.data.fill(POISON);
        self.unwritten.fill(1);
    }

    #[inline(always)]
    pub fn read(&self, offset: usize, data: &mut [u8], unwritten: &mut [u8]) {
        copy_bytes(data, &self.data[offset..]);
        copy_bytes(unwritten, &self.unwritten[offset..]);
    }

    #[inline(always)]
    pub fn write(&mut self, offset: usize, data: &[u8], unwritten: &[u8]) {
        copy_bytes(&mut self.data[offset..][..data.len()], data);
        copy_bytes(&mut self.unwritten[offset..][..unwritten.len()], unwritten);
    }

    /// Reads `size` bytes at each lane's offset, which is a multiple of that.
    pub fn gather(&self, mask: Mask, offsets: &Lanes, size: usize, into: &mut Payload) {
        if let Some(start) = contiguous(mask, offsets, size) {
            return self.read(start, &mut into.data[..32 * size], &mut into.unwritten[..32 * size]);
        }
        with_size!(size, self.gather_sized(mask, offsets, into));
    }

    /// Writes `size` bytes at each lane's offset, which is a multiple of that.
    pub fn scatter(&mut self, mask: Mask, offsets: &Lanes, size: usize, from: &Payload) {
        if let Some(start) = contiguous(mask, offsets, size) {
            return self.write(start, &from.data[..32 * size], &from.unwritten[..32 * size]);
        }
        with_size!(size, self.scatter_sized(mask, offsets, from));
    }

    fn gather_sized<const SIZE: usize>(&self, mask: Mask, offsets: &Lanes, into: &mut Payload) {
        let (data, unwritten) = (self.data.as_chunks::<SIZE>().0, self.unwritten.as_chunks::<SIZE>().0);
        for lane in lanes(mask) {
            let index = offsets[lane] as usize / SIZE;
            into.data.as_chunks_mut().0[lane] = data[index];
            into.unwritten.as_chunks_mut().0[lane] = unwritten[index];
        }
    }

    fn scatter_sized<const SIZE: usize>(&mut self, mask: Mask, offsets: &Lanes, from: &Payload) {
        let (data, unwritten) =
            (self.data.as_chunks_mut::<SIZE>().0, self.unwritten.as_chunks_mut::<SIZE>().0);
        for lane in lanes(mask) {
            let index = offsets[lane] as usize / SIZE;
            data[index] = from.data.as_chunks().0[lane];
            unwritten[index] = from.unwritten.as_chunks().0[lane];
        }
    }
}
