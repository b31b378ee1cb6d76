//! Tiled tensor maps: the driver's rules for them, and their 128-byte form.

use crate::Error;

/// How the 16-byte chunks of a box's rows are permuted in shared memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Swizzle {
    /// Not at all.
    #[default]
    None,
    /// Within 32 bytes.
    Bytes32,
    /// Within 64 bytes.
    Bytes64,
    /// Within 128 bytes.
    Bytes128,
}

impl Swizzle {
    const ALL: [Self; 4] = [Self::None, Self::Bytes32, Self::Bytes64, Self::Bytes128];

    /// The bytes within which chunks move.
    pub(crate) fn span(self) -> u32 {
        16 << self as u32
    }

    /// Where the byte at a shared address really lies: address bits 7 and up flip bits 4 and up.
    pub(crate) fn apply(self, address: u32) -> u32 {
        address ^ ((address >> 3) & (self.span() - 16))
    }
}

/// The arguments of `cuTensorMapEncodeTiled`, with no interleave, unit element strides and zero fill.
#[derive(Clone, Copy, Debug)]
pub struct TensorMap<'a> {
    address: u64,
    element_bytes: u32,
    dims: &'a [u64],
    strides: &'a [u64],
    box_dims: &'a [u32],
    swizzle: Swizzle,
}

/// Marks 128 bytes as a map that the simulator encoded.
const MAGIC: u64 = u64::from_le_bytes(*b"tiledmap");

impl<'a> TensorMap<'a> {
    /// Dimensions go innermost first. `strides` are in bytes, one for each dimension but the innermost.
    pub fn tiled(
        address: u64,
        element_bytes: u32,
        dims: &'a [u64],
        strides: &'a [u64],
        box_dims: &'a [u32],
        swizzle: Swizzle,
    ) -> Self {
        Self { address, element_bytes, dims, strides, box_dims, swizzle }
    }

    /// The bytes to pass to a kernel. Only the simulator understands them.
    ///
    /// # Errors
    /// [`Error::Invalid`] names the driver's rule that the map breaks.
    pub fn encode(&self) -> Result<[u8; 128], Error> {
        if let Some(rule) = self.broken_rule() {
            return Err(Error::Invalid(format!("invalid tensor map: {rule}: {self:?}")));
        }
        let mut words = [0; 16];
        let shape = self.dims.len() as u64 | u64::from(self.element_bytes) << 8 | (self.swizzle as u64) << 16;
        words[..3].copy_from_slice(&[MAGIC, self.address, shape]);
        for (i, (&dim, &side)) in self.dims.iter().zip(self.box_dims).enumerate() {
            words[3 + i] = dim | u64::from(side) << 40;
        }
        words[8..8 + self.strides.len()].copy_from_slice(self.strides);
        Ok(std::array::from_fn(|i| words[i / 8].to_le_bytes()[i % 8]))
    }

    fn broken_rule(&self) -> Option<&'static str> {
        let rank = self.dims.len();
        if !(1..=5).contains(&rank) || self.box_dims.len() != rank || self.strides.len() != rank - 1 {
            return Some("the rank must be 1 to 5, with a box side per dimension and one stride fewer");
        }
        let row = u64::from(self.box_dims[0]) * u64::from(self.element_bytes);
        let rules = [
            (matches!(self.element_bytes, 1 | 2 | 4 | 8), "an element must be 1, 2, 4 or 8 bytes"),
            (self.address.is_multiple_of(16), "the address must be a multiple of 16"),
            (self.dims.iter().all(|dim| (1..=1 << 32).contains(dim)), "each dimension must be 1 to 2^32"),
            (
                self.strides.iter().all(|s| s % 16 == 0 && *s < 1 << 40),
                "strides must be multiples of 16 below 2^40",
            ),
            (self.box_dims.iter().all(|side| (1..=256).contains(side)), "each box side must be 1 to 256"),
            (row.is_multiple_of(16), "a box row must be a multiple of 16 bytes"),
            (
                self.swizzle == Swizzle::None || row <= self.swizzle.span().into(),
                "a box row must fit the swizzle",
            ),
        ];
        rules.into_iter().find(|(holds, _)| !holds).map(|(_, rule)| rule)
    }
}

/// An encoded map, read back. Dimensions past the rank have size 1.
#[derive(Clone, Copy)]
pub(crate) struct Tiling {
    pub address: u64,
    pub rank: usize,
    pub element_bytes: u32,
    pub swizzle: Swizzle,
    pub dims: [u64; 5],
    pub box_dims: [u32; 5],
    /// In bytes, for dimensions 1 to 4.
    pub strides: [u64; 4],
}

impl Tiling {
    /// `None` unless the bytes came from [`TensorMap::encode`].
    pub fn decode(bytes: &[u8; 128]) -> Option<Self> {
        let word = |i: usize| u64::from_le_bytes(bytes.as_chunks().0[i]);
        let [rank, element_bytes, swizzle, ..] = word(2).to_le_bytes();
        let tiling = Self {
            address: word(1),
            rank: rank.into(),
            element_bytes: element_bytes.into(),
            swizzle: *Swizzle::ALL.get(usize::from(swizzle))?,
            dims: std::array::from_fn(|i| (word(3 + i) & ((1 << 40) - 1)).max(1)),
            box_dims: std::array::from_fn(|i| ((word(3 + i) >> 40) as u32).max(1)),
            strides: std::array::from_fn(|i| word(8 + i)),
        };
        let Self { address, rank, element_bytes, swizzle, dims, box_dims, strides } = &tiling;
        let (dims, strides) = (dims.get(..*rank)?, strides.get(..rank.checked_sub(1)?)?);
        let map = TensorMap::tiled(*address, *element_bytes, dims, strides, &box_dims[..*rank], *swizzle);
        (map.encode().ok()? == *bytes).then_some(tiling)
    }
}
