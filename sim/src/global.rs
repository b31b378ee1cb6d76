//! Device memory: lazily paged allocations that remember which bytes have been written.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Arc, PoisonError, RwLock};

use crate::Error;

/// What a byte that nothing wrote reads as: part of a NaN in every float type.
pub(crate) const POISON: u8 = 0xff;

const PAGE: usize = 1 << 16;
/// Allocations lie this far apart, so that no stray offset lands in a neighbour.
const SPACING: u64 = 1 << 40;
/// Lower addresses are left to null and to the windows onto shared memory and parameters.
const FIRST_ADDRESS: u64 = 16 * SPACING;

/// Whether a generic address is in global memory.
pub(crate) fn is_global(address: u64) -> bool {
    address >= FIRST_ADDRESS
}

/// The start of the only allocation that could hold `address`.
pub(crate) fn allocation_base(address: u64) -> u64 {
    address.wrapping_add(SPACING / 2) & !(SPACING - 1)
}

/// Fills `to` from the start of `from`, with no call for the sizes that a lane moves.
#[inline(always)]
pub(crate) fn copy_bytes(to: &mut [u8], from: &[u8]) {
    match to.len() {
        16 => to.as_chunks_mut().0[0] = from.as_chunks::<16>().0[0],
        4 => to.as_chunks_mut().0[0] = from.as_chunks::<4>().0[0],
        len => to.copy_from_slice(&from[..len]),
    }
}

enum Page {
    /// Every byte is this, or unwritten.
    Uniform(Option<u8>),
    Mixed(Box<Bytes>),
}

struct Bytes {
    data: Vec<u8>,
    /// Non-zero for each unwritten byte; empty if there never was one.
    unwritten: Vec<u8>,
}

impl Page {
    fn read(&self, at: usize, data: &mut [u8], unwritten: &mut [u8]) {
        match self {
            Self::Uniform(byte) => {
                data.fill(byte.unwrap_or(POISON));
                unwritten.fill(u8::from(byte.is_none()));
            }
            Self::Mixed(page) => {
                copy_bytes(data, &page.data[at..]);
                match page.unwritten.get(at..at + unwritten.len()) {
                    Some(flags) => copy_bytes(unwritten, flags),
                    None => unwritten.fill(0),
                }
            }
        }
    }

    /// The bytes of `range`, which now count as written. The page is `size` bytes long.
    fn overwrite(&mut self, range: Range<usize>, size: usize) -> &mut [u8] {
        if let Self::Uniform(byte) = *self {
            let unwritten = if byte.is_some() || range.len() == size { Vec::new() } else { vec![1; size] };
            *self = Self::Mixed(Box::new(Bytes { data: vec![byte.unwrap_or(POISON); size], unwritten }));
        }
        let Self::Mixed(page) = self else { unreachable!("made so above") };
        if let Some(flags) = page.unwritten.get_mut(range.clone()) {
            flags.fill(0);
        }
        &mut page.data[range]
    }
}

/// One allocation. Its methods take device addresses that `Memory::find` has checked.
pub(crate) struct Allocation {
    base: u64,
    len: u64,
    pages: Vec<RwLock<Page>>,
}

impl Allocation {
    /// Splits a range at page edges, into the page, the range within it and the offset from `address`.
    fn pieces(&self, address: u64, len: usize) -> impl Iterator<Item = (usize, Range<usize>, usize)> {
        let start = (address - self.base) as usize;
        let mut done = 0;
        std::iter::from_fn(move || {
            let (page, at, before) = ((start + done) / PAGE, (start + done) % PAGE, done);
            done += (PAGE - at).min(len - done);
            (done > before).then(|| (page, at..at + done - before, before))
        })
    }

    /// Whether all of a range lies within it.
    pub fn holds(&self, address: u64, len: u64) -> bool {
        address.wrapping_sub(self.base).saturating_add(len) <= self.len
    }

    fn page_size(&self, page: usize) -> usize {
        PAGE.min(self.len as usize - page * PAGE)
    }

    /// Reads into `data`. `unwritten` is empty, or as long as `data` and set to 1 for each unwritten byte.
    pub fn read(&self, address: u64, data: &mut [u8], unwritten: &mut [u8]) {
        for (page, range, offset) in self.pieces(address, data.len()) {
            let part = offset..offset + range.len();
            let flags = unwritten.get_mut(part.clone()).unwrap_or_default();
            let page = self.pages[page].read().unwrap_or_else(PoisonError::into_inner);
            page.read(range.start, &mut data[part], flags);
        }
    }

    pub fn write(&self, address: u64, data: &[u8]) {
        for (index, range, offset) in self.pieces(address, data.len()) {
            let part = &data[offset..offset + range.len()];
            let mut page = self.pages[index].write().unwrap_or_else(PoisonError::into_inner);
            copy_bytes(page.overwrite(range, self.page_size(index)), part);
        }
    }

    pub fn fill(&self, address: u64, len: u64, byte: u8) {
        for (index, range, _) in self.pieces(address, len as usize) {
            let mut page = self.pages[index].write().unwrap_or_else(PoisonError::into_inner);
            match self.page_size(index) {
                size if size == range.len() => *page = Page::Uniform(Some(byte)),
                size => page.overwrite(range, size).fill(byte),
            }
        }
    }

    /// Atomically changes an aligned word of up to 8 bytes. Returns the old one, or `None` if it was unwritten.
    pub fn update(&self, address: u64, size: usize, change: impl FnOnce(u64) -> u64) -> Option<u64> {
        let (index, range, _) = self.pieces(address, size).next()?;
        let mut page = self.pages[index].write().unwrap_or_else(PoisonError::into_inner);
        let (mut old, mut unwritten) = ([0; 8], [0; 8]);
        page.read(range.start, &mut old[..size], &mut unwritten[..size]);
        let old = u64::from_le_bytes(old);
        page.overwrite(range, self.page_size(index)).copy_from_slice(&change(old).to_le_bytes()[..size]);
        (unwritten == [0; 8]).then_some(old)
    }
}

/// The live allocations. A clone shares their bytes.
#[derive(Clone, Default)]
pub(crate) struct Memory {
    live: BTreeMap<u64, Arc<Allocation>>,
    /// Allocations ever made. Addresses are not soon reused, so a use after free is caught.
    made: u64,
    used: u64,
}

impl Memory {
    pub fn allocate(&mut self, len: u64, capacity: u64) -> Result<u64, Error> {
        let available = capacity.saturating_sub(self.used).min(SPACING / 2);
        if len > available {
            return Err(Error::OutOfMemory { requested: len, available });
        }
        let slots = (u64::MAX / 2 - FIRST_ADDRESS) / SPACING;
        let mut free = (self.made..self.made + slots).map(|n| (n, FIRST_ADDRESS + n % slots * SPACING));
        let (made, base) = free
            .find(|(_, base)| !self.live.contains_key(base))
            .ok_or(Error::OutOfMemory { requested: len, available: 0 })?;
        let pages = (0..len.div_ceil(PAGE as u64)).map(|_| RwLock::new(Page::Uniform(None))).collect();
        self.live.insert(base, Arc::new(Allocation { base, len, pages }));
        self.made = made + 1;
        self.used += len;
        Ok(base)
    }

    /// Returns the allocation's length.
    pub fn free(&mut self, address: u64) -> Result<u64, Error> {
        let unknown = || Error::Invalid(format!("{address:#x} is not the start of a live allocation"));
        let len = self.live.remove(&address).ok_or_else(unknown)?.len;
        self.used -= len;
        Ok(len)
    }

    pub fn used(&self) -> u64 {
        self.used
    }

    /// The allocation that holds all of a range, or a sentence on how the range misses.
    pub fn find(&self, address: u64, len: u64) -> Result<&Arc<Allocation>, String> {
        let nearest = allocation_base(address);
        let Some(allocation) = self.live.get(&nearest) else {
            return Err(format!("{len} bytes at {address:#x} are in no live allocation"));
        };
        if !allocation.holds(address, len) {
            let (offset, size) = (address.wrapping_sub(nearest) as i64, allocation.len);
            return Err(format!(
                "{len} bytes at offset {offset} of the {size}-byte allocation at {nearest:#x}"
            ));
        }
        Ok(allocation)
    }
}
