//! Enums in parameter structs, which hold only plain bytes.

use core::fmt;
use core::marker::PhantomData;

/// An enum without fields. `coded!` declares one.
pub trait Coded: Copy + 'static {
    /// Every variant, in order.
    const ALL: &[Self];

    fn index(self) -> u32;
}

/// Declares an enum that a parameter can hold as a [`Code`].
macro_rules! coded {
    ($($(#[$doc:meta])* pub enum $name:ident { $($(#[$variant_doc:meta])* $variant:ident,)+ })+) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum $name {
            $($(#[$variant_doc])* $variant,)+
        }

        impl $crate::abi::Coded for $name {
            const ALL: &[Self] = &[$(Self::$variant),+];

            #[inline(always)]
            fn index(self) -> u32 {
                self as u32
            }
        }
    )+};
}

/// A variant of `E`, as a word. Zeroed, it is the first.
#[repr(transparent)]
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Code<E>(u32, PhantomData<E>);

impl<E: Coded> Code<E> {
    #[inline(always)]
    pub fn get(self) -> E {
        let mut variant = E::ALL[0];
        for index in 1..E::ALL.len() {
            variant = if self.0 == index as u32 { E::ALL[index] } else { variant };
        }
        variant
    }

    /// Whether it is `variant`, in one comparison.
    #[inline(always)]
    pub fn is(self, variant: E) -> bool {
        self.0 == variant.index()
    }
}

impl<E: Coded> From<E> for Code<E> {
    fn from(variant: E) -> Self {
        Self(variant.index(), PhantomData)
    }
}

impl<E: Coded + fmt::Debug> fmt::Debug for Code<E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.get().fmt(f)
    }
}

// SAFETY: it is a `u32`, and every value of that is valid.
#[cfg(not(target_arch = "nvptx64"))]
unsafe impl<E: Coded> bytemuck::Zeroable for Code<E> {}
// SAFETY: as above.
#[cfg(not(target_arch = "nvptx64"))]
unsafe impl<E: Coded> bytemuck::Pod for Code<E> {}
