//! A job's tensor argument. Its shape is known at once, and its elements once it has been read.

use std::any::Any;
use std::ffi::OsStr;
use std::fmt;
use std::sync::{Arc, OnceLock};

use clap::builder::{TypedValueParser, ValueParserFactory};
use clap::error::ErrorKind;
use ferrofuse::{Element, bf16, f16};
use ferrofuse_model::checkpoint::transpose;
use safetensors::Dtype;

use super::{Half, Tensor, swap_heads};
use crate::failure::{Result, refuse};
use crate::files::{Found, Role, Stored, locate};
use crate::text::say;

/// Clones share their elements.
#[derive(Clone)]
pub struct Input {
    /// What led to it, for messages: usually a flag.
    pub label: String,
    /// The shape in which the library gets it.
    pub shape: Vec<usize>,
    pub dtype: Dtype,
    /// Where it lies, unless it was made in memory.
    pub found: Option<Found>,
    /// How its companions are judged, if it can have any.
    pub role: Option<Role>,
    order: Order,
    /// Copies of one `[K]` tensor, by which each row is multiplied as it is read.
    pub(super) row_factors: Vec<Input>,
    elements: Arc<OnceLock<Box<dyn Any + Send + Sync>>>,
}

/// The order in which the file holds an input's dimensions.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Order {
    AsUsed,
    /// Heads before tokens.
    HeadsFirst,
    /// The last two dimensions are swapped.
    Transposed,
}

/// A type as which an input can be used.
pub trait Readable: Element {
    const STORED: Dtype;
    /// The types that convert to it.
    const SOURCES: &[Dtype];
    /// What a tensor of any other type is told.
    const RULE: &str;

    fn read(input: &Input, stored: &Stored) -> Result<Vec<Self>>;
}

const FLOATS: &[Dtype] = &[Dtype::F16, Dtype::BF16, Dtype::F32, Dtype::F64];
const HALF_RULE: &str = "has a type that this operation does not take; it takes F16, BF16 and F32";

macro_rules! readable {
    ($($type:ty: $stored:ident, $sources:expr, $rule:expr, $read:expr;)*) => {$(
        impl Readable for $type {
            const STORED: Dtype = Dtype::$stored;
            const SOURCES: &[Dtype] = $sources;
            const RULE: &str = $rule;

            fn read(input: &Input, stored: &Stored) -> Result<Vec<Self>> {
                let read: fn(&Input, &Stored) -> Result<Vec<Self>> = $read;
                read(input, stored)
            }
        }
    )*};
}
readable! {
    f16: F16, FLOATS, HALF_RULE, read_halves;
    bf16: BF16, FLOATS, HALF_RULE, read_halves;
    f32: F32, FLOATS, "must be F16, BF16 or F32", |_, stored| Ok(stored.floats()?);
    i32: I32, &[Dtype::I32, Dtype::U32, Dtype::I64], "must be I32 or I64", |_, stored| Ok(stored.indices()?);
    // Packed words, which are not indices.
    u32: I32, &[Dtype::I32], "must be I32", |_, stored| Ok(stored.read()?);
    u8: U8, &[Dtype::F8_E8M0, Dtype::U8, Dtype::F8_E4M3], "must be F8_E4M3 or U8", |_, stored| Ok(stored.read()?);
}

fn read_halves<T: Half>(input: &Input, stored: &Stored) -> Result<Vec<T>> {
    if stored.dtype == T::STORED && input.row_factors.is_empty() {
        return Ok(stored.read()?);
    }
    let (floats, factors) = (stored.floats()?, input.read_row_factors()?);
    let mut halves = Vec::with_capacity(floats.len());
    for (&value, &factor) in floats.iter().zip(factors.iter().cycle()) {
        let half = T::round(value * factor);
        if value.is_finite() && factor.is_finite() && !half.into().is_finite() {
            let times =
                input.row_factors.first().map_or(String::new(), |it| format!(" times {factor:e} from {it}"));
            refuse!("{stored} holds {value:e}{times}, which is too large for {}; see --dtype", T::DTYPE);
        }
        halves.push(half);
    }
    match input.row_factors.first() {
        Some(factors) => say!("note: {stored} is multiplied by {factors}, and rounded to {}", T::DTYPE),
        None => say!("note: {stored} is rounded to {}; see --dtype", T::DTYPE),
    }
    Ok(halves)
}

impl Input {
    pub(super) fn new(label: &str, found: Found) -> Self {
        let (shape, dtype) = (found.stored.shape.clone(), found.stored.dtype);
        Self { label: label.to_owned(), shape, dtype, found: Some(found), ..Self::default() }
    }

    /// Takes the file's `[.., H, S, D]` as `[.., S, H, D]`.
    pub(super) fn take_heads_first(&mut self) {
        (self.shape, self.order) = (swap_heads::<u8>(&self.shape, &[]).shape, Order::HeadsFirst);
    }

    /// Takes the file's `[.., K, N]` as `[.., N, K]`.
    pub(super) fn take_transposed(&mut self) {
        if let [.., rows, columns] = &mut self.shape[..] {
            std::mem::swap(rows, columns);
            self.order = Order::Transposed;
        }
    }

    pub(super) fn is_transposed(&self) -> bool {
        self.order == Order::Transposed
    }

    /// The size of the dimension that is `index` from the last. Missing ones count as 1.
    pub fn back(&self, index: usize) -> usize {
        self.shape.iter().rev().nth(index).copied().unwrap_or(1)
    }

    /// The product of all but the last `dimensions` sizes.
    pub fn leading(&self, dimensions: usize) -> usize {
        self.shape.iter().rev().skip(dimensions).product()
    }

    /// The elements, or none if it has not been read.
    pub(super) fn elements<T: Readable>(&self) -> &[T] {
        self.elements.get().map_or(&[], |any| any.downcast_ref::<Vec<T>>().expect("an input has one type"))
    }

    /// The memory that it takes as `T`, and what more it takes while it is being read.
    pub(super) fn bytes<T: Readable>(&self) -> [f64; 2] {
        // A 16-bit tensor that is rounded or scaled passes through f32, and any that is rearranged through a copy.
        let is_rounded = size_of::<T>() == 2 && (self.dtype != T::STORED || !self.row_factors.is_empty());
        let copied = if self.order == Order::AsUsed { 0 } else { size_of::<T>() };
        let passing = if is_rounded { size_of::<f32>() } else { copied };
        [size_of::<T>(), passing].map(|size| size as f64 * self.leading(0) as f64)
    }

    /// Reads the elements as `T`, unless that has been done.
    pub(super) fn read<T: Readable>(&self) -> Result<()> {
        if let (Some(Found { stored, .. }), None) = (&self.found, self.elements.get()) {
            let mut elements = T::read(self, stored)?;
            match self.order {
                Order::AsUsed => {}
                Order::HeadsFirst => elements = swap_heads(&stored.shape, &elements).data,
                Order::Transposed => {
                    let stored @ [k, n] = [self.back(0), self.back(1)];
                    for matrix in elements.chunks_mut((k * n).max(1)) {
                        matrix.copy_from_slice(&transpose(matrix, stored));
                    }
                }
            }
            self.elements.get_or_init(|| Box::new(elements));
        }
        Ok(())
    }

    fn read_row_factors(&self) -> Result<&[f32]> {
        self.row_factors.iter().try_for_each(Self::read::<f32>)?;
        let Some((first, others)) = self.row_factors.split_first() else { return Ok(&[1.0]) };
        if let Some(other) = others.iter().find(|other| other.elements::<f32>() != first.elements::<f32>()) {
            refuse!("{first} and {other} differ, and gate and up share one A, so both cannot be applied");
        }
        Ok(first.elements())
    }
}

/// An empty stand-in, which lets a job be written with `..Default::default()`.
impl Default for Input {
    fn default() -> Self {
        Self {
            label: String::new(),
            shape: vec![0],
            dtype: Dtype::F32,
            found: None,
            role: None,
            order: Order::AsUsed,
            row_factors: Vec::new(),
            elements: Arc::default(),
        }
    }
}

impl<T: Readable> From<Tensor<T>> for Input {
    fn from(Tensor { shape, data }: Tensor<T>) -> Self {
        let elements = Arc::new(OnceLock::from(Box::new(data) as Box<dyn Any + Send + Sync>));
        Self { shape, dtype: T::STORED, elements, ..Self::default() }
    }
}

impl fmt::Display for Input {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.found {
            Some(found) => found.stored.fmt(f),
            None => write!(f, "a tensor ({} {:?})", self.dtype, self.shape),
        }
    }
}

/// Finds a TENSOR argument in its file's header, as clap parses the flag.
#[derive(Clone)]
pub struct Locator;

impl TypedValueParser for Locator {
    type Value = Input;

    fn parse_ref(
        &self,
        _: &clap::Command,
        flag: Option<&clap::Arg>,
        argument: &OsStr,
    ) -> std::result::Result<Input, clap::Error> {
        let label = format!("--{}", flag.and_then(clap::Arg::get_long).unwrap_or_default());
        let found = locate(argument).map_err(|why| clap::Error::raw(ErrorKind::Io, format!("{why}\n")))?;
        Ok(Input::new(&label, found))
    }
}

impl ValueParserFactory for Input {
    type Parser = Locator;

    fn value_parser() -> Locator {
        Locator
    }
}
