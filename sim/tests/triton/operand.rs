//! Random operands, as they are stored and as the numbers that they stand for.

use half::{bf16, f16};

/// A row-major matrix. Its values are small multiples of a power of two, so every sum of products is exact in f32, in
/// any order.
pub struct Operand {
    pub values: Vec<f32>,
    pub bytes: Vec<u8>,
    /// Row-major; empty unless the format has scales.
    pub scales: Vec<u8>,
}

const E2M1: [f32; 8] = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0];
/// The same numbers as e4m3.
const E2M1_AS_E4M3: [u8; 8] = [0x00, 0x30, 0x38, 0x3c, 0x40, 0x44, 0x48, 0x4c];
const UE4M3_SCALES: [(u8, f32); 4] = [(0x30, 0.5), (0x38, 1.0), (0x3c, 1.5), (0x40, 2.0)];
const UE8M0_SCALES: [(u8, f32); 4] = [(126, 0.5), (127, 1.0), (128, 2.0), (129, 4.0)];

impl Operand {
    pub fn draw(format: &str, elements: usize, mut state: u64) -> Self {
        let mut draw = |bits: u32| {
            state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
            (state >> (64 - bits)) as usize
        };
        let codes = Vec::from_iter((0..elements).map(|_| draw(4)));
        let mut values = Vec::from_iter(codes.iter().map(|code| E2M1[code % 8] * [1.0, -1.0][code / 8]));
        let mut scales = Vec::new();
        let bytes = match format {
            "bf16" => values.iter().flat_map(|&value| bf16::from_f32(value).to_le_bytes()).collect(),
            "f16" => values.iter().flat_map(|&value| f16::from_f32(value).to_le_bytes()).collect(),
            "e4m3" => codes.iter().map(|code| E2M1_AS_E4M3[code % 8] | (code / 8 * 0x80) as u8).collect(),
            _ => {
                let (group, choices) =
                    if format == "nvfp4" { (16, UE4M3_SCALES) } else { (32, UE8M0_SCALES) };
                for values in values.chunks_mut(group) {
                    let (byte, scale) = choices[draw(2)];
                    scales.push(byte);
                    values.iter_mut().for_each(|value| *value *= scale);
                }
                codes.chunks(2).map(|pair| (pair[0] | pair[1] << 4) as u8).collect()
            }
        };
        Self { values, bytes, scales }
    }

    /// The scales in cuBLAS's layout: tiles of 128 rows by 4 of the `columns`.
    pub fn blocked_scales(&self, columns: usize) -> Vec<u8> {
        let mut blocked = vec![0; self.scales.len()];
        for (index, &scale) in self.scales.iter().enumerate() {
            let (row, column) = (index / columns, index % columns);
            let tile = row / 128 * (columns / 4) + column / 4;
            blocked[512 * tile + 16 * (row % 32) + 4 * (row % 128 / 32) + column % 4] = scale;
        }
        blocked
    }
}
