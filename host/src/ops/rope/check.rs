//! The checks of tensors of heads, and of the caches that they are appended to.

use ferrofuse_gpu::abi::layer::rope::MAX_HEAD_DIM;

use super::problem::{Destination, Slots};
use crate::runtime::memory::{Argument, Arguments, Extent, Matrices, Region};
use crate::{ArgumentKind, KvScales, Result};

/// Checks a `[T, H, D]` tensor, and gives it as a matrix for each token.
pub(crate) fn check_heads(tensor: Argument<'_>) -> Result<(Matrices, Extent)> {
    check_heads_up_to(tensor, MAX_HEAD_DIM)
}

/// The same with another limit on D, for heads that are only copied.
pub(super) fn check_heads_up_to(tensor: Argument<'_>, most: u32) -> Result<(Matrices, Extent)> {
    let &[_, _, head_dim] = tensor.shape() else {
        return Err(tensor.bad_shape("it must be [T, H, D]"));
    };
    if !head_dim.is_multiple_of(8) || !(8..=most as usize).contains(&head_dim) {
        let rule = format!("the head size D must be a multiple of 8, from 8 to {most}");
        return Err(tensor.bad_shape(rule));
    }
    expect_aligned_heads(tensor)?;
    tensor.matrices()
}

/// Requires what attention does of the same tensors: every head starts at a multiple of 16 bytes.
fn expect_aligned_heads(tensor: Argument<'_>) -> Result<()> {
    const RULE: &str = "every head must start at a multiple of 16 bytes";
    tensor.expect_rows()?;
    if !(0..tensor.shape().len() - 1)
        .all(|dim| (tensor.stride(dim) * tensor.dtype.bytes() as u64).is_multiple_of(16))
    {
        return Err(tensor.bad_strides(RULE));
    }
    if !tensor.address.is_multiple_of(16) && !tensor.is_empty() {
        return Err(ArgumentKind::Layout.error(
            tensor.name,
            format!("starts at {:#x}", tensor.address),
            RULE,
        ));
    }
    Ok(())
}

/// The K and V caches, with the slot of each token in them.
#[derive(Debug)]
pub(crate) struct Caches<'a> {
    pub k: Region<'a>,
    pub v: Region<'a>,
    pub slots: Region<'a>,
    /// Present if the caches hold FP8.
    pub scales: Option<KvScales<'a>>,
}

impl Caches<'_> {
    fn tensors(&self) -> [Argument<'_>; 3] {
        [self.k.output("k_cache"), self.v.output("v_cache"), self.slots.input("slots")]
    }

    pub fn arguments(&self) -> Arguments<'_> {
        let mut all = Arguments::of(&self.tensors());
        self.scales.iter().for_each(|scales| all.add(&scales.arguments()));
        all
    }

    /// The caches' own number of heads.
    pub fn heads(&self) -> Result<u32> {
        let [k, ..] = self.tensors();
        match *k.shape() {
            [_, heads, _] | [_, _, heads, _] => k.count(heads),
            _ => Err(k.bad_shape("it must be [pages, page size, Hkv, D] or [slots, Hkv, D]")),
        }
    }

    /// Checks them for new keys of this extent, whose values have `v_head_dim` columns.
    pub fn check(&self, new: Extent, v_head_dim: u32) -> Result<([Destination; 2], Slots)> {
        let [k, v, slots] = self.tensors();
        if self.heads()? != new.rows || k.shape().last() != Some(&(new.columns as usize)) {
            return Err(k.bad_shape(format!("it must end in [{}, {}] (Hkv, D)", new.rows, new.columns)));
        }
        v.expect_heads_like(k, v_head_dim as usize)?;
        let scales = self.scales.map(|scales| scales.check(new.rows)).transpose()?;
        [k, v].into_iter().try_for_each(expect_aligned_heads)?;

        // A cache of rank 3 is a single page.
        let slot_dim = k.shape().len() - 3;
        let destination = |index: usize, cache: Argument<'_>| Destination::Cache {
            page: Matrices {
                address: cache.address,
                matrix_stride: cache.stride(slot_dim),
                row_stride: cache.stride(slot_dim + 1),
            },
            page_stride: if slot_dim == 1 { cache.stride(0) } else { 0 },
            scales: scales.map(|scales| scales[index]),
        };
        let slots = Slots {
            address: slots.vector(new.matrices as usize, "a slot for each token")?,
            count: k.count(k.shape()[..=slot_dim].iter().product())?,
            page_size: k.shape()[slot_dim] as u32,
        };
        Ok(([destination(0, k), destination(1, v)], slots))
    }
}
