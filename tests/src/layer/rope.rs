//! Cases for rotary position embedding.

use anyhow::Result;
use ferrofuse::{DType, Plan, Rope, RopeTable, Stream, View, reference};

use super::{good_and_bad, rows_of};
use crate::{
    Action, Case, HALF_TYPES, HalfTensor, Halves, Layout, Outcome, Random, Tensor, act, passes, same, set,
    typed,
};

/// The shape of a RoPE table, and the columns that it rotates.
#[derive(Clone, Copy, Debug)]
pub struct Table {
    pub rows: usize,
    pub pairs: usize,
    pub start: usize,
    pub interleaved: bool,
}

/// A table's values, and each token's position in it.
#[derive(Clone)]
pub struct Angles {
    pub cos: Vec<f32>,
    pub sin: Vec<f32>,
    pub positions: Vec<i32>,
}

/// The same on the device.
pub struct AngleTensors {
    tables: [Tensor<f32>; 2],
    positions: Tensor<i32>,
}

impl Table {
    /// Llama's: the whole head, in halves.
    pub fn new(head_dim: usize) -> Self {
        Self { rows: 50, pairs: head_dim / 2, start: 0, interleaved: false }
    }

    pub fn draw(head_dim: usize, random: &mut Random) -> Self {
        let pairs = if random.one_in(2) { head_dim / 2 } else { random.size(head_dim / 2) };
        let start = if random.one_in(2) { 0 } else { random.range(0..=head_dim - 2 * pairs) };
        Self { rows: random.size(70), pairs, start, interleaved: random.one_in(3) }
    }

    /// Unrelated cosines and sines, as a scaled table's may be. The positions include the last row.
    pub fn values(self, tokens: usize, random: &mut Random) -> Angles {
        let [cos, sin] = [(); 2].map(|()| random.normals(self.rows * self.pairs));
        let position =
            |token| if token == 0 { self.rows - 1 } else { random.range(0..=self.rows - 1) } as i32;
        Angles { cos, sin, positions: (0..tokens).map(position).collect() }
    }

    pub fn tensors(self, tokens: usize, layout: Layout, random: &mut Random) -> AngleTensors {
        let of_tables = if layout == Layout::Strided && random.one_in(2) { layout } else { layout.loose() };
        AngleTensors {
            tables: [(); 2].map(|()| Tensor::input(&[self.rows, self.pairs], of_tables, random)),
            positions: Tensor::input(&[tokens], layout.loose(), random),
        }
    }

    pub fn on_device(self, tensors: &AngleTensors) -> Result<(RopeTable<'_>, View<'_, i32>)> {
        let table = RopeTable::new(tensors.tables[0].view()?, tensors.tables[1].view()?);
        Ok((table.interleaved(self.interleaved).start(self.start), tensors.positions.view()?))
    }

    pub fn on_host(self, angles: &Angles) -> reference::RopeTable<'_> {
        let table = reference::RopeTable::new(&angles.cos, &angles.sin, [self.rows, self.pairs]);
        table.interleaved(self.interleaved).start(self.start)
    }
}

impl AngleTensors {
    pub fn write(&mut self, stream: &Stream, angles: &Angles) -> Outcome {
        self.tables[0].write(stream, &angles.cos)?;
        self.tables[1].write(stream, &angles.sin)?;
        self.positions.write(stream, &angles.positions)
    }
}

/// One rotation in place.
#[derive(Clone, Debug)]
pub struct RopeCase {
    pub seed: u64,
    pub dtype: DType,
    /// `[T, H, D]`.
    pub shape: [usize; 3],
    pub table: Table,
    pub layout: Layout,
}

/// A `[T, H, D]` that is large enough at times for threads to take several heads each.
pub(super) fn draw_heads(random: &mut Random) -> [usize; 3] {
    [random.size(70), random.range(1..=11), random.maybe(2, &[64, 128]).unwrap_or(8 * random.range(1..=32))]
}

impl RopeCase {
    pub fn new(dtype: DType, shape: [usize; 3]) -> Self {
        Self { seed: 0, dtype, shape, table: Table::new(shape[2]), layout: Layout::Dense }
    }

    pub fn draw(seed: u64) -> Self {
        let random = &mut Random::new(seed);
        let shape = draw_heads(random);
        let (table, layout) = (Table::draw(shape[2], random), random.pick(&[Layout::Dense, Layout::Strided]));
        Self { seed, dtype: random.pick(&HALF_TYPES), shape, table, layout }
    }
}

impl Case for RopeCase {
    type Inputs = (Vec<f32>, Angles);
    type Tensors = (HalfTensor, AngleTensors);
    type Outputs = Halves;

    fn seed(&self) -> u64 {
        self.seed
    }

    fn inputs(&self) -> Self::Inputs {
        let random = &mut Random::new(self.seed);
        (random.normals(self.shape.iter().product()), self.table.values(self.shape[0], random))
    }

    fn tensors(&self) -> Self::Tensors {
        let random = &mut Random::new(self.seed);
        let x = HalfTensor::output(self.dtype, &self.shape, self.layout, random);
        (x, self.table.tensors(self.shape[0], self.layout, random))
    }

    fn upload(&self, stream: &Stream, inputs: &Self::Inputs, tensors: &mut Self::Tensors) -> Outcome {
        tensors.0.write(stream, &inputs.0).and(tensors.1.write(stream, &inputs.1))
    }

    fn call(&self, (x, angles): &mut Self::Tensors, action: Action<'_>) -> Result<Plan> {
        let (table, positions) = self.table.on_device(angles)?;
        let mut call = typed!(x, x => Rope::new(x.view_mut()?, table, positions));
        set!(call.status(action.status()));
        act!(call, action)
    }

    fn download(&self, stream: &Stream, tensors: &Self::Tensors) -> Result<Halves> {
        tensors.0.read(stream)
    }

    fn verify(&self, (x, angles): &Self::Inputs, after: &Halves) -> Outcome {
        let (before, [_, heads, head_dim]) = (Halves::new(self.dtype, x), self.shape);
        let (good, bad) = good_and_bad(&angles.positions, self.table.rows);
        let rows = |tensor: &Halves, tokens: &[usize]| rows_of(tensor, heads * head_dim, tokens);
        same("tokens with a bad position", &rows(after, &bad).bits, &rows(&before, &bad).bits)?;
        let positions: Vec<i32> = good.iter().map(|&token| angles.positions[token]).collect();
        let (shape, table) = ([good.len(), heads, head_dim], self.table.on_host(angles));
        let expected = reference::rope(rows(&before, &good).values(), shape, table, &positions)?;
        passes("x", &expected.compare(rows(after, &good).values())?)
    }

    fn same_bits(left: &Halves, right: &Halves) -> Outcome {
        same("x", &left.bits, &right.bits)
    }
}
