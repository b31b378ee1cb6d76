//! The step of a batch's positions, key lengths and slots to the next token: the public call and its checks.

mod problem;

use problem::{Paging, Problem};

use crate::ops::operation::{Call, operation_methods};
use crate::runtime::memory::{Argument, Arguments, Region};
use crate::{ArgumentKind, Device, Index, Result, Status, View, ViewMut};

/// Moves every sequence of a batch on by one token, on the device, so that a decode graph can be replayed with no
/// upload.
///
/// | Tensor, a contiguous `[B]` | Becomes |
/// |---|---|
/// | `positions` | `p = position + 1`. A position of -1 starts a sequence |
/// | [`kv_lens`](Self::kv_lens) | `p + 1`, which counts the new token |
/// | [`slots`](Self::slots) | `page_table[b][p / page_size] * page_size + p % page_size` |
///
/// A sequence whose slot is -1 is padding, and is left as it is. So is one whose new position is negative or beyond
/// its row of the page table, which is reported as [`Fault::Position`](crate::Fault::Position), and one whose page
/// gives no slot from 0 to 2^31 - 1, reported as [`Fault::PageId`](crate::Fault::PageId). Call it at the start of a
/// step: at the end of the last step, the next position may have no page.
///
/// ```
/// use ferrofuse::{Advance, Buffer, Device, SimulatorOptions};
///
/// let stream = Device::simulator(SimulatorOptions::new()).stream()?;
/// let page_table = Buffer::from_slice(&stream, &[7, 3], &[1, 2])?;
/// let mut positions = Buffer::from_slice(&stream, &[15], &[1])?; // the last place of the first page
/// let (mut kv_lens, mut slots) = (Buffer::<i32>::zeros(&stream, &[1])?, Buffer::<i32>::zeros(&stream, &[1])?);
///
/// Advance::new(&mut positions).kv_lens(&mut kv_lens).slots(&mut slots, &page_table, 16).run(&stream)?;
/// assert_eq!((positions.to_vec(&stream)?, kv_lens.to_vec(&stream)?), (vec![16], vec![17]));
/// assert_eq!(slots.to_vec(&stream)?, [3 * 16]);
/// # Ok::<(), ferrofuse::Error>(())
/// ```
#[derive(Debug)]
#[must_use = "an operation does nothing until it is run"]
pub struct Advance<'a> {
    positions: Region<'a>,
    kv_lens: Option<Region<'a>>,
    slots: Option<Slots<'a>>,
    status: Option<Region<'a>>,
}

#[derive(Debug)]
struct Slots<'a> {
    slots: Region<'a>,
    page_table: Region<'a>,
    page_size: usize,
}

impl<'a> Advance<'a> {
    /// Describes the call. No workspace is needed.
    pub fn new<I: Index>(positions: impl Into<ViewMut<'a, I>>) -> Self {
        Self { positions: positions.into().region, kv_lens: None, slots: None, status: None }
    }

    /// Also writes the key lengths that [attention](crate::Attention::kv_lens) takes.
    pub fn kv_lens<I: Index>(mut self, kv_lens: impl Into<ViewMut<'a, I>>) -> Self {
        self.kv_lens = Some(kv_lens.into().region);
        self
    }

    /// Also writes the new tokens' slots, as [`CacheAppend`](crate::CacheAppend) takes them. `page_table` is
    /// `[B, pages]`, with a last stride of 1.
    ///
    /// A dense `[B, S, Hkv, D]` cache has the table `[[0], [1], ..]` and a page size of S.
    pub fn slots<I: Index, J: Index>(
        mut self,
        slots: impl Into<ViewMut<'a, I>>,
        page_table: impl Into<View<'a, J>>,
        page_size: usize,
    ) -> Self {
        self.slots =
            Some(Slots { slots: slots.into().region, page_table: page_table.into().region, page_size });
        self
    }

    /// Reports bad positions and page ids in `status`.
    pub fn status(mut self, status: &'a Status) -> Self {
        self.status = Some(status.region());
        self
    }

    /// Loads the kernel, so that no later call waits for the driver's compiler.
    pub fn warm_up(device: &Device) -> Result<()> {
        device.load_all(&[Problem::kernel(&device.facts).untyped()])
    }
}

operation_methods!(Advance);

impl Slots<'_> {
    fn arguments(&self) -> [Argument<'_>; 2] {
        [self.slots.output("slots"), self.page_table.input("page_table")]
    }

    fn check(&self, batch: usize) -> Result<Paging> {
        let [slots, table] = self.arguments();
        if !matches!(*table.shape(), [rows, _] if rows == batch) {
            return Err(table.bad_shape(format!("it must be [{batch}, pages], with a row for each sequence")));
        }
        if !(1..=i32::MAX as usize).contains(&self.page_size) {
            let rule = "it must be from 1 to 2^31 - 1";
            return Err(ArgumentKind::Value.error("page_size", format!("is {}", self.page_size), rule));
        }
        let (rows, extent) = table.matrices()?;
        Ok(Paging {
            slots: slots.vector(batch, "as `positions`")?,
            table: rows,
            pages: extent.columns,
            page_size: self.page_size as u32,
        })
    }
}

impl Call for Advance<'_> {
    type Problem = Problem;

    fn arguments(&self) -> Arguments<'_> {
        let mut all = Arguments::of(&[self.positions.output("positions")]);
        all.add(&[
            self.kv_lens.as_ref().map(|kv_lens| kv_lens.output("kv_lens")),
            self.status.as_ref().map(|status| status.input("status")),
        ]);
        self.slots.iter().for_each(|slots| all.add(&slots.arguments().map(Some)));
        all
    }

    fn check(&self) -> Result<Option<Problem>> {
        let positions = self.positions.output("positions");
        let &[batch] = positions.shape() else { return Err(positions.bad_shape("it must be [B]")) };
        let kv_lens = self.kv_lens.as_ref().map(|kv_lens| kv_lens.output("kv_lens"));
        let problem = Problem {
            batch: positions.count(batch)?,
            positions: positions.vector(batch, "B")?,
            kv_lens: kv_lens.map(|kv_lens| kv_lens.vector(batch, "as `positions`")).transpose()?,
            paging: self.slots.as_ref().map(|slots| slots.check(batch)).transpose()?,
            status: self.status.map(|status| status.address),
        };
        Ok((batch > 0).then_some(problem))
    }
}
