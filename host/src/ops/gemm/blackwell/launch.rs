//! Fills in the parameters of a Blackwell kernel, and launches it.

use bytemuck::Zeroable;
use ferrofuse_gpu::abi::TensorMap;
use ferrofuse_gpu::abi::blackwell::{Fp4Operand, Fp4Params, ROW_VALUE_BYTES, TILE_ROWS};
use ferrofuse_gpu::abi::nvfp4::Nvfp4Matrix;

use super::Plan;
use crate::Result;
use crate::ops::gemm::problem::Problem;
use crate::runtime::backend::{L2Promotion, LaunchConfig, Launcher, Swizzle, TensorMapSpec};

/// The `rows` of `matrix`, whose scales are every `step`th row of their tensor from `first` on.
fn operand(matrix: Nvfp4Matrix, rows: u32, [first, step]: [u32; 2]) -> Fp4Operand {
    let has_map = matrix.values.suits_tma().into();
    Fp4Operand { matrix, rows, first_scale_row: first, scale_row_step: step, has_map }
}

/// The map of an operand's values, if it can have one. Its box is `box_rows` rows of one K tile.
fn map(operand: &Fp4Operand, [batches, k, box_rows]: [u32; 3], launcher: &Launcher<'_>) -> Result<TensorMap> {
    if operand.has_map == 0 {
        return Ok(TensorMap::zeroed());
    }
    let values = operand.matrix.values;
    let spec = TensorMapSpec {
        address: values.address,
        element_bytes: 1,
        sizes: &[k / 2, operand.rows, batches].map(u64::from),
        byte_strides: &[values.row_stride, values.batch_stride],
        box_sizes: &[ROW_VALUE_BYTES, box_rows, 1],
        swizzle: Swizzle::B128,
        l2_promotion: L2Promotion::B256,
    };
    launcher.tensor_map(&spec).map(TensorMap)
}

impl Plan {
    /// # Safety
    /// As [`Problem::launch`](crate::ops::operation::Problem::launch).
    pub unsafe fn launch(&self, p: &Problem, launcher: &Launcher<'_>) -> Result<()> {
        let Self { kernel, tile, schedule, ctas, slot_distance } = *self;
        // If a linear layer is too narrow to reach slot 1, that repeats slot 0, and none of its results is stored.
        let first_columns = [0, if slot_distance < p.n { slot_distance } else { 0 }];
        let [first, second] = [0, 1].map(|index| {
            let (slot, column) = (&p.slots[index], first_columns[index]);
            let matrix = Nvfp4Matrix { values: slot.values(column), ..slot.tensor.with_scales(p.k).0 };
            operand(matrix, p.n - column, [slot.first_row + column * slot.row_step, slot.row_step])
        });
        let a = operand(p.a.with_scales(p.k).0, p.m, [0, 1]);
        let of_weights = [schedule.batches, p.k, tile.columns];
        let maps = [
            map(&a, [p.batch, p.k, TILE_ROWS], launcher)?,
            map(&first, of_weights, launcher)?,
            map(&second, of_weights, launcher)?,
        ];
        let mut output = p.unsplit_output(slot_distance);
        // Nothing is decoded here, so there is no divisor to undo.
        output.factors.iter_mut().zip(&p.slots).for_each(|(factor, slot)| factor.number = slot.alpha.host);

        let params = Fp4Params { maps, operands: [a, first, second], output, schedule };
        let config = LaunchConfig::new(ctas, tile.bounds().threads, tile.shared_bytes());
        // SAFETY: the parameters and tensor maps describe the views, and the schedule keeps the kernel within them.
        unsafe { launcher.launch(kernel, &config, &params) }
    }
}
