//! How a kernel declares its shared memory: as structs and arrays of typed tiles.

use core::marker::PhantomData;

use crate::ptx::shared;

/// A handle to something that lies in shared memory.
pub trait InShared: Copy {
    /// Its size; a multiple of [`Self::ALIGN`] if there is to be an array of it.
    const BYTES: u32;
    const ALIGN: u32;

    /// # Safety
    /// It lies at `address`. The holder reads it only where a barrier orders that after its writes.
    unsafe fn at(address: u32) -> Self;
}

/// Declares a struct of [`InShared`] fields, which lie one after another in the order given.
#[macro_export]
macro_rules! shared_struct {
    (
        $(#[$doc:meta])*
        $vis:vis struct $name:ident $(<$($type:ident: $bound:path),* $(,)? $(; $(const $size:ident: usize),+)?>)? {
            $($(#[$field_doc:meta])* $field_vis:vis $field:ident: $field_type:ty,)+
        }
    ) => {
        $(#[$doc])*
        #[derive(Clone, Copy)]
        $vis struct $name $(<$($type: $bound,)* $($(const $size: usize),+)?>)? {
            $($(#[$field_doc])* $field_vis $field: $field_type,)+
        }

        impl $(<$($type: $bound,)* $($(const $size: usize),+)?>)? $crate::tile::InShared
            for $name $(<$($type,)* $($($size),+)?>)?
        {
            const BYTES: u32 = 0 $(+ <$field_type as $crate::tile::InShared>::BYTES)+;
            const ALIGN: u32 = {
                let (mut offset, mut align) = (0u32, 1);
                $(
                    let needed = <$field_type as $crate::tile::InShared>::ALIGN;
                    assert!(offset.is_multiple_of(needed), "put the fields with the largest alignment first");
                    offset += <$field_type as $crate::tile::InShared>::BYTES;
                    align = if needed > align { needed } else { align };
                )+
                assert!(offset > 0);
                align
            };

            #[inline(always)]
            unsafe fn at(mut address: u32) -> Self {
                let mut next = |bytes: u32| {
                    address += bytes;
                    address - bytes
                };
                // SAFETY: each field lies within the struct, of which the caller promises the same.
                unsafe {
                    Self { $($field: $crate::tile::InShared::at(next(<$field_type as $crate::tile::InShared>::BYTES)),)+ }
                }
            }
        }
    };
}

/// Hands out a CTA's dynamic shared memory from its start. All the arithmetic folds into constants.
pub struct SharedMemory {
    used: u32,
    capacity: u32,
}

impl SharedMemory {
    /// For a launch with at least `capacity` bytes. Asking for more traps. A kernel may lay the same memory out
    /// again for a later phase.
    #[inline(always)]
    pub fn new(capacity: u32) -> Self {
        Self { used: 0, capacity }
    }

    /// The address of the next `bytes`.
    #[inline(always)]
    pub fn bytes(&mut self, bytes: u32, align: u32) -> u32 {
        let start = self.used.next_multiple_of(align);
        self.used = start + bytes;
        assert!(self.used <= self.capacity);
        shared::base() + start
    }

    /// The next `len` values of `S`.
    #[inline(always)]
    pub fn array<S: InShared>(&mut self, len: u32) -> Array<S> {
        const { assert!(S::BYTES.is_multiple_of(S::ALIGN)) };
        Array { address: self.bytes(len * S::BYTES, S::ALIGN), len, element: PhantomData }
    }
}

/// Values of `S`, one after another.
#[derive(Clone, Copy)]
pub struct Array<S> {
    address: u32,
    len: u32,
    element: PhantomData<S>,
}

impl<S: InShared> Array<S> {
    /// How many there are.
    #[inline(always)]
    pub fn count(self) -> u32 {
        self.len
    }

    #[inline(always)]
    pub fn address(self) -> u32 {
        self.address
    }

    /// Run `index` of the runs of `len` values that the array is made of.
    #[inline(always)]
    pub fn chunk(self, index: u32, len: u32) -> Self {
        Self { address: self.address + index * len * S::BYTES, len, ..self }
    }

    /// # Safety
    /// The value is within the launch's shared memory. The holder reads it only where a barrier orders that after
    /// its writes.
    #[inline(always)]
    pub unsafe fn get(self, index: u32) -> S {
        // SAFETY: the caller's promise.
        unsafe { S::at(self.address + index * S::BYTES) }
    }
}

/// `N` vectors of 16 bytes, with no structure of their own.
#[derive(Clone, Copy)]
pub struct Vectors<const N: usize> {
    address: u32,
}

impl<const N: usize> InShared for Vectors<N> {
    const BYTES: u32 = 16 * N as u32;
    const ALIGN: u32 = 16;

    #[inline(always)]
    unsafe fn at(address: u32) -> Self {
        Self { address }
    }
}

impl<const N: usize> Vectors<N> {
    #[inline(always)]
    pub fn vector_address(self, index: u32) -> u32 {
        self.address + 16 * index
    }

    /// The address of the 32-bit word `index`.
    #[inline(always)]
    pub fn word_address(self, index: u32) -> u32 {
        self.address + 4 * index
    }

    /// # Safety
    /// `index` is below `N`.
    #[inline(always)]
    pub unsafe fn read(self, index: u32) -> [u32; 4] {
        // SAFETY: it is in bounds, and the holder may read it.
        unsafe { shared::ld_v4(self.vector_address(index)) }
    }

    /// # Safety
    /// `index` is below `N`, and barriers order every other access to that vector before or after this.
    #[inline(always)]
    pub unsafe fn write(self, index: u32, vector: [u32; 4]) {
        // SAFETY: the caller's promise.
        unsafe { shared::st_v4(self.vector_address(index), vector) }
    }
}
