//! Typed, strided views of device memory.

use std::marker::PhantomData;
use std::ops::RangeBounds;

use super::{Arguments, Layout, Region};
use crate::{ArgumentKind, Buffer, Element, Result};

/// Device memory that a call may read: an address, a shape of up to six dimensions, and strides in elements.
///
/// Slicing and permuting copy nothing.
///
/// ```
/// use ferrofuse::{Buffer, Device, SimulatorOptions, bf16};
///
/// let stream = Device::simulator(SimulatorOptions::new()).stream()?;
/// // One projection's output: 8 query heads, then 2 key heads and 2 value heads, of 64 each.
/// let qkv = Buffer::<bf16>::zeros(&stream, &[1, 100, 768])?;
/// let k = qkv.view().reshape(&[1, 100, 12, 64])?.slice(2, 8..10)?;
/// assert_eq!(k.shape(), [1, 100, 2, 64]);
/// assert_eq!(k.strides(), [76800, 768, 64, 1]);
/// # Ok::<(), ferrofuse::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
pub struct View<'a, T> {
    pub(crate) region: Region<'a>,
    element: PhantomData<&'a T>,
}

/// Device memory that a call may write. It is a [`View`] that cannot be copied.
///
/// ```
/// use ferrofuse::{Buffer, Device, SimulatorOptions};
///
/// let stream = Device::simulator(SimulatorOptions::new()).stream()?;
/// let mut table = Buffer::<i32>::zeros(&stream, &[2, 3])?;
/// table.view_mut().slice(1, 1..)?.copy_from_slice(&stream, &[1, 2, 3, 4])?;
/// assert_eq!(table.to_vec(&stream)?, [0, 1, 2, 0, 3, 4]);
/// # Ok::<(), ferrofuse::Error>(())
/// ```
// The live `ViewMut`s of one buffer share no byte, which the check for overlapping arguments relies on. Only
// `split_at` makes two of one, and it tells the buffer, whose ordering across streams must allow for that.
#[derive(Debug)]
pub struct ViewMut<'a, T> {
    pub(crate) region: Region<'a>,
    element: PhantomData<&'a mut T>,
}

/// The methods that both kinds of view have.
macro_rules! view_methods {
    ($view:ident, $may:literal, $others:literal) => {
        impl<'a, T: Element> $view<'a, T> {
            pub(super) fn new(region: Region<'a>) -> Self {
                Self { region, element: PhantomData }
            }

            /// A view of another library's memory, from its device address (a `CUdeviceptr`), its shape, and
            /// its strides in elements.
            ///
            /// # Safety
            #[doc = concat!("The device of every stream that the view is used on may ", $may, " all its elements.")]
            /// The library neither orders this memory nor keeps it alive. So from each call that takes the view
            /// until that call's work has run, which is after the borrow ends, the memory stays allocated, and
            #[doc = concat!("work that ", $others, " it is ordered before or after the call's.")]
            ///
            /// # Errors
            /// If the address is null or not aligned for `T`, or the strides do not match the shape.
            pub unsafe fn from_raw(address: u64, shape: &[usize], strides: &[usize]) -> Result<Self> {
                Region::raw(address, Layout::strided(shape, strides)?, T::DTYPE).map(Self::new)
            }

            /// A contiguous view with no memory behind it, for asking an operation for its
            /// [`Plan`](crate::Plan) before anything is allocated. Running on one is an error.
            pub fn placeholder(shape: &[usize]) -> Result<Self> {
                Ok(Self::new(Region::placeholder(Layout::contiguous(shape)?, T::DTYPE)))
            }

            /// The size of each dimension, outermost first.
            pub fn shape(&self) -> &[usize] {
                self.region.shape()
            }

            /// The elements between neighbours along each dimension.
            pub fn strides(&self) -> &[usize] {
                self.region.layout.strides()
            }

            /// The number of elements.
            pub fn len(&self) -> usize {
                self.region.layout.len()
            }

            /// Whether there are no elements.
            pub fn is_empty(&self) -> bool {
                self.region.is_empty()
            }

            /// The device address of the first element. A buffer does not know of work that reaches it this way.
            pub fn address(&self) -> u64 {
                self.region.address
            }

            /// Keeps `range` of dimension `dim`.
            pub fn slice(self, dim: usize, range: impl RangeBounds<usize>) -> Result<Self> {
                Ok(Self::new(self.region.subregion(self.region.layout.slice(dim, range)?)))
            }

            /// Keeps one `index` of dimension `dim`, and drops that dimension.
            pub fn index(self, dim: usize, index: usize) -> Result<Self> {
                Ok(Self::new(self.region.subregion(self.region.layout.index(dim, index)?)))
            }

            /// Reorders the dimensions: dimension `i` of the result is dimension `order[i]` of this view. So
            /// `[0, 2, 1, 3]` makes a heads-first tensor into the `[B, S, H, D]` that attention takes.
            pub fn permute(self, order: &[usize]) -> Result<Self> {
                Ok(Self::new(self.region.subregion((0, self.region.layout.permute(order)?))))
            }

            /// The same elements in the same order, under another shape.
            ///
            /// # Errors
            /// If the count of elements differs, or the strides would need a copy.
            pub fn reshape(self, shape: &[usize]) -> Result<Self> {
                Ok(Self::new(self.region.subregion((0, self.region.layout.reshape(shape)?))))
            }

            /// Any layout inside this view, starting `offset` elements in. A stride of 0 repeats an input.
            ///
            /// # Errors
            /// If this view is not contiguous, or the result would reach outside it.
            pub fn strided(self, offset: usize, shape: &[usize], strides: &[usize]) -> Result<Self> {
                strided(&self.region, offset, Layout::strided(shape, strides)?).map(Self::new)
            }

            /// The same bytes as elements of type `U`. No value is converted.
            ///
            /// Between types of one size, as from `u32` indices to the `i32` that a method takes, the shape and
            /// the strides stay as they are. Otherwise the last dimension grows or shrinks, which cuts typed
            /// tensors from an arena of bytes: see [`ViewMut::split_at`].
            ///
            /// # Errors
            /// If the sizes differ, unless the last stride is 1 and the address, the last size and the other
            /// strides all come to whole elements of `U`.
            pub fn cast<U: Element>(self) -> Result<$view<'a, U>> {
                self.region.cast(U::DTYPE).map($view::new)
            }
        }
    };
}

view_methods!(View, "read", "writes");
view_methods!(ViewMut, "read and write", "reads or writes");

fn strided<'a>(region: &Region<'a>, offset: usize, layout: Layout) -> Result<Region<'a>> {
    if !region.layout.is_contiguous() {
        return Err(region.input("self").bad_strides("`strided` needs a contiguous view"));
    }
    let (end, len) = (offset.saturating_add(layout.span()), region.layout.len());
    if end > len {
        let found = format!("is {:?} from offset {offset}, which reaches {end} elements", layout.strides());
        return Err(ArgumentKind::Layout.error("strides", found, format!("the view has {len}")));
    }
    Ok(region.subregion((offset, layout)))
}

impl<T: Element> ViewMut<'_, T> {
    /// Lends this view to a call, and keeps it for afterwards.
    pub fn reborrow(&mut self) -> ViewMut<'_, T> {
        ViewMut::new(self.region)
    }

    /// The same elements, for reading.
    pub fn as_view(&self) -> View<'_, T> {
        View::new(self.region)
    }

    /// Cuts dimension `dim` in two: the indices below `mid`, and the rest. The two views share no memory, so
    /// they may be arguments of one call, or be used on different streams and threads.
    ///
    /// ```
    /// use ferrofuse::{Buffer, Device, SimulatorOptions, bf16};
    ///
    /// let stream = Device::simulator(SimulatorOptions::new()).stream()?;
    /// let mut arena = Buffer::<u8>::zeros(&stream, &[1024])?;
    /// let (first, rest) = arena.view_mut().split_at(0, 256)?;
    /// let mut hidden = first.cast::<bf16>()?.reshape(&[2, 64])?;
    /// let mut logits = rest.cast::<f32>()?.reshape(&[2, 96])?;
    /// hidden.fill(&stream, bf16::ONE)?;
    /// logits.fill(&stream, 0.5)?;
    /// # Ok::<(), ferrofuse::Error>(())
    /// ```
    ///
    /// # Errors
    /// If `mid` is beyond the dimension's size, or the view's own elements may share memory.
    pub fn split_at(self, dim: usize, mid: usize) -> Result<(Self, Self)> {
        let Self { region, .. } = self;
        Arguments::of(&[region.output("self")]).check_overlap()?;
        let size = region.layout.size_of(dim)?;
        if mid > size {
            return Err(ArgumentKind::Shape.error(
                "mid",
                format!("is {mid}"),
                format!("dimension {dim} has size {size}"),
            ));
        }
        let (first, second) = (region.layout.slice(dim, ..mid)?, region.layout.slice(dim, mid..)?);
        if let Some(memory) = region.allocation() {
            memory.note_split();
        }
        Ok((Self::new(region.subregion(first)), Self::new(region.subregion(second))))
    }
}

impl<'a, T: Element> From<&'a Buffer<T>> for View<'a, T> {
    fn from(buffer: &'a Buffer<T>) -> Self {
        buffer.view()
    }
}

impl<'a, T: Element> From<&'a mut Buffer<T>> for ViewMut<'a, T> {
    fn from(buffer: &'a mut Buffer<T>) -> Self {
        buffer.view_mut()
    }
}
