//! Rotary position embedding and the append to a KV cache. Both are one kernel with steps switched off, and
//! the QKV projection uses all of it.

mod append;
mod check;
mod problem;
mod table;

pub use append::CacheAppend;
pub(crate) use check::{Caches, check_heads};
pub(crate) use problem::{Destination, Plan, Problem, Section};
pub use table::RopeTable;
pub(crate) use table::Rotation;

use crate::ops::operation::{Call, operation_methods};
use crate::runtime::memory::{Arguments, Region};
use crate::{Device, Float16, Index, Result, Status, View, ViewMut};

/// Rotary position embedding, in place: each pair `(a, b)` of a head becomes `(a cos - b sin, b cos + a sin)`,
/// in `f32`, rounded once.
///
/// `x` is `[T, H, D]` and follows attention's rules: D is a multiple of 8 up to 256, and every head starts at a
/// multiple of 16 bytes. Token `t` uses row `positions[t]` of the [`RopeTable`]. A token whose position is not in
/// the table is left as it is, and reported as [`Fault::Position`](crate::Fault::Position).
///
/// ```
/// use ferrofuse::{Buffer, Device, Rope, RopeTable, SimulatorOptions, f16};
///
/// let stream = Device::simulator(SimulatorOptions::new()).stream()?;
/// // One position, which turns all four pairs by a right angle.
/// let cos = Buffer::from_slice(&stream, &[0.0; 4], &[1, 4])?;
/// let sin = Buffer::from_slice(&stream, &[1.0; 4], &[1, 4])?;
/// let positions = Buffer::from_slice(&stream, &[0], &[1])?;
/// let mut x = Buffer::from_slice(&stream, &[1., 2., 3., 4., 5., 6., 7., 8.].map(f16::from_f32), &[1, 1, 8])?;
///
/// Rope::new(&mut x, RopeTable::new(&cos, &sin), &positions).run(&stream)?;
/// assert_eq!(x.to_vec(&stream)?, [-5., -6., -7., -8., 1., 2., 3., 4.].map(f16::from_f32));
/// # Ok::<(), ferrofuse::Error>(())
/// ```
#[derive(Debug)]
#[must_use = "an operation does nothing until it is run"]
pub struct Rope<'a> {
    x: Region<'a>,
    rotation: Rotation<'a>,
    status: Option<Region<'a>>,
}

impl<'a> Rope<'a> {
    /// Describes the call. `positions` is a contiguous `[T]` that stays on the device. No workspace is needed.
    pub fn new<T: Float16, I: Index>(
        x: impl Into<ViewMut<'a, T>>,
        table: RopeTable<'a>,
        positions: impl Into<View<'a, I>>,
    ) -> Self {
        let rotation = Rotation { table, positions: positions.into().region };
        Self { x: x.into().region, rotation, status: None }
    }

    /// Reports bad positions in `status`.
    pub fn status(mut self, status: &'a Status) -> Self {
        self.status = Some(status.region());
        self
    }

    /// Loads the kernel, so that no later call waits for the driver's compiler.
    pub fn warm_up(device: &Device) -> Result<()> {
        device.load_all(&[Problem::kernel(&device.facts).untyped()])
    }
}

operation_methods!(Rope);

impl Call for Rope<'_> {
    type Problem = Problem;

    fn arguments(&self) -> Arguments<'_> {
        let mut all = Arguments::of(&self.rotation.arguments());
        all.add(&[Some(self.x.output("x")), self.status.as_ref().map(|status| status.input("status"))]);
        all
    }

    fn check(&self) -> Result<Option<Problem>> {
        let x = self.x.output("x");
        let (rows, extent) = check_heads(x)?;
        let in_place = Section::copy(rows, extent.rows, Destination::Rows(rows));
        let problem = Problem {
            dtype: x.dtype,
            tokens: extent.matrices,
            head_dim: extent.columns,
            v_head_dim: extent.columns,
            sections: [Some(Section { rotates: true, ..in_place }), None, None],
            angles: Some(self.rotation.check(extent)?),
            slots: None,
            status: self.status.map(|status| status.address),
        };
        Ok((!x.is_empty()).then_some(problem))
    }
}
