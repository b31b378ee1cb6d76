//! A view without its element type, and the checks of a single argument.

use std::fmt::{self, Display};
use std::ops::Range;
use std::sync::Arc;

use super::{Allocation, Layout};
use crate::runtime::stream::Access;
use crate::{ArgumentKind, DType, Error, Result};

#[derive(Clone, Copy)]
pub(super) enum Origin<'a> {
    Owned(&'a Arc<Allocation>),
    Raw,
    Placeholder,
}

/// Strided device memory. Every element lies inside its origin.
#[derive(Clone, Copy)]
pub(crate) struct Region<'a> {
    pub address: u64,
    pub layout: Layout,
    pub dtype: DType,
    pub(super) origin: Origin<'a>,
}

impl<'a> Region<'a> {
    pub(super) fn owned(memory: &'a Arc<Allocation>, layout: Layout, dtype: DType) -> Self {
        Self { address: memory.address, layout, dtype, origin: Origin::Owned(memory) }
    }

    pub(super) fn raw(address: u64, layout: Layout, dtype: DType) -> Result<Self> {
        let refuse =
            |rule: &str| Err(ArgumentKind::Layout.error("address", format!("is {address:#x}"), rule));
        if !address.is_multiple_of(dtype.bytes() as u64) {
            return refuse(&format!("{dtype} elements need a multiple of {}", dtype.bytes()));
        }
        if address == 0 && layout.len() > 0 {
            return refuse("only an empty view may be null");
        }
        if address.checked_add((layout.span() * dtype.bytes()) as u64).is_none() {
            return refuse("the view would run past the end of the address space");
        }
        Ok(Self { address, layout, dtype, origin: Origin::Raw })
    }

    pub fn placeholder(layout: Layout, dtype: DType) -> Self {
        // Aligned as an allocation is, so that its slices are planned as a buffer's would be.
        Self { address: 1 << 32, layout, dtype, origin: Origin::Placeholder }
    }

    /// The elements at `offset` under `layout`, which the caller has checked to lie inside this region.
    pub(super) fn subregion(&self, (offset, layout): (usize, Layout)) -> Self {
        Self { address: self.address_of(offset), layout, ..*self }
    }

    /// The same bytes as elements of `dtype`.
    pub(super) fn cast(&self, dtype: DType) -> Result<Self> {
        let layout = self.layout.cast(self.dtype.bytes(), dtype.bytes());
        let layout =
            layout.map_err(|rule| self.input("self").bad_strides(format!("for a cast to {dtype} {rule}")))?;
        if !self.address.is_multiple_of(dtype.bytes() as u64) {
            let rule = format!("{dtype} elements need a multiple of {}", dtype.bytes());
            return Err(ArgumentKind::Layout.error("self", format!("begins at {:#x}", self.address), rule));
        }
        Ok(Self { layout, dtype, ..*self })
    }

    pub(super) fn allocation(&self) -> Option<&'a Arc<Allocation>> {
        match self.origin {
            Origin::Owned(memory) => Some(memory),
            Origin::Raw | Origin::Placeholder => None,
        }
    }

    pub fn address_of(&self, offset: usize) -> u64 {
        self.address + (offset * self.dtype.bytes()) as u64
    }

    /// The addresses from its first byte to its last, gaps included.
    pub fn addresses(&self) -> Range<u64> {
        self.address..self.address_of(self.layout.span())
    }

    pub fn shape(&self) -> &[usize] {
        self.layout.shape()
    }

    pub fn is_empty(&self) -> bool {
        self.layout.len() == 0
    }

    /// The stride of `dim`, or 0 where it is never used: any value is valid there, and must not decide a plan.
    pub fn stride(&self, dim: usize) -> u64 {
        if self.shape()[dim] > 1 && !self.is_empty() { self.layout.strides()[dim] as u64 } else { 0 }
    }

    /// This region as the argument `name`, which a call only reads.
    pub fn input(&'a self, name: &'static str) -> Argument<'a> {
        Argument { name, region: self, access: Access::Shared }
    }

    /// This region as the argument `name`, which a call writes.
    pub fn output(&'a self, name: &'static str) -> Argument<'a> {
        Argument { name, region: self, access: Access::Exclusive }
    }
}

impl fmt::Debug for Region<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{} {:?} with strides {:?} at {:#x}",
            self.dtype,
            self.shape(),
            self.layout.strides(),
            self.address
        )
    }
}

/// A region that a call uses, with the name that errors give it.
#[derive(Clone, Copy)]
pub(crate) struct Argument<'a> {
    pub name: &'static str,
    pub region: &'a Region<'a>,
    pub access: Access,
}

impl<'a> std::ops::Deref for Argument<'a> {
    type Target = Region<'a>;

    fn deref(&self) -> &Region<'a> {
        self.region
    }
}

impl Argument<'_> {
    #[cold]
    pub fn bad_shape(&self, rule: impl Display) -> Error {
        ArgumentKind::Shape.error(self.name, format!("has shape {:?}", self.shape()), rule)
    }

    #[cold]
    pub fn bad_strides(&self, rule: impl Display) -> Error {
        let found = format!("has shape {:?} and strides {:?}", self.shape(), self.layout.strides());
        ArgumentKind::Layout.error(self.name, found, rule)
    }

    /// Requires exactly `shape`, whose dimensions `meaning` names.
    pub fn expect_shape(&self, shape: &[usize], meaning: &str) -> Result<()> {
        if self.shape() == shape {
            Ok(())
        } else {
            Err(self.bad_shape(format!("it must be {shape:?} ({meaning})")))
        }
    }

    /// Requires `like`'s element type.
    pub fn expect_type_of(&self, like: &Argument<'_>) -> Result<()> {
        if self.dtype == like.dtype {
            return Ok(());
        }
        let rule = format!("it must be {}, as `{}` is", like.dtype, like.name);
        Err(ArgumentKind::Type.error(self.name, format!("is {}", self.dtype), rule))
    }

    /// Requires a contiguous vector of `len` elements, which `meaning` explains, and gives its address.
    pub fn vector(&self, len: usize, meaning: &str) -> Result<u64> {
        self.expect_shape(&[len], meaning)?;
        self.expect_rows()?;
        Ok(self.address)
    }

    /// Requires a last stride of 1, and sizes that a kernel can count in an `i32`.
    pub fn expect_rows(&self) -> Result<()> {
        self.shape().iter().try_for_each(|&size| self.count(size).map(drop))?;
        match self.shape().len().checked_sub(1) {
            Some(last) if self.shape()[last] > 1 && !self.is_empty() && self.stride(last) != 1 => {
                Err(self.bad_strides("its last stride must be 1"))
            }
            _ => Ok(()),
        }
    }

    /// A size or a count of rows that follows from this argument's shape, as kernels take it.
    pub fn count(&self, count: usize) -> Result<u32> {
        match i32::try_from(count) {
            Ok(count) => Ok(count.cast_unsigned()),
            Err(_) => Err(self.bad_shape("each size and each count of rows must be below 2^31")),
        }
    }
}
