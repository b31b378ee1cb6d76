//! From a GEMM's views to its problem.

use super::call::{Gemm, Weights};
use super::problem::{Alpha, Bias, Epilogue, Format, Groups, Input, Problem, Slot, Term};
use super::{GateUpLayout, Operand};
use crate::ops::formats::{Checked, Names, names};
use crate::ops::norm;
use crate::ops::nvfp4::GlobalScale;
use crate::runtime::memory::{Argument, Arguments, Extent};
use crate::{ArgumentKind, DType, Result};

const SLOT_BIASES: [&str; 2] = ["gate_bias", "up_bias"];

/// Where each slot's rows lie in its tensor: the first, and the step between them.
type Rows = [(u32, u32); 2];

impl<'a> Weights<'a> {
    /// Each slot's tensor, and what errors call it.
    fn tensors(&self) -> [(&Operand<'a>, &'static Names); 2] {
        match self {
            Self::GateAndUp([gate, up]) => [(gate, names!("gate")), (up, names!("up"))],
            Self::GateUp(both, _) => [(both, names!("gate_up")); 2],
            Self::Linear(weights) => [(weights, names!("weights")); 2],
        }
    }

    /// What errors call each slot's alpha, and the bias for a whole tensor.
    fn option_names(&self) -> ([&'static str; 2], &'static str) {
        match self {
            Self::GateAndUp(_) | Self::GateUp(..) => (["alpha1", "alpha2"], "gate_up_bias"),
            Self::Linear(_) => (["alpha"; 2], "bias"),
        }
    }

    /// The columns of C, and each slot's rows, for a first tensor of `rows` rows.
    fn divide(&self, rows: u32) -> Result<(u32, Rows)> {
        let (tensor, names) = self.tensors()[0];
        match self {
            Self::GateAndUp(_) | Self::Linear(_) => Ok((rows, [(0, 1); 2])),
            Self::GateUp(..) if !rows.is_multiple_of(2) => {
                Err(tensor.values(names).bad_shape("it must have an even number of rows, 2 N"))
            }
            Self::GateUp(_, GateUpLayout::Halves) => Ok((rows / 2, [(0, 1), (rows / 2, 1)])),
            Self::GateUp(_, GateUpLayout::Interleaved) => Ok((rows / 2, [(0, 2), (1, 2)])),
        }
    }
}

impl Gemm<'_> {
    /// All the memory that the call reads or writes.
    pub fn arguments(&self) -> Arguments<'_> {
        let mut all = self.inputs();
        all.add(&[Some(self.c.output("c"))]);
        all
    }

    /// All but C.
    pub fn inputs(&self) -> Arguments<'_> {
        let (mut all, (alphas, bias)) = (Arguments::default(), self.weights.option_names());
        let tensors = if matches!(self.weights, Weights::GateAndUp(_)) { 2 } else { 1 };
        all.add(&self.a.arguments(self.a_names));
        for (tensor, names) in self.weights.tensors().into_iter().take(tensors) {
            all.add(&tensor.arguments(names));
        }
        all.add(&[
            self.norm.as_ref().map(|norm| norm.argument("rms_norm")),
            self.alphas[0].argument(alphas[0]),
            self.alphas[1].argument(alphas[1]),
            self.slot_biases[0].as_ref().map(|bias| bias.input(SLOT_BIASES[0])),
            self.slot_biases[1].as_ref().map(|bias| bias.input(SLOT_BIASES[1])),
            self.bias.as_ref().map(|region| region.input(bias)),
            self.residual.as_ref().map(|residual| residual.input("residual")),
            self.group_offsets.as_ref().map(|offsets| offsets.input("group_offsets")),
            self.status.as_ref().map(|status| status.input("status")),
        ]);
        all
    }

    /// Checks shapes, types, strides and options. There is no problem to solve if C is empty.
    pub fn check(&self) -> Result<Option<Problem>> {
        let named = self.weights.tensors();
        let (a_values, weight_values) = (self.a.values(self.a_names), named[0].0.values(named[0].1));
        check_types((a_values.name, self.a.dtype()), (weight_values.name, named[0].0.dtype()))?;
        if named[1].0.dtype() != named[0].0.dtype() {
            let (found, rule) =
                (format!("is {}", named[1].0.dtype()), format!("`gate` is {}", named[0].0.dtype()));
            return Err(ArgumentKind::Type.error("up", found, rule));
        }
        let Checked { input: a, extent: a_extent, .. } = self.a.check_as_activations(self.a_names)?;
        let (first, up) = self.check_weights(a_extent.columns)?;
        let (tensors, extent) = ([first.input, up.map_or(first.input, |up| up.input)], first.extent);
        let groups = self.check_form(extent.matrices)?;
        let (n, rows) = self.weights.divide(extent.rows)?;
        let c = self.c.output("c");
        c.expect_shape_like(&a_values, n as usize, "N")?;

        let is_plain = named[0].0.rank() == 2;
        let biases = self.check_biases((!is_plain).then_some(extent.matrices), [n, extent.rows], rows)?;
        let group_count = groups.map_or(1, |groups| groups.count);
        let a_scale = self.a.global_scale(self.a_names, 1)?;
        let slot = |slot: usize| -> Result<Slot> {
            let alpha = if matches!(self.weights, Weights::Linear(_)) { 0 } else { slot };
            let factor = self.alphas[alpha].check(self.weights.option_names().0[alpha], group_count)?;
            let weight_scale = named[slot].0.global_scale(named[slot].1, group_count)?;
            let alpha = combine([GlobalScale { factor, divide: false }, a_scale, weight_scale]);
            Ok(Slot {
                tensor: tensors[slot],
                first_row: rows[slot].0,
                row_step: rows[slot].1,
                alpha,
                bias: biases[slot],
            })
        };
        let problem = Problem {
            batch: a_extent.matrices,
            m: a_extent.rows,
            n,
            k: a_extent.columns,
            a,
            gather: None,
            norm: self.check_norm(a_extent.columns)?,
            slots: [slot(0)?, slot(1)?],
            shares_tensor: up.is_none(),
            repacks: [first.repack, up.and_then(|up| up.repack)],
            epilogue: self.check_epilogue(&c)?,
            c: c.matrices()?.0,
            c_dtype: c.dtype,
            groups,
            status: self.status.map(|status| status.address),
            batch_invariant: self.batch_invariant,
        };
        let problem =
            if is_plain && problem.batch > 1 { problem.folded().unwrap_or(problem) } else { problem };
        Ok((!c.is_empty() && group_count > 0).then_some(problem))
    }

    /// Checks the first tensor of weights against A's `k`, and up against that if it is a tensor of its own.
    fn check_weights(&self, k: u32) -> Result<(Checked, Option<Checked>)> {
        let [(tensor, names), (up_tensor, up_names)] = self.weights.tensors();
        let (values, a) = (tensor.values(names), self.a_names.values);
        if !matches!(tensor.rank(), 2 | 3) {
            return Err(values.bad_shape(match tensor.dtype() {
                DType::Mxfp4 => "it must be [N, K/32, 16], or [L, N, K/32, 16] if batched or grouped",
                _ => "it must be [N, K], or [L, N, K] if batched or grouped",
            }));
        }
        let first = tensor.check(names)?;
        let Extent { rows, columns, .. } = first.extent;
        if columns != k {
            let needed = match first.input.format {
                Format::Dense(_) | Format::Fp8(_) => {
                    format!("its last size must be K, which is {k} in `{a}`")
                }
                Format::Nvfp4(_) if !first.input.repacked => {
                    format!("its last size must be K/2 bytes, where K is {k} as in `{a}`")
                }
                Format::Nvfp4(_) | Format::Mxfp4(_) | Format::Int4(_) => {
                    format!("that makes K {columns}, and K is {k} in `{a}`")
                }
            };
            let hint = if rows == k { "; these weights look transposed: they must be [N, K]" } else { "" };
            return Err(values.bad_shape(format!("{needed}{hint}")));
        }
        if !matches!(self.weights, Weights::GateAndUp(_)) {
            return Ok((first, None));
        }

        let up_values = up_tensor.values(up_names);
        let transposed = [k, rows].map(|size| size as usize);
        let is_transposed =
            matches!(*up_values.shape(), [.., rows, n] if rows != n && [rows, n] == transposed);
        up_values.expect_shape(
            values.shape(),
            if is_transposed { "as `gate`; it looks transposed" } else { "as `gate`" },
        )?;
        let up = up_tensor.check(up_names)?;
        if up.extent != first.extent || up.input.repacked != first.input.repacked {
            let rule = "both must have one packing, and be repacked or not";
            return Err(ArgumentKind::Layout.error("up", "is not packed as `gate` is", rule));
        }
        check_same_scaling(&first.input, &up.input, up_names)?;
        Ok((first, Some(up)))
    }

    /// Checks that the ranks and the offsets make one of the three forms. The weights have `count` matrices.
    fn check_form(&self, count: u32) -> Result<Option<Groups>> {
        let (weights, names) = self.weights.tensors()[0];
        let a = self.a.values(self.a_names);
        let Some(offsets) = &self.group_offsets else {
            let what = if matches!(self.weights, Weights::Linear(_)) { "matrices" } else { "pairs" };
            return match (weights.rank(), a.shape()) {
                (2, _) => Ok(None),
                (_, &[batch, _, _]) if batch == count as usize => Ok(None),
                _ => Err(a.bad_shape(format!(
                    "with {count} {what} of weights it must be [{count}, M, K], or [M, K] with `group_offsets`"
                ))),
            };
        };
        if weights.rank() != 3 {
            return Err(weights.values(names).bad_shape("with `group_offsets` it must be [G, N, K]"));
        }
        if a.shape().len() != 2 {
            return Err(a.bad_shape("with `group_offsets` it must be [M, K]"));
        }
        let offsets = offsets.input("group_offsets");
        offsets.expect_shape(&[count as usize + 1], "one more than the groups")?;
        offsets.expect_rows()?;
        Ok(Some(Groups { count, offsets: offsets.address }))
    }

    /// Each slot's bias. There are `matrices` of weights unless the call is plain, C has `n` columns, and the first
    /// tensor of weights has `tensor_rows` rows.
    fn check_biases(
        &self,
        matrices: Option<u32>,
        [n, tensor_rows]: [u32; 2],
        rows: Rows,
    ) -> Result<[Option<Bias>; 2]> {
        let Some(whole) = &self.bias else {
            let apart = |slot: usize| {
                self.slot_biases[slot]
                    .as_ref()
                    .map(|bias| check_bias(&bias.input(SLOT_BIASES[slot]), matrices, n))
                    .transpose()
            };
            return Ok([apart(0)?, apart(1)?]);
        };
        let whole = whole.input(self.weights.option_names().1);
        let refuse = |rule| Err(ArgumentKind::Value.error(whole.name, "is given", rule));
        if matches!(self.weights, Weights::GateAndUp(_)) {
            return refuse("it needs `DualGemm::from_gate_up`; use `gate_bias` and `up_bias`");
        }
        if self.slot_biases.iter().any(Option::is_some) {
            return refuse("so is `gate_bias` or `up_bias`");
        }
        let bias = check_bias(&whole, matrices, tensor_rows)?;
        Ok(rows.map(|(first, step)| {
            Some(Bias { address: whole.address_of(first as usize), column_stride: step, ..bias })
        }))
    }

    fn check_norm(&self, k: u32) -> Result<Option<norm::Weights>> {
        let Some(norm) = &self.norm else { return Ok(None) };
        if !matches!(self.a.dtype(), DType::F16 | DType::Bf16) {
            return Err(ArgumentKind::Type.error(
                self.a_names.values,
                format!("is {}", self.a.dtype()),
                "`rms_norm` needs f16 or bf16",
            ));
        }
        Ok(Some(norm.check("rms_norm", k as usize)?).filter(|_| k > 0))
    }

    fn check_epilogue(&self, c: &Argument<'_>) -> Result<Epilogue> {
        if !matches!(self.weights, Weights::Linear(_)) {
            return match self.limit {
                Some(limit) if !(limit.is_finite() && limit > 0.0) => Err(ArgumentKind::Value.error(
                    "limit",
                    format!("is {limit}"),
                    "it must be finite and positive",
                )),
                limit => Ok(Epilogue::Gated { activation: self.activation, limit }),
            };
        }
        let residual = match (&self.residual, self.accumulate) {
            (Some(_), true) => {
                let rule = "`accumulate` already makes `c` the residual";
                return Err(ArgumentKind::Value.error("residual", "is given", rule));
            }
            (Some(residual), false) => residual.input("residual"),
            (None, true) => *c,
            (None, false) => return Ok(Epilogue::Linear { residual: None }),
        };
        residual.expect_shape(c.shape(), "as `c`")?;
        Ok(Epilogue::Linear { residual: Some((residual.matrices()?.0, residual.dtype)) })
    }
}

/// Requires `[len]`, or a row of that for each of the `matrices` of a batched or grouped call.
fn check_bias(bias: &Argument<'_>, matrices: Option<u32>, len: u32) -> Result<Bias> {
    let group_stride = match (bias.shape(), matrices) {
        (&[columns], _) if columns == len as usize => 0,
        (shape, Some(count)) if shape == [count as usize, len as usize] => bias.stride(0),
        (_, None) => {
            return Err(bias.bad_shape(format!("it must be [{len}] (a value for each row of weights)")));
        }
        (_, Some(count)) => {
            return Err(bias.bad_shape(format!(
                "it must be [{len}] or [{count}, {len}] (a value for each row of weights)"
            )));
        }
    };
    bias.expect_rows()?;
    Ok(Bias { address: bias.address, dtype: bias.dtype, group_stride, column_stride: 1 })
}

/// Checks that A and the weights, each with its name, have types that can be multiplied.
pub(super) fn check_types(
    (a_name, a): (&'static str, DType),
    (name, weights): (&'static str, DType),
) -> Result<()> {
    let refuse = |name, dtype, rule: String| Err(ArgumentKind::Type.error(name, format!("is {dtype}"), rule));
    match (a, weights) {
        (DType::F16 | DType::Bf16, DType::Nvfp4 | DType::Fp8 | DType::Mxfp4 | DType::Int4) => Ok(()),
        (DType::F16 | DType::Bf16 | DType::Nvfp4 | DType::Fp8, _) if weights == a => Ok(()),
        (DType::F16 | DType::Bf16, _) => refuse(
            name,
            weights,
            format!("`{a_name}` is {a}, so the weights must be FP8, MXFP4, INT4, {a} or NVFP4"),
        ),
        (DType::Nvfp4 | DType::Fp8, _) => {
            refuse(name, weights, format!("`{a_name}` is {a}, so the weights must be too"))
        }
        (DType::F32 | DType::I32 | DType::U32 | DType::U8 | DType::Mxfp4 | DType::Int4, _) => {
            refuse(a_name, a, "it must be FP8, f16, bf16 or NVFP4".into())
        }
    }
}

/// Requires up's scales to have the type and the layout of the gate's.
fn check_same_scaling(gate: &Input, up: &Input, names: &Names) -> Result<()> {
    let refuse = |kind: ArgumentKind, up: String, gate: String| {
        Err(kind.error(names.scales, up, format!("gate's {gate}")))
    };
    let same_type = |gate: DType, up: DType| {
        if gate == up {
            Ok(())
        } else {
            refuse(ArgumentKind::Type, format!("is {up}"), format!("are {gate}"))
        }
    };
    match (gate.format, up.format) {
        (Format::Nvfp4(gate), Format::Nvfp4(up)) if gate.layout != up.layout => refuse(
            ArgumentKind::Layout,
            format!("has layout {:?}", up.layout),
            format!("have {:?}", gate.layout),
        ),
        (Format::Fp8(gate), Format::Fp8(up))
            if (gate.rows_shift, gate.along_k) != (up.rows_shift, up.along_k) =>
        {
            refuse(
                ArgumentKind::Layout,
                format!("is {}", up.granularity()),
                format!("are {}", gate.granularity()),
            )
        }
        (Format::Int4(gate), Format::Int4(up)) if gate.group != up.group => refuse(
            ArgumentKind::Shape,
            format!("has groups of {}", up.group),
            format!("have groups of {}", gate.group),
        ),
        (Format::Fp8(gate), Format::Fp8(up)) => same_type(gate.dtype, up.dtype),
        (Format::Int4(gate), Format::Int4(up)) => same_type(gate.dtype, up.dtype),
        _ => Ok(()),
    }
}

/// Multiplies out the numbers among `terms`, with one rounding.
fn combine(terms: [GlobalScale; 3]) -> Alpha {
    let host = terms.iter().fold(1.0, |product, term| match f64::from(term.factor.host) {
        value if term.divide => product / value,
        value => product * value,
    });
    let device = terms.map(|term| term.factor.device.map(|values| Term { values, divide: term.divide }));
    Alpha { host: host as f32, device }
}
