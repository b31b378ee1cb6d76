//! Where a job is planned or run. It turns the job's inputs into views, and keeps a list of them.

use std::any::Any;
use std::cell::{Cell, RefCell};

use ferrofuse::{Buffer, Device, Element, Operand, Repacked, Status, Stream, View, ViewMut};
use typed_arena::Arena;

use super::input::Readable;
use super::{Elements, Input};
use crate::failure::{Result, refuse};

pub struct Target<'a> {
    pub(super) device: &'a Device,
    /// Without one, the job is only checked and planned, which needs the inputs' shapes and not their elements.
    stream: Option<&'a Stream>,
    buffers: Arena<Box<dyn Any>>,
    uses: RefCell<Vec<Use>>,
    repacked_bytes: Cell<f64>,
}

/// An input that a job asked for, as some type.
pub struct Use {
    pub input: Input,
    /// Whether it holds lengths, offsets or page ids.
    pub is_indices: bool,
    /// The memory that it takes, and what more it takes while it is being read.
    pub bytes: [f64; 2],
    read: fn(&Input) -> Result<()>,
}

impl Use {
    pub fn read(&self) -> Result<()> {
        (self.read)(&self.input)
    }
}

impl<'a> Target<'a> {
    pub fn plan(device: &'a Device) -> Self {
        Self {
            device,
            stream: None,
            buffers: Arena::new(),
            uses: RefCell::default(),
            repacked_bytes: Cell::default(),
        }
    }

    pub fn run(stream: &'a Stream) -> Self {
        Self { stream: Some(stream), ..Self::plan(stream.device()) }
    }

    /// The device memory that the job's repacked weights take.
    pub fn repacked_bytes(&self) -> f64 {
        self.repacked_bytes.get()
    }

    /// Every input that the job has asked for.
    pub fn into_uses(self) -> Vec<Use> {
        self.uses.into_inner()
    }

    fn list<T: Readable>(&self, input: &Input) -> Result<()> {
        if !T::SOURCES.contains(&input.dtype) {
            refuse!("{input} {}", T::RULE);
        }
        let (is_indices, bytes) = (T::DTYPE == i32::DTYPE, input.bytes::<T>());
        self.uses.borrow_mut().push(Use { input: input.clone(), is_indices, bytes, read: Input::read::<T> });
        input.row_factors.iter().try_for_each(|factors| self.list::<f32>(factors))
    }

    fn keep<T: Any>(&self, memory: T) -> &mut T {
        self.buffers.alloc(Box::new(memory)).downcast_mut().expect("it was stored as this type")
    }

    pub(super) fn view<T: Readable>(&self, input: &Input) -> Result<View<'_, T>> {
        self.list::<T>(input)?;
        Ok(match self.stream {
            Some(stream) => self.keep(Buffer::from_slice(stream, input.elements(), &input.shape)?).view(),
            None => View::placeholder(&input.shape)?,
        })
    }

    pub(super) fn optional<T: Readable>(&self, input: &Option<Input>) -> Result<Option<View<'_, T>>> {
        input.as_ref().map(|input| self.view(input)).transpose()
    }

    pub(super) fn repacked(&self, weights: Operand<'_>) -> Result<Operand<'_>> {
        let repacked = self
            .stream
            .map_or_else(|| Repacked::placeholder(weights), |stream| Repacked::new(stream, weights))?;
        self.repacked_bytes.update(|bytes| bytes + repacked.bytes() as f64);
        Ok(Operand::from(&*self.keep(repacked)))
    }

    /// Room for a result. Rows that the operation leaves alone stay zero.
    pub(super) fn zeros<T: Element>(&self, shape: &[usize]) -> Result<ViewMut<'_, T>> {
        Ok(match self.stream {
            Some(stream) => self.keep(Buffer::zeros(stream, shape)?).view_mut(),
            None => ViewMut::placeholder(shape)?,
        })
    }

    /// Unless this target only plans, queues the work and waits for the kernels' report on its indices.
    pub(super) fn launch(&self, queue: impl FnOnce(&Stream, &Status) -> ferrofuse::Result<()>) -> Result<()> {
        let Some(stream) = self.stream else { return Ok(()) };
        let mut status = Status::new(stream)?;
        queue(stream, &status)?;
        Ok(status.check(stream)?)
    }

    pub(super) fn fetch<T: Element>(&self, result: &ViewMut<'_, T>) -> Result<Elements>
    where
        Vec<T>: Into<Elements>,
    {
        Ok(self.stream.map_or(Ok(Vec::new()), |stream| result.as_view().to_vec(stream))?.into())
    }
}
