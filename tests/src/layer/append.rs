//! Cases for the append to a KV cache.

use anyhow::Result;
use ferrofuse::{CacheAppend, DType, Plan, Stream, reference};

use super::rope::draw_heads;
use super::{good_and_bad, is_below, rows_of};
use crate::{
    Action, Case, HALF_TYPES, HalfTensor, Halves, Layout, Outcome, Random, Tensor, act, passes, same, set,
    typed,
};

/// The slots of a cache.
#[derive(Clone, Copy, Debug)]
pub enum Cache {
    Flat(usize),
    Paged { pages: usize, page_size: usize },
}

impl Cache {
    /// A cache with room for `tokens`, and a little more.
    pub fn draw(tokens: usize, random: &mut Random) -> Self {
        let (slots, page_size) = (tokens + random.range(0..=20), random.pick(&[1, 3, 16, 16, 64]));
        if random.one_in(4) {
            Self::Flat(slots)
        } else {
            Self::Paged { pages: slots.div_ceil(page_size), page_size }
        }
    }

    pub fn slots(self) -> usize {
        self.shape(1, 1).iter().product()
    }

    pub fn shape(self, heads: usize, head_dim: usize) -> Vec<usize> {
        match self {
            Self::Flat(slots) => vec![slots, heads, head_dim],
            Self::Paged { pages, page_size } => vec![pages, page_size, heads, head_dim],
        }
    }

    /// Distinct slots in a random order, with some padding among them.
    pub fn assign(self, tokens: usize, random: &mut Random) -> Vec<i32> {
        let mut slots: Vec<i32> = (0..self.slots() as i32).collect();
        random.shuffle(&mut slots);
        slots.resize(tokens, -1);
        slots.iter_mut().skip(1).filter(|_| random.one_in(6)).for_each(|slot| *slot = -1);
        slots
    }
}

/// One append.
#[derive(Clone, Debug)]
pub struct AppendCase {
    pub seed: u64,
    pub dtype: DType,
    /// `[T, Hkv, D]`.
    pub shape: [usize; 3],
    pub cache: Cache,
    pub layout: Layout,
}

/// Each pair is K, then V.
#[derive(Clone)]
pub struct AppendInputs {
    pub new: [Vec<f32>; 2],
    pub caches: [Vec<f32>; 2],
    pub slots: Vec<i32>,
}

impl AppendCase {
    pub fn new(dtype: DType, shape: [usize; 3]) -> Self {
        let cache = Cache::Paged { pages: shape[0].div_ceil(16) + 1, page_size: 16 };
        Self { seed: 0, dtype, shape, cache, layout: Layout::Dense }
    }

    pub fn draw(seed: u64) -> Self {
        let random = &mut Random::new(seed);
        let shape = draw_heads(random);
        let (cache, layout) = (Cache::draw(shape[0], random), random.pick(&[Layout::Dense, Layout::Strided]));
        Self { seed, dtype: random.pick(&HALF_TYPES), shape, cache, layout }
    }

    fn width(&self) -> usize {
        self.shape[1] * self.shape[2]
    }
}

impl Case for AppendCase {
    type Inputs = AppendInputs;
    /// K, V and their caches, and the slots.
    type Tensors = ([HalfTensor; 4], Tensor<i32>);
    type Outputs = [Halves; 2];

    fn seed(&self) -> u64 {
        self.seed
    }

    /// The new rows begin with values that any arithmetic would change.
    fn inputs(&self) -> AppendInputs {
        let random = &mut Random::new(self.seed);
        let mut pair = |rows: usize| [(); 2].map(|()| random.normals(rows * self.width()));
        let (mut new, caches) = (pair(self.shape[0]), pair(self.cache.slots()));
        let odd = [f32::from_bits(0xFFD5_0000), -0.0, f32::INFINITY, 1e-7, 1e-39];
        new.iter_mut().flat_map(|rows| rows.iter_mut().zip(odd)).for_each(|(value, odd)| *value = odd);
        AppendInputs { new, caches, slots: self.cache.assign(self.shape[0], random) }
    }

    fn tensors(&self) -> Self::Tensors {
        let (random, cache) = (&mut Random::new(self.seed), self.cache.shape(self.shape[1], self.shape[2]));
        let layout = if let Layout::Far(_) = self.layout { Layout::Strided } else { self.layout };
        let [k, v] = [(); 2].map(|()| HalfTensor::input(self.dtype, &self.shape, layout, random));
        let [k_cache, v_cache] =
            [(); 2].map(|()| HalfTensor::output(self.dtype, &cache, self.layout, random));
        ([k, v, k_cache, v_cache], Tensor::input(&self.shape[..1], self.layout.loose(), random))
    }

    fn upload(&self, stream: &Stream, inputs: &AppendInputs, (heads, slots): &mut Self::Tensors) -> Outcome {
        let data = inputs.new.iter().chain(&inputs.caches);
        heads.iter_mut().zip(data).try_for_each(|(tensor, data)| tensor.write(stream, data))?;
        slots.write(stream, &inputs.slots)
    }

    fn call(
        &self,
        ([k, v, k_cache, v_cache], slots): &mut Self::Tensors,
        action: Action<'_>,
    ) -> Result<Plan> {
        let mut call = typed!((k, v, k_cache, v_cache) => {
            CacheAppend::new(k.view()?, v.view()?, k_cache.view_mut()?, v_cache.view_mut()?, slots.view()?)
        });
        set!(call.status(action.status()));
        act!(call, action)
    }

    fn download(&self, stream: &Stream, ([.., k, v], _): &Self::Tensors) -> Result<[Halves; 2]> {
        Ok([k.read(stream)?, v.read(stream)?])
    }

    fn verify(&self, inputs: &AppendInputs, caches: &[Halves; 2]) -> Outcome {
        let (count, width) = (self.cache.slots(), self.width());
        let slots: Vec<i32> =
            inputs.slots.iter().map(|&slot| if is_below(slot, count) { slot } else { -1 }).collect();
        let (tokens, _) = good_and_bad(&slots, count);
        let places: Vec<usize> = tokens.iter().map(|&token| slots[token] as usize).collect();
        for (index, name) in ["k_cache", "v_cache"].into_iter().enumerate() {
            let [new, before] =
                [&inputs.new, &inputs.caches].map(|pair| Halves::new(self.dtype, &pair[index]));
            let expected = reference::cache_append(new.values(), before.values(), [count, width], &slots)?;
            passes(name, &expected.compare(caches[index].values())?)?;
            same(name, &rows_of(&caches[index], width, &places).bits, &rows_of(&new, width, &tokens).bits)?;
        }
        Ok(())
    }

    fn same_bits(left: &[Halves; 2], right: &[Halves; 2]) -> Outcome {
        same("k_cache", &left[0].bits, &right[0].bits).and(same("v_cache", &left[1].bits, &right[1].bits))
    }
}
