//! The descriptors of `tcgen05`: of a matrix in shared memory, and of an MMA's shape and types.

use super::operands::Format;
use crate::Swizzle;
use crate::numeric::Half;
use crate::program::blackwell::{MmaKind, ScaleFormat};
use crate::run::wgmma::Layout;

/// Reads a shared memory descriptor, or says what is wrong with it.
pub fn layout([low, high]: [u32; 2]) -> Result<Layout, &'static str> {
    if high >> 14 & 7 != 1 || high >> 20 & 0x1ff != 0 {
        return Err("bits 46 to 48 of a matrix descriptor must hold 1, and bits 52 to 60 zero");
    }
    let swizzle = match high >> 29 {
        0 => Swizzle::None,
        2 => Swizzle::Bytes128,
        4 => Swizzle::Bytes64,
        6 => Swizzle::Bytes32,
        _ => return Err("the simulator does not know the matrix descriptor's swizzle"),
    };
    // The base offset only shifts the swizzle's pattern.
    if swizzle != Swizzle::None && high >> 17 & 7 != 0 {
        return Err("the simulator does not know a descriptor's base offset");
    }
    let field = |bits: u32| (bits & 0x3fff) << 4;
    Ok(Layout {
        start: field(low),
        leading: field(low >> 16),
        stride: field(high),
        swizzle,
        transposed: false,
    })
}

/// What an instruction descriptor says.
#[derive(Clone, Copy)]
pub struct Instruction {
    /// The rows of A in each block.
    pub rows: usize,
    pub columns: usize,
    pub format: Format,
    /// For A and for B, the byte of a cell at which a row's scales start.
    pub first_scales: [usize; 2],
}

impl Instruction {
    /// Reads an instruction descriptor, or says what is wrong with it.
    pub fn decode(bits: u32, kind: MmaKind, paired: bool) -> Result<Self, &'static str> {
        let field = |first: u32, count: u32| (bits >> first & ((1 << count) - 1)) as usize;
        let (types, is_f32) = ([field(7, 3), field(10, 3)], field(4, 2) == 1);
        let (format, first_scales, known) = match (kind, types) {
            (MmaKind::Half, [0, 0]) if is_f32 => (Format::Half(Half::F16), [0; 2], PLAIN_FIELDS),
            (MmaKind::Half, [1, 1]) if is_f32 => (Format::Half(Half::Bf16), [0; 2], PLAIN_FIELDS),
            (MmaKind::Byte, [0, 0]) if is_f32 => (Format::E4m3, [0; 2], PLAIN_FIELDS),
            (MmaKind::Scaled { per_row, .. }, [1, 1]) => {
                let scales = if field(23, 1) == 1 { ScaleFormat::Ue8m0 } else { ScaleFormat::Ue4m3 };
                let first_scales = [field(29, 2), field(4, 2)];
                if first_scales.iter().any(|first| first % per_row != 0) {
                    return Err(
                        "the instruction descriptor's scale ids do not suit the size of the scale groups",
                    );
                }
                if matches!((scales, per_row), (ScaleFormat::Ue4m3, 2)) {
                    return Err("ue4m3 scales need groups of 16");
                }
                (Format::E2m1 { scales, per_row }, first_scales, SCALED_FIELDS)
            }
            _ => return Err("the simulator does not know the instruction descriptor's types"),
        };
        if bits & !known != 0 {
            return Err(
                "the instruction descriptor is sparse, negated or transposed, or sets a reserved bit",
            );
        }
        let (rows, columns) = (16 * field(24, 5), 8 * field(17, 6));
        let rows = match (rows, paired) {
            (64 | 128, false) => rows,
            (256, true) => 128,
            _ => return Err("the simulator knows an M of 64 or 128 in one block, and of 256 in a pair"),
        };
        if !(8..=256).contains(&columns) || paired && columns % 16 != 0 {
            return Err("N must be from 8 to 256, and in a pair a multiple of 16");
        }
        Ok(Self { rows, columns, format, first_scales })
    }
}

/// The bits of the types of D, A and B, of N, and of M.
const PLAIN_FIELDS: u32 = 3 << 4 | 0x3f << 7 | 0x3f << 17 | 0x1f << 24;
/// The bits of B's scale id, of the types of A and B, of N, of the scales' type, of M, and of A's scale id.
const SCALED_FIELDS: u32 = 3 << 4 | 0x1f << 7 | 0x3f << 17 | 1 << 23 | 3 << 27 | 3 << 29;
