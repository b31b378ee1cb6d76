//! Cases for the step to the next token.

use anyhow::Result;
use ferrofuse::{Advance, Plan, Stream, reference};

use crate::{Action, Case, Layout, Outcome, Random, Tensor, act, same, set};

/// One step of a batch.
#[derive(Clone, Debug)]
pub struct AdvanceCase {
    pub seed: u64,
    pub batch: usize,
    /// Those of each sequence.
    pub pages: usize,
    pub page_size: usize,
    pub kv_lens: bool,
    pub slots: bool,
    pub layout: Layout,
}

/// The positions, the key lengths and the slots.
pub type Sequences = [Vec<i32>; 3];

impl AdvanceCase {
    pub fn new(batch: usize) -> Self {
        Self { seed: 0, batch, pages: 3, page_size: 16, kv_lens: true, slots: true, layout: Layout::Dense }
    }

    pub fn draw(seed: u64) -> Self {
        let mut random = Random::new(seed);
        Self {
            seed,
            batch: random.size(600),
            pages: random.size(9),
            page_size: random.pick(&[1, 3, 16, 256]),
            kv_lens: !random.one_in(4),
            slots: !random.one_in(4),
            layout: random.pick(&[Layout::Dense, Layout::Unaligned]),
        }
    }
}

impl Case for AdvanceCase {
    /// The sequences, and their page table.
    type Inputs = (Sequences, Vec<i32>);
    type Tensors = ([Tensor<i32>; 3], Tensor<i32>);
    type Outputs = Sequences;

    fn seed(&self) -> u64 {
        self.seed
    }

    /// Some sequences are empty, some are about to take their last slot, and some after the first are padding.
    fn inputs(&self) -> Self::Inputs {
        let (mut random, last) = (Random::new(self.seed), self.pages * self.page_size - 1);
        let next = |_| random.maybe(3, &[0, last]).unwrap_or(random.range(0..=last));
        let positions = (0..self.batch).map(next).map(|next| next as i32 - 1).collect();
        let slots = (0..self.batch).map(|row| if row > 0 && random.one_in(6) { -1 } else { 5 }).collect();
        let table = (0..self.batch * self.pages).map(|_| random.range(0..=100_000) as i32).collect();
        ([positions, vec![-7; self.batch], slots], table)
    }

    fn tensors(&self) -> Self::Tensors {
        let random = &mut Random::new(self.seed);
        let vectors = [(); 3].map(|()| Tensor::output(&[self.batch], self.layout, random));
        (vectors, Tensor::input(&[self.batch, self.pages], self.layout, random))
    }

    fn upload(
        &self,
        stream: &Stream,
        inputs: &Self::Inputs,
        (vectors, table): &mut Self::Tensors,
    ) -> Outcome {
        vectors.iter_mut().zip(&inputs.0).try_for_each(|(tensor, data)| tensor.write(stream, data))?;
        table.write(stream, &inputs.1)
    }

    fn call(
        &self,
        ([positions, kv_lens, slots], table): &mut Self::Tensors,
        action: Action<'_>,
    ) -> Result<Plan> {
        let mut call = Advance::new(positions.view_mut()?);
        if self.slots {
            call = call.slots(slots.view_mut()?, table.view()?, self.page_size);
        }
        set!(call.kv_lens(self.kv_lens.then_some(kv_lens.view_mut()?)).status(action.status()));
        act!(call, action)
    }

    fn download(
        &self,
        stream: &Stream,
        ([positions, kv_lens, slots], _): &Self::Tensors,
    ) -> Result<Sequences> {
        Ok([positions.read(stream)?, kv_lens.read(stream)?, slots.read(stream)?])
    }

    fn verify(&self, (before, table): &Self::Inputs, after: &Sequences) -> Outcome {
        let mut expected = before.clone();
        let [positions, kv_lens, slots] = &mut expected;
        for (row, pages) in table.chunks(self.pages).enumerate() {
            // Without slots, a sequence is as if it had a single page that holds every position.
            let (pages, page_size) = if self.slots { (pages, self.page_size) } else { (&[0][..], 1 << 31) };
            let is_padding = self.slots && slots[row] == -1;
            if let (Ok(next), false) = (reference::advance(positions[row], pages, page_size), is_padding) {
                positions[row] = next.position;
                kv_lens[row] = if self.kv_lens { next.kv_len } else { kv_lens[row] };
                slots[row] = if self.slots { next.slot } else { slots[row] };
            }
        }
        Self::same_bits(after, &expected)
    }

    fn same_bits(left: &Sequences, right: &Sequences) -> Outcome {
        (0..3)
            .try_for_each(|index| same(["positions", "kv_lens", "slots"][index], &left[index], &right[index]))
    }
}
