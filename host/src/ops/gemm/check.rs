//! From a dual GEMM's views to its problem.

use super::problem::{Alpha, Groups, Input, Problem, Term};
use super::{DualGemm, Format, Operand};
use crate::ops::nvfp4::{GlobalScale, Names};
use crate::ops::operation;
use crate::runtime::memory::{Argument, Arguments, Extent};
use crate::{ArgumentKind, DType, Result};

const A: Names = Names { values: "a", scales: "a.scales", global_scale: "a.global_scale" };
const GATE: Names = Names { values: "gate", scales: "gate.scales", global_scale: "gate.global_scale" };
const UP: Names = Names { values: "up", scales: "up.scales", global_scale: "up.global_scale" };
const ALPHAS: [&str; 2] = ["alpha1", "alpha2"];

impl operation::Call for DualGemm<'_> {
    type Problem = Problem;

    fn arguments(&self) -> Arguments<'_> {
        let mut all = Arguments::default();
        all.add(&self.a.arguments(&A));
        all.add(&self.gate.arguments(&GATE));
        all.add(&self.up.arguments(&UP));
        all.add(&[
            Some(self.c.output("c")),
            self.alphas[0].argument(ALPHAS[0]),
            self.alphas[1].argument(ALPHAS[1]),
            self.group_offsets.as_ref().map(|offsets| offsets.input("group_offsets")),
            self.status.as_ref().map(|status| status.input("status")),
        ]);
        all
    }

    fn check(&self) -> Result<Option<Problem>> {
        check_types(self.a.dtype(), self.gate.dtype(), self.up.dtype())?;
        let (a, a_extent) = self.a.check(&A)?;
        let (weights, weight_extent) = self.check_weights(a_extent.columns)?;
        let groups = self.check_form(weight_extent.matrices)?;
        let c = self.c.output("c");
        c.expect_shape_like(&self.a.values(&A), weight_extent.rows as usize, "N")?;

        let group_count = groups.map_or(1, |groups| groups.count);
        let a_scale = self.a.global_scale(&A, 1)?;
        let alpha = |index: usize, weights: &Operand<'_>, names| {
            let factor = self.alphas[index].check(ALPHAS[index], group_count)?;
            let terms =
                [GlobalScale { factor, divide: false }, a_scale, weights.global_scale(names, group_count)?];
            Ok::<_, crate::Error>(combine(terms))
        };
        let problem = Problem {
            batch: a_extent.matrices,
            m: a_extent.rows,
            n: weight_extent.rows,
            k: a_extent.columns,
            a_dtype: self.a.dtype(),
            weight_dtype: self.gate.dtype(),
            c_dtype: c.dtype,
            a,
            weights,
            c: c.matrices()?.0,
            alphas: [alpha(0, &self.gate, &GATE)?, alpha(1, &self.up, &UP)?],
            groups,
            status: self.status.map(|status| status.address),
        };
        let is_plain = self.gate.values(&GATE).shape().len() == 2;
        let problem =
            if is_plain && problem.batch > 1 { folded(&problem).unwrap_or(problem) } else { problem };
        Ok((!c.is_empty() && group_count > 0).then_some(problem))
    }
}

impl DualGemm<'_> {
    /// Checks gate and up against each other, and against A's `k`.
    fn check_weights(&self, k: u32) -> Result<([Input; 2], Extent)> {
        let gate_values = self.gate.values(&GATE);
        if !matches!(gate_values.shape().len(), 2 | 3) {
            return Err(gate_values.bad_shape("it must be [N, K], or [L, N, K] if batched or grouped"));
        }
        let (gate, extent) = self.gate.check(&GATE)?;
        if extent.columns != k {
            let needed = match self.gate.dtype() {
                DType::Nvfp4 => format!("K/2 bytes, where K is {k} as in `a`"),
                _ => format!("K, which is {k} in `a`"),
            };
            let hint =
                if extent.rows == k { "; these weights look transposed: they must be [N, K]" } else { "" };
            return Err(gate_values.bad_shape(format!("its last size must be {needed}{hint}")));
        }
        let up_values = self.up.values(&UP);
        let is_transposed = matches!(*up_values.shape(), [.., rows, n] if rows != n && [rows, n] == [k, extent.rows].map(|size| size as usize));
        up_values.expect_shape(
            gate_values.shape(),
            if is_transposed { "as `gate`; it looks transposed" } else { "as `gate`" },
        )?;
        let (up, _) = self.up.check(&UP)?;
        if let (Some(gate), Some(up)) = (gate.scales, up.scales)
            && gate.layout != up.layout
        {
            let (found, rule) =
                (format!("has layout {:?}", up.layout), format!("gate's have {:?}", gate.layout));
            return Err(ArgumentKind::Layout.error(UP.scales, found, rule));
        }
        Ok(([gate, up], extent))
    }

    /// Checks that the ranks and the offsets make one of the three forms. There are `count` pairs of weights.
    fn check_form(&self, count: u32) -> Result<Option<Groups>> {
        let (a, gate) = (self.a.values(&A), self.gate.values(&GATE));
        let Some(offsets) = &self.group_offsets else {
            return match (gate.shape().len(), a.shape()) {
                (2, _) => Ok(None),
                (_, &[batch, _, _]) if batch == count as usize => Ok(None),
                _ => Err(a.bad_shape(format!(
                    "with {count} pairs of weights it must be [{count}, M, K], or [M, K] with `group_offsets`"
                ))),
            };
        };
        if gate.shape().len() != 3 {
            return Err(gate.bad_shape("with `group_offsets` it must be [G, N, K]"));
        }
        if a.shape().len() != 2 {
            return Err(a.bad_shape("with `group_offsets` it must be [M, K]"));
        }
        let offsets = offsets.input("group_offsets");
        offsets.expect_shape(&[count as usize + 1], "one more than the groups")?;
        offsets.expect_rows()?;
        Ok(Some(Groups { count, offsets: offsets.address }))
    }
}

pub(super) fn check_types(a: DType, gate: DType, up: DType) -> Result<()> {
    let refuse = |name, dtype, rule: String| Err(ArgumentKind::Type.error(name, format!("is {dtype}"), rule));
    match a {
        DType::F16 | DType::Bf16 if gate != a && gate != DType::Nvfp4 => {
            refuse("gate", gate, format!("`a` is {a}, so the weights must be {a} or NVFP4"))
        }
        DType::Nvfp4 if gate != a => refuse("gate", gate, "`a` is NVFP4, so the weights must be too".into()),
        DType::F16 | DType::Bf16 | DType::Nvfp4 if up != gate => {
            refuse("up", up, format!("`gate` is {gate}"))
        }
        DType::F16 | DType::Bf16 | DType::Nvfp4 => Ok(()),
        _ => refuse("a", a, "it must be f16, bf16 or NVFP4".into()),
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

/// A batch that shares its weights as one tall product, if the strides allow.
fn folded(problem: &Problem) -> Option<Problem> {
    let Problem { batch, m, k, a, c, .. } = *problem;
    let scales = match a.scales {
        Some(scales) => Some(scales.folded(m, k)?),
        None => None,
    };
    let a = Input { values: a.values.folded(m)?, scales };
    Some(Problem { batch: 1, m: batch * m, a, c: c.folded(m)?, ..*problem })
}

impl Operand<'_> {
    fn dtype(&self) -> DType {
        match &self.0 {
            Format::Dense(region) => region.dtype,
            Format::Nvfp4(_) => DType::Nvfp4,
        }
    }

    fn values(&self, names: &Names) -> Argument<'_> {
        match &self.0 {
            Format::Dense(region) => region.input(names.values),
            Format::Nvfp4(tensor) => tensor.values.input(names.values),
        }
    }

    fn arguments(&self, names: &Names) -> [Option<Argument<'_>>; 3] {
        match &self.0 {
            Format::Dense(_) => [Some(self.values(names)), None, None],
            Format::Nvfp4(tensor) => tensor.arguments(names),
        }
    }

    fn check(&self, names: &Names) -> Result<(Input, Extent)> {
        match &self.0 {
            Format::Dense(_) => {
                let (values, extent) = self.values(names).matrices()?;
                Ok((Input { values, scales: None }, extent))
            }
            Format::Nvfp4(tensor) => {
                let packed = tensor.check(names)?;
                Ok((Input { values: packed.values, scales: Some(packed.scales) }, packed.extent))
            }
        }
    }

    fn global_scale(&self, names: &Names, groups: u32) -> Result<GlobalScale> {
        match &self.0 {
            Format::Dense(_) => Ok(GlobalScale::NONE),
            Format::Nvfp4(tensor) => tensor.check_global_scale(names, groups),
        }
    }
}
