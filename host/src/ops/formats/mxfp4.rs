//! How an MXFP4 tensor is described, and the checks of that description.

use super::{Checked, Names};
use crate::ops::gemm::{Format, Input};
use crate::runtime::memory::{Argument, Extent, Region};
use crate::{Result, View};

/// The values that share a scale.
const BLOCK: usize = 32;

/// MXFP4 weights `[.., N, K]`, with their bytes as gpt-oss's checkpoints store them. K is a multiple of 32.
///
/// An element is its e2m1 value times `2^(byte - 127)`, where the byte is the scale of its block of 32.
///
/// ```
/// use ferrofuse::{Mxfp4, View};
///
/// // 32 experts of 5,760 rows, with K 2,880.
/// let weights = Mxfp4::new(View::placeholder(&[32, 5760, 90, 16])?, View::placeholder(&[32, 5760, 90])?);
/// # Ok::<(), ferrofuse::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Mxfp4<'a> {
    pub(crate) blocks: Region<'a>,
    scales: Region<'a>,
}

impl<'a> Mxfp4<'a> {
    /// `blocks` is `[.., N, K/32, 16]`: two codes in a byte, the even element in the low nibble. A row's bytes are
    /// contiguous. `scales` is `[.., N, K/32]`.
    pub fn new(blocks: impl Into<View<'a, u8>>, scales: impl Into<View<'a, u8>>) -> Self {
        Self { blocks: blocks.into().region, scales: scales.into().region }
    }
}

impl Mxfp4<'_> {
    pub(crate) fn arguments(&self, names: &Names) -> [Option<Argument<'_>>; 3] {
        [Some(self.blocks.input(names.values)), Some(self.scales.input(names.scales)), None]
    }

    pub(crate) fn check(&self, names: &Names) -> Result<Checked> {
        let (blocks, scales) = (self.blocks.input(names.values), self.scales.input(names.scales));
        let (rank, block_bytes) = (blocks.shape().len(), BLOCK / 2);
        if rank < 3 || blocks.shape()[rank - 1] != block_bytes {
            return Err(blocks.bad_shape("MXFP4 blocks must be [.., N, K/32, 16]"));
        }
        scales.expect_shape(&blocks.shape()[..rank - 1], "a scale for each block of 32")?;
        blocks.expect_rows()?;
        let row_blocks = blocks.shape()[rank - 2];
        if row_blocks > 1 && !blocks.is_empty() && blocks.stride(rank - 2) != block_bytes as u64 {
            return Err(blocks.bad_strides("the blocks of a row must be contiguous"));
        }
        // The first block of each row stands for the row.
        let mut rows = self.blocks;
        rows.layout = match row_blocks {
            0 => rows.layout.index(rank - 1, 0)?.1,
            _ => rows.layout.index(rank - 2, 0)?.1,
        };
        let (values, extent) = rows.input(names.values).matrices()?;
        let extent = Extent { columns: blocks.count(row_blocks * BLOCK)?, ..extent };
        let format = Format::Mxfp4(scales.matrices()?.0);
        Ok(Checked::in_place(Input { values, format, repacked: false }, extent))
    }
}
