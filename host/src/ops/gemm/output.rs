//! Fills in the epilogue's parameters.

use std::f32::consts::LOG2_E;

use bytemuck::Zeroable;
use ferrofuse_gpu::abi::gemm::{self as abi, EpilogueKind, Output};
use ferrofuse_gpu::abi::{Matrix, nvfp4};

use super::plan::Plan;
use super::problem::{Bias, Epilogue, Format, Input, Problem, Slot};
use crate::Activation;

impl Problem {
    pub(super) fn output(&self, plan: &Plan, workspace: u64) -> Output {
        let partials = |(_, at): (_, Matrix)| Matrix { address: workspace + at.address, ..at };
        Output {
            partials: plan.finish.map_or(Matrix::zeroed(), partials),
            ..self.unsplit_output(plan.slot_distance)
        }
    }

    /// The epilogue of a kernel that writes C itself.
    pub(super) fn unsplit_output(&self, slot_distance: u32) -> Output {
        let linear = Output {
            c: self.c.to_abi(self.c_dtype),
            factors: self.slots.each_ref().map(|slot| self.factor(slot)),
            biases: self.slots.each_ref().map(|slot| slot.bias.map_or(abi::Bias::zeroed(), Bias::to_abi)),
            n: self.n,
            slot_distance,
            kind: EpilogueKind::Linear.into(),
            c_type: self.c_dtype.float_type().into(),
            ..Output::zeroed()
        };
        match self.epilogue {
            Epilogue::Linear { residual: None } | Epilogue::Heads { .. } => linear,
            Epilogue::Linear { residual: Some((rows, dtype)) } => {
                Output { residual: rows.to_abi(dtype), residual_type: dtype.float_type().into(), ..linear }
            }
            Epilogue::Gated { activation: Activation::Silu, limit: None }
                if self.slots.iter().all(|slot| slot.bias.is_none()) =>
            {
                Output { kind: EpilogueKind::Silu.into(), ..linear }
            }
            Epilogue::Gated { activation, limit } => {
                let ([a, b, up_offset], limit) = (activation.coefficients(), limit.unwrap_or(f32::INFINITY));
                let activation =
                    abi::Activation { linear: -LOG2_E * a, cubic: -LOG2_E * b, up_offset, limit };
                Output { kind: EpilogueKind::Gated.into(), activation, ..linear }
            }
        }
    }

    fn factor(&self, slot: &Slot) -> abi::Factor {
        let terms = slot.alpha.device.map(|term| {
            term.map_or(abi::Term::zeroed(), |term| abi::Term {
                address: term.values.address,
                stride: 4 * u64::from(term.values.stride),
                divides: term.divide.into(),
            })
        });
        let undo_decoding = |input: &Input| match input.format {
            Format::Dense(_) | Format::Mxfp4(_) | Format::Fp8(_) | Format::Int4(_) => 1.0,
            Format::Nvfp4(_) => nvfp4::DECODE_DIVISOR,
        };
        let number = slot.alpha.host * undo_decoding(&self.a) * undo_decoding(&slot.tensor);
        abi::Factor { terms, number, on_device: slot.alpha.device.iter().any(Option::is_some).into() }
    }
}

impl Bias {
    fn to_abi(self) -> abi::Bias {
        let float = self.dtype.float_type();
        abi::Bias {
            address: self.address,
            group_stride: self.group_stride * u64::from(float.bytes()),
            column_stride: self.column_stride * float.bytes(),
            float: float.into(),
        }
    }
}
