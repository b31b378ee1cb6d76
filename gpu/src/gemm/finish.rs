//! The end of a split sum: adds the parts in a fixed order, then applies the gate.

use super::epilogue::Gate;
use crate::abi::Dtype;
use crate::abi::gemm::{FINISH_THREADS, FinishParams};
use crate::old_tile::pack;
use crate::ptx::{global, thread};

/// Parts that a thread loads at once.
const IN_FLIGHT: usize = 8;

/// The kernel: a thread for each element of C.
///
/// # Safety
/// Launched as planned, after the kernel that wrote every part of every element.
#[inline(always)]
pub unsafe fn run(p: &FinishParams) {
    let element = thread::block_idx_x() * FINISH_THREADS + thread::thread_idx_x();
    if element >= p.elements {
        return;
    }
    let (any_row, column) = p.n.split(element);
    let (batch, row) = p.m.split(any_row);
    thread::griddep_wait();
    let function = Gate::new(&p.output, batch);
    let (mut gate, mut up) = (0.0, 0.0);
    for first in (0..p.splits).step_by(IN_FLIGHT) {
        let mut parts = [[0; 2]; IN_FLIGHT];
        for i in 0..IN_FLIGHT {
            if first + (i as u32) < p.splits {
                parts[i] =
                    global::ld_v2(p.output.partials.row(first + i as u32, any_row) + 8 * column as u64);
            }
        }
        for i in 0..IN_FLIGHT {
            gate += f32::from_bits(parts[i][0]);
            up += f32::from_bits(parts[i][1]);
        }
    }
    let value = pack(Dtype::from_code(p.output.dtype), function.apply(gate, up), 0.0);
    global::st_u16(p.output.c.row(batch, row) + 2 * column as u64, value);
}
